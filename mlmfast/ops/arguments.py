"""The groups of arguments that both backends take."""

from typing import NamedTuple

import torch
from torch import Tensor


class Dropout(NamedTuple):
    """The torch backend reads only the rate. For Triton, no seed means no dropout."""

    seed: Tensor | None = None
    site: int = 0  # tells apart the dropouts that share a seed
    rate: float = 0.0


class Sequences(NamedTuple):
    """Which queries attend to which keys. The tensors are contiguous int32."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    seqused_k: Tensor | None
    max_seqlen_q: int
    max_seqlen_k: int
    window: int | None = None


class RowMap(NamedTuple):
    """Result row i is row sources[i], or zeros for -1. No source row is used twice."""

    sources: Tensor
    inverse: Tensor


class Norm(NamedTuple):
    gain: Tensor
    shift: Tensor | None
    eps: float


class Rotation(NamedTuple):
    """[rows, head_dim] each, with two equal halves."""

    cos: Tensor
    sin: Tensor


class LayerWeights(NamedTuple):
    """A post-norm layer's parameters, in the order in which the fused layer's backward pass makes their gradients."""

    query: Tensor
    key: Tensor
    value: Tensor
    query_bias: Tensor
    key_bias: Tensor
    value_bias: Tensor
    out: Tensor
    up: Tensor
    down: Tensor
    up_bias: Tensor
    first_gain: Tensor
    first_shift: Tensor
    out_bias: Tensor
    second_gain: Tensor
    second_shift: Tensor
    down_bias: Tensor


class PreNormWeights(NamedTuple):
    """The parameters of a pre-norm layer without biases."""

    qkv: Tensor
    out: Tensor
    up: Tensor
    down: Tensor
    first_gain: Tensor | None
    second_gain: Tensor


class LayerPlan(NamedTuple):
    """Everything else that one call of a layer needs."""

    sequences: Sequences
    kept_rows: RowMap | None  # the only rows whose output is read; all rows still give keys and values
    head_dim: int
    scale: float
    tanh: bool  # which form of GELU
    first_eps: float
    second_eps: float
    attention_dropout: Dropout
    first_dropout: Dropout
    second_dropout: Dropout

    @property
    def selections(self) -> tuple[RowMap | None, RowMap | None]:
        """The rows kept before attention and after it. A window needs every query in its place."""
        return (self.kept_rows, None) if self.sequences.window is None else (None, self.kept_rows)


def draw_seed(device: torch.device) -> Tensor:
    """From torch's generator and in device memory: `manual_seed` sets it, and each replay of a graph renews it."""
    return torch.randint(2**63 - 1, (1,), device=device)
