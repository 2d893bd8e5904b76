"""Passages as token ids, with the word, sentence or document that begins at each token."""

import re
from collections.abc import Iterator
from enum import IntEnum
from itertools import pairwise

import numpy as np

from mlmfast.corpus.passages import Passage
from mlmfast.errors import UsageError
from mlmfast.text.pieces import Tokens
from mlmfast.text.tokens import Framer

_SENTENCE_END = re.compile(r"""[.!?…]["'”’)\]]*\s+(?=[^\s.!?,;:)\]])|[。！？][”’」』）]*(?=[^”’」』）])""")
# Thai, Lao, Burmese, Khmer, Chinese and Japanese, in which a tokenizer may take a whole line for one word. Unlike
# `UNSPACED` for words, it has their punctuation, and must not change: stores hold what it found.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")


class Start(IntEnum):
    """The largest unit that begins at a token."""

    NOTHING = 0
    WORD = 1
    SENTENCE = 2
    DOCUMENT = 3


def tokenised(batch: list[Passage], framer: Framer) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each passage's ids and starts."""
    texts = [passage.as_stored(framer.backend) for passage in batch]
    encoded = [None] * len(texts) if framer.backend is None else framer.encode(texts)
    for passage, text, tokens in zip(batch, texts, encoded, strict=True):
        if isinstance(passage.content, list):
            yield _given_ids(passage.content, passage.place, framer)
        elif tokens is None:
            yield _without_offsets(text, framer)
        elif passage.is_protein:  # It has no words, so each token counts as one.
            yield tokens.ids, np.full(len(tokens.ids), Start.WORD, "u1")
        else:
            yield tokens.ids, _starts(text, tokens)


def _starts(text: str, tokens: Tokens) -> np.ndarray:
    starts = tokens.begins_word.astype("u1")
    if _UNSPACED.search(text):  # The bytes of one character share its offsets, and stay together.
        is_unspaced = np.fromiter((bool(_UNSPACED.match(text, start)) for start in tokens.starts), bool)
        starts |= is_unspaced & (np.diff(tokens.starts, prepend=np.int32(-1)) > 0)
    if ends := _sentence_ends(text):
        firsts = tokens.ends.searchsorted(np.array(ends, np.int32), side="right")
        firsts = firsts[firsts < len(starts)]
        starts[firsts[starts[firsts] > 0]] = Start.SENTENCE
    return starts


def _sentence_ends(text: str) -> list[int]:
    lower_only = text.islower()
    return [found.end() for found in _SENTENCE_END.finditer(text) if lower_only or not text[found.end()].islower()]


def _without_offsets(text: str, framer: Framer) -> tuple[np.ndarray, np.ndarray]:
    """Each sentence is tokenised alone, and words follow the marks in the vocabulary."""
    sentences = framer.ids([text[start:end] for start, end in pairwise([0, *_sentence_ends(text), len(text)])])
    ids = np.concatenate(sentences).astype("<i4")
    starts = (~framer.continuations[ids]).astype("u1")
    firsts = np.cumsum([0, *map(len, sentences)])
    starts[firsts[firsts < len(ids)]] = Start.SENTENCE
    return ids, starts


def _given_ids(ids: list[int], place: str, framer: Framer) -> tuple[np.ndarray, np.ndarray]:
    if bad := [token for token in ids if not 0 <= token < framer.vocab_size]:
        raise UsageError(f"{place}: token id {bad[0]} is outside 0 to {framer.vocab_size - 1}")
    bare = framer.unframed(np.array(ids, "<i4"))
    return bare, (~framer.continuations[bare]).astype("u1")
