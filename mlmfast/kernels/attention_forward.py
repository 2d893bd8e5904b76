"""Bidirectional attention over packed sequences: the forward pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlmfast.kernels import attention_tiles as tiles
from mlmfast.kernels.dropout import KEYS, QUERIES, drop, dropout_numbers, make_key, offset_words, start_word
from mlmfast.kernels.language import LOG2_E, LOWEST, Pointer, Scalar
from mlmfast.kernels.launch import launch
from mlmfast.kernels.opaque import opaque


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
def attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    window: int | None,
    scale: float,
    seed: Tensor | None,
    site: int,
    rate: float,
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp. The maximum lengths only choose tile sizes."""
    q, k, v = map(tiles.with_dense_rows, (q, k, v))
    (rows_q, heads, _), sequences = q.shape, cu_seqlens_q.shape[0] - 1
    output = q.new_empty(q.shape)
    log_sum_exp = q.new_empty((heads, rows_q), dtype=torch.float32)
    constants = tiles.constants("attention_forward", q, max(max_seqlen_q, max_seqlen_k), seed is not None)
    launch(
        attention_forward_kernel,
        tiles.tile_count(rows_q, sequences, constants["BLOCK_Q"]) * heads,
        *(q, k, v, output, log_sum_exp, q.stride(0), k.stride(0), v.stride(0)),
        *(cu_seqlens_q, cu_seqlens_k, seqused_k, rows_q, k.shape[0], sequences, window, scale),
        *(seed, site, *dropout_numbers(rate)),
        **constants,
    )
    return output, log_sum_exp
