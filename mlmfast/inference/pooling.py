"""From a batch's packed rows to one vector for each text, in each of sentence-transformers' modes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mlmfast.kernels.segments import owners_of_rows, segment_maxima, segment_means, segment_sums
from mlmfast.models.owned.model import OwnedModel, PackedTexts


def pooled_last_layer(model: OwnedModel, texts: PackedTexts, modes: Sequence[str], skipped: int = 0) -> Tensor:
    if list(modes) == ["cls"] and not skipped:
        return model.first_rows(texts).float()
    if list(modes) == ["mean"] and not skipped:
        return model.mean_rows(texts)
    return pooled(texts.boundaries, model.layer_rows(texts, [-1])[0].float(), modes, skipped)


def pooled(boundaries: Tensor, rows: Tensor, modes: Sequence[str], skipped: int) -> Tensor:
    """The first `skipped` rows of each text are a prompt's, and do not count. A text without tokens gets zeros."""
    vectors = [_in_one_mode(boundaries, rows, mode, skipped) for mode in modes]
    return vectors[0] if len(vectors) == 1 else torch.cat(vectors, 1)


def _in_one_mode(boundaries: Tensor, rows: Tensor, mode: str, skipped: int) -> Tensor:
    if mode == "mean" and not skipped:
        return segment_means(rows, boundaries=boundaries)
    lengths = boundaries.diff()
    if mode in ("cls", "lasttoken"):
        offsets = lengths - 1 if mode == "lasttoken" else torch.where(lengths > skipped, skipped, 0)
        with_zeros = torch.nn.functional.pad(rows, (0, 0, 0, 1))
        return with_zeros[torch.where(lengths > 0, boundaries[:-1] + offsets, -1)]

    positions = torch.arange(len(rows), device=rows.device) - boundaries[owners_of_rows(boundaries, len(rows))]
    counts = (positions >= skipped)[:, None]
    if mode == "max":
        return segment_maxima(rows.masked_fill(~counts, -torch.inf), boundaries).masked_fill(lengths[:, None] == 0, 0)
    weights = (counts * (positions[:, None] + 1) if mode == "weightedmean" else counts).to(rows.dtype)
    sums = segment_sums(rows * weights, boundaries)
    totals = segment_sums(weights, boundaries).clamp(min=1)
    return sums / (totals.sqrt() if mode == "mean_sqrt_len_tokens" else totals)
