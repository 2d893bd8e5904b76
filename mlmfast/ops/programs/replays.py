"""A function's recordings, and the checks that choose one for a call."""

import logging
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards

from mlmfast.kernels.interface import Kernels
from mlmfast.kernels.memory import is_in_memory
from mlmfast.ops.passes.runner import Eager, Runner, Tensors
from mlmfast.ops.programs.native import Workspaces
from mlmfast.ops.programs.recorder import Recorder
from mlmfast.ops.programs.steps import Replay, Step, run_steps
from mlmfast.recording.counts import Given
from mlmfast.recording.trace import Trace, Unrecordable

_MOST_KEYS, _MOST_FOR_A_KEY = 256, 16  # Past these, the recordings are forgotten and made again.

_log = logging.getLogger("mlmfast")

# Takes a runner, and then what stands for `Operands.by_rows` and `Operands.fixed`.
Function = Callable[[Runner, Tensors, Tensors], Tensors]


class Operands(NamedTuple):
    by_rows: Tensors  # Their first sizes may differ at each call.
    fixed: Tensors = ()
    # What the function reads or calls without being given it, in the same order and with the same ties.
    weights: Sequence[Tensor] = ()
    modules: Sequence[nn.Module] = ()


class Setting(NamedTuple):
    kernels: Kernels
    dtype: torch.dtype  # of the products
    is_native: bool  # on the CPU backend: whether the products are to be its own too


class _Recording(NamedTuple):
    guards: Any  # on every tensor's type, dtype, device, strides, fixed sizes and need of a gradient
    steps: list[Step]
    result_places: list[int | None]


class Replays:
    """Of one function, whose choices may depend only on the tensors' traits, on the setting and on `choices`.

    With `workspaces` it serves the sole owner of a model, whose weights need not be declared, and must not move.
    """

    def __init__(self, workspaces: Workspaces | None = None) -> None:
        self._workspaces = workspaces
        self._recordings: dict[Hashable, list[_Recording]] = {}
        self._unrecordable: set[Hashable] = set()

    def __reduce__(self) -> Any:
        return Replays, (self._workspaces,)

    def run(self, function: Function, choices: Hashable, setting: Setting, operands: Operands) -> Tensors:
        by_rows = [tensor.contiguous() for tensor in operands.by_rows if tensor is not None]
        fixed = [tensor for tensor in operands.fixed if tensor is not None]
        values = [*by_rows, *fixed, *_distinct(operands.weights)]
        absent = tuple([tensor is None for tensor in (*operands.by_rows, *operands.fixed)])
        key: Any = (choices, setting, absent, torch.is_grad_enabled())
        try:
            recording = self._found(key, values)
            if recording is None and setting.kernels.RECORDS and key not in self._unrecordable and _are_plain(values):
                recording = self._record(function, setting, operands, values)
                self._keep(key, recording)
            if recording is not None:
                counts = tuple([tensor.shape[0] for tensor in by_rows])
                return _replayed(recording, Replay(counts, values, operands.modules))
        except Unrecordable as obstacle:
            _log.debug("ops run one by one, because %s", obstacle)
            self._recordings.pop(key, None)
            self._unrecordable.add(key)
        return function(Eager(setting.kernels, setting.dtype), operands.by_rows, operands.fixed)

    def _found(self, key: Hashable, values: list[Tensor]) -> _Recording | None:
        for recording in self._recordings.get(key, ()):
            if recording.guards.check(*values):
                return recording
        return None

    def _keep(self, key: Hashable, recording: _Recording) -> None:
        if len(self._recordings) >= _MOST_KEYS:
            self._recordings.clear()
        self._recordings[key] = [recording, *self._recordings.get(key, ())][:_MOST_FOR_A_KEY]

    def _record(self, function: Function, setting: Setting, operands: Operands, values: list[Tensor]) -> _Recording:
        device = values[0].device
        is_native = setting.is_native and setting.kernels.NAME == "cpu" and device.type == "cpu"
        recorder = Recorder(
            setting.kernels, setting.dtype, Trace(device, is_native), operands.modules, self._workspaces
        )
        count_number = sum(tensor is not None for tensor in operands.by_rows)
        slots = iter([recorder.declare(tensor, Given(place)) for place, tensor in enumerate(values[:count_number])])
        by_rows: list[Any] = [None if tensor is None else next(slots) for tensor in operands.by_rows]
        fixed: list[Any] = [None if tensor is None else recorder.declare(tensor) for tensor in operands.fixed]
        for weight in _distinct(operands.weights):
            recorder.declare_weight(weight)
        steps, result_places = recorder.finish(function(recorder, by_rows, fixed), count_number)
        return _Recording(_guards(values, count_number), steps, result_places)


def _distinct(weights: Sequence[Tensor]) -> Iterable[Tensor]:
    """torch's guards refuse a tensor that comes twice."""
    return dict(zip(map(id, weights), weights, strict=True)).values()


def _are_plain(values: list[Tensor]) -> bool:
    for tensor in values:
        if type(tensor) not in (Tensor, nn.Parameter) or not is_in_memory(tensor) or tensor.device != values[0].device:
            _log.debug("ops run one by one, because a tensor has no address on the device")
            return False
    return True


def _guards(values: list[Tensor], count_number: int) -> Any:
    """torch's own, which check a tensor in a tenth of the time that Python would take."""
    sizes: list[Any] = [list(tensor.shape) for tensor in values]
    strides: list[Any] = [list(tensor.stride()) for tensor in values]
    for place in range(count_number):  # These are made contiguous at each call.
        sizes[place][0], strides[place] = None, [None] * len(strides[place])
    return TensorGuards(*values, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)


def _replayed(recording: _Recording, replay: Replay) -> Tensors:
    run_steps(recording.steps, replay)
    return [None if place is None else replay.values[place] for place in recording.result_places]
