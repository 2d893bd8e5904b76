"""LayerNorm and RMSNorm with what surrounds them: bias, dropout and residual.

A copy of the output would be a pass of its own here, so `copy_dtype` gets none.
"""

import torch
from torch import Tensor

from mlmfast.kernels.interface import Dropout, Norm, Normed, NormGradients, NormState
from mlmfast.kernels.opaque import opaque
from mlmfast.kernels.torch_backend.dropout import drop
from mlmfast.kernels.torch_backend.precision import wide_dtype, widened, without_autocast


def normalize(total: Tensor, norm: Norm, dtype: torch.dtype, save: bool) -> tuple[Tensor, NormState | None]:
    """The output stays in the total's dtype. The state is for an output in `dtype`."""
    gain, shift = norm.gain.to(total.dtype), None if norm.shift is None else norm.shift.to(total.dtype)
    if norm.centered and not save:
        return torch.layer_norm(total, gain.shape, gain, shift, norm.eps), None
    if norm.centered:
        normalized, _, inverse_deviation = torch.native_layer_norm(total, gain.shape, None, None, norm.eps)
    else:
        inverse_deviation = (total.square().mean(1, keepdim=True) + norm.eps).rsqrt()
        normalized = total * inverse_deviation
    output = normalized * gain if shift is None else torch.addcmul(shift, normalized, gain)
    return output, NormState(normalized.to(dtype), inverse_deviation.flatten()) if save else None


@opaque
@without_autocast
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
    total = drop(widened(values) if bias is None else widened(values) + bias, dropout)
    if residual is not None:
        total = total + residual
    if keep_total and total is values:  # The caller may add to the total in place.
        total = total.clone()
    output, state = normalize(total, norm, dtype, save)
    return Normed(output.to(dtype), state, total if keep_total else None)


@opaque
@without_autocast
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
    wide = wide_dtype(state.normalized)
    upstream, gain = grad_output.to(wide).contiguous(), gain.to(wide)
    if dropout_after:
        upstream = drop(upstream, dropout)
    # torch's kernel is told that its input had mean 0 and deviation 1, as the saved rows have, and the true deviation
    # is applied afterwards. Of the shift it reads only the shape, so the gain stands in for it.
    inverse_deviation = state.inverse_deviation[:, None]
    mean, deviation = torch.zeros_like(inverse_deviation), torch.ones_like(inverse_deviation)
    grad_total, grad_gain, grad_shift = torch.ops.aten.native_layer_norm_backward(
        upstream, state.normalized.to(wide), gain.shape, mean, deviation, gain, gain, [True, True, True]
    )
    if not centered:  # That kernel has subtracted this mean.
        grad_total += (upstream * gain).mean(1, keepdim=True)
    grad_total *= inverse_deviation
    if grad_kept_total is not None:
        grad_total += grad_kept_total
    grad_branch = grad_total if dropout_after else drop(grad_total, dropout)
    return NormGradients(
        grad_total.to(total_dtype),
        None if branch_dtype is None else grad_branch.to(branch_dtype, copy=grad_branch is grad_total),
        torch.stack([grad_gain, grad_shift, grad_branch.sum(0)]),
    )
