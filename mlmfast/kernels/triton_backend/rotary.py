"""Rotary positions, in place on the queries and keys of one projection. Turning back is the backward pass."""

import triton
import triton.language as tl
from torch import Tensor

from mlmfast.kernels.interface import Rotation
from mlmfast.kernels.opaque import opaque
from mlmfast.kernels.triton_backend.language import Pointer, Scalar, load_float
from mlmfast.kernels.triton_backend.launch import ceil_div, launch, power_of_two, settings


@triton.jit(do_not_specialize=["rows"])
def rotary_kernel(
    qkv: Pointer,
    cos: Pointer,
    sin: Pointer,
    rows: Scalar,
    BACK: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    """Each query and key of [rows, 3, HEADS, 2 HALF], with halves (x, y), becomes (x cos - y sin, y cos + x sin).

    The tables are [rows, 2 HALF] with equal halves, of which the first is read. A program owns VECTORS queries or
    keys, counted across rows so that no number of heads wastes threads, and works in fp32.
    """
    vector = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)
    row, dims = vector // (2 * HEADS), tl.arange(0, BLOCK_HALF)[None, :]
    mask = (row < rows)[:, None] & (dims < HALF)
    angles = row.to(tl.int64)[:, None] * (2 * HALF) + dims
    qkv += (vector + row.to(tl.int64) * HEADS)[:, None] * (2 * HALF) + dims  # Each earlier row has its values too.
    x, y = load_float(qkv, mask), load_float(qkv + HALF, mask)
    cosine, sine = load_float(cos + angles, mask), load_float(sin + angles, mask)
    if BACK:
        sine = -sine
    tl.debug_barrier()  # Where a layout gives an element to several threads, all have read it before one writes it.
    tl.store(qkv, x * cosine - y * sine, mask=mask)
    tl.store(qkv + HALF, y * cosine + x * sine, mask=mask)


@opaque
def rotate_(qkv: Tensor, *, rotation: Rotation, back: bool) -> None:
    rows, _, heads, head_dim = qkv.shape
    constants = dict(settings("rotary", qkv.device), BLOCK_HALF=power_of_two(head_dim // 2))
    vectors = constants.pop("elements") // constants["BLOCK_HALF"]
    launch(
        rotary_kernel,
        ceil_div(2 * rows * heads, vectors),
        qkv,
        rotation.cos.contiguous(),
        rotation.sin.contiguous(),
        rows,
        BACK=back,
        HEADS=int(heads),
        HALF=int(head_dim) // 2,
        VECTORS=vectors,
        **constants,
    )
