"""The steps that end in a norm. Their tensors are its gain, its shift, and a bias for the values before it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mlmfast.kernels.interface import NO_DROPOUT, Dropout, Norm, NormState
from mlmfast.ops.steps.flow import Flow, Link, StepContext, Tensors, present
from mlmfast.ops.steps.stream_copy import copy_dtype


def _saved(state: NormState | None, gain: Tensor) -> Tensors:
    return () if state is None else (state.normalized, state.inverse_deviation, gain)


class Normalize(NamedTuple):
    """inputs = norm(stream)"""

    eps: float
    centered: bool

    def forward(self, run: StepContext, flow: Flow, tensors: Tensors) -> tuple[Flow, Tensors]:
        gain, shift = tensors
        norm = Norm(present(gain), shift, self.eps, self.centered)
        normed = run.kernels.residual_norm(
            present(flow.stream),
            bias=None,
            dropout=NO_DROPOUT,
            residual=None,
            norm=norm,
            dtype=run.dtype,
            keep_total=False,
            save=run.save,
        )
        return Flow(flow.stream, normed.output), _saved(normed.state, norm.gain)

    def backward(self, run: StepContext, grad: Flow, saved: Tensors, trained: Sequence[bool]) -> tuple[Flow, Tensors]:
        normalized, inverse_deviation, gain = map(present, saved)
        grad_stream, _, sums = run.kernels.norm_backward(
            present(grad.inputs),
            state=NormState(normalized, inverse_deviation),
            gain=gain,
            centered=self.centered,
            dropout=NO_DROPOUT,
            dropout_after=False,
            grad_kept_total=grad.stream,
            total_dtype=present(grad.stream).dtype,
            branch_dtype=None,
        )
        grad_gain, grad_shift, _ = sums.unbind()
        return Flow(grad_stream), (grad_gain, grad_shift)


class AddAndNormalize(NamedTuple):
    """With total = stream + dropout(result + bias), the stream becomes norm(total).

    With `keeps_total`, as in a pre-norm layer, the stream becomes that total in fp32 or wider, and the inputs its norm.
    """

    eps: float
    centered: bool
    dropout: Dropout
    dtype: torch.dtype  # of the norm's output
    keeps_total: bool

    def forward(self, run: StepContext, flow: Flow, tensors: Tensors) -> tuple[Flow, Tensors]:
        gain, shift, bias = tensors
        norm = Norm(present(gain), shift, self.eps, self.centered)
        output, state, total, copy = run.kernels.residual_norm(
            flow.results[0],
            bias=bias,
            dropout=self.dropout,
            residual=flow.stream,
            norm=norm,
            dtype=self.dtype,
            keep_total=self.keeps_total,
            save=run.save,
            copy_dtype=copy_dtype(self.dtype, run.dtype),
        )
        run.stream_copy.keep(output, copy)
        return Flow(total, output) if self.keeps_total else Flow(output), _saved(state, norm.gain)

    def backward(self, run: StepContext, grad: Flow, saved: Tensors, trained: Sequence[bool]) -> tuple[Flow, Tensors]:
        """The two gradients may be one tensor. The result's is used up before a product adds to the stream's."""
        normalized, inverse_deviation, gain = map(present, saved)
        total_dtype = present(grad.stream).dtype if self.keeps_total else self.dtype
        grad_stream, grad_result, sums = run.kernels.norm_backward(
            present(grad.inputs if self.keeps_total else grad.stream),
            state=NormState(normalized, inverse_deviation),
            gain=gain,
            centered=self.centered,
            dropout=self.dropout,
            dropout_after=False,
            grad_kept_total=grad.stream if self.keeps_total else None,
            total_dtype=total_dtype,
            branch_dtype=None if self.dropout.seed is None and total_dtype == run.dtype else run.dtype,
        )
        return Flow(grad_stream, None, (grad_stream if grad_result is None else grad_result,)), sums.unbind()


def normalize(norm: Norm) -> Link:
    return Link(Normalize(norm.eps, norm.centered), (norm.gain, norm.shift))


def add_and_normalize(
    norm: Norm, bias: Tensor | None, dropout: Dropout, dtype: torch.dtype, keeps_total: bool = False
) -> Link:
    return Link(AddAndNormalize(norm.eps, norm.centered, dropout, dtype, keeps_total), (norm.gain, norm.shift, bias))
