"""Deciding how a call is served: as a checked, packed batch, or by stock's code. This is its only host read."""

import logging
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mlmfast.checks import INT32_MAX, check_integer
from mlmfast.kernels import native
from mlmfast.kernels.cpu_products import usual_row_count
from mlmfast.kernels.packing import Limits, Packed, Summary, pack
from mlmfast.models.engine.batch import Batch, PooledRows, first_entries_of
from mlmfast.models.engine.family import EmbeddingParts, Stock, family_of
from mlmfast.models.engine.padding import WAY_TO_SKIP, Padding, hint_at_skipping
from mlmfast.models.engine.plain import unwrapped
from mlmfast.models.engine.request import Request
from mlmfast.models.engine.request_checks import (
    boundaries_of,
    broadcast_ids,
    checked_labels,
    checked_mask,
    checked_shape,
)
from mlmfast.models.engine.submodules import working_dtype
from mlmfast.models.engine.survey import Survey, survey_of
from mlmfast.ops.backend import compute_dtype, load_backend, select_backend


class Reads(NamedTuple):
    """Which rows a head reads. They are the selected rows, which are all that the last layer needs to compute."""

    labels: Tensor | None = None
    class_count: int = 0
    max_labels: int | None = None
    pooling: PooledRows | None = None
    marks: Tensor | None = None  # more entries, beside labels and without pooling; `max_labels` counts them too
    padding: Padding = Padding.SKIPPED


class Fallback(NamedTuple):
    """The call must run transformers' own code."""

    reason: str


class LayerFacts(NamedTuple):
    """All that planning needs to know of a model's layers."""

    drops: bool
    least_window: int | None
    has_distance_terms: bool
    masked_attend_evenly: bool
    takes_any_row_count: bool = False  # Its products are never a library's, which would prepare for each new count.


_EVERY_ROW = Reads()
_log = logging.getLogger("mlmfast")


