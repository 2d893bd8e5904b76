"""A slot stands for a tensor: a view of a buffer, with just the methods that launchers and products use."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mlmfast.recording.counts import Size
from mlmfast.recording.trace import Buffer, Call, Trace, Unrecordable


def dense_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


@dataclass(eq=False)
class Split:
    """One call of torch's that makes several views, in less time than a call for each would take."""

    whole: "Slot"
    method: str
    args: tuple[Any, ...]


@dataclass(eq=False)
class Slot:
    trace: Trace
    buffer: Buffer
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0  # in elements
    requires_grad: bool = False
    part_of: tuple[Split, int] | None = None

    @classmethod
    def of(cls, trace: Trace, buffer: Buffer, requires_grad: bool = False) -> "Slot":
        return cls(trace, buffer, buffer.shape, buffer.strides, 0, requires_grad)

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    @property
    def device(self) -> torch.device:
        return self.trace.device

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def is_meta(self) -> bool:
        return self.device.type == "meta"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> Size:
        return math.prod(self.shape)

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def is_contiguous(self) -> bool:
        return self.strides == dense_strides(self.shape)

    # Views, which record nothing.

    def _view(self, shape: Sequence[Size], strides: Sequence[Size], offset: Size = 0) -> "Slot":
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=self.offset + offset, part_of=None)

    def alias(self) -> "Slot":
        return self._view(self.shape, self.strides)

    @property
    def T(self) -> "Slot":
        return self._view(self.shape[::-1], self.strides[::-1])

    def view(self, *sizes: Any) -> "Slot":
        shape = sizes[0] if isinstance(sizes[0], tuple) else sizes
        if shape == (-1,):
            shape = (self.numel(),)
        if self.is_contiguous():
            return self._view(shape, dense_strides(shape))
        assert shape[0] == self.shape[0] and self.strides[1:] == dense_strides(self.shape[1:]), "rows must be dense"
        return self._view(shape, (self.strides[0], *dense_strides(shape[1:])))

    def flatten(self, first: int) -> "Slot":
        if self.ndim == first + 1:
            return self
        return self.view(*self.shape[:first], math.prod(self.shape[first:]))

    def narrow(self, dim: int, start: Size, length: Size) -> "Slot":
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return self._view(shape, self.strides, start * self.strides[dim])

    def split_with_sizes(self, sizes: Sequence[int], dim: int = 0) -> tuple["Slot", ...]:
        parts = [self.narrow(dim, sum(sizes[:place]), size) for place, size in enumerate(sizes)]
        return _as_parts(parts, Split(self, "split_with_sizes", (list(sizes), dim)))

    def unbind(self) -> tuple["Slot", ...]:
        rows = [self._view(self.shape[1:], self.strides[1:], row * self.strides[0]) for row in range(self.shape[0])]
        return _as_parts(rows, Split(self, "unbind", ()))

    # New buffers, and torch's own ops.

    def new_empty(self, shape: Sequence[Size], dtype: torch.dtype | None = None) -> "Slot":
        buffer = Buffer(tuple(shape), dense_strides(shape), dtype or self.dtype)
        self.trace.stretch.made.add(buffer)
        return Slot.of(self.trace, buffer)

    def new_zeros(self, shape: Sequence[Size], dtype: torch.dtype | None = None) -> "Slot":
        zeros = self.new_empty(shape, dtype)
        self.trace.note(Tensor.zero_, zeros)
        return zeros

    def filled_by(self, function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> "Slot":
        """This new slot, as the contiguous tensor that the function will return."""
        self.trace.stretch.calls.append(Call(function, args, kwargs, result=self.buffer))
        return self

    def copy_(self, source: "Slot") -> "Slot":
        self.trace.note(Tensor.copy_, self, source)
        return self

    def clone(self, memory_format: torch.memory_format = torch.contiguous_format) -> "Slot":
        return self.new_empty(self.shape).copy_(self)

    def contiguous(self) -> "Slot":
        return self if self.is_contiguous() else self.clone()

    def to(self, dtype: torch.dtype) -> "Slot":
        return self if dtype == self.dtype else self.new_empty(self.shape, dtype).copy_(self)

    def float(self) -> "Slot":
        return self.to(torch.float32)

    def sum(self, dim: int) -> "Slot":
        return self.new_empty((*self.shape[:dim], *self.shape[dim + 1 :])).filled_by(torch.sum, self, dim)

    def __add__(self, other: "Slot") -> "Slot":
        total = self.new_empty(self.shape, torch.promote_types(self.dtype, other.dtype))
        self.trace.note(torch.add, self, other, out=total)
        return total

    def add_(self, other: "Slot") -> "Slot":
        self.trace.note(torch.add, self, other, out=self)
        return self

    def addmm_(self, left: "Slot", right: "Slot") -> "Slot":
        self.trace.note(Tensor.addmm_, self, left, right)
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        first: Slot = next(slots_in(args))
        if "out" in options or function is torch._foreach_copy_:
            first.trace.note(function, *args, **options)
            return options.get("out")
        if function is torch.empty_like:
            return first.new_empty(first.shape, options.get("dtype"))
        if function in (torch.mm, torch.addmm):
            left, right = args[-2:]
            result = left.new_empty((left.shape[0], right.shape[1]), options.get("out_dtype"))
            return result.filled_by(function, *args, **options)
        if function is torch.cat and options == {"dim": 1}:
            return _side_by_side(args[0])
        raise Unrecordable(f"a slot has no {function.__name__}")


def _as_parts(views: Sequence[Slot], split: Split) -> tuple[Slot, ...]:
    return tuple(replace(view, part_of=(split, place)) for place, view in enumerate(views))


def _side_by_side(matrices: Sequence[Slot]) -> Slot:
    first, widths = matrices[0], [matrix.shape[1] for matrix in matrices]
    joined = first.new_empty((first.shape[0], sum(widths)))
    if first.trace.is_native:
        for part, matrix in zip(joined.split_with_sizes(widths, 1), matrices, strict=True):
            part.copy_(matrix)
        return joined
    return joined.filled_by(torch.cat, list(matrices), dim=1)


def slots_in(value: Any) -> Iterator[Slot]:
    if isinstance(value, Slot):
        yield value
    elif isinstance(value, tuple | list | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from slots_in(member)


def buffers_of(call: Call) -> list[Buffer]:
    used = [slot.buffer for slot in slots_in((call.args, call.kwargs))]
    return list(dict.fromkeys(used if call.result is None else [*used, call.result]))
