"""The ops that end in a LayerNorm or an RMSNorm."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlmfast.kernels.interface import NO_DROPOUT, Dropout, Norm, NormState
from mlmfast.ops.passes.runner import Forward, Pass, Rows, Runner, Tensors, present


class Branch(NamedTuple):
    """What a block adds to the stream: dropout(values + bias)."""

    values: Tensor
    bias: Tensor | None = None
    dropout: Dropout = NO_DROPOUT


def copy_dtype(stream_dtype: torch.dtype, product_dtype: torch.dtype) -> torch.dtype | None:
    """What to ask a norm for: None unless the products are narrower than the stream."""
    return product_dtype if product_dtype.itemsize < stream_dtype.itemsize else None


def normalize(run: Runner, values: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    op = _Normalize(norm.eps, norm.centered, NO_DROPOUT, dtype, None, False, values.dtype, None)
    return present(run.apply(op, values, None, None, norm.gain, norm.shift)[0])


def normalize_sum(run: Runner, stream: Tensor | None, branch: Branch, norm: Norm, dtype: torch.dtype) -> Rows:
    """norm(stream + branch), in `dtype`."""
    op = _with_branch(branch, norm, dtype, copy_dtype(dtype, run.dtype), keeps_total=False, total_dtype=dtype)
    normed, _, copy = run.apply(op, branch.values, branch.bias, stream, norm.gain, norm.shift)
    return Rows(present(normed), copy)


def sum_and_normalize(run: Runner, stream: Tensor, branch: Branch, norm: Norm) -> tuple[Tensor, Tensor]:
    """stream + branch in fp32 or wider, and its norm in the products' dtype."""
    total_dtype = torch.promote_types(stream.dtype, torch.float32)
    op = _with_branch(branch, norm, run.dtype, None, keeps_total=True, total_dtype=total_dtype)
    normed, total, _ = run.apply(op, branch.values, branch.bias, stream, norm.gain, norm.shift)
    return present(total), present(normed)


def _with_branch(
    branch: Branch,
    norm: Norm,
    dtype: torch.dtype,
    narrow: torch.dtype | None,
    *,
    keeps_total: bool,
    total_dtype: torch.dtype,
) -> "_Normalize":
    shares_gradient = branch.dropout.seed is None and branch.values.dtype == total_dtype
    branch_dtype = None if shares_gradient else branch.values.dtype
    return _Normalize(norm.eps, norm.centered, branch.dropout, dtype, narrow, keeps_total, total_dtype, branch_dtype)


class _Normalize(NamedTuple):
    """From the values, their bias, the residual, the gain and the shift, to the norm and any total."""

    eps: float
    centered: bool
    dropout: Dropout
    dtype: torch.dtype
    copy_dtype: torch.dtype | None
    keeps_total: bool
    total_dtype: torch.dtype  # of the total's gradient
    branch_dtype: torch.dtype | None  # of the values' gradient, unless that is the total's

    def forward(self, run: Pass, tensors: Tensors) -> Forward:
        values, bias, residual, gain, shift = tensors
        output, state, total, copy = run.kernels.residual_norm(
            present(values),
            bias=bias,
            dropout=self.dropout,
            residual=residual,
            norm=Norm(present(gain), shift, self.eps, self.centered),
            dtype=self.dtype,
            keep_total=self.keeps_total,
            save=any(run.wanted),
            copy_dtype=self.copy_dtype,
        )
        saved = [] if state is None else [state.normalized, state.inverse_deviation, gain]
        return Forward([output, total], saved, copy)

    def backward(self, run: Pass, upstream: Tensors, saved: Tensors) -> Tensors:
        normalized, inverse_deviation, gain = saved
        grad_output, grad_kept_total = upstream
        _, wants_bias, wants_residual, _, _ = run.wanted
        values_are_the_total = self.branch_dtype is None and not (wants_bias or wants_residual or self.keeps_total)
        if values_are_the_total:  # The kernel adds that gradient to its result, so it can add the earlier one instead.
            grad_kept_total = run.take_gradient(0)
        grad_total, grad_branch, sums = run.kernels.norm_backward(
            present(grad_output),
            state=NormState(present(normalized), present(inverse_deviation)),
            gain=present(gain),
            centered=self.centered,
            dropout=self.dropout,
            dropout_after=False,
            grad_kept_total=grad_kept_total,
            total_dtype=self.total_dtype,
            branch_dtype=self.branch_dtype,
        )
        grad_gain, grad_shift, grad_bias = sums.unbind()
        return [grad_total if grad_branch is None else grad_branch, grad_bias, grad_total, grad_gain, grad_shift]
