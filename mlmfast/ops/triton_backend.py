"""The Triton kernels under autograd, one Function for each op. The fused layers do the same for whole layers."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from mlmfast.kernels import embeddings as embedding_kernels
from mlmfast.kernels import gated_gelu as gated_kernels
from mlmfast.kernels import gelu, layer_norm
from mlmfast.kernels.attention_backward import attention_backward
from mlmfast.kernels.attention_forward import attention_forward
from mlmfast.kernels.cross_entropy import cross_entropy_rows
from mlmfast.kernels.rotary import rotate_
from mlmfast.kernels.rows import column_sum, gather_rows
from mlmfast.ops.arguments import Dropout, Norm, Rotation, RowMap, Sequences
from mlmfast.ops.first_order import first_order
from mlmfast.ops.fused_layer import fused_layer
from mlmfast.ops.fused_pre_norm_layer import fused_pre_norm_layer

__all__ = ["column_sum", "cross_entropy_rows", "fused_layer", "fused_pre_norm_layer"]

NAME = "triton"
CLASS_ALIGNMENT = 64  # cuBLAS's fast kernels need aligned rows, and 30,522 and 250,002 are not.


def _norm_gradients(ctx: Any, sums: Tensor, place_of_gain: int) -> tuple[Tensor, Tensor | None]:
    return sums[0], sums[1] if ctx.needs_input_grad[place_of_gain + 1] else None


class _Gather(Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, rows: RowMap, dtype: torch.dtype) -> Tensor:
        ctx.inverse, ctx.dtype = rows.inverse, values.dtype
        return gather_rows(values, rows.sources, dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return gather_rows(upstream, ctx.inverse, ctx.dtype), None, None


class _Embeddings(Function):
    @staticmethod
    def forward(
        ctx: Any,
        gain: Tensor,
        shift: Tensor | None,
        eps: float,
        ids: list[Tensor | None],
        padding_ids: list[int],
        dropout: Dropout,
        dtype: torch.dtype,
        save: bool,
        *tables: Tensor,
    ) -> Tensor:
        output, *saved = embedding_kernels.embeddings(list(tables), ids, gain, shift, eps, *dropout, dtype, save)
        ctx.save_for_backward(*saved, gain)
        ctx.ids, ctx.padding_ids, ctx.dropout, ctx.sizes = ids, padding_ids, dropout, [len(table) for table in tables]
        return output

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> Any:
        sums, grad_rows = layer_norm.norm_backward(upstream, True, *ctx.saved_tensors, *ctx.dropout)
        needed = ctx.needs_input_grad[8:]
        gradients = [grad_rows if own else None for own in needed]
        looked_up = [table for table, own in enumerate(needed) if own and ctx.ids[table] is not None]
        if looked_up:
            ids, sizes, padding_ids = (
                [own[table] for table in looked_up] for own in (ctx.ids, ctx.sizes, ctx.padding_ids)
            )
            joined = embedding_kernels.table_gradients(grad_rows, ids, sizes, padding_ids)
            for table, gradient in zip(looked_up, joined.split_with_sizes(sizes), strict=True):
                gradients[table] = gradient.clone() if table else gradient  # A small view would keep all alive.
        return *_norm_gradients(ctx, sums, 0), None, None, None, None, None, None, *gradients


class _ResidualNorm(Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        residual: Tensor | None,
        gain: Tensor,
        shift: Tensor | None,
        eps: float,
        dropout: Dropout,
        save: bool,
    ) -> Tensor:
        output, *saved = layer_norm.residual_norm(values, None, residual, gain, shift, eps, *dropout, save)
        ctx.save_for_backward(*saved, gain)
        ctx.dropout = dropout
        return output

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> Any:
        sums, *gradients = layer_norm.norm_backward(upstream, False, *ctx.saved_tensors, *ctx.dropout)
        grad_residual = gradients[0] if ctx.needs_input_grad[1] else None
        return gradients[-1], grad_residual, *_norm_gradients(ctx, sums, 2), None, None, None


class _PreNorm(Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        stream: Tensor,
        gain: Tensor,
        shift: Tensor | None,
        eps: float,
        dropout: Dropout,
        save: bool,
    ) -> tuple[Tensor, Tensor]:
        output, *saved, stream = layer_norm.pre_norm(
            values, None, stream, gain, shift, eps, *dropout, values.dtype, save
        )
        ctx.save_for_backward(*saved, gain)
        ctx.dropout = dropout
        return output, stream

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor, grad_stream: Tensor) -> Any:
        sums, grad_stream, grad_values = layer_norm.pre_norm_backward(
            upstream, grad_stream, True, *ctx.saved_tensors, *ctx.dropout
        )
        return grad_values, grad_stream, *_norm_gradients(ctx, sums, 2), None, None, None


class _GatedGelu(Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, tanh: bool, dropout: Dropout) -> Tensor:
        ctx.save_for_backward(values)
        ctx.arguments = (tanh, *dropout)
        return gated_kernels.gated_gelu(values, *ctx.arguments)

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return gated_kernels.gated_gelu_backward(upstream, *ctx.saved_tensors, *ctx.arguments), None, None


class _Rotate(Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, rotation: Rotation) -> Tensor:
        ctx.rotation = rotation
        return _rotated(qkv, rotation, back=False)

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return _rotated(upstream, ctx.rotation, back=True), None


def _rotated(qkv: Tensor, rotation: Rotation, back: bool) -> Tensor:
    qkv = qkv.clone(memory_format=torch.contiguous_format)
    rotate_(qkv, *rotation, back)
    return qkv


class _BiasGelu(Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, bias: Tensor | None, tanh: bool) -> Tensor:
        ctx.save_for_backward(values, bias)
        ctx.tanh = tanh
        return gelu.bias_gelu(values, bias, tanh)

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> Any:
        values, bias = ctx.saved_tensors
        grad_values, grad_bias = gelu.bias_gelu_backward(upstream, values, bias, ctx.tanh)
        return grad_values, grad_bias if ctx.needs_input_grad[1] else None, None


class _Attention(Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, dropout: Dropout
    ) -> Tensor:
        ctx.arguments = (*sequences, scale, *dropout)
        output, log_sum_exp = attention_forward(q, k, v, *ctx.arguments)
        ctx.save_for_backward(output, log_sum_exp, q, k, v)
        return output

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> Any:
        grad_q, grad_kv = attention_backward(upstream, False, *ctx.saved_tensors, *ctx.arguments)
        return grad_q[:, 0], grad_kv[:, 0], grad_kv[:, 1], None, None, None


def gather(values: Tensor, rows: RowMap, dtype: torch.dtype) -> Tensor:
    return _Gather.apply(values, rows, dtype)


def embeddings(
    tables: list[Tensor],
    ids: list[Tensor | None],
    padding_ids: list[int | None],
    norm: Norm,
    dropout: Dropout,
    dtype: torch.dtype,
) -> Tensor:
    paddings = [-1 if padding_id is None else padding_id for padding_id in padding_ids]
    return _Embeddings.apply(*norm, ids, paddings, dropout, dtype, torch.is_grad_enabled(), *tables)


def residual_norm(values: Tensor, residual: Tensor | None, norm: Norm, dropout: Dropout) -> Tensor:
    return _ResidualNorm.apply(values, residual, *norm, dropout, torch.is_grad_enabled())


def bias_gelu(values: Tensor, bias: Tensor | None, tanh: bool) -> Tensor:
    return _BiasGelu.apply(values, bias, tanh)


def pre_norm(values: Tensor, stream: Tensor, norm: Norm, dropout: Dropout) -> tuple[Tensor, Tensor]:
    return _PreNorm.apply(values, stream, *norm, dropout, torch.is_grad_enabled())


def gated_gelu(values: Tensor, tanh: bool, dropout: Dropout) -> Tensor:
    return _GatedGelu.apply(values, tanh, dropout)


def rotate(qkv: Tensor, rotation: Rotation) -> tuple[Tensor, ...]:
    return _Rotate.apply(qkv, rotation).unbind(1)


def attention(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, dropout: Dropout) -> Tensor:
    return _Attention.apply(q, k, v, sequences, scale, dropout)
