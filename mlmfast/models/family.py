"""What the packed encoder needs to know about a family of models: its classes, and where its modules are."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import nn


class EmbeddingParts(NamedTuple):
    words: Any
    types: Any  # None if the family has none, as with the positions
    positions: Any
    norm: nn.LayerNorm
    dropout_rate: float  # 0 outside training, as are the rates below
    first_position: int = 0  # RoBERTa's follows the padding id


class PostNormParts(NamedTuple):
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


class PreNormParts(NamedTuple):
    qkv: Any
    out: Any
    up: Any  # makes the activation's input and its gate
    down: Any
    activation: Any
    first_norm: nn.LayerNorm | None
    second_norm: nn.LayerNorm
    head_dim: int
    scale: float
    dropout_rates: tuple[float, float, float]  # of attention, after it, and after the gate
    window: int | None
    rotation: str  # which of the encoder's rotary tables


class HeadParts(NamedTuple):
    dense: Any
    activation: Any
    norm: nn.LayerNorm
    decoder: Any


class Task(Enum):
    MASKED_LM = auto()
    PRE_TRAINING = auto()
    SEQUENCES = auto()
    CHOICES = auto()
    TOKENS = auto()
    ANSWERS = auto()


class Pooling(Enum):
    FIRST = auto()
    FIRST_UNMASKED = auto()
    MEAN = auto()


# Dotted paths to submodules, and the stock class or classes that each may have.
Expected = Mapping[str, type[nn.Module] | tuple[type[nn.Module], ...]]


class Head(NamedTuple):
    task: Task
    # For a masked LM, what the packed path does in its own way. For a pooled head, what reads only the first position.
    expected: Expected = MappingProxyType({})


@dataclass(frozen=True, eq=False)
class Family:
    base_class: type[nn.Module]
    embeddings_class: type[nn.Module]
    layer_class: type[nn.Module]
    output_class: type
    heads: Mapping[type[nn.Module], Head]
    bypassed_in_base: Expected  # submodules whose forward the packed path does in its own way
    bypassed_in_layer: Expected
    layers: Callable[[Any], Sequence[nn.Module]]
    embedding_parts: Callable[[Any], EmbeddingParts]
    layer_parts: Callable[[Any], PostNormParts | PreNormParts]
    head_parts: Callable[[Any], HeadParts]
    pooling: Callable[[Any], Pooling] = lambda model: Pooling.FIRST
    # The reason, if any, why this encoder or head must run stock's code for this call.
    obstacle: Callable[[Any, dict[str, Any]], str | None] = lambda model, call: None
    pre_norm: bool = False  # with `rotary_emb` and `final_norm` in the encoder
    library_losses: bool = False  # The masked-LM loss is fp32, and the answer loss reads `num_items_in_batch`.


def active_rate(dropout: nn.Module) -> float:
    return dropout.p if isinstance(dropout, nn.Dropout) and dropout.training else 0.0
