"""A whole pre-norm layer without biases (ModernBERT's) as one autograd Function.

    middle = stream + dropout(out(attention(rotate(qkv(LayerNorm(stream))))))
    output = middle + down(dropout(gated GELU(up(LayerNorm(middle)))))

One kernel makes `middle` and its norm, so the attention half ends at `out`, and the feed-forward half begins with that
sum. The residual stream is in fp32 or wider.
"""

from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from mlmfast.kernels.interface import NO_DROPOUT, Attended, Heads, Kernels, Norm, NormState, Rotation
from mlmfast.kernels.memory import cast
from mlmfast.ops.arguments import LayerPlan, RowMap
from mlmfast.ops.first_order import first_order
from mlmfast.ops.projection import Projection, compute_copies

Each = TypeVar("Each")  # for each parameter: itself, whether it is trained, or its gradient


class PreNormAttentionWeights(NamedTuple, Generic[Each]):
    gain: Each | None  # None in the first layer, which follows the embeddings' own norm
    qkv: Each
    out: Each


class PreNormFeedForwardWeights(NamedTuple, Generic[Each]):
    gain: Each
    up: Each
    down: Each


class _AttentionSaved(NamedTuple):
    normalized: Tensor | None  # None, like the next two, without a norm
    inverse_deviation: Tensor | None
    gain: Tensor | None
    inputs: Tensor
    qkv_weight: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    context: Tensor
    log_sum_exp: Tensor
    kept_context: Tensor
    out_weight: Tensor


class _FeedForwardSaved(NamedTuple):
    normalized: Tensor
    inverse_deviation: Tensor
    gain: Tensor
    inputs: Tensor
    up_weight: Tensor
    expanded: Tensor
    activated: Tensor
    down_weight: Tensor


_ATTENTION_WEIGHTS, _ATTENTION_SAVED = len(PreNormAttentionWeights._fields), len(_AttentionSaved._fields)


def _kept(kernels: Kernels, values: Tensor, rows: RowMap | None) -> Tensor:
    return values if rows is None else kernels.gather_rows(values, index=rows.sources, dtype=values.dtype)


def _spread(kernels: Kernels, gradient: Tensor, rows: RowMap | None) -> Tensor:
    return gradient if rows is None else kernels.gather_rows(gradient, index=rows.inverse, dtype=gradient.dtype)


