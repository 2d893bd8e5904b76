"""Rotary positions, in place on the queries and keys of one projection. Turning back is the backward pass."""

import triton
import triton.language as tl
from torch import Tensor

from mlmfast.kernels.interface import Rotation
from mlmfast.kernels.opaque import opaque
from mlmfast.kernels.triton_backend.language import Pointer, Scalar, load_float
from mlmfast.kernels.triton_backend.launch import launch, power_of_two, settings
from mlmfast.recording.counts import ceil_div


@triton.jit(do_not_specialize=["rows"])
def rotary_kernel(
    vectors: Pointer,
    cos: Pointer,
    sin: Pointer,
    rows: Scalar,
    BACK: tl.constexpr,
    HEADS: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    """The first HEADS of [rows, ALL_HEADS, 2 HALF], with halves (x, y), become (x cos - y sin, y cos + x sin).

    The tables are [rows, 2 HALF] with equal halves, of which the first is read. A program owns VECTORS queries or
    keys, counted across rows so that no number of heads wastes threads, and works in fp32.
    """
    vector = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)
    row, dims = vector // HEADS, tl.arange(0, BLOCK_HALF)[None, :]
    mask = (row < rows)[:, None] & (dims < HALF)
    angles = row.to(tl.int64)[:, None] * (2 * HALF) + dims
    vectors += (row.to(tl.int64) * ALL_HEADS + vector % HEADS)[:, None] * (2 * HALF) + dims
    x, y = load_float(vectors, mask), load_float(vectors + HALF, mask)
    cosine, sine = load_float(cos + angles, mask), load_float(sin + angles, mask)
    if BACK:
        sine = -sine
    tl.debug_barrier()  # Where a layout gives an element to several threads, all have read it before one writes it.
    tl.store(vectors, x * cosine - y * sine, mask=mask)
    tl.store(vectors + HALF, y * cosine + x * sine, mask=mask)


@opaque
def rotate_(vectors: Tensor, *, rotation: Rotation, heads: int, back: bool) -> None:
    rows, all_heads, head_dim = vectors.shape
    constants = dict(settings("rotary", vectors.device), BLOCK_HALF=power_of_two(head_dim // 2))
    in_program = constants.pop("elements") // constants["BLOCK_HALF"]
    launch(
        rotary_kernel,
        ceil_div(rows * heads, in_program),
        vectors,
        rotation.cos.contiguous(),
        rotation.sin.contiguous(),
        rows,
        BACK=back,
        HEADS=int(heads),
        ALL_HEADS=int(all_heads),
        HALF=int(head_dim) // 2,
        VECTORS=in_program,
        **constants,
    )
