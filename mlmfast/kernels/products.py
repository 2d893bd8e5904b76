"""Matrix products through torch, in exactly the dtypes given: autocast leaves `out=` calls alone."""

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
    dtype = dtype or left.dtype
    if dtype not in (left.dtype, torch.float32):
        return product(left, right, None, torch.float32).to(dtype)
    if suits_onednn(left, right):
        with torch.autocast("cpu", enabled=False):
            bias = None if bias is None else bias.contiguous()
            return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")
    if dtype == left.dtype and not torch._C._is_any_autocast_enabled():
        return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)
    output = left.new_empty((left.shape[0], right.shape[1]), dtype=dtype)
    if bias is not None:
        return torch.addmm(bias, left, right, out=output)
    if dtype == left.dtype:
        return torch.mm(left, right, out=output)
    if left.is_cuda or left.is_meta:
        return torch.mm(left, right, out_dtype=dtype, out=output)
    return torch.mm(left.to(dtype), right.to(dtype), out=output)  # Only CUDA has `out_dtype`.


def add_product_(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """total += left @ right, where `total` may be fp32 beside 16-bit factors."""
    if total.dtype == left.dtype:
        return total.addmm_(left, right)
    if torch.compiler.is_dynamo_compiling():  # torch 2.11 cannot trace `addmm(out_dtype=)`.
        return total.add_(product(left, right, None, total.dtype))
    if left.is_cuda or left.is_meta:
        return torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    return total.addmm_(left.to(total.dtype), right.to(total.dtype))


@opaque
def cast_and_join(tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
    """The tensors, flattened one after another in `dtype`, by one launch."""
    sizes = [tensor.numel() for tensor in tensors]
    joined = tensors[0].new_empty(sum(sizes), dtype=dtype)
    torch._foreach_copy_(joined.split_with_sizes(sizes), [tensor.reshape(-1) for tensor in tensors])
    return joined
