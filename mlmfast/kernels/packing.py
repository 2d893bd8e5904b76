"""Packing a batch, checking its values and listing the rows that a head reads: the wrapper of csrc/packing.h.

An *entry* is a place in the caller's flattened batch, a *row* a place in the packed [tokens, hidden]
buffer, and a *slot* a place in the list of selected rows. Each map comes with its inverse, and holds -1
where there is no counterpart, so the backward pass of a gather is another gather.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mlmfast.kernels import native
from mlmfast.kernels.native import Fault
from mlmfast.kernels.opaque import has_data, opaque


class Limits(NamedTuple):
    """How many values each kind of id may take."""

    vocab_size: int = 0
    type_count: int = 0
    position_count: int = 0
    class_count: int = 0


class Summary(NamedTuple):
    """What the one host read brings back, in the order of csrc/packing.h."""

    fault: int
    rows: int
    longest: int
    selected: int
    most_selected: int  # in one sequence
    padded_starts: int  # sequences whose first entry is padding
    labels_on_padding: int
    displaced: int  # sequences in which packing changed the distances between entries
    fillers: int  # rows that are masked, but do not hold the padding id


class Packed(NamedTuple):
    """int32 tensors. Rows past the last sequence hold id 0, and slots past the last selected row hold -1."""

    cu_seqlens: Tensor  # [sequences + 1] boundaries in rows
    cu_selected: Tensor  # [sequences + 1] boundaries in slots
    key_counts: Tensor  # [sequences] how many of a sequence's first rows are keys
    row_of_entry: Tensor  # [entries]
    entry_of_row: Tensor  # [rows]
    slot_of_row: Tensor
    packed_ids: Tensor
    packed_types: Tensor
    packed_positions: Tensor
    row_of_slot: Tensor  # [slots]
    selected_labels: Tensor  # -1 in a row that is selected without a label

    def cut_to(self, rows: int, slots: int) -> "Packed":
        return Packed(  # torch 2.11 loses the fields of a `_replace` or `_make` that crosses a graph break.
            cu_seqlens=self.cu_seqlens,
            cu_selected=self.cu_selected,
            key_counts=self.key_counts,
            row_of_entry=self.row_of_entry,
            entry_of_row=self.entry_of_row[:rows],
            slot_of_row=self.slot_of_row[:rows],
            packed_ids=self.packed_ids[:rows],
            packed_types=self.packed_types[:rows],
            packed_positions=self.packed_positions[:rows],
            row_of_slot=self.row_of_slot[:slots],
            selected_labels=self.selected_labels[:slots],
        )

    def with_spares(self, rows: int, slots: int) -> "Packed":
        """Lengthened to these counts, by rows that no sequence has and slots that no row has."""

        def lengthened(values: Tensor, length: int, filler: int) -> Tensor:
            return values if len(values) == length else F.pad(values, (0, length - len(values)), value=filler)

        return self._replace(
            entry_of_row=lengthened(self.entry_of_row, rows, -1),
            slot_of_row=lengthened(self.slot_of_row, rows, -1),
            packed_ids=lengthened(self.packed_ids, rows, 0),
            packed_types=lengthened(self.packed_types, rows, 0),
            packed_positions=lengthened(self.packed_positions, rows, 0),
            row_of_slot=lengthened(self.row_of_slot, slots, -1),
            selected_labels=lengthened(self.selected_labels, slots, -1),
        )


class _Arrays(NamedTuple):
    """The caller's tensors, under their names in csrc/packing.h."""

    boundaries: Tensor | None
    input_ids: Tensor | None
    attention_mask: Tensor | None
    type_ids: Tensor | None
    position_ids: Tensor | None
    labels: Tensor | None
    also_selected: Tensor | None


class _Settings(NamedTuple):
    tokens: int  # entries
    sequences: int
    max_length: int
    capacity: int  # slots
    first_position: int
    pad_token_id: int
    ignore_index: int
    keeps_padding: bool


class _Results(NamedTuple):
    packed: Packed
    summary: Tensor


