"""The one door through which every CPU kernel is called: its instruction set, its threads and its addresses."""

import ctypes
import functools
import os
from typing import Any

import torch
from torch import Tensor

from mlmfast.errors import UsageError
from mlmfast.kernels import native
from mlmfast.kernels.cpu_backend.forks import survive_forks
from mlmfast.kernels.dropout import dropout_numbers
from mlmfast.kernels.interface import Dropout
from mlmfast.kernels.opaque import has_data

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")  # narrowest first, as in csrc/cpu/binding.cpp
_DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int32: 3}  # as in csrc/cpu/jobs.h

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
    if not has_data(next(tensor for tensor in outputs.values() if tensor is not None)):
        return
    # `tensors` keeps any copy alive until the kernel has ended.
    tensors = {name: _with_dense_rows(tensor) for name, tensor in inputs.items()} | outputs
    arguments = settings | {name: _describe(name, tensor) for name, tensor in tensors.items()}
    if "dropout" in settings:
        arguments["dropout"] = _describe_dropout(settings["dropout"])
    call(kernel, arguments)


def call(kernel: str, arguments: dict[str, Any]) -> None:
    with torch._C._profiler._RecordFunctionFast(f"mlmfast::cpu::{kernel}"):
        getattr(module(), kernel)(arguments, INSTRUCTION_SETS.index(instruction_set()), torch.get_num_threads())


def described(structure: Any) -> dict[str, Any]:
    """A named tuple as the native module reads one. Its tensors have dense rows, and the caller keeps them alive."""

    def field(name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            assert value.stride(-1) == 1, name
            return _describe(name, value)
        return described(value) if isinstance(value, tuple) else value

    return {name: field(name, value) for name, value in structure._asdict().items()}


def _with_dense_rows(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or tensor.stride(-1) == 1 else tensor.contiguous()


def _describe(name: str, tensor: Tensor | None) -> tuple[int, int, int, int, int] | None:
    """The address, rows, width, row stride and dtype."""
    if tensor is None:
        return None
    if not tensor.is_cpu or tensor.dtype not in _DTYPE_CODES:
        raise TypeError(f"{name} is {tensor.dtype} on {tensor.device}, which the CPU kernels do not take")
    if tensor.ndim == 1:
        return tensor.data_ptr(), 1, tensor.shape[0], 0, _DTYPE_CODES[tensor.dtype]
    rows, width = tensor.shape
    return tensor.data_ptr(), rows, width, tensor.stride(0), _DTYPE_CODES[tensor.dtype]


def _describe_dropout(dropout: Dropout) -> tuple[int, int, int, float] | None:
    if dropout.seed is None:
        return None
    threshold, keep_scale = dropout_numbers(dropout.rate)
    return int(dropout.seed), dropout.site, threshold, keep_scale
