"""Replaying on a card: each launch goes straight to its binary, and the products stay torch's."""

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from mlmfast.ops.programs.source import Address, Program, Signature, python_program, quick_allocator_on
from mlmfast.recording.slots import Slot
from mlmfast.recording.trace import Call

_MISALIGNMENT = 15  # the bits of an address on which a binary depends


def bound_program(signature: Signature, calls: Sequence[Call], device: torch.device) -> Program:
    """Inputs at odd addresses, as in FSDP's flat parameters, go through the launches that look their binary up."""
    is_on_card = device.type == "cuda"
    with torch.cuda.device(device) if is_on_card else nullcontext():
        bound = python_program(signature, [_bound(call) for call in calls], device, quick_allocator_on(device))
    unbound = functools.cache(lambda: python_program(signature, calls, device, quick_allocator_on(device)))

    def replay(counts: Sequence[int], *tensors: Tensor | None) -> tuple[Any, ...]:
        address_bits = 0
        for tensor in tensors:
            if tensor is not None:
                address_bits |= tensor.data_ptr()
        program = unbound() if address_bits & _MISALIGNMENT else bound
        if is_on_card and torch.cuda.current_device() != device.index:
            with torch.cuda.device(device):
                return program(counts, *tensors)
        return program(counts, *tensors)

    return replay


def _bound(call: Call) -> Call:
    if call.bind is None:
        return call
    launch, args = call.bind(*call.args, **call.kwargs)
    return Call(launch, tuple(Address(arg) if isinstance(arg, Slot) else arg for arg in args), {})
