"""The embeddings of a model that is only run. Those under autograd are in ops/embeddings.py."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mlmfast.kernels.interface import NO_DROPOUT, Norm
from mlmfast.ops.passes.layer_norm import copy_dtype
from mlmfast.ops.passes.runner import Forward, Pass, Rows, Runner, Tensors, present


def embed_for_inference(run: Runner, tables: Sequence[Tensor], ids: Tensors, norm: Norm) -> Rows:
    """norm(the sum of one row of each table), in fp32."""
    op = _Embed(list(ids), norm.eps, norm.centered, copy_dtype(torch.float32, run.dtype))
    rows, copy = run.apply(op, norm.gain, norm.shift, *tables)
    return Rows(present(rows), copy)


class _Embed(NamedTuple):
    ids: list[Tensor | None]
    eps: float
    centered: bool
    copy_dtype: torch.dtype | None

    def forward(self, run: Pass, tensors: Tensors) -> Forward:
        gain, shift, *tables = tensors
        normed = run.kernels.embeddings(
            [present(table) for table in tables],
            ids=self.ids,
            norm=Norm(present(gain), shift, self.eps, self.centered),
            dropout=NO_DROPOUT,
            dtype=torch.float32,
            save=False,
            copy_dtype=self.copy_dtype,
        )
        return Forward([normed.output], (), normed.copy)

    def backward(self, run: Pass, upstream: Tensors, saved: Tensors) -> Tensors:
        raise RuntimeError("these embeddings are only for inference")
