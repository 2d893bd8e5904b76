"""A whole post-norm encoder layer (BERT's) as one autograd Function: products with one kernel between each two.

    middle = LayerNorm(hidden + dropout(out(attention(query(hidden), key(hidden), value(hidden)))))
    output = LayerNorm(middle + dropout(down(GELU(up(middle)))))

One Function, and not one for each kernel, roughly halves the host's time. It also lets the residual's gradient
join inside a product, and Q, K and V can share one product in each direction. The biases of `out`, `up` and `down` are
added by the kernel that follows each product.

The residual stream (hidden, middle and output) keeps the dtype in which it arrives. Where that is wider than the
products' dtype, each half casts its input.
"""

from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from mlmfast.kernels.interface import Attended, Dropout, Heads, Kernels, Norm, NormState
from mlmfast.kernels.memory import cast
from mlmfast.ops.arguments import LayerPlan
from mlmfast.ops.first_order import first_order
from mlmfast.ops.projection import HeadProjections, Projection, compute_copies

Each = TypeVar("Each")  # for each parameter: itself, whether it is trained, or its gradient


class AttentionWeights(NamedTuple, Generic[Each]):
    query: Each
    key: Each
    value: Each
    query_bias: Each
    key_bias: Each
    value_bias: Each
    out: Each
    out_bias: Each
    gain: Each
    shift: Each


class FeedForwardWeights(NamedTuple, Generic[Each]):
    up: Each
    up_bias: Each
    down: Each
    down_bias: Each
    gain: Each
    shift: Each


class _AttentionSaved(NamedTuple):
    inputs: Tensor
    query_inputs: Tensor  # the kept rows of the inputs
    q: Tensor
    k: Tensor
    v: Tensor
    context: Tensor
    log_sum_exp: Tensor
    out_weight: Tensor
    normalized: Tensor
    inverse_deviation: Tensor
    gain: Tensor
    qkv_weight: Tensor  # the three joined, or else the query's, with the next two
    key_weight: Tensor | None = None
    value_weight: Tensor | None = None


class _FeedForwardSaved(NamedTuple):
    inputs: Tensor
    up_weight: Tensor
    up_bias: Tensor
    expanded: Tensor
    activated: Tensor
    down_weight: Tensor
    normalized: Tensor
    inverse_deviation: Tensor
    gain: Tensor


_ATTENTION_WEIGHTS, _ATTENTION_SAVED = len(AttentionWeights._fields), len(_AttentionSaved._fields)


def _attention_half(
    kernels: Kernels,
    hidden: Tensor,
    plan: LayerPlan,
    weights: AttentionWeights[Tensor],
    qkv: HeadProjections,
    out: Projection,
    save: bool,
) -> tuple[Tensor, _AttentionSaved | None]:
    inputs = cast(hidden, out.weight.dtype)
    if plan.kept_rows is None:
        residual, query_inputs = hidden, inputs
        q, k, v = qkv.forward(inputs, plan.head_dim)
    else:  # Only the kept rows ask, but every row gives a key and a value.
        residual = kernels.gather_rows(hidden, index=plan.kept_rows.sources, dtype=hidden.dtype)
        query_inputs = cast(residual, inputs.dtype)
        query, key_value = qkv.split()
        (q,) = query.forward(query_inputs, plan.head_dim)
        k, v = key_value.forward(inputs, plan.head_dim)
    context, log_sum_exp = kernels.attention(
        Heads(q, k, v), sequences=plan.sequences, scale=plan.scale, dropout=plan.attention_dropout
    )
    middle, state, _ = kernels.residual_norm(
        out.forward(context.flatten(1)),
        bias=weights.out_bias,
        dropout=plan.first_dropout,
        residual=residual,
        norm=Norm(weights.gain, weights.shift, plan.first_eps),
        dtype=hidden.dtype,
        keep_total=False,
        save=save,
    )
    if state is None:
        return middle, None
    return middle, _AttentionSaved(
        inputs,
        query_inputs,
        q,
        k,
        v,
        context,
        log_sum_exp,
        out.weight,
        state.normalized,
        state.inverse_deviation,
        weights.gain,
        *[projection.weight for projection in qkv.products],
    )


def _feed_forward_half(
    kernels: Kernels,
    middle: Tensor,
    plan: LayerPlan,
    weights: FeedForwardWeights[Tensor],
    up: Projection,
    down: Projection,
    save: bool,
) -> tuple[Tensor, _FeedForwardSaved | None]:
    inputs = cast(middle, up.weight.dtype)
    expanded = up.forward(inputs)
    activated = kernels.bias_gelu(expanded, bias=weights.up_bias, tanh=plan.tanh)
    output, state, _ = kernels.residual_norm(
        down.forward(activated),
        bias=weights.down_bias,
        dropout=plan.second_dropout,
        residual=middle,
        norm=Norm(weights.gain, weights.shift, plan.second_eps),
        dtype=middle.dtype,
        keep_total=False,
        save=save,
    )
    if state is None:
        return output, None
    return output, _FeedForwardSaved(
        inputs,
        up.weight,
        weights.up_bias,
        expanded,
        activated,
        down.weight,
        state.normalized,
        state.inverse_deviation,
        weights.gain,
    )


