"""Clocks."""

import functools
import statistics
import time
from collections.abc import Callable

import torch

from benchmarks.rehearsal import sized
from mlmfast.kernels.products import product


def wall_seconds(call: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """Per call, with the host's work and the wait for the card."""
    wait = functools.partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def graphed(call: Callable[[], object], repeats: int) -> Callable[[], None]:
    """`repeats` calls as one CUDA graph, so that a short kernel's time is not Python's."""
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # Only this frees the memory of earlier graphs, and it cannot run during a capture.
    with torch.cuda.stream(stream):
        call()
        graph.capture_begin()
        try:
            for _ in range(repeats):
                call()
        finally:
            graph.capture_end()
    torch.cuda.synchronize()
    return graph.replay


def device_seconds(call: Callable[[], object], device: torch.device, repeats: int = 10) -> float:
    replay = graphed(call, repeats)
    replay()
    return statistics.median(wall_seconds(replay, device) for _ in range(5)) / repeats


@functools.cache
def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of a large product on random data, by the faster library: the ceiling for a training step."""
    size = sized(8192, 64) if device.type == "cuda" else 2048
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    return 2 * size**3 / min(wall_seconds(lambda: product(left, right.T), device, 3) for _ in range(3))
