"""The steps of a replay: programs under autograd, and between them the calls that only torch can differentiate."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mlmfast.kernels.memory import in_memory
from mlmfast.ops.first_order import first_order
from mlmfast.ops.programs.source import Program
from mlmfast.recording.trace import Unrecordable

_size_of = attrgetter("nbytes")


class Replay(NamedTuple):
    """What the steps of one replay share. Each adds its outputs to the values, where later ones find them by place."""

    counts: tuple[int, ...]
    values: list[Any]
    modules: Sequence[nn.Module]


class ProgramStep(NamedTuple):
    places: list[int]  # of its inputs
    forward: Program  # gives its outputs, and then what the backward program reads
    backward: Callable[[], Program] | None  # made when first needed, since on a card that compiles kernels
    has_gradient: list[bool]  # for each output

    def run(self, replay: Replay) -> Sequence[Tensor]:
        inputs = map(replay.values.__getitem__, self.places)
        if self.backward is None:
            return self.forward(replay.counts, *inputs)
        return _UnderAutograd.apply(self, replay.counts, *inputs)


class _UnderAutograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: ProgramStep, counts: tuple[int, ...], *inputs: Tensor) -> Any:
        results = step.forward(counts, *inputs)
        outputs, saved = results[: len(step.has_gradient)], results[len(step.has_gradient) :]
        ctx.save_for_backward(*saved)
        ctx.step, ctx.counts, ctx.saved_sizes = step, counts, list(map(_size_of, saved))
        if not all(step.has_gradient):
            ctx.mark_non_differentiable(*[own for own, has in zip(outputs, step.has_gradient, strict=True) if not has])
            ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    @first_order
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        saved = ctx.saved_tensors
        if list(map(_size_of, saved)) != ctx.saved_sizes:  # The program would read past their ends.
            raise RuntimeError("a weight changed its dtype or its shape between the forward and the backward pass")
        given = [own for own, has in zip(upstream, ctx.step.has_gradient, strict=True) if has]
        return None, None, *ctx.step.backward()(ctx.counts, *given, *saved)


class ValueAt(NamedTuple):
    place: int


class ModuleAt(NamedTuple):
    place: int


class TorchStep(NamedTuple):
    function: Callable[..., Tensor]
    args: list[Any]  # each a `ValueAt`, a `ModuleAt` or itself
    width: int
    dtype: torch.dtype

    @property
    def places(self) -> list[int]:
        return [arg.place for arg in self.args if type(arg) is ValueAt]

    def run(self, replay: Replay) -> Sequence[Tensor]:
        args = [_found_in(replay, arg) for arg in self.args]
        result = self.function(*args)
        first = next(arg for arg in args if isinstance(arg, Tensor))
        if result.shape != (first.shape[0], self.width) or result.device != first.device or type(result) is not Tensor:
            raise Unrecordable("a module's result is not the matrix that it announced")
        return [in_memory(result).to(self.dtype).contiguous()]


def _found_in(replay: Replay, arg: Any) -> Any:
    if type(arg) is ValueAt:
        return replay.values[arg.place]
    return replay.modules[arg.place] if type(arg) is ModuleAt else arg


class Step(NamedTuple):
    run: Callable[[Replay], Sequence[Tensor]]
    releases: list[int]  # the values that an earlier step made, and no later one reads


def with_releases(steps: Sequence[ProgramStep | TorchStep], given_count: int, kept: Sequence[int | None]) -> list[Step]:
    last_reader = {place: number for number, step in enumerate(steps) for place in step.places}
    released = [place for place in last_reader if place >= given_count and place not in kept]
    return [
        Step(step.run, [place for place in released if last_reader[place] == number])
        for number, step in enumerate(steps)
    ]


def run_steps(steps: Sequence[Step], replay: Replay) -> None:
    values = replay.values
    for run, releases in steps:
        values += run(replay)
        for place in releases:
            values[place] = None
