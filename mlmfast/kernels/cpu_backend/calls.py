"""The one door through which every CPU kernel is called: its instruction set, its threads and its addresses."""

import ctypes
import functools
import os
from typing import Any

import torch
from torch import Tensor

from mlmfast.errors import UsageError
from mlmfast.kernels import native
from mlmfast.kernels.cpu_backend.pools import survive_forks
from mlmfast.kernels.dropout import dropout_numbers
from mlmfast.kernels.interface import Dropout
from mlmfast.kernels.opaque import has_data
from mlmfast.recording.counts import Size
from mlmfast.recording.slots import Slot

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")  # narrowest first, as in csrc/cpu/binding.cpp
# As in csrc/cpu/jobs.h.
_DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int32: 3, torch.int64: 4}
_SECONDS_BETWEEN_SIGNALS = 0.25  # A long program lets Python handle them so often.

survive_forks()


def instruction_set() -> str:
    """The widest that this processor has, or MLMFAST_CPU if that is narrower."""
    cap = os.environ.get("MLMFAST_CPU") or INSTRUCTION_SETS[-1]
    if cap not in INSTRUCTION_SETS:
        raise UsageError(f"MLMFAST_CPU is {cap!r}, but must be 'baseline', 'avx2' or 'avx512'")
    return usable_instruction_sets()[: INSTRUCTION_SETS.index(cap) + 1][-1]


def usable_instruction_sets() -> tuple[str, ...]:
    return module().instruction_sets


@functools.cache
def torchs_openmp() -> int:
    """The address of `GOMP_parallel` in the runtime that torch links, or 0. GCC's, LLVM's and Intel's all have it."""
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return 0 if entry is None else ctypes.cast(entry, ctypes.c_void_p).value or 0


@functools.cache
def module() -> Any:
    kernels = native.module().cpu
    kernels.use_openmp(torchs_openmp())
    return kernels


def run(kernel: str, inputs: dict[str, Tensor | None], outputs: dict[str, Tensor | None], **settings: Any) -> None:
    """Runs a kernel on vectors and matrices, whose shapes it checks. On tensors without data, nothing runs."""
    first = next(tensor for tensor in outputs.values() if tensor is not None)
    if "dropout" in settings:
        dropout: Dropout = settings.pop("dropout")
        inputs, settings["site"] = inputs | {"seed": dropout.seed}, dropout.site
        settings["threshold"], settings["keep_scale"] = dropout_numbers(dropout.rate)
    inputs = {name: _with_dense_rows(tensor) for name, tensor in inputs.items()}  # This keeps any copy alive.
    if isinstance(first, Slot):
        first.trace.note(run, kernel, inputs, outputs, **settings)
    elif has_data(first):
        tensors = (inputs | outputs).items()
        call(kernel, settings | {name: _described(name, tensor) for name, tensor in tensors if tensor is not None})


def call(kernel: str, arguments: dict[str, Any]) -> None:
    with torch._C._profiler._RecordFunctionFast(f"mlmfast::cpu::{kernel}"):
        module().run(kernel, arguments, *_machine())


def adamw(arguments: dict[str, Any]) -> float:
    """Returns the gradients' norm."""
    with torch._C._profiler._RecordFunctionFast("mlmfast::cpu::adamw"):
        return module().adamw(arguments, *_machine())


def replay(program: Any, given: tuple[int, ...], kernels: tuple[str, ...]) -> None:
    """Runs a native program. `kernels` names its calls, for tools that count them."""
    with torch._C._profiler._RecordFunctionFast("mlmfast::cpu::program"):
        program.run(given, *_machine(), _SECONDS_BETWEEN_SIGNALS)


def _machine() -> tuple[int, int]:
    return INSTRUCTION_SETS.index(instruction_set()), torch.get_num_threads()


def _with_dense_rows(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or tensor.stride(-1) == 1 else tensor.contiguous()


def _described(name: str, tensor: Tensor) -> tuple[int, ...]:
    if not tensor.is_cpu or tensor.dtype not in _DTYPE_CODES:
        raise TypeError(f"{name} is {tensor.dtype} on {tensor.device}, which the CPU kernels do not take")
    return tensor.data_ptr(), *layout_of(tensor)


def layout_of(tensor: Tensor | Slot) -> tuple[Size, Size, Size, int]:
    """The rows, the width, the row stride and the dtype, as the native module reads them after an address."""
    if tensor.ndim == 1:
        return 1, tensor.shape[0], 0, _DTYPE_CODES[tensor.dtype]
    rows, width = tensor.shape
    return rows, width, tensor.stride(0), _DTYPE_CODES[tensor.dtype]
