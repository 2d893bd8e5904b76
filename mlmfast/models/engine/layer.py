"""What one encoder layer computes on packed rows. This is the only place that orders its work.

    post-norm:  stream = norm(stream + dropout(block(stream)))
    pre-norm:   stream = stream + dropout(block(norm(stream))), or with a scale in the dropout's place

The same lines run op by op or are recorded, as the runner has it. They may therefore branch on a width or a setting,
but not on a number of rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mlmfast.checks import check_rate
from mlmfast.kernels.head_layout import heads_in
from mlmfast.kernels.interface import NO_DROPOUT, Distances, Dropout, Heads, Rotation, Sequences
from mlmfast.models.engine.blocks import AttentionBlock, FeedForwardBlock, Layer
from mlmfast.models.engine.linears import add_dropped, branch, gated, linear, linears, shared_by
from mlmfast.models.engine.submodules import norm_of
from mlmfast.ops import differentiable
from mlmfast.ops.passes.layer_norm import normalize, normalize_sum, sum_and_normalize
from mlmfast.ops.passes.packed_attention import HeadShape, attend
from mlmfast.ops.passes.rotary import rotate
from mlmfast.ops.passes.rows import RowMap, add_scaled, gather
from mlmfast.ops.passes.runner import Rows, Runner

# A layer's dropouts. Site 0 is the embeddings'.
_WEIGHTS_SITE, _ATTENTION_SITE, _FEED_FORWARD_SITE = 1, 2, 3
_SITES_IN_LAYER = 3
_SECOND_FEED_FORWARD_SITE = 2**16  # for a block that drops twice; it lies beyond all the other sites of any model


class Selection(NamedTuple):
    """The rows that a head reads, and so all that the last layer has to give."""

    rows: RowMap
    sequences: Sequences  # in which only they are queries


class Context(NamedTuple):
    """What a layer is told of its batch, and of its place in the model."""

    sequences: Sequences  # with this layer's window, if that cuts any of them
    selection: Selection | None
    rotation: Rotation | None
    distances: Distances
    seed: Tensor | None
    depth: int
    stream_dtype: torch.dtype  # after each norm of a post-norm layer
    is_key: Tensor | None = None  # for each row, if the others are to attend evenly. Such a layer cannot be recorded.

    def dropout(self, site: int, rate: float) -> Dropout:
        return dropout_at(self.seed, site + _SITES_IN_LAYER * self.depth, rate)


def dropout_at(seed: Tensor | None, site: int, rate: float) -> Dropout:
    if rate == 0:
        return NO_DROPOUT
    if not 0 < rate <= 1:
        check_rate("a dropout rate of the model", rate)
    return Dropout(seed, site, float(rate))


def layer(run: Runner, blocks: Layer, stream: Rows, context: Context) -> Rows:
    """With a selection, the result has only those rows, though every row still gives a key and a value."""
    return (_pre_norm_layer if blocks.norm_first else _post_norm_layer)(run, blocks, stream, context)


def _post_norm_layer(run: Runner, blocks: Layer, stream: Rows, context: Context) -> Rows:
    attention, feed_forward, _ = blocks
    kept = _selected(run, stream, context)
    attended = _attend(run, attention, stream, kept, context)
    update = branch(run, attention.out, attended, context.dropout(_ATTENTION_SITE, attention.output_dropout))
    stream = normalize_sum(run, kept.values, update, norm_of(attention.norm), context.stream_dtype)

    inner = _inner_rows(run, feed_forward, stream, context)
    update = branch(run, feed_forward.down, inner, _output_dropout(feed_forward, context))
    return normalize_sum(run, stream.values, update, norm_of(feed_forward.norm), context.stream_dtype)


def _pre_norm_layer(run: Runner, blocks: Layer, stream: Rows, context: Context) -> Rows:
    attention, feed_forward, _ = blocks
    normed = (
        stream if attention.norm is None else Rows(normalize(run, stream.values, norm_of(attention.norm), run.dtype))
    )
    attended = _attend(run, attention, normed, None, context)
    if attention.output_scale == 1:
        update = branch(run, attention.out, attended, context.dropout(_ATTENTION_SITE, attention.output_dropout))
        kept = _selected(run, stream, context)
        total, inputs = sum_and_normalize(run, kept.values, update, norm_of(feed_forward.norm))
    else:
        output = linear(run, attention.out, attended)
        total = add_scaled(run, _selected(run, stream, context).values, output, attention.output_scale)
        inputs = normalize(run, total, norm_of(feed_forward.norm), run.dtype)

    inner = _inner_rows(run, feed_forward, Rows(inputs), context)
    if feed_forward.output_scale != 1:
        return Rows(add_scaled(run, total, linear(run, feed_forward.down, inner), feed_forward.output_scale))
    dropout = _output_dropout(feed_forward, context)
    if dropout.seed is None:
        return Rows(linear(run, feed_forward.down, inner, addend=total))
    return Rows(add_dropped(run, total, linear(run, feed_forward.down, inner), dropout.rate))


def _selected(run: Runner, rows: Rows, context: Context) -> Rows:
    return rows if context.selection is None else Rows(gather(run, rows.values, context.selection.rows))


def _attend(run: Runner, block: AttentionBlock, inputs: Rows, kept_inputs: Rows | None, context: Context) -> Rows:
    """Rows that are not selected are dropped as early as the positions allow. `kept_inputs` saves doing so again."""
    shape, selection = HeadShape(block.head_dim, block.sharing), context.selection
    dropout = context.dropout(_WEIGHTS_SITE, block.weights_dropout)
    # These kernels read a query's position from its place in a tile, so they need every query.
    needs_every_query = context.sequences.window is not None or block.has_distance_terms or context.is_key is not None
    has_plain_queries = block.positions is None and len(block.qkv) > 1 and not block.query_key_norms

    if selection is not None and not needs_every_query and has_plain_queries:
        queries = linear(run, block.qkv[0], kept_inputs or _selected(run, inputs, context))
        keys_and_values = linears(run, block.qkv[1:], shared_by(block.qkv, inputs))
        return Rows(attend(run, [queries, *keys_and_values], shape, selection.sequences, block.scale, dropout))

    qkv = _projections(run, block, inputs)
    if context.rotation is not None:
        qkv = rotate(run, qkv, shape, context.rotation)
    if selection is not None and not needs_every_query:
        return Rows(attend(run, qkv, shape, selection.sequences, block.scale, dropout, kept_queries=selection.rows))

    attended = attend(run, qkv, shape, context.sequences, block.scale, dropout, context.distances)
    if context.is_key is not None:
        averaged = _attend_evenly(run, qkv, shape, context.sequences, dropout)
        attended = torch.where(context.is_key[:, None], attended, averaged)
    return _selected(run, Rows(attended), context)


def _projections(run: Runner, block: AttentionBlock, inputs: Rows) -> list[Tensor]:
    if not block.query_key_norms:
        return linears(run, block.qkv, inputs)
    query_norm, key_norm = block.query_key_norms
    shared = shared_by(block.qkv, inputs)
    queries, keys, values = [linear(run, module, shared) for module in block.qkv]
    queries = normalize(run, queries, norm_of(query_norm), run.dtype)
    keys = normalize(run, keys, norm_of(key_norm), run.dtype)
    return [queries, keys, values]


def _attend_evenly(run: Runner, qkv: list[Tensor], shape: HeadShape, sequences: Sequences, dropout: Dropout) -> Tensor:
    """Attention with queries of zeros and with every row as a key, which keeps its dropout."""
    q, k, v = heads_in(qkv, shape.key_heads(qkv), shape.head_dim)
    boundaries, longest = sequences.cu_seqlens_k, sequences.max_seqlen_k
    to_all = Sequences(boundaries, boundaries, None, longest, longest)
    blank = Heads(torch.zeros_like(q), k.detach(), v)
    return differentiable.attention(run.kernels, blank, to_all, 1.0, dropout).flatten(1)


def _inner_rows(run: Runner, block: FeedForwardBlock, inputs: Rows, context: Context) -> Rows:
    if not block.gated:
        return Rows(linear(run, block.up[0], inputs, activation=block.activation))
    dropout = context.dropout(_FEED_FORWARD_SITE, block.inner_dropout) if block.inner_dropout else NO_DROPOUT
    return Rows(gated(run, block.up, inputs, block.activation, dropout))


def _output_dropout(block: FeedForwardBlock, context: Context) -> Dropout:
    if not block.inner_dropout:
        return context.dropout(_FEED_FORWARD_SITE, block.output_dropout)
    return context.dropout(_SECOND_FEED_FORWARD_SITE, block.output_dropout) if block.output_dropout else NO_DROPOUT
