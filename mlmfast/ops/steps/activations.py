"""The steps between a feed-forward block's two products."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from mlmfast.kernels.interface import Dropout
from mlmfast.ops.steps.flow import Flow, StepContext, Tensors, present


class Activate(NamedTuple):
    """inputs = function(result + bias). Its one tensor is the bias."""

    function: str

    def forward(self, run: StepContext, flow: Flow, tensors: Tensors) -> tuple[Flow, Tensors]:
        (values,), (bias,) = flow.results, tensors
        return Flow(flow.stream, run.kernels.bias_activation(values, bias=bias, function=self.function)), (values, bias)

    def backward(self, run: StepContext, grad: Flow, saved: Tensors, trained: Sequence[bool]) -> tuple[Flow, Tensors]:
        values, bias = saved
        grad_values, grad_bias = run.kernels.bias_activation_backward(
            present(grad.inputs), values=present(values), bias=bias, function=self.function
        )
        return Flow(grad.stream, None, (grad_values,)), (grad_bias,)


class Gate(NamedTuple):
    """inputs = dropout(function(x) y), where x and y are the halves of one result, or else two results."""

    function: str
    dropout: Dropout
    products: int

    def forward(self, run: StepContext, flow: Flow, tensors: Tensors) -> tuple[Flow, Tensors]:
        values = flow.results[0] if self.products == 1 else torch.cat(flow.results, dim=1)
        gated = run.kernels.gated_activation(values, function=self.function, dropout=self.dropout)
        return Flow(flow.stream, gated), (values,)

    def backward(self, run: StepContext, grad: Flow, saved: Tensors, trained: Sequence[bool]) -> tuple[Flow, Tensors]:
        grad_values = run.kernels.gated_activation_backward(
            present(grad.inputs), values=present(saved[0]), function=self.function, dropout=self.dropout
        )
        return Flow(grad.stream, None, (grad_values,) if self.products == 1 else grad_values.chunk(2, dim=1)), ()
