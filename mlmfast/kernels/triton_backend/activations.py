"""An activation in one pass over memory, forwards and backwards: with a bias, or gated and with its dropout."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlmfast.kernels.dropout import dropout_numbers
from mlmfast.kernels.interface import ActivationGradients, Dropout
from mlmfast.kernels.opaque import opaque
from mlmfast.kernels.triton_backend.dropout import hidden_keep
from mlmfast.kernels.triton_backend.language import LOG2_E, Block, Pointer, Scalar, load_float, row_tile
from mlmfast.kernels.triton_backend.launch import contiguous, launch
from mlmfast.kernels.triton_backend.layer_norm import UNSPECIALIZED
from mlmfast.kernels.triton_backend.rows import column_strips, own_strip, store_partial_sum, strip_constants


@triton.jit
def _sigmoid(z: Block) -> tuple[Block, Block]:
    """With its derivative. As s (1 - s), that would magnify the error of a card's approximate division near s = 1."""
    decay = tl.exp2(tl.abs(z) * -LOG2_E)
    larger = 1 / (1 + decay)
    smaller = decay * larger
    return tl.where(z > 0, larger, smaller), larger * smaller


@triton.jit
def gate_of(x: Block, FUNCTION: tl.constexpr, SINGLE: tl.constexpr) -> tuple[Block, Block]:
    """function(x) / x and its derivative. For GELU they are the normal distribution and its density."""
    if FUNCTION == "silu":
        gate, slope = _sigmoid(x)
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(u)) / 2 = sigmoid(2 u), with u = sqrt(2 / pi) (x + 0.044715 x^3)
        gate, slope = _sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        slope *= 1.5957691216057308 * (1 + 0.134145 * x * x)
    else:
        bell = tl.exp2(x * x * (-0.5 * LOG2_E))
        slope = bell * 0.3989422804014327
        if SINGLE:
            gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        else:
            # At two bytes an element, `erf` takes longer than the memory does. Abramowitz and Stegun's 26.2.17
            # takes half the instructions and is within 7.5e-8, about one fp32 rounding of the gate.
            root = tl.rsqrt(1 + 0.2316419 * tl.abs(x))
            t = root * root
            tail = (
                bell * t * (0.127414796 + t * (-0.142248368 + t * (0.710706871 + t * (t * 0.530702714 - 0.726576013))))
            )
            gate = tl.where(x > 0, 1 - tail, tail)
    return gate, slope


@triton.jit(do_not_specialize=["rows"])
def bias_activation_kernel(
    values: Pointer,
    bias: Pointer,
    output: Pointer,
    rows: Scalar,
    FUNCTION: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """output = function(values + bias) on [rows, WIDTH], computed in fp32. A program owns one tile."""
    group, _, columns = own_strip(WIDTH, COLUMNS)
    _, offsets, mask = row_tile(group * ROWS, rows, columns, WIDTH, ROWS)
    x = load_float(values + offsets, mask)
    if bias is not None:
        x += load_float(bias + columns, columns < WIDTH)[None, :]
    gate, _ = gate_of(x, FUNCTION, output.dtype.element_ty == tl.float32)
    tl.store(output + offsets, x * gate, mask=mask)


@triton.jit(do_not_specialize=["rows"])
def bias_activation_backward_kernel(
    grad_output: Pointer,
    values: Pointer,
    bias: Pointer,
    grad_values: Pointer,
    partial_sums: Pointer,
    rows: Scalar,
    FUNCTION: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """grad_values = grad_output * function'(values + bias). A program strides down a strip, and sums it in fp32."""
    group, groups, columns = own_strip(WIDTH, COLUMNS)
    if bias is not None:
        biases = load_float(bias + columns, columns < WIDTH)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_row in tl.range(group * ROWS, rows, groups * ROWS, num_stages=STAGES):
        _, offsets, mask = row_tile(first_row, rows, columns, WIDTH, ROWS)
        x = load_float(values + offsets, mask)
        if bias is not None:
            x += biases
        gate, slope = gate_of(x, FUNCTION, grad_values.dtype.element_ty == tl.float32)
        gradient = load_float(grad_output + offsets, mask) * (gate + x * slope)
        tl.store(grad_values + offsets, gradient, mask=mask)
        total += gradient
    store_partial_sum(partial_sums, group, columns, total, WIDTH)


@opaque
def bias_activation(values: Tensor, *, bias: Tensor | None, function: str) -> Tensor:
    values = values.contiguous()
    output = torch.empty_like(values)
    programs, constants = strip_constants("bias_activation", values)
    launch(
        bias_activation_kernel,
        programs,
        values,
        contiguous(bias),
        output,
        values.shape[0],
        FUNCTION=function,
        **constants,
    )
    return output


@opaque
def bias_activation_backward(
    grad_output: Tensor, *, values: Tensor, bias: Tensor | None, function: str
) -> ActivationGradients:
    values = values.contiguous()
    grad_values = torch.empty_like(values)
    programs, constants = strip_constants("bias_activation_backward", values)
    groups = programs // column_strips(constants)
    partial_sums = values.new_empty((groups, values.shape[1]), dtype=torch.float32)
    launch(
        bias_activation_backward_kernel,
        programs,
        grad_output.contiguous(),
        values,
        contiguous(bias),
        grad_values,
        partial_sums,
        values.shape[0],
        FUNCTION=function,
        **constants,
    )
    return ActivationGradients(grad_values, partial_sums.sum(0))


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
