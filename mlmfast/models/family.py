"""What the packed encoder needs to know about a family of models: its classes, and where its modules are."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn


class EmbeddingParts(NamedTuple):
    words: Any
    types: Any
    positions: Any
    norm: nn.LayerNorm
    dropout_rate: float  # 0 outside training, as are the rates below


class LayerParts(NamedTuple):
    query: Any
    key: Any
    value: Any
    out: Any
    up: Any
    down: Any
    activation: Any
    first_norm: nn.LayerNorm
    second_norm: nn.LayerNorm
    head_dim: int
    scale: float
    dropout_rates: tuple[float, float, float]  # of attention, after it, and after the feed-forward


class HeadParts(NamedTuple):
    dense: Any
    activation: Any
    norm: nn.LayerNorm
    decoder: Any


# Dotted paths to the submodules whose forward the packed path does in its own way, and their stock classes.
Bypassed = Mapping[str, type[nn.Module]]


@dataclass(frozen=True, eq=False)
class Family:
    base_class: type[nn.Module]
    embeddings_class: type[nn.Module]
    layer_class: type[nn.Module]
    masked_lm_class: type[nn.Module]
    bypassed_in_base: Bypassed
    bypassed_in_layer: Bypassed
    bypassed_in_masked_lm: Bypassed
    layers: Callable[[Any], Sequence[nn.Module]]
    embedding_parts: Callable[[Any], EmbeddingParts]
    layer_parts: Callable[[Any], LayerParts]
    head_parts: Callable[[Any], HeadParts]


def active_rate(dropout: nn.Dropout) -> float:
    return dropout.p if dropout.training else 0.0
