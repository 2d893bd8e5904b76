"""A list of calls as a Python function without a loop or a branch. Each buffer lives from its first use to its last.

For one layer on a card, the lines read like these:

    t9 = empty((n0, 768), (768, 1), c4)
    c5(((n0 + 3) // 4), t8.data_ptr(), t2.data_ptr(), None, t9.data_ptr(), n0)
    del t8
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlmfast.kernels.memory import with_huge_pages
from mlmfast.recording.counts import Derived, Given
from mlmfast.recording.slots import Slot, Split, buffers_of, dense_strides, slots_in
from mlmfast.recording.trace import Buffer, Call

# Takes the counts and then a tensor for each input, and gives a tensor or None for each output.
Program = Callable[..., tuple[Any, ...]]

Allocate = Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]  # from a shape and its strides


def allocator_on(device: torch.device) -> Allocate:
    def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=device)
        return with_huge_pages(tensor) if device.type == "cpu" else tensor

    return allocate


def quick_allocator_on(device: torch.device) -> Allocate:
    """For the current device. It is the one that torch.compile's code calls, in a third of the time of `empty`."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")


class Address(NamedTuple):
    """An argument that is passed as the address of its first element."""

    slot: Slot


class Signature(NamedTuple):
    count_number: int
    inputs: Sequence[Buffer]
    outputs: Sequence[Slot | None]
    # The inputs come from autograd, which may give other strides than were recorded, or None for zeros.
    is_backward: bool = False


def python_program(signature: Signature, calls: Sequence[Call], device: torch.device, allocate: Allocate) -> Program:
    writer = _Writer(device, allocate)
    for buffer in signature.inputs:
        writer.name_of(buffer)
    parameters = ", ".join(["counts", *map(writer.name_of, signature.inputs)])
    lines = [f"[{', '.join(f'n{place}' for place in range(signature.count_number))}] = counts"]
    if signature.is_backward:
        lines += [writer.as_recorded(buffer) for buffer in signature.inputs]

    kept = {*signature.inputs, *(slot.buffer for slot in slots_in(list(signature.outputs)))}
    kept |= {buffer for call in calls for buffer in buffers_of(call) if buffer.constant is not None}
    last_use = {buffer: place for place, call in enumerate(calls) for buffer in buffers_of(call)}
    for place, call in enumerate(calls):
        lines += writer.lines_of(call)
        if dead := [buffer for buffer in buffers_of(call) if last_use[buffer] == place and buffer not in kept]:
            lines.append(f"del {', '.join(name for buffer in dead for name in writer.names_holding(buffer))}")
    lines += writer.allocations(kept)
    lines.append(f"return {writer.text_of(tuple(signature.outputs))}")

    source = f"def program({parameters}):\n    with without_autocast():\n" + "".join(
        f"        {line}\n" for line in lines
    )
    exec(compile(source, "<mlmfast program>", "exec"), writer.namespace)
    return writer.namespace.pop("program")  # Left there, it would be a cycle.


def _as_recorded(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    if tensor.stride() == strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


class _Writer:
    def __init__(self, device: torch.device, allocate: Allocate) -> None:
        self.namespace: dict[str, Any] = {
            "empty": allocate,
            "zeros": torch.zeros,
            "device": device,
            "as_recorded": _as_recorded,
            "without_autocast": torch._C._DisableAutocast,
        }
        self._names: dict[Buffer, str] = {}
        self._splits: dict[Split, str] = {}

    def name_of(self, buffer: Buffer) -> str:
        name = self._names.setdefault(buffer, f"t{len(self._names)}")
        if buffer.constant is not None:
            self.namespace[name] = buffer.constant
        return name

    def names_holding(self, buffer: Buffer) -> list[str]:
        return [self.name_of(buffer), *(name for split, name in self._splits.items() if split.whole.buffer is buffer)]

    def as_recorded(self, buffer: Buffer) -> str:
        name = self.name_of(buffer)
        if buffer.strides != dense_strides(buffer.shape):
            return f"{name} = as_recorded({name}, {self.text_of(buffer.strides)})"
        zeros = f"zeros({self.text_of(buffer.shape)}, dtype={self._constant(buffer.dtype)}, device=device)"
        return f"{name} = {zeros} if {name} is None else {name}.contiguous()"

    def allocations(self, buffers: Iterable[Buffer]) -> list[str]:
        """Of those that are not there yet."""
        lines = []
        for buffer in buffers:
            if buffer not in self._names and buffer.constant is None:
                lines.append(
                    f"{self.name_of(buffer)} = empty{self.text_of((buffer.shape, buffer.strides, buffer.dtype))}"
                )
        return lines

    def lines_of(self, call: Call) -> list[str]:
        lines = self.allocations(buffer for buffer in buffers_of(call) if buffer is not call.result)
        arguments = [*map(self.text_of, call.args), *(f"{key}={self.text_of(own)}" for key, own in call.kwargs.items())]
        expression = f"{self._constant(call.function)}({', '.join(arguments)})"
        return [*lines, expression if call.result is None else f"{self.name_of(call.result)} = {expression}"]

    def text_of(self, value: Any) -> str:
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        if isinstance(value, Given):
            return f"n{value.place}"
        if isinstance(value, Derived):
            left, right = self.text_of(value.left), self.text_of(value.right)
            is_function = value.operator.isalpha()
            return f"{value.operator}({left}, {right})" if is_function else f"({left} {value.operator} {right})"
        if isinstance(value, Slot):
            return self._view(value)
        if isinstance(value, Address):
            start, offset = f"{self.name_of(value.slot.buffer)}.data_ptr()", value.slot.offset
            return start if offset == 0 else f"{start} + {self.text_of(offset * value.slot.dtype.itemsize)}"
        if type(value) is dict:
            return "{" + ", ".join(f"{key!r}: {self.text_of(member)}" for key, member in value.items()) + "}"
        if type(value) in (list, tuple):
            members = "".join(f"{self.text_of(member)}, " for member in value)
            return f"[{members}]" if type(value) is list else f"({members})"
        assert next(slots_in(value), None) is None, "a slot is hidden in an argument"
        return self._constant(value)

    def _view(self, slot: Slot) -> str:
        name, buffer = self.name_of(slot.buffer), slot.buffer
        if (slot.shape, slot.strides, slot.offset) == (buffer.shape, buffer.strides, 0):
            return name
        if slot.part_of is not None:
            split, place = slot.part_of
            if split in self._splits:
                return f"{self._splits[split]}[{place}]"
            parts = f"{self._view(split.whole)}.{split.method}{self.text_of(split.args)}"
            self._splits[split] = f"{name}_parts{len(self._splits)}"
            return f"({self._splits[split]} := {parts})[{place}]"
        if slot.ndim == 2 and (slot.shape[::-1], slot.strides[::-1], slot.offset) == (buffer.shape, buffer.strides, 0):
            return f"{name}.t()"
        offset = "" if slot.offset == 0 else f", {name}.storage_offset() + {self.text_of(slot.offset)}"
        return f"{name}.as_strided({self.text_of(slot.shape)}, {self.text_of(slot.strides)}{offset})"

    def _constant(self, value: Any) -> str:
        name = f"c{len(self.namespace)}"
        self.namespace[name] = value
        return name
