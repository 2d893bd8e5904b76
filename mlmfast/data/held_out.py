"""Labelled rows to evaluate on, none of which repeats what is trained on."""

import hashlib
import logging
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import chain

from mlmfast.data.chunks import Subset
from mlmfast.data.records import Record
from mlmfast.errors import UsageError

_log = logging.getLogger("mlmfast")
Keys = tuple[bytes, ...]  # of a row's text, and of its pair


def _key(text: str) -> bytes:
    """Case, spacing and Unicode's forms make no difference."""
    plain = "".join(unicodedata.normalize("NFKC", text).casefold().split())
    return hashlib.blake2b(plain.encode(), digest_size=12).digest()


def _keys(record: Record) -> Keys:
    return (_key(record.text),) if record.pair is None else (_key(record.text), _key(record.pair))


def without_copies(held_out: list[Record], training: Sequence[Record]) -> list[Record]:
    """A pair stays if one of its texts is new, as when new queries are put to the same documents."""
    trained = set(chain.from_iterable(map(_keys, training)))
    are_copies = [trained.issuperset(_keys(record)) for record in held_out]
    if all(are_copies):
        raise nothing_new(held_out[0].place)
    if any(are_copies):
        message = "%s: the text is trained on too, so it is not scored; %s of %s held-out row(s) are left out for that"
        _log.warning(message, held_out[are_copies.index(True)].place, f"{sum(are_copies):,}", f"{len(held_out):,}")
    return [record for record, is_copy in zip(held_out, are_copies, strict=True) if not is_copy]


def nothing_new(place: object) -> UsageError:
    return UsageError(
        f"{place}: all the text of --eval-data is in --data too, so none is held out; give other text, or leave out "
        "--eval-data, and score the training data afterwards with `mlmfast evaluate`"
    )


def split(records: list[Record]) -> tuple[list[Record], list[Record]]:
    """The rows to train on, and those held out. Rows that share a text stay on one side.

    Where shared texts link nearly all pairs, as a template does, only the side with more different texts counts.
    """
    keys = list(map(_keys, records))
    held = _chosen(_linked(keys))
    if len(keys[0]) == 2:
        varied = max(zip(*keys, strict=True), key=lambda side: len(set(side)))
        by_one_side = _chosen(varied)
        if 4 * len(held) < len(by_one_side):
            trained = {key for index, own in enumerate(keys) if index not in by_one_side for key in own}
            held = {index for index in by_one_side if varied[index] not in trained}
    if held:
        _log.info("Holding out %s of %s examples for evaluation.", f"{len(held):,}", f"{len(records):,}")
    return [own for at, own in enumerate(records) if at not in held], [records[at] for at in sorted(held)]


def _linked(keys: list[Keys]) -> list[bytes]:
    """For each row, one key for all the rows that a chain of shared texts links it to."""
    parents: dict[bytes, bytes] = {}

    def root(key: bytes) -> bytes:
        while (parent := parents.get(key, key)) != key:
            parents[key] = parents.get(parent, parent)  # Halving the path keeps later searches short.
            key = parents[key]
        return key

    for first, *others in keys:
        for other in others:
            parents[root(other)] = root(first)
    return [root(own[0]) for own in keys]


def _chosen(groups: Sequence[bytes]) -> set[int]:
    """The rows of one group in twenty. A group with more than a tenth of the rows is always trained on."""
    small = [group for group, size in Counter(groups).items() if 10 * size <= len(groups)]
    _, subset = Subset.split(len(small))
    chosen = {small[subset.item(index)] for index in range(subset.size)}
    return {index for index, group in enumerate(groups) if group in chosen}


def split_by_place(records: list[Record]) -> tuple[list[Record], list[Record]]:
    """As runs of versions 1 and 2 are split."""
    kept, held = ([records[part.item(index)] for index in range(part.size)] for part in Subset.split(len(records)))
    return kept, held
