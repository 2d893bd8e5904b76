"""The embeddings under autograd, and the gradient of a word table that the vocabulary loss shares."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlmfast.kernels.interface import Dropout, Kernels, Norm, NormState
from mlmfast.ops.first_order import first_order


class Lookup(NamedTuple):
    table: Tensor
    ids: Tensor | None = None  # None if the table already has a row for each token
    padding_id: int | None = None


class Embedded(NamedTuple):
    rows: Tensor
    # The first table again, for a tied decoder's loss. The gradient that it receives comes back through the embeddings,
    # which add their few rows to it. Autograd would fill a second whole table with zeros, and add the two.
    shared_table: Tensor | None
    copy: Tensor | None = None  # of the rows, for the first products


class _Plan(NamedTuple):
    kernels: Kernels
    ids: list[Tensor | None]
    padding_ids: list[int]
    eps: float
    centered: bool
    dropout: Dropout
    dtype: torch.dtype
    copy_dtype: torch.dtype | None
    share_table: bool


class _Embeddings(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, gain: Tensor, shift: Tensor | None, *tables: Tensor) -> Any:
        norm = Norm(gain, shift, plan.eps, plan.centered)
        output, state, _, copy = plan.kernels.embeddings(
            list(tables),
            ids=plan.ids,
            norm=norm,
            dropout=plan.dropout,
            dtype=plan.dtype,
            save=True,
            copy_dtype=plan.copy_dtype,
        )
        assert state is not None
        ctx.save_for_backward(state.normalized, state.inverse_deviation, gain)
        ctx.plan, ctx.sizes = plan, [len(table) for table in tables]
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)  # Neither the copy nor a table that no loss used must be given zeros.
            ctx.mark_non_differentiable(*([] if copy is None else [copy]))
        return output, tables[0].detach() if plan.share_table else None, copy

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor | None, grad_shared_table: Tensor | None, unused: Tensor | None) -> Any:
        plan: _Plan = ctx.plan
        normalized, inverse_deviation, gain = ctx.saved_tensors
        _, _, shift_trained, *tables_trained = ctx.needs_input_grad
        grad_rows, _, sums = plan.kernels.norm_backward(
            torch.zeros_like(normalized) if upstream is None else upstream,
            state=NormState(normalized, inverse_deviation),
            gain=gain,
            centered=plan.centered,
            dropout=plan.dropout,
            dropout_after=True,
            grad_kept_total=None,
            total_dtype=normalized.dtype,
            branch_dtype=None,
        )
        grad_gain, grad_shift, _ = sums.unbind()
        grad_tables = [grad_rows if trained else None for trained in tables_trained]  # of a table without ids
        looked_up = {table: ids for table, ids in enumerate(plan.ids) if ids is not None and tables_trained[table]}
        if looked_up:
            gradients = plan.kernels.table_gradients(
                grad_rows,
                ids=list(looked_up.values()),
                sizes=[ctx.sizes[table] for table in looked_up],
                padding_ids=[plan.padding_ids[table] for table in looked_up],
                onto=grad_shared_table,  # A shared table is trained and has ids, so it comes first.
            )
            for table, gradient in zip(looked_up, gradients, strict=True):
                grad_tables[table] = gradient
        return None, grad_gain, grad_shift if shift_trained else None, *grad_tables


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, table: Tensor, kernels: Kernels, ids: Tensor, padding_id: int, dtype: torch.dtype, share_table: bool
    ) -> Any:
        ctx.kernels, ctx.ids, ctx.padding_id, ctx.size = kernels, ids, padding_id, table.shape[0]
        rows = kernels.gather_rows(table, index=ids, dtype=dtype)
        if not share_table:
            return rows
        ctx.set_materialize_grads(False)
        return rows, table.detach()

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor | None, grad_shared_table: Tensor | None = None) -> Any:
        kernels: Kernels = ctx.kernels
        grad_table = grad_shared_table
        if upstream is not None:
            (grad_table,) = kernels.table_gradients(
                upstream.contiguous(), ids=[ctx.ids], sizes=[ctx.size], padding_ids=[ctx.padding_id], onto=grad_table
            )
        return grad_table, None, None, None, None, None


def _padding_id(lookup: Lookup) -> int:
    return -1 if lookup.padding_id is None else lookup.padding_id


def _may_share(lookup: Lookup) -> bool:
    """Rows must be added in fp32, and a compiled graph may not add to a gradient in place."""
    is_trained_in_fp32 = torch.is_grad_enabled() and lookup.table.requires_grad and lookup.table.dtype == torch.float32
    return is_trained_in_fp32 and lookup.ids is not None and not torch.compiler.is_compiling()


def look_up(kernels: Kernels, lookup: Lookup, dtype: torch.dtype) -> Embedded:
    """One table's rows, in `dtype`. Unlike torch's on a card, its gradient sums repeated ids in a fixed order."""
    if lookup.ids is None:
        return Embedded(lookup.table.to(dtype), None)
    share_table = _may_share(lookup)
    results = _LookUp.apply(lookup.table, kernels, lookup.ids, _padding_id(lookup), dtype, share_table)
    return Embedded(*results) if share_table else Embedded(results, None)


def embeddings(
    kernels: Kernels,
    lookups: list[Lookup],
    norm: Norm,
    dropout: Dropout,
    dtype: torch.dtype,
    *,
    copy_dtype: torch.dtype | None = None,
) -> Embedded:
    """dropout(norm(the sum of the lookups)), in `dtype`."""
    tables, ids = [lookup.table for lookup in lookups], [lookup.ids for lookup in lookups]
    if not torch.is_grad_enabled():
        normed = kernels.embeddings(
            tables, ids=ids, norm=norm, dropout=dropout, dtype=dtype, save=False, copy_dtype=copy_dtype
        )
        return Embedded(normed.output, None, normed.copy)
    padding_ids, share_table = [_padding_id(lookup) for lookup in lookups], _may_share(lookups[0])
    plan = _Plan(kernels, ids, padding_ids, norm.eps, norm.centered, dropout, dtype, copy_dtype, share_table)
    return Embedded(*_Embeddings.apply(plan, norm.gain, norm.shift, *tables))
