"""Sums, means and maxima over runs of rows, on any device."""

import torch
from torch import Tensor

from mlmfast.recording.slots import Slot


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


def segment_means(values: Tensor, *, boundaries: Tensor) -> Tensor:
    """In fp32, with zeros for an empty run."""
    if isinstance(values, Slot):
        means = values.new_empty((boundaries.shape[0] - 1, values.shape[1]), torch.float32)
        return means.filled_by(segment_means, values, boundaries=boundaries)
    return segment_sums(values.float(), boundaries) / boundaries.diff().clamp(min=1)[:, None]


def segment_maxima(rows: Tensor, boundaries: Tensor) -> Tensor:
    maxima = rows.new_full((len(boundaries), rows.shape[1]), -torch.inf)
    owners = owners_of_rows(boundaries, len(rows))[:, None].expand_as(rows)
    return maxima.scatter_reduce(0, owners, rows, "amax")[:-1]
