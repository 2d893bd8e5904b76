"""Lining words up with tokens, and covering a long text with overlapping windows."""

import unicodedata
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import regex

from mlmfast.text.pieces import Tokens
from mlmfast.text.tokens import Example, Framer
from mlmfast.text.word_rules import UNSPACED

_ATTACHED = regex.compile(r"[\p{M}\u200c\u200d\p{Emoji_Modifier}]*+")
_AFTER_A_MARK = regex.compile(rf"(?<=\p{{L}}[\p{{M}}\u200c\u200d]{{1,8}})(?!{UNSPACED.pattern})\p{{L}}")


class Words(NamedTuple):
    ids: np.ndarray  # without special tokens
    firsts: np.ndarray  # each word's first token, rising
    ends: np.ndarray  # the token after its last
    spans: list[tuple[int, int]]  # each word's characters


def found_words(text: str, tokens: Tokens) -> Words:
    """The tokenizer's own words, with punctuation apart, which SentencePiece leaves attached.

    A word keeps its combining marks, which one tokenizer drops and another splits at. In a script without spaces, a
    tokenizer may take a whole line for one word, so there each token is one.
    """
    pieces: list[list[int]] = []
    spans: list[tuple[int, int]] = []
    previous = None
    places = zip(tokens.begins_word.cumsum().tolist(), tokens.starts.tolist(), tokens.ends.tolist(), strict=True)
    for index, (word, start, end) in enumerate(places):
        piece = text[start:end].lstrip()
        if not piece:
            continue
        start, is_punctuation = end - len(piece), all(unicodedata.category(own)[0] == "P" for own in piece)
        is_unspaced = not piece.isascii() and UNSPACED.search(piece) is not None
        kind = (-1 - index if is_unspaced else word, is_punctuation)
        end = _ATTACHED.match(text, end).end()
        is_inside = bool(spans) and start < spans[-1][1]  # The bytes of one character share its offsets.
        if is_inside or kind == previous or (spans and start == spans[-1][1] and _AFTER_A_MARK.match(text, start)):
            spans[-1], pieces[-1][1] = (spans[-1][0], max(end, spans[-1][1])), index + 1
        else:
            pieces.append([index, index + 1])
            spans.append((start, end))
        previous = kind
    firsts, ends = np.array(pieces, int).reshape(-1, 2).T
    return Words(tokens.ids, firsts, ends, spans)


def given_words(words: list[str], tokens: Tokens, unknown_id: int) -> Words:
    """`tokens` are of the words joined by spaces. A word that gives no token, such as U+200B, gets the unknown one."""
    ends = list(accumulate(len(word) + 1 for word in words))
    spans = [(end - 1 - len(word), end - 1) for word, end in zip(words, ends, strict=True)]
    owners = np.searchsorted(ends, np.maximum(tokens.ends - 1, 0), side="right")
    missing = np.setdiff1d(np.arange(len(words)), owners)
    places = owners.searchsorted(missing)
    ids, owners = np.insert(tokens.ids, places, unknown_id), np.insert(owners, places, missing)
    numbers = np.arange(len(words))
    return Words(ids, owners.searchsorted(numbers), owners.searchsorted(numbers, side="right"), spans)


def spans_in(text: str, words: list[str]) -> list[tuple[int, int]]:
    """Of words that the text holds in this order, with whitespace between them."""
    spans, end = [], -1
    for word in words:
        start = text.index(word, end + 1)
        end = start + len(word)
        spans.append((start, end))
    return spans


def windows(length: int, room: int) -> list[tuple[int, int, int]]:
    """Each window's start, and the tokens that it answers for: those nearer its middle than any other's."""
    starts = [*range(0, length - room, max(1, room // 2)), max(0, length - room)]
    cuts = [0, *((first + second + room) // 2 for first, second in pairwise(starts)), length]
    return list(zip(starts, cuts, cuts[1:], strict=False))


def tagged_examples(framer: Framer, words: Words, tags: np.ndarray) -> list[Example]:
    """Each word's tag is on its first token, in exactly one of the examples."""
    examples, room = [], framer.room(1)
    for start, low, high in windows(len(words.ids), room):
        ids, own = words.ids[start : start + room], slice(*words.firsts.searchsorted([low, high]))
        labels = np.full(len(ids), -100, np.int32)
        labels[words.firsts[own] - start] = tags[own]
        examples.append(framer.frame(ids)._replace(tags=framer.beside(-100, labels)))
    return examples
