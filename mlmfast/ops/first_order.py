"""Refusing second-order gradients, which our backward kernels do not give."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Backward = Callable[..., Any]


def first_order(backward: Backward) -> Backward:
    """torch's `once_differentiable` lets some gradients of gradients through, silently incomplete."""

    def checked(ctx: Any, *upstream: Tensor) -> Any:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError("mlmfast has no second-order gradients: use a stock model with create_graph=True")
        return backward(ctx, *upstream)

    return checked
