"""Two ways to make packed rows into the rectangular batches that torch's attention takes. Both are differentiable."""

from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from mlmfast.kernels.interface import NO_DISTANCES, Distances, Heads, Sequences
from mlmfast.kernels.segments import owners_of_rows
from mlmfast.kernels.torch_backend.dropout import Masks

_BAND_QUERIES = 64


def with_own_keys(heads: Heads) -> Heads:
    """A key head and a value head for each query head. Heads are the last axis but one."""
    q, k, v = heads
    if k.shape[-2] == q.shape[-2]:
        return heads
    sharing = q.shape[-2] // k.shape[-2]
    return Heads(q, k.repeat_interleave(sharing, dim=-2), v.repeat_interleave(sharing, dim=-2))


def by_length(heads: Heads, sequences: Sequences, scale: float, masks: Masks | None, distances: Distances) -> Tensor:
    """Neighbouring sequences of one shape go to torch's attention as one batch."""
    q, k, v = heads
    query_counts, key_rows = sequences.cu_seqlens_q.diff().tolist(), sequences.cu_seqlens_k.diff().tolist()
    key_counts = key_rows if sequences.seqused_k is None else sequences.seqused_k.tolist()
    runs = [(len(list(run)), *shape) for shape, run in groupby(zip(query_counts, key_rows, key_counts, strict=True))]
    # One split per tensor: the backward pass of a slice per run would fill a whole buffer each time.
    *q_runs, tail = q.split([batch * queries for batch, queries, _, _ in runs] + [len(q) - sum(query_counts)])
    sizes = [batch * rows for batch, _, rows, _ in runs] + [len(k) - sum(key_rows)]
    outputs = []
    for (batch, queries, rows, keys), *parts in zip(runs, q_runs, k.split(sizes), v.split(sizes), strict=False):
        batch_q, batch_k, batch_v = (
            part.unflatten(0, (batch, count)).transpose(1, 2)
            for part, count in zip(parts, (queries, rows, rows), strict=True)
        )
        if keys < rows:
            batch_k, batch_v = batch_k[:, :, :keys], batch_v[:, :, :keys]
        window = sequences.window
        terms = distance_terms(batch_q, batch_k, distances, scale)
        if window is not None and terms is None and keys > 2 * (_BAND_QUERIES + 2 * window):
            output = _banded(batch_q, batch_k, batch_v, window, scale, masks)
        else:
            mask = None if window is None or window >= queries else _within_window(queries, keys, window, q.device)
            output = _rectangular(batch_q, batch_k, batch_v, mask, scale, masks, terms)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat([*outputs, torch.zeros_like(tail)])


def _banded(q: Tensor, k: Tensor, v: Tensor, window: int, scale: float, masks: Masks | None) -> Tensor:
    """Each block of queries meets only the keys within its reach, so the cost is linear in the length."""
    queries, keys, reach = q.shape[2], k.shape[2], _BAND_QUERIES + 2 * window
    length = queries + -queries % _BAND_QUERIES
    blocks = F.pad(q, (0, 0, 0, length - queries)).flatten(0, 1).unflatten(1, (-1, _BAND_QUERIES))
    margins = (window, length + window - keys)
    k, v = (F.pad(x, (0, 0, *margins)).flatten(0, 1).unfold(1, reach, _BAND_QUERIES).mT for x in (k, v))
    is_key = F.pad(q.new_ones(keys, dtype=torch.bool), margins).unfold(0, reach, _BAND_QUERIES)
    band = q.new_ones((_BAND_QUERIES, reach), dtype=torch.bool).triu().tril(2 * window)
    output = _rectangular(blocks, k, v, band & is_key[None, :, None], scale, masks, None)
    return output.flatten(1, 2)[:, :queries].unflatten(0, q.shape[:2])


def distance_terms(q: Tensor, k: Tensor, distances: Distances, scale: float) -> Tensor | None:
    """What to add to the [batch, heads, queries, keys] scores, in fp32 or wider. Only this backend stores it."""
    if distances.reach == 0:
        return None
    wide, (batch, heads, queries, _), keys = torch.promote_types(q.dtype, torch.float32), q.shape, k.shape[2]
    reach = min(distances.reach, max(queries, keys, 1))
    distances = _within_reach(distances, reach)  # Every row of a table costs a product with every query or key.
    places = torch.arange(queries, device=q.device)[:, None] - torch.arange(keys, device=q.device) + reach
    terms = q.new_zeros((batch, heads, queries, keys), dtype=wide)
    if distances.keys is not None:
        by_query = q.to(wide) @ distances.keys.to(wide).permute(1, 2, 0)
        terms = terms + scale * by_query.gather(3, places.expand(terms.shape))
    if distances.queries is not None:
        by_key = distances.queries.to(wide).transpose(0, 1) @ k.to(wide).mT
        terms = terms + scale * by_key.gather(2, places.expand(terms.shape))
    if distances.bias is not None:
        terms = terms + distances.bias[:, None].expand(-1, queries, -1).gather(2, places.expand(heads, -1, -1))
    return terms


