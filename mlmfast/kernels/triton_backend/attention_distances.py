"""Attention's terms for the distance between a query and a key: a bias, and DeBERTa's two products with tables.

A square tile of B × B scores has 2 B - 1 distances, which are adjacent rows of a table: its *band*. The tile's queries,
or its keys, take one product with the band, and a gather inside the program moves each row of that to its diagonals.
The backward pass gathers the other way. So nothing as large as length × length is in memory, and no length × table
either.

Tiles are [queries, keys] or [keys, queries]. SIGN is 1 for the first and -1 for the second, so that an element's place
in the band is SIGN (row - column) + B - 1 in both.

Loops over such tiles turn off `licm`, which would hoist more indices and addresses than the registers hold.
"""

import triton
import triton.language as tl

from mlmfast.kernels.triton_backend.language import Block, Pointer, Scalar


@triton.jit
def band_start(reach: Scalar, first_query: Scalar, first_key: Scalar, BLOCK: tl.constexpr) -> Scalar:
    return reach + first_query - first_key - (BLOCK - 1)


@triton.jit
def band_offsets(
    reach: Scalar,
    start: Scalar,
    head: Scalar,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple[Scalar, Block, Block]:
    """In a [2 reach, HEADS, HEAD_DIM] table: the band's 64-bit offset, its elements' offsets from that, and a mask."""
    places, dims = tl.arange(0, 2 * BLOCK), tl.arange(0, BLOCK_D)
    mask = ((start + places >= 0) & (start + places < 2 * reach))[:, None]
    if HEAD_DIM < BLOCK_D:
        mask &= (dims < HEAD_DIM)[None, :]
    return (
        (tl.cast(start, tl.int64) * HEADS + head) * HEAD_DIM,
        places[:, None] * (HEADS * HEAD_DIM) + dims[None, :],
        mask,
    )


@triton.jit
def load_band(
    table: Pointer, reach: Scalar, start: Scalar, head: Scalar, like: Block, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr
) -> Block:
    """[2 B, BLOCK_D], for a tile of vectors `like` [B, BLOCK_D]."""
    first, offsets, mask = band_offsets(reach, start, head, HEADS, HEAD_DIM, like.shape[0], like.shape[1])
    return tl.load(table + first + offsets, mask=mask, other=0.0)


@triton.jit
def add_terms(
    scores: Block,
    row_vectors: Block,
    column_vectors: Block,
    row_table: Pointer,
    column_table: Pointer,
    bias: Pointer,
    reach: Scalar,
    start: Scalar,
    head: Scalar,
    scale: Scalar,
    SIGN: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
) -> Block:
    """Adds to scores that are not yet scaled. The rows' vectors meet `row_table`, and the columns' the other."""
    BLOCK: tl.constexpr = scores.shape[0]
    tl.static_assert(scores.shape[1] == BLOCK)
    places = SIGN * (tl.arange(0, BLOCK)[:, None] - tl.arange(0, BLOCK)[None, :]) + (BLOCK - 1)
    if row_table is not None:
        band = load_band(row_table, reach, start, head, row_vectors, HEADS, HEAD_DIM)
        scores += tl.gather(tl.dot(row_vectors, tl.trans(band), input_precision=PRECISION), places, 1)
    if column_table is not None:
        band = load_band(column_table, reach, start, head, column_vectors, HEADS, HEAD_DIM)
        scores += tl.gather(tl.dot(band, tl.trans(column_vectors), input_precision=PRECISION), places, 0)
    if bias is not None:
        inside = (start + places >= 0) & (start + places < 2 * reach)
        biases = tl.load(bias + (head * 2 * reach + start) + places, mask=inside, other=0.0)
        scores += biases.to(tl.float32) * (1 / tl.cast(scale, tl.float32))
    return scores


@triton.jit
def by_distance(grad_scores: Block, SIGN: tl.constexpr) -> Block:
    """[B, B] to [B, 2 B]: each row's elements at their places in the band, and zeros in the other places."""
    BLOCK: tl.constexpr = grad_scores.shape[0]
    columns = tl.arange(0, BLOCK)[:, None] - SIGN * (tl.arange(0, 2 * BLOCK)[None, :] - (BLOCK - 1))
    gathered = tl.gather(grad_scores, columns & (BLOCK - 1), 1)
    return tl.where((columns >= 0) & (columns < BLOCK), gathered, tl.zeros_like(gathered))
