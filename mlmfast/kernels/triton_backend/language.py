"""The words that the Triton kernels share."""

from typing import TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor

LOG2_E = tl.constexpr(1.4426950408889634)
# A running maximum starts here and not at -inf, so that a row with nothing in it never computes inf - inf.
LOWEST = tl.constexpr(-1e30)


@triton.jit
def load_float(pointers: Pointer, mask: Block) -> Block:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def row_tile(
    first_row: Scalar, rows: Scalar, columns: Block, WIDTH: tl.constexpr, ROWS: tl.constexpr
) -> tuple[Block, Block, Block]:
    """The row numbers, 64-bit offsets and mask of a tile of a contiguous [rows, WIDTH] matrix."""
    row = first_row + tl.arange(0, ROWS)
    offsets = row.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    return row, offsets, (row < rows)[:, None] & (columns < WIDTH)[None, :]
