"""Attention on an accelerator: one padded call for each group of lengths, with one group in memory at a time.

A padded place repeats its piece's last row. It is masked as a key and dropped as a query, so its results and its
gradients are exactly 0, and adding every place back to its row gives the same sums in any order.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mlmfast.kernels.interface import Distances, Dropout, Heads, Sequences
from mlmfast.kernels.torch_backend import private_graph, rectangles
from mlmfast.kernels.torch_backend.dropout import masks_of, replacing_default_generator
from mlmfast.kernels.torch_backend.length_groups import Group, groups_of
from mlmfast.kernels.torch_backend.precision import wide_dtype


class _Places(NamedTuple):
    """A group's queries or its keys. Both tensors are [pieces, length]."""

    rows: Tensor
    is_padding: Tensor

    @classmethod
    def of(cls, first_rows: Tensor, counts: Tensor, length: int) -> "_Places":
        positions, last = torch.arange(length, device=counts.device), counts[:, None] - 1
        return cls(first_rows[:, None] + torch.minimum(positions, last), positions > last)

    def take(self, packed: Tensor) -> Tensor:
        """[tokens, heads, head_dim] to [pieces, length, heads, head_dim]."""
        return packed.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape)

    def without_padding_(self, padded: Tensor) -> Tensor:
        return padded.masked_fill_(self.is_padding[:, :, None, None], 0)

    def add_to_(self, packed: Tensor, padded: Tensor) -> None:
        packed.index_add_(0, self.rows.flatten(), padded.flatten(0, 1))


class _Rectangle:
    """One group, ready for torch's attention."""

    def __init__(self, group: Group, window: int | None, scale: float, rate: float) -> None:
        first_queries, query_counts, first_keys, key_counts = group.pieces.unbind(1)
        self.queries = _Places.of(first_queries, query_counts, group.size.queries)
        self.keys = _Places.of(first_keys, key_counts, group.size.keys)
        self._pads_keys, self._window, self._scale, self._rate = group.pads_keys, window, scale, rate

    def take(self, heads: Heads) -> Heads:
        return Heads(self.queries.take(heads.q), self.keys.take(heads.k), self.keys.take(heads.v))

    def attend(self, padded: Heads, distances: Distances) -> Tensor:
        """Takes and gives [pieces, length, heads, head_dim]. Dropout comes from torch's default generator."""
        q, k, v = (part.transpose(1, 2) for part in rectangles.with_own_keys(padded))
        if k.shape[2] == 1:  # Every weight is 1. torch's kernels would give the scores a rounding error as gradient.
            weights = F.dropout(q.new_ones((*q.shape[:3], 1), dtype=wide_dtype(q)), self._rate)
            return (weights * v).to(v.dtype).transpose(1, 2)
        mask, terms = self._visible(), rectangles.distance_terms(q, k, distances, self._scale)
        if terms is not None:
            mask = (terms if mask is None else torch.where(mask, terms, -torch.inf)).to(q.dtype)
            del terms
        return F.scaled_dot_product_attention(q, k, v, mask, self._rate, scale=self._scale).transpose(1, 2)

    def _visible(self) -> Tensor | None:
        """Every query sees a key, even a padded one. With no mask at all, torch has its fastest kernel."""
        is_key = ~self.keys.is_padding[:, None, None, :]
        if self._window is None:
            return is_key if self._pads_keys else None
        # Under a window queries and keys have the same boundaries, so rows are as far apart as positions are.
        query_rows, key_rows = self.queries.rows[:, None, :, None], self.keys.rows[:, None, None, :]
        return is_key & (key_rows >= query_rows - self._window) & (key_rows <= query_rows + self._window)


def attention(heads: Heads, sequences: Sequences, scale: float, distances: Distances, dropout: Dropout) -> Tensor:
    output, rate = heads.q.new_zeros(heads.q.shape), _rate_of(dropout)

    def add(rectangle: _Rectangle) -> None:
        if rate:
            # torch chooses its kernel, and so its mask, by whether gradients are wanted. Both passes must choose alike.
            with private_graph.recording(rectangle.take(heads), distances) as (leaves, tables):
                padded = rectangle.attend(leaves, tables).detach()
        else:
            padded = rectangle.attend(rectangle.take(heads), distances)
        rectangle.queries.add_to_(output, rectangle.queries.without_padding_(padded))

    with _drawing(dropout, output):
        for group in groups_of(sequences, whole_sequences=distances.reach > 0):
            add(_Rectangle(group, sequences.window, scale, rate))
    return output


def attention_backward(
    grad_output: Tensor,
    grad_heads: Heads,
    heads: Heads,
    sequences: Sequences,
    scale: float,
    distances: Distances,
    dropout: Dropout,
) -> Distances:
    """Fills `grad_heads`, and returns the tables' gradients."""
    for gradient in grad_heads:
        gradient.zero_()
    grad_tables = Distances._make(
        None if table is None else table.new_zeros(table.shape, dtype=wide_dtype(table)) for table in distances
    )

    def add(rectangle: _Rectangle) -> None:
        grad_padded = rectangle.queries.without_padding_(rectangle.queries.take(grad_output))
        with private_graph.recording(rectangle.take(heads), distances) as (leaves, tables):
            own_heads, own_tables = private_graph.gradients(
                rectangle.attend(leaves, tables), leaves, tables, grad_padded
            )
        rectangle.queries.add_to_(grad_heads.q, own_heads.q)
        rectangle.keys.add_to_(grad_heads.k, own_heads.k)
        rectangle.keys.add_to_(grad_heads.v, own_heads.v)
        for total, own in zip(grad_tables, own_tables, strict=True):
            if total is not None and own is not None:
                total += own

    with _drawing(dropout, grad_output):
        for group in groups_of(sequences, whole_sequences=distances.reach > 0):
            add(_Rectangle(group, sequences.window, scale, _rate_of(dropout)))
    return grad_tables


def _rate_of(dropout: Dropout) -> float:
    return 0.0 if dropout.seed is None else dropout.rate


def _drawing(dropout: Dropout, like: Tensor) -> AbstractContextManager[None]:
    """Both passes start from one state and run the same groups in the same order, so they draw the same masks."""
    masks = masks_of(dropout, like)
    return nullcontext() if masks is None else replacing_default_generator(masks.generator)
