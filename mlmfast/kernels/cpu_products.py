"""Who multiplies on a processor, and in which dtype. Callers turn autocast off."""

from typing import Any

import torch
from torch import Tensor

from mlmfast.kernels import processor
from mlmfast.kernels.cpu_backend.calls import instruction_set
from mlmfast.kernels.cpu_backend.matrices import multiply_into
from mlmfast.kernels.memory import cast, empty
from mlmfast.kernels.opaque import has_data
from mlmfast.recording.slots import Slot


def _is_faster_than_mkl() -> bool:
    """torch sends fp32 products to MKL, which is made for Intel's processors.

    On Zen 5 it leaves AVX-512 unused, and ours has twice its rate. On Zen 3, which has only AVX2, ours is ahead too.
    """
    is_wide = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_wide and torch.backends.mkl.is_available() and "AMD" in processor.processor_name()


FP32_IS_OURS = _is_faster_than_mkl()
# A smaller product would not repay our copies of its factors.
_LEAST_SIZE = 64
_LEAST_WORK = 2**26
_ROW_COUNT_BITS = 6
_MOST_SMALL_WORK = 2**25 if FP32_IS_OURS else 2**22


def bf16_is_ours() -> bool:
    """With AVX-512's bf16 instruction alone, ours has oneDNN's rate, needs no casts, and builds nothing for a shape."""
    return processor.has_bf16_products() and not processor.has_bf16_matrix_unit() and instruction_set() == "avx512"


def rounds_right_factor(left: Tensor, right: Tensor) -> bool:
    """Whether the product rounds this fp32 factor to the left one's dtype as it reads it, and so needs no copy."""
    is_plain_call = left.is_cpu and not torch.compiler.is_compiling()
    return is_plain_call and right.dtype == torch.float32 and _is_ours_in_bf16(left, right)


def _is_ours_in_bf16(left: Tensor, right: Tensor) -> bool:
    has_its_dtypes = left.dtype == torch.bfloat16 and right.dtype in (torch.bfloat16, torch.float32)
    return has_its_dtypes and left.shape[1] != 0 and bf16_is_ours()


def _is_ours_in_fp32(left: Tensor, right: Tensor) -> bool:
    if not (FP32_IS_OURS and left.dtype == right.dtype == torch.float32):
        return False
    if torch.compiler.is_compiling() or not has_data(left):
        return False
    return min(left.shape[0], *right.shape) >= _LEAST_SIZE and left.shape[0] * right.numel() >= _LEAST_WORK


def is_small(multiply_adds: int) -> bool:
    """Whether a library would gain less on such a product than it costs to call it from Python."""
    return multiply_adds <= _MOST_SMALL_WORK


def usual_row_count(rows: int, dtype: torch.dtype) -> int:
    """The number of rows, at most 3% above `rows`, on which products in `dtype` should run.

    oneDNN takes about 2 ms to build a kernel for a new shape, and a step has a dozen shapes. If every batch brought a
    new count, that would double a small model's step. Rounded up to its leading bits, a count soon comes again.
    """
    if _working_dtype(dtype, dtype) == torch.bfloat16 and not bf16_is_ours():
        return rows + -rows % 2 ** max(rows.bit_length() - _ROW_COUNT_BITS, 0)
    return rows


def _working_dtype(factors: torch.dtype, result: torch.dtype) -> torch.dtype:
    """On the CPU, torch gives a product only in its factors' dtype."""
    if factors == torch.bfloat16:  # Emulating its products takes several times as long as widening the factors.
        return factors if processor.has_bf16_products() else torch.float32
    return torch.promote_types(factors, result)  # fp16 could not hold the range of an fp32 result.


def product(left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """left @ right + bias, in `dtype`. Where oneDNN multiplies in bf16, the sums are rounded to that first."""
    if _is_ours_in_bf16(left, right) and dtype != torch.float64:
        result = empty(left, (left.shape[0], right.shape[1]), dtype)
        multiply_into(result, left, right, bias=bias, accumulate=False)
        return result
    if isinstance(left, Slot):
        return _recorded_product(left, right, bias, dtype)
    working = _working_dtype(left.dtype, dtype)
    left, right, bias = cast(left, working), cast(right, working), None if bias is None else cast(bias, working)
    result = empty(left, (left.shape[0], right.shape[1]))
    if _is_ours_in_fp32(left, right):
        multiply_into(result, left, right, bias=bias, accumulate=False)
    elif bias is None:
        torch.mm(left, right, out=result)
    else:
        torch.addmm(bias, left, right, out=result)
    return cast(result, dtype)


def add_product_(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if _is_ours_in_bf16(left, right) and total.stride(1) == 1 and total.dtype != torch.float64:
        multiply_into(total, left, right, bias=None, accumulate=True)
        return total
    if isinstance(left, Slot):
        return _recorded_sum(total, left, right)
    working = _working_dtype(left.dtype, total.dtype)
    if total.dtype == left.dtype == working:
        if not _is_ours_in_fp32(left, right):
            return total.addmm_(left, right)
        if total.is_contiguous():
            multiply_into(total, left, right, bias=None, accumulate=True)
            return total
    return total.add_(product(left, right, None, working))


def _recorded_product(left: Any, right: Any, bias: Any, dtype: torch.dtype) -> Tensor:
    """The best multiplier depends on the rows, so a program that is not native chooses one at each replay."""
    shape = (left.shape[0], right.shape[1])
    if not left.trace.is_native:
        return left.new_empty(shape, dtype).filled_by(product, left, right, bias, dtype)
    result, bias = empty(left, shape, torch.float32), None if bias is None else _widened(bias)
    multiply_into(result, _widened(left), _widened(right), bias=bias, accumulate=False)
    return cast(result, dtype)


def _recorded_sum(total: Any, left: Any, right: Any) -> Tensor:
    if not left.trace.is_native:
        left.trace.note(add_product_, total, left, right)
    elif total.dtype == torch.float32:
        multiply_into(total, _widened(left), _widened(right), bias=None, accumulate=True)
    else:
        total.add_(product(left, right, None, torch.float32))
    return total


def _widened(factor: Tensor) -> Tensor:
    return cast(factor, torch.float32)
