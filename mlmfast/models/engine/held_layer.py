"""Running one layer of a model that the caller holds, and may change at any time.

Each layer has programs of its own, since FSDP and checkpointing deal in layers. They are kept with a survey of the
layer, so a change of a module, a mode, a rate or a hook leads to others. The weights are bound anew at each call.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlmfast.kernels.cpu_products import MOST_WORK_FOR_OURS
from mlmfast.kernels.interface import NO_DISTANCES, Distances, Rotation
from mlmfast.models.engine.batch import Batch
from mlmfast.models.engine.blocks import Layer, Positions, Rotary
from mlmfast.models.engine.distances import distances_of
from mlmfast.models.engine.family import Stock, family_of
from mlmfast.models.engine.layer import Context, layer
from mlmfast.models.engine.layout import Layout
from mlmfast.models.engine.submodules import dtype_beside, norm_of, weight_in, working_dtype
from mlmfast.models.engine.survey import Survey, survey_of
from mlmfast.ops.backend import compute_dtype
from mlmfast.ops.passes.runner import Eager, Rows, Runner, Tensors, present
from mlmfast.ops.programs.replays import Operands, Replays, Setting


class Place(NamedTuple):
    """Of a layer in one call of its model."""

    depth: int = 0
    selected_only: bool = False


class _Outline(NamedTuple):
    """What a call must know of a layer before it can choose a program."""

    rotation: str | None
    window: int | None
    has_distance_terms: bool
    masked_attend_evenly: bool
    has_plain_numbers: bool  # A rate that is a tensor could change unseen.


class _Recorded(NamedTuple):
    outline: _Outline
    replays: Replays
    gain_place: int | None  # among the survey's tensors
    weight_place: int | None  # of the last linear module's, which shows the dtype beside an fp32 gain
    largest_weight: int


def forward(
    self: Stock,
    hidden_states: Tensor,
    *args: Any,
    packed_batch: Batch | None = None,
    place: Place = Place(),  # noqa: B008 (it cannot change)
    positions: Positions = Positions(),  # noqa: B008
    **kwargs: Any,
) -> Tensor:
    """The positions' table has a gradient, so it is a positional argument, where reentrant checkpointing sees it."""
    if packed_batch is None:
        return self._stock_class.forward(self, hidden_states, *args, **kwargs)
    positions = Positions(positions.rotations, args[0], positions.buckets) if args else positions
    return run_layer(self, Rows(hidden_states), packed_batch, place, positions).values


def run_layer(module: Stock, stream: Rows, batch: Batch, place: Place, positions: Positions) -> Rows:
    if torch.compiler.is_compiling() or not batch.backend.RECORDS:
        return _op_by_op(module, stream, batch, place, positions)
    survey = survey_of(module)
    outline, replays, gain_place, weight_place, largest_weight = survey.remembered(_recorded, module, survey)
    if gain_place is None or not outline.has_plain_numbers or (outline.masked_attend_evenly and batch.has_fillers):
        return _op_by_op(module, stream, batch, place, positions)

    weight = None if weight_place is None else survey.tensors[weight_place]
    dtype = compute_dtype(batch.device, dtype_beside(survey.tensors[gain_place], weight))
    stream_dtype = batch.stream_dtype(stream.values.dtype)
    distances = NO_DISTANCES
    if outline.has_distance_terms:
        distances = distances_of(batch.backend, family_of(module).blocks(module).attention, positions, dtype)
    rotation = (None, None) if outline.rotation is None else positions.rotations[outline.rotation]

    def on_operands(run: Runner, by_rows: Tensors, fixed: Tensors) -> Rows:
        values, copy, cos, sin, *of_layout = by_rows
        layout = Layout._make(of_layout)
        context = Context(
            sequences=layout.sequences(batch, outline.window),
            selection=layout.selection(batch),
            rotation=None if cos is None else Rotation(cos, present(sin)),
            distances=Distances(*fixed[1:]),
            seed=fixed[0],
            depth=place.depth,
            stream_dtype=stream_dtype,
        )
        return layer(run, family_of(module).blocks(module), Rows(present(values), copy), context)

    by_rows = (*stream, *rotation, *Layout.of(batch, place.selected_only))
    operands = Operands(by_rows, (batch.seed, *distances), survey.tensors, survey.modules)
    key = (place.depth, stream_dtype, batch.is_cut_by(outline.window), batch.backend.variant(batch.longest))
    is_small = stream.values.shape[0] * largest_weight <= MOST_WORK_FOR_OURS
    values, copy = replays.run(on_operands, key, Setting(batch.backend, dtype, is_small), operands)
    return Rows(present(values), copy)


def _op_by_op(module: Stock, stream: Rows, batch: Batch, place: Place, positions: Positions) -> Rows:
    blocks = family_of(module).blocks(module)
    attention, layout = blocks.attention, Layout.of(batch, place.selected_only)
    dtype = compute_dtype(batch.device, working_dtype(norm_of(blocks.feed_forward.norm).gain, blocks.feed_forward.down))
    context = Context(
        sequences=layout.sequences(batch, attention.window),
        selection=layout.selection(batch),
        rotation=positions.rotations[attention.positions.table] if isinstance(attention.positions, Rotary) else None,
        distances=distances_of(batch.backend, attention, positions, dtype),
        seed=batch.seed,
        depth=place.depth,
        stream_dtype=batch.stream_dtype(stream.values.dtype),
        is_key=batch.is_key() if attention.masked_attend_evenly and batch.has_fillers else None,
    )
    return layer(Eager(batch.backend, dtype), blocks, stream, context)


def _recorded(module: Stock, survey: Survey) -> _Recorded:
    blocks: Layer = family_of(module).blocks(module)
    attention, feed_forward, _ = blocks
    numbers = (attention.scale, attention.weights_dropout, attention.output_dropout, feed_forward.dropout)
    outline = _Outline(
        rotation=attention.positions.table if isinstance(attention.positions, Rotary) else None,
        window=attention.window,
        has_distance_terms=attention.has_distance_terms,
        masked_attend_evenly=attention.masked_attend_evenly,
        has_plain_numbers=not any(isinstance(number, Tensor) for number in numbers),
    )
    places = {id(tensor): place for place, tensor in enumerate(survey.tensors)}
    gain, weight = feed_forward.norm.weight, weight_in(feed_forward.down)
    largest_weight = max([tensor.numel() for tensor in survey.tensors], default=0)
    return _Recorded(outline, Replays(), places.get(id(gain)), places.get(id(weight)), largest_weight)
