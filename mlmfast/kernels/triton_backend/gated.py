"""A gated activation and its dropout in one pass over memory, and the same backwards."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlmfast.kernels.dropout import dropout_numbers
from mlmfast.kernels.interface import Dropout
from mlmfast.kernels.opaque import opaque
from mlmfast.kernels.triton_backend.activations import gate_of
from mlmfast.kernels.triton_backend.dropout import hidden_keep
from mlmfast.kernels.triton_backend.language import Pointer, Scalar, load_float, row_tile
from mlmfast.kernels.triton_backend.launch import launch
from mlmfast.kernels.triton_backend.layer_norm import UNSPECIALIZED
from mlmfast.kernels.triton_backend.rows import own_strip, strip_constants


@triton.jit(do_not_specialize=UNSPECIALIZED)
def gated_activation_kernel(
    values: Pointer,
    output: Pointer,
    rows: Scalar,
    seed: Pointer,
    site: Scalar,
    threshold: Scalar,
    keep_scale: Scalar,
    FUNCTION: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """output = dropout(function(x) y), where a row of the [rows, 2 WIDTH] values is x, then y.

    A program owns one tile of the output, and works in fp32.
    """
    group, _, columns = own_strip(WIDTH, COLUMNS)
    row, offsets, mask = row_tile(group * ROWS, rows, columns, WIDTH, ROWS)
    values += offsets + row.to(tl.int64)[:, None] * WIDTH
    x, y = load_float(values, mask), load_float(values + WIDTH, mask)
    share, _ = gate_of(x, FUNCTION, output.dtype.element_ty == tl.float32)
    result = x * share * y
    if seed is not None:
        result *= tl.where(hidden_keep(seed, site, threshold, row, columns), tl.cast(keep_scale, tl.float32), 0.0)
    tl.store(output + offsets, result, mask=mask)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def gated_activation_backward_kernel(
    grad_output: Pointer,
    values: Pointer,
    grad_values: Pointer,
    rows: Scalar,
    seed: Pointer,
    site: Scalar,
    threshold: Scalar,
    keep_scale: Scalar,
    FUNCTION: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With g = dropout(grad_output): grad x = g y function'(x) and grad y = g function(x). Tiled as above."""
    group, _, columns = own_strip(WIDTH, COLUMNS)
    row, offsets, mask = row_tile(group * ROWS, rows, columns, WIDTH, ROWS)
    upstream = load_float(grad_output + offsets, mask)
    if seed is not None:
        upstream *= tl.where(hidden_keep(seed, site, threshold, row, columns), tl.cast(keep_scale, tl.float32), 0.0)
    offsets += row.to(tl.int64)[:, None] * WIDTH
    x, y = load_float(values + offsets, mask), load_float(values + offsets + WIDTH, mask)
    share, slope = gate_of(x, FUNCTION, grad_values.dtype.element_ty == tl.float32)
    tl.store(grad_values + offsets, upstream * y * (share + x * slope), mask=mask)
    tl.store(grad_values + offsets + WIDTH, upstream * x * share, mask=mask)


@opaque
def gated_activation(values: Tensor, *, function: str, dropout: Dropout) -> Tensor:
    rows, width = values.shape
    output = values.new_empty((rows, width // 2))
    programs, constants = strip_constants("gated_activation", output)
    threshold, keep_scale = dropout_numbers(dropout.rate)
    launch(
        gated_activation_kernel,
        programs,
        values.contiguous(),
        output,
        rows,
        dropout.seed,
        dropout.site,
        threshold,
        keep_scale,
        FUNCTION=function,
        **constants,
    )
    return output


@opaque
def gated_activation_backward(grad_output: Tensor, *, values: Tensor, function: str, dropout: Dropout) -> Tensor:
    values = values.contiguous()
    grad_values = torch.empty_like(values)
    programs, constants = strip_constants("gated_activation_backward", grad_output)
    threshold, keep_scale = dropout_numbers(dropout.rate)
    launch(
        gated_activation_backward_kernel,
        programs,
        grad_output.contiguous(),
        values,
        grad_values,
        values.shape[0],
        dropout.seed,
        dropout.site,
        threshold,
        keep_scale,
        FUNCTION=function,
        **constants,
    )
    return grad_values
