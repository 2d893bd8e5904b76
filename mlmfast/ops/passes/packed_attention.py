"""Attention on the results of one, two or three products: [QKV], [Q, KV] or [Q, K, V]."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mlmfast.kernels.head_layout import heads_in
from mlmfast.kernels.interface import NO_DISTANCES, Attended, Distances, Dropout, Sequences
from mlmfast.ops.passes.rows import RowMap
from mlmfast.ops.passes.runner import Forward, Pass, Runner, Tensors, present

_FIRST_MATRIX = len(Distances._fields)  # among the op's tensors


class HeadShape(NamedTuple):
    """The numbers of heads follow from the matrices' widths, as in stock, so a pruned layer needs nothing more."""

    head_dim: int
    sharing: int = 1  # query heads for each key head

    def key_heads(self, qkv: Sequence[Tensor]) -> int:
        return sum([matrix.shape[1] for matrix in qkv]) // self.head_dim // (self.sharing + 2)


def attend(
    run: Runner,
    qkv: Sequence[Tensor],
    shape: HeadShape,
    sequences: Sequences,
    scale: float,
    dropout: Dropout,
    distances: Distances = NO_DISTANCES,
    kept_queries: RowMap | None = None,
) -> Tensor:
    """With `kept_queries`, only those rows of Q are the queries of `sequences`."""
    return present(run.apply(_Attend(shape, sequences, scale, dropout, kept_queries), *distances, *qkv)[0])


class _Attend(NamedTuple):
    shape: HeadShape
    sequences: Sequences
    scale: float
    dropout: Dropout
    kept_queries: RowMap | None

    def forward(self, run: Pass, tensors: Tensors) -> Forward:
        bias, keys, queries = tensors[:_FIRST_MATRIX]
        qkv = [present(matrix) for matrix in tensors[_FIRST_MATRIX:]]
        key_heads = self.shape.key_heads(qkv)
        if self.kept_queries is not None:
            if len(qkv) == 1:
                kv_width = 2 * key_heads * self.shape.head_dim
                qkv = list(qkv[0].split_with_sizes([qkv[0].shape[1] - kv_width, kv_width], 1))
            qkv[0] = run.kernels.gather_rows(qkv[0], index=self.kept_queries.sources, dtype=qkv[0].dtype)
        output, log_sum_exp = run.kernels.attention(
            heads_in(qkv, key_heads, self.shape.head_dim),
            sequences=self.sequences,
            scale=self.scale,
            distances=Distances(bias, keys, queries),
            dropout=self.dropout,
        )
        return Forward([output.flatten(1)], [bias, keys, queries, output, log_sum_exp, *qkv])

    def backward(self, run: Pass, upstream: Tensors, saved: Tensors) -> Tensors:
        bias, keys, queries = saved[:_FIRST_MATRIX]
        output, log_sum_exp, *qkv = [present(tensor) for tensor in saved[_FIRST_MATRIX:]]
        gradients = run.kernels.attention_backward(
            present(upstream[0]).view(output.shape),
            heads=heads_in(qkv, self.shape.key_heads(qkv), self.shape.head_dim),
            attended=Attended(output, log_sum_exp),
            sequences=self.sequences,
            scale=self.scale,
            distances=Distances(bias, keys, queries),
            dropout=self.dropout,
            products=len(qkv),
        )
        grad_qkv = list(gradients.by_product)
        if self.kept_queries is not None:
            grad_qkv[0] = run.kernels.gather_rows(grad_qkv[0], index=self.kept_queries.inverse, dtype=output.dtype)
            was_one_matrix = len(run.wanted) == _FIRST_MATRIX + 1
            if was_one_matrix:
                grad_qkv = [torch.cat(grad_qkv, dim=1)]
        return [*gradients.distances, *grad_qkv]
