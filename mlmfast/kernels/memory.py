"""Tensors for kernels and products: fresh ones to write into, and plain ones to read."""

import ctypes
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from mlmfast.kernels.opaque import has_data

HUGE_PAGE_BYTES = 2 * 2**20
_madvise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous tensor where `like` is, and by default in its dtype.

    The C library gives a step's large buffers back to Linux, and the next step takes a fault for every 4 KB of them.
    So, as NumPy does, this asks for huge pages. Unlike a pool of buffers, that keeps nothing between steps.
    """
    tensor = like.new_empty(shape, dtype=dtype)
    return with_huge_pages(tensor) if tensor.is_cpu and has_data(tensor) else tensor


def with_huge_pages(tensor: Tensor) -> Tensor:
    """For a fresh tensor on the CPU."""
    if _madvise is not None and tensor.nbytes >= HUGE_PAGE_BYTES:
        # From the start of its first page, so that neighbours on the heap form one range and can share a huge page.
        before = tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() - before), ctypes.c_size_t(before + tensor.nbytes)
        _madvise(start, length, mmap.MADV_HUGEPAGE)  # Only advice: where it is refused, pages stay small.
    return tensor


def is_in_memory(tensor: Tensor) -> bool:
    """Whether its address leads to its values. It does not if it is sparse, lazily negated or a zero tensor."""
    if torch.compiler.is_dynamo_compiling():  # The dispatcher hands a custom op nothing else.
        return True
    return tensor.layout is torch.strided and not (tensor.is_neg() or tensor._is_zerotensor())


def in_memory(tensor: Tensor) -> Tensor:
    """The tensor, or a copy that a kernel can read. Gradients pass through."""
    if is_in_memory(tensor):
        return tensor
    return tensor.clone() if tensor.layout is torch.strided else tensor.to_dense()


def cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    """`values.to(dtype)`, outside autograd."""
    if values.dtype == dtype:
        return values
    if not values.is_cpu or torch.compiler.is_compiling():
        return values.to(dtype)
    if values.ndim == 2 and values.stride(0) == 1 and values.stride(1) != 1:  # A transposed factor stays one.
        return cast(values.T, dtype).T
    return empty(values, values.shape, dtype).copy_(values)
