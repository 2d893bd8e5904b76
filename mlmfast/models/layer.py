"""The forward pass of one encoder layer, on packed rows: post-norm as in BERT, or pre-norm as in ModernBERT."""

from typing import Any

from torch import Tensor, nn

from mlmfast.kernels.interface import Heads, Kernels, Rotation
from mlmfast.models.batch import Batch
from mlmfast.models.family import PostNormParts, PreNormParts
from mlmfast.models.stock_path import is_plain
from mlmfast.models.submodules import activate, gelu_form, norm_of, project
from mlmfast.ops import differentiable
from mlmfast.ops.arguments import LayerPlan, RowMap
from mlmfast.ops.backend import compute_dtype
from mlmfast.ops.fused_layer import AttentionWeights, FeedForwardWeights, fused_layer
from mlmfast.ops.fused_pre_norm_layer import PreNormAttentionWeights, PreNormFeedForwardWeights, fused_pre_norm_layer


def forward(
    self: Any,
    hidden_states: Tensor,
    *args: Any,
    packed_batch: Batch | None = None,
    depth: int = 0,
    selected_only: bool = False,
    rotations: dict[str, Rotation] | None = None,
    **kwargs: Any,
) -> Tensor:
    """With `selected_only`, the result has only the selected rows, though every row still gives a key and a value."""
    if packed_batch is None:
        return self._stock_class.forward(self, hidden_states, *args, **kwargs)
    batch, parts = packed_batch, self._family.layer_parts(self)
    tanh, sequences = gelu_form(parts.activation), batch.selected_rows if selected_only else batch.every_row
    if rotations is not None and batch.is_cut_by(parts.window):
        sequences = batch.every_row._replace(window=parts.window)
    plan = LayerPlan(
        sequences,
        batch.selection if selected_only else None,
        parts.head_dim,
        parts.scale,
        bool(tanh),
        0.0 if parts.first_norm is None else parts.first_norm.eps,
        parts.second_norm.eps,
        *[batch.dropout(1 + 3 * depth + site, rate) for site, rate in enumerate(parts.dropout_rates)],
    )
    backend, fusable = batch.backend, tanh is not None
    if rotations is None:
        weights = _post_norm_weights(parts) if fusable else None
        if weights is None:
            return _post_norm(backend, hidden_states, plan, parts)
        dtype = compute_dtype(hidden_states.device, hidden_states.dtype) if backend.WIDE_STREAM else hidden_states.dtype
        attention, feed_forward = weights
        return fused_layer(backend, hidden_states, plan, dtype, attention, feed_forward)
    rotation, pre_norm_weights = rotations[parts.rotation], _pre_norm_weights(parts) if fusable else None
    if pre_norm_weights is None:
        return _pre_norm(backend, hidden_states, plan, rotation, parts)
    pre_norm_attention, pre_norm_feed_forward = pre_norm_weights
    dtype = compute_dtype(hidden_states.device, pre_norm_attention.qkv.dtype)
    return fused_pre_norm_layer(
        backend, hidden_states, plan, rotation, dtype, pre_norm_attention, pre_norm_feed_forward
    )


def _post_norm_weights(parts: PostNormParts) -> tuple[AttentionWeights[Tensor], FeedForwardWeights[Tensor]] | None:
    """None unless the modules are plain and have all their biases, as the fused layer needs."""
    query, key, value, out, up, down = linears = parts[:6]
    if not all(is_plain(linear, nn.Linear) for linear in linears):
        return None
    first_norm, second_norm = parts.first_norm, parts.second_norm
    attention = AttentionWeights(
        query.weight,
        key.weight,
        value.weight,
        query.bias,
        key.bias,
        value.bias,
        out.weight,
        out.bias,
        first_norm.weight,
        first_norm.bias,
    )
    feed_forward = FeedForwardWeights(up.weight, up.bias, down.weight, down.bias, second_norm.weight, second_norm.bias)
    return None if any(weight is None for weight in (*attention, *feed_forward)) else (attention, feed_forward)


def _pre_norm_weights(
    parts: PreNormParts,
) -> tuple[PreNormAttentionWeights[Tensor], PreNormFeedForwardWeights[Tensor]] | None:
    """None unless the modules are plain and have no biases, as in every published ModernBERT."""
    qkv, out, up, down = linears = parts[:4]
    if not all(is_plain(linear, nn.Linear) for linear in linears):
        return None
    if any(
        module is not None and module.bias is not None for module in (*linears, parts.first_norm, parts.second_norm)
    ):
        return None
    first_gain = None if parts.first_norm is None else parts.first_norm.weight
    return (
        PreNormAttentionWeights(first_gain, qkv.weight, out.weight),
        PreNormFeedForwardWeights(parts.second_norm.weight, up.weight, down.weight),
    )


def _kept(backend: Kernels, values: Tensor, rows: RowMap | None) -> Tensor:
    return values if rows is None else differentiable.gather(backend, values, rows, values.dtype)


def _post_norm(backend: Kernels, hidden: Tensor, plan: LayerPlan, parts: PostNormParts) -> Tensor:
    """Calls each linear module, so it may be an adapter or quantised. The backend does the work between them."""
    kept = _kept(backend, hidden, plan.kept_rows)
    q, k, v = (
        x.unflatten(1, (-1, plan.head_dim))
        for x in (project(parts.query, kept), project(parts.key, hidden), project(parts.value, hidden))
    )
    q, k, v = (x.to(compute_dtype(q.device, q.dtype)) for x in (q, k, v))  # An adapter may return another dtype.
    context = differentiable.attention(backend, Heads(q, k, v), plan.sequences, plan.scale, plan.attention_dropout)
    middle = differentiable.residual_norm(
        backend,
        project(parts.out, context.flatten(1)),
        norm_of(parts.first_norm),
        dropout=plan.first_dropout,
        residual=kept,
    )
    activated = activate(backend, parts.activation, project(parts.up, middle))
    return differentiable.residual_norm(
        backend,
        project(parts.down, activated),
        norm_of(parts.second_norm),
        dropout=plan.second_dropout,
        residual=middle,
    )


def _pre_norm(backend: Kernels, stream: Tensor, plan: LayerPlan, rotation: Rotation, parts: PreNormParts) -> Tensor:
    """Calls each linear module, as `_post_norm` does."""
    first, (query_rows, context_rows) = stream, plan.selections
    if parts.first_norm is not None:
        first = differentiable.residual_norm(backend, stream, norm_of(parts.first_norm))
    projected = project(parts.qkv, first.to(parts.second_norm.weight.dtype))
    projected = projected.to(compute_dtype(projected.device, projected.dtype))
    q, k, v = differentiable.rotate(backend, projected.unflatten(1, (3, -1, plan.head_dim)), rotation)
    q = _kept(backend, q.flatten(1), query_rows).unflatten(1, q.shape[1:])
    context = differentiable.attention(backend, Heads(q, k, v), plan.sequences, plan.scale, plan.attention_dropout)
    attended = project(parts.out, _kept(backend, context.flatten(1), context_rows))
    stream = _kept(backend, stream, plan.kept_rows)
    second, stream = differentiable.pre_norm(backend, attended, stream, norm_of(parts.second_norm), plan.first_dropout)
    expanded = project(parts.up, second)
    if gelu_form(parts.activation) is None:
        inputs, gates = expanded.chunk(2, dim=1)
        activated = nn.functional.dropout(parts.activation(inputs) * gates, plan.second_dropout.rate)
    else:
        activated = differentiable.gated_gelu(backend, expanded, plan.tanh, plan.second_dropout)
    return stream + project(parts.down, activated)
