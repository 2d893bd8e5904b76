"""Labelled rows to evaluate on, none of which repeats what is trained on."""

import hashlib
import logging
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain

import regex

from mlmfast.readers.records import Record
from mlmfast.text.subsets import Subset, nothing_new
from mlmfast.text.tokens import Framer

_ROWS_AT_ONCE = 256
_PUNCTUATION = regex.compile(r"\p{P}+")
_log = logging.getLogger("mlmfast")
Keys = tuple[Hashable, ...]  # of a row's text, and of its pair


def _digest(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=12).digest()


def _spellings(records: Sequence[Record], framer: Framer, with_punctuation: bool) -> Iterator[Keys]:
    """Two for each text: its characters without case or spacing, and the tokens of it that the model reads."""
    for first in range(0, len(records), _ROWS_AT_ONCE):
        rows = records[first : first + _ROWS_AT_ONCE]
        sides = [[own.text for own in rows]] + ([[own.pair or "" for own in rows]] if rows[0].pair is not None else [])
        for record, texts, ids in zip(
            rows, zip(*sides, strict=True), zip(*map(framer.ids, sides), strict=True), strict=True
        ):
            read = ids if record.words is not None else framer.kept(*ids)  # A tagger cuts nothing.
            for text, own in zip(texts, read, strict=True):
                plain = "".join(unicodedata.normalize("NFKC", text).casefold().split())
                plain = plain if with_punctuation else _PUNCTUATION.sub("", plain)
                yield _digest(b"text" + plain.encode()), _digest(own.tobytes())


def _keys(records: Sequence[Record], framer: Framer, with_punctuation: bool) -> list[Keys]:
    """Texts that are alike in either spelling get one key."""
    texts = iter(_linked(_spellings(records, framer, with_punctuation)))
    return [(next(texts),) if record.pair is None else (next(texts), next(texts)) for record in records]


def without_copies(held_out: list[Record], training: list[Record], framer: Framer) -> list[Record]:
    """A pair stays if one of its texts is new, as when new queries are put to the same documents."""
    if (held_out[0].pair is None) != (training[0].pair is None):
        return held_out  # The model refuses them.
    keys = _keys(training + held_out, framer, with_punctuation=True)
    trained = set(chain.from_iterable(keys[: len(training)]))
    are_copies = [trained.issuperset(own) for own in keys[len(training) :]]
    if all(are_copies):
        raise nothing_new(held_out[0].place)
    if any(are_copies):
        message = "%s: the text is trained on too, so it is not scored; %s of %s held-out row(s) are left out for that"
        _log.warning(message, held_out[are_copies.index(True)].place, f"{sum(are_copies):,}", f"{len(held_out):,}")
    return [record for record, is_copy in zip(held_out, are_copies, strict=True) if not is_copy]


def split(records: list[Record], framer: Framer) -> tuple[list[Record], list[Record]]:
    """The rows to train on, and those held out. Rows that share a text stay on one side.

    Where shared texts link nearly all pairs, as a template does, only the side with more different texts counts.
    """
    keys = _keys(records, framer, with_punctuation=False)
    held = _chosen(_linked(keys))
    if len(keys[0]) == 2:
        varied = max(zip(*keys, strict=True), key=lambda side: len(set(side)))
        by_one_side = _chosen(varied)
        if 4 * len(held) < len(by_one_side):  # Most pairs are linked, and too few are left to hold out.
            trained = {key for index, own in enumerate(keys) if index not in by_one_side for key in own}
            held = {index for index in by_one_side if varied[index] not in trained}
    if held:
        _log.info("Holding out %s of %s examples for evaluation.", f"{len(held):,}", f"{len(records):,}")
    return [own for at, own in enumerate(records) if at not in held], [records[at] for at in sorted(held)]


def _linked(keys: Iterable[Keys]) -> list[Hashable]:
    """For each item, one key for all the items that a chain of shared keys links it to."""
    parents: dict[Hashable, Hashable] = {}
    firsts = []

    def root(key: Hashable) -> Hashable:
        while (parent := parents.get(key, key)) != key:
            parents[key] = parents.get(parent, parent)  # Halving the path keeps later searches short.
            key = parents[key]
        return key

    for first, *others in keys:
        firsts.append(first)
        for other in others:
            parents[root(other)] = root(first)
    return list(map(root, firsts))


def _chosen(groups: Sequence[Hashable]) -> set[int]:
    """The rows of one group in twenty. A group with more than a tenth of the rows is always trained on."""
    small = [group for group, size in Counter(groups).items() if 10 * size <= len(groups)]
    _, subset = Subset.split(len(small))
    chosen = {small[subset.item(index)] for index in range(subset.size)}
    return {index for index, group in enumerate(groups) if group in chosen}


def split_by_place(records: list[Record]) -> tuple[list[Record], list[Record]]:
    """As runs of versions 1 and 2 are split."""
    kept, held = ([records[part.item(index)] for index in range(part.size)] for part in Subset.split(len(records)))
    return kept, held
