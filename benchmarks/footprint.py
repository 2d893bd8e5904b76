"""What a run on the CPU takes besides its time: the share of it that is matrix products, and memory."""

import gc
import re
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch._C._profiler import _EventType
from torch.profiler import ProfilerActivity, profile

# The profiler's names for matrix products. Those inside a fused attention kernel have none, in stock's or in ours.
PRODUCTS = (
    r"^(aten::(mm|addmm_?|bmm|baddbmm_?|mkldnn_linear\w*)"
    r"|mkldnn::_linear_pointwise|mkl::_mkl_linear|mlmfast::cpu::(bf16_)?product)$"
)


class Footprint(NamedTuple):
    seconds: float  # under the profiler, so not a timing to report
    products_share: float | None  # None if torch ran no product
    extra_bytes: int  # how far the peak lies above what the run leaves behind


def footprint(run: Callable[[], object]) -> Footprint:
    """Runs twice under torch's profiler, and describes the second run.

    The share is the products' self time over the wall time. Memory comes from the profiler's record of each
    allocation and release, so pages that malloc keeps do not count. Nor does what a run takes from outside torch's
    allocator, such as a kernel's scratch space or a mapped file. The profiler reports the release only of what it saw
    allocated: hence the first run, whose gradients the second one frees.
    """
    _profiled(run)
    events, seconds = _profiled(run)
    products = [event for event in events if re.search(PRODUCTS, event.name)]
    share = sum(map(_self_seconds, products)) / seconds if products else None
    allocations = [event for event in events if event.tag == _EventType.Allocation]
    allocations.sort(key=lambda event: event.start_time_ns)
    levels = list(accumulate((event.extra_fields.alloc_size for event in allocations), initial=0))
    return Footprint(seconds, share, max(levels) - levels[-1])


def live_tensor_bytes() -> int:
    """The memory of every CPU tensor that Python holds and of its gradient, with shared storage counted once."""
    gc.collect()
    tensors = [found for found in gc.get_objects() if type(found) in (torch.Tensor, torch.nn.Parameter)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    storages = (tensor.untyped_storage() for tensor in tensors if _is_plain(tensor))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _is_plain(tensor: torch.Tensor) -> bool:
    """torch.compile leaves functional tensors behind, which have no memory."""
    return tensor.is_cpu and tensor.layout == torch.strided and not torch._is_functional_tensor(tensor)


def _profiled(run: Callable[[], object]) -> tuple[list[Any], float]:
    """The profiler's raw events, since `events()` takes minutes to convert those of a whole epoch."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        start = time.perf_counter()
        run()
        seconds = time.perf_counter() - start
        gc.collect()  # What the run dropped must not count as left behind.
    return list(_with_descendants(profiler.profiler.kineto_results.experimental_event_tree())), seconds


def _with_descendants(events: Iterable[Any]) -> Iterator[Any]:
    for event in events:
        yield event
        yield from _with_descendants(event.children)


def _self_seconds(event: Any) -> float:
    return (event.duration_time_ns - sum(child.duration_time_ns for child in event.children)) / 1e9
