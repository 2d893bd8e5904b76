"""Adjacent layers in turn, as one function of tensors that can be recorded."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlmfast.kernels.interface import Distances, Rotation, Sequences
from mlmfast.models.engine.batch import Batch
from mlmfast.models.engine.blocks import Layer, Positions, Rotary
from mlmfast.models.engine.layer import Context, Selection, layer
from mlmfast.ops.backend import autocast_dtype
from mlmfast.ops.passes.rows import RowMap
from mlmfast.ops.passes.runner import Rows, Runner, Tensors


class Place(NamedTuple):
    """Of some layers, in one call of their model."""

    depth: int = 0  # of the first
    selected_only: bool = False  # whether the last computes the selected rows alone


class LayerInputs(NamedTuple):
    """Beside the stream, all that layers read whose first size changes from batch to batch."""

    cu_seqlens: Tensor
    key_counts: Tensor
    cu_selected: Tensor | None  # These two are there only where rows are to be dropped.
    selected_rows: RowMap | None
    rotations: Mapping[str, Rotation]

    @classmethod
    def of(cls, batch: Batch, positions: Positions, place: Place) -> "LayerInputs":
        packed, rotations = batch.packed, positions.rotations
        if not place.selected_only:
            return LayerInputs(packed.cu_seqlens, packed.key_counts, None, None, rotations)
        return LayerInputs(packed.cu_seqlens, packed.key_counts, packed.cu_selected, batch.selection, rotations)

    def flat(self) -> Tensors:
        tables = [table for rotation in self.rotations.values() for table in rotation]
        selected_rows = self.selected_rows or (None, None)
        return self.cu_seqlens, self.key_counts, self.cu_selected, *selected_rows, *tables

    def like(self, flat: Sequence[Any]) -> "LayerInputs":
        """The way back, from whatever stands for those tensors."""
        cu_seqlens, key_counts, cu_selected, sources, inverse, *tables = flat
        rotations = {name: Rotation(tables[2 * at], tables[2 * at + 1]) for at, name in enumerate(self.rotations)}
        selected_rows = None if sources is None else RowMap(sources, inverse)
        return LayerInputs(cu_seqlens, key_counts, cu_selected, selected_rows, rotations)


class LayerToRun(NamedTuple):
    blocks: Layer
    dtype: torch.dtype  # of its products
    distances: Callable[[Runner], Distances]


def choices_for(batch: Batch, place: Place, windows: Sequence[int]) -> tuple[Any, ...]:
    """All that `layers_in_turn` reads of a batch, beside its tensors. Calls with equal choices share a recording."""
    cuts = tuple([batch.is_cut_by(window) for window in windows])
    return place, cuts, autocast_dtype(batch.device), batch.backend.variant(batch.longest)


def layers_in_turn(
    run: Runner,
    layers: Sequence[LayerToRun],
    stream: Rows,
    inputs: LayerInputs,
    seed: Tensor | None,
    batch: Batch,
    place: Place,
    also_after: Sequence[int] = (),
) -> dict[int, Rows]:
    """The stream after all the layers, and also after these numbers of them, each under its number."""
    streams = {}
    for index, (blocks, dtype, distances) in enumerate(layers):
        if index in also_after:
            streams[index] = stream
        run, attention, is_last = run.next_part(dtype), blocks.attention, index == len(layers) - 1
        window = attention.window if batch.is_cut_by(attention.window) else None
        context = Context(
            sequences=_every_row(inputs, batch, window),
            selection=_selection(inputs, batch) if is_last else None,
            rotation=inputs.rotations[attention.positions.table] if isinstance(attention.positions, Rotary) else None,
            distances=distances(run),
            seed=seed,
            depth=place.depth + index,
            stream_dtype=batch.stream_dtype(stream.values.dtype),
            is_key=batch.is_key() if attention.masked_attend_evenly and batch.has_fillers else None,
        )
        stream = layer(run, blocks, stream, context)
    streams[len(layers)] = stream
    return streams


def _every_row(inputs: LayerInputs, batch: Batch, window: int | None) -> Sequences:
    return Sequences(inputs.cu_seqlens, inputs.cu_seqlens, inputs.key_counts, batch.longest, batch.longest, window)


def _selection(inputs: LayerInputs, batch: Batch) -> Selection | None:
    if inputs.cu_selected is None or inputs.selected_rows is None:
        return None
    sequences = Sequences(inputs.cu_selected, inputs.cu_seqlens, inputs.key_counts, batch.most_selected, batch.longest)
    return Selection(inputs.selected_rows, sequences)
