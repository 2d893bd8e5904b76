"""CUDA graphs of one kind of work, for the few shapes to which batches are rounded."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Work = Callable[[Sequence[Tensor]], Sequence[Tensor]]
_ROW_STEP, _ROW_BITS = 64, 4
_LENGTHS = (32, 128, 512)  # The attention kernels have other tiles past the first two.
_MOST_GRAPHS, _MOST_RESULT_BYTES = 64, 256 * 2**20
_capturing = threading.Lock()  # A capture begins by waiting for the whole device, which would break another.


def rounded_rows(rows: int) -> int:
    """The next multiple of 64, or from 1,024 on the next of eight counts in each doubling."""
    step = max(_ROW_STEP, 2 ** (rows.bit_length() - _ROW_BITS))
    return max(rows + -rows % step, _ROW_STEP)


def rounded_length(longest: int) -> int:
    return next((length for length in _LENGTHS if longest <= length), 1 << (longest - 1).bit_length())


class _Graph(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    results: Sequence[Tensor]


class Graphs:
    """The first call with a key runs as it is, which compiles its kernels. The second is captured, and it and all later
    ones are replayed. Threads take turns.

    All graphs share one pool of memory, so together they need about as much as the largest. Each keeps only its inputs
    and its results, and past a limit those that were used longest ago are dropped.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._own_stream = self._last_stream = torch.cuda.Stream(device)
        self._warm: set[Hashable] = set()
        self._this_thread = threading.local()  # cuBLAS has a handle for each, which cannot be made during a capture.
        self._graphs: OrderedDict[Hashable, _Graph] = OrderedDict()

    def __reduce__(self) -> Any:
        return Graphs, (self._device,)

    def __len__(self) -> int:
        return len(self._graphs)

    def clear(self) -> None:
        """For when a tensor that the graphs read has been replaced."""
        with self._lock:
            self._graphs.clear()
            self._warm.clear()

    def run(self, choices: Hashable, work: Work, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Calls with equal `choices`, and inputs of equal shapes, must do the same work."""
        key = (choices, tuple([(tensor.shape, tensor.dtype) for tensor in inputs]))
        with self._lock, torch.cuda.device(self._device):
            stream = torch.cuda.current_stream()
            if stream != self._last_stream:
                stream.wait_stream(self._last_stream)
            self._last_stream = stream
            if key not in self._graphs and not (key in self._warm and getattr(self._this_thread, "is_warm", False)):
                results = self._warmed_up(work, inputs, stream)
                self._warm.add(key)
                self._this_thread.is_warm = True
            else:
                results = self._replayed(key, work, inputs)
            return [result.clone() for result in results]

    def _warmed_up(self, work: Work, inputs: Sequence[Tensor], stream: Any) -> Sequence[Tensor]:
        """On the stream that will capture: cuBLAS keeps a workspace for each stream."""
        self._own_stream.wait_stream(stream)
        with torch.cuda.stream(self._own_stream):
            results = work(inputs)
        stream.wait_stream(self._own_stream)
        return results

    def _replayed(self, key: Hashable, work: Work, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if key in self._graphs:
            self._graphs.move_to_end(key)
            for fixed, given in zip(self._graphs[key].inputs, inputs, strict=True):
                fixed.copy_(given)
        else:
            self._graphs[key] = self._captured(work, [tensor.clone() for tensor in inputs])
            while len(self._graphs) > 1 and self._is_over_a_limit():
                self._graphs.popitem(last=False)
        graph, _, results = self._graphs[key]
        graph.replay()
        return results

    def _captured(self, work: Work, inputs: list[Tensor]) -> _Graph:
        graph = torch.cuda.CUDAGraph()
        pool = next((other.graph.pool() for other in self._graphs.values()), None)
        with _capturing, torch.cuda.graph(graph, pool, self._own_stream, capture_error_mode="thread_local"):
            results = work(inputs)
        return _Graph(graph, inputs, results)

    def _is_over_a_limit(self) -> bool:
        result_bytes = sum(result.nbytes for own in self._graphs.values() for result in own.results)
        return len(self._graphs) > _MOST_GRAPHS or result_bytes > _MOST_RESULT_BYTES
