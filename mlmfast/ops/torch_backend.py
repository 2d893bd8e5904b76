"""The backend for the CPU and every device without Triton: the same packed rows, through torch's own kernels."""

import torch
from torch import Tensor

from mlmfast.ops.arguments import Dropout, Norm, Rotation, RowMap
from mlmfast.ops.torch_attention import attention
from mlmfast.ops.torch_dropout import drop
from mlmfast.reference import rowwise

__all__ = ["attention"]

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
    return drop(rowwise.embeddings(tables, ids, padding_ids, *norm), dropout.rate)


def residual_norm(values: Tensor, residual: Tensor | None, norm: Norm, dropout: Dropout) -> Tensor:
    return rowwise.residual_norm(drop(values, dropout.rate), None, residual, *norm)


def pre_norm(values: Tensor, stream: Tensor, norm: Norm, dropout: Dropout) -> tuple[Tensor, Tensor]:
    return rowwise.pre_norm(drop(values, dropout.rate), stream, *norm)


def gated_gelu(values: Tensor, tanh: bool, dropout: Dropout) -> Tensor:
    return drop(rowwise.gated_gelu(values, tanh), dropout.rate)


def rotate(qkv: Tensor, rotation: Rotation) -> tuple[Tensor, ...]:
    q, k, v = qkv.unbind(1)
    return rowwise.rotate(q, *rotation), rowwise.rotate(k, *rotation), v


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
