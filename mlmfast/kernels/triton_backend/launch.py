"""The one door through which every Triton kernel is launched, and the tables of launch settings."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from mlmfast.kernels.opaque import has_data
from mlmfast.recording.counts import Count
from mlmfast.recording.slots import Slot
from mlmfast.recording.trace import Bound, Call

TABLES = Path(__file__).with_name("tables")
INTERPRETED: bool = triton.knobs.runtime.interpret
Settings = dict[str, int]
_ALIGNMENT = 16  # bytes, on which Triton specialises


@dataclass(frozen=True)
class BoundKernel:
    """A binary, and the constant arguments that end each of its launches."""

    name: str
    device: int
    binary: Any
    constants: tuple[Any, ...]

    def __call__(self, programs: int, *args: Any) -> None:
        """On its device, which must be the current one. A tensor may be given as its address."""
        if programs == 0:
            return
        hooks = triton.knobs.runtime.launch_enter_hook
        if getattr(hooks, "calls", hooks):  # A profiler listens.
            self.binary[(programs, 1, 1)](*args, *self.constants)
            return
        binary = self.binary
        run = binary.run  # The first look at it loads the binary, and so sets `function`.
        stream = triton.runtime.driver.active.get_current_stream(self.device)
        run(programs, 1, 1, stream, binary.function, binary.packed_metadata, None, None, None, *args, *self.constants)


_bound_kernels: dict[tuple[Any, ...], BoundKernel] = {}


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def power_of_two(at_least: int) -> int:
    return 1 << (int(at_least) - 1).bit_length()


@functools.cache
def architecture(device: torch.device) -> str:
    """Which table serves a device. sm_86 has the least shared memory, so it also serves cards without a table."""
    if device.type != "cuda":
        return "sm_90"
    major, minor = torch.cuda.get_device_capability(device)
    if major in (10, 11):  # sm_103 and sm_110 have sm_100's multiprocessor, and sm_120 has sm_86's shared memory.
        return "sm_100"
    return {(8, 0): "sm_80", (9, 0): "sm_90"}.get((major, minor), "sm_86")


@functools.cache
def table(name: str) -> dict[str, Settings]:
    return json.loads((TABLES / f"{name}.json").read_text())


def settings(entry: str, device: torch.device) -> Settings:
    """Fixed, never autotuned at run time: results repeat, and a first call costs one compilation."""
    return table(architecture(device))[entry]


def compiler_options() -> dict[str, str]:
    """For the current device. A card newer than sm_90 gets the code that sm_80 would, assembled for that card.

    Left to itself, Triton multiplies in tensor memory (tcgen05) from sm_100 on. There our attention spills, and Triton
    3.6 and 3.7 have races (its issues 9871 and 10590). sm_80's products are also ones that the tests execute.
    """
    return {"arch": "sm80"} if triton.runtime.driver.active.get_current_target().arch > 90 else {}


def launch(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    """Launches on the first argument's device and torch's current stream there.

    Grids have one axis, because the others stop at 65,535.
    """
    if programs == 0:
        return
    first: Tensor = args[0]
    if isinstance(first, Slot):
        can_bind = not (INTERPRETED or first.is_meta)
        call = Call(launch, (kernel, programs, *args), constants, bind=_bind if can_bind else None)
        first.trace.stretch.calls.append(call)
    elif not has_data(first):
        rehearse(kernel, args, constants)
    elif first.is_cuda and not INTERPRETED and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            run(kernel, programs, args, constants)
    else:
        run(kernel, programs, args, constants)


def run(kernel: Any, programs: int, args: tuple[Any, ...], constants: dict[str, Any]) -> None:
    if INTERPRETED:
        from mlmfast.kernels.triton_backend.interpreter import faithful_interpreter

        with faithful_interpreter():
            kernel[(programs,)](*args, **constants)
    else:
        _bound_kernel(kernel, args[0].get_device(), args, constants)(programs, *args)


def _bound_kernel(kernel: Any, device: int, args: tuple[Any, ...], constants: dict[str, Any]) -> BoundKernel:
    """Triton takes several times as long to find a launch's binary as to launch it, so each is found only once."""
    traits = [kernel.fn, device, *constants, *constants.values()]
    for arg in args:  # Whatever Triton may specialise on.
        kind = type(arg)
        if kind is int:
            traits += (arg >> 31, arg % _ALIGNMENT == 0, arg == 1)
        elif arg is None or kind is float:
            traits.append(kind)
        elif isinstance(arg, Tensor | _Pointer):
            traits += (arg.dtype, arg.data_ptr() % _ALIGNMENT == 0)
        else:
            traits += (kind, arg)
    key = tuple(traits)
    if key not in _bound_kernels:
        binary = kernel.run(*args, grid=(1,), warmup=True, **constants, **compiler_options())
        last_args = tuple(constants[name] for name in kernel.arg_names[len(args) :])
        _bound_kernels[key] = BoundKernel(kernel.fn.__name__, device, binary, last_args)
    return _bound_kernels[key]


class _Pointer:
    """All that Triton reads of a tensor to compile for it."""

    def __init__(self, slot: Slot) -> None:
        start = 0 if slot.buffer.constant is None else slot.buffer.constant.data_ptr()
        self.dtype, self._address = slot.dtype, start + slot.offset * slot.dtype.itemsize

    def data_ptr(self) -> int:
        return self._address


def _bind(kernel: Any, programs: Count | int, *args: Any, **constants: Any) -> Bound:
    """One binary must serve every count, so the kernel may not specialise on any."""
    examples: list[Any] = []
    for parameter, arg in zip(kernel.params, args, strict=False):
        if isinstance(arg, Count):
            assert parameter.do_not_specialize, f"{kernel.fn.__name__} specialises on {parameter.name}"
            examples.append(0)
        else:
            examples.append(_Pointer(arg) if isinstance(arg, Slot) else arg)
    device = args[0].device
    index = -1 if device.index is None else device.index
    return Bound(_bound_kernel(kernel, index, tuple(examples), constants), (programs, *args))


def rehearse(kernel: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> None:
    """Receives the launches on tensors without data. Tools replace it to count them or to compile them."""
