"""Bidirectional attention over packed sequences: the backward pass.

With P the softmax, M the dropout mask, c = 1 / (1 - rate) and D = rowsum(dO * O) / c:

    dS = c P (M dO V^T - D)      dQ = scale dS K      dK = scale dS^T Q      dV = c (M P)^T dO

One kernel owns queries and one owns keys, and each recomputes P. That takes seven products where atomic adds
into dQ would take five, but every element has one writer, so the result repeats bit for bit. The terms for
distances add their shares to dQ and dK here, and get their own gradients from a third kernel.
"""

import triton
import triton.language as tl
from torch import Tensor

from mlmfast.kernels.head_layout import empty_gradients, named_gradients
from mlmfast.kernels.interface import NO_DISTANCES, Attended, AttentionGradients, Distances, Dropout, Heads, Sequences
from mlmfast.kernels.opaque import opaque
from mlmfast.kernels.triton_backend import attention_tiles as tiles
from mlmfast.kernels.triton_backend.attention_distances import add_terms, band_start, by_distance, load_band
from mlmfast.kernels.triton_backend.distance_gradients import distance_gradients
from mlmfast.kernels.triton_backend.dropout import KEYS, QUERIES, drop, make_key, offset_words, start_word
from mlmfast.kernels.triton_backend.language import LOG2_E, Pointer, Scalar
from mlmfast.kernels.triton_backend.launch import launch


