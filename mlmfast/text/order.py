"""The order in which a run takes its examples, from one source or from a weighted mix. A cursor is all its state."""

import random
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from mlmfast.text.tokens import Example


class Examples(Protocol):
    def __len__(self) -> int: ...

    def example(self, index: int, draw: str) -> Example:
        """`draw` seeds whatever is random in it."""


class Listed(list[Example]):
    def example(self, index: int, draw: str) -> Example:
        return self[index]


class Cursor(NamedTuple):
    """How much has been taken from each source."""

    examples: Sequence[int] = (0,)
    tokens: Sequence[int] = (0,)

    def after(self, taken: Iterable[Example]) -> "Cursor":
        examples, tokens = list(self.examples), list(self.tokens)
        for example in taken:
            examples[example.source] += 1
            tokens[example.source] += len(example.input_ids)
        return Cursor(examples, tokens)


class Shuffle:
    """A permutation of range(size) in constant memory: a Feistel network, repeated until it lands inside."""

    def __init__(self, size: int, draw: str) -> None:
        rng = random.Random(draw)
        self._size, self._bits = size, max(2, -(-(size - 1).bit_length() // 2))
        self._keys = [int(rng.random() * 2**53) for _ in range(6)]

    def __call__(self, index: int) -> int:
        while True:
            left, right = divmod(index, 1 << self._bits)
            for key in self._keys:
                mixed = (right + key) * 0x9E3779B97F4A7C15 % 2**64
                mixed = (mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9 % 2**64
                left, right = right, left ^ mixed >> 64 - self._bits
            index = left << self._bits | right
            if index < self._size:
                return index


class Epochs:
    """One source's examples, epoch after epoch, each in a new order."""

    def __init__(self, examples: Examples, seed: int | str) -> None:
        self.sizes, self.start = [len(examples)], Cursor()
        self._examples, self._seed = examples, seed
        self._epoch, self._shuffle = -1, Shuffle(0, "")

    def following(self, cursor: Cursor) -> Iterator[Example]:
        """To the end of the epoch."""
        return map(self.at, range(cursor.examples[0], (cursor.examples[0] // self.sizes[0] + 1) * self.sizes[0]))

    def at(self, number: int) -> Example:
        epoch, index = divmod(number, self.sizes[0])
        draw = f"{self._seed} {epoch}"
        if epoch != self._epoch:
            self._epoch, self._shuffle = epoch, Shuffle(self.sizes[0], draw)
        return self._examples.example(self._shuffle(index), draw)


class Mix:
    """Each example comes from the source whose tokens are furthest behind its weight, so none is ever more than one
    example ahead. Every source has epochs of its own.
    """

    def __init__(self, sources: Sequence[Examples], weights: Sequence[float], seed: int) -> None:
        self.sizes, self.start = list(map(len, sources)), Cursor([0] * len(sources), [0] * len(sources))
        self._sources = [Epochs(examples, f"{seed} {number}") for number, examples in enumerate(sources)]
        self._weights = weights

    def following(self, cursor: Cursor) -> Iterator[Example]:
        """Without end."""
        while True:
            progress = [tokens / weight for tokens, weight in zip(cursor.tokens, self._weights, strict=True)]
            source = progress.index(min(progress))
            example = self._sources[source].at(cursor.examples[source])._replace(source=source)
            yield example
            cursor = cursor.after([example])


Order = Epochs | Mix
