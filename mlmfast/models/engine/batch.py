"""A packed batch, and the ways between its rows and the caller's tensors."""

from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from mlmfast.kernels.interface import Kernels
from mlmfast.kernels.memory import in_memory
from mlmfast.kernels.packing import Packed, Summary
from mlmfast.kernels.segments import segment_sums
from mlmfast.models.engine.survey import Survey
from mlmfast.ops import differentiable
from mlmfast.ops.backend import autocast_dtype, compute_dtype
from mlmfast.ops.loss import selected_cross_entropy
from mlmfast.ops.passes.rows import RowMap

_REACH_STEP = 32  # The reach is a size of some products, and each new size costs the CPU a new kernel.


class PooledRows(Enum):
    """What a head reads of each sequence."""

    FIRST = auto()
    FIRST_UNMASKED = auto()
    MEAN = auto()
    EVERY_TOKEN = auto()

    @property
    def is_one_row(self) -> bool:
        return self in (PooledRows.FIRST, PooledRows.FIRST_UNMASKED)


class SharedTable:
    """Neither a named tuple nor a dataclass: FSDP looks into those, and would cast and hook both at every layer."""

    def __init__(self, parameter: Tensor, for_the_loss: Tensor) -> None:
        self.parameter = parameter
        self.for_the_loss = for_the_loss  # `Embedded.shared_table`


@dataclass
class Batch:
    backend: Kernels
    survey: Survey  # of the encoder, as the call began
    device: torch.device
    shape: tuple[int, int]  # of the caller's tensors
    packed: Packed
    summary: Summary | None  # None where nothing was read
    inputs_embeds: Tensor | None
    given_boundaries: Tensor | None  # of input that came packed
    pooled_entries: Tensor | None
    selects_pooled_alone: bool
    longest: int  # a bound on the rows of one sequence
    most_selected: int  # and on its selected rows
    seed: Tensor | None
    parameter_dtype: torch.dtype
    norm_first: bool  # whether the layers are pre-norm
    word_table: SharedTable | None = None  # set by the embeddings

    @property
    def selection(self) -> RowMap:
        return RowMap(self.packed.row_of_slot, self.packed.slot_of_row)

    @property
    def has_fillers(self) -> bool:
        """Rows that are masked, and so queries but not keys. A call with a mask always reads its summary."""
        return self.summary is not None and self.summary.fillers > 0

    def is_key(self) -> Tensor:
        """For each row."""
        ends_of_keys = self.packed.cu_seqlens[:-1] + self.packed.key_counts
        rows = torch.arange(len(self.packed.packed_ids), device=ends_of_keys.device)
        return rows < ends_of_keys[self.sequence_of_row()]

    def distances(self) -> Tensor:
        """From -reach to reach - 1, where no sequence is longer than the reach."""
        boundaries, longest = self.packed.cu_seqlens, self.longest
        if self.summary is None and boundaries.is_cpu and not torch.compiler.is_compiling():
            longest = int(boundaries.diff().max())  # The caller's bound may be far above it, and here a read is free.
        reach = (max(longest, 1) + _REACH_STEP - 1) // _REACH_STEP * _REACH_STEP
        return torch.arange(-reach, reach, device=boundaries.device)

    def stream_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Of a residual stream that starts from values in `dtype`.

        Under autocast it is fp32 on a card, where stock's norms give that whatever they are given. So it is anywhere if
        no norm ever resets it, because such a stream adds up its roundings.
        """
        is_widened = autocast_dtype(self.device) is not None and (self.norm_first or self.device.type != "cpu")
        return torch.promote_types(dtype, torch.float32) if is_widened else dtype

    def vocabulary_loss(self, features: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
        """The summed cross-entropy of rows whose labels are checked, or -1."""
        if self.word_table is not None and weight is self.word_table.parameter:
            weight = self.word_table.for_the_loss
        rows = features.to(compute_dtype(features.device, features.dtype))
        return selected_cross_entropy(self.backend, rows, weight, bias, labels)

    def is_cut_by(self, window: int | None) -> bool:
        return window is not None and window + 1 < self.longest

    def pack(self, values: Tensor) -> Tensor:
        """[batch, length, width] to [rows, width]."""
        rows = RowMap(self.packed.entry_of_row, self.packed.row_of_entry)
        return differentiable.gather(self.backend, in_memory(values).flatten(0, 1), rows, values.dtype)

    def unpack(self, hidden: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """[rows, width] to [batch, length, width], with zeros where padding was skipped."""
        rows = RowMap(self.packed.row_of_entry, self.packed.entry_of_row)
        return differentiable.gather(self.backend, hidden, rows, dtype or hidden.dtype).unflatten(0, self.shape)

    def first_rows(self, hidden: Tensor, selected_only: bool) -> Tensor:
        """Each sequence's first row, or the one that its head pools. An empty sequence, and padding, give zeros."""
        entries = self.pooled_entries
        if selected_only and self.selects_pooled_alone and self.summary is not None:
            sequences = self.packed.key_counts.shape[0]
            if self.summary.selected == sequences:  # one for each, in their order
                return hidden[:sequences]
        if entries is None:
            entries = first_entries_of(self.shape, self.given_boundaries, None, self.device)
        rows = torch.where(entries < 0, -1, self.packed.row_of_entry[entries])
        if selected_only:
            rows = torch.where(rows < 0, -1, self.packed.slot_of_row[rows])
        return torch.where(rows[:, None] >= 0, hidden.index_select(0, rows.clamp(min=0)), 0)

    def sequence_of_row(self) -> Tensor:
        """A spare row is given to the last sequence."""
        boundaries = self.packed.cu_seqlens
        rows = torch.arange(len(self.packed.packed_ids), dtype=boundaries.dtype, device=boundaries.device)
        return torch.bucketize(rows, boundaries[1:-1], right=True)

    def sequence_mask(self) -> Tensor:
        """[sequences, the longest]: which places of `by_sequence` hold a row."""
        lengths = self.packed.cu_seqlens.diff()
        return torch.arange(self.longest, device=lengths.device) < lengths[:, None]

    def by_sequence(self, hidden: Tensor, dtype: torch.dtype) -> Tensor:
        """[rows, width] to [sequences, the longest, width], with zeros after each sequence's end."""
        mask = self.sequence_mask()
        rows = self.packed.cu_seqlens[:-1, None] + torch.arange(mask.shape[1], device=mask.device)
        return torch.where(mask[:, :, None], hidden[rows * mask], 0).to(dtype)

    def mean_rows(self, hidden: Tensor) -> Tensor:
        """Each sequence's mean, summed in fp32."""
        boundaries, wide = self.packed.cu_seqlens, hidden.to(torch.promote_types(hidden.dtype, torch.float32))
        return segment_sums(wide, boundaries) / boundaries.diff().clamp(min=1)[:, None]


def first_entries_of(
    shape: tuple[int, int], cu_seqlens: Tensor | None, mask: Tensor | None, device: torch.device
) -> Tensor:
    """Each sequence's first entry, or with a mask its first unmasked one; -1 for an empty sequence."""
    if cu_seqlens is not None:  # They are clamped because nothing has checked them yet.
        return torch.where(cu_seqlens.diff() > 0, cu_seqlens[:-1].long().clamp(0, shape[0] * shape[1] - 1), -1)
    starts = torch.arange(0, shape[0] * shape[1], shape[1], device=device)
    return starts if mask is None else starts + mask.int().argmax(1)
