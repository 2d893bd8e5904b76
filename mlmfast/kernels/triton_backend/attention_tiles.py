"""How the attention kernels divide packed sequences into tiles, and which launch settings they use.

Sequence s owns the tile numbers from cu_seqlens[s] // BLOCK + s on. That leaves room for all its tiles and
wastes at most one, so the grid follows from shapes alone and one long sequence costs the short ones nothing.
The rows after the last boundary count as one more sequence, without keys, and so receive zeros.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlmfast.kernels.dropout import dropout_numbers
from mlmfast.kernels.interface import Distances, Dropout, Heads, Sequences
from mlmfast.kernels.triton_backend.language import Block, Pointer, Scalar
from mlmfast.kernels.triton_backend.launch import contiguous, power_of_two, settings

# Sizes that change from batch to batch must not cause a compilation each.
UNSPECIALIZED = ("rows_q", "rows_k", "sequences", "window", "reach", "groups", "site", "threshold")
LENGTH_CLASSES = (32, 128, 1024)


def tile_count(rows: int, sequences: int, block: int) -> int:
    return rows // block + sequences + 1


def length_class(longest: int) -> str:
    return next((f"to_{limit}" for limit in LENGTH_CLASSES if longest <= limit), "long")


def table_entry(kernel: str, dtype: torch.dtype, head_dim: int, longest: int, dropout: bool, terms: str | None) -> str:
    """`terms` is "tables" or "bias" where there are terms for distances."""
    case = "wide" if head_dim > 64 else None
    if dtype == torch.float32:
        case = "fp32_wide" if head_dim > 64 else "fp32"
    if terms is not None:
        return f"{kernel}/{case or 'narrow'}/{terms}"
    if case is not None:
        return f"{kernel}/{case}"
    return f"{kernel}/{length_class(longest)}/{'dropout' if dropout else 'plain'}"


class Problem(NamedTuple):
    """The arguments with which every attention kernel ends, in their order there."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_stride: int
    k_stride: int
    v_stride: int
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    seqused_k: Tensor | None
    rows_q: int
    rows_k: int
    sequences: int
    window: int | None
    scale: float
    bias: Tensor | None
    key_table: Tensor | None
    query_table: Tensor | None
    reach: int | None
    seed: Tensor | None
    site: int
    threshold: int
    keep_scale: float


def problem_of(heads: Heads, sequences: Sequences, scale: float, distances: Distances, dropout: Dropout) -> Problem:
    q, k, v = map(with_dense_rows, heads)
    threshold, keep_scale = dropout_numbers(dropout.rate)
    return Problem(
        q=q,
        k=k,
        v=v,
        q_stride=q.stride(0),
        k_stride=k.stride(0),
        v_stride=v.stride(0),
        cu_seqlens_q=sequences.cu_seqlens_q,
        cu_seqlens_k=sequences.cu_seqlens_k,
        seqused_k=sequences.seqused_k,
        rows_q=q.shape[0],
        rows_k=k.shape[0],
        sequences=sequences.number,
        window=sequences.window,
        scale=scale,
        bias=contiguous(distances.bias),
        key_table=contiguous(distances.keys),
        query_table=contiguous(distances.queries),
        reach=distances.reach or None,
        seed=dropout.seed,
        site=dropout.site,
        threshold=threshold,
        keep_scale=keep_scale,
    )


