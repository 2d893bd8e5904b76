"""From a batch's packed rows to one vector for each text, in each of sentence-transformers' modes."""

import torch
from torch import Tensor

from mlmfast.kernels.segments import segment_maxima, segment_sums
from mlmfast.models.engine.batch import Batch


def pooled(batch: Batch, rows: Tensor, mode: str, skipped: int) -> Tensor:
    """The first `skipped` rows of each sequence are a prompt's, and do not count."""
    boundaries = batch.packed.cu_seqlens
    if mode == "mean" and not skipped:
        return batch.mean_rows(rows)
    starts, lengths = boundaries[:-1], boundaries.diff()
    if mode == "cls":
        return rows[starts + torch.where(lengths > skipped, skipped, 0)]
    if mode == "lasttoken":
        return rows[starts + lengths - 1]

    positions = torch.arange(len(rows), device=rows.device) - starts[batch.sequence_of_row()]
    counts = (positions >= skipped)[:, None]
    if mode == "max":
        return segment_maxima(rows.masked_fill(~counts, -torch.inf), boundaries)
    weights = (counts * (positions[:, None] + 1) if mode == "weightedmean" else counts).to(rows.dtype)
    sums = segment_sums(rows * weights, boundaries)
    totals = segment_sums(weights, boundaries).clamp(min=1)
    return sums / (totals.sqrt() if mode == "mean_sqrt_len_tokens" else totals)
