"""The Triton kernels under autograd, one Function for each op. fused_layer.py does the same for a whole layer."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from mlmfast.kernels import embeddings as embedding_kernels
from mlmfast.kernels import gelu, layer_norm
from mlmfast.kernels.attention_backward import attention_backward
from mlmfast.kernels.attention_forward import attention_forward
from mlmfast.kernels.cross_entropy import cross_entropy_rows
from mlmfast.kernels.rows import column_sum, gather_rows
from mlmfast.ops.arguments import Dropout, Norm, RowMap, Sequences
from mlmfast.ops.first_order import first_order
from mlmfast.ops.fused_layer import fused_layer

__all__ = ["column_sum", "cross_entropy_rows", "fused_layer"]

NAME = "triton"
CLASS_ALIGNMENT = 64  # cuBLAS's fast kernels need aligned rows, and 30,522 and 250,002 are not.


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
        words: Tensor,
        types: Tensor,
        positions: Tensor,
        gain: Tensor,
        shift: Tensor,
        eps: float,
        ids: list[Tensor | None],
        padding_ids: list[int],
        dropout: Dropout,
        dtype: torch.dtype,
        save: bool,
    ) -> Tensor:
        tables = [words, types, positions]
        output, *saved = embedding_kernels.embeddings(tables, ids, gain, shift, eps, *dropout, dtype, save)
        ctx.save_for_backward(*saved, gain)
        ctx.ids, ctx.padding_ids, ctx.dropout, ctx.sizes = ids, padding_ids, dropout, [len(table) for table in tables]
        return output

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> Any:
        sums, grad_rows = layer_norm.norm_backward(upstream, True, *ctx.saved_tensors, *ctx.dropout)
        needed = ctx.needs_input_grad
        gradients = [grad_rows if needed[table] else None for table in range(3)]
        looked_up = [table for table in range(3) if needed[table] and ctx.ids[table] is not None]
        if looked_up:
            ids, sizes, padding_ids = (
                [own[table] for table in looked_up] for own in (ctx.ids, ctx.sizes, ctx.padding_ids)
            )
            joined = embedding_kernels.table_gradients(grad_rows, ids, sizes, padding_ids)
            for table, gradient in zip(looked_up, joined.split_with_sizes(sizes), strict=True):
                gradients[table] = gradient.clone() if table else gradient  # A small view would keep all alive.
        return *gradients, sums[0], sums[1], None, None, None, None, None, None


class _ResidualNorm(Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        residual: Tensor | None,
        gain: Tensor,
        shift: Tensor,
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
        return gradients[-1], gradients[0] if ctx.needs_input_grad[1] else None, sums[0], sums[1], None, None, None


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
    return _Embeddings.apply(*tables, *norm, ids, paddings, dropout, dtype, torch.is_grad_enabled())


def residual_norm(values: Tensor, residual: Tensor | None, norm: Norm, dropout: Dropout) -> Tensor:
    return _ResidualNorm.apply(values, residual, *norm, dropout, torch.is_grad_enabled())


def bias_gelu(values: Tensor, bias: Tensor | None, tanh: bool) -> Tensor:
    return _BiasGelu.apply(values, bias, tanh)


def attention(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, dropout: Dropout) -> Tensor:
    return _Attention.apply(q, k, v, sequences, scale, dropout)
