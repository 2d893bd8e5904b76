"""The forward pass of one encoder layer, on packed rows."""

from types import ModuleType
from typing import Any

from torch import Tensor, nn
from transformers import activations

from mlmfast.kernels.products import suits_onednn
from mlmfast.models.batch import Batch
from mlmfast.models.family import LayerParts
from mlmfast.models.stock_path import is_plain
from mlmfast.ops.arguments import LayerPlan, LayerWeights, Norm
from mlmfast.ops.backend import autocast_dtype, compute_dtype
from mlmfast.ops.linear import Linear

# The activations that the GELU kernel computes, and whether each is the tanh form.
_GELUS = {activations.GELUActivation: False, activations.NewGELUActivation: True, activations.GELUTanh: True}


def forward(
    self: Any,
    hidden_states: Tensor,
    *args: Any,
    packed_batch: Batch | None = None,
    depth: int = 0,
    labelled_only: bool = False,
    **kwargs: Any,
) -> Tensor:
    """With `labelled_only`, the result has only the labelled rows, though every row still gives a key and a value."""
    if packed_batch is None:
        return self._stock_class.forward(self, hidden_states, *args, **kwargs)
    batch, parts = packed_batch, self._family.layer_parts(self)
    tanh = _gelu_form(parts.activation)
    plan = LayerPlan(
        batch.labelled_rows if labelled_only else batch.every_row,
        batch.selection if labelled_only else None,
        parts.head_dim,
        parts.scale,
        bool(tanh),
        parts.first_norm.eps,
        parts.second_norm.eps,
        *(batch.dropout(1 + 3 * depth + site, rate) for site, rate in enumerate(parts.dropout_rates)),
    )
    linears = (parts.query, parts.key, parts.value, parts.out, parts.up, parts.down)
    if batch.backend.NAME == "triton" and tanh is not None and all(is_plain(linear, nn.Linear) for linear in linears):
        return batch.backend.fused_layer(hidden_states, plan, _weights(parts))
    return _through_submodules(batch.backend, hidden_states, plan, parts)


def norm_of(module: nn.LayerNorm) -> Norm:
    return Norm(module.weight, module.bias, module.eps)


def activate(backend: ModuleType, activation: Any, values: Tensor) -> Tensor:
    tanh = _gelu_form(activation)
    return activation(values) if tanh is None else backend.bias_gelu(values, None, tanh)


def _gelu_form(activation: Any) -> bool | None:
    return _GELUS[type(activation)] if type(activation) in _GELUS and is_plain(activation, type(activation)) else None


def _weights(parts: LayerParts) -> LayerWeights:
    return LayerWeights(
        *(parts.query.weight, parts.key.weight, parts.value.weight, parts.query.bias, parts.key.bias, parts.value.bias),
        *(parts.out.weight, parts.up.weight, parts.down.weight, parts.up.bias),
        *(parts.first_norm.weight, parts.first_norm.bias, parts.out.bias),
        *(parts.second_norm.weight, parts.second_norm.bias, parts.down.bias),
    )


def _project(module: Any, values: Tensor) -> Tensor:
    if is_plain(module, nn.Linear) and autocast_dtype(values.device) is None and suits_onednn(values, module.weight.T):
        return Linear.apply(values, module.weight, module.bias)
    return module(values)


def _through_submodules(backend: ModuleType, hidden: Tensor, plan: LayerPlan, parts: LayerParts) -> Tensor:
    """Calls each linear module, so it may be an adapter or quantised. The backend does the work between them."""
    own = hidden if plan.kept_rows is None else backend.gather(hidden, plan.kept_rows, hidden.dtype)
    q, k, v = (
        x.unflatten(1, (-1, plan.head_dim))
        for x in (_project(parts.query, own), _project(parts.key, hidden), _project(parts.value, hidden))
    )
    q, k, v = (x.to(compute_dtype(q.device, q.dtype)) for x in (q, k, v))  # An adapter may return another dtype.
    context = backend.attention(q, k, v, plan.sequences, plan.scale, plan.attention_dropout).flatten(1)
    middle = backend.residual_norm(_project(parts.out, context), own, norm_of(parts.first_norm), plan.first_dropout)
    activated = activate(backend, parts.activation, _project(parts.up, middle))
    return backend.residual_norm(
        _project(parts.down, activated), middle, norm_of(parts.second_norm), plan.second_dropout
    )
