"""The work between the matrix products. Each op treats every row alone."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mlmfast.reference.dropout import dropout


def gather_rows(values: Tensor, index: Tensor) -> Tensor:
    """values[index], with zeros where the index is -1."""
    return torch.where(index[:, None] >= 0, values.index_select(0, index.clamp(min=0)), 0)


def bias_gelu(values: Tensor, bias: Tensor | None, tanh: bool = False) -> Tensor:
    return F.gelu(values if bias is None else values + bias, approximate="tanh" if tanh else "none")


def residual_norm(
    values: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    gain: Tensor,
    shift: Tensor,
    eps: float,
    keep: Tensor | None = None,
    rate: float = 0.0,
) -> Tensor:
    """LayerNorm(dropout(values + bias) + residual)."""
    total = dropout(values if bias is None else values + bias, keep, rate)
    if residual is not None:
        total = total + residual
    return F.layer_norm(total.to(gain.dtype), gain.shape, gain, shift, eps)


def embeddings(
    tables: list[Tensor],
    ids: list[Tensor | None],
    padding_ids: list[int | None],
    gain: Tensor,
    shift: Tensor,
    eps: float,
    keep: Tensor | None = None,
    rate: float = 0.0,
) -> Tensor:
    """dropout(LayerNorm(word + type + position)). A table without ids already has one row per token."""
    word, token_type, position = (
        table if index is None else F.embedding(index, table, padding_id)
        for table, index, padding_id in zip(tables, ids, padding_ids, strict=True)
    )
    return dropout(residual_norm(word + token_type, None, position, gain, shift, eps), keep, rate)
