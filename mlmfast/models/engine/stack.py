"""From a planned batch to the last layer's rows."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from mlmfast.models.engine.batch import Batch
from mlmfast.models.engine.blocks import Positions
from mlmfast.models.engine.embeddings import embed
from mlmfast.models.engine.family import Family, Stock, family_of
from mlmfast.models.engine.held_layers import Outline, Results, outline_of, run_layer, run_layers
from mlmfast.models.engine.layer_loop import Place
from mlmfast.models.engine.plain import has_a_bare_call, hooks_on, is_fast, is_plain, runs_alone
from mlmfast.models.engine.submodules import norm_of, project
from mlmfast.models.engine.survey import Survey
from mlmfast.ops import differentiable
from mlmfast.ops.backend import autocast_dtype
from mlmfast.ops.passes.runner import Rows


class LastInputs(NamedTuple):
    """What the last layer was given, with which its other rows can be computed later."""

    rows: Tensor
    positions: Positions


class Encoded(NamedTuple):
    rows: Tensor
    selected_only: bool
    dtype: torch.dtype  # of stock's hidden states
    unpacked: Tensor | None = None  # the rows in stock's shape, if hidden states were asked for
    hidden_states: tuple[Tensor | None, ...] | None = None
    last_inputs: LastInputs | None = None  # where only the selected rows were computed

    def first_rows(self, batch: Batch) -> Tensor:
        return batch.first_rows(self.rows, self.selected_only)

    def first_states(self, batch: Batch) -> Tensor:
        """[sequences, 1, width], which is all that a pooler reads."""
        return self.first_rows(batch).to(self.dtype)[:, None]


def first_inputs(base: Stock, batch: Batch) -> Rows:
    """What the first layer reads."""
    embedded, widening = embed(base, batch), family_of(base).widening(base)
    return embedded if widening is None else Rows(project(batch.backend, widening, embedded.values))


def encode(base: Stock, batch: Batch, selected_only: bool) -> Encoded:
    """With `selected_only`, the last layer computes the selected rows alone."""
    family, stream = family_of(base), first_inputs(base, batch)
    dtype = stock_dtype(base, batch, stream.values)
    positions, layers = family.positions(base, batch, stream.values), list(family.layers(base))
    outline = _outline_of_all(base, layers, batch.survey)
    if outline is None:
        stream, last_inputs = _one_by_one(layers, stream, batch, selected_only, positions)
    else:
        stream, last_inputs = run_layers(
            layers, batch.survey, outline, stream, batch, Place(0, selected_only), positions
        )
    rows = with_final_norm(family, family.final_norm(base), batch, stream.values, dtype)
    if not (selected_only and layers):
        return Encoded(rows, False, dtype)
    return Encoded(rows, True, dtype, None, None, LastInputs(last_inputs, positions))


def _outline_of_all(base: Stock, layers: list[nn.Module], survey: Survey) -> Outline | None:
    """If nothing has come between the survey and the layers, and nothing will come between two of them."""
    if survey.findings is None or torch.compiler.is_compiling():
        return None
    outline = survey.remembered(_outline_unless_interrupted, base, survey)
    return outline if outline is not None and runs_alone(layers[0]) else None


def _outline_unless_interrupted(base: Stock, survey: Survey) -> Outline | None:
    layers = family_of(base).layers(base)
    if len({type(layer) for layer in layers}) != 1 or any(map(hooks_on, survey.modules)):
        return None
    if not (is_fast(layers[0]) and all(map(has_a_bare_call, layers))):
        return None
    outline = outline_of(layers, survey)
    # Those terms are made before each layer, under autograd.
    return None if outline.facts.has_distance_terms else outline


def _one_by_one(
    layers: list[nn.Module], stream: Rows, batch: Batch, selected_only: bool, positions: Positions
) -> Results:
    last_inputs = stream.values
    for depth, layer in enumerate(layers):
        last_inputs, place = stream.values, Place(depth, selected_only and depth == len(layers) - 1)
        if runs_alone(layer):
            stream = run_layer(layer, stream, batch, place, positions)
        else:
            stream = Rows(call_layer(layer, stream.values, batch, place, positions))
    return Results(stream, last_inputs)


def encode_with_states(base: Stock, batch: Batch) -> tuple[Encoded, list[Tensor]]:
    """Also gives, in stock's shape, what the first layer reads and what each layer gives.

    Each layer is entered through its own call, where transformers' output capture waits for it.
    """
    family, rows = family_of(base), first_inputs(base, batch).values
    dtype = stock_dtype(base, batch, rows)
    positions = family.positions(base, batch, rows)
    state, rows = _through_state(batch, rows, dtype if family.widening(base) is None else rows.dtype)
    states = [state]
    for depth, layer in enumerate(family.layers(base)):
        state, rows = _through_state(batch, call_layer(layer, rows, batch, Place(depth), positions), dtype)
        states.append(state)
    if family.final_norm(base) is not None:
        state, rows = _through_state(batch, with_final_norm(family, family.final_norm(base), batch, rows, dtype), dtype)
    return Encoded(rows, False, dtype, state), states


def _through_state(batch: Batch, rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """As in stock, the loss must depend on the returned state: attribution methods read its gradient."""
    state = batch.unpack(rows, dtype)
    return state, batch.pack(state).to(rows.dtype) if rows.requires_grad else rows


def call_layer(layer: nn.Module, rows: Tensor, batch: Batch, place: Place, positions: Positions) -> Tensor:
    """Through its own call, where FSDP and checkpointing wait for it."""
    table = () if positions.table is None else (positions.table,)
    without_table = Positions(positions.rotations, None, positions.buckets)
    return layer(rows, *table, packed_batch=batch, place=place, positions=without_table)


def with_final_norm(family: Family, norm: Stock | None, batch: Batch, hidden: Tensor, dtype: torch.dtype) -> Tensor:
    if norm is None:
        return hidden
    if is_plain(norm, family.norm_class) and norm.weight is not None:
        wider = torch.promote_types(norm.weight.dtype, dtype)
        return differentiable.residual_norm(batch.backend, hidden, norm_of(norm), dtype=wider).to(dtype)
    return norm(hidden.to(dtype)).to(dtype)  # accelerate makes it an FSDP unit of its own.


def stock_dtype(base: Stock, batch: Batch, embedded: Tensor) -> torch.dtype:
    """Read from a result where it can be: outside its module's call, a parameter under FSDP shows another dtype."""
    autocast = autocast_dtype(embedded.device)
    if autocast is None or embedded.dtype == torch.float64:
        return embedded.dtype
    family = family_of(base)
    if family.norm_class is not nn.LayerNorm:
        words: Stock = family.embeddings_of(base).words
        if issubclass(family.norm_class, nn.LayerNorm):  # ESM-C's casts back to its input's dtype.
            return torch.promote_types(words.weight.dtype, autocast)
        # An RMSNorm ends in a plain product with its gain.
        return torch.promote_types(family.some_gain(base).dtype, words.weight.dtype)
    # CUDA's autocast runs LayerNorm in fp32 whatever its parameters are. The CPU's keeps the dtype of its input.
    if embedded.is_cuda or embedded.is_meta:
        return torch.float32
    comes_from_product = family.widening(base) is not None or family.embeddings_of(base).before_norm is not None
    return embedded.dtype if comes_from_product else batch.parameter_dtype
