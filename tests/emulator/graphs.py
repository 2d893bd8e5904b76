"""CUDA graphs. Outside a capture work is done at once; inside, it is kept for each replay."""

import os
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch

Work = Callable[[], object]


class CudaError(RuntimeError):
    """What a real card would refuse, or get wrong."""


class Capture(NamedTuple):
    stream: int
    work: list[Work]
    thread: int


_graphs: dict[int, list[Work]] = {}
_capture: Capture | None = None


def is_capturing() -> bool:
    return _capture is not None


def submit(work: Work, stream: int | None) -> None:
    if _capture is None:
        work()
    elif stream == _capture.stream:
        _capture.work.append(work)
    elif threading.get_ident() != _capture.thread:  # A capture may leave other threads free.
        work()
    else:
        raise CudaError("work on another stream during capture")


def begin_capture(graph: int, stream: int) -> None:
    global _capture
    _capture = Capture(stream, _graphs.setdefault(graph, []), threading.get_ident())
    choose_allocator()


def end_capture() -> None:
    global _capture
    _capture = None
    choose_allocator()


def replay(graph: int) -> None:
    for work in _graphs[graph]:
        work()


def choose_allocator() -> None:
    """Without torch's caching allocator each tensor is an allocation of its own, with exact bounds and no old contents.

    A graph's tensors must come from the pool that the allocator keeps for it.
    """
    torch._C._cuda_cudaCachingAllocator_enable(is_capturing() or bool(os.environ.get("MLMFAST_EMULATED_CACHING")))
