"""The one door through which every Triton kernel is launched, and the tables of launch settings."""

import functools
import json
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from mlmfast.kernels.opaque import has_data

TABLES = Path(__file__).with_name("tables")
INTERPRETED: bool = triton.knobs.runtime.interpret
Settings = dict[str, int]
_binaries: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}  # each with its constant arguments


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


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
    if not has_data(first):
        rehearse(kernel, args, constants)
    elif first.is_cuda and not INTERPRETED and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            run(kernel, programs, args, constants)
    else:
        run(kernel, programs, args, constants)


def run(kernel: Any, programs: int, args: tuple[Any, ...], constants: dict[str, Any]) -> None:
    """Triton takes several times as long to find a launch's binary as to launch it, so each is found only once."""
    if INTERPRETED:
        from mlmfast.kernels.triton_backend.interpreter import faithful_interpreter

        with faithful_interpreter():
            kernel[(programs,)](*args, **constants)
        return
    key = [kernel.fn, args[0].get_device(), *constants, *constants.values()]
    for arg in args:  # Whatever Triton may specialise on.
        kind = type(arg)
        if kind is int:
            key += (arg >> 31, arg & 15 == 0, arg == 1)
        elif arg is None or kind is float:
            key.append(kind)
        elif isinstance(arg, Tensor):
            key += (arg.dtype, arg.data_ptr() & 15 == 0)
        else:
            key += (kind, arg)
    known = _binaries.get(traits := tuple(key))
    if known is None:
        binary = kernel[(programs,)](*args, **constants, **compiler_options())
        _binaries[traits] = binary, [constants[name] for name in kernel.arg_names[len(args) :]]
    else:
        known[0][(programs, 1, 1)](*args, *known[1])


def rehearse(kernel: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> None:
    """Receives the launches on tensors without data. Tools replace it to count them or to compile them."""
