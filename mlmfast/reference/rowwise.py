"""The work between the matrix products. Each op treats every row alone."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from mlmfast.reference.dropout import dropout

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def gather_rows(values: Tensor, index: Tensor) -> Tensor:
    """values[index], with zeros where the index is -1."""
    return torch.where(index[:, None] >= 0, values.index_select(0, index.clamp(min=0)), 0)


def bias_activation(values: Tensor, bias: Tensor | None, function: str = "gelu") -> Tensor:
    return _FUNCTIONS[function](values if bias is None else values + bias)


def residual_norm(
    values: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    gain: Tensor,
    shift: Tensor | None,
    eps: float,
    keep: Tensor | None = None,
    rate: float = 0.0,
    centered: bool = True,
) -> Tensor:
    """norm(dropout(values + bias) + residual), with LayerNorm, or else RMSNorm, which has no shift."""
    total = dropout(values if bias is None else values + bias, keep, rate)
    if residual is not None:
        total = total + residual
    if not centered:
        return F.rms_norm(total.to(gain.dtype), gain.shape, gain, eps)
    return F.layer_norm(total.to(gain.dtype), gain.shape, gain, shift, eps)


def embeddings(
    tables: list[Tensor],
    ids: list[Tensor | None],
    padding_ids: list[int | None],
    gain: Tensor,
    shift: Tensor | None,
    eps: float,
    keep: Tensor | None = None,
    rate: float = 0.0,
) -> Tensor:
    """dropout(LayerNorm(the sum of the tables' rows)). A table without ids already has one row per token."""
    first, *others = (
        table if index is None else F.embedding(index, table, padding_id)
        for table, index, padding_id in zip(tables, ids, padding_ids, strict=True)
    )
    return dropout(residual_norm(sum(others, first), None, None, gain, shift, eps), keep, rate)


def pre_norm(
    values: Tensor,
    stream: Tensor,
    gain: Tensor,
    shift: Tensor | None,
    eps: float,
    keep: Tensor | None = None,
    rate: float = 0.0,
    centered: bool = True,
) -> tuple[Tensor, Tensor]:
    """The norm of stream + dropout(values), and that sum."""
    stream = stream + dropout(values, keep, rate)
    return residual_norm(stream, None, None, gain, shift, eps, centered=centered), stream


def gated_activation(values: Tensor, function: str = "gelu", keep: Tensor | None = None, rate: float = 0.0) -> Tensor:
    """dropout(function(first half of each row) * second half)."""
    inputs, gates = values.chunk(2, dim=1)
    return dropout(bias_activation(inputs, None, function) * gates, keep, rate)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions on [rows, heads, head_dim]: dimensions i and i + head_dim / 2 turn as a pair, in fp32.

    `cos` and `sin` are [rows, head_dim], with two equal halves.
    """
    wide = heads.to(torch.promote_types(heads.dtype, torch.float32))
    first, second = wide.chunk(2, dim=2)
    return (wide * cos[:, None] + torch.cat([-second, first], dim=2) * sin[:, None]).to(heads.dtype)
