"""Gathering and summing rows, activations, rotary positions and the loss's rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mlmfast.kernels.interface import ActivationGradients, Dropout, Rotation
from mlmfast.kernels.opaque import opaque
from mlmfast.kernels.torch_backend.dropout import drop
from mlmfast.kernels.torch_backend.precision import wide_dtype, widened, without_autocast


@opaque
def gather_rows(values: Tensor, *, index: Tensor, dtype: torch.dtype) -> Tensor:
    if values.shape[0] == 0:  # Then every index is -1.
        return values.new_zeros((index.shape[0], values.shape[1]), dtype=dtype)
    return values.index_select(0, index.clamp(min=0)).to(dtype).masked_fill_(index[:, None] < 0, 0)


@opaque
def column_sum(values: Tensor) -> Tensor:
    return values.sum(0, dtype=wide_dtype(values))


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


@opaque
@without_autocast
def rotate_(vectors: Tensor, *, rotation: Rotation, heads: int, back: bool) -> None:
    turned = widened(vectors[:, :heads])
    first, second = turned.chunk(2, dim=2)
    quarter_turned = torch.cat([second, -first] if back else [-second, first], dim=2)
    vectors[:, :heads] = turned * rotation.cos[:, None] + quarter_turned * rotation.sin[:, None]


@without_autocast
def cross_entropy_rows(
    logits: Tensor, *, labels: Tensor, classes: int, smoothing: float, gradient: bool, upstream: Tensor | None
) -> Tensor:
    """This backend pads no vocabulary, so every logit is a class's."""
    used, targets = labels >= 0, labels.clamp(min=0).long()[:, None]
    scores = logits.log_softmax(1, dtype=wide_dtype(logits))
    losses = -scores.gather(1, targets)[:, 0]
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * scores.mean(1)
    if gradient:
        scores.exp_().scatter_add_(1, targets, scores.new_full(targets.shape, smoothing - 1))
        if smoothing:
            scores -= smoothing / classes
        torch.mul(scores, (used if upstream is None else torch.where(used, upstream, 0))[:, None], out=logits)
    return torch.where(used, losses, 0)
