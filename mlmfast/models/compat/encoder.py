"""The forward pass of the bare encoder: pack once, run the layers, unpack."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput
from transformers.utils.output_capturing import capture_outputs

from mlmfast.models.compat.apart import kept_apart
from mlmfast.models.compat.arguments import Arguments, as_returned, option, request_of, take_padding
from mlmfast.models.compat.handover import take_handover
from mlmfast.models.compat.stock_path import model_obstacle, warn_of_stock_path
from mlmfast.models.engine.batch import Batch, PooledRows
from mlmfast.models.engine.blocks import Positions
from mlmfast.models.engine.embeddings import embed
from mlmfast.models.engine.family import Family, Stock, family_of
from mlmfast.models.engine.plain import is_plain
from mlmfast.models.engine.planning import Reads, prepare
from mlmfast.models.engine.stream import copy_through
from mlmfast.models.engine.submodules import norm_of, project
from mlmfast.ops import differentiable
from mlmfast.ops.backend import autocast_dtype
from mlmfast.ops.steps.stream_copy import StreamCopy


class LastInputs(NamedTuple):
    """What the last layer was given, with which its other rows can be computed later."""

    rows: Tensor
    positions: Positions


class Encoded(NamedTuple):
    rows: Tensor
    selected_only: bool
    dtype: torch.dtype  # of stock's hidden states
    unpacked: Tensor | None  # the rows in stock's shape, if hidden states were asked for
    hidden_states: tuple[Tensor | None, ...] | None
    last_inputs: LastInputs | None = None  # where only the selected rows were computed

    def first_rows(self, batch: Batch) -> Tensor:
        return batch.rows_at(self.rows, batch.first_entries(), self.selected_only)

    def first_states(self, batch: Batch) -> Tensor:
        """[sequences, 1, width], which is all that a pooler reads."""
        return self.first_rows(batch).to(self.dtype)[:, None]


def forward(self: Stock, arguments: Arguments) -> Any:
    """Takes and returns what transformers' forward does, with one more option.

    Args:
        skip_padding: whether padding is left uncomputed, and its hidden states are zeros.
    """
    handover, padding = take_handover(arguments), take_padding(self, arguments, is_returned=True)
    if handover is None:
        request = request_of(self, arguments)
        batch = model_obstacle(self, request) or prepare(self, request, Reads(padding=padding))
    else:
        batch = handover.plan
    if isinstance(batch, str):
        warn_of_stock_path(self, batch)
        return kept_apart(self, arguments, lambda call: self._stock_class.forward(self, **call))
    if handover is not None and handover.selected_only is not None:
        return _encode(self, batch, arguments, handover.selected_only)

    pooling = None if handover is None else handover.pooling
    encoded = _encode(self, batch, arguments, pooling in (PooledRows.FIRST, PooledRows.FIRST_UNMASKED))
    last = _last_state(encoded, batch, pooling)
    fields = {"last_hidden_state": last, "hidden_states": encoded.hidden_states}
    if self._modules.get("pooler") is not None:
        is_by_sequence = pooling is not None or batch.given_boundaries is None
        fields["pooler_output"] = family_of(self).pool(self, last if is_by_sequence else encoded.first_states(batch))
    return as_returned(self, arguments, family_of(self).output_class(**fields))


def _last_state(encoded: Encoded, batch: Batch, pooling: PooledRows | None) -> Tensor:
    if pooling is None:
        return batch.unpack(encoded.rows, encoded.dtype) if encoded.unpacked is None else encoded.unpacked
    if pooling is PooledRows.MEAN:
        return batch.mean_rows(encoded.rows).to(encoded.dtype)[:, None]
    if pooling is PooledRows.EVERY_TOKEN:
        return batch.by_sequence(encoded.rows, encoded.dtype)
    return encoded.first_states(batch)


def _encode(base: Stock, batch: Batch, arguments: Arguments, selected_only: bool) -> Encoded:
    family, wanted = family_of(base), option(base, arguments, "output_hidden_states")
    if wanted is None or family.names_its_options:
        wanted = bool(wanted)  # Elsewhere anything but False selects some states, as transformers sees fit.
    selected_only = selected_only and wanted is False and len(family.layers(base)) > 0
    # In a compiled graph, an autograd Function may not change an object from outside.
    stream_copy = None if torch.compiler.is_compiling() else StreamCopy()
    embedded, widening = embed(base, batch, stream_copy), family.widening(base)
    if widening is not None:
        embedded = project(batch.backend, widening, embedded)
    dtype = _stock_dtype(base, batch, embedded)
    if base._prepared_layers is not None:
        return _run_prepared(base, embedded, batch, selected_only, dtype, all_layers=wanted is not False)
    last_inputs: list[LastInputs] = []
    states: list[Tensor] = []
    unpacked: list[tuple[Tensor, Tensor]] = []

    def after_each(rows: Tensor) -> Tensor:
        if wanted is False:
            return rows
        state = batch.unpack(rows, rows.dtype if widening is not None and not states else dtype)
        # As in stock, the loss must depend on the returned state: attribution methods read its gradient.
        onward = batch.pack(state).to(rows.dtype) if rows.requires_grad else rows
        states.append(state)
        unpacked.extend([(rows, state), (onward, state)])
        return onward

    def unpacked_form(rows: Tensor | None) -> Tensor | None:
        return next((state for packed, state in unpacked if packed is rows), None)

    hidden_states: tuple[Tensor | None, ...] | None
    how = (embedded, batch, selected_only, dtype, after_each, last_inputs, stream_copy)
    if family.names_its_options:
        last = _run_layers(base, *how).last_hidden_state
        hidden_states = tuple(states) if wanted else None
    else:
        capture = {"output_hidden_states": wanted, "return_dict": True}
        if "tie_last_hidden_states" in arguments:
            capture["tie_last_hidden_states"] = arguments["tie_last_hidden_states"]
        output = _run_layers_and_capture(base, *how, **capture)
        last = output.last_hidden_state
        hidden_states = None if output.hidden_states is None else tuple(map(unpacked_form, output.hidden_states))
    assert last is not None
    return Encoded(last, selected_only, dtype, unpacked_form(last), hidden_states, *last_inputs)


def _stock_dtype(base: Stock, batch: Batch, embedded: Tensor) -> torch.dtype:
    """Read from a result where it can be: outside its module's call, a parameter under FSDP shows another dtype."""
    if autocast_dtype(embedded.device) is None or embedded.dtype == torch.float64:
        return embedded.dtype
    family = family_of(base)
    if family.norm_class is not nn.LayerNorm:  # An RMSNorm ends in a plain product with its gain.
        words: Stock = family.embeddings_of(base).words
        return torch.promote_types(family.some_gain(base).dtype, words.weight.dtype)
    # CUDA's autocast runs LayerNorm in fp32 whatever its parameters are. The CPU's keeps the dtype of its input.
    if embedded.is_cuda or embedded.is_meta:
        return torch.float32
    comes_from_product = family.widening(base) is not None or family.embeddings_of(base).before_norm is not None
    return embedded.dtype if comes_from_product else batch.parameter_dtype


