"""The runner that computes nothing: it gives ops slots, and turns the calls that they make into steps to replay."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mlmfast.kernels.interface import Kernels
from mlmfast.ops.passes.runner import Op, Tensors
from mlmfast.ops.programs.backward import Applied, record_backward
from mlmfast.ops.programs.bound import bound_program
from mlmfast.ops.programs.native import Workspaces, native_program
from mlmfast.ops.programs.source import Program, Signature, allocator_on, python_program
from mlmfast.ops.programs.steps import ModuleAt, ProgramStep, Step, TorchStep, ValueAt, with_releases
from mlmfast.recording.counts import Size
from mlmfast.recording.slots import Slot, buffers_of, dense_strides, slots_in
from mlmfast.recording.trace import Buffer, Call, Stretch, Trace, Unrecordable


@dataclass
class _Ops:
    """Those between two calls of torch's."""

    stretch: Stretch
    applied: list[Applied] = field(default_factory=list)
    exported: dict[Buffer, Slot] = field(default_factory=dict)  # what later steps read


class _TorchCall(NamedTuple):
    function: Callable[..., Tensor]
    args: list[Any]
    result: Slot


class _ForwardPass(NamedTuple):
    kernels: Kernels
    wanted: list[bool]

    def own(self, tensor: Any) -> Tensor:
        is_ours = tensor.buffer in tensor.trace.stretch.made and tensor.stride(-1) == 1
        return tensor.alias() if is_ours else tensor.clone()

    def take_gradient(self, place: int) -> Tensor | None:
        return None


