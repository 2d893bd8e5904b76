"""How the fused layers make their matrix products, forwards and backwards."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mlmfast.kernels.interface import Kernels
from mlmfast.kernels.products import add_product_, product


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

    def forward(self, values: Tensor) -> Tensor:
        return product(values, self.weight.T, self.bias)

    def add_forward_(self, total: Tensor, values: Tensor) -> Tensor:
        """total + forward(values), without a bias. It uses up `total`, which may be wider than the values."""
        return add_product_(total, values, self.weight.T)

    def input_gradient(self, grad_output: Tensor) -> Tensor:
        return product(grad_output, self.weight)

    def add_input_gradient_(self, total: Tensor, grad_output: Tensor) -> Tensor:
        """total + input_gradient(grad_output). It uses up `total`, which may be wider than the gradient."""
        return add_product_(total, grad_output, self.weight)

    def weight_gradient(self, grad_output: Tensor, values: Tensor, needed: bool, dtype: torch.dtype) -> Tensor | None:
        """Summed in fp32, and given in the parameter's `dtype`."""
        return product(grad_output.T, values, None, dtype) if needed else None


class HeadProjections(NamedTuple):
    """Some of the query, key and value layers, which read the same values: joined as one product, or as one each."""

    products: tuple[Projection, ...]
    width: int  # of one layer's output

    def split(self) -> tuple["HeadProjections", "HeadProjections"]:
        """The first layer, and the others."""
        if len(self.products) > 1:
            return HeadProjections(self.products[:1], self.width), HeadProjections(self.products[1:], self.width)
        weight, bias = self.products[0]
        first = Projection(weight[: self.width], None if bias is None else bias[: self.width])
        others = Projection(weight[self.width :], None if bias is None else bias[self.width :])
        return HeadProjections((first,), self.width), HeadProjections((others,), self.width)

    def forward(self, values: Tensor, head_dim: int) -> list[Tensor]:
        """[rows, heads, head_dim] for each layer."""
        outputs: list[Tensor] = []
        for projection in self.products:
            shape = (values.shape[0], projection.weight.shape[0] // self.width, self.width // head_dim, head_dim)
            outputs += projection.forward(values).view(shape).unbind(1)
        return outputs

    def add_input_gradient_(self, total: Tensor, grad_outputs: Tensor) -> Tensor:
        """`grad_outputs` has the layers' gradients side by side, here and below."""
        parts = grad_outputs.chunk(len(self.products), dim=1) if len(self.products) > 1 else [grad_outputs]
        for projection, grad_output in zip(self.products, parts, strict=True):
            total = projection.add_input_gradient_(total, grad_output)
        return total

    def weight_gradients(
        self, grad_outputs: Tensor, values: Tensor, needed: Sequence[bool], dtype: torch.dtype
    ) -> Sequence[Tensor | None]:
        """One for each layer, from one product."""
        return product(grad_outputs.T, values, None, dtype).chunk(len(needed)) if any(needed) else [None] * len(needed)

    def bias_gradients(self, kernels: Kernels, grad_outputs: Tensor, needed: Sequence[bool]) -> Sequence[Tensor | None]:
        """One for each layer, from one sum."""
        return kernels.column_sum(grad_outputs).chunk(len(needed)) if any(needed) else [None] * len(needed)
