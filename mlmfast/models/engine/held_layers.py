"""Running the layers of a model that the caller holds, and may change at any time.

Their recordings are kept with a survey of their modules, so a change of a module, a mode, a rate or a hook leads to
others. The weights are bound anew at each call.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlmfast.kernels.cpu_products import is_small
from mlmfast.kernels.interface import NO_DISTANCES, Distances
from mlmfast.models.engine.batch import Batch
from mlmfast.models.engine.blocks import Layer, Positions
from mlmfast.models.engine.distances import distances_of
from mlmfast.models.engine.family import Stock, family_of
from mlmfast.models.engine.layer_loop import LayerInputs, LayerToRun, Place, choices_for, layers_in_turn
from mlmfast.models.engine.submodules import norm_of, working_dtype
from mlmfast.models.engine.survey import Survey, survey_of
from mlmfast.models.engine.traits import LayerFacts, facts_of
from mlmfast.ops.backend import compute_dtype
from mlmfast.ops.passes.runner import Eager, Rows, Runner, Tensors, present
from mlmfast.ops.programs.replays import Operands, Replays, Setting


class Results(NamedTuple):
    stream: Rows
    last_inputs: Tensor  # what the last layer read


class Outline(NamedTuple):
    """What a survey remembers of some adjacent layers."""

    facts: LayerFacts
    has_plain_numbers: bool  # A rate that is a tensor could change unseen.
    weights: slice  # of the survey's tensors
    largest_weight: int
    replays: Replays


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
    survey = survey_of(module)
    outline = None if survey.findings is None else survey.remembered(outline_of, [module], survey)
    distances = NO_DISTANCES
    if outline is None or outline.facts.has_distance_terms:
        blocks = family_of(module).blocks(module)
        distances = distances_of(batch.backend, blocks.attention, positions, _dtype_of(blocks, batch))
    return run_layers([module], survey, outline, stream, batch, place, positions, distances).stream


def run_layers(
    modules: Sequence[Stock],
    survey: Survey,
    outline: Outline | None,
    stream: Rows,
    batch: Batch,
    place: Place,
    positions: Positions,
    distances: Distances = NO_DISTANCES,
) -> Results:
    """Each layer is a program of its own under autograd, so that its gradients are ready as soon as it is done."""
    inputs = LayerInputs.of(batch, positions, place)
    operands = Operands(
        by_rows=(stream.values, stream.copy, *inputs.flat()),
        fixed=(batch.seed, distances.bias, distances.keys, distances.queries),
        weights=() if outline is None else survey.tensors[outline.weights],
        modules=survey.modules,
    )

    def on_operands(run: Runner, by_rows: Tensors, fixed: Tensors) -> Tensors:
        values, copy, *flat_inputs = by_rows
        seed, bias, keys, queries = fixed
        layers = []
        for module in modules:
            blocks = family_of(module).blocks(module)
            layers.append(LayerToRun(blocks, _dtype_of(blocks, batch), lambda run: Distances(bias, keys, queries)))
        last = len(layers) - 1
        also_after = [last] if place.selected_only and last > 0 else []  # for logits that are computed later
        first = Rows(present(values), copy)
        streams = layers_in_turn(run, layers, first, inputs.like(flat_inputs), seed, batch, place, also_after)
        result = streams[len(layers)]
        return result.values, result.copy, streams[last].values if also_after else None

    if outline is None or not _is_worth_recording(outline, batch):
        values, copy, last_inputs = on_operands(
            Eager(batch.backend, batch.parameter_dtype), operands.by_rows, operands.fixed
        )
    else:
        has_small_products = is_small(stream.values.shape[0] * outline.largest_weight)
        values, copy, last_inputs = outline.replays.run(
            on_operands,
            (choices_for(batch, place, outline.facts.windows), batch.norm_first),
            Setting(batch.backend, batch.parameter_dtype, is_native=has_small_products),
            operands,
        )
    return Results(Rows(present(values), copy), stream.values if last_inputs is None else last_inputs)


def _is_worth_recording(outline: Outline, batch: Batch) -> bool:
    """It follows from the batch, so a checkpointed layer runs the same way both times."""
    attends_evenly = outline.facts.masked_attend_evenly and batch.has_fillers
    return outline.has_plain_numbers and not attends_evenly and not batch.survey.is_restless


def _dtype_of(blocks: Layer, batch: Batch) -> torch.dtype:
    return compute_dtype(batch.device, working_dtype(norm_of(blocks.feed_forward.norm).gain, blocks.feed_forward.down))


def outline_of(modules: Sequence[Stock], survey: Survey) -> Outline:
    layers = [family_of(module).blocks(module) for module in modules]
    numbers = []
    for layer in layers:
        scales = [layer.attention.scale, layer.attention.output_scale, layer.feed_forward.output_scale]
        numbers += scales + layer.dropout_rates
    weights = survey.span_of(modules)
    return Outline(
        facts=facts_of(layers),
        has_plain_numbers=not any(isinstance(number, Tensor) for number in numbers),
        weights=weights,
        largest_weight=max([tensor.numel() for tensor in survey.tensors[weights]], default=0),
        replays=Replays(),
    )
