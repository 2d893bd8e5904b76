"""Bias, dropout, residual and LayerNorm or RMSNorm in one pass over memory, and the same backwards."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlmfast.kernels.dropout import dropout_numbers
from mlmfast.kernels.interface import Dropout, Norm, Normed, NormGradients, NormState
from mlmfast.kernels.opaque import opaque
from mlmfast.kernels.triton_backend.dropout import hidden_keep
from mlmfast.kernels.triton_backend.language import Block, Pointer, Scalar, load_float, row_tile
from mlmfast.kernels.triton_backend.launch import contiguous, launch, power_of_two, settings
from mlmfast.recording.counts import ceil_div, smaller

UNSPECIALIZED = ("rows", "site", "threshold")


def whole_row_constants(entry: str, matrix: Tensor) -> dict[str, Any]:
    """Settings for a kernel whose programs hold whole rows. The table gives the elements that one should hold."""
    width = int(matrix.shape[1])
    constants = dict(settings(entry, matrix.device), WIDTH=width, BLOCK=power_of_two(width))
    # Where a thread holds one column, a product would be fused into the first step of its sum across the warp. The
    # lanes would then round differently, and all store their sums to one address.
    constants["enable_fp_fusion"] = False
    elements = constants.pop("elements")
    constants["ROWS"] = elements // constants["BLOCK"] or 1
    if width > elements:
        constants["num_warps"] = min(constants["num_warps"] * constants["BLOCK"] // elements, 16)
    return constants


def empty_copy(output: Tensor, dtype: torch.dtype | None) -> Tensor | None:
    return None if dtype is None else torch.empty_like(output, dtype=dtype)


def empty_state(output: Tensor, dtype: torch.dtype | None) -> NormState:
    """As narrow as the output's copy, if `dtype` says that it has one."""
    return NormState(torch.empty_like(output, dtype=dtype), output.new_empty(output.shape[:1], dtype=torch.float32))


@triton.jit
def normalize(
    total: Block,
    gain: Pointer,
    shift: Pointer,
    eps: Scalar,
    saved_normalized: Pointer,
    saved_inverse_deviation: Pointer,
    row: Block,
    rows: Scalar,
    offsets: Block,
    mask: Block,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> Block:
    """The norm of fp32 rows that hold zeros outside the mask. Saves what the backward kernel needs."""
    columns = tl.arange(0, total.shape[1])
    if CENTERED:
        total -= tl.sum(total, 1)[:, None] * (1 / WIDTH)
    centered = tl.where(mask, total, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centered * centered, 1) * (1 / WIDTH) + tl.cast(eps, tl.float32))
    normalized = centered * inverse_deviation[:, None]
    if saved_normalized is not None:
        tl.store(saved_normalized + offsets, normalized, mask=mask)
        tl.store(saved_inverse_deviation + row, inverse_deviation, mask=row < rows)
    inside = columns < WIDTH
    result = normalized * load_float(gain + columns, inside)[None, :]
    if shift is not None:
        result += load_float(shift + columns, inside)[None, :]
    return result


