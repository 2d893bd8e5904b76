"""Traps for a kernel that leaves an output unwritten, strays outside its buffers, or has two writers."""

import math
import os
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

_BAND = 256
_POISON = -(2**30)


class GuardBands(TorchDispatchMode):
    """Every new or converted tensor lies between two bands of NaN, and empty ones start out as NaN."""

    def __init__(self):
        super().__init__()
        self.buffers = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        name = op.overloadpacket.__name__
        guarded = name in ("empty", "new_empty", "empty_like", "new_zeros", "_to_copy", "mul", "add")
        if not (guarded and result.is_contiguous() and (result.is_floating_point() or result.dtype == torch.int32)):
            return result
        buffer = result.new_full((result.numel() + 2 * _BAND,), math.nan if result.is_floating_point() else _POISON)
        self.buffers.append(buffer)
        inside = result.new_empty(0).set_(buffer.untyped_storage(), _BAND, result.shape)
        return inside if "empty" in name else inside.copy_(result)

    def assert_untouched(self):
        assert self.buffers
        for buffer in self.buffers:
            bands = torch.cat([buffer[:_BAND], buffer[-_BAND:]])
            assert (bands.isnan() if bands.is_floating_point() else bands == _POISON).all(), "a write out of bounds"


@contextmanager
def single_writers():
    """The interpreter runs programs in turn, which hides races. This fails a launch that writes an address twice."""
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    written, store, execute = [], InterpreterBuilder.create_masked_store, GridExecutor.__call__

    def noting_store(builder, pointers, value, mask, *rest):
        written.append(pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)])
        return store(builder, pointers, value, mask, *rest)

    def checked_execute(executor, *args, **kwargs):
        written[:] = [np.empty(0, np.uint64)]
        execute(executor, *args, **kwargs)
        addresses = np.concatenate(written)
        assert len(np.unique(addresses)) == len(addresses), f"{executor.fn.__name__} has two writers for an element"

    with (
        patch.object(InterpreterBuilder, "create_masked_store", noting_store),
        patch.object(GridExecutor, "__call__", checked_execute),
    ):
        yield


@contextmanager
def guard_bands():
    """Under AddressSanitizer there are none: it would take a stray access to a band for one inside the buffer."""
    if "libasan" in os.environ.get("LD_PRELOAD", ""):
        yield
        return
    with GuardBands() as bands:
        yield
    bands.assert_untouched()


@contextmanager
def guarded():
    with single_writers(), guard_bands():
        yield