def _forward(
    kernels: Kernels,
    hidden: Tensor,
    plan: LayerPlan,
    dtype: torch.dtype,
    attention: AttentionWeights[Tensor],
    feed_forward: FeedForwardWeights[Tensor],
    save: bool,
) -> tuple[Tensor, _AttentionSaved | None, _FeedForwardSaved | None]:
    weights = [attention.query, attention.key, attention.value]
    biases = [attention.query_bias, attention.key_bias, attention.value_bias]
    others = [[attention.out], [feed_forward.up], [feed_forward.down]]
    if kernels.JOINS_WEIGHTS or any(parameter.dtype != dtype for parameter in weights + biases):
        joined_weight, joined_bias, out, up, down = compute_copies(kernels, [weights, biases, *others], dtype)
        products: tuple[Projection, ...] = (Projection(joined_weight, joined_bias),)
    else:
        out, up, down = compute_copies(kernels, others, dtype)
        products = tuple(Projection(weight, bias) for weight, bias in zip(weights, biases, strict=True))
    qkv = HeadProjections(products, out.shape[1])
    middle, attention_saved = _attention_half(kernels, hidden, plan, attention, qkv, Projection(out), save)
    output, feed_forward_saved = _feed_forward_half(
        kernels, middle, plan, feed_forward, Projection(up), Projection(down), save
    )
    return output, attention_saved, feed_forward_saved


def _norm_backward(
    kernels: Kernels, grad_output: Tensor, saved: _AttentionSaved | _FeedForwardSaved, dropout: Dropout
) -> tuple[Tensor, Tensor, Tensor]:
    """The residual's gradient, the branch's in the products' dtype, and the sums for the gain, shift and bias.

    The first two may be one tensor, so the residual's may be added to only after the last use of the branch's.
    """
    dtype, total_dtype = saved.inputs.dtype, saved.normalized.dtype
    if total_dtype != dtype:  # A product can be added only to its own dtype or to fp32.
        total_dtype = torch.float32
    grad_residual, grad_branch, sums = kernels.norm_backward(
        grad_output,
        state=NormState(saved.normalized, saved.inverse_deviation),
        gain=saved.gain,
        dropout=dropout,
        dropout_after=False,
        grad_kept_total=None,
        total_dtype=total_dtype,
        branch_dtype=None if dropout.seed is None and total_dtype == dtype else dtype,
    )
    return grad_residual, grad_residual if grad_branch is None else grad_branch, sums


def _feed_forward_backward(
    kernels: Kernels,
    grad_output: Tensor,
    plan: LayerPlan,
    saved: _FeedForwardSaved,
    trained: FeedForwardWeights[bool],
    weight_dtype: torch.dtype,
) -> tuple[Tensor, FeedForwardWeights[Tensor | None]]:
    up, down = Projection(saved.up_weight), Projection(saved.down_weight)
    grad_residual, grad_branch, sums = _norm_backward(kernels, grad_output, saved, plan.second_dropout)
    grad_gain, grad_shift, grad_down_bias = sums.unbind()
    grad_down = down.weight_gradient(grad_branch, saved.activated, trained.down, weight_dtype)
    grad_expanded, grad_up_bias = kernels.bias_gelu_backward(
        down.input_gradient(grad_branch), values=saved.expanded, bias=saved.up_bias, tanh=plan.tanh
    )
    grad_up = up.weight_gradient(grad_expanded, saved.inputs, trained.up, weight_dtype)
    grad_middle = up.add_input_gradient_(grad_residual, grad_expanded)
    return grad_middle, FeedForwardWeights(grad_up, grad_up_bias, grad_down, grad_down_bias, grad_gain, grad_shift)


