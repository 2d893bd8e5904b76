"""Which columns of a table hold the text, its pair and its label."""

import logging
from collections.abc import Sequence
from enum import Enum, auto
from itertools import islice, pairwise
from typing import Any, NamedTuple

import regex

from mlmfast.errors import UsageError
from mlmfast.readers.doubts import ask
from mlmfast.readers.inert import some_of
from mlmfast.readers.names import (
    ID_NAMES,
    LABEL_NAMES,
    OTHER_TEXT_NAMES,
    PAIR_NAMES,
    SPANS_NAMES,
    TEXT_NAMES,
    WORDS_NAMES,
    plain_name,
)
from mlmfast.readers.own_answers import holds_answers
from mlmfast.readers.tables import Table
from mlmfast.readers.values import are_flags, are_labels, are_numbers, as_list, is_blank, is_missing
from mlmfast.settings import TableOptions
from mlmfast.text.word_rules import UNSPACED

# Two words of letters, several characters of a script without spaces, or a protein
_PROSE = regex.compile(rf"\p{{L}}\p{{M}}*+\p{{P}}*+\s++\p{{P}}*+\p{{L}}|{UNSPACED.pattern}{{5}}|^[A-Z]{{15,}}\*?$")
_NAME_OR_DATE = regex.compile(r"(?:[\p{Lu}\d][\w.,:'+-]*+ ?){1,3}|(?=.*\d:\d\d).{1,35}")
_log = logging.getLogger("mlmfast")


class Wanted(Enum):
    TEXT = auto()  # one text
    TEXTS = auto()  # a text or a pair
    LABELLED = auto()  # a text or a pair, and a label
    MULTILABELLED = auto()  # the same, with one column of labels or a column of 0 and 1 for each
    TAGGED = auto()  # one text, and its tags or entities


_ROLES = {
    Wanted.TEXT: ("text",),
    Wanted.TEXTS: ("text", "pair"),
    Wanted.LABELLED: ("text", "pair", "label"),
    Wanted.MULTILABELLED: ("text", "pair", "label"),
    Wanted.TAGGED: ("text", "label"),
}


class Columns(NamedTuple):
    text: int
    pair: int | None
    labels: list[int]
    id: int | None


def find_column(place: str, names: Sequence[str] | None, width: int, option: str, given: str) -> int:
    """By name, in any case, or by number from 1."""
    matches = [index for index, name in enumerate(names or []) if plain_name(name) == plain_name(given)]
    if len(matches) == 1:
        return matches[0]
    if given.isdecimal() and 1 <= int(given) <= width:
        return int(given) - 1
    known = f"numbered 1 to {width}" if names is None else ", ".join(map(repr, names))
    amount = "more than one column" if matches else "no column"
    raise UsageError(f"{place}: {option} {given!r} matches {amount}; the columns are {known}")


def choose_columns(table: Table, options: TableOptions, wanted: Wanted) -> Columns:
    """What the options say, then what the names say, then what the values leave no doubt about."""
    choice, roles = _Choice(table, options, wanted), _ROLES[wanted]
    if "text" not in choice.chosen and (found := choice.named(TEXT_NAMES)):
        choice.settle("text", choice.named(["text"]) or found)
    if "pair" in roles and "pair" not in choice.chosen and (found := choice.named_pairs()):
        choice.settle("pair", found)
    if "label" in roles and "label" not in choice.chosen:
        choice.find_labels()
    if "text" not in choice.chosen:
        choice.find_texts()
    if wanted is not Wanted.TAGGED and options.text_column is None:
        choice.check_no_text_is_left()
    return choice.result()


def _is_prose(values: Sequence[Any]) -> bool:
    """Unlike ids, labels, dates and people's names."""
    texts = [value.strip()[:500] for value in values if isinstance(value, str) and not is_missing(value)]
    sentences = sum(_PROSE.search(text) is not None and not _is_name_or_date(text) for text in texts)
    return bool(texts) and 10 * sentences >= len(texts) and not are_labels(texts) and not any(map(as_list, texts))


def _is_name_or_date(text: str) -> bool:
    return " " in text and _NAME_OR_DATE.fullmatch(text) is not None


