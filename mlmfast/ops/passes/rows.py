"""Gathering rows, scaling them and pooling them."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlmfast.ops.passes.runner import Forward, Pass, Runner, Tensors, present


class RowMap(NamedTuple):
    """Result row i is row sources[i], or zeros for -1. No source row is used twice."""

    sources: Tensor
    inverse: Tensor


def gather(run: Runner, values: Tensor, rows: RowMap, dtype: torch.dtype | None = None) -> Tensor:
    return present(run.apply(_Gather(rows, values.dtype, dtype or values.dtype), values)[0])


class _Gather(NamedTuple):
    rows: RowMap
    given_dtype: torch.dtype
    dtype: torch.dtype

    def forward(self, run: Pass, tensors: Tensors) -> Forward:
        return Forward([run.kernels.gather_rows(present(tensors[0]), index=self.rows.sources, dtype=self.dtype)])

    def backward(self, run: Pass, upstream: Tensors, saved: Tensors) -> Tensors:
        return [run.kernels.gather_rows(present(upstream[0]), index=self.rows.inverse, dtype=self.given_dtype)]


def add_scaled(run: Runner, stream: Tensor, values: Tensor, factor: float) -> Tensor:
    """stream + factor values, in fp32 or wider."""
    dtype = torch.promote_types(stream.dtype, torch.float32)
    return present(run.apply(_AddScaled(float(factor), dtype, values.dtype), stream, values)[0])


class _AddScaled(NamedTuple):
    """The backward pass takes the place of the cast that the product before it would need."""

    factor: float
    dtype: torch.dtype
    values_dtype: torch.dtype

    def forward(self, run: Pass, tensors: Tensors) -> Forward:
        stream, values = tensors
        return Forward([run.kernels.scale_rows(present(values), factor=self.factor, addend=stream, dtype=self.dtype)])

    def backward(self, run: Pass, upstream: Tensors, saved: Tensors) -> Tensors:
        grad_total = present(upstream[0])
        return [
            grad_total,
            run.kernels.scale_rows(grad_total, factor=self.factor, addend=None, dtype=self.values_dtype),
        ]


def mean_of_each(run: Runner, values: Tensor, boundaries: Tensor) -> Tensor:
    """Of each sequence's rows, for inference."""
    return present(run.apply(_MeanOfEach(boundaries), values)[0])


class _MeanOfEach(NamedTuple):
    boundaries: Tensor

    def forward(self, run: Pass, tensors: Tensors) -> Forward:
        return Forward([run.kernels.segment_means(present(tensors[0]), boundaries=self.boundaries)])

    def backward(self, run: Pass, upstream: Tensors, saved: Tensors) -> Tensors:
        raise RuntimeError("this mean is only for inference")
