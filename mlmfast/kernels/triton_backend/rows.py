"""Gathering rows and summing them, on a grid of column strips that the activations share."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlmfast.kernels.opaque import opaque
from mlmfast.kernels.triton_backend.language import Block, Pointer, Scalar, load_float, row_tile
from mlmfast.kernels.triton_backend.launch import launch, power_of_two, settings
from mlmfast.recording.counts import ceil_div, smaller


def column_strips(constants: dict[str, Any]) -> int:
    return ceil_div(constants["WIDTH"], constants["COLUMNS"])


def strip_constants(entry: str, matrix: Tensor) -> tuple[int, dict[str, Any]]:
    """The number of programs, and their settings. A table entry with "programs" caps the number."""
    constants = dict(settings(entry, matrix.device))
    rows, width = matrix.shape
    columns = min(constants["COLUMNS"], power_of_two(width))
    constants |= {"WIDTH": int(width), "COLUMNS": columns, "ROWS": constants["ROWS"] * constants["COLUMNS"] // columns}
    groups = ceil_div(rows, constants["ROWS"])
    if "programs" in constants:
        groups = smaller(groups, ceil_div(constants.pop("programs"), column_strips(constants)))
    return groups * column_strips(constants), constants


@triton.jit
def own_strip(WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[Scalar, Scalar, Block]:
    """This program's group of rows, the number of groups, and its columns."""
    STRIPS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    columns = tl.program_id(0) % STRIPS * COLUMNS + tl.arange(0, COLUMNS)
    return tl.program_id(0) // STRIPS, tl.num_programs(0) // STRIPS, columns


@triton.jit
def store_partial_sum(partial_sums: Pointer, group: Scalar, columns: Block, total: Block, WIDTH: tl.constexpr) -> None:
    tl.store(partial_sums + group * WIDTH + columns, tl.sum(total, 0), mask=columns < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def gather_rows_kernel(
    values: Pointer,
    index: Pointer,
    output: Pointer,
    rows: Scalar,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """output = values[index] in the output's dtype, with zeros where the index is -1. A program owns one tile."""
    group, _, columns = own_strip(WIDTH, COLUMNS)
    row, offsets, mask = row_tile(group * ROWS, rows, columns, WIDTH, ROWS)
    source = tl.load(index + row, mask=row < rows, other=-1).to(tl.int64)[:, None]
    tl.store(output + offsets, load_float(values + source * WIDTH + columns[None, :], mask & (source >= 0)), mask=mask)


@triton.jit(do_not_specialize=["rows"])
def column_sum_kernel(
    values: Pointer,
    partial_sums: Pointer,
    rows: Scalar,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The first stage of a sum over the rows of [rows, WIDTH]. A program strides down a strip, in fp32."""
    group, groups, columns = own_strip(WIDTH, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_row in tl.range(group * ROWS, rows, groups * ROWS, num_stages=STAGES):
        _, offsets, mask = row_tile(first_row, rows, columns, WIDTH, ROWS)
        total += load_float(values + offsets, mask)
    store_partial_sum(partial_sums, group, columns, total, WIDTH)


@opaque
def gather_rows(values: Tensor, *, index: Tensor, dtype: torch.dtype) -> Tensor:
    output = values.new_empty((index.shape[0], values.shape[1]), dtype=dtype)
    programs, constants = strip_constants("gather_rows", output)
    launch(gather_rows_kernel, programs, values.contiguous(), index, output, index.shape[0], **constants)
    return output


@opaque
def column_sum(values: Tensor) -> Tensor:
    """The fp32 sum of all rows."""
    programs, constants = strip_constants("column_sum", values)
    partial_sums = values.new_empty((programs // column_strips(constants), values.shape[1]), dtype=torch.float32)
    launch(column_sum_kernel, programs, values.contiguous(), partial_sums, values.shape[0], **constants)
    return partial_sums.sum(0)