class _Choice:
    """`chosen` has the columns of each role that is settled. Only labels may have several."""

    def __init__(self, table: Table, options: TableOptions, wanted: Wanted) -> None:
        self._table, self._wanted = table, wanted
        self._names = list(map(plain_name, table.names or []))
        self.chosen = {role: self._given(role, name) for role, name in options.given_columns.items()}
        self._id = self.chosen.pop("id")[0] if "id" in self.chosen else None
        taken = [column for columns in self.chosen.values() for column in columns]
        if len(set(taken)) < len(taken):
            raise UsageError(
                f"{table.top}: --text-column, --pair-column and --label-column must name different columns"
            )
        if self._id is not None and self._id not in self.named([*TEXT_NAMES, *PAIR_NAMES]):  # A text may be its own id.
            self.chosen["id"] = [self._id]

    def _given(self, role: str, given: str) -> list[int]:
        table = self._table
        is_list = role == "label" and self._wanted is Wanted.MULTILABELLED and plain_name(given) not in self._names
        names = given.split(",") if is_list else [given]
        return [find_column(table.top, table.names, table.width, f"--{role}-column", name.strip()) for name in names]

    def _free(self) -> list[int]:
        taken = {column for columns in self.chosen.values() for column in columns}
        taken |= {column for column, name in enumerate(self._names) if name in ID_NAMES}
        return [column for column in range(self._table.width) if column not in taken]

    def _filled(self) -> list[int]:
        return [column for column in self._free() if not all(map(is_blank, self._table.sample[column]))]

    def named(self, known: Sequence[str]) -> list[int]:
        return [column for column in self._free() if self._names and self._names[column] in known]

    def named_pairs(self) -> list[int]:
        """Only `predict` calls a second text `pair`. Elsewhere that may as well be a pair of languages."""
        return [at for at in self.named(PAIR_NAMES) if self._names[at] != "pair" or holds_answers(self._table.names)]

    def _listed(self, columns: Sequence[int]) -> str:
        return some_of(list(map(self._table.column_name, columns)), most=40)

    def settle(self, role: str, candidates: list[int]) -> None:
        place = self._table.top
        if len(candidates) > 1:
            raise UsageError(f"{place}: the {role} could be any of {self._listed(candidates)}; give --{role}-column")
        if not candidates:
            listed = self._listed(range(self._table.width))
            raise UsageError(f"{place}: found no {role} column among {listed}; give --{role}-column")
        self.chosen[role] = candidates

    def find_labels(self) -> None:
        table, by_name = self._table, self.named(LABEL_NAMES)
        if holds_answers(table.names):
            several = self.named(["labels"]) if self._wanted is Wanted.MULTILABELLED else []
            by_name = several or self.named(["label"]) or by_name
        elif self._wanted is Wanted.TAGGED:
            by_name = by_name or self.named(SPANS_NAMES)
        by_class_names = [column for column in self._free() if column in table.class_names]
        by_values = [column for column in self._filled() if are_labels(table.sample[column])]
        if not (by_name or by_class_names) and len(by_values) == 1 and self._is_running_number(by_values[0]):
            doubt = f"{table.column_name(by_values[0])} may be the label, or only the rows' number"
            ask(table.top, doubt, "give --label-column")
        if self._wanted is Wanted.MULTILABELLED and not holds_answers(table.names):
            flags = [column for column in self._filled() if are_flags(table.sample[column])]
            if len(flags) > 1 and set(by_name) <= set(flags):
                self.chosen["label"] = flags
                return
            lists = [column for column in self._filled() if any(map(as_list, table.sample[column]))]
            is_the_last_left = "text" in self.chosen and len(self._filled()) == 1
            by_values = lists or (self._filled() if is_the_last_left else by_values)
        self.settle("label", by_name or by_class_names or by_values)

    def _is_running_number(self, column: int) -> bool:
        numbers = [str(value).strip() for value in self._table.sample[column]]
        if len(numbers) < 5 or not all(number.isdecimal() and len(number) < 20 for number in numbers):
            return False
        return all(int(first) < int(second) for first, second in pairwise(numbers))

    def find_texts(self) -> None:
        labels = self.named(LABEL_NAMES)
        texts = [column for column in self._filled() or self._free() if column not in labels]
        texts = [column for column in texts if not are_labels(self._table.sample[column])] or texts
        if "pair" in _ROLES[self._wanted] and not self._names and len(texts) == 2 and "pair" not in self.chosen:
            if not all(_is_prose(self._table.sample[column]) for column in texts):
                doubt = f"{self._listed(texts)} may be a pair of texts, or one of them no text at all"
                ask(self._table.top, doubt, "give --text-column, and for a pair also --pair-column")
            self.chosen["pair"] = [texts.pop()]
        self.settle("text", texts)

    def check_no_text_is_left(self) -> None:
        table, (text,) = self._table, self.chosen["text"]
        taken = {column for columns in self.chosen.values() for column in columns}
        for column in sorted(set(range(table.width)) - taken):
            if table.sample[column] != table.sample[text] and self._may_be_text(column):
                used, left = table.column_name(text), table.column_name(column)
                may_pair = "pair" in _ROLES[self._wanted] and "pair" not in self.chosen
                ask(
                    table.top,
                    f"{left} holds text beside {used}, which may be meant for the model or not",
                    "give --text-column to read only one" + (", and --pair-column to read both" if may_pair else ""),
                )

    def _may_be_text(self, column: int) -> bool:
        name, values = self._names[column] if self._names else "", self._table.sample[column]
        if name in (*LABEL_NAMES, *SPANS_NAMES, *WORDS_NAMES, "id") or name.startswith("label"):
            return False
        if name not in (*TEXT_NAMES, *PAIR_NAMES, *OTHER_TEXT_NAMES) or name in ("pair", "input_ids"):
            return _is_prose(values)
        if all(map(is_missing, values)) and column in self._table.plain_columns:  # It may be filled further down.
            values = list(islice((own for _, (own,) in self._table.rows([column]) if not is_missing(own)), 1))
        return not all(map(is_missing, values)) and not are_numbers(values)

    def result(self) -> Columns:
        used = {role: self.chosen[role] for role in _ROLES[self._wanted] if role in self.chosen}
        if self._table.description:
            described = ", ".join(f"{role} from {self._listed(columns)}" for role, columns in used.items())
            _log.info("%s: %s; %s", self._table, self._table.description, described)
        return Columns(used["text"][0], used["pair"][0] if "pair" in used else None, used.get("label", []), self._id)
