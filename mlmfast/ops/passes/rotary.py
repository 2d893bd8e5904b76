"""Rotary positions, on the queries and the keys."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from mlmfast.kernels.interface import Rotation
from mlmfast.ops.passes.packed_attention import HeadShape
from mlmfast.ops.passes.runner import Forward, Pass, Runner, Tensors, present


def rotate(run: Runner, qkv: Sequence[Tensor], shape: HeadShape, rotation: Rotation) -> list[Tensor]:
    """Of [QKV], [Q, KV] or [Q, K, V]. The results may take their memory."""
    heads_left, turned = shape.key_heads(qkv) * (shape.sharing + 1), []
    for matrix in qkv:
        heads = min(matrix.shape[1] // shape.head_dim, heads_left)
        heads_left -= heads
        turned.append(present(run.apply(_Rotate(rotation, heads, shape.head_dim), matrix)[0]) if heads else matrix)
    return turned


class _Rotate(NamedTuple):
    rotation: Rotation
    heads: int  # the first so many
    head_dim: int

    def forward(self, run: Pass, tensors: Tensors) -> Forward:
        return Forward([self._turned(run, present(tensors[0]), back=False)])

    def backward(self, run: Pass, upstream: Tensors, saved: Tensors) -> Tensors:
        return [self._turned(run, present(upstream[0]), back=True)]

    def _turned(self, run: Pass, matrix: Tensor, back: bool) -> Tensor:
        matrix = run.own(matrix)
        vectors = matrix.view(matrix.shape[0], matrix.shape[1] // self.head_dim, self.head_dim)
        run.kernels.rotate_(vectors, rotation=self.rotation, heads=self.heads, back=back)
        return matrix