def log_path(message: str, *values: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _log.debug(message, *values)


def row_count(module: Stock, otherwise: int) -> int:
    """The rows of an Embedding's or a Linear's weight. An adapter or a shard may not show them."""
    if type(module) in (nn.Embedding, nn.Linear) and module.weight.ndim == 2:
        return module.weight.shape[0]
    return getattr(module, "num_embeddings", otherwise)


def prepare(base: Stock, request: Request, reads: Reads = _EVERY_ROW, survey: Survey | None = None) -> Batch | Fallback:
    """The batch, unless its values send it to stock's code. The model itself is taken to be fit.

    `survey` is the encoder's, if one was taken in this call.
    """
    survey = survey or survey_of(base)
    layers = survey.remembered(layer_facts, base)
    config, family = base.config, family_of(base)
    parts, gain = family.embeddings_of(base), family.some_gain(base)
    device, limits, first_position = gain.device, _limits(config, parts, reads), family.first_position_of(base)
    hidden_dtype = working_dtype(gain, parts.words)
    shape = checked_shape(request.input_ids, request.inputs_embeds, parts.width or config.hidden_size, device)
    mask = checked_mask(request.attention_mask, shape, device)
    labels = checked_labels(reads.labels, shape, device)
    type_ids = None if parts.types is None else broadcast_ids("token_type_ids", request.token_type_ids, shape, device)
    position_ids = broadcast_ids("position_ids", request.position_ids, shape, device)
    if reads.max_labels is not None:
        check_integer("max_labels", reads.max_labels)

    boundaries = boundaries_of(request, position_ids, shape, first_position, device)
    if boundaries is None:
        return Fallback(
            "position_ids jump and there is no attention_mask, which versions of transformers read differently"
        )
    cu_seqlens, max_length = boundaries
    most_tokens = limits.position_count - first_position
    if position_ids is None and cu_seqlens is not None:
        max_length = min(max_length, most_tokens)
    elif position_ids is None and max_length > most_tokens and (request.input_ids is None or not first_position):
        raise ValueError(f"the input has {max_length} tokens, but the model's limit is {most_tokens}")

    capacity, most_selected = (0, 1) if labels is None else (reads.max_labels, max_length)
    pooled, marks = None, reads.marks
    if reads.pooling is not None and reads.pooling.is_one_row:
        pooled = first_entries_of(
            shape, cu_seqlens, mask if reads.pooling is PooledRows.FIRST_UNMASKED else None, device
        )
        marks = torch.zeros(shape, dtype=torch.bool, device=device)
        marks.view(-1).index_fill_(0, pooled.clamp(min=0), True)
        capacity = None if capacity is None else capacity + len(pooled)
    # Nothing is read where shapes give every size, and the caller has shown that it does not want to wait.
    sizes_known = mask is None and capacity is not None
    waits = not (sizes_known and (cu_seqlens is not None or reads.max_labels is not None))
    # Where packing runs on the host it has waited already, and a read saves sizing tables by a bound that is far off.
    waits = waits or (request.max_length is None and _packs_on_a_copy(str(device)))
    packed_as_read = partial(
        pack,
        shape,
        device,
        limits,
        max_length=max_length,
        cu_seqlens=cu_seqlens,
        input_ids=request.input_ids,
        attention_mask=mask,
        type_ids=type_ids,
        position_ids=position_ids,
        labels=labels,
        also_selected=marks,
        pad_token_id=_padding_id(config, first_position),
        first_position=first_position,
        max_labels=capacity,
        read=waits,
    )
    packed, summary = packed_as_read(keeps_padding=reads.padding is not Padding.SKIPPED)
    if (
        summary is not None
        and reads.padding is Padding.SKIPPED
        and _reaches_padding(base, layers, packed, summary, pooled)
    ):
        packed, summary = packed_as_read(keeps_padding=True)
    longest = max_length
    if summary is not None:
        longest, most_selected = summary.longest, summary.most_selected
        if reason := _batch_obstacle(base, layers, packed, summary):
            return Fallback(f"{reason}. {WAY_TO_SKIP}" if reads.padding is Padding.RETURNED else reason)
        if reads.padding is Padding.RETURNED:
            hint_at_skipping(base, summary)
    backend = load_backend("torch", device) if base._is_probe else select_backend(device, hidden_dtype)
    if device.type == "cpu" and not (layers.takes_any_row_count or torch.compiler.is_compiling() or _counts_ids(parts)):
        packed = _in_usual_sizes(packed, compute_dtype(device, hidden_dtype))
    drops = parts.dropout_rate or layers.drops
    if not base._is_probe:
        log_path("packed path on the %s backend: %d rows from %d×%d", backend.NAME, len(packed.packed_ids), *shape)
    return Batch(
        backend=backend,
        survey=survey,
        device=device,
        shape=shape,
        packed=packed,
        summary=summary,
        inputs_embeds=request.inputs_embeds,
        given_boundaries=cu_seqlens,
        pooled_entries=pooled,
        selects_pooled_alone=pooled is not None and labels is None,
        longest=longest,
        most_selected=most_selected,
        # One seed for the call, drawn outside the layers, so that a checkpointed layer meets the same one again.
        seed=backend.draw_seed(device) if drops else None,
        parameter_dtype=hidden_dtype,
        norm_first=family.final_norm(base) is not None,
    )


@torch.compiler.assume_constant_result
def _packs_on_a_copy(device: str) -> bool:
    return device != "cpu" and not native.asserts_on(torch.device(device))


def _limits(config: Stock, parts: EmbeddingParts, reads: Reads) -> Limits:
    has_positions = parts.positions is not None
    return Limits(
        vocab_size=row_count(parts.words, config.vocab_size),
        type_count=0 if parts.types is None else row_count(parts.types, config.type_vocab_size),
        position_count=row_count(parts.positions, config.max_position_embeddings) if has_positions else INT32_MAX,
        class_count=reads.class_count,
    )


def _padding_id(config: Stock, first_position: int) -> int:
    """Where positions pass over an id, that is the one, whatever the config says."""
    if first_position:
        return first_position - 1
    return -1 if config.pad_token_id is None else config.pad_token_id


def _reaches_padding(base: Stock, layers: LayerFacts, packed: Packed, summary: Summary, pooled: Tensor | None) -> bool:
    """Whether the loss, a pooler or a masked token would read the padding that was skipped."""
    if summary.labels_on_padding:
        return True
    if summary.padded_starts and base._modules.get("pooler") is not None:
        return True
    if summary.padded_starts and pooled is not None and (packed.row_of_entry[pooled[pooled >= 0]] < 0).any():
        return True
    return summary.fillers > 0 and layers.masked_attend_evenly


def _batch_obstacle(base: Stock, layers: LayerFacts, packed: Packed, summary: Summary) -> str | None:
    if summary.displaced and (layers.least_window is not None or layers.has_distance_terms):
        return "a masked position comes before a token, and packing would change the distances that its attention reads"
    if not summary.fillers:
        return None
    implementation = base.config._attn_implementation or ""
    if implementation.startswith("flash_attention"):
        return "masked positions are read, and under FlashAttention they attend to nothing"
    if implementation == "eager" and _has_blind_fillers(layers, packed):
        return "a masked token has no key within its reach, where eager attention looks evenly at every position"
    return None


def _has_blind_fillers(layers: LayerFacts, packed: Packed) -> bool:
    """Under a window, a sequence's fillers follow its keys."""
    reach = INT32_MAX if layers.least_window is None else layers.least_window
    fillers = packed.cu_seqlens.diff() - packed.key_counts
    return bool((fillers > torch.where(packed.key_counts > 0, reach, 0)).any())


def _counts_ids(parts: EmbeddingParts) -> bool:
    """Such a table would count the ids of spare rows too."""
    return any(getattr(table, "scale_grad_by_freq", False) for table in (parts.words, parts.types, parts.positions))


def _in_usual_sizes(packed: Packed, dtype: torch.dtype) -> Packed:
    """Slots are added only with gradients on. The losses pass over them, but `Encoder` reads every slot's result."""
    rows, slots = packed.packed_ids.shape[0], packed.row_of_slot.shape[0]
    usual = usual_row_count(rows, dtype), usual_row_count(slots, dtype) if torch.is_grad_enabled() else slots
    return packed if usual == (rows, slots) else packed.with_spares(*usual)


def layer_facts(base: Stock) -> LayerFacts:
    family = family_of(base)
    layers = [family.blocks(unwrapped(layer)) for layer in family.layers(base)]
    windows = [layer.attention.window for layer in layers if layer.attention.window is not None]
    return LayerFacts(
        drops=any(layer.drops for layer in layers),
        least_window=min(windows) if windows else None,
        has_distance_terms=any(layer.attention.has_distance_terms for layer in layers),
        masked_attend_evenly=any(layer.attention.masked_attend_evenly for layer in layers),
    )
