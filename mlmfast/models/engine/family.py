"""What the engine needs to know about a family of models: its classes, and where its modules are."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from mlmfast.models.engine.batch import Batch, PooledRows
from mlmfast.models.engine.blocks import Activation, Layer, Positions
from mlmfast.models.engine.request import Request

# A module of transformers. To a type checker, any attribute of an `nn.Module` is only "a Tensor or a Module".
Stock: TypeAlias = Any


class EmbeddingParts(NamedTuple):
    """rows = dropout(norm(before_norm(reweigh(words) + types + positions))). All but the words may be absent."""

    words: nn.Module
    types: nn.Module | None = None
    positions: nn.Module | None = None
    norm: nn.Module | None = None
    dropout_rate: float = 0.0  # only with a norm
    width: int | None = None  # of the tables, if it may differ from `hidden_size`
    reweigh: Callable[[Batch, Tensor], Tensor] | None = None
    before_norm: nn.Module | None = None
    only_for_ids: bool = False  # `inputs_embeds` goes straight to the layers.
    zeroes_masked: bool = False  # The row of a masked token becomes zeros.


class Transform(NamedTuple):
    dense: nn.Module
    activation: Activation
    norm: nn.Module


class HeadParts(NamedTuple):
    """logits = decoder(transform(hidden)) + bias"""

    transform: Transform | None
    decoder: nn.Module
    bias: Tensor | None = None  # where the decoder has none of its own
    reads_table: bool = False  # The decoder is an embedding table, which is not called: its rows are the weights.


class PairHead(NamedTuple):
    """The head of a pre-training model that judges two texts' relation from the pooler's output."""

    classifier: Callable[[Stock], nn.Module]
    label: str  # the argument's name
    output: str  # the field's name
    output_class: type


class HeadKind(Enum):
    MASKED_LM = auto()
    PRE_TRAINING = auto()  # a masked LM and a `PairHead`
    SEQUENCES = auto()
    CHOICES = auto()
    TOKENS = auto()
    UNMASKED_TOKENS = auto()  # Stock's own loss leaves padding out.
    ANSWERS = auto()


# Dotted paths to submodules, and the stock class or classes that each may have. NoneType allows none.
Expected = Mapping[str, type | tuple[type, ...]]


class Head(NamedTuple):
    task: HeadKind
    # For a masked LM, what the packed path does in its own way. For a pooled head, what reads only the first position.
    expected: Expected = MappingProxyType({})
    has_fp32_loss: bool = False  # of a head for tokens; the others' losses have their logits' dtype


@dataclass(frozen=True, eq=False)
class Family:
    """The functions take the bare encoder, unless a comment says otherwise."""

    base_class: type[nn.Module]
    embeddings_class: type[nn.Module] | None  # of `base.embeddings`; None if the encoder holds the table itself
    layer_class: type[nn.Module]
    output_class: type
    heads: Mapping[type[nn.Module], Head]
    bypassed_in_base: Expected  # submodules whose forward the packed path does in its own way
    bypassed_in_layer: Expected

    embedding_parts: Callable[[Stock], EmbeddingParts]  # of the embeddings module, if there is one
    layers: Callable[[Stock], Sequence[nn.Module]]  # in the order in which they run; one may come several times
    blocks: Callable[[Stock], Layer]  # of a layer
    head_parts: Callable[[Stock], HeadParts]  # of a model with a masked-LM head
    # Of the embeddings module. Above 0, positions are numbered as RoBERTa's are, from the padding id + 1.
    first_position: Callable[[Stock], int] = lambda embeddings: 0
    widening: Callable[[Stock], nn.Module | None] = lambda base: None  # a linear layer after the embeddings
    positions: Callable[[Stock, Batch, Tensor], Positions] = lambda base, batch, embedded: Positions()
    final_norm: Callable[[Stock], nn.Module | None] = lambda base: None
    pool: Callable[[Stock, Tensor], Tensor] = lambda base, states: base.pooler(states)
    pooling: Callable[[Stock], PooledRows] = lambda model: PooledRows.FIRST  # of a model with a pooled head
    pair_head: PairHead | None = None

    # The reason, if any, why this encoder, or this model's head, must run stock's code for this call.
    obstacle: Callable[[Stock, Request], str | None] = lambda base, request: None
    head_obstacle: Callable[[Stock, Request], str | None] = lambda model, request: None

    norm_class: type[nn.Module] = nn.LayerNorm
    library_losses: bool = False  # The masked-LM loss is fp32, and the answer loss reads `num_items_in_batch`.
    # Its forwards name `output_attentions`, `output_hidden_states` and `return_dict`, take None for the config's value,
    # pass no other option on, and collect hidden states without hooks.
    names_its_options: bool = False

    # What its published checkpoints hold, and no code of the family reads: the ends of weights' names.
    unread_weights: tuple[str, ...] = ()
    # Its published checkpoints name code of their own, which transformers has since taken in. It reads no key of this
    # mapping, and computes what the function of the config gives for it. None if they name no such code.
    adopted_settings: Callable[[Any], Mapping[str, Any]] | None = None

    def embeddings_of(self, base: Stock) -> EmbeddingParts:
        return self.embedding_parts(base if self.embeddings_class is None else base.embeddings)

    def first_position_of(self, base: Stock) -> int:
        return 0 if self.embeddings_class is None else self.first_position(base.embeddings)

    def some_gain(self, base: Stock) -> Tensor:
        """A parameter that shows the model's device and dtype. Unlike a linear layer, it is never wrapped."""
        norm: Stock = self.embeddings_of(base).norm or self.final_norm(base)
        return norm.weight


def family_of(module: Stock) -> Family:
    return module._family
