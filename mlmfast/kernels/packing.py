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
    read: bool,
) -> tuple[Packed, Summary | None]:
    """Packs tensors of one `shape`, split at `cu_seqlens` or else every `max_length` entries.

    The selected rows are those with a label or a mark in `also_selected`; `max_labels` bounds them together.

    With `read`, the summary comes to the host, a fault raises, and the buffers are cut to what is used (at
    least one row and one slot). Without it, nothing waits: sizes follow from shapes, and a card asserts.
    """
    entries = torch.Size(shape).numel()
    sequences = -(-entries // max_length) if cu_seqlens is None else cu_seqlens.shape[0] - 1
    capacity = entries if max_labels is None else min(max(max_labels, 1), entries)
    capacity = 0 if labels is None and also_selected is None else capacity
    arrays = [cu_seqlens, input_ids, attention_mask, type_ids, position_ids, labels, also_selected]
    if any(array is not None and array.shape != shape for array in arrays[1:]):
        raise ValueError(f"every tensor of a batch must have the shape {list(shape)}")
    sizes = [entries, sequences, max_length, capacity, first_position]
    *results, summary = _pack(arrays, sizes, list(limits), pad_token_id, ignore_index, read, device)
    if not read:
        return Packed(*results), None
    counts = Summary(*summary.tolist())
    _raise_fault(counts, arrays, sizes, limits, pad_token_id)
    rows, slots = max(counts.rows, 1), max(counts.selected, 1)
    return Packed(*results[:4], *(x[:rows] for x in results[4:9]), *(x[:slots] for x in results[9:])), counts


@opaque
def _pack(
    arrays: list[Tensor | None],
    sizes: list[int],
    limits: list[int],
    pad_token_id: int,
    ignore_index: int,
    read: bool,
    device: torch.device,
) -> list[Tensor]:
    entries, sequences, max_length, capacity, first_position = sizes
    lengths = [sequences + 1] * 2 + [sequences] + [entries] * 6 + [capacity] * 2
    results = [torch.empty(length, dtype=torch.int32, device=device) for length in lengths]
    summary = torch.empty(len(Summary._fields), dtype=torch.int64, device=device)
    names = ("boundaries", "input_ids", "attention_mask", "type_ids", "position_ids", "labels", "also_selected")
    scratch = {name: torch.empty_like(results[2]) for name in ("labels_on_padding", "displaced")}
    native.run(
        "pack",
        dict(zip(names, arrays, strict=True)),
        dict(zip(Packed._fields, results, strict=True), summary=summary, **scratch),
        sequences=sequences,
        tokens=entries,
        max_length=max_length,
        capacity=capacity,
        first_position=first_position,
        pad_token_id=pad_token_id,
        ignore_index=ignore_index,
        assert_on_device=not read,
        **Limits(*limits)._asdict(),
    )
    if not read and has_data(summary) and not native.asserts_on(device):
        _raise_fault(Summary(*summary.tolist()), arrays, sizes, Limits(*limits), pad_token_id)
    return [*results, summary]


def _raise_fault(
    counts: Summary, arrays: list[Tensor | None], sizes: list[int], limits: Limits, pad_token_id: int
) -> None:
    cu_seqlens, input_ids, _, type_ids, position_ids, labels, _ = arrays
    entries, _, max_length, capacity, first_position = sizes
    shift = 0 if cu_seqlens is None else first_position

    def tokens_in(sequence: int) -> int:
        return 0 if input_ids is None else int((input_ids[sequence] != pad_token_id).sum())

    native.raise_fault(
        counts.fault,
        {
            Fault.BOUNDARY: ("cu_seq_lens_q", cu_seqlens, entries),
            Fault.LENGTH: ("the limit (max_length_q, or the model's positions)", cu_seqlens, max_length),
            Fault.TOKEN_ID: ("input_ids", input_ids, limits.vocab_size - 1),
            Fault.TYPE_ID: ("token_type_ids", type_ids, limits.type_count - 1),
            Fault.POSITION: ("position_ids", position_ids, limits.position_count - 1 - shift),
            Fault.TOKEN_COUNT: ("the model's limit", tokens_in, limits.position_count - first_position),
            Fault.LABEL: ("labels", labels, limits.class_count - 1),
            Fault.LABEL_COUNT: ("max_labels", counts.selected, capacity),
        },
    )


def as_mask(attention_mask: Tensor) -> Tensor:
    """The mask in a dtype that the native module reads."""
    return attention_mask if attention_mask.dtype in (torch.int64, torch.int32) else attention_mask.bool()