def _attention_half(
    kernels: Kernels,
    stream: Tensor,
    plan: LayerPlan,
    rotation: Rotation,
    gain: Tensor | None,
    qkv: Projection,
    out: Projection,
    save: bool,
) -> tuple[Tensor, _AttentionSaved | None]:
    """The branch that the kept rows add to the stream, before its dropout."""
    dtype, (query_rows, context_rows) = qkv.weight.dtype, plan.selections
    if gain is None:
        inputs, state = cast(stream, dtype), None
    else:
        inputs, state, _ = kernels.residual_norm(
            stream,
            bias=None,
            dropout=NO_DROPOUT,
            residual=None,
            norm=Norm(gain, None, plan.first_eps),
            dtype=dtype,
            keep_total=False,
            save=save,
        )
    projected = qkv.forward(inputs).view(inputs.shape[0], 3, out.weight.shape[1] // plan.head_dim, plan.head_dim)
    kernels.rotate_(projected, rotation=rotation, back=False)
    q, k, v = projected.unbind(1)
    if query_rows is not None:
        q = _kept(kernels, q.flatten(1), query_rows).unflatten(1, q.shape[1:])
    context, log_sum_exp = kernels.attention(
        Heads(q, k, v), sequences=plan.sequences, scale=plan.scale, dropout=plan.attention_dropout
    )
    kept_context = _kept(kernels, context.flatten(1), context_rows)
    branch = out.forward(kept_context)
    if not save:
        return branch, None
    normalized, inverse_deviation = (None, None) if state is None else state
    return branch, _AttentionSaved(
        normalized, inverse_deviation, gain, inputs, qkv.weight, q, k, v, context, log_sum_exp, kept_context, out.weight
    )


def _feed_forward_half(
    kernels: Kernels,
    stream: Tensor,
    branch: Tensor,
    plan: LayerPlan,
    gain: Tensor,
    up: Projection,
    down: Projection,
    save: bool,
) -> tuple[Tensor, _FeedForwardSaved | None]:
    inputs, state, middle = kernels.residual_norm(
        branch,
        bias=None,
        dropout=plan.first_dropout,
        residual=stream,
        norm=Norm(gain, None, plan.second_eps),
        dtype=branch.dtype,
        keep_total=True,
        save=save,
    )
    assert middle is not None
    expanded = up.forward(inputs)
    activated = kernels.gated_gelu(expanded, tanh=plan.tanh, dropout=plan.second_dropout)
    output = down.add_forward_(middle, activated)  # Nothing has saved `middle`.
    if state is None:
        return output, None
    return output, _FeedForwardSaved(
        state.normalized, state.inverse_deviation, gain, inputs, up.weight, expanded, activated, down.weight
    )


def _forward(
    kernels: Kernels,
    stream: Tensor,
    plan: LayerPlan,
    rotation: Rotation,
    dtype: torch.dtype,
    attention: PreNormAttentionWeights[Tensor],
    feed_forward: PreNormFeedForwardWeights[Tensor],
    save: bool,
) -> tuple[Tensor, _AttentionSaved | None, _FeedForwardSaved | None]:
    groups = [[attention.qkv], [attention.out], [feed_forward.up], [feed_forward.down]]
    qkv, out, up, down = compute_copies(kernels, groups, dtype)
    branch, attention_saved = _attention_half(
        kernels, stream, plan, rotation, attention.gain, Projection(qkv), Projection(out), save
    )
    kept_stream = _kept(kernels, stream, plan.kept_rows)
    output, feed_forward_saved = _feed_forward_half(
        kernels, kept_stream, branch, plan, feed_forward.gain, Projection(up), Projection(down), save
    )
    return output, attention_saved, feed_forward_saved


def _feed_forward_backward(
    kernels: Kernels,
    grad_output: Tensor,
    plan: LayerPlan,
    saved: _FeedForwardSaved,
    trained: PreNormFeedForwardWeights[bool],
    weight_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, PreNormFeedForwardWeights[Tensor | None]]:
    """The gradients of the kept rows of the stream, of the attention half's branch, and of the parameters."""
    up, down, dtype = Projection(saved.up_weight), Projection(saved.down_weight), saved.inputs.dtype
    grad_contracted = cast(grad_output, dtype)
    grad_down = down.weight_gradient(grad_contracted, saved.activated, trained.down, weight_dtype)
    grad_expanded = kernels.gated_gelu_backward(
        down.input_gradient(grad_contracted), values=saved.expanded, tanh=plan.tanh, dropout=plan.second_dropout
    )
    grad_up = up.weight_gradient(grad_expanded, saved.inputs, trained.up, weight_dtype)
    grad_stream, grad_branch, sums = kernels.norm_backward(
        up.input_gradient(grad_expanded),
        state=NormState(saved.normalized, saved.inverse_deviation),
        gain=saved.gain,
        dropout=plan.first_dropout,
        dropout_after=False,
        grad_kept_total=grad_output,
        total_dtype=grad_output.dtype,
        branch_dtype=dtype,
    )
    assert grad_branch is not None
    grad_gain, _, _ = sums.unbind()
    return grad_stream, grad_branch, PreNormFeedForwardWeights(grad_gain, grad_up, grad_down)


def _attention_backward(
    kernels: Kernels,
    grad_stream: Tensor,
    grad_branch: Tensor,
    plan: LayerPlan,
    rotation: Rotation,
    saved: _AttentionSaved,
    trained: PreNormAttentionWeights[bool],
    weight_dtype: torch.dtype,
) -> tuple[Tensor, PreNormAttentionWeights[Tensor | None]]:
    """Adds what came through the branch to `grad_stream`, which it uses up."""
    qkv, out = Projection(saved.qkv_weight), Projection(saved.out_weight)
    query_rows, context_rows = plan.selections
    grad_out = out.weight_gradient(grad_branch, saved.kept_context, trained.out, weight_dtype)
    grad_heads = kernels.attention_backward(
        _spread(kernels, out.input_gradient(grad_branch), context_rows).view(saved.context.shape),
        heads=Heads(saved.q, saved.k, saved.v),
        attended=Attended(saved.context, saved.log_sum_exp),
        sequences=plan.sequences,
        scale=plan.scale,
        dropout=plan.attention_dropout,
        joined=query_rows is None,
    )
    if query_rows is None:
        (grad_projected,) = grad_heads
    else:
        grad_kept_q, grad_kv = grad_heads
        grad_q = _spread(kernels, grad_kept_q.flatten(1), query_rows).unflatten(1, grad_kept_q.shape[1:])
        grad_projected = torch.cat([grad_q, grad_kv], dim=1)
    kernels.rotate_(grad_projected, rotation=rotation, back=True)
    grad_projected = grad_projected.flatten(1)
    grad_qkv = qkv.weight_gradient(grad_projected, saved.inputs, trained.qkv, weight_dtype)

    if saved.gain is None or saved.normalized is None or saved.inverse_deviation is None:
        return qkv.add_input_gradient_(grad_stream, grad_projected), PreNormAttentionWeights(None, grad_qkv, grad_out)
    grad_stream, _, sums = kernels.norm_backward(
        qkv.input_gradient(grad_projected),
        state=NormState(saved.normalized, saved.inverse_deviation),
        gain=saved.gain,
        dropout=NO_DROPOUT,
        dropout_after=False,
        grad_kept_total=grad_stream,
        total_dtype=grad_stream.dtype,
        branch_dtype=None,
    )
    grad_gain, _, _ = sums.unbind()
    return grad_stream, PreNormAttentionWeights(grad_gain, grad_qkv, grad_out)


def _by_half(flat: tuple[Each, ...]) -> tuple[PreNormAttentionWeights[Each], PreNormFeedForwardWeights[Each]]:
    return PreNormAttentionWeights(*flat[:_ATTENTION_WEIGHTS]), PreNormFeedForwardWeights(*flat[_ATTENTION_WEIGHTS:])


class _FusedPreNormLayer(torch.autograd.Function):
    """Autograd sees only tensors that are arguments of their own, so the named tuples are flat at this boundary."""

    @staticmethod
    def forward(
        ctx: Any,
        stream: Tensor,
        kernels: Kernels,
        plan: LayerPlan,
        rotation: Rotation,
        dtype: torch.dtype,
        *weights: Tensor,
    ) -> Tensor:
        attention, feed_forward = _by_half(weights)
        output, attention_saved, feed_forward_saved = _forward(
            kernels, stream, plan, rotation, dtype, attention, feed_forward, save=True
        )
        assert attention_saved is not None and feed_forward_saved is not None
        ctx.save_for_backward(*attention_saved, *feed_forward_saved)
        ctx.kernels, ctx.plan, ctx.rotation, ctx.weight_dtype = kernels, plan, rotation, attention.qkv.dtype
        return output

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        saved, kernels, plan = ctx.saved_tensors, ctx.kernels, ctx.plan
        attention_saved = _AttentionSaved(*saved[:_ATTENTION_SAVED])
        feed_forward_saved = _FeedForwardSaved(*saved[_ATTENTION_SAVED:])
        attention_trained, feed_forward_trained = _by_half(ctx.needs_input_grad[5:])
        grad_stream, grad_branch, feed_forward_gradients = _feed_forward_backward(
            kernels, grad_output, plan, feed_forward_saved, feed_forward_trained, ctx.weight_dtype
        )
        grad_stream = _spread(kernels, grad_stream, plan.kept_rows)
        grad_stream, attention_gradients = _attention_backward(
            kernels, grad_stream, grad_branch, plan, ctx.rotation, attention_saved, attention_trained, ctx.weight_dtype
        )
        return grad_stream, None, None, None, None, *attention_gradients, *feed_forward_gradients


def fused_pre_norm_layer(
    kernels: Kernels,
    stream: Tensor,
    plan: LayerPlan,
    rotation: Rotation,
    dtype: torch.dtype,
    attention: PreNormAttentionWeights[Tensor],
    feed_forward: PreNormFeedForwardWeights[Tensor],
) -> Tensor:
    """[rows, width], in and out. Products run in `dtype`. With `plan.kept_rows`, only those rows come out."""
    if torch.is_grad_enabled():
        return _FusedPreNormLayer.apply(stream, kernels, plan, rotation, dtype, *attention, *feed_forward)
    output, _, _ = _forward(kernels, stream, plan, rotation, dtype, attention, feed_forward, save=False)
    return output
