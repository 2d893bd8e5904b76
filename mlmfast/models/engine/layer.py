"""The forward pass of one encoder layer, on packed rows: from its blocks to the steps that compute them.

    post-norm:  stream = norm(stream + dropout(block(stream)))
    pre-norm:   stream = stream + dropout(block(norm(stream)))

A plain layer runs as one autograd Function, with one kernel between each two products. The biases of `out`, `up` and
`down` are added by the kernel that follows each product. A linear module that is not plain, such as an adapter, is
called where it stands.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mlmfast.kernels.head_layout import heads_in
from mlmfast.kernels.interface import NO_DISTANCES, NO_DROPOUT, Distances, Dropout, Heads, Sequences
from mlmfast.models.engine.batch import Batch
from mlmfast.models.engine.blocks import AttentionBlock, Disentangled, Layer, Positions, RelativeBias, Rotary
from mlmfast.models.engine.family import Stock, family_of
from mlmfast.models.engine.plain import is_plain
from mlmfast.models.engine.submodules import activation_name, call_linear, norm_of, project, working_dtype
from mlmfast.ops import differentiable
from mlmfast.ops.backend import autocast_dtype, compute_dtype
from mlmfast.ops.embeddings import Lookup, look_up
from mlmfast.ops.steps.activations import Activate, Gate
from mlmfast.ops.steps.attention import Attend, HeadShape, Rotate
from mlmfast.ops.steps.chain import TorchStep, run_steps
from mlmfast.ops.steps.flow import Flow, Link, present
from mlmfast.ops.steps.norms import add_and_normalize, normalize
from mlmfast.ops.steps.projection import is_worth_joining, projection
from mlmfast.ops.steps.rows import Keep, KeepQueries
from mlmfast.ops.steps.stream_copy import StreamCopy

Steps = list[Link | TorchStep]
_SITES_IN_LAYER = 3  # of dropout: attention's weights, its output, and the feed-forward block


class _Call(NamedTuple):
    """One call of one layer."""

    batch: Batch
    stream: Tensor
    dtype: torch.dtype  # of the products
    stream_dtype: torch.dtype  # after each norm of a post-norm layer
    depth: int
    selected_only: bool
    positions: Positions

    def dropout(self, site: int, rate: float) -> Dropout:
        return self.batch.dropout(1 + _SITES_IN_LAYER * self.depth + site, rate)  # Site 0 is the embeddings'.


def forward(
    self: Stock,
    hidden_states: Tensor,
    *args: Any,
    packed_batch: Batch | None = None,
    depth: int = 0,
    selected_only: bool = False,
    positions: Positions = Positions(),  # noqa: B008 (it cannot change)
    stream_copy: StreamCopy | None = None,
    **kwargs: Any,
) -> Tensor:
    """With `selected_only`, the result has only the selected rows, though every row still gives a key and a value.

    The positions' table has a gradient, so it comes as a positional argument, where reentrant checkpointing sees it.
    """
    if packed_batch is None:
        return self._stock_class.forward(self, hidden_states, *args, **kwargs)
    layer = family_of(self).blocks(self) if self._kept_blocks is None else self._kept_blocks
    gain, down = norm_of(layer.feed_forward.norm).gain, layer.feed_forward.down
    dtype = compute_dtype(hidden_states.device, working_dtype(gain, down))
    positions = Positions(positions.rotations, args[0], positions.buckets) if args else positions
    stream_dtype = packed_batch.stream_dtype(hidden_states.dtype)
    call = _Call(packed_batch, hidden_states, dtype, stream_dtype, depth, selected_only, positions)
    steps = _attention_steps(call, layer) + _feed_forward_steps(call, layer)
    return present(run_steps(packed_batch.backend, dtype, Flow(hidden_states), steps, stream_copy).stream)


def _attention_steps(call: _Call, layer: Layer) -> Steps:
    """They end with the norm between the two blocks, whichever block it belongs to."""
    block, batch = layer.attention, call.batch
    shape, keep = HeadShape(block.head_dim, block.sharing), Link(Keep(batch.selection))
    window = block.window if batch.is_cut_by(block.window) else None
    has_even_rows = block.masked_attend_evenly and batch.has_fillers
    # Distances are read from a query's place in its tile, so they need every query.
    drops_rows_late = call.selected_only and (window is not None or block.has_distance_terms or has_even_rows)
    drops_queries = call.selected_only and not drops_rows_late

    steps: Steps = []
    if layer.norm_first and block.norm is not None:
        steps.append(normalize(norm_of(block.norm)))
    reads_stream = not steps
    products = partial(
        _products, call, reads_stream=reads_stream, needs_gradient=call.stream.requires_grad or not reads_stream
    )
    if drops_queries and block.positions is None and len(block.qkv) == 3:
        steps += [*products(block.qkv[1:], passes_inputs_on=True), keep, *products(block.qkv[:1])]
    else:
        for_heads = products(block.qkv)
        steps += for_heads
        if isinstance(block.positions, Rotary):
            steps.append(Link(Rotate(shape, call.positions.rotations[block.positions.table])))
        if drops_queries:
            steps += [Link(KeepQueries(batch.selection, shape, joined=len(for_heads) == 1)), keep]

    sequences = batch.selected_rows if drops_queries else batch.every_row._replace(window=window)
    attend = Attend(shape, sequences, block.scale, call.dropout(0, block.weights_dropout))
    distances = _distances(call, block)
    steps.append(partial(_attend_or_average, call, attend, distances) if has_even_rows else Link(attend, distances))
    if drops_rows_late:
        steps.append(keep)

    out, out_bias = _product_without_bias(call, block.out)
    norm = layer.feed_forward.norm if layer.norm_first else block.norm
    dtype = call.dtype if layer.norm_first else call.stream_dtype
    dropout = call.dropout(1, block.output_dropout)
    return [*steps, out, add_and_normalize(norm_of(norm), out_bias, dropout, dtype, keeps_total=layer.norm_first)]


def _attend_or_average(call: _Call, attend: Attend, distances: Distances, flow: Flow) -> Flow:
    """A filler's result is attention with a query of zeros and with every row as a key, which keeps its dropout."""
    kernels, shape, results = call.batch.backend, attend.shape, flow.results
    attended = run_steps(kernels, call.dtype, Flow(results=results), [Link(attend, distances)])
    q, k, v = heads_in(results, shape.key_heads(results), shape.head_dim)
    boundaries, longest = call.batch.packed.cu_seqlens, attend.sequences.max_seqlen_k
    to_all = Sequences(boundaries, boundaries, None, longest, longest)
    blank = Heads(torch.zeros_like(q, dtype=call.dtype), k.detach(), v)
    averaged = differentiable.attention(kernels, blank, to_all, attend.scale, attend.dropout).flatten(1)
    return Flow(flow.stream, torch.where(call.batch.is_key()[:, None], present(attended.inputs), averaged))


