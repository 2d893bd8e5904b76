"""A layer as data: an attention block and a feed-forward block. Each family fills these from its own modules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from mlmfast.kernels.interface import Rotation

# A module or function of stock's, or else the name under which the kernels know it.
Activation = Callable[[Tensor], Tensor] | str


@dataclass(frozen=True)
class Rotary:
    table: str = ""  # its key in `Positions.rotations`


@dataclass(frozen=True)
class RelativeBias:
    """`Positions.table` has a bias for each head and distance."""


@dataclass(frozen=True)
class Disentangled:
    """`Positions.table` has a vector for each bucket of distances, from which the layer makes keys and queries."""

    to_keys: nn.Module | None
    to_queries: nn.Module | None
    dropout: nn.Module


class Positions(NamedTuple):
    """What all layers of one call share. Distances run from -reach to reach - 1, with the batch's `reach`."""

    rotations: Mapping[str, Rotation] = {}
    table: Tensor | None = None
    buckets: Tensor | None = None  # int32: the table's row for each distance


class AttentionBlock(NamedTuple):
    qkv: tuple[nn.Module, ...]  # three linear layers, or one that makes all three
    out: nn.Module
    norm: nn.Module | None
    head_dim: int
    scale: float
    weights_dropout: float  # Rates are 0 outside training.
    output_dropout: float
    positions: Rotary | RelativeBias | Disentangled | None = None
    window: int | None = None
    sharing: int = 1  # query heads for each key head
    masked_attend_evenly: bool = False  # A masked token takes the mean of all its row's values, masked ones too.
    query_key_norms: tuple[nn.Module, ...] = ()  # each over all heads, before any rotation; only with three layers
    output_scale: float = 1.0  # only in a pre-norm layer, and in place of a dropout

    @property
    def has_distance_terms(self) -> bool:
        return isinstance(self.positions, RelativeBias | Disentangled)


class FeedForwardBlock(NamedTuple):
    up: tuple[nn.Module, ...]  # If gated, the activation's input and then its factor, from one layer or from two.
    activation: Activation
    down: nn.Module
    norm: nn.Module
    output_dropout: float
    gated: bool = False
    inner_dropout: float = 0.0  # before `down`, and only in a gated block
    output_scale: float = 1.0  # as attention's


class Layer(NamedTuple):
    attention: AttentionBlock
    feed_forward: FeedForwardBlock
    norm_first: bool = False  # Each block's norm reads its input. Otherwise it follows the sum with the residual.

    @property
    def dropout_rates(self) -> list[float]:
        attention, feed_forward, _ = self
        of_attention = [attention.weights_dropout, attention.output_dropout]
        return [*of_attention, feed_forward.inner_dropout, feed_forward.output_dropout]


def active_rate(dropout: nn.Module) -> float:
    return dropout.p if isinstance(dropout, nn.Dropout) and dropout.training else 0.0
