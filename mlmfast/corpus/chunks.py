"""A token store as training examples: chunks of documents, or sentence pairs for next-sentence prediction."""

import logging
import random
import zlib
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import numpy as np

from mlmfast.corpus.starts import Start
from mlmfast.corpus.store import FORMAT_VERSION, TokenStore, mapped
from mlmfast.text.subsets import Subset
from mlmfast.text.tokens import Example, Framer
from mlmfast.writing import whole_file

_SHORT_PAIRS = 0.1
_TRIES_FOR_LENGTH = 16
_log = logging.getLogger("mlmfast")


def chunk_table(store: TokenStore, framer: Framer, pairs: bool) -> np.ndarray:
    """[chunks, 2] of starts and ends, kept beside the store. No chunk crosses a document's end."""
    room = framer.room(1 + pairs)
    path = store.folder / f"{'pairs' if pairs else 'chunks'}-{room}.v{FORMAT_VERSION}.bin"
    if path.exists():
        if (table := _checked_table(path)) is not None:
            return table
        _log.warning("%s is damaged, so it is made again", path)
    checksum = 0
    with whole_file(path, is_private=True) as file:
        for start, end in zip(store.documents[:-1], store.documents[1:], strict=True):
            for chunk in (_sentence_runs if pairs else _word_runs)(store.starts, int(start), int(end), room):
                row = np.array(chunk, "<i8").tobytes()
                checksum = zlib.crc32(row, checksum)
                file.write(row)
        file.write(np.array(checksum + 1, "<i8").tobytes())
    return mapped(path, "<i8")[:-1].reshape(-1, 2)


def _checked_table(path: Path) -> np.ndarray | None:
    """The file ends in its CRC-32 plus 1, which no run of zeros can be taken for."""
    if path.stat().st_size % 16 != 8:
        return None
    numbers = mapped(path, "<i8")
    return numbers[:-1].reshape(-1, 2) if zlib.crc32(numbers[:-1].data) + 1 == numbers[-1] else None


def _word_runs(starts: np.ndarray, start: int, end: int, room: int) -> Iterator[tuple[int, int]]:
    """As long as fits, and cut between words unless one word fills the chunk."""
    while end - start > room:
        words = np.flatnonzero(starts[start + 1 : start + room + 1])
        cut = start + (int(words[-1]) + 1 if len(words) else room)
        yield start, cut
        start = cut
    yield start, end


def _sentence_runs(starts: np.ndarray, start: int, end: int, room: int) -> Iterator[tuple[int, int]]:
    """As many sentences as fit, and at least two: a last one alone takes the one before it again."""
    first, taken, before_last, last = start, 0, start, start
    for boundary in _sentence_ends(starts, start, end):
        if taken >= 2 and boundary - first > room:
            yield first, last
            first, taken = last, 0
        if boundary == end and last > start:
            yield (first if taken else before_last), end
        taken, before_last, last = taken + 1, last, boundary


def _sentence_ends(starts: np.ndarray, start: int, end: int, block: int = 2**16) -> Iterator[int]:
    for base in range(start + 1, end, block):
        yield from (base + np.flatnonzero(starts[base : min(base + block, end)] >= Start.SENTENCE)).tolist()
    yield end


class Chunks:
    """Each chunk between its own special tokens."""

    def __init__(self, store: TokenStore, framer: Framer, table: np.ndarray, subset: Subset) -> None:
        self.store, self.framer, self.table, self.subset = store, framer, table, subset

    def __len__(self) -> int:
        return self.subset.size

    def example(self, index: int, draw: str) -> Example:
        return self._framed(self._extent(index))

    def _extent(self, index: int) -> tuple[int, int]:
        start, end = self.table[self.subset.item(index)].tolist()
        return start, end

    def _framed(self, *extents: tuple[int, int]) -> Example:
        example = self.framer.frame(*(self.store.tokens[start:end] for start, end in extents))
        words = (np.cumsum(self.store.starts[start:end] > 0, dtype=np.int32) for start, end in extents)
        return example._replace(word_ids=self.framer.beside(-1, *words))


class Pairs(Chunks):
    """A is a chunk's first sentences. B is the rest (label 0), or as much text from another document (label 1)."""

    def __init__(self, store: TokenStore, framer: Framer, table: np.ndarray, subset: Subset, others: Subset) -> None:
        """`others` are the chunks that a random B may come from. They are of two documents or more."""
        super().__init__(store, framer, table, subset)
        self.others = others

    def _document(self, position: int) -> int:
        return int(self.store.documents.searchsorted(position, side="right")) - 1

    def _boundaries(self, start: int, end: int) -> np.ndarray:
        return np.array([start, *_sentence_ends(self.store.starts, start, end)])

    def example(self, index: int, draw: str) -> Example:
        rng, boundaries = random.Random(f"{draw} {index}"), self._boundaries(*self._extent(index))
        if rng.random() < _SHORT_PAIRS:
            aim = boundaries[0] + rng.random() * self.framer.room(2)
            boundaries = boundaries[: max(3, int(boundaries.searchsorted(aim)) + 1)]
        start, middle, end = boundaries[[0, 1 + int(rng.random() * (len(boundaries) - 2)), -1]].tolist()
        label = int(rng.random() < 0.5)
        second = self._elsewhere(rng, start, end - middle) if label else (middle, end)
        sizes = self.framer.shares(middle - start, second[1] - second[0])
        # Both lose their outer ends, so that a true pair keeps the place where A meets B.
        return self._framed((middle - sizes[0], middle), (second[0], second[0] + sizes[1]))._replace(label=label)

    def _elsewhere(self, rng: random.Random, position: int, length: int) -> tuple[int, int]:
        """Whole sentences of about `length` tokens, so that B's length says little about the label."""
        own = self._document(position)
        for attempt in count():
            start, end = self.table[self.others.item(int(rng.random() * self.others.size))].tolist()
            if self._document(start) != own and (end - start >= length or attempt >= _TRIES_FOR_LENGTH):
                break
        boundaries = self._boundaries(start, end)
        first = int(rng.random() * max(1, int((boundaries <= end - length).sum())))
        ends = boundaries[first + 1 :]
        return int(boundaries[first]), int(ends[np.abs(ends - boundaries[first] - length).argmin()])


def has_two_documents(store: TokenStore, table: np.ndarray) -> bool:
    return len(table) > 1 and len(set(store.documents.searchsorted(table[[0, -1], 0], side="right"))) == 2


def lone_documents(store: TokenStore, framer: Framer) -> int:
    """How many have only one sentence, and so give no pair."""
    return len(store.documents) - 1 - _documents_in(store, chunk_table(store, framer, pairs=True))


def _documents_in(store: TokenStore, table: np.ndarray, block: int = 2**16) -> int:
    ends = (table[base : base + block, 1] for base in range(0, len(table), block))
    return sum(int((store.documents[store.documents.searchsorted(own)] == own).sum()) for own in ends)