def _feed_forward_steps(call: _Call, layer: Layer) -> Steps:
    block, reads_stream = layer.feed_forward, not layer.norm_first
    function, dropout = activation_name(block.activation), call.dropout(2, block.dropout)
    inner_dropout, output_dropout = (dropout, NO_DROPOUT) if block.drops_before_down else (NO_DROPOUT, dropout)

    steps: Steps
    if function is None:
        activate = partial(_call_activation, block.activation, block.gated, inner_dropout.rate)
        steps = [*_products(call, block.up, reads_stream=reads_stream), activate]
    elif block.gated:
        steps = _products(call, block.up, reads_stream=reads_stream)
        steps.append(Link(Gate(function, inner_dropout, products=len(steps))))
    else:
        up, up_bias = _product_without_bias(call, block.up[0], reads_stream=reads_stream)
        steps = [up, Link(Activate(function), (up_bias,))]

    if not layer.norm_first:
        down, down_bias = _product_without_bias(call, block.down)
        return [*steps, down, add_and_normalize(norm_of(block.norm), down_bias, output_dropout, call.stream_dtype)]
    if output_dropout.seed is None and is_plain(block.down, nn.Linear):
        weights, biases = _parameters([block.down])
        return [*steps, projection(weights, biases, adds_to_stream=True)]
    return [*steps, *_products(call, [block.down]), partial(_add_to_stream, output_dropout.rate)]


