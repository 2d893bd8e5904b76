"""Matrix products through torch, in exactly the dtypes given, whatever autocast says."""

from pathlib import Path

import torch
from torch import Tensor

from mlmfast.kernels.opaque import has_data, opaque

_CPU_INFO = Path("/proc/cpuinfo")
# torch sends fp32 products to MKL. On an AMD EPYC, oneDNN's kernels measured up to 1.5 times as fast as MKL's.
ONEDNN_IS_FASTER = (
    torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and _CPU_INFO.exists()
    and "AuthenticAMD" in _CPU_INFO.read_text()
)
_ONEDNN_LEAST_SIZE = 64
_ONEDNN_LEAST_WORK = 2**26  # It builds a kernel for each new shape, which a smaller product would not repay.


def suits_onednn(left: Tensor, right: Tensor) -> bool:
    if not (left.is_cpu and ONEDNN_IS_FASTER and left.dtype == right.dtype == torch.float32):
        return False
    if torch.compiler.is_compiling() or not has_data(left) or not torch.backends.mkldnn.enabled:
        return False
    return (
        min(left.shape[0], *right.shape) >= _ONEDNN_LEAST_SIZE and left.shape[0] * right.numel() >= _ONEDNN_LEAST_WORK
    )


@opaque
def product(left: Tensor, right: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """left @ right + bias. Given a `dtype` (and no bias), the fp32 sums are rounded straight to it."""
    own = left.dtype
    if dtype not in (None, own, torch.float32):
        return product(left, right, None, torch.float32).to(dtype)
    if own == torch.float32 and suits_onednn(left, right):
        with torch.autocast("cpu", enabled=False):
            bias = None if bias is None else bias.contiguous()
            return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")
    with torch._C._DisableAutocast():  # `torch.autocast(enabled=False)` would take longer than the launch.
        if bias is not None:
            return torch.addmm(bias, left, right)
        if dtype is None or dtype == own:
            return torch.mm(left, right)
        if left.is_cuda or left.is_meta:
            return torch.mm(left, right, out_dtype=dtype)
        return torch.mm(left.float(), right.float())  # Only CUDA has `out_dtype`.


def add_product_(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """total + left @ right, in `total`'s memory where it can be. That may be fp32 beside 16-bit factors."""
    compiling = torch.compiler.is_dynamo_compiling()  # There torch 2.11 loses the gradient of a result made in place.
    if total.dtype == left.dtype:
        return total.addmm(left, right) if compiling else total.addmm_(left, right)
    if compiling or left.is_meta:  # torch 2.11 cannot run `addmm(out_dtype=)` on tensors without data.
        return total + product(left, right, None, total.dtype)
    if left.is_cuda:
        return torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    return total.addmm_(left.to(total.dtype), right.to(total.dtype))
