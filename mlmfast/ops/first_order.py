"""What every backward pass of ours shares: no second-order gradients, and one upstream gradient at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mlmfast.kernels.memory import in_memory

Backward = Callable[..., Any]
_VMAP_LEVEL = 1  # the only one, unless gradients of gradients are taken


def first_order(backward: Backward) -> Backward:
    """torch's `once_differentiable` lets some gradients of gradients through, silently incomplete."""

    def checked(ctx: Any, *upstream: Tensor) -> Any:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError("mlmfast has no second-order gradients: use a stock model with create_graph=True")
        if torch.compiler.is_compiling():
            return backward(ctx, *upstream)
        if any(map(_is_batched, upstream)):
            return _one_at_a_time(backward, ctx, upstream)
        return backward(ctx, *[None if gradient is None else in_memory(gradient) for gradient in upstream])

    return checked


def _is_batched(gradient: Tensor | None) -> bool:
    return gradient is not None and torch._C._functorch.is_legacy_batchedtensor(gradient)


def _one_at_a_time(backward: Backward, ctx: Any, upstream: tuple[Tensor, ...]) -> Any:
    """`is_grads_batched` and `jacobian(vectorize=True)` hide a batch dimension in a tensor that has no address."""
    batches = {
        place: torch._remove_batch_dim(gradient, _VMAP_LEVEL, 1, 0)
        for place, gradient in enumerate(upstream)
        if _is_batched(gradient)
    }
    results = [
        backward(ctx, *(batches[place][index] if place in batches else given for place, given in enumerate(upstream)))
        for index in range(len(next(iter(batches.values()))))
    ]
    return tuple(
        None if versions[0] is None else torch._add_batch_dim(torch.stack(versions), 0, _VMAP_LEVEL)
        for versions in zip(*results, strict=True)
    )
