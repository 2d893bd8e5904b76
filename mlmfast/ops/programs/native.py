"""Replaying on a processor: all the calls in the one loop of csrc/cpu/program.h, with their buffers in a workspace."""

import math
import operator
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlmfast.kernels.cpu_backend import calls as cpu
from mlmfast.kernels.memory import HUGE_PAGE_BYTES, with_huge_pages
from mlmfast.ops.programs.source import Address, Program, Signature, allocator_on, python_program, quick_allocator_on
from mlmfast.recording.counts import Count, Derived, Given, Size, ceil_div, larger
from mlmfast.recording.slots import Slot, buffers_of, slots_in
from mlmfast.recording.trace import Buffer, Call, Trace

_LINE_BYTES = 64
_USUAL_COUNT = 256  # at which buffers are compared, to choose which share memory
_OPERATORS: dict[str, Any] = {"+": operator.add, "*": operator.mul, "//": operator.floordiv, "min": min, "max": max}


class Workspaces(threading.local):
    """Each thread keeps its own for the next replay, which then meets no page faults."""

    _memory: Tensor | None = None

    def take(self, size: int) -> Tensor:
        """Until it is given back, a replay from a signal's handler gets another."""
        memory, self._memory = self._memory, None
        if memory is not None and memory.nbytes >= size:
            return memory
        del memory  # freed before the next is made
        return _fresh_workspace(size)

    def give_back(self, memory: Tensor) -> None:
        self._memory = memory

    def __reduce__(self) -> Any:
        return Workspaces, ()


