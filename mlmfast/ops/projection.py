"""How the fused layers make their matrix products, forwards and backwards."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mlmfast.kernels.interface import Kernels
from mlmfast.kernels.products import add_product_, product, suits_onednn


def cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values if values.dtype == dtype else values.to(dtype)


def compute_copies(kernels: Kernels, groups: list[list[Tensor]], dtype: torch.dtype) -> list[Tensor]:
    """Each group of parameters as one tensor in `dtype`, all by one launch. One that needs no copy gets none.

    They are made anew at each call: a fused optimiser, or an edit through `.data`, leaves no trace that a cache could
    see.
    """
    results: list[Tensor] = []
    sources: list[Tensor] = []
    counts: list[int] = []
    places: list[int] = []
    for group in groups:
        if len(group) > 1 or group[0].dtype != dtype:
            sources += group
            counts.append(len(group))
            places.append(len(results))
        results.append(group[0])
    if sources:
        for place, copy in zip(places, kernels.cast_and_join(sources, counts=counts, dtype=dtype), strict=True):
            results[place] = copy
    return results


class Projection(NamedTuple):
    """values @ weight.T + bias, for one linear layer or for several of one shape that are joined along their rows.

    The tensors come from `compute_copies`. A backward pass needs only the weight.
    """

    weight: Tensor
    bias: Tensor | None = None

    def split(self, rows: int) -> tuple["Projection", "Projection"]:
        """Of the first `rows` outputs, and of the others."""
        if self.bias is None:
            return Projection(self.weight[:rows]), Projection(self.weight[rows:])
        return Projection(self.weight[:rows], self.bias[:rows]), Projection(self.weight[rows:], self.bias[rows:])

    def forward(self, values: Tensor) -> Tensor:
        return product(values, self.weight.T, self.bias)

    def add_forward_(self, total: Tensor, values: Tensor) -> Tensor:
        """total + forward(values), without a bias. It uses up `total`, which may be wider than the values."""
        return _accumulate_(total, values, self.weight.T)

    def input_gradient(self, grad_output: Tensor) -> Tensor:
        return product(grad_output, self.weight)

    def add_input_gradient_(self, total: Tensor, grad_output: Tensor) -> Tensor:
        """total + input_gradient(grad_output). It uses up `total`, which may be wider than the gradient."""
        return _accumulate_(total, grad_output, self.weight)

    def weight_gradient(self, grad_output: Tensor, values: Tensor, needed: bool, dtype: torch.dtype) -> Tensor | None:
        """Summed in fp32, and rounded straight to the parameter's `dtype`."""
        return product(grad_output.T, values, None, dtype) if needed else None

    def weight_gradients(
        self, grad_output: Tensor, values: Tensor, needed: Sequence[bool], dtype: torch.dtype
    ) -> Sequence[Tensor | None]:
        """One for each of the joined layers, from one product."""
        joined = self.weight_gradient(grad_output, values, any(needed), dtype)
        return [None] * len(needed) if joined is None else joined.chunk(len(needed))

    def bias_gradients(self, kernels: Kernels, grad_output: Tensor, needed: Sequence[bool]) -> Sequence[Tensor | None]:
        """One for each of the joined layers, from one sum."""
        return kernels.column_sum(grad_output).chunk(len(needed)) if any(needed) else [None] * len(needed)


def _accumulate_(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if total.is_cpu and suits_onednn(left, right):  # Its product cannot add to a tensor.
        return total.add_(product(left, right))
    return add_product_(total, left, right)
