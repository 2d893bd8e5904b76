"""Timing mlmfast and its peers side by side: in one process, in turns, after checking that they agree."""

import functools
import gc
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks.footprint import footprint, live_tensor_bytes
from benchmarks.rehearsal import sized
from benchmarks.timing import graphed, matrix_rate, wall_seconds
from mlmfast.devices import autocast

# This tells a peer that computes something else from one that rounds differently. The tests hold the tight rule.
_DISAGREEMENT = 0.05
_GRAPH_REPEATS = sized(10, 1)
_ROUND_SECONDS = 0.05
_LEAST_CALLS_ON_A_CARD = sized(5, 1)
_LONG_RUN_SECONDS = 0.5  # Even allowing for the profiler's own time, such a run fills a round.


@dataclass(frozen=True)
class Setup:
    device: torch.device
    dtype: torch.dtype
    model: str
    batch: int
    length: int
    rounds: int
    peers: str  # a regular expression

    @property
    def precision(self) -> str:
        return "fp32" if self.dtype == torch.float32 else "bf16"

    def autocast(self) -> torch.autocast:
        return autocast(self.device, self.dtype)


def usual_shape(device: torch.device) -> tuple[int, int]:
    """The default batch size and length."""
    return sized((32, 512), (2, 32)) if device.type == "cuda" else (8, 128)


@dataclass
class Contender:
    run: Callable[[], Any]
    results: Callable[[], Sequence[Tensor]] | None = None  # must agree with the first contender's
    tokens: int | None = None  # if not the case's
    replays: bool = False  # a graph's memory is set aside once, so its peak cannot be seen
    times_itself: bool = False  # `run` returns its seconds
    compiles: bool = False  # on its first run, which the profiler had better not record


@dataclass(frozen=True)
class _WarmedUp:
    """A contender, and what its untimed runs showed."""

    contender: Contender
    results: list[Tensor]
    peak_bytes: int | None = None  # what it built, plus what one run needs
    products_share: float | None = None
    is_long: bool = False


def compare(
    benchmark: Any,
    setup: Setup,
    title: str,
    builders: Mapping[str, Callable[[], Contender]],
    *,
    tokens: int,
    flop: float | None = None,
    as_graphs: bool = False,
) -> None:
    """The first contender is ours. A peer that cannot be built or run is listed with the reason.

    With `as_graphs`, each is timed on a card as a CUDA graph, which leaves Python's time out for all alike.
    """
    rows: dict[str, dict[str, Any]] = {}
    timers: dict[str, Callable[[], float]] = {}
    expected = None
    for name, build in builders.items():
        try:
            warm = _warmed_up(build, setup.device)
            timers[name] = _timer(warm, setup.device, as_graph=as_graphs and setup.device.type == "cuda")
        except Exception as error:
            if not rows:
                raise
            rows[name] = {"absent": f"{type(error).__name__}: {str(error).strip().splitlines()[0][:120]}"}
            continue
        expected = expected or warm.results
        for result, wanted in zip(warm.results, expected, strict=False):
            difference = ((result - wanted).norm() / wanted.norm()).item()
            assert difference < _DISAGREEMENT, f"{name} disagrees with mlmfast by {difference:.3f}"
        rows[name] = {
            "tokens": warm.contender.tokens or tokens,
            "peak_bytes": warm.peak_bytes,
            "products_share": warm.products_share,
            "seconds": [],
        }

    ours, *peers = timers

    def take_turns(names: Sequence[str]) -> None:
        for name in names:
            rows[name]["seconds"].append(timers[name]())

    benchmark.pedantic(lambda: take_turns([ours]), setup=lambda: take_turns(peers), rounds=setup.rounds)
    for name in timers:
        row, scale = rows[name], rows[ours]["tokens"] / rows[name]["tokens"]
        ratios = [scale * theirs / own for theirs, own in zip(row["seconds"], rows[ours]["seconds"], strict=True)]
        row["median_seconds"] = statistics.median(row["seconds"])
        row["tokens_per_second"] = row["tokens"] / row["median_seconds"]
        row["ratio"] = {"median": statistics.median(ratios), "least": min(ratios), "most": max(ratios)}
        if flop is not None:
            row["share_of_matrix_rate"] = flop / row["median_seconds"] / matrix_rate(setup.device, setup.dtype)
    benchmark.extra_info.update(title=title, contenders=rows)


def _warmed_up(build: Callable[[], Contender], device: torch.device) -> _WarmedUp:
    bytes_before = _held_bytes(device)
    contender = build()
    results = [] if contender.results is None else [_copy(result) for result in contender.results()]
    if contender.times_itself:
        return _WarmedUp(contender, results)
    if device.type == "cuda":
        contender.run()
        contender.run()
        torch.cuda.reset_peak_memory_stats(device)
        contender.run()
        peak = None if contender.replays else torch.cuda.max_memory_allocated(device) - bytes_before
        return _WarmedUp(contender, results, peak)
    if contender.compiles:
        contender.run()
    measured = footprint(contender.run)
    kept_bytes = _held_bytes(device) - bytes_before - sum(result.nbytes for result in results)
    uses_torch = measured.extra_bytes > 0  # ONNX Runtime's memory cannot be seen, for one.
    peak = kept_bytes + measured.extra_bytes if uses_torch else None
    return _WarmedUp(contender, results, peak, measured.products_share, measured.seconds > _LONG_RUN_SECONDS)


def _copy(result: Tensor) -> Tensor:
    return result.detach().to("cpu", torch.float32, copy=True)


def _held_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return live_tensor_bytes()
    gc.collect()
    return torch.cuda.memory_allocated(device)


def _timer(warm: _WarmedUp, device: torch.device, as_graph: bool) -> Callable[[], float]:
    run = warm.contender.run
    if warm.contender.times_itself:
        return run
    if warm.is_long:
        return functools.partial(wall_seconds, run, device)
    call, calls = (graphed(run, _GRAPH_REPEATS), _GRAPH_REPEATS) if as_graph else (run, 1)
    # Several calls in a row let the host run ahead of a card, as it does in training.
    repeats = max(
        _LEAST_CALLS_ON_A_CARD if device.type == "cuda" else 1, round(_ROUND_SECONDS / wall_seconds(call, device))
    )
    timer = functools.partial(wall_seconds, call, device, repeats)
    return lambda run=run: timer() / calls  # The default keeps alive the tensors that a graph reads.


def forward_and_backward(function: Callable[..., Tensor], *inputs: Tensor, upstream: Tensor | None = None) -> Contender:
    """For an op. Its results are its output and its gradients."""

    def run() -> list[Tensor]:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        output = function(*leaves)
        return [output, *torch.autograd.grad(output, leaves, upstream)]

    return Contender(run, run)
