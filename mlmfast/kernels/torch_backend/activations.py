"""Activations with a bias, and gated ones."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mlmfast.kernels.interface import ActivationGradients, Dropout
from mlmfast.kernels.opaque import opaque
from mlmfast.kernels.torch_backend.dropout import drop
from mlmfast.kernels.torch_backend.precision import widened, without_autocast
from mlmfast.kernels.torch_backend.rows import column_sum

_GELU_FORMS = {"gelu": "none", "gelu_tanh": "tanh"}


def _activate(values: Tensor, function: str) -> Tensor:
    return F.silu(values) if function == "silu" else F.gelu(values, approximate=_GELU_FORMS[function])


def _activate_backward(grad_output: Tensor, values: Tensor, function: str) -> Tensor:
    upstream = grad_output.to(values.dtype)
    if function == "silu":
        return torch.ops.aten.silu_backward(upstream, values)
    return torch.ops.aten.gelu_backward(upstream, values, approximate=_GELU_FORMS[function])


def _with_bias(values: Tensor, bias: Tensor | None) -> Tensor:
    """Without a bias the values need no widening, since torch's activations work in fp32 inside."""
    return values if bias is None else values + widened(bias)


@opaque
@without_autocast
def bias_activation(values: Tensor, *, bias: Tensor | None, function: str) -> Tensor:
    return _activate(_with_bias(values, bias), function).to(values.dtype)


@opaque
@without_autocast
def bias_activation_backward(
    grad_output: Tensor, *, values: Tensor, bias: Tensor | None, function: str
) -> ActivationGradients:
    gradient = _activate_backward(grad_output, _with_bias(values, bias), function)
    return ActivationGradients(gradient.to(values.dtype), column_sum(gradient))


@opaque
@without_autocast
def gated_activation(values: Tensor, *, function: str, dropout: Dropout) -> Tensor:
    inputs, gates = widened(values).chunk(2, dim=1)
    return drop(_activate(inputs, function).mul_(gates), dropout).to(values.dtype)


@opaque
@without_autocast
def gated_activation_backward(grad_output: Tensor, *, values: Tensor, function: str, dropout: Dropout) -> Tensor:
    inputs, gates = widened(values).chunk(2, dim=1)
    upstream = drop(grad_output.to(inputs.dtype), dropout)
    grad_inputs = _activate_backward(upstream * gates, inputs, function)
    grad_gates = _activate(inputs, function).mul_(upstream)
    return torch.cat([grad_inputs, grad_gates], dim=1).to(values.dtype)
