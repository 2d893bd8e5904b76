"""How launchers meet tracing: as custom ops under torch.compile, and shape-only on tensors without data."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def has_data(tensor: Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def opaque(launcher: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes a launcher one node of a compiled graph. Eager calls skip the dispatcher, which costs host time.

    The launcher must allocate its results and change no argument, or else have a name that ends in an underscore,
    change its first argument and return nothing. It is its own shape function, because nothing launches on tensors
    without data.
    """
    changed = launcher.__code__.co_varnames[:1] if launcher.__name__.endswith("_") else ()
    op = torch.library.custom_op(f"mlmfast::{launcher.__name__.strip('_')}", launcher, mutates_args=changed)
    op.register_fake(launcher)

    @functools.wraps(launcher)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return op(*args, **kwargs) if torch.compiler.is_dynamo_compiling() else launcher(*args, **kwargs)

    return call
