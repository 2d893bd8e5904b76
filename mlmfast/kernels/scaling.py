"""Scaling rows with torch's own op, which is already one pass over memory."""

import torch
from torch import Tensor

from mlmfast.kernels.opaque import opaque


@opaque
def scale_rows(values: Tensor, *, factor: float, addend: Tensor | None, dtype: torch.dtype) -> Tensor:
    output = values.new_empty(values.shape, dtype=dtype)
    if addend is None:
        return torch.mul(values, factor, out=output)
    return torch.add(addend.to(dtype), values, alpha=factor, out=output)
