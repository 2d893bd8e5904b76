"""The launchers of csrc/cpu/layer_norm.h."""

import torch
from torch import Tensor

from mlmfast.kernels.cpu_backend import calls
from mlmfast.kernels.interface import Dropout, Norm, Normed, NormGradients, NormState
from mlmfast.kernels.memory import empty
from mlmfast.kernels.opaque import opaque


def new_results(
    like: Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    copy_dtype: torch.dtype | None,
    keep_total: bool,
    save: bool,
) -> Normed:
    return Normed(
        output=empty(like, shape, dtype),
        state=NormState(empty(like, shape, copy_dtype or dtype), empty(like, shape[:1], torch.float32))
        if save
        else None,
        total=empty(like, shape, torch.float32) if keep_total else None,
        copy=None if copy_dtype is None else empty(like, shape, copy_dtype),
    )


def results_by_name(results: Normed) -> dict[str, Tensor | None]:
    state = {} if results.state is None else results.state._asdict()
    return {"output": results.output, "copy": results.copy, "total": results.total} | state


@opaque
def residual_norm(
    values: Tensor,
    *,
    bias: Tensor | None,
    dropout: Dropout,
    residual: Tensor | None,
    norm: Norm,
    dtype: torch.dtype,
    keep_total: bool,
    save: bool,
    copy_dtype: torch.dtype | None = None,
) -> Normed:
    results = new_results(values, values.shape, dtype, copy_dtype, keep_total, save)
    inputs = {"values": values, "bias": bias, "residual": residual, "gain": norm.gain, "shift": norm.shift}
    calls.run("residual_norm", inputs, results_by_name(results), eps=norm.eps, centered=norm.centered, dropout=dropout)
    return results


@opaque
def norm_backward(
    grad_output: Tensor,
    *,
    state: NormState,
    gain: Tensor,
    centered: bool,
    dropout: Dropout,
    dropout_after: bool,
    grad_kept_total: Tensor | None,
    total_dtype: torch.dtype,
    branch_dtype: torch.dtype | None,
) -> NormGradients:
    shape = state.normalized.shape
    gradients = NormGradients(
        total=empty(grad_output, shape, total_dtype),
        branch=None if branch_dtype is None else empty(grad_output, shape, branch_dtype),
        sums=empty(grad_output, (3, shape[1]), torch.float32),
    )
    calls.run(
        "norm_backward",
        {"grad_output": grad_output, "gain": gain, "grad_kept_total": grad_kept_total} | state._asdict(),
        {"grad_total": gradients.total, "grad_branch": gradients.branch, "sums": gradients.sums.view(-1)},
        centered=centered,
        dropout=dropout,
        dropout_after=dropout_after,
    )
    return gradients
