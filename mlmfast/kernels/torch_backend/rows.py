"""Gathering rows, and summing them."""

import torch
from torch import Tensor

from mlmfast.kernels.opaque import opaque
from mlmfast.kernels.torch_backend.precision import wide_dtype


@opaque
def gather_rows(values: Tensor, *, index: Tensor, dtype: torch.dtype) -> Tensor:
    if values.shape[0] == 0:  # Then every index is -1.
        return values.new_zeros((index.shape[0], values.shape[1]), dtype=dtype)
    return values.index_select(0, index.clamp(min=0)).to(dtype).masked_fill_(index[:, None] < 0, 0)


@opaque
def column_sum(values: Tensor) -> Tensor:
    return values.sum(0, dtype=wide_dtype(values))