def pack(
    shape: tuple[int, ...],
    device: torch.device,
    limits: Limits,
    *,
    max_length: int,
    cu_seqlens: Tensor | None = None,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    type_ids: Tensor | None = None,
    position_ids: Tensor | None = None,
    labels: Tensor | None = None,
    also_selected: Tensor | None = None,
    pad_token_id: int = -1,
    first_position: int = 0,
    ignore_index: int = -100,
    max_labels: int | None = None,
    keeps_padding: bool = False,
    read: bool,
) -> tuple[Packed, Summary | None]:
    """Packs tensors of one `shape`, split at `cu_seqlens` or else every `max_length` entries.

    The selected rows are those with a label or a mark in `also_selected`; `max_labels` bounds them together.
    With `keeps_padding` every entry gets a row, and the masked ones are fillers.

    With `read`, the summary comes to the host, a fault raises, and the buffers are cut to what is used (at
    least one row and one slot). Without it, nothing waits: sizes follow from shapes, and a card asserts.
    """
    entries = torch.Size(shape).numel()
    sequences = -(-entries // max_length) if cu_seqlens is None else cu_seqlens.shape[0] - 1
    capacity = entries if max_labels is None else min(max(max_labels, 1), entries)
    capacity = 0 if labels is None and also_selected is None else capacity
    by_entry = (input_ids, attention_mask, type_ids, position_ids, labels, also_selected)
    if any(array is not None and array.shape != shape for array in by_entry):
        raise ValueError(f"every tensor of a batch must have the shape {list(shape)}")
    arrays = _Arrays(cu_seqlens, input_ids, attention_mask, type_ids, position_ids, labels, also_selected)
    settings = _Settings(
        entries, sequences, max_length, capacity, first_position, pad_token_id, ignore_index, keeps_padding
    )
    packed, summary = _pack(arrays, settings, limits, read, device)
    if not read:
        return packed, None
    counts = Summary(*summary.tolist())
    _raise_fault(counts, arrays, settings, limits)
    return packed.cut_to(rows=max(counts.rows, 1), slots=max(counts.selected, 1)), counts


@opaque
def _pack(arrays: _Arrays, settings: _Settings, limits: Limits, read: bool, device: torch.device) -> _Results:
    def integers(length: int) -> Tensor:
        return torch.empty(length, dtype=torch.int32, device=device)

    packed = Packed(
        cu_seqlens=integers(settings.sequences + 1),
        cu_selected=integers(settings.sequences + 1),
        key_counts=integers(settings.sequences),
        row_of_entry=integers(settings.tokens),
        entry_of_row=integers(settings.tokens),
        slot_of_row=integers(settings.tokens),
        packed_ids=integers(settings.tokens),
        packed_types=integers(settings.tokens),
        packed_positions=integers(settings.tokens),
        row_of_slot=integers(settings.capacity),
        selected_labels=integers(settings.capacity),
    )
    summary = torch.empty(len(Summary._fields), dtype=torch.int64, device=device)
    scratch = {"labels_on_padding": integers(settings.sequences), "displaced": integers(settings.sequences)}
    outputs = packed._asdict() | scratch | {"summary": summary}
    native.run("pack", arrays._asdict(), outputs, assert_on_device=not read, **settings._asdict(), **limits._asdict())
    if not read and has_data(summary) and not native.asserts_on(device):
        _raise_fault(Summary(*summary.tolist()), arrays, settings, limits)
    return _Results(packed, summary)


def _raise_fault(counts: Summary, arrays: _Arrays, settings: _Settings, limits: Limits) -> None:
    if counts.fault == native.NO_FAULT:
        return
    shift = 0 if arrays.boundaries is None else settings.first_position

    def tokens_in(sequence: int) -> int:
        return 0 if arrays.input_ids is None else int((arrays.input_ids[sequence] != settings.pad_token_id).sum())

    native.raise_fault(
        counts.fault,
        {
            Fault.BOUNDARY: ("cu_seq_lens_q", arrays.boundaries, settings.tokens),
            Fault.LENGTH: (
                "the limit (max_length_q, or the model's positions)",
                arrays.boundaries,
                settings.max_length,
            ),
            Fault.TOKEN_ID: ("input_ids", arrays.input_ids, limits.vocab_size - 1),
            Fault.TYPE_ID: ("token_type_ids", arrays.type_ids, limits.type_count - 1),
            Fault.POSITION: ("position_ids", arrays.position_ids, limits.position_count - 1 - shift),
            Fault.TOKEN_COUNT: ("the model's limit", tokens_in, limits.position_count - settings.first_position),
            Fault.LABEL: ("labels", arrays.labels, limits.class_count - 1),
            Fault.LABEL_COUNT: ("max_labels", counts.selected, settings.capacity),
        },
    )


def as_mask(attention_mask: Tensor) -> Tensor:
    """The mask in a dtype that the native module reads."""
    return attention_mask if attention_mask.dtype in (torch.int64, torch.int32) else attention_mask.bool()
