"""Dividing a batch's sequences into a few groups, each of which attention pads to one rectangle.

Groups run one after another, so attention needs the memory of the largest. None has more than 1.5 times the rows or
the scores of the batch's real tokens. The division is made on the host, from one read for each batch.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mlmfast.kernels.interface import Sequences

_MOST_PADDING = 1.5
_LEAST_BLOCK = 64  # queries


class Piece(NamedTuple):
    """Adjacent queries and the keys that they see: a sequence, or under a window a block of one. Neither count is 0."""

    first_query: int
    queries: int
    first_key: int
    keys: int


class Size(NamedTuple):
    """Of a rectangle."""

    pieces: int
    queries: int
    keys: int

    @property
    def rows(self) -> int:
        return self.pieces * (self.queries + self.keys)

    @property
    def scores(self) -> int:
        return self.pieces * self.queries * self.keys


class Group(NamedTuple):
    pieces: Tensor  # [pieces, 4] with the fields of `Piece`
    size: Size
    pads_keys: bool


class _Lengths(NamedTuple):
    """A batch's boundaries, on the host."""

    cu_seqlens_q: list[int]
    cu_seqlens_k: list[int]
    key_counts: list[int]


@dataclass
class _Reading:
    """It holds nothing on the device, so it ties up no stream's memory and no CUDA graph's."""

    sources: list[weakref.ref[Tensor]]
    lengths: _Lengths
    groups: dict[tuple[int | None, bool], tuple[Tensor, list[Group]]] = field(default_factory=dict)


# By `cu_seqlens_q`, for as long as that lives. Each call makes its own boundaries, and nothing changes them afterwards.
_readings = WeakIdKeyDictionary()


def groups_of(sequences: Sequences, whole_sequences: bool) -> list[Group]:
    """On the boundaries' device. A query that sees no key is in no group."""
    reading, device = _reading_of(sequences), sequences.cu_seqlens_q.device
    kind = (sequences.window, whole_sequences)
    if kind not in reading.groups:
        pieces = list(_pieces(reading.lengths, sequences.window, whole_sequences))
        reading.groups[kind] = _as_table(_divide(pieces), pinned=device.type == "cuda")
    table, groups = reading.groups[kind]
    on_device = table.to(device, non_blocking=device.type == "cuda")
    parts = on_device.split([group.size.pieces for group in groups]) if groups else ()
    return [group._replace(pieces=part) for group, part in zip(groups, parts, strict=True)]


def _reading_of(sequences: Sequences) -> _Reading:
    """Every layer of a call, forward and backward, brings the same tensors."""
    cu_q, cu_k, used = sequences.cu_seqlens_q, sequences.cu_seqlens_k, sequences.seqused_k
    sources = [cu_k] if used is None else [cu_k, used]
    known: _Reading | None = _readings.get(cu_q)
    if known is not None and [id(source()) for source in known.sources] == list(map(id, sources)):
        return known
    values, count = torch.cat([cu_q, cu_k, cu_k.diff() if used is None else used]).tolist(), len(cu_q)
    lengths = _Lengths(values[:count], values[count : 2 * count], values[2 * count :])
    reading = _readings[cu_q] = _Reading([weakref.ref(source) for source in sources], lengths)
    return reading


def _pieces(lengths: _Lengths, window: int | None, whole_sequences: bool) -> Iterator[Piece]:
    for sequence, keys in enumerate(lengths.key_counts):
        first_query, first_key = lengths.cu_seqlens_q[sequence], lengths.cu_seqlens_k[sequence]
        queries = lengths.cu_seqlens_q[sequence + 1] - first_query
        if queries == 0 or keys == 0:
            continue
        if window is None:
            yield Piece(first_query, queries, first_key, keys)
            continue
        queries = min(queries, keys + window)  # The rest are out of every key's reach.
        # Blocks make the cost linear in the length. At this size a key is in at most two, so the order in which its
        # gradients are added does not matter.
        block = queries if whole_sequences else max(_LEAST_BLOCK, 4 * window)
        for start in range(0, queries, block):
            stop = min(start + block, queries)
            key_start, key_stop = max(start - window, 0), min(stop + window, keys)
            yield Piece(first_query + start, stop - start, first_key + key_start, key_stop - key_start)


def _divide(pieces: list[Piece]) -> list[list[Piece]]:
    """A class of lengths joins the group before it if both fit, and is cut up if it does not fit alone."""
    most_rows = _MOST_PADDING * sum(piece.queries + piece.keys for piece in pieces)
    most_scores = _MOST_PADDING * sum(piece.queries * piece.keys for piece in pieces)

    def room(size: Size) -> int:
        """How many pieces of this shape a group may have."""
        one = size._replace(pieces=1)
        return max(1, int(min(most_rows / one.rows, most_scores / one.scores)))

    groups: list[list[Piece]] = []
    last = Size(0, 0, 0)
    for members in _classes(pieces):
        size = _size_of(members)
        joined = Size(last.pieces + size.pieces, max(last.queries, size.queries), max(last.keys, size.keys))
        # Pieces with one key keep to themselves, since their scores must get a gradient of exactly 0.
        if groups and (size.keys > 1 or last.keys == 1) and joined.pieces <= room(joined):
            groups[-1] += members
            last = joined
        else:
            groups += [members[start : start + room(size)] for start in range(0, len(members), room(size))]
            last = _size_of(groups[-1])
    return groups


def _classes(pieces: list[Piece]) -> list[list[Piece]]:
    """By the powers of two that hold their keys and their queries, the longest first."""
    classes = defaultdict(list)
    for piece in pieces:
        classes[(piece.keys - 1).bit_length(), (piece.queries - 1).bit_length()].append(piece)
    return [classes[powers] for powers in sorted(classes, reverse=True)]


def _size_of(pieces: list[Piece]) -> Size:
    return Size(len(pieces), max(piece.queries for piece in pieces), max(piece.keys for piece in pieces))


def _as_table(divided: list[list[Piece]], pinned: bool) -> tuple[Tensor, list[Group]]:
    """All pieces as one tensor, which one copy takes to the device. From pinned memory that copy does not wait."""
    table = torch.tensor([piece for members in divided for piece in members], dtype=torch.int64, device="cpu")
    groups, start = [], 0
    for members in divided:
        size = _size_of(members)
        pads_keys = any(piece.keys < size.keys for piece in members)
        groups.append(Group(table[start : start + size.pieces], size, pads_keys))
        start += size.pieces
    return table.pin_memory() if pinned and groups else table, groups
