"""Bidirectional attention over packed sequences."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mlmfast.reference.dropout import attention_keep_mask, dropout


def within_window(queries: int, keys: int, window: int, device: torch.device) -> Tensor:
    distance = torch.arange(queries, device=device)[:, None] - torch.arange(keys, device=device)
    return distance.abs() <= window


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Sequence[int],
    cu_seqlens_k: Sequence[int],
    *,
    window: int | None = None,
    scale: float | None = None,
    seqused_k: Sequence[int] | None = None,
    dropout_p: float = 0.0,
    seed: int = 0,
    site: int = 0,
) -> Tensor:
    """[tokens, heads, head_dim] in and out. A query with no key, or in no sequence, gives zeros."""
    heads, head_dim = q.shape[1:]
    scale = head_dim**-0.5 if scale is None else scale
    outputs = []
    for sequence in range(len(cu_seqlens_q) - 1):
        key_rows = slice(cu_seqlens_k[sequence], cu_seqlens_k[sequence + 1])
        used = None if seqused_k is None else seqused_k[sequence]
        queries = q[cu_seqlens_q[sequence] : cu_seqlens_q[sequence + 1]].transpose(0, 1)
        keys, values = k[key_rows][:used].transpose(0, 1), v[key_rows][:used].transpose(0, 1)
        scores = queries @ keys.transpose(1, 2) * scale
        if window is None:
            weights = scores.softmax(-1)
        else:
            visible = within_window(scores.shape[1], scores.shape[2], window, q.device)
            weights = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1) * visible
        if dropout_p:
            keep = attention_keep_mask(seed, site, dropout_p, sequence, heads, scores.shape[1], scores.shape[2])
            weights = dropout(weights, keep.to(q.device), dropout_p)
        outputs.append((weights @ values).transpose(0, 1))
    return torch.cat([*outputs, torch.zeros_like(q[cu_seqlens_q[-1] :])])
