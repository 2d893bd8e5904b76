"""The forward pass of one encoder layer, on packed rows: post-norm as in BERT, or pre-norm as in ModernBERT."""

from types import ModuleType
from typing import Any

from torch import Tensor, nn

from mlmfast.models.batch import Batch
from mlmfast.models.family import PostNormParts, PreNormParts
from mlmfast.models.stock_path import is_plain
from mlmfast.models.submodules import activate, gelu_form, norm_of, project
from mlmfast.ops.arguments import Dropout, LayerPlan, LayerWeights, PreNormWeights, Rotation, RowMap
from mlmfast.ops.backend import compute_dtype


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
    fusable = batch.backend.NAME == "triton" and tanh is not None
    if rotations is None:
        weights = _post_norm_weights(parts) if fusable else None
        if weights is None:
            return _post_norm(batch.backend, hidden_states, plan, parts)
        return batch.backend.fused_layer(hidden_states, plan, weights)
    rotation, pre_norm_weights = rotations[parts.rotation], _pre_norm_weights(parts) if fusable else None
    if pre_norm_weights is None:
        return _pre_norm(batch.backend, hidden_states, plan, rotation, parts)
    dtype = compute_dtype(hidden_states.device, pre_norm_weights.qkv.dtype)
    return batch.backend.fused_pre_norm_layer(hidden_states, plan, rotation, dtype, pre_norm_weights)


def _post_norm_weights(parts: PostNormParts) -> LayerWeights | None:
    """None unless the modules are plain and have all their biases, as the fused layer needs."""
    query, key, value, out, up, down = linears = parts[:6]
    if not all(is_plain(linear, nn.Linear) for linear in linears):
        return None
    weights = LayerWeights(
        *(query.weight, key.weight, value.weight, query.bias, key.bias, value.bias),
        *(out.weight, up.weight, down.weight, up.bias),
        *(parts.first_norm.weight, parts.first_norm.bias, out.bias),
        *(parts.second_norm.weight, parts.second_norm.bias, down.bias),
    )
    return None if any(weight is None for weight in weights) else weights


def _pre_norm_weights(parts: PreNormParts) -> PreNormWeights | None:
    """None unless the modules are plain and have no biases, as in every published ModernBERT."""
    qkv, out, up, down = linears = parts[:4]
    if not all(is_plain(linear, nn.Linear) for linear in linears):
        return None
    if any(
        module is not None and module.bias is not None for module in (*linears, parts.first_norm, parts.second_norm)
    ):
        return None
    first_gain = None if parts.first_norm is None else parts.first_norm.weight
    return PreNormWeights(qkv.weight, out.weight, up.weight, down.weight, first_gain, parts.second_norm.weight)


def _kept(backend: ModuleType, values: Tensor, rows: RowMap | None) -> Tensor:
    return values if rows is None else backend.gather(values, rows, values.dtype)


def _post_norm(backend: ModuleType, hidden: Tensor, plan: LayerPlan, parts: PostNormParts) -> Tensor:
    """Calls each linear module, so it may be an adapter or quantised. The backend does the work between them."""
    own = _kept(backend, hidden, plan.kept_rows)
    q, k, v = (
        x.unflatten(1, (-1, plan.head_dim))
        for x in (project(parts.query, own), project(parts.key, hidden), project(parts.value, hidden))
    )
    q, k, v = (x.to(compute_dtype(q.device, q.dtype)) for x in (q, k, v))  # An adapter may return another dtype.
    context = backend.attention(q, k, v, plan.sequences, plan.scale, plan.attention_dropout).flatten(1)
    middle = backend.residual_norm(project(parts.out, context), own, norm_of(parts.first_norm), plan.first_dropout)
    activated = activate(backend, parts.activation, project(parts.up, middle))
    return backend.residual_norm(
        project(parts.down, activated), middle, norm_of(parts.second_norm), plan.second_dropout
    )


def _pre_norm(backend: ModuleType, stream: Tensor, plan: LayerPlan, rotation: Rotation, parts: PreNormParts) -> Tensor:
    """Calls each linear module, as `_post_norm` does."""
    first, (query_rows, context_rows) = stream, plan.selections
    if parts.first_norm is not None:
        first = backend.residual_norm(stream, None, norm_of(parts.first_norm), Dropout())
    projected = project(parts.qkv, first.to(parts.second_norm.weight.dtype))
    projected = projected.to(compute_dtype(projected.device, projected.dtype))
    q, k, v = backend.rotate(projected.unflatten(1, (3, -1, plan.head_dim)), rotation)
    q = _kept(backend, q.flatten(1), query_rows).unflatten(1, q.shape[1:])
    context = backend.attention(q, k, v, plan.sequences, plan.scale, plan.attention_dropout).flatten(1)
    attended = project(parts.out, _kept(backend, context, context_rows))
    stream = _kept(backend, stream, plan.kept_rows)
    second, stream = backend.pre_norm(attended, stream, norm_of(parts.second_norm), plan.first_dropout)
    expanded = project(parts.up, second)
    if gelu_form(parts.activation) is None:
        inputs, gates = expanded.chunk(2, dim=1)
        activated = nn.functional.dropout(parts.activation(inputs) * gates, plan.second_dropout.rate)
    else:
        activated = backend.gated_gelu(expanded, plan.tanh, plan.second_dropout)
    return stream + project(parts.down, activated)
