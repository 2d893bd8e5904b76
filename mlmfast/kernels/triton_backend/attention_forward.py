"""Bidirectional attention over packed sequences: the forward pass."""

import torch
import triton
import triton.language as tl

from mlmfast.kernels.head_layout import empty_output
from mlmfast.kernels.interface import Attended, Distances, Dropout, Heads, Sequences
from mlmfast.kernels.opaque import opaque
from mlmfast.kernels.triton_backend import attention_tiles as tiles
from mlmfast.kernels.triton_backend.attention_distances import add_terms, band_start
from mlmfast.kernels.triton_backend.dropout import KEYS, QUERIES, drop, make_key, offset_words, start_word
from mlmfast.kernels.triton_backend.language import LOG2_E, LOWEST, Pointer, Scalar
from mlmfast.kernels.triton_backend.launch import launch


@triton.jit(do_not_specialize=tiles.UNSPECIALIZED)
def attention_forward_kernel(
    output: Pointer,
    log_sum_exp: Pointer,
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
    """output = dropout(softmax(scale q k^T + the distances' terms)) v, on [tokens, heads, HEAD_DIM], summed in fp32.

    One program owns BLOCK_Q queries of one head and walks over their keys with an online softmax. It also
    writes each query's log-sum-exp, in base 2; a query without keys gets +inf there, and a zero output.
    """
    head, sequence, q_start, queries, first = tiles.find_tile(cu_seqlens_q, sequences, rows_q, HEADS, BLOCK_Q)
    if first >= queries:
        return
    k_start, k_length = tiles.extent(cu_seqlens_k, sequence, sequences, rows_k)
    keys = tiles.key_count(seqused_k, sequence, sequences, k_length)
    q = tiles.head_start(q, q_stride, q_start, head, HEAD_DIM)
    k = tiles.head_start(k, k_stride, k_start, head // SHARING, HEAD_DIM)
    v = tiles.head_start(v, v_stride, k_start, head // SHARING, HEAD_DIM)
    q_tile = tiles.load_tile(q, q_stride, first, queries, BLOCK_Q, HEAD_DIM, BLOCK_D)
    if seed is not None:
        random_key = make_key(seed, site, sequence * HEADS + head)
        query_words = start_word(random_key, QUERIES, first) * offset_words(random_key, QUERIES, first, BLOCK_Q)
        key_words = offset_words(random_key, KEYS, 0, BLOCK_K)

    scale_log2 = tl.cast(scale, tl.float32) * LOG2_E
    maximum = tl.full((BLOCK_Q,), LOWEST, tl.float32)
    total = tl.zeros((BLOCK_Q,), tl.float32)
    weighted = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
    begin, end = tiles.visible_range(first, keys, window, BLOCK_Q, BLOCK_K, NEVER_EMPTY=bias is not None)
    for first_key in tl.range(begin, end, BLOCK_K, disable_licm=reach is not None):
        k_tile = tiles.load_tile(k, k_stride, first_key, keys, BLOCK_K, HEAD_DIM, BLOCK_D)
        scores = tl.dot(q_tile, tl.trans(k_tile), input_precision=PRECISION)
        if reach is not None:
            start = band_start(reach, first, first_key, BLOCK_Q)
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
        scores = tiles.hide_keys(scores, first, first_key, keys, window)
        # The scale is positive, so it can follow the maximum and share one instruction with the subtraction.
        new_maximum = tl.maximum(maximum, tl.max(scores, 1) * scale_log2)
        weights = tl.exp2(scores * scale_log2 - new_maximum[:, None])
        decay = tl.exp2(maximum - new_maximum)
        maximum = new_maximum
        total = total * decay + tl.sum(weights, 1)
        if seed is not None:
            if BLOCK_K == 16:
                key_words = offset_words(random_key, KEYS, first_key, BLOCK_K)
            weights = drop(weights, query_words, key_words, start_word(random_key, KEYS, first_key), threshold)
        v_tile = tiles.load_tile(v, v_stride, first_key, keys, BLOCK_K, HEAD_DIM, BLOCK_D)
        weighted = tl.dot(weights.to(v_tile.dtype), v_tile, weighted * decay[:, None], input_precision=PRECISION)

    factor = tl.where(total == 0, 0.0, tl.cast(keep_scale, tl.float32) / total)
    output = tiles.head_start(output, HEADS * HEAD_DIM, q_start, head, HEAD_DIM)
    tiles.store_tile(output, HEADS * HEAD_DIM, first, queries, weighted * factor[:, None], HEAD_DIM)
    positions = first + tl.arange(0, BLOCK_Q)
    logarithm = tl.where(total == 0, float("inf"), maximum + tl.log2(total))
    tl.store(log_sum_exp + head.to(tl.int64) * rows_q + q_start + positions, logarithm, mask=positions < queries)


@opaque
def attention(heads: Heads, *, sequences: Sequences, scale: float, distances: Distances, dropout: Dropout) -> Attended:
    problem = tiles.problem_of(heads, sequences, scale, distances, dropout)
    output = empty_output(heads.q)
    log_sum_exp = heads.q.new_empty((heads.q.shape[1], problem.rows_q), dtype=torch.float32)
    constants = tiles.constants("attention_forward", problem, sequences)
    programs = tiles.tile_count(problem.rows_q, problem.sequences, constants["BLOCK_Q"]) * constants["HEADS"]
    launch(attention_forward_kernel, programs, output, log_sum_exp, *problem, **constants)
    return Attended(output, log_sum_exp)
