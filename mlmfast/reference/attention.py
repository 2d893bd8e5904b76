"""Bidirectional attention over packed sequences."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mlmfast.reference.dropout import attention_keep_mask, dropout


def _distances(queries: int, keys: int, device: torch.device) -> Tensor:
    return torch.arange(queries, device=device)[:, None] - torch.arange(keys, device=device)


def _at_distances(table: Tensor, distances: Tensor) -> Tensor:
    """Indexed in fp32, or a 16-bit table's gradient would be rounded after each of its many terms."""
    wide = table.to(torch.promote_types(table.dtype, torch.float32))
    return wide[len(table) // 2 + distances].to(table.dtype)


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
    bias: Tensor | None = None,
    key_table: Tensor | None = None,
    query_table: Tensor | None = None,
) -> Tensor:
    """[tokens, heads, head_dim] in and out. A query with no key, or in no sequence, gives zeros.

    Adjacent query heads share a key head where there are fewer. The bias is [heads, 2 reach], the tables are
    [2 reach, heads, head_dim], and the place in them for query i and key j is reach + i - j.
    """
    heads, head_dim = q.shape[1:]
    k, v = (part.repeat_interleave(heads // part.shape[1], dim=1) for part in (k, v))
    scale = head_dim**-0.5 if scale is None else scale
    outputs = []
    for sequence in range(len(cu_seqlens_q) - 1):
        key_rows = slice(cu_seqlens_k[sequence], cu_seqlens_k[sequence + 1])
        used = None if seqused_k is None else seqused_k[sequence]
        queries = q[cu_seqlens_q[sequence] : cu_seqlens_q[sequence + 1]].transpose(0, 1)
        keys, values = k[key_rows][:used].transpose(0, 1), v[key_rows][:used].transpose(0, 1)
        scores = queries @ keys.transpose(1, 2)
        distances = _distances(scores.shape[1], scores.shape[2], q.device)
        if key_table is not None:
            scores = scores + torch.einsum("hid,ijhd->hij", queries, _at_distances(key_table, distances))
        if query_table is not None:
            scores = scores + torch.einsum("hjd,ijhd->hij", keys, _at_distances(query_table, distances))
        scores = scores * scale
        if bias is not None:
            scores = scores + _at_distances(bias.T, distances).permute(2, 0, 1)
        if window is None:
            weights = scores.softmax(-1)
        else:
            visible = distances.abs() <= window
            weights = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1) * visible
        if dropout_p:
            keep = attention_keep_mask(seed, site, dropout_p, sequence, heads, scores.shape[1], scores.shape[2])
            weights = dropout(weights, keep.to(q.device), dropout_p)
        outputs.append((weights @ values).transpose(0, 1))
    return torch.cat([*outputs, torch.zeros_like(q[cu_seqlens_q[-1] :])])
