"""Dropout for the torch backend."""

import torch
import torch.nn.functional as F
from torch import Tensor


def drop(values: Tensor, rate: float) -> Tensor:
    """On the CPU torch draws a mask one element at a time, which takes 6% of a BERT step.

    So, much as the attention kernels do, this draws words only for rows and columns. An element survives if
    offset[row] + factor[row] * word[column], modulo 2^32, reaches a threshold. With odd factors, each row and each
    column is exactly a run of independent draws.
    """
    if rate in (0, 1) or not values.is_cpu or torch.compiler.is_compiling():
        return F.dropout(values, rate)
    *rows, columns = values.shape
    offsets, factors = torch.randint(-(2**31), 2**31, (2, *rows, 1), dtype=torch.int32, device="cpu")
    words = torch.randint(-(2**31), 2**31, (*rows[:-1], 1, columns), dtype=torch.int32, device="cpu")
    keep = values.new_empty(values.shape, dtype=torch.promote_types(values.dtype, torch.float32))
    torch.ge(torch.addcmul(offsets, factors | 1, words), min(round(rate * 2**32), 2**32 - 1) - 2**31, out=keep)
    return (values * keep.mul_(1 / (1 - rate))).to(values.dtype)
