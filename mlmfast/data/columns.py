"""Which columns of a table hold the text, its pair and its label."""

import logging
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from mlmfast.data.inert import some_of
from mlmfast.data.names import ID_NAMES, LABEL_NAMES, PAIR_NAMES, TEXT_NAMES, plain_name
from mlmfast.data.tables import Table
from mlmfast.data.values import are_flags, are_labels, as_list, is_blank
from mlmfast.errors import UsageError
from mlmfast.settings import TableOptions

_log = logging.getLogger("mlmfast")


class Wanted(Enum):
    TEXT = auto()  # one text
    TEXTS = auto()  # a text or a pair
    LABELLED = auto()  # a text or a pair, and a label
    MULTILABELLED = auto()  # the same, with one column of labels or a column of 0 and 1 for each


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
    choice = _Choice(table, options, wanted)
    if "text" not in choice.chosen and (found := choice.named(TEXT_NAMES)):
        choice.settle("text", choice.named(["text"]) or found)
    if wanted is not Wanted.TEXT and "pair" not in choice.chosen and (found := choice.named(PAIR_NAMES)):
        choice.settle("pair", found)
    if wanted in (Wanted.LABELLED, Wanted.MULTILABELLED) and "label" not in choice.chosen:
        choice.find_labels()
    if "text" not in choice.chosen:
        choice.find_texts()
    if wanted is not Wanted.TEXT and "pair" not in choice.chosen and options.text_column is None:
        choice.warn_of_unused_text()
    return choice.result()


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
        by_class_names = [column for column in self._free() if column in table.class_names]
        by_values = [column for column in self._filled() if are_labels(table.sample[column])]
        if self._wanted is Wanted.MULTILABELLED:
            flags = [column for column in self._filled() if are_flags(table.sample[column])]
            if len(flags) > 1 and set(by_name) <= set(flags):
                self.chosen["label"] = flags
                return
            lists = [column for column in self._filled() if any(map(as_list, table.sample[column]))]
            is_the_last_left = "text" in self.chosen and len(self._filled()) == 1
            by_values = lists or (self._filled() if is_the_last_left else by_values)
        self.settle("label", by_name or by_class_names or by_values)

    def find_texts(self) -> None:
        labels = self.named(LABEL_NAMES)
        texts = [column for column in self._filled() or self._free() if column not in labels]
        texts = [column for column in texts if not are_labels(self._table.sample[column])] or texts
        if self._wanted is not Wanted.TEXT and not self._names and len(texts) == 2 and "pair" not in self.chosen:
            self.chosen["pair"] = [texts.pop()]
        self.settle("text", texts)

    def warn_of_unused_text(self) -> None:
        labels = self.named(LABEL_NAMES)
        for column in self._filled():
            values = self._table.sample[column]
            has_spaces = any(isinstance(value, str) and " " in value.strip() for value in values)
            if has_spaces and column not in labels and not are_labels(values):
                name = self._table.column_name(column)
                _log.warning("%s: %s is not used; --pair-column would pair it with the text", self._table.top, name)
                return

    def result(self) -> Columns:
        roles = {Wanted.TEXT: ["text"], Wanted.TEXTS: ["text", "pair"]}.get(self._wanted, ["text", "pair", "label"])
        used = {role: self.chosen[role] for role in roles if role in self.chosen}
        if self._table.description:
            described = ", ".join(f"{role} from {self._listed(columns)}" for role, columns in used.items())
            _log.info("%s: %s; %s", self._table, self._table.description, described)
        return Columns(used["text"][0], used["pair"][0] if "pair" in used else None, used.get("label", []), self._id)
