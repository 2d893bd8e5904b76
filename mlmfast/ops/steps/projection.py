"""How a matrix product is made, forwards and backwards: from which copies of the weights, and into what."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mlmfast.kernels.interface import Kernels
from mlmfast.kernels.memory import cast
from mlmfast.kernels.products import add_product_, product
from mlmfast.ops.steps.flow import Flow, Link, StepContext, Tensors, present


class Projection(NamedTuple):
    """values @ weight.T + bias, as one product, for one linear layer or several that are joined along their rows.

    Its tensors are the layers' weights and then any biases. Its forward pass gets one copy of each kind in their place.
    """

    widths: list[int]  # of each layer's result
    parameter_dtype: torch.dtype
    is_trained: bool
    reads_stream: bool
    passes_inputs_on: bool  # to another product
    adds_to_stream: bool  # or else it gives a result
    input_needs_gradient: bool

    def forward(self, run: StepContext, flow: Flow, tensors: Tensors) -> tuple[Flow, Tensors]:
        weight, bias = present(tensors[0]), tensors[1]
        values = run.stream_copy.cast(present(flow.stream if self.reads_stream else flow.inputs), run.dtype)
        saved = (values if self.is_trained else None, weight)
        if self.adds_to_stream:
            total = run.own(present(flow.stream)) if bias is None else present(flow.stream) + bias
            return Flow(add_product_(total, values, weight.T)), saved
        inputs = flow.inputs if self.passes_inputs_on else None
        return Flow(flow.stream, inputs, (product(values, weight.T, bias), *flow.results)), saved

    def backward(self, run: StepContext, grad: Flow, saved: Tensors, trained: Sequence[bool]) -> tuple[Flow, Tensors]:
        values, weight = saved[0], present(saved[1])
        grad_result = cast(present(grad.stream) if self.adds_to_stream else grad.results[0], run.dtype)
        layers = len(self.widths)
        grad_weights: Tensors = [None] * layers
        grad_biases: Tensors = [None] * (len(trained) - layers)
        if any(trained[:layers]):  # Summed in fp32, and written once, in the parameters' dtype.
            grad_weights = self._by_layer(product(grad_result.T, present(values), None, self.parameter_dtype))
        if any(trained[layers:]):
            grad_biases = self._by_layer(run.kernels.column_sum(grad_result))

        grad_stream, grad_inputs = grad.stream, grad.inputs
        if self.input_needs_gradient and self.reads_stream:
            grad_stream = _with_product(run, grad_stream, grad_result, weight)
        elif self.input_needs_gradient:
            grad_inputs = _with_product(run, grad_inputs, grad_result, weight)
        return Flow(grad_stream, grad_inputs, grad.results[1:]), [*grad_weights, *grad_biases]

    def _by_layer(self, joined: Tensor) -> Tensors:
        return [joined] if len(self.widths) == 1 else joined.split_with_sizes(self.widths)


def _with_product(run: StepContext, total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """total + left @ right. The sum is taken inside the product, which saves a pass over memory."""
    if total is None:
        return product(left, right)
    if total.dtype != left.dtype:  # A product can be added only to its own dtype or to fp32.
        total = cast(total, torch.float32)
    return add_product_(run.own(total), left, right)


def projection(
    weights: list[Tensor],
    biases: list[Tensor],
    *,
    reads_stream: bool = False,
    passes_inputs_on: bool = False,
    adds_to_stream: bool = False,
    input_needs_gradient: bool = True,
) -> Link:
    """There is a bias for every weight, or none at all."""
    widths = [weight.shape[0] for weight in weights]
    is_trained = any([weight.requires_grad for weight in weights])  # noqa: C419 (a generator takes twice as long)
    step = Projection(
        widths, weights[0].dtype, is_trained, reads_stream, passes_inputs_on, adds_to_stream, input_needs_gradient
    )
    return Link(step, weights + biases)


def is_worth_joining(kernels: Kernels, weights: list[Tensor], dtype: torch.dtype) -> bool:
    """Joining copies the weights, which costs nothing more if they need a cast anyway."""
    return kernels.JOINS_WEIGHTS or weights[0].dtype != dtype


def with_compute_copies(run: StepContext, links: list[Link]) -> list[Link]:
    """The links, with each projection's tensors replaced by one weight and one bias (or None) in the products' dtype.

    One launch makes all the copies, and a tensor that needs none gets none. They are made anew at each call: a fused
    optimiser, or an edit through `.data`, leaves no trace that a cache could see.
    """
    ready: list[Link] = []
    sources: list[Tensor] = []
    counts: list[int] = []
    places: list[tuple[list[Tensor | None], int]] = []
    for link in links:
        if isinstance(link.step, Projection):
            layers = len(link.step.widths)
            weight_and_bias: list[Tensor | None] = [None, None]
            for place, group in enumerate((link.tensors[:layers], link.tensors[layers:])):
                if len(group) == 1 and present(group[0]).dtype == run.dtype:
                    weight_and_bias[place] = group[0]
                elif group:
                    sources += [present(tensor) for tensor in group]
                    counts.append(layers)
                    places.append((weight_and_bias, place))
            link = Link(link.step, weight_and_bias)
        ready.append(link)
    if sources:
        copies = run.kernels.cast_and_join(sources, counts=counts, dtype=run.dtype)
        for (weight_and_bias, place), copy in zip(places, copies, strict=True):
            weight_and_bias[place] = copy
    return ready