def _distances(call: _Call, block: AttentionBlock) -> Distances:
    if isinstance(block.positions, RelativeBias):
        return Distances(bias=call.positions.table)
    if not isinstance(block.positions, Disentangled):
        return NO_DISTANCES
    kernels, buckets = call.batch.backend, present(call.positions.buckets)
    table = block.positions.dropout(call.positions.table)
    # A short batch has fewer distances than the table has buckets. The products take whichever are fewer.
    expands_first = len(buckets) < len(table)
    if expands_first:
        table = look_up(kernels, Lookup(table, buckets), table.dtype).rows

    def by_distance(linear: nn.Module | None) -> Tensor | None:
        if linear is None:
            return None
        rows = look_up(kernels, Lookup(project(kernels, linear, table), None if expands_first else buckets), call.dtype)
        return rows.rows.unflatten(1, (-1, block.head_dim))

    return Distances(keys=by_distance(block.positions.to_keys), queries=by_distance(block.positions.to_queries))


def _parameters(linears: Sequence[Stock]) -> tuple[list[Tensor], list[Tensor]]:
    biases = [linear.bias for linear in linears]
    return [linear.weight for linear in linears], [bias for bias in biases if bias is not None]


def _products(
    call: _Call,
    linears: Sequence[nn.Module],
    *,
    reads_stream: bool = False,
    passes_inputs_on: bool = False,
    needs_gradient: bool = True,
) -> Steps:
    """Of layers that read the same values: as one product where that pays, or else as one each, the last first."""
    if all(is_plain(linear, nn.Linear) for linear in linears):
        weights, biases = _parameters(linears)
        may_join = len(biases) in (0, len(weights)) and is_worth_joining(call.batch.backend, weights, call.dtype)
        if len(linears) == 1 or may_join:
            return [
                projection(
                    weights,
                    biases,
                    reads_stream=reads_stream,
                    passes_inputs_on=passes_inputs_on,
                    input_needs_gradient=needs_gradient,
                )
            ]
    elif len(linears) == 1:
        return [partial(_call_linear, linears[0], call.dtype, reads_stream, passes_inputs_on)]
    alone = partial(_products, call, reads_stream=reads_stream, needs_gradient=needs_gradient)
    steps = [step for linear in linears[:0:-1] for step in alone([linear], passes_inputs_on=True)]
    return steps + alone(linears[:1], passes_inputs_on=passes_inputs_on)


def _product_without_bias(
    call: _Call, linear: Stock, reads_stream: bool = False
) -> tuple[Link | TorchStep, Tensor | None]:
    """The step, and the bias that it leaves for the next kernel to add."""
    if is_plain(linear, nn.Linear):
        return projection([linear.weight], [], reads_stream=reads_stream), linear.bias
    return partial(_call_linear, linear, call.dtype, reads_stream, False), None


def _call_linear(linear: nn.Module, dtype: torch.dtype, reads_stream: bool, passes_inputs_on: bool, flow: Flow) -> Flow:
    values = present(flow.stream if reads_stream else flow.inputs)
    result = call_linear(linear, values.to(dtype) if autocast_dtype(values.device) is None else values)
    return Flow(flow.stream, flow.inputs if passes_inputs_on else None, (result, *flow.results))


def _call_activation(activation: Any, gated: bool, dropout_rate: float, flow: Flow) -> Flow:
    if not gated:
        return Flow(flow.stream, activation(flow.results[0]))
    values, factors = flow.results[0].chunk(2, dim=1) if len(flow.results) == 1 else flow.results
    return Flow(flow.stream, nn.functional.dropout(activation(values) * factors, dropout_rate))


def _add_to_stream(dropout_rate: float, flow: Flow) -> Flow:
    return Flow(present(flow.stream) + nn.functional.dropout(flow.results[0], dropout_rate))
