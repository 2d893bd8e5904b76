"""The dtypes in which the torch backend works."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from mlmfast.kernels.opaque import Arguments, Result


def wide_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(wide_dtype(tensor))


def without_autocast(launcher: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A forward pass runs under autocast and its backward pass does not, and the two must agree."""

    @functools.wraps(launcher)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with torch._C._DisableAutocast():
            return launcher(*args, **kwargs)

    return call