def _run_layers(
    self: Stock,
    embedded: Tensor,
    batch: Batch,
    selected_only: bool,
    dtype: torch.dtype,
    after_each: Callable[[Tensor], Tensor],
    last_inputs: list[LastInputs],
    stream_copy: StreamCopy | None,
    **capture_options: Any,
) -> BaseModelOutput:
    """Enters each layer through its own call, where FSDP, checkpointing and output capture wait for it.

    With `selected_only`, what the last layer is given is added to `last_inputs`.
    """
    family = family_of(self)
    positions, layers = family.positions(self, batch, embedded), family.layers(self)
    table = () if positions.table is None else (positions.table,)
    shared = {"packed_batch": batch, "positions": Positions(positions.rotations, None, positions.buckets)}
    hidden, last = after_each(embedded), len(layers) - 1 if selected_only else -1
    for depth, layer in enumerate(layers):
        if depth == last:
            last_inputs.append(LastInputs(hidden, positions))
        own = {"depth": depth, "selected_only": depth == last, "stream_copy": copy_through(layer, stream_copy)}
        hidden = after_each(layer(hidden, *table, **own, **shared))
    if family.final_norm(self) is not None:
        hidden = after_each(with_final_norm(family, family.final_norm(self), batch, hidden, dtype))
    return BaseModelOutput(last_hidden_state=hidden)


_run_layers_and_capture = capture_outputs(_run_layers)


def with_final_norm(family: Family, norm: Stock, batch: Batch, hidden: Tensor, dtype: torch.dtype) -> Tensor:
    if is_plain(norm, family.norm_class) and norm.weight is not None:
        wider = torch.promote_types(norm.weight.dtype, dtype)
        return differentiable.residual_norm(batch.backend, hidden, norm_of(norm), dtype=wider).to(dtype)
    return norm(hidden.to(dtype)).to(dtype)  # accelerate makes it an FSDP unit of its own.


def _run_prepared(
    base: Stock, embedded: Tensor, batch: Batch, selected_only: bool, dtype: torch.dtype, all_layers: bool
) -> Encoded:
    """One native call, unless that would take long or each layer's state is wanted."""
    family, layers = family_of(base), base._prepared_layers
    positions = family.positions(base, batch, embedded)
    run = partial(
        layers.run,
        packed=batch.packed,
        rotations=[positions.rotations[name] for name in sorted(positions.rotations)],
        bias=positions.table if positions.buckets is None else None,
        buckets=positions.buckets,
    )
    if all_layers:
        calls = [range(depth, depth + 1) for depth in range(len(layers))]
    else:
        calls = layers.stretches(len(embedded), batch.every_row.max_seqlen_k)
    states = [embedded]
    for depths in calls:
        state = run(states[-1], depths, selected_only=selected_only and depths.stop == len(layers))
        states = [*states, state] if all_layers else [state]
    if family.final_norm(base) is not None:
        states[-1] = with_final_norm(family, family.final_norm(base), batch, states[-1], dtype)
    hidden_states = tuple(batch.unpack(state, dtype) for state in states) if all_layers else None
    return Encoded(states[-1], selected_only, dtype, hidden_states[-1] if hidden_states else None, hidden_states)
