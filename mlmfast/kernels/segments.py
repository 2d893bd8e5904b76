"""Sums and maxima over runs of rows, on any device."""

import torch
from torch import Tensor

_MEAN = 1  # embedding_bag's mode


def owners_of_rows(boundaries: Tensor, rows: int) -> Tensor:
    """The run that each row is in. A row past the last boundary gets the number after the last run's."""
    places = torch.arange(rows, dtype=boundaries.dtype, device=boundaries.device)
    return torch.bucketize(places, boundaries[1:], right=True)


def segment_sums(rows: Tensor, boundaries: Tensor) -> Tensor:
    """Apple's MPS has no `segment_reduce`. On a card, it is the one way that adds in a fixed order."""
    if rows.is_cuda or rows.is_meta:
        return torch.segment_reduce(rows, "sum", offsets=boundaries, unsafe=True)
    sums = rows.new_zeros(len(boundaries), rows.shape[1])
    return sums.index_add(0, owners_of_rows(boundaries, len(rows)), rows)[:-1]


def segment_means(rows: Tensor, boundaries: Tensor) -> Tensor:
    """Zeros for an empty run. Of rows without a gradient, the CPU takes them in one op."""
    if rows.is_cpu and not rows.requires_grad:
        places = torch.arange(boundaries.tolist()[-1], dtype=boundaries.dtype, device="cpu")
        return torch.embedding_bag(rows, places, boundaries, mode=_MEAN, include_last_offset=True)[0]
    return segment_sums(rows, boundaries) / boundaries.diff().clamp(min=1)[:, None]


def segment_maxima(rows: Tensor, boundaries: Tensor) -> Tensor:
    maxima = rows.new_full((len(boundaries), rows.shape[1]), -torch.inf)
    owners = owners_of_rows(boundaries, len(rows))[:, None].expand_as(rows)
    return maxima.scatter_reduce(0, owners, rows, "amax")[:-1]