@triton.jit(do_not_specialize=UNSPECIALIZED)
def residual_norm_kernel(
    values: Pointer,
    bias: Pointer,
    residual: Pointer,
    gain: Pointer,
    shift: Pointer,
    stream: Pointer,
    output: Pointer,
    output_copy: Pointer,
    normalized: Pointer,
    inverse_deviation: Pointer,
    rows: Scalar,
    eps: Scalar,
    seed: Pointer,
    site: Scalar,
    threshold: Scalar,
    keep_scale: Scalar,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """output = norm(dropout(values + bias) + residual) on [rows, WIDTH]. A program holds ROWS rows in fp32.

    A pre-norm model carries the sum on, and gets it in `stream`. A post-norm model carries an fp32 output on, and
    its next products read `output_copy`, in 16 bits.
    """
    columns = tl.arange(0, BLOCK)
    row, offsets, mask = row_tile(tl.program_id(0) * ROWS, rows, columns, WIDTH, ROWS)
    total = load_float(values + offsets, mask)
    if bias is not None:
        total += load_float(bias + columns, columns < WIDTH)[None, :]
    if seed is not None:
        total = tl.where(hidden_keep(seed, site, threshold, row, columns), total * tl.cast(keep_scale, tl.float32), 0.0)
    if residual is not None:
        total += load_float(residual + offsets, mask)
    if stream is not None:
        tl.store(stream + offsets, total, mask=mask)
    result = normalize(
        total, gain, shift, eps, normalized, inverse_deviation, row, rows, offsets, mask, CENTERED, WIDTH
    )
    tl.store(output + offsets, result, mask=mask)
    if output_copy is not None:
        tl.store(output_copy + offsets, result, mask=mask)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def norm_backward_kernel(
    grad_output: Pointer,
    normalized: Pointer,
    inverse_deviation: Pointer,
    gain: Pointer,
    grad_stream: Pointer,
    grad_total: Pointer,
    grad_values: Pointer,
    partial_sums: Pointer,
    rows: Scalar,
    seed: Pointer,
    site: Scalar,
    threshold: Scalar,
    keep_scale: Scalar,
    CENTERED: tl.constexpr,
    DROPOUT_AFTER: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """With x the normalized row and g = grad_output * gain: grad_total = (g - mean(g) - x mean(g x)) / deviation.

    RMSNorm has no mean(g). Any `grad_stream` is added to that. A program strides over tiles of ROWS rows. It keeps its
    own fp32 sums for the gradients of the gain, the shift and the bias, and writes them to its row of the
    [programs, 3, WIDTH] partial sums.
    """
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gains = load_float(gain + columns, inside)[None, :]
    grad_gain = tl.zeros((BLOCK,), tl.float32)
    grad_shift = tl.zeros((BLOCK,), tl.float32)
    grad_bias = tl.zeros((BLOCK,), tl.float32)
    for first_row in tl.range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        row, offsets, mask = row_tile(first_row, rows, columns, WIDTH, ROWS)
        upstream = load_float(grad_output + offsets, mask)
        x = load_float(normalized + offsets, mask)
        inverse = load_float(inverse_deviation + row, row < rows)
        if seed is not None:
            keep = tl.where(hidden_keep(seed, site, threshold, row, columns), tl.cast(keep_scale, tl.float32), 0.0)
            if DROPOUT_AFTER:
                upstream *= keep
        grad_gain += tl.sum(upstream * x, 0)
        grad_shift += tl.sum(upstream, 0)
        scaled = upstream * gains
        correction = x * tl.sum(scaled * x, 1)[:, None]
        if CENTERED:
            correction += tl.sum(scaled, 1)[:, None]
        gradient = (scaled - correction * (1 / WIDTH)) * inverse[:, None]
        if grad_stream is not None:
            gradient += load_float(grad_stream + offsets, mask)
        tl.store(grad_total + offsets, gradient, mask=mask)
        if grad_values is not None:
            if seed is not None:
                gradient *= keep
            tl.store(grad_values + offsets, gradient, mask=mask)
        grad_bias += tl.sum(gradient, 0)
    partial_sums += tl.program_id(0) * 3 * WIDTH + columns
    tl.store(partial_sums, grad_gain, mask=inside)
    tl.store(partial_sums + WIDTH, grad_shift, mask=inside)
    tl.store(partial_sums + 2 * WIDTH, grad_bias, mask=inside)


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
    output = values.new_empty(values.shape, dtype=dtype)
    output_copy = empty_copy(output, copy_dtype)
    state = empty_state(output, copy_dtype) if save else None
    normalized, inverse_deviation = state or (None, None)
    total = values.new_empty(values.shape, dtype=torch.float32) if keep_total else None
    rows, constants = values.shape[0], whole_row_constants("residual_norm", output)
    threshold, keep_scale = dropout_numbers(dropout.rate)
    launch(
        residual_norm_kernel,
        ceil_div(rows, constants["ROWS"]),
        values.contiguous(),
        contiguous(bias),
        contiguous(residual),
        norm.gain.contiguous(),
        contiguous(norm.shift),
        total,
        output,
        output_copy,
        normalized,
        inverse_deviation,
        rows,
        norm.eps,
        dropout.seed,
        dropout.site,
        threshold,
        keep_scale,
        CENTERED=norm.centered,
        **constants,
    )
    return Normed(output, state, total, output_copy)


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
    state = NormState(state.normalized.contiguous(), state.inverse_deviation.contiguous())
    rows, width = state.normalized.shape
    entry = "norm_backward" if grad_kept_total is None else "pre_norm_backward"
    constants = whole_row_constants(entry, state.normalized)
    if width > 2048:  # Rows this wide, held several stages deep, would not fit in shared memory.
        constants["STAGES"] = 1
    programs = smaller(constants.pop("programs"), ceil_div(rows, constants["ROWS"]))
    grad_total = torch.empty_like(state.normalized, dtype=total_dtype)
    grad_branch = None if branch_dtype is None else torch.empty_like(state.normalized, dtype=branch_dtype)
    partial_sums = state.inverse_deviation.new_empty((programs, 3, width))
    threshold, keep_scale = dropout_numbers(dropout.rate)
    launch(
        norm_backward_kernel,
        programs,
        grad_output.contiguous(),
        state.normalized,
        state.inverse_deviation,
        gain.contiguous(),
        contiguous(grad_kept_total),
        grad_total,
        grad_branch,
        partial_sums,
        rows,
        dropout.seed,
        dropout.site,
        threshold,
        keep_scale,
        CENTERED=centered,
        DROPOUT_AFTER=dropout_after,
        **constants,
    )
    return NormGradients(grad_total, grad_branch, partial_sums.sum(0))