def _within_reach(distances: Distances, reach: int) -> Distances:
    near = slice(distances.reach - reach, distances.reach + reach)
    return Distances(
        bias=None if distances.bias is None else distances.bias[:, near],
        keys=None if distances.keys is None else distances.keys[near],
        queries=None if distances.queries is None else distances.queries[near],
    )


def _rectangular(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, masks: Masks | None, terms: Tensor | None
) -> Tensor:
    if q.shape[2] and k.shape[2] > 1 and masks is None and terms is None:
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    # torch's fused CPU kernel lacks dropout, empty tensors, and a gradient of exactly 0 with one key.
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = (q.to(wide) * scale) @ k.to(wide).mT
    if terms is not None:
        scores = scores + terms
    weights = (
        scores.softmax(-1)
        if mask is None
        else scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(-1) * mask
    )
    if masks is not None:
        weights = weights * masks.factors(weights)
    return weights.to(v.dtype) @ v


def padded(
    heads: Heads, sequences: Sequences, scale: float, rate: float, distances: Distances = NO_DISTANCES
) -> Tensor:
    """Pads every sequence to the bound, for a trace or a CUDA graph, in which every size must follow from shapes.

    Dropout comes from torch's default generator.
    """
    q, k, v = heads
    cu_q, cu_k = sequences.cu_seqlens_q, sequences.cu_seqlens_k
    queries, keys = max(1, min(sequences.max_seqlen_q, q.shape[0])), max(1, min(sequences.max_seqlen_k, k.shape[0]))
    key_counts = cu_k.diff() if sequences.seqused_k is None else sequences.seqused_k
    # With one key the scores do not matter. Zeros in place of those queries make their gradients exactly 0.
    _, batch_q = _pad(cu_q, torch.where(key_counts > 1, cu_q.diff(), 0), queries, q)
    is_key, batch_k, batch_v = _pad(cu_k, key_counts, keys, k, v)
    visible = is_key[:, None, None, :]
    if sequences.window is not None:
        visible = visible & _within_window(queries, keys, sequences.window, q.device)
    blind = ~visible.any(-1, keepdim=True)  # torch's kernels differ on a query without keys, so none sees one.
    mask, terms = visible | blind, distance_terms(batch_q, batch_k, distances, scale)
    if terms is not None:
        has_choice = (key_counts > 1)[:, None, None, None]
        mask = torch.where(has_choice, terms, 0).masked_fill(~mask, -torch.inf).to(q.dtype)
    output = F.scaled_dot_product_attention(batch_q, batch_k, batch_v, mask, rate, scale=scale)
    output = output.masked_fill(blind, 0).transpose(1, 2).flatten(0, 1)

    rows = torch.arange(q.shape[0], dtype=cu_q.dtype, device=q.device)
    sequence = owners_of_rows(cu_q, q.shape[0])
    in_sequence = rows < cu_q[-1]
    places = torch.where(in_sequence, sequence * queries + rows - cu_q[sequence], 0)
    return torch.where(in_sequence[:, None, None], output.index_select(0, places), 0)


def _pad(cu_seqlens: Tensor, counts: Tensor, length: int, *tensors: Tensor) -> tuple[Tensor, ...]:
    """The mask of each sequence's first `counts` rows, then each tensor as [sequences, heads, length, head_dim]."""
    positions = torch.arange(length, device=counts.device)
    real = positions < counts[:, None]
    index = torch.where(real, cu_seqlens[:-1, None] + positions, 0).flatten()
    batches = (rows.index_select(0, index).unflatten(0, real.shape) for rows in tensors)
    return real, *(torch.where(real[:, :, None, None], batch, 0).transpose(1, 2) for batch in batches)


def _within_window(queries: int, keys: int, window: int, device: torch.device) -> Tensor:
    distance = torch.arange(queries, device=device)[:, None] - torch.arange(keys, device=device)
    return distance.abs() <= window
