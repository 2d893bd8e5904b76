"""All that planning reads of an encoder."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from mlmfast.checks import INT32_MAX
from mlmfast.kernels.interface import Kernels
from mlmfast.models.engine.blocks import Layer
from mlmfast.models.engine.family import Stock, family_of
from mlmfast.models.engine.plain import unwrapped
from mlmfast.models.engine.submodules import working_dtype
from mlmfast.models.engine.survey import Survey, survey_of
from mlmfast.ops.backend import load_backend, select_backend


class LayerFacts(NamedTuple):
    drops: bool
    windows: list[int]  # each once, the narrowest first
    has_distance_terms: bool
    masked_attend_evenly: bool


class Traits(NamedTuple):
    """They are read at each call of a model that the caller holds, and once for a prepared one."""

    survey: Survey
    layers: LayerFacts
    device: torch.device
    dtype: torch.dtype  # of the parameters
    backend: Kernels
    width: int  # of the embedding tables
    vocab_size: int
    type_count: int  # 0 without a table of token types
    position_count: int
    first_position: int
    padding_id: int
    drops: bool
    norm_first: bool
    has_pooler: bool
    takes_spare_rows: bool  # with which a library's products meet the same few shapes again


def traits_of(base: Stock, survey: Survey | None = None) -> Traits:
    """`survey` is the encoder's, if one was taken in this call."""
    config, family, survey = base.config, family_of(base), survey or survey_of(base)
    parts, gain, first_position = family.embeddings_of(base), family.some_gain(base), family.first_position_of(base)
    layers, dtype = survey.remembered(_layer_facts, base), working_dtype(gain, parts.words)
    # Such a table would count the ids of spare rows too.
    counts_ids = any(getattr(own, "scale_grad_by_freq", False) for own in (parts.words, parts.types, parts.positions))
    return Traits(
        survey=survey,
        layers=layers,
        device=gain.device,
        dtype=dtype,
        backend=load_backend("torch", gain.device) if base._is_probe else select_backend(gain.device, dtype),
        width=parts.width or config.hidden_size,
        vocab_size=_row_count(parts.words, config, "vocab_size"),
        type_count=0 if parts.types is None else _row_count(parts.types, config, "type_vocab_size"),
        position_count=INT32_MAX
        if parts.positions is None
        else _row_count(parts.positions, config, "max_position_embeddings"),
        first_position=first_position,
        padding_id=_padding_id(config, first_position),
        drops=bool(parts.dropout_rate) or layers.drops,
        norm_first=family.final_norm(base) is not None,
        has_pooler=base._modules.get("pooler") is not None,
        takes_spare_rows=gain.device.type == "cpu" and not counts_ids,
    )


def _row_count(table: Stock, config: Stock, setting: str) -> int:
    """An adapter or a shard may not show its weight's rows."""
    if type(table) in (nn.Embedding, nn.Linear) and table.weight.ndim == 2:
        return table.weight.shape[0]
    return getattr(table, "num_embeddings", getattr(config, setting))


def _padding_id(config: Stock, first_position: int) -> int:
    """Where positions pass over an id, that is the one, whatever the config says."""
    if first_position:
        return first_position - 1
    return -1 if config.pad_token_id is None else config.pad_token_id


def _layer_facts(base: Stock) -> LayerFacts:
    family = family_of(base)
    return facts_of([family.blocks(unwrapped(layer)) for layer in family.layers(base)])


def facts_of(layers: Sequence[Layer]) -> LayerFacts:
    return LayerFacts(
        drops=any(rate for layer in layers for rate in layer.dropout_rates),
        windows=sorted({layer.attention.window for layer in layers if layer.attention.window is not None}),
        has_distance_terms=any(layer.attention.has_distance_terms for layer in layers),
        masked_attend_evenly=any(layer.attention.masked_attend_evenly for layer in layers),
    )
