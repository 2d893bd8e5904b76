// The CPU kernels' arguments, and the table through which one instruction set's build is called.
//
// This is all that the builds share with the rest of the module, and it holds no code: the linker keeps one copy of
// an inline function, and could keep the one with instructions that the processor lacks.
#pragma once

#include <cstdint>

namespace mlmfast::cpu {

// In the order of mlmfast/kernels/cpu_backend/calls.py.
enum class Dtype { kFloat32, kBfloat16, kFloat16, kInt32, kInt64 };

// Rows of adjacent elements. A vector is a single row. An absent matrix has no data.
struct Matrix {
  char* data;
  int64_t row_bytes;  // from one row's start to the next
  Dtype dtype;
};

struct Dropout {
  bool active;
  uint64_t seed;
  uint32_t site;
  int32_t threshold;  // that a random word must reach for its element to survive
  float keep_scale;
};

struct Shape {
  int64_t rows;
  int64_t width;
};

struct CopyRows {
  Shape shape;  // of the output
  Matrix values;
  const int32_t* index;  // absent: row i comes from row i
  float factor;
  Matrix addend;
  Matrix output;
};

struct ColumnSum {
  Shape shape;
  Matrix values;
  float* sums;
};

// Run s has the rows from boundaries[s] to boundaries[s + 1].
struct SegmentMeans {
  Shape shape;  // of the means
  Matrix values;
  const int32_t* boundaries;
  Matrix means;
};

struct AddRows {
  Shape shape;  // of the values
  Matrix values;
  const int32_t* ids;
  int32_t padding_id;
  Matrix table;
};

// The norm that ends a kernel, and where its results go.
struct Norm {
  Matrix gain, shift;
  float eps;
  bool centered;  // LayerNorm, or else RMSNorm
  Matrix output, copy, normalized;
  float* inverse_deviation;
};

constexpr int kMostTables = 3;

struct Embeddings {
  Shape shape;
  Matrix tables[kMostTables];
  const int32_t* ids[kMostTables];
  Norm norm;
  Dropout dropout;
};

struct ResidualNorm {
  Shape shape;
  Matrix values, bias, residual;
  Dropout dropout;
  Matrix total;
  Norm norm;
};

struct NormBackward {
  Shape shape;
  Matrix grad_output, normalized, gain, grad_kept_total;
  const float* inverse_deviation;
  bool centered;
  Dropout dropout;
  bool dropout_after;
  Matrix grad_total, grad_branch;
  float* sums;  // [3, width]
};

enum class Function { kGelu, kGeluTanh, kSilu };

// A forward pass writes `output`. A backward pass reads `grad_output` and writes the other gradients.
struct Activate {
  Shape shape;  // of the output
  Matrix values, bias;
  Function function;
  Dropout dropout;
  Matrix output, grad_output, grad_values;
  float* grad_bias;
};

struct Rotate {
  int64_t rows, heads, head_dim;  // Heads after the first `heads` stay as they are.
  Matrix vectors, cos, sin;
  bool back;
};

// One side of attention. Sequence s has the rows from boundaries[s] to boundaries[s + 1].
struct Side {
  int64_t rows;
  const int32_t* boundaries;
};

// Attention's terms for each distance, or their gradients. Any may be absent.
struct Distances {
  Matrix bias;           // [heads, 2 reach]
  Matrix keys, queries;  // [2 reach, heads * head_dim]
};

struct Attention {
  int64_t sequences, heads, key_heads, head_dim;
  Side queries, keys;
  const int32_t* key_counts;  // absent: all of a sequence's rows are keys
  int64_t window;             // negative for none
  float scale;
  Dropout dropout;
  Matrix q, k, v, output;
  float* log_sum_exp;  // [heads, queries.rows], in base 2
  Matrix grad_output, grad_q, grad_k, grad_v;
  int64_t reach;  // 0 without distances
  Distances distances;
  // The backward pass takes every `groups`th sequence as one task. Each group writes gradients of the distances' terms
  // for its own sequences, and these lie one after another.
  int64_t groups;
  Distances grad_distances;
};

struct CrossEntropy {
  Shape shape;
  int64_t classes;
  Matrix logits;
  const int32_t* labels;
  const float* upstream;
  float smoothing;
  bool gradient;
  float* losses;
};

// A factor of a product. One of its steps is 1.
struct Operand {
  const float* data;
  int64_t outer_step;  // along the result's rows for the left factor, and along its columns for the right
  int64_t depth_step;
};

struct Product {
  int64_t rows, depth, columns;
  Operand left, right;
  const float* bias;  // not with `accumulate`
  bool accumulate;
  float* result;
  int64_t result_stride;
};

// The matrices lie as they do in memory, so a transposed left factor is [depth, rows].
struct Bf16Product {
  int64_t rows, depth, columns;
  Matrix left, right;
  bool left_is_transposed, right_is_transposed;
  Matrix bias;  // not with `accumulate`
  bool accumulate;
  Matrix result;
};

// By how many numbers a 32-bit word holds.
enum class Arithmetic { kFloat32 = 1, kBfloat16 = 2, kInt8 = 4 };

// A prepared weight's words lie as [stretch of the depth, panel, word in the stretch, column in the panel]. That is
// the same for every instruction set. A panel's stretch takes 24 KB.
constexpr int64_t kPanelColumns = 16, kColumnMultiple = 64, kStretchWords = 384;

// The vectors have an entry for each padded column, and the padding is zeros.
struct PreparedWeight {
  Arithmetic arithmetic;
  int64_t depth, columns, padded_columns;
  const uint32_t* words;
  const float* bias;
  const float* scales;  // For int8: what a byte of 1 stands for,
  const int32_t* sums;  // and the sum of the bytes.
  // For int8: these channels of the depth have bytes of 0, and fp32 weights that lie as one stretch of words does.
  int64_t outlier_count;
  const int32_t* outliers;
  const uint32_t* outlier_words;
};

// Its matrices are fp32, but in that arithmetic the values and the result may be bf16.
// The result has room for the padded columns.
struct PreparedProduct {
  int64_t rows;
  Matrix values;
  PreparedWeight weight;
  bool activates;
  Function function;
  Matrix addend;
  bool may_use_dot;  // AVX-512's instructions for bf16 and int8, where the processor has them
  Matrix result;
};

// A run of one parameter's elements, with their gradients and AdamW's two moments.
struct ParameterPiece {
  float *values, *gradient, *mean, *square;
  int64_t size;
  double learning_rate, weight_decay, step;
};

struct AdamW {
  const ParameterPiece* pieces;
  int64_t count;
  double beta1, beta2, eps;
  double max_norm;  // of all gradients together; 0 for no clipping
  double* norm;     // receives theirs, from before the clipping
};

// `threads` is the most that a kernel may use. No result depends on it.
template <class Job>
using Kernel = void (*)(const Job& job, int threads);

struct Kernels {
  Kernel<CopyRows> copy_rows;
  Kernel<ColumnSum> column_sum;
  Kernel<SegmentMeans> segment_means;
  Kernel<AddRows> add_rows;
  Kernel<Embeddings> embeddings;
  Kernel<ResidualNorm> residual_norm;
  Kernel<NormBackward> norm_backward;
  Kernel<Activate> bias_activation, bias_activation_backward, gated_activation, gated_activation_backward;
  Kernel<Rotate> rotate;
  Kernel<Attention> attention, attention_backward;
  Kernel<CrossEntropy> cross_entropy;
  Kernel<Product> product;
  Kernel<Bf16Product> bf16_product;
  Kernel<PreparedProduct> prepared_product;
  Kernel<AdamW> adamw;
};

// Each is kernels.cpp, built for one instruction set. Only x86-64 has the last two.
extern const Kernels kBaseline, kAvx2, kAvx512;

}  // namespace mlmfast::cpu
