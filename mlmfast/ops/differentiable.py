"""Any backend's kernels under autograd, one Function for each op. The fused layers do the same for whole layers."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from mlmfast.kernels.interface import (
    NO_DROPOUT,
    Attended,
    Dropout,
    Heads,
    Kernels,
    Norm,
    NormState,
    Rotation,
    Sequences,
)
from mlmfast.ops.arguments import RowMap
from mlmfast.ops.first_order import first_order


class _Gather(Function):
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


class _ResidualNorm(Function):
    """Gives the norm's output, or with `keep_total` that and the sum that was normalised."""

    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        gain: Tensor,
        shift: Tensor | None,
        eps: float,
        kernels: Kernels,
        dropout: Dropout,
        keep_total: bool,
        save: bool,
    ) -> Any:
        output, state, total = kernels.residual_norm(
            values,
            bias=bias,
            dropout=dropout,
            residual=residual,
            norm=Norm(gain, shift, eps),
            dtype=gain.dtype if kernels.WIDE_STREAM else values.dtype,
            keep_total=keep_total,
            save=save,
        )
        if state is not None:
            ctx.save_for_backward(state.normalized, state.inverse_deviation, gain)
        ctx.kernels, ctx.dropout, ctx.values_dtype = kernels, dropout, values.dtype
        return (output, total) if keep_total else output

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor, grad_kept_total: Tensor | None = None) -> Any:
        kernels: Kernels = ctx.kernels
        normalized, inverse_deviation, gain = ctx.saved_tensors
        _, bias_trained, residual_needed, _, shift_trained = ctx.needs_input_grad[:5]
        total_dtype = normalized.dtype if grad_kept_total is None else grad_kept_total.dtype
        branch_differs = ctx.dropout.seed is not None or ctx.values_dtype != total_dtype
        grad_total, grad_branch, sums = kernels.norm_backward(
            upstream,
            state=NormState(normalized, inverse_deviation),
            gain=gain,
            dropout=ctx.dropout,
            dropout_after=False,
            grad_kept_total=grad_kept_total,
            total_dtype=total_dtype,
            branch_dtype=ctx.values_dtype if branch_differs else None,
        )
        grad_gain, grad_shift, grad_bias = sums.unbind()
        return (
            grad_total if grad_branch is None else grad_branch,
            grad_bias if bias_trained else None,
            grad_total if residual_needed else None,
            grad_gain,
            grad_shift if shift_trained else None,
            None,
            None,
            None,
            None,
            None,
        )


def residual_norm(
    kernels: Kernels,
    values: Tensor,
    norm: Norm,
    *,
    bias: Tensor | None = None,
    dropout: Dropout = NO_DROPOUT,
    residual: Tensor | None = None,
) -> Tensor:
    """LayerNorm(dropout(values + bias) + residual): in the gain's dtype with a wide stream, or else in the values'."""
    save = torch.is_grad_enabled()
    return _ResidualNorm.apply(values, bias, residual, norm.gain, norm.shift, norm.eps, kernels, dropout, False, save)


def pre_norm(kernels: Kernels, values: Tensor, stream: Tensor, norm: Norm, dropout: Dropout) -> tuple[Tensor, Tensor]:
    """The LayerNorm of stream + dropout(values), and that sum in fp32 or wider."""
    save = torch.is_grad_enabled()
    return _ResidualNorm.apply(values, None, stream, norm.gain, norm.shift, norm.eps, kernels, dropout, True, save)


class _BiasGelu(Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, bias: Tensor | None, kernels: Kernels, tanh: bool) -> Tensor:
        ctx.save_for_backward(values, bias)
        ctx.kernels, ctx.tanh = kernels, tanh
        return kernels.bias_gelu(values, bias=bias, tanh=tanh)

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> Any:
        kernels: Kernels = ctx.kernels
        values, bias = ctx.saved_tensors
        grad_values, grad_bias = kernels.bias_gelu_backward(upstream, values=values, bias=bias, tanh=ctx.tanh)
        return grad_values, grad_bias if ctx.needs_input_grad[1] else None, None, None


def bias_gelu(kernels: Kernels, values: Tensor, bias: Tensor | None, tanh: bool) -> Tensor:
    return _BiasGelu.apply(values, bias, kernels, tanh)


class _GatedGelu(Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, kernels: Kernels, tanh: bool, dropout: Dropout) -> Tensor:
        ctx.save_for_backward(values)
        ctx.kernels, ctx.tanh, ctx.dropout = kernels, tanh, dropout
        return kernels.gated_gelu(values, tanh=tanh, dropout=dropout)

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> Any:
        kernels: Kernels = ctx.kernels
        (values,) = ctx.saved_tensors
        return (
            kernels.gated_gelu_backward(upstream, values=values, tanh=ctx.tanh, dropout=ctx.dropout),
            None,
            None,
            None,
        )


def gated_gelu(kernels: Kernels, values: Tensor, tanh: bool, dropout: Dropout) -> Tensor:
    return _GatedGelu.apply(values, kernels, tanh, dropout)


class _Rotate(Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, kernels: Kernels, rotation: Rotation) -> Tensor:
        ctx.kernels, ctx.rotation = kernels, rotation
        return _rotated(kernels, qkv, rotation, back=False)

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return _rotated(ctx.kernels, upstream, ctx.rotation, back=True), None, None


def _rotated(kernels: Kernels, qkv: Tensor, rotation: Rotation, back: bool) -> Tensor:
    qkv = qkv.clone(memory_format=torch.contiguous_format)
    kernels.rotate_(qkv, rotation=rotation, back=back)
    return qkv


def rotate(kernels: Kernels, qkv: Tensor, rotation: Rotation) -> Heads:
    q, k, v = _Rotate.apply(qkv, kernels, rotation).unbind(1)
    return Heads(q, k, v)


class _Attention(Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kernels: Kernels,
        sequences: Sequences,
        scale: float,
        dropout: Dropout,
    ) -> Tensor:
        output, log_sum_exp = kernels.attention(Heads(q, k, v), sequences=sequences, scale=scale, dropout=dropout)
        ctx.save_for_backward(q, k, v, output, log_sum_exp)
        ctx.kernels, ctx.sequences, ctx.scale, ctx.dropout = kernels, sequences, scale, dropout
        return output

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> Any:
        kernels: Kernels = ctx.kernels
        q, k, v, output, log_sum_exp = ctx.saved_tensors
        grad_q, grad_kv = kernels.attention_backward(
            upstream,
            heads=Heads(q, k, v),
            attended=Attended(output, log_sum_exp),
            sequences=ctx.sequences,
            scale=ctx.scale,
            dropout=ctx.dropout,
            joined=False,
        )
        return grad_q[:, 0], grad_kv[:, 0], grad_kv[:, 1], None, None, None, None


def attention(kernels: Kernels, heads: Heads, sequences: Sequences, scale: float, dropout: Dropout) -> Tensor:
    return _Attention.apply(heads.q, heads.k, heads.v, kernels, sequences, scale, dropout)
