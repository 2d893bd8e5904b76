"""What a recording leaves: calls, in their order, on buffers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlmfast.recording.counts import Size


class Unrecordable(Exception):
    """This work has to run op by op."""


@dataclass(eq=False)
class Buffer:
    """The memory of one tensor, with the shape and the strides under which Python holds it."""

    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: torch.dtype
    constant: Tensor | None = None  # if it is the same at every replay, and stays at its address


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Buffer | None = None  # if the function makes its own
    # Of a launch on a card: takes the same arguments, and gives a `Bound`.
    bind: Callable[..., "Bound"] | None = None


class Bound(NamedTuple):
    """A launch whose binary is chosen. It takes each tensor as an address, aligned as its slot is in its buffer."""

    launch: Callable[..., None]
    args: tuple[Any, ...]


@dataclass(eq=False)
class Stretch:
    """Calls that will be one program. Any buffer that they use and that was not made here is its input."""

    calls: list[Call] = field(default_factory=list)
    made: set[Buffer] = field(default_factory=set)


@dataclass(eq=False)
class Trace:
    device: torch.device
    is_native: bool  # Products are to be the CPU kernels', so that nothing needs Python.
    stretch: Stretch = field(default_factory=Stretch)  # the one that is being recorded

    def note(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.stretch.calls.append(Call(function, args, kwargs))
