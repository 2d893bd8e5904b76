"""The steps with which a last layer drops the rows that nothing will read."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mlmfast.ops.steps.attention import HeadShape
from mlmfast.ops.steps.flow import Flow, StepContext, Tensors


class RowMap(NamedTuple):
    """Result row i is row sources[i], or zeros for -1. No source row is used twice."""

    sources: Tensor
    inverse: Tensor


def _gathered(run: StepContext, values: Tensor, index: Tensor) -> Tensor:
    return run.kernels.gather_rows(values, index=index, dtype=values.dtype)


class Keep(NamedTuple):
    """Keeps some rows of the stream and of the inputs. The results stay whole."""

    rows: RowMap

    def forward(self, run: StepContext, flow: Flow, tensors: Tensors) -> tuple[Flow, Tensors]:
        return self._moved(run, flow, self.rows.sources), ()

    def backward(self, run: StepContext, grad: Flow, saved: Tensors, trained: Sequence[bool]) -> tuple[Flow, Tensors]:
        return self._moved(run, grad, self.rows.inverse), ()

    def _moved(self, run: StepContext, flow: Flow, index: Tensor) -> Flow:
        stream = None if flow.stream is None else _gathered(run, flow.stream, index)
        inputs = None if flow.inputs is None else _gathered(run, flow.inputs, index)
        return Flow(stream, inputs, flow.results)


class KeepQueries(NamedTuple):
    """Keeps some rows of Q. Where one product made Q, K and V, the results become [Q, KV]."""

    rows: RowMap
    shape: HeadShape
    joined: bool

    def forward(self, run: StepContext, flow: Flow, tensors: Tensors) -> tuple[Flow, Tensors]:
        q, *others = flow.results
        if self.joined:
            key_width = self.shape.key_heads(flow.results) * self.shape.head_dim
            q, *others = q.split_with_sizes([q.shape[1] - 2 * key_width, 2 * key_width], 1)
        return Flow(flow.stream, None, (_gathered(run, q, self.rows.sources), *others)), ()

    def backward(self, run: StepContext, grad: Flow, saved: Tensors, trained: Sequence[bool]) -> tuple[Flow, Tensors]:
        grad_kept_q, *others = grad.results
        results = (_gathered(run, grad_kept_q, self.rows.inverse), *others)
        return Flow(grad.stream, None, (torch.cat(results, dim=1),) if self.joined else results), ()
