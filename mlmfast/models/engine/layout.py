"""A batch's layout as the flat list of tensors that a program takes, and as the context that a layer reads."""

from typing import NamedTuple

from torch import Tensor

from mlmfast.kernels.interface import Sequences
from mlmfast.models.engine.batch import Batch
from mlmfast.models.engine.layer import Selection
from mlmfast.ops.passes.rows import RowMap
from mlmfast.ops.passes.runner import present


class Layout(NamedTuple):
    cu_seqlens: Tensor
    key_counts: Tensor
    cu_selected: Tensor | None  # These three are there only where rows are to be dropped.
    row_of_slot: Tensor | None
    slot_of_row: Tensor | None

    @classmethod
    def of(cls, batch: Batch, selected_only: bool) -> "Layout":
        packed = batch.packed
        if not selected_only:
            return Layout(packed.cu_seqlens, packed.key_counts, None, None, None)
        return Layout(packed.cu_seqlens, packed.key_counts, packed.cu_selected, packed.row_of_slot, packed.slot_of_row)

    def sequences(self, batch: Batch, window: int | None) -> Sequences:
        longest = batch.longest
        window = window if batch.is_cut_by(window) else None
        return Sequences(self.cu_seqlens, self.cu_seqlens, self.key_counts, longest, longest, window)

    def selection(self, batch: Batch) -> Selection | None:
        if self.cu_selected is None:
            return None
        sequences = Sequences(self.cu_selected, self.cu_seqlens, self.key_counts, batch.most_selected, batch.longest)
        return Selection(RowMap(present(self.row_of_slot), present(self.slot_of_row)), sequences)
