"""Refusing data that the model cannot read: all that its vocabulary cannot spell looks alike to it."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from operator import attrgetter

import numpy as np
import regex

from mlmfast.readers.doubts import ask
from mlmfast.readers.records import Record
from mlmfast.text.tokens import Framer

_FIRST_RECORDS, _ONE_IN, _SAMPLED_CHARACTERS = 1000, 50, 1000
_FEWEST_CHARACTERS = 20
_NO_WORD = regex.compile(r"[\p{S}\p{P}]")  # Many vocabularies lack emoji, and can read the words between them.


def check_mostly_known(place: object, share: float) -> None:
    if share > 0.5:
        ask(
            place,
            f"{share:.0%} of the tokens are unknown to the model, which could hardly tell these texts apart",
            "choose a model for this language or alphabet, or another --text-column",
        )


def mostly_known(
    records: Iterable[Record], framer: Framer, text_of: Callable[[Record], str] = attrgetter("text")
) -> Iterator[Record]:
    """The first records are judged before any is given, and the whole by a sample once all have been."""
    records, totals = iter(records), np.zeros((2, 3))  # for texts and for pairs: unknown tokens, tokens, characters

    def count(sample: list[Record], weight: int) -> None:
        present = [record for record in sample if not record.lacks_text]
        for side, texts in enumerate([map(text_of, present), (record.pair for record in present)]):
            if starts := [_NO_WORD.sub(" ", text[:_SAMPLED_CHARACTERS]) for text in texts if text]:
                ids = np.concatenate(framer.ids(starts))
                unknown = np.count_nonzero(ids == framer.tokenizer.unk_token_id)
                totals[side] += weight * np.array([unknown, len(ids), sum(map(len, starts))])

    def judge() -> None:
        for unknown, tokens, characters in totals:
            if characters >= _FEWEST_CHARACTERS:
                check_mostly_known(first[0].place, unknown / max(tokens, 1))

    first = list(islice(records, _FIRST_RECORDS))
    count(first, 1)
    judge()
    yield from first
    for index, record in enumerate(records):
        if index % _ONE_IN == 0:
            count([record], _ONE_IN)
        yield record
    judge()
