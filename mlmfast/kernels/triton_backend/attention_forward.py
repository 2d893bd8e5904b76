"""Bidirectional attention over packed sequences: the forward pass."""

import torch
import triton
import triton.language as tl

from mlmfast.kernels.dropout import dropout_numbers
from mlmfast.kernels.interface import Attended, Dropout, Heads, Sequences
from mlmfast.kernels.opaque import opaque
from mlmfast.kernels.triton_backend import attention_tiles as tiles
from mlmfast.kernels.triton_backend.dropout import KEYS, QUERIES, drop, make_key, offset_words, start_word
from mlmfast.kernels.triton_backend.language import LOG2_E, LOWEST, Pointer, Scalar
from mlmfast.kernels.triton_backend.launch import launch


@triton.jit(do_not_specialize=tiles.UNSPECIALIZED)
def attention_forward_kernel(
    q: Pointer,
    k: Pointer,
    v: Pointer,
    output: Pointer,
    log_sum_exp: Pointer,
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
    seed: Pointer,
    site: Scalar,
    threshold: Scalar,
    keep_scale: Scalar,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """output = dropout(softmax(scale * q k^T)) v, on [tokens, HEADS, HEAD_DIM], accumulated in fp32.

    One program owns BLOCK_Q queries of one head and walks over their keys with an online softmax. It also
    writes each query's log-sum-exp, in base 2; a query without keys gets +inf there, and a zero output.
    """
    head, sequence, q_start, queries, first = tiles.find_tile(cu_seqlens_q, sequences, rows_q, HEADS, BLOCK_Q)
    if first >= queries:
        return
    k_start, k_length = tiles.extent(cu_seqlens_k, sequence, sequences, rows_k)
    keys = tiles.key_count(seqused_k, sequence, sequences, k_length)
    q = tiles.head_start(q, q_stride, q_start, head, HEAD_DIM)
    k = tiles.head_start(k, k_stride, k_start, head, HEAD_DIM)
    v = tiles.head_start(v, v_stride, k_start, head, HEAD_DIM)
    q_tile = tiles.load_tile(q, q_stride, first, queries, BLOCK_Q, HEAD_DIM, BLOCK_D)
    if seed is not None:
        random_key = make_key(seed, site, sequence * HEADS + head)
        query_words = start_word(random_key, QUERIES, first) * offset_words(random_key, QUERIES, BLOCK_Q)
        key_words = offset_words(random_key, KEYS, BLOCK_K)

    scale_log2 = tl.cast(scale, tl.float32) * LOG2_E
    maximum = tl.full((BLOCK_Q,), LOWEST, tl.float32)
    total = tl.zeros((BLOCK_Q,), tl.float32)
    weighted = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
    begin, end = tiles.visible_range(first, keys, window, BLOCK_Q, BLOCK_K)
    for first_key in range(begin, end, BLOCK_K):
        k_tile = tiles.load_tile(k, k_stride, first_key, keys, BLOCK_K, HEAD_DIM, BLOCK_D)
        scores = tl.dot(q_tile, tl.trans(k_tile), input_precision=PRECISION)
        scores = tiles.hide_keys(scores, first, first_key, keys, window)
        # The scale is positive, so it can follow the maximum and share one instruction with the subtraction.
        new_maximum = tl.maximum(maximum, tl.max(scores, 1) * scale_log2)
        weights = tl.exp2(scores * scale_log2 - new_maximum[:, None])
        decay = tl.exp2(maximum - new_maximum)
        maximum = new_maximum
        total = total * decay + tl.sum(weights, 1)
        if seed is not None:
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
def attention(heads: Heads, *, sequences: Sequences, scale: float, dropout: Dropout) -> Attended:
    """The maximum lengths only choose tile sizes."""
    q, k, v = map(tiles.with_dense_rows, heads)
    rows_q, head_count, _ = q.shape
    sequence_count = sequences.cu_seqlens_q.shape[0] - 1
    output = q.new_empty(q.shape)
    log_sum_exp = q.new_empty((head_count, rows_q), dtype=torch.float32)
    longest = max(sequences.max_seqlen_q, sequences.max_seqlen_k)
    constants = tiles.constants("attention_forward", q, longest, dropout.seed is not None)
    threshold, keep_scale = dropout_numbers(dropout.rate)
    launch(
        attention_forward_kernel,
        tiles.tile_count(rows_q, sequence_count, constants["BLOCK_Q"]) * head_count,
        q,
        k,
        v,
        output,
        log_sum_exp,
        q.stride(0),
        k.stride(0),
        v.stride(0),
        sequences.cu_seqlens_q,
        sequences.cu_seqlens_k,
        sequences.seqused_k,
        rows_q,
        k.shape[0],
        sequence_count,
        sequences.window,
        scale,
        dropout.seed,
        dropout.site,
        threshold,
        keep_scale,
        **constants,
    )
    return Attended(output, log_sum_exp)
