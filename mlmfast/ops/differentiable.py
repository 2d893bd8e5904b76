"""Single ops under autograd, for the heads and the public ops. Each is one of those that the layers are made of."""

import torch
from torch import Tensor

from mlmfast.kernels.interface import NO_DISTANCES, NO_DROPOUT, Distances, Dropout, Heads, Kernels, Norm, Sequences
from mlmfast.ops.passes import rows as gathering
from mlmfast.ops.passes.activations import activate
from mlmfast.ops.passes.layer_norm import Branch, normalize_sum
from mlmfast.ops.passes.linear import multiply
from mlmfast.ops.passes.packed_attention import HeadShape, attend
from mlmfast.ops.passes.rows import RowMap
from mlmfast.ops.passes.runner import Eager, Rows


def gather(kernels: Kernels, values: Tensor, rows: RowMap, dtype: torch.dtype) -> Tensor:
    return gathering.gather(Eager(kernels, dtype), values, rows, dtype)


def linear(kernels: Kernels, values: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """values @ weight.T + bias, in `dtype`."""
    return multiply(Eager(kernels, dtype), Rows(values), [weight], [] if bias is None else [bias])


def residual_norm(
    kernels: Kernels,
    values: Tensor,
    norm: Norm,
    *,
    bias: Tensor | None = None,
    dropout: Dropout = NO_DROPOUT,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """norm(dropout(values + bias) + residual), by default in the gain's dtype."""
    dtype = dtype or norm.gain.dtype
    return normalize_sum(Eager(kernels, values.dtype), residual, Branch(values, bias, dropout), norm, dtype).values


def bias_activation(kernels: Kernels, values: Tensor, bias: Tensor | None, function: str) -> Tensor:
    return activate(Eager(kernels, values.dtype), values, bias, function)


def attention(
    kernels: Kernels,
    heads: Heads,
    sequences: Sequences,
    scale: float,
    dropout: Dropout,
    distances: Distances = NO_DISTANCES,
) -> Tensor:
    q, k, v = heads
    shape, qkv = HeadShape(q.shape[2], q.shape[1] // k.shape[1]), [q.flatten(1), k.flatten(1), v.flatten(1)]
    return attend(Eager(kernels, q.dtype), qkv, shape, sequences, scale, dropout, distances).view(q.shape)
