"""The backend for the CPU and every device without Triton: the same packed rows, through torch's own kernels."""

from itertools import groupby, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from mlmfast.ops.arguments import Dropout, Norm, RowMap, Sequences
from mlmfast.reference import rowwise
from mlmfast.reference.attention import within_window

NAME = "torch"
CLASS_ALIGNMENT = 1
bias_gelu = rowwise.bias_gelu


def gather(values: Tensor, rows: RowMap, dtype: torch.dtype) -> Tensor:
    return rowwise.gather_rows(values, rows.sources).to(dtype)


def embeddings(
    tables: list[Tensor],
    ids: list[Tensor | None],
    padding_ids: list[int | None],
    norm: Norm,
    dropout: Dropout,
    dtype: torch.dtype,
) -> Tensor:
    """The result keeps the parameters' dtype and not `dtype`, as stock's residual stream does under autocast."""
    return F.dropout(rowwise.embeddings(tables, ids, padding_ids, *norm), dropout.rate)


def residual_norm(values: Tensor, residual: Tensor | None, norm: Norm, dropout: Dropout) -> Tensor:
    return rowwise.residual_norm(F.dropout(values, dropout.rate), None, residual, *norm)


def attention(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, dropout: Dropout) -> Tensor:
    """Neighbouring sequences of one shape go to torch's attention as one batch."""
    query_counts, key_rows = (
        [end - start for start, end in pairwise(boundaries.tolist())]
        for boundaries in sequences[:2]  # type: ignore[union-attr]
    )
    key_counts = key_rows if sequences.seqused_k is None else sequences.seqused_k.tolist()
    runs = [(len(list(run)), *shape) for shape, run in groupby(zip(query_counts, key_rows, key_counts, strict=True))]
    # One split per tensor: the backward pass of a slice per run would fill a whole buffer each time.
    *q_runs, tail = q.split([batch * queries for batch, queries, _, _ in runs] + [len(q) - sum(query_counts)])
    sizes = [batch * rows for batch, _, rows, _ in runs] + [len(k) - sum(key_rows)]
    outputs = []
    for (batch, queries, rows, keys), *parts in zip(runs, q_runs, k.split(sizes), v.split(sizes), strict=False):
        own_q, own_k, own_v = (
            part.unflatten(0, (batch, count)).transpose(1, 2)
            for part, count in zip(parts, (queries, rows, rows), strict=True)
        )
        if keys < rows:
            own_k, own_v = own_k[:, :, :keys], own_v[:, :, :keys]
        mask = None if sequences.window is None else within_window(queries, keys, sequences.window, q.device)
        if queries and keys > 1:
            output = F.scaled_dot_product_attention(own_q, own_k, own_v, mask, dropout.rate, scale=scale)
        else:  # Written out, this takes empty tensors, and a single key's softmax has a gradient of exactly 0.
            weights = F.dropout((own_q @ own_k.mT).softmax(-1), dropout.rate).to(v.dtype)
            output = (weights if mask is None else weights * mask) @ own_v
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat([*outputs, torch.zeros_like(tail)])


def column_sum(values: Tensor) -> Tensor:
    return values.sum(0, dtype=torch.promote_types(values.dtype, torch.float32))


def cross_entropy_rows(
    logits: Tensor, labels: Tensor, classes: int, smoothing: float, gradient: bool, upstream: Tensor | None = None
) -> Tensor:
    """Each row's loss, or 0 where its label is -1. With `gradient`, the logits become theirs."""
    used, targets = labels >= 0, labels.clamp(min=0).long()[:, None]
    scores = logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))
    losses = -scores.gather(1, targets)[:, 0]
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * scores.mean(1)
    if gradient:
        scores.exp_().scatter_add_(1, targets, scores.new_full(targets.shape, smoothing - 1))
        if smoothing:
            scores -= smoothing / classes
        torch.mul(scores, (used if upstream is None else torch.where(used, upstream, 0))[:, None], out=logits)
    return torch.where(used, losses, 0)
