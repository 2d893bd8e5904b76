"""A linear layer through `product`, for the processors on which that beats torch's own choice of library."""

from typing import Any

import torch
from torch import Tensor

from mlmfast.kernels.products import product
from mlmfast.ops.first_order import first_order


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(values if weight.requires_grad else None, weight)
        return product(values, weight.T, bias)

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> Any:
        (values, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        return (
            product(upstream, weight) if needed[0] else None,
            product(upstream.T, values) if needed[1] else None,
            upstream.sum(0) if needed[2] else None,
        )
