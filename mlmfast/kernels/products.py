"""Matrix products, in exactly the dtypes given, whatever autocast says."""

import torch
from torch import Tensor

from mlmfast.kernels import cpu_products
from mlmfast.kernels.memory import cast
from mlmfast.kernels.native import is_ampere_or_newer
from mlmfast.kernels.opaque import opaque


def _writes_fp32(factor: Tensor) -> bool:
    """Whether a product takes `out_dtype`. Only NVIDIA's cards have it, and for bf16 only those from sm_80 on."""
    if not factor.is_cuda:
        return factor.is_meta
    return is_ampere_or_newer(factor.device) or (factor.dtype == torch.float16 and not torch.version.hip)


@opaque
def product(left: Tensor, right: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """left @ right + bias, summed in fp32 or wider. The result is in `dtype` (with no bias), or else the factors'."""
    dtype = dtype or left.dtype
    with torch._C._DisableAutocast():  # `torch.autocast(enabled=False)` would take longer than the launch.
        if left.is_cpu:
            return cpu_products.product(left, right, bias, dtype)
        if bias is not None:
            return torch.addmm(bias, left, right)
        if dtype == left.dtype:
            return torch.mm(left, right)
        if _writes_fp32(left):
            return cast(torch.mm(left, right, out_dtype=torch.float32), dtype)
        return cast(torch.mm(left.float(), right.float()), dtype)


def add_product_(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """total + left @ right, in `total`'s memory where it can be. That may be fp32 beside 16-bit factors."""
    compiling = torch.compiler.is_dynamo_compiling()  # There torch 2.11 loses the gradient of a result made in place.
    if left.is_cpu and not compiling:
        with torch._C._DisableAutocast():
            return cpu_products.add_product_(total, left, right)
    if total.dtype == left.dtype and not left.is_cpu:
        return total.addmm(left, right) if compiling else total.addmm_(left, right)
    if compiling or left.is_meta:  # torch 2.11 cannot run `addmm(out_dtype=)` on tensors without data.
        return total + product(left, right, None, total.dtype)
    if _writes_fp32(left):
        return torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    return total.addmm_(left.to(total.dtype), right.to(total.dtype))
