"""The ops between a feed-forward block's two products."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mlmfast.kernels.interface import Dropout
from mlmfast.ops.passes.runner import Forward, Pass, Runner, Tensors, present


def activate(run: Runner, values: Tensor, bias: Tensor | None, function: str) -> Tensor:
    """function(values + bias)"""
    return present(run.apply(_Activate(function), values, bias)[0])


def gate(run: Runner, matrices: Sequence[Tensor], function: str, dropout: Dropout) -> Tensor:
    """dropout(function(x) y), where x and y are the halves of one matrix, or else two matrices."""
    return present(run.apply(_Gate(function, dropout), *matrices)[0])


class _Activate(NamedTuple):
    function: str

    def forward(self, run: Pass, tensors: Tensors) -> Forward:
        values, bias = tensors
        return Forward([run.kernels.bias_activation(present(values), bias=bias, function=self.function)], tensors)

    def backward(self, run: Pass, upstream: Tensors, saved: Tensors) -> Tensors:
        values, bias = saved
        return run.kernels.bias_activation_backward(
            present(upstream[0]), values=present(values), bias=bias, function=self.function
        )


class _Gate(NamedTuple):
    function: str
    dropout: Dropout

    def forward(self, run: Pass, tensors: Tensors) -> Forward:
        matrices = [present(matrix) for matrix in tensors]
        values = matrices[0] if len(matrices) == 1 else torch.cat(matrices, dim=1)
        return Forward([run.kernels.gated_activation(values, function=self.function, dropout=self.dropout)], [values])

    def backward(self, run: Pass, upstream: Tensors, saved: Tensors) -> Tensors:
        gradient = run.kernels.gated_activation_backward(
            present(upstream[0]), values=present(saved[0]), function=self.function, dropout=self.dropout
        )
        half = gradient.shape[1] // 2
        return [gradient] if len(run.wanted) == 1 else gradient.split_with_sizes([half, half], 1)