def fp32_precision() -> str:
    """How the tensor cores multiply fp32. Other dtypes ignore it.

    "tf32x3" splits each factor into its nearest TF32 number and the rest, and sums the three products that matter,
    which keeps about 21 bits. The rest of an infinity is NaN, so Triton drops any NaN from the two small products: the
    large one alone gives the infinities and NaNs that an fp32 product would.

    All four kernels must multiply alike: the backward ones subtract the forward one's log-sum-exp from their scores.
    """
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def constants(kernel: str, problem: Problem, sequences: Sequences) -> dict[str, Any]:
    """The maximum lengths only choose tile sizes."""
    q, longest = problem.q, max(sequences.max_seqlen_q, sequences.max_seqlen_k)
    _, heads, head_dim = q.shape
    has_tables = problem.key_table is not None or problem.query_table is not None
    terms = "tables" if has_tables else None if problem.bias is None else "bias"
    entry = table_entry(kernel, q.dtype, head_dim, longest, problem.seed is not None, terms)
    return {
        "HEADS": int(heads),
        "SHARING": int(heads // problem.k.shape[1]),  # query heads for each key head
        "HEAD_DIM": int(head_dim),
        "BLOCK_D": max(16, power_of_two(head_dim)),
        "PRECISION": fp32_precision() if q.dtype == torch.float32 else "tf32",
        **settings(entry, q.device),
    }


def with_dense_rows(tensor: Tensor) -> Tensor:
    """[tokens, heads, head_dim] whose tokens may lie at any stride that keeps offsets within a tile in 32 bits."""
    row_stride, head_stride, stride = tensor.stride()
    return tensor if stride == 1 and head_stride == tensor.shape[2] and row_stride < 2**23 else tensor.contiguous()


@triton.jit
def _boundary(cu_seqlens: Pointer, index: Block, sequences: Scalar, rows: Scalar) -> Block:
    """Clamped, so that a kernel stays in bounds until the assertion about bad boundaries arrives."""
    return tl.minimum(tl.maximum(tl.load(cu_seqlens + index, mask=index <= sequences, other=rows), 0), rows)


@triton.jit
def extent(cu_seqlens: Pointer, sequence: Scalar, sequences: Scalar, rows: Scalar) -> tuple[Scalar, Scalar]:
    """A sequence's first row and its length."""
    start = _boundary(cu_seqlens, sequence, sequences, rows)
    return start, tl.maximum(_boundary(cu_seqlens, sequence + 1, sequences, rows) - start, 0)


@triton.jit
def key_count(seqused_k: Pointer, sequence: Scalar, sequences: Scalar, length: Scalar) -> Scalar:
    if seqused_k is not None:
        length = tl.minimum(tl.maximum(tl.load(seqused_k + sequence, mask=sequence < sequences, other=0), 0), length)
    return tl.where(sequence < sequences, length, 0)


@triton.jit
def find_tile(
    cu_seqlens: Pointer, sequences: Scalar, rows: Scalar, HEADS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[Scalar, Scalar, Scalar, Scalar, Scalar]:
    """This program's head, its sequence with start and length, and its tile's first position in the sequence.

    The search is 32-way, so it takes one load for up to 31 sequences and two for up to 1,023.
    """
    tile = tl.program_id(0) // HEADS
    sequence = tl.full((), 0, tl.int32)
    span = sequences + 1
    while span > 1:
        span = tl.cdiv(span, 32)
        probes = sequence + tl.arange(0, 32) * span
        passed = (probes <= sequences) & (_boundary(cu_seqlens, probes, sequences, rows) // BLOCK + probes <= tile)
        sequence += tl.maximum(tl.sum(passed.to(tl.int32)) - 1, 0) * span
    start, length = extent(cu_seqlens, sequence, sequences, rows)
    return tl.program_id(0) % HEADS, sequence, start, length, tl.maximum(tile - start // BLOCK - sequence, 0) * BLOCK


@triton.jit
def visible_range(
    first: Scalar,
    count: Scalar,
    window: Scalar,
    OWN_BLOCK: tl.constexpr,
    OTHER_BLOCK: tl.constexpr,
    NEVER_EMPTY: tl.constexpr,
) -> tuple[Scalar, Scalar]:
    """Which of the other side's `count` positions a tile that starts at `first` must visit.

    With NEVER_EMPTY that is at least one tile, which adds nothing if all of it is hidden. The loop then has no path
    around it. In the kernels with a bias, that path would zero the sums between the loop's last products and the wait
    for them, and on sm_90 ptxas would then run each product alone (its warning C7515).
    """
    begin = 0
    if window is not None:
        begin = tl.maximum(first - window, 0) // OTHER_BLOCK * OTHER_BLOCK
        count = tl.minimum(count - window, first + OWN_BLOCK) + window
    if NEVER_EMPTY:
        count = tl.maximum(count, begin + 1)
    return begin, count


@triton.jit
def _tile(
    base: Pointer,
    stride: Scalar,
    first: Scalar,
    count: Scalar,
    BLOCK: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple[Pointer, Block]:
    offsets, dims = tl.arange(0, BLOCK), tl.arange(0, BLOCK_D)
    mask = (offsets < count - first)[:, None]
    if HEAD_DIM < BLOCK_D:
        mask &= (dims < HEAD_DIM)[None, :]
    return base + tl.cast(first, tl.int64) * stride + (offsets[:, None] * stride + dims[None, :]), mask


@triton.jit
def load_tile(
    base: Pointer,
    stride: Scalar,
    first: Scalar,
    count: Scalar,
    BLOCK: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> Block:
    """[BLOCK, BLOCK_D] of one head of a sequence, from position `first`, with zeros from position `count` on."""
    pointers, mask = _tile(base, stride, first, count, BLOCK, HEAD_DIM, BLOCK_D)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_tile(
    base: Pointer, stride: Scalar, first: Scalar, count: Scalar, values: Block, HEAD_DIM: tl.constexpr
) -> None:
    pointers, mask = _tile(base, stride, first, count, values.shape[0], HEAD_DIM, values.shape[1])
    tl.store(pointers, values.to(base.dtype.element_ty), mask=mask)


@triton.jit
def head_start(tensor: Pointer, stride: Scalar, start: Scalar, head: Scalar, HEAD_DIM: tl.constexpr) -> Pointer:
    return tensor + start.to(tl.int64) * stride + head * HEAD_DIM


@triton.jit
def score_gradient_factor(scale: Scalar, keep_scale: Scalar, keys: Scalar, window: Scalar) -> Scalar:
    """A softmax over one key is constant. D comes from a rounded O, and would leave noise in place of that 0."""
    constant = keys == 1
    if window is not None:
        constant |= window == 0
    return tl.where(constant, 0.0, tl.cast(scale, tl.float32) * tl.cast(keep_scale, tl.float32))


@triton.jit
def load_statistics(statistics: Pointer, positions: Block, queries: Scalar) -> tuple[Block, Block]:
    """Each query's log-sum-exp and D, in one load, with zeros past the last."""
    pairs = statistics + 2 * positions[:, None] + tl.arange(0, 2)[None, :]
    return tl.split(tl.load(pairs, mask=(positions < queries)[:, None], other=0.0))


@triton.jit
def hide_keys(scores: Block, first_query: Scalar, first_key: Scalar, keys: Scalar, window: Scalar) -> Block:
    """Sets [queries, keys] scores to -inf past the last key and outside the window."""
    offsets = tl.arange(0, scores.shape[1])[None, :]
    if window is not None:
        distance = first_query - first_key + tl.arange(0, scores.shape[0])[:, None] - offsets
        scores = tl.where(tl.abs(distance) <= window, scores, -float("inf"))
    # A branch that all threads take alike: only the last tile pays for the mask.
    if keys - first_key < scores.shape[1]:
        scores = tl.where(offsets < keys - first_key, scores, -float("inf"))
    return scores
