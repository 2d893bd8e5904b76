"""The gradients of attention's terms for distances: dS summed along each diagonal, over all sequences.

    d bias[d] = Σ dS[i, j]      d keys[d] = scale Σ dS[i, j] q[i]      d queries[d] = scale Σ dS[i, j] k[j]

for i - j = d. All tiles on one diagonal share a band, so a program that walks down a diagonal keeps these sums in
registers. There are no atomics, so the result repeats bit for bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlmfast.kernels.interface import Distances, Sequences
from mlmfast.kernels.triton_backend import attention_tiles as tiles
from mlmfast.kernels.triton_backend.attention_distances import add_terms, band_offsets, band_start, by_distance
from mlmfast.kernels.triton_backend.dropout import KEYS, QUERIES, drop, make_key, offset_words, start_word
from mlmfast.kernels.triton_backend.language import LOG2_E, Pointer, Scalar
from mlmfast.kernels.triton_backend.launch import launch
from mlmfast.recording.counts import ceil_div, larger, smaller


@triton.jit(do_not_specialize=tiles.UNSPECIALIZED)
def attention_distance_gradient_kernel(
    grad_output: Pointer,
    statistics: Pointer,
    grad_bias: Pointer,
    grad_key_table: Pointer,
    grad_query_table: Pointer,
    groups: Scalar,
    q: Pointer,
    k: Pointer,
    v: Pointer,
    q_stride: Scalar,
    k_stride: Scalar,
    v_stride: Scalar,
    cu_seqlens_q: Pointer,
    cu_seqlens_k: Pointer,
    seqused_k: Pointer,
    rows_q: Scalar,
    rows_k: Scalar,
    sequences: Scalar,
    window: Scalar,
    scale: Scalar,
    bias: Pointer,
    key_table: Pointer,
    query_table: Pointer,
    reach: Scalar,
    seed: Pointer,
    site: Scalar,
    threshold: Scalar,
    keep_scale: Scalar,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One program owns one diagonal of tiles, of one head, in every `groups`th sequence. It sums in fp32.

    The bands of neighbouring diagonals overlap by half, and those of the even diagonals do not. So each group writes
    two partial sums of each table, one from its even diagonals and one from its odd ones.
    """
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    head, group = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS % groups
    diagonal = tl.program_id(0) // HEADS // groups
    lead = (diagonal + 1 - tl.cdiv(reach, BLOCK_Q)) * BLOCK_Q  # a tile's first query minus its first key
    start = band_start(reach, lead, 0, BLOCK_Q)
    scale_log2 = tl.cast(scale, tl.float32) * LOG2_E
    table_factor = tl.cast(keep_scale, tl.float32) * tl.cast(scale, tl.float32)
    bias_sums = tl.zeros((2 * BLOCK_Q,), tl.float32)
    key_sums = tl.zeros((2 * BLOCK_Q, BLOCK_D), tl.float32)
    query_sums = tl.zeros((2 * BLOCK_Q, BLOCK_D), tl.float32)
    for sequence in tl.range(group, sequences, groups, disable_licm=True):
        first_row, queries = tiles.extent(cu_seqlens_q, sequence, sequences, rows_q)
        keys = tiles.key_count(seqused_k, sequence, sequences, queries)
        keys = tl.where(tiles.score_gradient_factor(1.0, keep_scale, keys, window) == 0, 0, keys)
        head_q = tiles.head_start(q, q_stride, first_row, head, HEAD_DIM)
        head_k = tiles.head_start(k, k_stride, first_row, head, HEAD_DIM)
        head_v = tiles.head_start(v, v_stride, first_row, head, HEAD_DIM)
        head_upstream = tiles.head_start(grad_output, WIDTH, first_row, head, HEAD_DIM)
        head_statistics = statistics + 2 * (head.to(tl.int64) * rows_q + first_row)
        if seed is not None:
            random_key = make_key(seed, site, sequence * HEADS + head)
        for first_key in tl.range(tl.maximum(-lead, 0), tl.minimum(keys, queries - lead), BLOCK_K, disable_licm=True):
            first_query = first_key + lead
            q_tile = tiles.load_tile(head_q, q_stride, first_query, queries, BLOCK_Q, HEAD_DIM, BLOCK_D)
            k_tile = tiles.load_tile(head_k, k_stride, first_key, keys, BLOCK_K, HEAD_DIM, BLOCK_D)
            scores = tl.dot(q_tile, tl.trans(k_tile), input_precision=PRECISION)
            scores = add_terms(
                scores,
                q_tile,
                k_tile,
                key_table,
                query_table,
                bias,
                reach,
                start,
                head,
                scale,
                1,
                HEADS,
                HEAD_DIM,
                PRECISION,
            )
            scores = tiles.hide_keys(scores, first_query, first_key, keys, window)
            positions = first_query + tl.arange(0, BLOCK_Q)
            normalizer, delta = tiles.load_statistics(head_statistics, positions, queries)
            weights = tl.exp2(scores * scale_log2 - tl.where(positions < queries, normalizer, float("inf"))[:, None])

            upstream = tiles.load_tile(head_upstream, WIDTH, first_query, queries, BLOCK_Q, HEAD_DIM, BLOCK_D)
            v_tile = tiles.load_tile(head_v, v_stride, first_key, keys, BLOCK_K, HEAD_DIM, BLOCK_D)
            grad_weights = tl.dot(upstream, tl.trans(v_tile), input_precision=PRECISION)
            if seed is not None:
                query_words = offset_words(random_key, QUERIES, first_query, BLOCK_Q)
                key_words = offset_words(random_key, KEYS, first_key, BLOCK_K)
                tile_word = start_word(random_key, QUERIES, first_query) * start_word(random_key, KEYS, first_key)
                grad_weights = drop(grad_weights, query_words, key_words, tile_word, threshold)
            grad_scores = weights * (grad_weights - delta[:, None])
            if bias is not None:
                bias_sums += tl.sum(by_distance(grad_scores, 1), 0)
            rounded = grad_scores.to(q_tile.dtype)
            # These products must not accumulate in place. On sm_90, Triton would leave them running while it copies the
            # next tiles over their operands: it adds a buffer only for a tile that no synchronous product reads too.
            # Scaling each result here makes it wait for them.
            if key_table is not None:
                by_query = by_distance(rounded, 1)
                key_sums += table_factor * tl.dot(tl.trans(by_query), q_tile, input_precision=PRECISION)
            if query_table is not None:
                by_key = by_distance(tl.trans(rounded), -1)
                query_sums += table_factor * tl.dot(tl.trans(by_key), k_tile, input_precision=PRECISION)

    partial = (2 * group + diagonal % 2).to(tl.int64)
    if bias is not None:
        bias_sums *= tl.cast(keep_scale, tl.float32)
        places = start + tl.arange(0, 2 * BLOCK_Q)
        inside = (places >= 0) & (places < 2 * reach)
        tl.store(grad_bias + (partial * HEADS + head) * 2 * reach + places, bias_sums, mask=inside)
    first, offsets, mask = band_offsets(reach, start, head, HEADS, HEAD_DIM, BLOCK_Q, BLOCK_D)
    first += partial * 2 * reach * WIDTH
    if key_table is not None:
        tl.store(grad_key_table + first + offsets, key_sums, mask=mask)
    if query_table is not None:
        tl.store(grad_query_table + first + offsets, query_sums, mask=mask)


def distance_gradients(
    grad_output: Tensor, statistics: Tensor, problem: tiles.Problem, sequences: Sequences
) -> Distances:
    """`statistics` comes from the kernel for the queries' gradient."""
    assert problem.reach is not None
    constants = tiles.constants("attention_distance_gradient", problem, sequences)
    programs_in_group = (2 * ceil_div(problem.reach, constants["BLOCK_Q"]) - 1) * constants["HEADS"]
    # Enough groups to fill the card and no more, since each has partial sums of its own.
    groups = larger(smaller(ceil_div(constants.pop("programs"), programs_in_group), problem.sequences), 1)
    partial_sums = Distances._make(
        None if table is None else table.new_zeros((2 * groups, *table.shape), dtype=torch.float32)
        for table in (problem.bias, problem.key_table, problem.query_table)
    )
    launch(
        attention_distance_gradient_kernel,
        groups * programs_in_group,
        grad_output,
        statistics,
        partial_sums.bias,
        partial_sums.keys,
        partial_sums.queries,
        groups,
        *problem,
        **constants,
    )
    return Distances._make(None if sums is None else sums.sum(0) for sums in partial_sums)
