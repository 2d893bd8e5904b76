"""The launchers of csrc/cpu/activations.h."""

import torch
from torch import Tensor

from mlmfast.kernels.cpu_backend import calls
from mlmfast.kernels.interface import ActivationGradients, Dropout
from mlmfast.kernels.memory import empty
from mlmfast.kernels.opaque import opaque


@opaque
def bias_activation(values: Tensor, *, bias: Tensor | None, function: str) -> Tensor:
    output = empty(values, values.shape)
    calls.run("bias_activation", {"values": values, "bias": bias}, {"output": output}, function=function)
    return output


@opaque
def bias_activation_backward(
    grad_output: Tensor, *, values: Tensor, bias: Tensor | None, function: str
) -> ActivationGradients:
    gradients = ActivationGradients(
        values=empty(values, values.shape), bias=empty(values, values.shape[1:], torch.float32)
    )
    calls.run(
        "bias_activation_backward",
        {"grad_output": grad_output, "values": values, "bias": bias},
        {"grad_values": gradients.values, "grad_bias": gradients.bias},
        function=function,
    )
    return gradients


@opaque
def gated_activation(values: Tensor, *, function: str, dropout: Dropout) -> Tensor:
    rows, width = values.shape
    output = empty(values, (rows, width // 2))
    calls.run("gated_activation", {"values": values}, {"output": output}, function=function, dropout=dropout)
    return output


@opaque
def gated_activation_backward(grad_output: Tensor, *, values: Tensor, function: str, dropout: Dropout) -> Tensor:
    grad_values = empty(values, values.shape)
    inputs: dict[str, Tensor | None] = {"grad_output": grad_output, "values": values}
    calls.run("gated_activation_backward", inputs, {"grad_values": grad_values}, function=function, dropout=dropout)
    return grad_values
