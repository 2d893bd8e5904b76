"""A whole pre-norm layer (ModernBERT's) as one autograd Function. The residual stream stays in fp32."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mlmfast.kernels.attention_backward import attention_backward
from mlmfast.kernels.attention_forward import attention_forward
from mlmfast.kernels.gated_gelu import gated_gelu, gated_gelu_backward
from mlmfast.kernels.layer_norm import pre_norm, pre_norm_backward
from mlmfast.kernels.products import add_product_, cast_and_join, product
from mlmfast.kernels.rotary import rotate_
from mlmfast.kernels.rows import gather_rows
from mlmfast.ops.arguments import LayerPlan, PreNormWeights, Rotation, RowMap
from mlmfast.ops.first_order import first_order


def _kept(values: Tensor, rows: RowMap | None) -> Tensor:
    return values if rows is None else gather_rows(values, rows.sources, values.dtype)


def _spread(gradient: Tensor, rows: RowMap | None) -> Tensor:
    return gradient if rows is None else gather_rows(gradient, rows.inverse, gradient.dtype)


def _compute_weights(weights: PreNormWeights, dtype: torch.dtype) -> list[Tensor]:
    matrices = [weights.qkv, weights.out, weights.up, weights.down]
    return matrices if all(own.dtype == dtype for own in matrices) else cast_and_join(matrices, [1] * 4, dtype)


def _forward(
    stream: Tensor, plan: LayerPlan, rotation: Rotation, dtype: torch.dtype, weights: PreNormWeights, save: bool
) -> tuple[Tensor, list[Any]]:
    matrices = qkv, out, up, down = _compute_weights(weights, dtype)
    first_saved: Sequence[Tensor | None]
    if weights.first_gain is None:  # The first layer follows the embeddings' own norm.
        first, first_saved = stream.to(dtype), [None, None]
    else:
        first, *first_saved = pre_norm(
            stream, None, None, weights.first_gain, None, plan.first_eps, None, 0, 0.0, dtype, save
        )
    projected = product(first, qkv.T).view(first.shape[0], 3, -1, plan.head_dim)
    rotate_(projected, *rotation, False)
    q, k, v = projected.unbind(1)
    query_rows, context_rows = plan.selections
    if query_rows is not None:
        q = _kept(q.flatten(1), query_rows).unflatten(1, q.shape[1:])
    context, log_sum_exp = attention_forward(q, k, v, *plan.sequences, plan.scale, *plan.attention_dropout)
    attended, stream = _kept(context.flatten(1), context_rows), _kept(stream, plan.kept_rows)
    second, *second_saved, stream = pre_norm(
        product(attended, out.T),
        None,
        stream,
        weights.second_gain,
        None,
        plan.second_eps,
        *plan.first_dropout,
        dtype,
        save,
    )
    expanded = product(second, up.T)
    activated = gated_gelu(expanded, plan.tanh, *plan.second_dropout)
    # The product adds to the stream itself, which nothing has saved.
    return add_product_(stream, activated, down.T), [
        *(first, attended, second, expanded, activated, *matrices, context, log_sum_exp, q, k, v),
        *(*first_saved, weights.first_gain, *second_saved, weights.second_gain),
    ]


class _FusedPreNormLayer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stream: Tensor, plan: LayerPlan, rotation: Rotation, dtype: torch.dtype, *weights: Any
    ) -> Tensor:
        output, saved = _forward(stream, plan, rotation, dtype, PreNormWeights(*weights), save=True)
        ctx.save_for_backward(*saved)
        ctx.plan, ctx.rotation, ctx.weight_dtype = plan, rotation, weights[0].dtype
        return output

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> Any:
        first, attended, second, expanded, activated, qkv, out, up, down, context, *rest = ctx.saved_tensors
        log_sum_exp, q, k, v = rest[:4]
        first_norm, second_norm = (rest[4], rest[5], rest[6]), (rest[7], rest[8], rest[9])
        rotation: Rotation = ctx.rotation
        plan: LayerPlan = ctx.plan
        (query_rows, context_rows), trained = plan.selections, PreNormWeights(*ctx.needs_input_grad[4:])

        def weight_gradient(needed: Any, grad_output: Tensor, values: Tensor) -> Tensor | None:
            return product(grad_output.T, values, None, ctx.weight_dtype) if needed else None

        narrow = upstream.to(first.dtype)
        grad_down = weight_gradient(trained.down, narrow, activated)
        grad_expanded = gated_gelu_backward(product(narrow, down), expanded, plan.tanh, *plan.second_dropout)
        grad_up = weight_gradient(trained.up, grad_expanded, second)
        second_sums, grad_stream, narrow = pre_norm_backward(
            product(grad_expanded, up), upstream, True, *second_norm, *plan.first_dropout
        )
        del grad_expanded
        grad_out = weight_gradient(trained.out, narrow, attended)
        grad_context = _spread(product(narrow, out), context_rows).view(context.shape)
        grad_projected, *grad_kv = attention_backward(
            grad_context,
            query_rows is None,
            *(context, log_sum_exp, q, k, v, *plan.sequences, plan.scale, *plan.attention_dropout),
        )
        if query_rows is not None:
            grad_q = _spread(grad_projected.flatten(1), query_rows).unflatten(1, grad_projected.shape[1:])
            grad_projected = torch.cat([grad_q, *grad_kv], dim=1)
        rotate_(grad_projected, *rotation, True)
        grad_projected = grad_projected.flatten(1)
        grad_qkv = weight_gradient(trained.qkv, grad_projected, first)

        grad_stream, grad_first_gain = _spread(grad_stream, plan.kept_rows), None
        if first_norm[2] is None:
            grad_stream = add_product_(grad_stream, grad_projected, qkv)
        else:
            first_sums, grad_stream = pre_norm_backward(
                product(grad_projected, qkv), grad_stream, False, *first_norm, None, 0, 0.0
            )
            grad_first_gain = first_sums[0]
        return grad_stream, None, None, None, grad_qkv, grad_out, grad_up, grad_down, grad_first_gain, second_sums[0]


def fused_pre_norm_layer(
    stream: Tensor, plan: LayerPlan, rotation: Rotation, dtype: torch.dtype, weights: PreNormWeights
) -> Tensor:
    """[rows, width] in, and out in fp32. Products run in `dtype`. With `plan.kept_rows`, only those rows come out."""
    if torch.is_grad_enabled():
        return _FusedPreNormLayer.apply(stream, plan, rotation, dtype, *weights)
    return _forward(stream, plan, rotation, dtype, weights, save=False)[0]
