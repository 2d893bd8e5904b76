"""The work behind the driver: it finds a launch's kernel, runs it, and turns a fault into CUDA's error."""

import ctypes
import traceback
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tests.emulator import EMULATED_CARD, graphs, native
from tests.emulator.environment import JOBS
from tests.emulator.graphs import CudaError
from tests.emulator.kernel import Kernel

kernels: dict[int, Kernel] = {}  # by the address of the driver's Function
faults: list[str] = []  # Each was also raised, but a caller may have caught it.
launches: Counter[str] = Counter()  # by kernel, replayed ones too
runs_backwards = False  # the order of blocks and of warps
_kept_alive: list[Any] = []


def install() -> None:
    _set_callbacks(
        launch=_launch,
        record_copy=_record_copy,
        record_fill=_record_fill,
        begin_capture=graphs.begin_capture,
        end_capture=graphs.end_capture,
        replay=graphs.replay,
    )
    torch.cuda._device_count_nvml = lambda: -1  # Then torch asks the runtime.
    torch.cuda._sleep = lambda cycles: None
    torch.cuda._lazy_call(graphs.choose_allocator)


def _set_callbacks(**functions: Callable[..., None]) -> None:
    callbacks = native.Callbacks.in_dll(native.library, "emulator_callbacks")
    for name, signature in native.Callbacks._fields_:
        _kept_alive.append(signature(partial(_succeeds, functions[name])))
        setattr(callbacks, name, _kept_alive[-1])


def _succeeds(function: Callable[..., None], *arguments: Any) -> bool:
    """No exception can pass through the driver."""
    try:
        function(*arguments)
    except (CudaError, NotImplementedError) as error:
        message = str(error)
    except BaseException:
        message = traceback.format_exc()[-890:]
    else:
        return True
    faults.append(message)
    native.library.emulator_set_message(message.encode())
    return False


def _launch(function: int, addresses: Any, shape_address: Any, stream: int | None) -> None:
    if function not in kernels:
        kernels[function] = _load(native.Function.from_address(function))
    shape = native.Shape.from_buffer_copy(shape_address.contents)
    if 0 in shape.grid or max(shape.grid[1:]) > 65_535:
        raise CudaError(f"invalid configuration argument: a grid of {list(shape.grid)}")
    if (stream or 0) != torch.cuda.current_stream().cuda_stream:
        raise CudaError("a launch on a stream that is not torch's current one")
    kernel = kernels[function]
    graphs.submit(partial(_run, kernel, kernel.pack_arguments(addresses), shape), stream)


def _load(function: native.Function) -> Kernel:
    name = function.name.decode()
    if function.ptx is not None:
        return Kernel(function.ptx.decode(), name)
    if "mlmfast" not in name:
        raise NotImplementedError(f"the emulator has no stand-in for torch's kernel {name[:300]}")
    architecture = 90 if int(EMULATED_CARD.removeprefix("sm_")) >= 90 else 80
    return Kernel((JOBS / f"device.compute_{architecture}.ptx").read_text(), name)


def _run(kernel: Kernel, arguments: bytes, shape: native.Shape) -> None:
    outcome = kernel.run(arguments, shape, runs_backwards)
    launches[kernel.name] += 1
    if outcome.fault:
        raise CudaError(kernel.describe_fault(outcome))


def _record_copy(to: int, source: int, size: int, stream: int | None) -> None:
    graphs.submit(partial(ctypes.memmove, to, source, size), stream)


def _record_fill(to: int, value: int, size: int, stream: int | None) -> None:
    graphs.submit(partial(ctypes.memset, to, value, size), stream)
