"""Running steps under autograd: as many as possible in one Function, since each Function costs the host time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlmfast.kernels.interface import Kernels
from mlmfast.ops.first_order import first_order
from mlmfast.ops.steps.flow import Flow, Link, Step, StepContext, Tensors
from mlmfast.ops.steps.projection import with_compute_copies
from mlmfast.ops.steps.stream_copy import StreamCopy

# Work that only torch can differentiate, such as an adapter or an activation that no kernel has. It ends a Function.
TorchStep = Callable[[Flow], Flow]
_BEFORE_RESULTS = 2  # A flat flow is its stream, its inputs, and then its results.


class _Plan(NamedTuple):
    kernels: Kernels
    dtype: torch.dtype
    steps: list[Step]
    bounds: list[int]  # Step i's tensors are those from bounds[i] to bounds[i + 1], after the flat flow.


def run_steps(
    kernels: Kernels,
    dtype: torch.dtype,
    flow: Flow,
    steps: Sequence[Link | TorchStep],
    stream_copy: StreamCopy | None = None,
) -> Flow:
    """Products are made in `dtype`. `stream_copy` carries the stream's copy in from earlier steps, and on to later."""
    links: list[Link] = []
    for step in steps:
        if isinstance(step, Link):
            links.append(step)
        else:
            flow = _run_links(kernels, dtype, flow, links, stream_copy)
            if stream_copy is not None:
                stream_copy.forget()  # This step may call a user's module, which could change the stream.
            flow, links = step(flow), []
    return _run_links(kernels, dtype, flow, links, stream_copy)


def _run_links(
    kernels: Kernels, dtype: torch.dtype, flow: Flow, links: list[Link], stream_copy: StreamCopy | None
) -> Flow:
    if not links:
        return flow
    flat = list(_flattened(flow))
    if not torch.is_grad_enabled():
        return _forward(StepContext(kernels, dtype, False, flat, _or_new(stream_copy)), flow, links)[0]
    bounds = [len(flat)]
    for link in links:
        flat.extend(link.tensors)
        bounds.append(len(flat))
    plan = _Plan(kernels, dtype, [link.step for link in links], bounds)
    return _flow_of(_Chain.apply(plan, stream_copy, *flat))


def _or_new(stream_copy: StreamCopy | None) -> StreamCopy:
    return StreamCopy() if stream_copy is None else stream_copy


def _flattened(flow: Flow) -> tuple[Tensor | None, ...]:
    return flow.stream, flow.inputs, *flow.results


def _flow_of(flat: Sequence[Any]) -> Flow:
    return Flow(flat[0], flat[1], tuple(flat[_BEFORE_RESULTS:]))


def _forward(run: StepContext, flow: Flow, links: list[Link]) -> tuple[Flow, list[Tensors]]:
    saved_by_step = []
    for step, tensors in with_compute_copies(run, links):
        flow, saved = step.forward(run, flow, tensors)
        if run.save:
            saved_by_step.append(saved)
    return flow, saved_by_step


class _Chain(torch.autograd.Function):
    """Autograd sees only tensors that are arguments of their own, so everything is flat at this boundary."""

    @staticmethod
    def forward(ctx: Any, plan: _Plan, stream_copy: StreamCopy | None, *flat: Tensor | None) -> Any:
        """`stream_copy` is no part of the plan, which the graph keeps alive."""
        given, bounds = flat[: plan.bounds[0]], plan.bounds
        links = [Link(step, flat[bounds[place] : bounds[place + 1]]) for place, step in enumerate(plan.steps)]
        run = StepContext(plan.kernels, plan.dtype, True, given, _or_new(stream_copy))
        flow, saved_by_step = _forward(run, _flow_of(given), links)
        ctx.save_for_backward(*[tensor for saved in saved_by_step for tensor in saved])
        ctx.plan, ctx.saved_counts = plan, [len(saved) for saved in saved_by_step]
        return _flattened(flow)

    @staticmethod
    @first_order
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        plan: _Plan = ctx.plan
        run, grad = StepContext(plan.kernels, plan.dtype, False, upstream, StreamCopy()), _flow_of(upstream)
        all_saved, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        gradients: list[Tensor | None] = []
        saved_end = len(all_saved)
        for place in reversed(range(len(plan.steps))):
            saved_start = saved_end - ctx.saved_counts[place]
            trained = needed[plan.bounds[place] : plan.bounds[place + 1]]
            grad, grad_tensors = plan.steps[place].backward(run, grad, all_saved[saved_start:saved_end], trained)
            gradients, saved_end = [*grad_tensors, *gradients], saved_start
        gradients = [*_flattened(grad), *gradients]
        wanted = [gradient if is_needed else None for gradient, is_needed in zip(gradients, needed, strict=True)]
        return None, None, *wanted
