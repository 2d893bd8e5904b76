"""Timing mlmfast and its peers side by side: in one process, in turns, after checking that they agree."""

import functools
import gc
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks.timing import graphed, matrix_rate, wall_seconds
from mlmfast.devices import autocast

# This tells a peer that computes something else from one that rounds differently. The tests hold the tight rule.
_DISAGREEMENT = 0.05
_GRAPH_REPEATS = 10
_ROUND_SECONDS = 0.05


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


@dataclass
class Contender:
    run: Callable[[], Any]
    results: Callable[[], Sequence[Tensor]] | None = None  # must agree with the first contender's
    tokens: int | None = None  # if not the case's
    replays: bool = False  # a graph's memory is set aside once, so its peak cannot be seen
    times_itself: bool = False  # `run` returns its seconds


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
            contender, results, peak = _warmed_up(build, setup.device)
            as_graph = as_graphs and setup.device.type == "cuda"
            timers[name] = contender.run if contender.times_itself else _timer(contender.run, setup.device, as_graph)
        except Exception as error:
            if not rows:
                raise
            rows[name] = {"absent": f"{type(error).__name__}: {str(error).strip().splitlines()[0][:120]}"}
            continue
        expected = expected or results
        for result, wanted in zip(results, expected, strict=False):
            difference = ((result - wanted).norm() / wanted.norm()).item()
            assert difference < _DISAGREEMENT, f"{name} disagrees with mlmfast by {difference:.3f}"
        rows[name] = {"tokens": contender.tokens or tokens, "peak_bytes": peak, "seconds": []}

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


def _warmed_up(build: Callable[[], Contender], device: torch.device) -> tuple[Contender, list[Tensor], int | None]:
    """The contender, its results, and its peak memory on a card: what it built, plus what one run needs."""
    gc.collect()
    on_card = device.type == "cuda"
    before = torch.cuda.memory_allocated(device) if on_card else 0
    contender = build()
    results = [] if contender.results is None else [result.detach().float().cpu() for result in contender.results()]
    if contender.times_itself:
        return contender, results, None
    contender.run()
    if not on_card:
        return contender, results, None
    contender.run()
    torch.cuda.reset_peak_memory_stats(device)
    contender.run()
    return contender, results, None if contender.replays else torch.cuda.max_memory_allocated(device) - before


def _timer(run: Callable[[], object], device: torch.device, as_graph: bool) -> Callable[[], float]:
    call, calls = (graphed(run, _GRAPH_REPEATS), _GRAPH_REPEATS) if as_graph else (run, 1)
    # Several calls in a row let the host run ahead of a card, as it does in training.
    repeats = max(5 if device.type == "cuda" else 1, round(_ROUND_SECONDS / wall_seconds(call, device)))
    timer = functools.partial(wall_seconds, call, device, repeats)
    return lambda run=run: timer() / calls  # The default keeps alive the tensors that a graph reads.


def forward_and_backward(function: Callable[..., Tensor], *inputs: Tensor, upstream: Tensor | None = None) -> Contender:
    """For an op. Its results are its output and its gradients."""

    def run() -> list[Tensor]:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        output = function(*leaves)
        return [output, *torch.autograd.grad(output, leaves, upstream)]

    return Contender(run, run)