@triton.jit(do_not_specialize=tiles.UNSPECIALIZED)
def attention_query_gradient_kernel(
    output: Pointer,
    log_sum_exp: Pointer,
    grad_q: Pointer,
    grad_q_stride: Scalar,
    grad_output: Pointer,
    statistics: Pointer,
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
    """One program owns BLOCK_Q queries of one head, and sums their dQ over keys in fp32.

    It also writes each query's log-sum-exp and D as a pair, which the other kernel then fetches in one load.
    """
    head, sequence, q_start, queries, first = tiles.find_tile(cu_seqlens_q, sequences, rows_q, HEADS, BLOCK_Q)
    if first >= queries:
        return
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    k_start, k_length = tiles.extent(cu_seqlens_k, sequence, sequences, rows_k)
    keys = tiles.key_count(seqused_k, sequence, sequences, k_length)
    q = tiles.head_start(q, q_stride, q_start, head, HEAD_DIM)
    k = tiles.head_start(k, k_stride, k_start, head // SHARING, HEAD_DIM)
    v = tiles.head_start(v, v_stride, k_start, head // SHARING, HEAD_DIM)
    output = tiles.head_start(output, WIDTH, q_start, head, HEAD_DIM)
    grad_output = tiles.head_start(grad_output, WIDTH, q_start, head, HEAD_DIM)
    q_tile = tiles.load_tile(q, q_stride, first, queries, BLOCK_Q, HEAD_DIM, BLOCK_D)
    output_tile = tiles.load_tile(output, WIDTH, first, queries, BLOCK_Q, HEAD_DIM, BLOCK_D)
    upstream = tiles.load_tile(grad_output, WIDTH, first, queries, BLOCK_Q, HEAD_DIM, BLOCK_D)

    positions = first + tl.arange(0, BLOCK_Q)
    places = head.to(tl.int64) * rows_q + q_start + positions
    normalizer = tl.load(log_sum_exp + places, mask=positions < queries, other=0.0)
    # A bare product could be fused into the sum across the warp, and then its lanes would disagree in the last bit.
    delta = tl.sum(tl.fma(output_tile.to(tl.float32), upstream.to(tl.float32), 0.0), 1)
    if seed is not None:
        delta /= tl.maximum(tl.cast(keep_scale, tl.float32), 1.0)  # At rate 1 the scale is 0, and so is O.
        random_key = make_key(seed, site, sequence * HEADS + head)
        query_words = start_word(random_key, QUERIES, first) * offset_words(random_key, QUERIES, first, BLOCK_Q)
        key_words = offset_words(random_key, KEYS, 0, BLOCK_K)
    tl.store(statistics + 2 * places, normalizer, mask=positions < queries)
    tl.store(statistics + 2 * places + 1, delta, mask=positions < queries)

    scale_log2 = tl.cast(scale, tl.float32) * LOG2_E
    gradient = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
    begin, end = tiles.visible_range(first, keys, window, BLOCK_Q, BLOCK_K, NEVER_EMPTY=bias is not None)
    for first_key in tl.range(begin, end, BLOCK_K, disable_licm=reach is not None):
        k_tile = tiles.load_tile(k, k_stride, first_key, keys, BLOCK_K, HEAD_DIM, BLOCK_D)
        v_tile = tiles.load_tile(v, v_stride, first_key, keys, BLOCK_K, HEAD_DIM, BLOCK_D)
        scores = tl.dot(q_tile, tl.trans(k_tile), input_precision=PRECISION)
        grad_weights = tl.dot(upstream, tl.trans(v_tile), input_precision=PRECISION)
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
        weights = tl.exp2(scores * scale_log2 - normalizer[:, None])
        if seed is not None:
            if BLOCK_K == 16:
                key_words = offset_words(random_key, KEYS, first_key, BLOCK_K)
            grad_weights = drop(
                grad_weights, query_words, key_words, start_word(random_key, KEYS, first_key), threshold
            )
        grad_scores = (weights * (grad_weights - delta[:, None])).to(k_tile.dtype)
        gradient = tl.dot(grad_scores, k_tile, gradient, input_precision=PRECISION)
        if key_table is not None:
            band = load_band(key_table, reach, start, head, q_tile, HEADS, HEAD_DIM)
            gradient = tl.dot(by_distance(grad_scores, 1), band, gradient, input_precision=PRECISION)

    gradient *= tiles.score_gradient_factor(scale, keep_scale, keys, window)
    grad_q = tiles.head_start(grad_q, grad_q_stride, q_start, head, HEAD_DIM)
    tiles.store_tile(grad_q, grad_q_stride, first, queries, gradient, HEAD_DIM)


@triton.jit(do_not_specialize=tiles.UNSPECIALIZED)
def attention_key_gradient_kernel(
    grad_k: Pointer,
    grad_v: Pointer,
    grad_kv_stride: Scalar,
    grad_output: Pointer,
    statistics: Pointer,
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
    """One program owns BLOCK_K keys of one key head, and sums their dK and dV in fp32, over each head that shares it.

    Its tiles are [keys, queries], so both sums take them from registers untransposed. The loop needs no mask
    for lengths: a query past the end loads as zeros and adds nothing, and a row that is no key is cleared last.
    """
    key_head, sequence, k_start, k_length, first = tiles.find_tile(
        cu_seqlens_k, sequences, rows_k, HEADS // SHARING, BLOCK_K
    )
    if first >= k_length:
        return
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    keys = tiles.key_count(seqused_k, sequence, sequences, k_length)
    q_start, queries = tiles.extent(cu_seqlens_q, sequence, sequences, rows_q)
    queries = tl.where(first < keys, queries, 0)
    k = tiles.head_start(k, k_stride, k_start, key_head, HEAD_DIM)
    v = tiles.head_start(v, v_stride, k_start, key_head, HEAD_DIM)
    k_tile = tiles.load_tile(k, k_stride, first, keys, BLOCK_K, HEAD_DIM, BLOCK_D)
    v_tile = tiles.load_tile(v, v_stride, first, keys, BLOCK_K, HEAD_DIM, BLOCK_D)

    scale_log2 = tl.cast(scale, tl.float32) * LOG2_E
    key_positions = first + tl.arange(0, BLOCK_K)
    key_gradient = tl.zeros((BLOCK_K, BLOCK_D), tl.float32)
    value_gradient = tl.zeros((BLOCK_K, BLOCK_D), tl.float32)
    begin, end = tiles.visible_range(first, queries, window, BLOCK_K, BLOCK_Q, NEVER_EMPTY=bias is not None)
    for member in tl.range(SHARING, disable_licm=SHARING > 1):
        head = key_head * SHARING + member
        head_q = tiles.head_start(q, q_stride, q_start, head, HEAD_DIM)
        head_upstream = tiles.head_start(grad_output, WIDTH, q_start, head, HEAD_DIM)
        head_statistics = statistics + 2 * (head.to(tl.int64) * rows_q + q_start)
        if seed is not None:
            random_key = make_key(seed, site, sequence * HEADS + head)
            key_words = start_word(random_key, KEYS, first) * offset_words(random_key, KEYS, first, BLOCK_K)
            query_words = offset_words(random_key, QUERIES, 0, BLOCK_Q)
        for first_query in tl.range(begin, end, BLOCK_Q, disable_licm=reach is not None or SHARING > 1):
            q_tile = tiles.load_tile(head_q, q_stride, first_query, queries, BLOCK_Q, HEAD_DIM, BLOCK_D)
            upstream = tiles.load_tile(head_upstream, WIDTH, first_query, queries, BLOCK_Q, HEAD_DIM, BLOCK_D)
            positions = first_query + tl.arange(0, BLOCK_Q)
            normalizer, delta = tiles.load_statistics(head_statistics, positions, queries)
            scores = tl.dot(k_tile, tl.trans(q_tile), input_precision=PRECISION)
            grad_weights = tl.dot(v_tile, tl.trans(upstream), input_precision=PRECISION)
            if reach is not None:
                start = band_start(reach, first_query, first, BLOCK_Q)
                scores = add_terms(
                    scores,
                    k_tile,
                    q_tile,
                    query_table,
                    key_table,
                    bias,
                    reach,
                    start,
                    head,
                    scale,
                    -1,
                    HEADS,
                    HEAD_DIM,
                    PRECISION,
                )
                # A query past the end now has scores, whose exponential could overflow.
                normalizer = tl.where(positions < queries, normalizer, float("inf"))
            weights = tl.exp2(scores * scale_log2 - normalizer[None, :])
            if window is not None:
                weights = tl.where(tl.abs(key_positions[:, None] - positions[None, :]) <= window, weights, 0.0)
            if seed is not None:
                if BLOCK_Q == 16:
                    query_words = offset_words(random_key, QUERIES, first_query, BLOCK_Q)
                kept = drop(weights, key_words, query_words, start_word(random_key, QUERIES, first_query), threshold)
                grad_scores = kept * grad_weights - weights * delta[None, :]
            else:
                kept = weights
                grad_scores = weights * (grad_weights - delta[None, :])
            value_gradient = tl.dot(kept.to(upstream.dtype), upstream, value_gradient, input_precision=PRECISION)
            grad_scores = grad_scores.to(q_tile.dtype)
            key_gradient = tl.dot(grad_scores, q_tile, key_gradient, input_precision=PRECISION)
            if query_table is not None:
                band = load_band(query_table, reach, start, head, k_tile, HEADS, HEAD_DIM)
                key_gradient = tl.dot(by_distance(grad_scores, -1), band, key_gradient, input_precision=PRECISION)

    is_key = (key_positions < keys)[:, None]
    key_gradient = tl.where(is_key, key_gradient * tiles.score_gradient_factor(scale, keep_scale, keys, window), 0.0)
    value_gradient = tl.where(is_key, value_gradient * tl.cast(keep_scale, tl.float32), 0.0)
    grad_k = tiles.head_start(grad_k, grad_kv_stride, k_start, key_head, HEAD_DIM)
    grad_v = tiles.head_start(grad_v, grad_kv_stride, k_start, key_head, HEAD_DIM)
    tiles.store_tile(grad_k, grad_kv_stride, first, k_length, key_gradient, HEAD_DIM)
    tiles.store_tile(grad_v, grad_kv_stride, first, k_length, value_gradient, HEAD_DIM)


@opaque
def attention_backward(
    grad_output: Tensor,
    *,
    heads: Heads,
    attended: Attended,
    sequences: Sequences,
    scale: float,
    distances: Distances,
    dropout: Dropout,
    products: int,
) -> AttentionGradients:
    problem = tiles.problem_of(heads, sequences, scale, distances, dropout)
    matrices, (grad_q, grad_k, grad_v) = empty_gradients(heads, products)
    grad_output = grad_output.contiguous()
    statistics = attended.log_sum_exp.new_empty((heads.q.shape[1], problem.rows_q, 2))

    constants = tiles.constants("attention_query_gradient", problem, sequences)
    launch(
        attention_query_gradient_kernel,
        tiles.tile_count(problem.rows_q, problem.sequences, constants["BLOCK_Q"]) * heads.q.shape[1],
        attended.output.contiguous(),
        attended.log_sum_exp.contiguous(),
        grad_q,
        grad_q.stride(0),
        grad_output,
        statistics,
        *problem,
        **constants,
    )
    constants = tiles.constants("attention_key_gradient", problem, sequences)
    launch(
        attention_key_gradient_kernel,
        tiles.tile_count(problem.rows_k, problem.sequences, constants["BLOCK_K"]) * heads.k.shape[1],
        grad_k,
        grad_v,
        grad_k.stride(0),
        grad_output,
        statistics,
        *problem,
        **constants,
    )
    if problem.reach is None:
        return named_gradients(matrices, NO_DISTANCES)
    return named_gradients(matrices, distance_gradients(grad_output, statistics, problem, sequences))
