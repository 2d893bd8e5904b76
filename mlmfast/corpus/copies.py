"""Finding the sequences of a corpus that repeat other text, in time that is linear and memory that is constant.

A sequence is a copy if another equals it, if half of it lies in *runs* of tokens that the other text has too, or if it
shares three runs' length without a break. A run carries 80 bits, so that none recurs by chance: 8 or 9 tokens of
English, and 19 residues of a protein. A resumed run makes its split again, so these rules belong to run.json's version.
"""

import math
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from mlmfast.corpus.store import TokenStore

_RUN_BITS, _LONGEST_RUN, _RUNS_IN_A_PASSAGE = 80, 64, 3
_BLOCK_TOKENS, _BLOCK_ROWS = 2**18, 2**16
_FILTER_BITS = 24
_ODD = np.uint64(0x9E3779B97F4A7C15)


def on_disk(blocks: Iterable[np.ndarray], dtype: type, folder: Path) -> np.ndarray:
    """The blocks as one flat array, in a file without a name."""
    with tempfile.TemporaryFile(dir=folder) as file:
        for block in blocks:
            file.write(block.astype(dtype).tobytes())
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r+")) if file.tell() else np.zeros(0, dtype)


def _mixed(words: np.ndarray) -> np.ndarray:
    words = (words ^ words >> np.uint64(32)) * _ODD
    words = (words ^ words >> np.uint64(29)) * _ODD
    return words ^ words >> np.uint64(32)


class Block:
    """Some rows of a table of starts and ends, with their tokens one after another."""

    def __init__(self, store: TokenStore, rows: np.ndarray) -> None:
        self.rows, self.lengths = rows, rows[:, 1] - rows[:, 0]
        self.firsts = self.lengths.cumsum() - self.lengths
        self._places = np.arange(self.lengths.sum()) - self.firsts.repeat(self.lengths)
        self._ids = store.tokens[rows[:, 0].repeat(self.lengths) + self._places].astype(np.uint64) + np.uint64(1)

    def hashes(self) -> np.ndarray:
        """One for each sequence."""
        return np.add.reduceat(_mixed(self._ids + (self._places.astype(np.uint64) << np.uint64(32))), self.firsts)

    def runs(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Where each run starts that lies inside one sequence, and its hash."""
        starts = np.flatnonzero(self._places + length <= self.lengths.repeat(self.lengths))
        codes, count = _mixed(self._ids), max(0, len(self._ids) - length + 1)
        hashes = np.zeros(count, np.uint64)
        for offset in range(length):
            hashes *= _ODD
            hashes += codes[offset : offset + count]
        return starts, hashes[starts]


def blocks_of(store: TokenStore, table: np.ndarray) -> Iterator[Block]:
    for base in range(0, len(table), _BLOCK_ROWS):
        rows = table[base : base + _BLOCK_ROWS]
        numbers = (rows[:, 1] - rows[:, 0]).cumsum() // _BLOCK_TOKENS
        yield from (Block(store, part) for part in np.split(rows, np.flatnonzero(np.diff(numbers)) + 1))


def run_length(store: TokenStore) -> int:
    shares = store.counts[store.counts > 0] / store.counts.sum()
    bits = round(float(-(shares * np.log2(shares)).sum()), 2)
    return min(_LONGEST_RUN, math.ceil(_RUN_BITS / max(bits, 1)))


class Watched:
    """The sequences of a table, and which parts of them have been seen in other text."""

    def __init__(self, store: TokenStore, table: np.ndarray, run: int) -> None:
        self._store, self._table, self._run = store, table, run
        self._filter = np.zeros(2**_FILTER_BITS, bool)  # It spares most of the other text a search.

        def all_hashes() -> Iterator[np.ndarray]:
            for block in blocks_of(store, table):
                hashes = self._hashes(block)
                self._filter[_top_bits(hashes)] = True
                yield hashes

        self._sorted = on_disk(all_hashes(), np.uint64, store.folder)
        self._sorted.sort()
        flags = (np.zeros(_BLOCK_TOKENS, bool) for _ in range(0, len(self._sorted), _BLOCK_TOKENS))
        self._is_seen = on_disk(flags, bool, store.folder)

    def _hashes(self, block: Block) -> np.ndarray:
        return np.concatenate([block.hashes(), block.runs(self._run)[1]])

    def see(self, store: TokenStore, table: np.ndarray) -> None:
        for block in blocks_of(store, table):
            hashes = self._hashes(block)
            hashes = np.unique(hashes[self._filter[_top_bits(hashes)]])
            places = np.minimum(self._sorted.searchsorted(hashes), len(self._sorted) - 1)
            self._is_seen[places[self._sorted[places] == hashes]] = True

    def copies(self) -> Iterator[tuple[Block, np.ndarray]]:
        """Each block of the table, and whether each of its rows is a copy of what has been seen."""
        for block in blocks_of(self._store, self._table):
            starts, hashes = block.runs(self._run)
            is_shared = np.zeros(block.lengths.sum(), bool)
            is_shared[starts[self._were_seen(hashes)]] = True
            is_covered = _recent_count(is_shared, self._run) > 0
            passage = (_RUNS_IN_A_PASSAGE - 1) * self._run + 1  # as many runs as start in it
            has_passage = np.logical_or.reduceat(_recent_count(is_shared, passage) == passage, block.firsts)
            is_half = 2 * np.add.reduceat(is_covered, block.firsts, dtype=int) >= block.lengths
            yield block, self._were_seen(block.hashes()) | is_half | has_passage

    def _were_seen(self, hashes: np.ndarray) -> np.ndarray:
        return self._is_seen[self._sorted.searchsorted(hashes)]


def _top_bits(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> np.uint64(64 - _FILTER_BITS)).astype(np.intp)


def _recent_count(flags: np.ndarray, length: int) -> np.ndarray:
    """At each place, how many of the last `length` flags are set."""
    totals = np.concatenate([np.zeros(length, int), flags.cumsum()])
    return totals[length:] - totals[:-length]