def _attention_backward(
    kernels: Kernels,
    grad_middle: Tensor,
    plan: LayerPlan,
    saved: _AttentionSaved,
    trained: AttentionWeights[bool],
    weight_dtype: torch.dtype,
    input_needed: bool,
) -> tuple[Tensor | None, AttentionWeights[Tensor | None]]:
    qkv_weights = [weight for weight in (saved.qkv_weight, saved.key_weight, saved.value_weight) if weight is not None]
    qkv = HeadProjections(tuple(Projection(weight) for weight in qkv_weights), saved.out_weight.shape[1])
    out = Projection(saved.out_weight)
    grad_residual, grad_branch, sums = _norm_backward(kernels, grad_middle, saved, plan.first_dropout)
    grad_gain, grad_shift, grad_out_bias = sums.unbind()
    grad_out = out.weight_gradient(grad_branch, saved.context.flatten(1), trained.out, weight_dtype)
    grad_heads = kernels.attention_backward(
        out.input_gradient(grad_branch).view(saved.context.shape),
        heads=Heads(saved.q, saved.k, saved.v),
        attended=Attended(saved.context, saved.log_sum_exp),
        sequences=plan.sequences,
        scale=plan.scale,
        dropout=plan.attention_dropout,
        joined=plan.kept_rows is None,
    )

    grad_hidden = None
    if plan.kept_rows is None:  # Every row gave Q, K and V.
        grad_qkv = grad_heads[0].flatten(1)
        grad_query, grad_key, grad_value = qkv.weight_gradients(
            grad_qkv, saved.inputs, (trained.query, trained.key, trained.value), weight_dtype
        )
        grad_query_bias, grad_key_bias, grad_value_bias = qkv.bias_gradients(
            kernels, grad_qkv, (trained.query_bias, trained.key_bias, trained.value_bias)
        )
        if input_needed:
            grad_hidden = qkv.add_input_gradient_(grad_residual, grad_qkv)
    else:  # The kept rows gave Q, and every row gave K and V.
        query, key_value = qkv.split()
        grad_q, grad_kv = (gradient.flatten(1) for gradient in grad_heads)
        (grad_query,) = query.weight_gradients(grad_q, saved.query_inputs, (trained.query,), weight_dtype)
        (grad_query_bias,) = query.bias_gradients(kernels, grad_q, (trained.query_bias,))
        grad_key, grad_value = key_value.weight_gradients(
            grad_kv, saved.inputs, (trained.key, trained.value), weight_dtype
        )
        grad_key_bias, grad_value_bias = key_value.bias_gradients(
            kernels, grad_kv, (trained.key_bias, trained.value_bias)
        )
        if input_needed:
            grad_kept = query.add_input_gradient_(grad_residual, grad_q)
            grad_spread = kernels.gather_rows(grad_kept, index=plan.kept_rows.inverse, dtype=grad_kept.dtype)
            grad_hidden = key_value.add_input_gradient_(grad_spread, grad_kv)
    return grad_hidden, AttentionWeights(
        grad_query,
        grad_key,
        grad_value,
        grad_query_bias,
        grad_key_bias,
        grad_value_bias,
        grad_out,
        grad_out_bias,
        grad_gain,
        grad_shift,
    )


def _by_half(flat: tuple[Each, ...]) -> tuple[AttentionWeights[Each], FeedForwardWeights[Each]]:
    return AttentionWeights(*flat[:_ATTENTION_WEIGHTS]), FeedForwardWeights(*flat[_ATTENTION_WEIGHTS:])


class _FusedLayer(torch.autograd.Function):
    """Autograd sees only tensors that are arguments of their own, so the named tuples are flat at this boundary."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, kernels: Kernels, plan: LayerPlan, dtype: torch.dtype, *weights: Tensor
    ) -> Tensor:
        attention, feed_forward = _by_half(weights)
        output, attention_saved, feed_forward_saved = _forward(
            kernels, hidden, plan, dtype, attention, feed_forward, save=True
        )
        assert attention_saved is not None and feed_forward_saved is not None
        ctx.save_for_backward(*attention_saved, *feed_forward_saved)
        ctx.kernels, ctx.plan, ctx.weight_dtype = kernels, plan, attention.query.dtype
        return output

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad
        attention_saved = _AttentionSaved(*saved[:_ATTENTION_SAVED])
        feed_forward_saved = _FeedForwardSaved(*saved[_ATTENTION_SAVED:])
        attention_trained, feed_forward_trained = _by_half(needed[4:])
        grad_middle, feed_forward_gradients = _feed_forward_backward(
            ctx.kernels, grad_output, ctx.plan, feed_forward_saved, feed_forward_trained, ctx.weight_dtype
        )
        grad_hidden, attention_gradients = _attention_backward(
            ctx.kernels, grad_middle, ctx.plan, attention_saved, attention_trained, ctx.weight_dtype, needed[0]
        )
        return grad_hidden, None, None, None, *attention_gradients, *feed_forward_gradients


def fused_layer(
    kernels: Kernels,
    hidden: Tensor,
    plan: LayerPlan,
    dtype: torch.dtype,
    attention: AttentionWeights[Tensor],
    feed_forward: FeedForwardWeights[Tensor],
) -> Tensor:
    """[rows, width], in and out. Products run in `dtype`. With `plan.kept_rows`, only those rows come out."""
    if torch.is_grad_enabled():
        return _FusedLayer.apply(hidden, kernels, plan, dtype, *attention, *feed_forward)
    output, _, _ = _forward(kernels, hidden, plan, dtype, attention, feed_forward, save=False)
    return output
