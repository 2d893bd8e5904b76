"""Where Q, K and V lie in the results of the one, two or three products that make them."""

from collections.abc import Sequence

from torch import Tensor

from mlmfast.kernels.interface import AttentionGradients, Distances, Heads
from mlmfast.kernels.memory import empty


def heads_in(matrices: Sequence[Tensor], key_heads: int, head_dim: int) -> Heads:
    """Views of [QKV], [Q, KV] or [Q, K, V]."""
    by_head = [matrix.view(matrix.shape[0], matrix.shape[1] // head_dim, head_dim) for matrix in matrices]
    if len(by_head) == 1:
        (joined,) = by_head
        q, k, v = joined.split_with_sizes([joined.shape[1] - 2 * key_heads, key_heads, key_heads], 1)
    elif len(by_head) == 2:
        q, keys_and_values = by_head
        k, v = keys_and_values.split_with_sizes([key_heads, key_heads], 1)
    else:
        q, k, v = by_head
    return Heads(q, k, v)


def empty_output(q: Tensor) -> Tensor:
    """It is made as the matrix that the next product reads, so a replay needs no view for that."""
    rows, heads, head_dim = q.shape
    return empty(q, (rows, heads * head_dim)).view(rows, heads, head_dim)


def empty_gradients(heads: Heads, products: int) -> tuple[list[Tensor], Heads]:
    """A fresh matrix for each product, and the same memory as heads."""
    queries, query_heads, head_dim = heads.q.shape
    keys, key_heads, _ = heads.k.shape
    query_width, key_width = query_heads * head_dim, key_heads * head_dim
    if products == 1:
        shapes = [(queries, query_width + 2 * key_width)]
    elif products == 2:
        shapes = [(queries, query_width), (keys, 2 * key_width)]
    else:
        shapes = [(queries, query_width), (keys, key_width), (keys, key_width)]
    matrices = [empty(heads.q, shape) for shape in shapes]
    return matrices, heads_in(matrices, key_heads, head_dim)


def named_gradients(matrices: list[Tensor], distances: Distances) -> AttentionGradients:
    q, k, v = matrices[0], matrices[1] if len(matrices) > 1 else None, matrices[2] if len(matrices) > 2 else None
    return AttentionGradients(q, k, v, distances)
