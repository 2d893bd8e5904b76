"""The launchers of csrc/cpu/gelu.h and csrc/cpu/rotary.h."""

import torch
from torch import Tensor

from mlmfast.kernels.cpu_backend import calls
from mlmfast.kernels.interface import Dropout, GeluGradients, Rotation
from mlmfast.kernels.memory import empty
from mlmfast.kernels.opaque import opaque


@opaque
def bias_gelu(values: Tensor, *, bias: Tensor | None, tanh: bool) -> Tensor:
    output = empty(values, values.shape)
    calls.run("bias_gelu", {"values": values, "bias": bias}, {"output": output}, tanh=tanh)
    return output


@opaque
def bias_gelu_backward(grad_output: Tensor, *, values: Tensor, bias: Tensor | None, tanh: bool) -> GeluGradients:
    gradients = GeluGradients(values=empty(values, values.shape), bias=empty(values, values.shape[1:], torch.float32))
    calls.run(
        "bias_gelu_backward",
        {"grad_output": grad_output, "values": values, "bias": bias},
        {"grad_values": gradients.values, "grad_bias": gradients.bias},
        tanh=tanh,
    )
    return gradients


@opaque
def gated_gelu(values: Tensor, *, tanh: bool, dropout: Dropout) -> Tensor:
    rows, width = values.shape
    output = empty(values, (rows, width // 2))
    calls.run("gated_gelu", {"values": values}, {"output": output}, tanh=tanh, dropout=dropout)
    return output


@opaque
def gated_gelu_backward(grad_output: Tensor, *, values: Tensor, tanh: bool, dropout: Dropout) -> Tensor:
    grad_values = empty(values, values.shape)
    inputs: dict[str, Tensor | None] = {"grad_output": grad_output, "values": values}
    calls.run("gated_gelu_backward", inputs, {"grad_values": grad_values}, tanh=tanh, dropout=dropout)
    return grad_values


@opaque
def rotate_(qkv: Tensor, *, rotation: Rotation, back: bool) -> None:
    rows, parts, heads, head_dim = qkv.shape
    matrix = qkv.view(rows, parts * heads * head_dim)
    calls.run("rotate", rotation._asdict(), {"qkv": matrix}, heads=heads, head_dim=head_dim, back=back)
