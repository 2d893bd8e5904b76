"""The steps that take Q, K and V as the results [QKV], [Q, KV] or [Q, K, V]."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from mlmfast.kernels.head_layout import heads_in
from mlmfast.kernels.interface import Attended, Distances, Dropout, Rotation, Sequences
from mlmfast.kernels.memory import cast
from mlmfast.ops.steps.flow import Flow, StepContext, Tensors, present


class HeadShape(NamedTuple):
    """The numbers of heads follow from the results' widths, as in stock, so a pruned layer needs nothing more."""

    head_dim: int
    sharing: int = 1  # query heads for each key head

    def key_heads(self, results: Sequence[Tensor]) -> int:
        return sum([result.shape[1] for result in results]) // self.head_dim // (self.sharing + 2)


class Rotate(NamedTuple):
    """Rotary positions, on the queries and the keys."""

    shape: HeadShape
    rotation: Rotation

    def forward(self, run: StepContext, flow: Flow, tensors: Tensors) -> tuple[Flow, Tensors]:
        return Flow(flow.stream, None, self._turned(run, flow.results, back=False)), ()

    def backward(self, run: StepContext, grad: Flow, saved: Tensors, trained: Sequence[bool]) -> tuple[Flow, Tensors]:
        return Flow(grad.stream, None, self._turned(run, grad.results, back=True)), ()

    def _turned(self, run: StepContext, matrices: tuple[Tensor, ...], back: bool) -> tuple[Tensor, ...]:
        heads_left, turned = self.shape.key_heads(matrices) * (self.shape.sharing + 1), []
        for matrix in matrices:
            heads = min(matrix.shape[1] // self.shape.head_dim, heads_left)
            if heads > 0:
                matrix = run.own(matrix).contiguous()
                vectors = matrix.view(matrix.shape[0], matrix.shape[1] // self.shape.head_dim, self.shape.head_dim)
                run.kernels.rotate_(vectors, rotation=self.rotation, heads=heads, back=back)
            heads_left -= heads
            turned.append(matrix)
        return tuple(turned)


class Attend(NamedTuple):
    """inputs = attention(Q, K, V). Its tensors are the `Distances`."""

    shape: HeadShape
    sequences: Sequences
    scale: float
    dropout: Dropout

    def forward(self, run: StepContext, flow: Flow, tensors: Tensors) -> tuple[Flow, Tensors]:
        matrices = [cast(result, run.dtype) for result in flow.results]  # An adapter may return another dtype.
        bias, keys, queries = tensors
        output, log_sum_exp = run.kernels.attention(
            heads_in(matrices, self.shape.key_heads(matrices), self.shape.head_dim),
            sequences=self.sequences,
            scale=self.scale,
            distances=Distances(bias, keys, queries),
            dropout=self.dropout,
        )
        return Flow(flow.stream, output.flatten(1)), (bias, keys, queries, output, log_sum_exp, *matrices)

    def backward(self, run: StepContext, grad: Flow, saved: Tensors, trained: Sequence[bool]) -> tuple[Flow, Tensors]:
        bias, keys, queries, *others = saved
        output, log_sum_exp, *matrices = map(present, others)
        gradients = run.kernels.attention_backward(
            present(grad.inputs).view(output.shape),
            heads=heads_in(matrices, self.shape.key_heads(matrices), self.shape.head_dim),
            attended=Attended(output, log_sum_exp),
            sequences=self.sequences,
            scale=self.scale,
            distances=Distances(bias, keys, queries),
            dropout=self.dropout,
            products=len(matrices),
        )
        return Flow(grad.stream, None, gradients.by_product), gradients.distances