def _fresh_workspace(size: int) -> Tensor:
    return with_huge_pages(torch.empty(size // 4, dtype=torch.float32, device="cpu"))


class _KernelCall(NamedTuple):
    kernel: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class _NativeReplay:
    program: Any
    kernels: tuple[str, ...]
    workspaces: Workspaces | None
    constants: list[Tensor]  # The program has only their addresses.

    def __call__(self, counts: tuple[int, ...], *addresses: int) -> None:
        size = self.program.workspace_bytes(counts)
        memory = _fresh_workspace(size) if self.workspaces is None else self.workspaces.take(size)
        cpu.replay(self.program, (*counts, *addresses, memory.data_ptr()), self.kernels)
        if self.workspaces is not None:
            self.workspaces.give_back(memory)


def native_program(
    signature: Signature, calls: Sequence[Call], trace: Trace, workspaces: Workspaces | None
) -> Program | None:
    """None if a call is one that only torch can make."""
    kernel_calls = [kernel_call for kernel_call in map(_as_kernel_call, calls) if kernel_call is not None]
    if len(kernel_calls) < len(calls):
        return None
    held = list(dict.fromkeys([*signature.inputs, *(slot.buffer for slot in slots_in(list(signature.outputs)))]))
    constants = {own: own.constant for call in calls for own in buffers_of(call) if own.constant is not None}
    offsets, workspace_bytes = _planned(calls, {*held, *constants})

    # The given registers are the counts, the held buffers' addresses, and last the workspace's.
    addresses: dict[Buffer, Size] = {own: Given(signature.count_number + place) for place, own in enumerate(held)}
    workspace = Given(signature.count_number + len(held))
    addresses |= {buffer: workspace + offset for buffer, offset in offsets.items()}
    addresses |= {buffer: tensor.data_ptr() for buffer, tensor in constants.items()}
    registers = _Registers(given_count=workspace.place + 1)

    def described(value: Any) -> Any:
        if not isinstance(value, Slot):
            return registers.holding(value)
        address = addresses[value.buffer] + value.offset * value.dtype.itemsize
        return tuple(map(registers.holding, (address, *cpu.layout_of(value))))

    listed = [(kernel, {name: described(own) for name, own in given.items()}) for kernel, given in kernel_calls]
    size = registers.holding(workspace_bytes)
    program = cpu.module().Program(registers.given_count, registers.operations, listed, size)
    kernels = tuple(call.kernel for call in kernel_calls)
    replay = _NativeReplay(program, kernels, workspaces, list(constants.values()))
    counts = tuple(map(Given, range(signature.count_number)))
    only_call = Call(replay, (counts, *(Address(Slot.of(trace, buffer)) for buffer in held)), {})
    may_be_large = workspaces is not None or any(_usual_value(_bytes_of(own)) >= HUGE_PAGE_BYTES for own in held)
    allocator = allocator_on if may_be_large else quick_allocator_on
    return python_program(signature, [only_call], trace.device, allocator(trace.device))


def _as_kernel_call(call: Call) -> _KernelCall | None:
    if call.function is cpu.run:
        kernel, inputs, outputs = call.args
        return _KernelCall(kernel, call.kwargs | inputs | outputs)
    if any(slot.ndim > 2 or slot.stride(-1) != 1 for slot in slots_in(call.args)):
        return None
    if call.function is Tensor.copy_:
        output, values = call.args
        return _KernelCall("copy_rows", {"values": values, "output": output})
    if call.function is torch.add and "alpha" not in call.kwargs:
        values, addend = call.args
        if addend.ndim < values.ndim:  # Every row reads the one vector.
            addend = Slot(addend.trace, addend.buffer, values.shape, (0, 1), addend.offset)
        return _KernelCall("copy_rows", {"values": values, "addend": addend, "output": call.kwargs["out"]})
    return None


def _planned(calls: Sequence[Call], held: set[Buffer]) -> tuple[dict[Buffer, Size], Size]:
    """Each other buffer's offset in the workspace, and that workspace's size.

    The workspace is a row of blocks. A buffer takes the free block that fits it best, and frees it after its last use.
    """
    uses = [[buffer for buffer in buffers_of(call) if buffer not in held] for call in calls]
    last_use = {buffer: place for place, buffers in enumerate(uses) for buffer in buffers}
    block_of: dict[Buffer, int] = {}
    blocks: list[list[Size]] = []  # the sizes that each must hold
    free: list[int] = []
    for place, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer in block_of:
                continue
            size = ceil_div(_bytes_of(buffer), _LINE_BYTES) * _LINE_BYTES
            if not free:
                free.append(len(blocks))
                blocks.append([size])
            block_of[buffer] = min(free, key=lambda block: _misfit(size, blocks[block]))
            free.remove(block_of[buffer])
            if size not in blocks[block_of[buffer]]:
                blocks[block_of[buffer]].append(size)
        free += [block_of[buffer] for buffer in buffers if last_use[buffer] == place]

    starts: list[Size] = [0]
    for first, *others in blocks:
        for other in others:
            first = larger(first, other)
        starts.append(starts[-1] + first)
    return {buffer: starts[block] for buffer, block in block_of.items()}, starts[-1]


def _bytes_of(buffer: Buffer) -> Size:
    return math.prod(buffer.shape) * buffer.dtype.itemsize


def _misfit(size: Size, block: list[Size]) -> tuple[bool, int]:
    spare = max(map(_usual_value, block)) - _usual_value(size)
    return spare < 0, abs(spare)


def _usual_value(size: Size) -> int:
    if isinstance(size, Derived):
        return _OPERATORS[size.operator](_usual_value(size.left), _usual_value(size.right))
    return _USUAL_COUNT if isinstance(size, Given) else size


class _Registers:
    def __init__(self, given_count: int) -> None:
        self.given_count = given_count
        self.operations: list[tuple[str, Any, Any]] = []
        self._holding: dict[Count, Any] = {}

    def holding(self, value: Any) -> Any:
        """The register of a count. Any other value stands for itself."""
        if isinstance(value, Given):
            return cpu.module().Register(value.place)
        if not isinstance(value, Derived):
            return value
        if value not in self._holding:
            self.operations.append((value.operator, self.holding(value.left), self.holding(value.right)))
            self._holding[value] = cpu.module().Register(self.given_count + len(self.operations) - 1)
        return self._holding[value]
