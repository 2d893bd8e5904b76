"""Tokenising a long text in pieces. Given it whole, the tokenizers library takes a hundred times the text's size."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, TypeVar

import numpy as np
from tokenizers import Encoding

PIECE_CHARACTERS = 2**16
_PIECES_AT_ONCE = 4
# Every usual tokenizer parts words at a single space, and gives it to the word that follows if to any.
_UP_TO_A_SPACE = re.compile(r".*\S(?= \S)", re.DOTALL)
_UP_TO_A_BREAK = re.compile(r".*[\s。，、]", re.DOTALL)
Result = TypeVar("Result")


class Tokens(NamedTuple):
    ids: np.ndarray
    begins_word: np.ndarray
    starts: np.ndarray  # each token's first character
    ends: np.ndarray  # the one after its last

    @classmethod
    def of(cls, encoding: Encoding) -> "Tokens":
        offsets = np.array(encoding.offsets, np.int32).reshape(-1, 2)
        begins_word = np.diff(np.array(encoding.word_ids, np.int32), prepend=-1) != 0
        return cls(np.array(encoding.ids, np.int32), begins_word, offsets[:, 0], offsets[:, 1])

    @classmethod
    def joined(cls, pieces: list[tuple[int, "Tokens"]]) -> "Tokens":
        if len(pieces) == 1:
            return pieces[0][1]
        moved = (tokens._replace(starts=tokens.starts + at, ends=tokens.ends + at) for at, tokens in pieces)
        return cls(*map(np.concatenate, zip(*moved, strict=True)))


def pieces_of(text: str) -> Iterator[tuple[int, str]]:
    """Each with its place in the text. A word is cut only if it fills a whole piece."""
    start = 0
    while len(text) - start > PIECE_CHARACTERS:
        limit = start + PIECE_CHARACTERS
        found = _UP_TO_A_SPACE.match(text, start, limit) or _UP_TO_A_BREAK.match(text, start, limit)
        end = found.end() if found else limit
        yield start, text[start:end]
        start = end
    yield start, text[start:]


def by_pieces(
    texts: Sequence[str], tokenise: Callable[[list[str]], list[Result]]
) -> Iterator[list[tuple[int, Result]]]:
    """For each text, its pieces' places and results."""
    for are_long, run in groupby(texts, key=lambda text: len(text) > PIECE_CHARACTERS):
        if not are_long:
            yield from ([(0, result)] for result in tokenise(list(run)))
            continue
        for text in run:
            places, pieces = zip(*pieces_of(text), strict=True)
            batches = (list(pieces[at : at + _PIECES_AT_ONCE]) for at in range(0, len(pieces), _PIECES_AT_ONCE))
            yield list(zip(places, (result for batch in batches for result in tokenise(batch)), strict=True))
