"""Single ops under autograd, for the heads and the public ops. Each is one of the steps that the layers are made of."""

from typing import Any

import torch
from torch import Tensor

from mlmfast.kernels.interface import NO_DISTANCES, NO_DROPOUT, Distances, Dropout, Heads, Kernels, Norm, Sequences
from mlmfast.ops.first_order import first_order
from mlmfast.ops.steps.activations import Activate
from mlmfast.ops.steps.attention import Attend, HeadShape
from mlmfast.ops.steps.chain import run_steps
from mlmfast.ops.steps.flow import Flow, Link, present
from mlmfast.ops.steps.norms import add_and_normalize
from mlmfast.ops.steps.projection import projection
from mlmfast.ops.steps.rows import RowMap


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, kernels: Kernels, rows: RowMap, dtype: torch.dtype) -> Tensor:
        ctx.kernels, ctx.inverse, ctx.dtype = kernels, rows.inverse, values.dtype
        return kernels.gather_rows(values, index=rows.sources, dtype=dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> Any:
        kernels: Kernels = ctx.kernels
        return kernels.gather_rows(upstream, index=ctx.inverse, dtype=ctx.dtype), None, None, None


def gather(kernels: Kernels, values: Tensor, rows: RowMap, dtype: torch.dtype) -> Tensor:
    return _Gather.apply(values, kernels, rows, dtype)


def linear(kernels: Kernels, values: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """values @ weight.T + bias, in `dtype`."""
    link = projection([weight], [] if bias is None else [bias], input_needs_gradient=values.requires_grad)
    return run_steps(kernels, dtype, Flow(inputs=values), [link]).results[0]


def residual_norm(
    kernels: Kernels,
    values: Tensor,
    norm: Norm,
    *,
    bias: Tensor | None = None,
    dropout: Dropout = NO_DROPOUT,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """norm(dropout(values + bias) + residual), by default in the gain's dtype."""
    link = add_and_normalize(norm, bias, dropout, dtype or norm.gain.dtype)
    return present(run_steps(kernels, values.dtype, Flow(residual, None, (values,)), [link]).stream)


def bias_activation(kernels: Kernels, values: Tensor, bias: Tensor | None, function: str) -> Tensor:
    return present(
        run_steps(kernels, values.dtype, Flow(results=(values,)), [Link(Activate(function), (bias,))]).inputs
    )


def attention(
    kernels: Kernels,
    heads: Heads,
    sequences: Sequences,
    scale: float,
    dropout: Dropout,
    distances: Distances = NO_DISTANCES,
) -> Tensor:
    q, k, v = heads
    link = Link(Attend(HeadShape(q.shape[2], q.shape[1] // k.shape[1]), sequences, scale, dropout), distances)
    flow = run_steps(kernels, q.dtype, Flow(results=(q.flatten(1), k.flatten(1), v.flatten(1))), [link])
    return present(flow.inputs).view(q.shape)
