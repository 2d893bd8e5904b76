"""Fitting texts to a model's length: by cutting them, in windows, or not at all."""

import warnings
from collections.abc import Sequence

import numpy as np

from mlmfast.errors import TooLong, UsageError
from mlmfast.readers.records import Record
from mlmfast.settings import LongTexts
from mlmfast.text.tokens import Example, Framer
from mlmfast.text.words import windows

_NO_PROMPT = np.zeros(0, np.int32)


class Cutter:
    """Frames texts and pairs, and counts those that did not fit."""

    def __init__(self, framer: Framer, long_texts: LongTexts = LongTexts.CUT) -> None:
        self.framer, self.long_texts, self.texts, self.cut = framer, long_texts, 0, 0

    def __call__(self, records: Sequence[Record], prompt: str = "") -> list[list[Example]]:
        """Each record's examples. Only a long text in windows has more than one."""
        groups = [[example] for example in self._framed(records, prompt)]
        for index, record in enumerate(records):
            if not groups[index][0].is_cut:
                continue
            if self.long_texts is LongTexts.REFUSE:
                raise TooLong(
                    f"{record.place}: it is longer than the limit of {self.framer.max_length} tokens; shorten it, or "
                    "let long texts be cut or read in windows"
                )
            if self.long_texts is LongTexts.WINDOWS:
                groups[index] = self._windows(record, prompt)
            self.cut += groups[index][0].is_cut
        self.texts += len(records)
        return groups

    def _framed(self, records: Sequence[Record], prompt: str) -> list[Example]:
        firsts = self.framer.ids([prompt + record.text for record in records])
        pairs = [record.pair for record in records if record.pair is not None]
        seconds = iter(self.framer.ids(pairs) if pairs else [])
        return [
            self.framer.frame(first, None if record.pair is None else next(seconds))
            for record, first in zip(records, firsts, strict=True)
        ]

    def _windows(self, record: Record, prompt: str) -> list[Example]:
        """Of a pair, the longer text is in windows, and each has the other one, cut to half the room if it must be."""
        framer = self.framer
        first, of_prompt, second = framer.ids([prompt + record.text, prompt, record.pair or ""])
        prompt_ids = _common_start(first, of_prompt)
        if record.pair is None:
            return [framer.frame(ids)._replace(weight=own) for ids, own in _parts(first, prompt_ids, framer.room(1))]
        first_room, second_room = framer.shares(len(first), len(second))
        if len(first) > len(second):
            pairs = [(ids, second, weight) for ids, weight in _parts(first, prompt_ids, first_room)]
            is_cut = len(second) > second_room
        else:
            pairs = [(first, ids, weight) for ids, weight in _parts(second, _NO_PROMPT, second_room)]
            is_cut = len(first) > first_room
        return [framer.frame(one, other)._replace(weight=weight, is_cut=is_cut) for one, other, weight in pairs]

    def report(self) -> None:
        if self.cut:
            message = f"mlmfast: {self.cut:,} of {self.texts:,} texts were cut to {self.framer.max_length} tokens"
            warnings.warn(message, stacklevel=3)


def _common_start(ids: np.ndarray, others: np.ndarray) -> np.ndarray:
    """A prompt's last token may join the text's first."""
    length = min(len(ids), len(others))
    differences = np.flatnonzero(ids[:length] != others[:length])
    return ids[: differences[0] if len(differences) else length]


def _parts(ids: np.ndarray, prompt: np.ndarray, room: int) -> list[tuple[np.ndarray, int]]:
    """Each begins with the prompt, as `ids` does, and comes with the number of tokens that it answers for."""
    text, room = ids[len(prompt) :], room - len(prompt)
    if room < 1:
        raise UsageError("the prompt leaves no room for a window of the text")
    return [
        (np.concatenate([prompt, text[start : start + room]]), high - low)
        for start, low, high in windows(len(text), room)
    ]
