"""Fresh tensors for kernels and products to write into."""

from collections.abc import Sequence

import torch
from torch import Tensor


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous tensor where `like` is, and by default in its dtype."""
    return like.new_empty(shape, dtype=dtype)
