"""Matrix products through torch, in exactly the dtypes given: autocast leaves `out=` calls alone."""

import torch
from torch import Tensor

from mlmfast.kernels.opaque import opaque


@opaque
def product(left: Tensor, right: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """left @ right + bias. Given a `dtype` (and no bias), the fp32 sums are rounded straight to it."""
    dtype = dtype or left.dtype
    if dtype not in (left.dtype, torch.float32):
        return product(left, right, None, torch.float32).to(dtype)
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
    if total.dtype != left.dtype and left.is_cuda:
        return torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    return total.addmm_(left.to(total.dtype), right.to(total.dtype))


@opaque
def cast_and_join(tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
    """The tensors, flattened one after another in `dtype`, by one launch."""
    sizes = [tensor.numel() for tensor in tensors]
    joined = tensors[0].new_empty(sum(sizes), dtype=dtype)
    torch._foreach_copy_(joined.split_with_sizes(sizes), [tensor.reshape(-1) for tensor in tensors])
    return joined
