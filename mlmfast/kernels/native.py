"""The native module's loader, and the only place where a tensor becomes an address."""

import functools
import warnings
from collections.abc import Mapping
from enum import IntEnum
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mlmfast.checks import INT32_MAX
from mlmfast.kernels.memory import in_memory
from mlmfast.kernels.opaque import has_data, opaque

_DTYPES = (torch.bool, torch.uint8, torch.int32, torch.int64)
_FAULT_SHIFT = 40
NO_FAULT = -1
_TOKENS_PER_THREAD = 65_536  # Starting a thread for less costs more than it saves.


class Fault(IntEnum):
    """In the order of csrc/common.h."""

    BOUNDARY = 0
    LENGTH = 1
    TOKEN_ID = 2
    TYPE_ID = 3
    POSITION = 4
    TOKEN_COUNT = 5
    LABEL = 6
    LABEL_COUNT = 7


@functools.cache
def is_ampere_or_newer(device: torch.device) -> bool:
    """Whether a CUDA device can run our kernels, native and Triton alike."""
    return not torch.version.hip and torch.cuda.get_device_capability(device)[0] >= 8


@functools.cache
def module() -> ModuleType:
    try:
        return import_module("mlmfast.kernels._native")
    except ImportError as error:
        raise ImportError(
            "mlmfast's native module is not built for this Python: run `pip install .` in the checkout"
        ) from error


def run(job: str, inputs: Mapping[str, Tensor | None], outputs: Mapping[str, Tensor], **numbers: int) -> None:
    """Runs one of the module's jobs where its tensors are. Callers make the outputs, and answer for all sizes."""
    if not has_data(outputs["summary"]):
        return
    device = outputs["summary"].device
    if numbers["tokens"] > INT32_MAX:
        raise ValueError(f"the batch has {numbers['tokens']} positions, more than the limit of {INT32_MAX}")
    native = module()
    if device.type == "cpu":
        threads = min(torch.get_num_threads(), numbers["tokens"] // _TOKENS_PER_THREAD)
        place = {"device": -1, "threads": threads}
    elif _runs_on_card(device):
        place = {"device": device.index, "stream": torch.cuda.current_stream(device).cuda_stream}
    else:
        _run_on_host_copies(job, inputs, outputs, numbers)
        return
    # `arrays` keeps any contiguous copy alive until the job is enqueued.
    arrays = {name: None if tensor is None else in_memory(tensor).contiguous() for name, tensor in inputs.items()}
    addresses = {name: _address(name, array, device) for name, array in arrays.items()}
    addresses |= {name: (output.data_ptr(), output.element_size()) for name, output in outputs.items()}
    getattr(native, job)(addresses | numbers | place)


def _runs_on_card(device: torch.device) -> bool:
    return device.type == "cuda" and is_ampere_or_newer(device) and device_obstacle(device.index) is None


@functools.cache
def device_obstacle(index: int) -> str | None:
    """Why the module's jobs cannot run on a card that is new enough for them, if they cannot."""
    return module().device_obstacle(index) or None


def _run_on_host_copies(
    job: str, inputs: Mapping[str, Tensor | None], outputs: Mapping[str, Tensor], numbers: dict[str, int]
) -> None:
    device = outputs["summary"].device
    if device.type == "cuda" and is_ampere_or_newer(device):
        _warn_of_host_jobs(device.index)
    results = {name: torch.empty_like(tensor, device="cpu") for name, tensor in outputs.items()}
    run(job, {name: None if tensor is None else tensor.cpu() for name, tensor in inputs.items()}, results, **numbers)
    for name, result in results.items():
        outputs[name].copy_(result)


@functools.cache
def _warn_of_host_jobs(index: int) -> None:
    warnings.warn(
        f"mlmfast's native module cannot use this GPU ({device_obstacle(index)}), so sampling and packing run on the "
        "host and wait for it. The results are the same. To avoid the wait, reinstall with an nvcc on PATH that is "
        "no newer than the driver.",
        stacklevel=1,
    )


def _address(name: str, array: Tensor | None, device: torch.device) -> tuple[int, int]:
    if array is None:
        return 0, 0
    if array.dtype not in _DTYPES or array.device != device or not array.is_contiguous():
        raise TypeError(f"{name} is {array.dtype} on {array.device}, but must be contiguous integers on {device}")
    return array.data_ptr(), array.element_size()


def asserts_on(device: torch.device) -> bool:
    """Whether a job on this device can report a fault itself, so that nobody has to wait for its summary."""
    return device.type == "meta" or _runs_on_card(device)


def raise_fault(record: int, suspects: Mapping[Fault, tuple[str, Any, int]]) -> None:
    """Raises the error for element 0 of a job's summary, if it holds one.

    `suspects` gives, for each possible fault, the argument's name, its values and its greatest valid value.
    """
    if record == NO_FAULT:
        return
    fault, index = Fault(record >> _FAULT_SHIFT), record % (1 << _FAULT_SHIFT)
    name, values, most = suspects[fault]
    if fault is Fault.LABEL_COUNT:
        raise ValueError(f"{name} is {most}, but there are {values} labelled positions")
    if fault is Fault.TOKEN_COUNT:
        raise ValueError(f"sequence {index} has {values(index)} tokens, but {name} is {most}")
    if fault is Fault.LENGTH:
        length = int(values[index + 1] - values[index])
        raise ValueError(f"sequence {index} has {length} tokens, but {name} is {most}")
    value = int(values.flatten()[index])
    if fault is Fault.BOUNDARY:
        raise ValueError(f"{name}[{index}] is {value}, but boundaries must rise from 0 to at most {most}")
    place = [int(coordinate) for coordinate in torch.unravel_index(torch.tensor(index), values.shape)]
    raise ValueError(f"{name}{place} is {value}, outside 0 to {most}")


@opaque
def checked_boundaries(cu_seqlens: Tensor, tokens: int, max_length: int, name: str, length_name: str) -> Tensor:
    """`cu_seqlens` as contiguous int32, once checked: at once on the host, by an assertion on a card."""
    summary = cu_seqlens.new_empty(1, dtype=torch.int64)
    run(
        "check_layout",
        {"boundaries": cu_seqlens},
        {"summary": summary},
        sequences=cu_seqlens.shape[0] - 1,
        tokens=tokens,
        max_length=max_length,
        assert_on_device=True,
    )
    if has_data(summary) and not asserts_on(summary.device):
        suspects = {Fault.BOUNDARY: (name, cu_seqlens, tokens), Fault.LENGTH: (length_name, cu_seqlens, max_length)}
        raise_fault(int(summary), suspects)
    return cu_seqlens.to(torch.int32, copy=True, memory_format=torch.contiguous_format)
