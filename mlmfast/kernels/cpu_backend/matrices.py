"""The launcher of csrc/cpu/product.h."""

from torch import Tensor

from mlmfast.kernels.cpu_backend import calls


def multiply_into(result: Tensor, left: Tensor, right: Tensor, *, bias: Tensor | None, accumulate: bool) -> None:
    """result = left @ right + bias, or with `accumulate` result += left @ right. All are fp32, and none is empty."""
    left_is_transposed, right_is_transposed = left.stride(1) != 1, right.stride(1) != 1
    calls.run(
        "product",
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