class Recorder:
    """With `workspaces`, it records for a model's sole owner: a tensor that was not declared is then a constant."""

    def __init__(
        self,
        kernels: Kernels,
        dtype: torch.dtype,
        trace: Trace,
        modules: Sequence[nn.Module],
        workspaces: Workspaces | None,
    ) -> None:
        self.kernels, self.dtype = kernels, dtype
        self._trace, self._modules, self._workspaces = trace, modules, workspaces
        self._is_training = torch.is_grad_enabled()
        self._declared: list[Slot] = []
        self._by_identity: dict[int, Slot] = {}
        self._parts: list[_Ops | _TorchCall] = []
        self._current = _Ops(trace.stretch)

    def declare(self, tensor: Tensor, rows: Size | None = None) -> Slot:
        """The next of a replay's values. With `rows`, it is contiguous, and its first size is that count."""
        shape = tuple(tensor.shape) if rows is None else (rows, *tensor.shape[1:])
        strides = _strides_of(tensor, shape)
        slot = Slot.of(self._trace, Buffer(shape, strides, tensor.dtype), self._is_training and tensor.requires_grad)
        self._declared.append(slot)
        return slot

    def declare_weight(self, tensor: Tensor) -> None:
        """One that the function will read from its module."""
        self._by_identity[id(tensor)] = self.declare(tensor)

    def next_part(self, dtype: torch.dtype) -> "Recorder":
        # Without gradients parts may share a program, unless all their weights' copies would then be held at once.
        copies_weights = not self._trace.is_native and self._workspaces is None
        if self._is_training or copies_weights:
            self._end_ops()
        self.dtype = dtype
        return self

    def apply(self, op: Op, *tensors: Tensor | None) -> Tensors:
        slots: list[Any] = [None if tensor is None else self._slot_of(tensor) for tensor in tensors]
        wanted = [slot is not None and slot.requires_grad for slot in slots]
        outputs, saved, copy = op.forward(_ForwardPass(self.kernels, wanted), slots)
        for output in slots_in(outputs):
            output.requires_grad = any(wanted)
        self._current.applied.append(Applied(op, slots, wanted, outputs, saved))
        return *outputs, copy

    def call(self, function: Callable[..., Tensor], *args: Any, width: int | None, dtype: torch.dtype) -> Any:
        if width is None:
            raise Unrecordable("a module does not say how wide its result is")
        self._end_ops()
        stand_ins = [self._slot_of(arg) if isinstance(arg, Tensor | Slot) else self._place_of(arg) for arg in args]
        shape = (next(slots_in(stand_ins)).shape[0], width)
        result = Slot.of(self._trace, Buffer(shape, dense_strides(shape), dtype), self._is_training)
        self._parts.append(_TorchCall(function, stand_ins, result))
        return result

    def finish(self, results: Sequence[Any], count_number: int) -> tuple[list[Step], list[int | None]]:
        """The steps, and where the results will be among a replay's values."""
        results = [None if result is None else result.contiguous() for result in results]
        self._end_ops()
        for result in slots_in(results):
            self._export(result)
        values = {slot.buffer: slot for slot in self._declared}
        steps: list[ProgramStep | TorchStep] = []
        for part in self._parts:
            if isinstance(part, _Ops):
                steps.append(self._program_step(part, values, count_number))
                values |= part.exported
            else:
                args = [ValueAt(list(values).index(arg.buffer)) if isinstance(arg, Slot) else arg for arg in part.args]
                steps.append(TorchStep(part.function, args, part.result.shape[1], part.result.dtype))
                values[part.result.buffer] = part.result
        result_places = [None if result is None else list(values).index(result.buffer) for result in results]
        return with_releases(steps, len(self._declared), result_places), result_places

    def _place_of(self, arg: Any) -> Any:
        """A replay may be of another module with the same structure, such as a copy."""
        if not isinstance(arg, nn.Module) or self._workspaces is not None:
            return arg
        for place, module in enumerate(self._modules):
            if module is arg:
                return ModuleAt(place)
        raise Unrecordable("a module was not declared")

    def _slot_of(self, tensor: Tensor | Slot) -> Slot:
        """For a tensor that the present step reads."""
        if isinstance(tensor, Slot):
            self._export(tensor)
            return tensor
        if id(tensor) not in self._by_identity:
            if self._workspaces is None:
                raise Unrecordable("a tensor was not declared")
            buffer = Buffer(tuple(tensor.shape), _strides_of(tensor, tensor.shape), tensor.dtype, constant=tensor)
            self._by_identity[id(tensor)] = Slot.of(self._trace, buffer)
        return self._by_identity[id(tensor)]

    def _export(self, slot: Slot) -> None:
        """If an earlier step made it."""
        for part in self._parts:
            if isinstance(part, _Ops) and slot.buffer in part.stretch.made:
                if not slot.is_contiguous() or part.exported.setdefault(slot.buffer, slot) is not slot:
                    raise Unrecordable("only a whole buffer can pass from one program to the next")
                slot.buffer.shape, slot.buffer.strides = slot.shape, slot.strides

    def _end_ops(self) -> None:
        if self._current.stretch.calls:
            self._parts.append(self._current)
        self._trace.stretch = Stretch()
        self._current = _Ops(self._trace.stretch)

    def _program_step(self, ops: _Ops, earlier: dict[Buffer, Slot], count_number: int) -> ProgramStep:
        """`earlier` has the values that a replay holds when it comes to these ops, in their order there."""
        outputs = list(ops.exported.values())
        upstream = {output: self._gradient_of(output) for output in outputs if output.requires_grad}
        backward = self._trace.stretch = Stretch()
        gradients = record_backward(self.kernels, ops.applied, upstream)

        upstream_buffers = [gradient.buffer for gradient in upstream.values()]
        saved = [buffer for buffer in _read_from_outside(backward) if buffer not in upstream_buffers]
        # A value is an input if either pass reads it, or if it gets a gradient: a product may read only its copy.
        needed = {*_read_from_outside(ops.stretch), *saved, *(value.buffer for value in gradients)}
        places = [place for place, buffer in enumerate(earlier) if buffer in needed]
        inputs = [buffer for buffer in earlier if buffer in needed]
        grad_inputs = [gradients.pop(earlier[buffer], None) for buffer in inputs]
        assert not gradients, "a gradient would be lost"

        make = functools.partial(_program, self._trace, self._workspaces)
        results = [*outputs, *(Slot.of(self._trace, buffer) for buffer in saved)]
        forward = make(Signature(count_number, inputs, results), _with_one_copy(ops.stretch))
        signature = Signature(count_number, [*upstream_buffers, *saved], grad_inputs, is_backward=True)
        make_backward = functools.cache(functools.partial(make, signature, backward.calls)) if upstream else None
        return ProgramStep(places, forward, make_backward, [output.requires_grad for output in outputs])

    def _gradient_of(self, value: Slot) -> Slot:
        return Slot.of(self._trace, Buffer(value.shape, value.strides, value.dtype))


def _strides_of(tensor: Tensor, shape: Sequence[Size]) -> tuple[Size, ...]:
    return dense_strides(shape) if tensor.is_contiguous() else tensor.stride()


def _read_from_outside(stretch: Stretch) -> list[Buffer]:
    used = dict.fromkeys(buffer for call in stretch.calls for buffer in buffers_of(call))
    return [buffer for buffer in used if buffer not in stretch.made and buffer.constant is None]


def _with_one_copy(stretch: Stretch) -> list[Call]:
    """The copies of all weights become one launch, at the start."""
    targets: list[Slot] = []
    sources: list[Slot] = []
    others: list[Call] = []
    for call in stretch.calls:
        if call.function is torch._foreach_copy_ and not any(own.buffer in stretch.made for own in call.args[1]):
            targets += call.args[0]
            sources += call.args[1]
        else:
            others.append(call)
    return [Call(torch._foreach_copy_, (targets, sources), {}), *others] if targets else others


def _program(trace: Trace, workspaces: Workspaces | None, signature: Signature, calls: list[Call]) -> Program:
    if trace.is_native and (program := native_program(signature, calls, trace, workspaces)) is not None:
        return program
    if any(call.bind is not None for call in calls):
        return bound_program(signature, calls, trace.device)
    return python_program(signature, calls, trace.device, allocator_on(trace.device))
