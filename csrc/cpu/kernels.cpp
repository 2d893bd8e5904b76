// Every CPU kernel, for one instruction set. CMakeLists.txt builds this file once for each, with MLMFAST_LANES as the
// number of floats in a vector and MLMFAST_TABLE as the table's name.
#include "activations.h"
#include "adamw.h"
#include "attention_backward.h"
#include "attention_forward.h"
#include "bf16_product.h"
#include "cross_entropy.h"
#include "layer_norm.h"
#include "prepared_product.h"
#include "product.h"
#include "rotary.h"
#include "rows.h"

namespace mlmfast::cpu {

// In the order of jobs.h. A constant, so that no code of this instruction set runs when the module loads.
constexpr Kernels MLMFAST_TABLE = {
    copy_rows,
    column_sum,
    segment_means,
    add_rows,
    embeddings,
    residual_norm,
    norm_backward,
    bias_activation,
    bias_activation_backward,
    gated_activation,
    gated_activation_backward,
    rotate,
    attention,
    attention_backward,
    cross_entropy,
    product,
    bf16_product,
    prepared_product,
    adamw,
};

}  // namespace mlmfast::cpu
