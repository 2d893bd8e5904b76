"""Which of torch's libraries multiplies on a processor, and in which dtype. Callers turn autocast off."""

import torch
from torch import Tensor

from mlmfast.kernels import processor
from mlmfast.kernels.memory import cast, empty
from mlmfast.kernels.opaque import has_data

# torch sends fp32 products to MKL, which leaves AMD's AVX-512 unused: on Zen 5 oneDNN has twice its rate. On Zen 3,
# which has only AVX2, MKL is the faster, most of all with a transposed factor.
ONEDNN_IS_FASTER = (
    torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in processor.processor_name()
)
_ONEDNN_LEAST_SIZE = 64
_ONEDNN_LEAST_WORK = 2**26  # It builds a kernel for each new shape, which a smaller product would not repay.
_ROW_COUNT_BITS = 6
# On Zen 3, MKL makes a whole vocabulary's logits at 0.6 of the rate that it reaches on panels that fit the caches.
_MKL_MOST_COLUMNS, _MKL_COLUMNS_FOR_A_THREAD = 8192, 512


def usual_row_count(rows: int, dtype: torch.dtype) -> int:
    """The number of rows, at most 3% above `rows`, on which products in `dtype` should run.

    oneDNN takes about 2 ms to build a kernel for a new shape, and a step has a dozen shapes. If every batch brought a
    new count, that would double a small model's step. Rounded up to its leading bits, a count soon comes again.
    """
    if not (processor.has_bf16_products() if dtype == torch.bfloat16 else ONEDNN_IS_FASTER and dtype == torch.float32):
        return rows
    return rows + -rows % 2 ** max(rows.bit_length() - _ROW_COUNT_BITS, 0)


def suits_onednn(left: Tensor, right: Tensor) -> bool:
    if not (left.is_cpu and ONEDNN_IS_FASTER and left.dtype == right.dtype == torch.float32):
        return False
    if torch.compiler.is_compiling() or not has_data(left) or not torch.backends.mkldnn.enabled:
        return False
    return (
        min(left.shape[0], *right.shape) >= _ONEDNN_LEAST_SIZE and left.shape[0] * right.numel() >= _ONEDNN_LEAST_WORK
    )


def _working_dtype(factors: torch.dtype, result: torch.dtype) -> torch.dtype:
    """On the CPU, torch gives a product only in its factors' dtype."""
    if factors == torch.bfloat16:  # Emulating its products takes several times as long as widening the factors.
        return factors if processor.has_bf16_products() else torch.float32
    return torch.promote_types(factors, result)  # fp16 could not hold the range of an fp32 result.


def product(left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """left @ right + bias, in `dtype`. Where the processor multiplies in bf16, the sums are rounded to that first."""
    working = _working_dtype(left.dtype, dtype)
    left, right, bias = cast(left, working), cast(right, working), None if bias is None else cast(bias, working)
    if suits_onednn(left, right):
        bias = None if bias is None else bias.contiguous()
        return cast(torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], ""), dtype)
    columns = right.shape[1]
    result = empty(left, (left.shape[0], columns))
    if working != torch.float32 or not has_data(left) or columns <= _MKL_MOST_COLUMNS:
        _multiply_into(result, left, right, bias)
    else:
        panel_width = _MKL_COLUMNS_FOR_A_THREAD * torch.get_num_threads()
        for first in range(0, columns, panel_width):
            panel = slice(first, first + panel_width)
            _multiply_into(result[:, panel], left, right[:, panel], None if bias is None else bias[panel])
    return cast(result, dtype)


def _multiply_into(result: Tensor, left: Tensor, right: Tensor, bias: Tensor | None) -> None:
    if bias is None:
        torch.mm(left, right, out=result)
    else:
        torch.addmm(bias, left, right, out=result)


def add_product_(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    working = _working_dtype(left.dtype, total.dtype)
    if total.dtype == left.dtype == working and not suits_onednn(left, right):
        return total.addmm_(left, right)
    return total.add_(product(left, right, None, working))
