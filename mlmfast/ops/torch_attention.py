"""Attention over packed rows through torch's own kernels, which take only rectangular batches."""

from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from mlmfast.ops.arguments import Dropout, Sequences
from mlmfast.ops.torch_dropout import drop
from mlmfast.reference.attention import within_window


def attention(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, dropout: Dropout) -> Tensor:
    """On the CPU, padding costs more than a call for each length. Elsewhere, reading the lengths does."""
    by_length = (q.is_cpu and not torch.compiler.is_compiling()) or q.shape[0] == 0 or k.shape[0] == 0
    return (_by_length if by_length else _padded)(q, k, v, sequences, scale, dropout)


def _by_length(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, dropout: Dropout) -> Tensor:
    """Neighbouring sequences of one shape go to torch's attention as one batch."""
    query_counts, key_rows = sequences.cu_seqlens_q.diff().tolist(), sequences.cu_seqlens_k.diff().tolist()
    key_counts = key_rows if sequences.seqused_k is None else sequences.seqused_k.tolist()
    runs = [(len(list(run)), *shape) for shape, run in groupby(zip(query_counts, key_rows, key_counts, strict=True))]
    # One split per tensor: the backward pass of a slice per run would fill a whole buffer each time.
    *q_runs, tail = q.split([batch * queries for batch, queries, _, _ in runs] + [len(q) - sum(query_counts)])
    sizes = [batch * rows for batch, _, rows, _ in runs] + [len(k) - sum(key_rows)]
    outputs = []
    for (batch, queries, rows, keys), *parts in zip(runs, q_runs, k.split(sizes), v.split(sizes), strict=False):
        own_q, own_k, own_v = (
            part.unflatten(0, (batch, count)).transpose(1, 2)
            for part, count in zip(parts, (queries, rows, rows), strict=True)
        )
        if keys < rows:
            own_k, own_v = own_k[:, :, :keys], own_v[:, :, :keys]
        mask = None if sequences.window is None else within_window(queries, keys, sequences.window, q.device)
        if queries and keys > 1 and not dropout.rate:
            output = F.scaled_dot_product_attention(own_q, own_k, own_v, mask, scale=scale)
        else:
            output = _written_out(own_q, own_k, own_v, mask, scale, dropout.rate)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat([*outputs, torch.zeros_like(tail)])


def _written_out(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, rate: float) -> Tensor:
    """For what torch's fused CPU kernel lacks: dropout, empty tensors, and a gradient of exactly 0 with one key."""
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = (q.to(wide) * scale) @ k.to(wide).mT
    weights = (
        scores.softmax(-1)
        if mask is None
        else scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(-1) * mask
    )
    return drop(weights, rate).to(v.dtype) @ v


def _padded(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, dropout: Dropout) -> Tensor:
    """Pads for this op alone. Every size follows from shapes."""
    cu_q, cu_k = sequences.cu_seqlens_q, sequences.cu_seqlens_k
    queries, keys = max(1, min(sequences.max_seqlen_q, q.shape[0])), max(1, min(sequences.max_seqlen_k, k.shape[0]))
    key_counts = cu_k.diff() if sequences.seqused_k is None else sequences.seqused_k
    # With one key the scores do not matter. Zeros in place of those queries make their gradients exactly 0.
    own_q, _ = _pad(q, cu_q, torch.where(key_counts > 1, cu_q.diff(), 0), queries)
    (own_k, is_key), (own_v, _) = _pad(k, cu_k, key_counts, keys), _pad(v, cu_k, key_counts, keys)
    visible = is_key[:, None, None, :]
    if sequences.window is not None:
        visible = visible & within_window(queries, keys, sequences.window, q.device)
    blind = ~visible.any(-1, keepdim=True)  # torch's kernels differ on a query without keys, so none sees one.
    output = F.scaled_dot_product_attention(own_q, own_k, own_v, visible | blind, dropout.rate, scale=scale)
    output = output.masked_fill(blind, 0).transpose(1, 2).flatten(0, 1)

    rows = torch.arange(q.shape[0], dtype=cu_q.dtype, device=q.device)
    sequence = torch.bucketize(rows, cu_q[1:], right=True)
    in_sequence = rows < cu_q[-1]
    places = torch.where(in_sequence, sequence * queries + rows - cu_q[sequence], 0)
    return torch.where(in_sequence[:, None, None], output.index_select(0, places), 0)


def _pad(rows: Tensor, cu_seqlens: Tensor, counts: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """[sequences, heads, length, head_dim] with zeros after each count, and the mask of what is not those zeros."""
    positions = torch.arange(length, device=rows.device)
    real = positions < counts[:, None]
    padded = rows.index_select(0, torch.where(real, cu_seqlens[:-1, None] + positions, 0).flatten())
    return torch.where(real[:, :, None, None], padded.unflatten(0, real.shape), 0).transpose(1, 2), real
