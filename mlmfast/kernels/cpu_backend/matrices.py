"""The launcher of csrc/cpu/product.h and csrc/cpu/bf16_product.h."""

import torch
from torch import Tensor

from mlmfast.kernels.cpu_backend import calls


def multiply_into(result: Tensor, left: Tensor, right: Tensor, *, bias: Tensor | None, accumulate: bool) -> None:
    """result = left @ right + bias, or with `accumulate` result += left @ right. The depth is at least 1.

    A left factor in bf16 has the right one rounded to that, and takes a bias and a result of any dtype. Otherwise all
    are fp32.
    """
    left_is_transposed, right_is_transposed = left.stride(1) != 1, right.stride(1) != 1
    calls.run(
        "bf16_product" if left.dtype == torch.bfloat16 else "product",
        {
            "left": left.T if left_is_transposed else left,
            "right": right.T if right_is_transposed else right,
            "bias": bias,
        },
        {"result": result},
        left_is_transposed=left_is_transposed,
        right_is_transposed=right_is_transposed,
        accumulate=accumulate,
    )
