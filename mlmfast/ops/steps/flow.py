"""What a step is, and what it hands to the next."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from mlmfast.kernels.interface import Kernels
from mlmfast.ops.steps.stream_copy import StreamCopy

Tensors = Sequence[Tensor | None]


class Flow(NamedTuple):
    """The [rows, width] matrices between two steps or, in a backward pass, their gradients."""

    stream: Tensor | None = None  # the residual stream
    inputs: Tensor | None = None  # what the next products read, unless that is the stream
    results: tuple[Tensor, ...] = ()  # of the products since the last other step, the latest first


class StepContext(NamedTuple):
    """What all steps of one pass share."""

    kernels: Kernels
    dtype: torch.dtype  # of the products
    save: bool  # whether a backward pass may follow
    borrowed: Tensors  # what came from outside, and so must not change
    stream_copy: StreamCopy

    def own(self, tensor: Tensor) -> Tensor:
        """The tensor, or a copy if it may not be changed in place."""
        for other in self.borrowed:
            if tensor is other:
                return tensor.clone(memory_format=torch.contiguous_format)
        return tensor


class Step(Protocol):
    """It holds settings and index tensors. Whatever has a gradient comes as `tensors`, where autograd can see it."""

    def forward(self, run: StepContext, flow: Flow, tensors: Tensors) -> tuple[Flow, Tensors]:
        """The next flow, and what the backward pass needs."""

    def backward(self, run: StepContext, grad: Flow, saved: Tensors, trained: Sequence[bool]) -> tuple[Flow, Tensors]:
        """The gradients of the flow that it was given and of its tensors. `trained` says which of those are wanted."""


class Link(NamedTuple):
    """A step with its tensors."""

    step: Step
    tensors: Tensors = ()


def present(tensor: Tensor | None) -> Tensor:
    """For a tensor that the order of the steps guarantees."""
    assert tensor is not None
    return tensor
