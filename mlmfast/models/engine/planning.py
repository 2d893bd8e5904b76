"""Deciding how a call is served: as a checked, packed batch, or by stock's code. This is its only host read."""

import logging
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlmfast.checks import INT32_MAX, check_integer
from mlmfast.kernels import native
from mlmfast.kernels.cpu_products import usual_row_count
from mlmfast.kernels.packing import Limits, Packed, Summary, pack
from mlmfast.models.engine.batch import Batch, PooledRows, first_entries_of
from mlmfast.models.engine.family import Stock
from mlmfast.models.engine.padding import WAY_TO_SKIP, Padding, hint_at_skipping
from mlmfast.models.engine.request import Request
from mlmfast.models.engine.request_checks import (
    boundaries_of,
    broadcast_ids,
    checked_labels,
    checked_mask,
    checked_shape,
)
from mlmfast.models.engine.traits import LayerFacts, Traits, traits_of
from mlmfast.ops.backend import compute_dtype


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


_EVERY_ROW = Reads()
_POSITIONS_JUMP = "position_ids jump and there is no attention_mask, which versions of transformers read differently"
_log = logging.getLogger("mlmfast")


def log_path(message: str, *values: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _log.debug(message, *values)


def prepare(base: Stock, request: Request, reads: Reads = _EVERY_ROW, traits: Traits | None = None) -> Batch | Fallback:
    """The batch, unless its values send it to stock's code. The model itself is taken to be fit."""
    traits = traits or traits_of(base)
    device = traits.device
    shape = checked_shape(request.input_ids, request.inputs_embeds, traits.width, device)
    mask = checked_mask(request.attention_mask, shape, device)
    labels = checked_labels(reads.labels, shape, device)
    type_ids = broadcast_ids("token_type_ids", request.token_type_ids, shape, device) if traits.type_count else None
    position_ids = broadcast_ids("position_ids", request.position_ids, shape, device)
    if reads.max_labels is not None:
        check_integer("max_labels", reads.max_labels)

    boundaries = boundaries_of(request, position_ids, shape, traits.first_position, device)
    if boundaries is None:
        return Fallback(_POSITIONS_JUMP)
    cu_seqlens, max_length = boundaries
    if position_ids is None:
        max_length = _within_positions(max_length, traits, request, is_packed=cu_seqlens is not None)

    capacity, most_selected = (0, 1) if labels is None else (reads.max_labels, max_length)
    pooled, marks = None, reads.marks
    if reads.pooling is not None and reads.pooling.is_one_row:
        passes_over = mask if reads.pooling is PooledRows.FIRST_UNMASKED else None
        pooled = first_entries_of(shape, cu_seqlens, passes_over, device)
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
        Limits(traits.vocab_size, traits.type_count, traits.position_count, reads.class_count),
        max_length=max_length,
        cu_seqlens=cu_seqlens,
        input_ids=request.input_ids,
        attention_mask=mask,
        type_ids=type_ids,
        position_ids=position_ids,
        labels=labels,
        also_selected=marks,
        pad_token_id=traits.padding_id,
        first_position=traits.first_position,
        max_labels=capacity,
        read=waits,
    )
    packed, summary = packed_as_read(keeps_padding=reads.padding is not Padding.SKIPPED)
    if summary is not None and reads.padding is Padding.SKIPPED and _reaches_padding(traits, packed, summary, pooled):
        packed, summary = packed_as_read(keeps_padding=True)
    longest = max_length
    if summary is not None:
        longest, most_selected = summary.longest, summary.most_selected
        if reason := _batch_obstacle(base, traits.layers, packed, summary):
            return Fallback(f"{reason}. {WAY_TO_SKIP}" if reads.padding is Padding.RETURNED else reason)
        if reads.padding is Padding.RETURNED:
            hint_at_skipping(base, summary)
    if traits.takes_spare_rows and not torch.compiler.is_compiling():
        packed = _in_usual_sizes(packed, compute_dtype(device, traits.dtype))
    if not base._is_probe:
        rows = packed.packed_ids.shape[0]
        log_path("packed path on the %s backend: %d rows from %d×%d", traits.backend.NAME, rows, *shape)
    return Batch(
        backend=traits.backend,
        survey=traits.survey,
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
        seed=traits.backend.draw_seed(device) if traits.drops else None,
        parameter_dtype=traits.dtype,
        norm_first=traits.norm_first,
    )


def _within_positions(max_length: int, traits: Traits, request: Request, is_packed: bool) -> int:
    """The bound on the lengths, where the model numbers the positions itself. Packing checks what this cannot."""
    most_tokens = traits.position_count - traits.first_position
    if is_packed:
        return min(max_length, most_tokens)
    if max_length > most_tokens and (request.input_ids is None or not traits.first_position):
        raise ValueError(f"the input has {max_length} tokens, but the model's limit is {most_tokens}")
    return max_length


@torch.compiler.assume_constant_result
def _packs_on_a_copy(device: str) -> bool:
    return device != "cpu" and not native.asserts_on(torch.device(device))


def _reaches_padding(traits: Traits, packed: Packed, summary: Summary, pooled: Tensor | None) -> bool:
    """Whether the loss, a pooler or a masked token would read the padding that was skipped."""
    if summary.labels_on_padding:
        return True
    if summary.padded_starts and traits.has_pooler:
        return True
    if summary.padded_starts and pooled is not None and (packed.row_of_entry[pooled[pooled >= 0]] < 0).any():
        return True
    return summary.fillers > 0 and traits.layers.masked_attend_evenly


def _batch_obstacle(base: Stock, layers: LayerFacts, packed: Packed, summary: Summary) -> str | None:
    if summary.displaced and (layers.windows or layers.has_distance_terms):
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
    reach = layers.windows[0] if layers.windows else INT32_MAX
    fillers = packed.cu_seqlens.diff() - packed.key_counts
    return bool((fillers > torch.where(packed.key_counts > 0, reach, 0)).any())


def _in_usual_sizes(packed: Packed, dtype: torch.dtype) -> Packed:
    """Slots are added only with gradients on. The losses pass over them, but `Encoder` reads every slot's result."""
    rows, slots = packed.packed_ids.shape[0], packed.row_of_slot.shape[0]
    usual = usual_row_count(rows, dtype), usual_row_count(slots, dtype) if torch.is_grad_enabled() else slots
    return packed if usual == (rows, slots) else packed.with_spares(*usual)
