"""A whole post-norm encoder layer as one autograd Function: cuBLAS products with one Triton kernel between each.

One Function, and not one for each kernel, roughly halves the host's time. It also lets the residual's gradient
join inside a product, and Q, K and V share one product in each direction.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlmfast.kernels.attention_backward import attention_backward
from mlmfast.kernels.attention_forward import attention_forward
from mlmfast.kernels.gelu import bias_gelu, bias_gelu_backward
from mlmfast.kernels.layer_norm import norm_backward, residual_norm
from mlmfast.kernels.products import add_product_, cast_and_join, product
from mlmfast.kernels.rows import column_sum, gather_rows
from mlmfast.ops.arguments import LayerPlan, LayerWeights
from mlmfast.ops.first_order import first_order


class _ComputeWeights(NamedTuple):
    qkv: Tensor
    qkv_bias: Tensor
    out: Tensor
    up: Tensor
    down: Tensor


def _compute_weights(weights: LayerWeights, dtype: torch.dtype) -> _ComputeWeights:
    """Made anew at each call: a fused optimiser, or an edit through `.data`, leaves no trace that a cache could see."""
    joined, others = list(weights[:6]), [weights.out, weights.up, weights.down]
    if weights.out.dtype == weights.up.dtype == weights.down.dtype == dtype:
        return _ComputeWeights(*cast_and_join(joined, [3, 3], dtype), *others)
    return _ComputeWeights(*cast_and_join(joined + others, [3, 3, 1, 1, 1], dtype))


def _heads(projected: Tensor, parts: int, head_dim: int) -> tuple[Tensor, ...]:
    return projected.view(projected.shape[0], parts, -1, head_dim).unbind(1)


def _forward(hidden: Tensor, plan: LayerPlan, weights: LayerWeights, save: bool) -> tuple[Tensor, list[Tensor]]:
    compute = _compute_weights(weights, hidden.dtype)
    if plan.kept_rows is None:
        own = hidden
        q, k, v = _heads(product(hidden, compute.qkv.T, compute.qkv_bias), 3, plan.head_dim)
    else:
        width = weights.query.shape[0]
        own = gather_rows(hidden, plan.kept_rows.sources, hidden.dtype)
        (q,) = _heads(product(own, compute.qkv[:width].T, compute.qkv_bias[:width]), 1, plan.head_dim)
        k, v = _heads(product(hidden, compute.qkv[width:].T, compute.qkv_bias[width:]), 2, plan.head_dim)
    context, log_sum_exp = attention_forward(q, k, v, *plan.sequences, plan.scale, *plan.attention_dropout)
    middle, *first_norm = residual_norm(
        product(context.flatten(1), compute.out.T),
        *(weights.out_bias, own, weights.first_gain, weights.first_shift, plan.first_eps, *plan.first_dropout, save),
    )
    expanded = product(middle, compute.up.T)
    activated = bias_gelu(expanded, weights.up_bias, plan.tanh)
    output, *second_norm = residual_norm(
        product(activated, compute.down.T),
        *(weights.down_bias, middle, weights.second_gain, weights.second_shift, plan.second_eps),
        *(*plan.second_dropout, save),
    )
    return output, [
        *(
            hidden,
            own,
            middle,
            expanded,
            activated,
            weights.up_bias,
            compute.qkv,
            compute.out,
            compute.up,
            compute.down,
        ),
        *(context, log_sum_exp, q, k, v, *first_norm, weights.first_gain, *second_norm, weights.second_gain),
    ]


class _FusedLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, plan: LayerPlan, *weights: Tensor) -> Tensor:
        output, saved = _forward(hidden, plan, LayerWeights(*weights), save=True)
        ctx.save_for_backward(*saved)
        ctx.plan, ctx.weight_dtype = plan, weights[0].dtype
        return output

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> Any:
        hidden, own, middle, expanded, activated, up_bias, qkv, out, up, down, *rest = ctx.saved_tensors
        context, log_sum_exp, q, k, v = rest[:5]
        first_norm, second_norm = (rest[5], rest[6], rest[7]), (rest[8], rest[9], rest[10])
        plan: LayerPlan = ctx.plan
        trained = LayerWeights(*ctx.needs_input_grad[2:])

        def weight_gradient(needed: Any, grad_output: Tensor, values: Tensor) -> Tensor | None:
            return product(grad_output.T, values, None, ctx.weight_dtype) if needed else None

        # Without dropout, a norm's two input gradients are one tensor. It is added to only after its last use.
        second_sums, *gradients = norm_backward(upstream, False, *second_norm, *plan.second_dropout)
        grad_down = weight_gradient(trained.down, gradients[-1], activated)
        grad_expanded, grad_up_bias = bias_gelu_backward(product(gradients[-1], down), expanded, up_bias, plan.tanh)
        grad_up = weight_gradient(trained.up, grad_expanded, middle)
        grad_middle = add_product_(gradients[0], grad_expanded, up)
        del grad_expanded

        first_sums, *gradients = norm_backward(grad_middle, False, *first_norm, *plan.first_dropout)
        grad_out = weight_gradient(trained.out, gradients[-1], context.flatten(1))
        grad_context = product(gradients[-1], out).view(context.shape)
        projections = attention_backward(
            grad_context,
            plan.kept_rows is None,
            *(context, log_sum_exp, q, k, v, *plan.sequences, plan.scale, *plan.attention_dropout),
        )

        # Either one product made Q, K and V, or one made the kept rows' Q and another made all rows' K and V.
        grad_hidden, width = gradients[0], out.shape[1]
        grad_weights: list[Tensor | None] = []
        grad_biases: list[Tensor | None] = []
        for projection, values in zip(projections, (own, hidden), strict=False):
            first, parts = len(grad_weights), projection.shape[1]
            projection = projection.flatten(1)
            joined = weight_gradient(any(trained[first : first + parts]), projection, values)
            grad_weights += [None] * parts if joined is None else joined.chunk(parts)
            biases_trained = any(trained[3 + first : 3 + first + parts])
            grad_biases += column_sum(projection).chunk(parts) if biases_trained else [None] * parts
            if ctx.needs_input_grad[0]:
                if first and plan.kept_rows is not None:
                    grad_hidden = gather_rows(grad_hidden, plan.kept_rows.inverse, grad_hidden.dtype)
                matrix = qkv if parts == 3 else qkv[first * width : (first + parts) * width]
                grad_hidden = add_product_(grad_hidden, projection, matrix)
        return (
            grad_hidden if ctx.needs_input_grad[0] else None,
            None,
            *(*grad_weights, *grad_biases, grad_out, grad_up, grad_down, grad_up_bias),
            *(*first_sums.unbind(), *second_sums.unbind()),
        )


def fused_layer(hidden: Tensor, plan: LayerPlan, weights: LayerWeights) -> Tensor:
    """[rows, width] in the compute dtype, in and out. With `plan.kept_rows`, only those rows come out."""
    if torch.is_grad_enabled():
        return _FusedLayer.apply(hidden, plan, *weights)
    return _forward(hidden, plan, weights, save=False)[0]
