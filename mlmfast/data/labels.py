"""A column of labels, as classes, numbers or tags. A row whose label is missing, or is to be skipped, gets None."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlmfast.data.inert import some_of
from mlmfast.data.numbers import read_numbers
from mlmfast.data.tables import only_characters
from mlmfast.data.values import MISSING_SPELLINGS, as_list, is_blank, is_bracketed, is_missing
from mlmfast.errors import UsageError

DELIMITERS = "|;,"
_MAY_BE_CLASSES = ("None", "NA")  # as for no emotion, or no relation
_log = logging.getLogger("mlmfast")


@dataclass(frozen=True)
class LabelRules:
    skipped: frozenset[str] = frozenset()
    kept: frozenset[str] = frozenset()  # These are classes, even if they are spelled like a missing value.
    known: frozenset[str] = frozenset()  # the labels of the model that the data is for, if it has any yet


class LabelColumn(NamedTuple):
    name: str
    cells: list[tuple[str, Any]]  # each row's place and value
    classes: list[str] | None  # what its numbers stand for


def plain_label(place: str, value: Any) -> str:
    """1, 1.0 and "1.0" are one class."""
    if isinstance(value, list | dict | bytes):
        raise UsageError(f"{place}: the label is a {type(value).__name__}; choose --label-column")
    name = only_characters(place, str(value).strip())
    whole, _, fraction = name.partition(".")
    return whole if fraction and not fraction.strip("0") and whole.lstrip("-").isdecimal() else name


def declared_classes(column: LabelColumn, rules: LabelRules) -> list[str] | None:
    """None also for a model that knows none of their names: it may know their numbers."""
    known = {name.casefold() for name in rules.known}
    if column.classes and known and known.isdisjoint(name.casefold() for name in column.classes):
        return None
    return column.classes


class Namer:
    """Gives each value of a column its label."""

    def __init__(self, column: LabelColumn, rules: LabelRules, missing: frozenset[str] = MISSING_SPELLINGS) -> None:
        self._classes, self._is_numbered = declared_classes(column, rules), column.classes is not None
        self._skipped = rules.skipped
        self._missing = missing - rules.kept - rules.known

    def __call__(self, place: str, value: Any) -> str | None:
        if is_blank(value):
            return None
        name = plain_label(place, value)
        if name in self._skipped or name in self._missing:
            return None
        if self._is_numbered and name.startswith("-"):  # as `datasets` marks an unlabelled row
            return None
        if self._classes is None:
            return name
        if not name.isdecimal() or int(name) >= len(self._classes):
            raise UsageError(f"{place}: the label is {name}, but the column names only {len(self._classes)} classes")
        return None if self._classes[int(name)] in self._skipped else self._classes[int(name)]


def class_labels(column: LabelColumn, rules: LabelRules) -> list[str | None]:
    for place, value in column.cells:
        is_loose_list = isinstance(value, str) and value.startswith("[") and is_bracketed(value) and "," in value
        if is_loose_list or as_list(value) is not None:
            raise UsageError(f"{place}: the label is a list; choose --task multilabel, --task tag or --label-column")
    namer = Namer(column, rules, MISSING_SPELLINGS - _frequent_lookalikes(column, rules))
    labels = [namer(place, value) for place, value in column.cells]
    _warn_of_joined_labels(column, labels)
    return labels


def _frequent_lookalikes(column: LabelColumn, rules: LabelRules) -> set[str]:
    """Those that a quarter of the rows have are taken for classes. A model's own labels leave nothing to judge."""
    counts = Counter(value.strip() for _, value in column.cells if isinstance(value, str))
    undecided = set() if rules.known else set(_MAY_BE_CLASSES) - rules.kept - rules.skipped
    frequent = {name for name in undecided if counts[name] >= max(3, len(column.cells) / 4)}
    for name in sorted(frequent):
        place = next(place for place, value in column.cells if str(value).strip() == name)
        message = "%s: %d rows have the label %r, so it is a class; --skip-label %s leaves them out"
        _log.warning(message, place, counts[name], name, name)
    return frequent


def _warn_of_joined_labels(column: LabelColumn, labels: list[str | None]) -> None:
    places = {label: place for (place, _), label in zip(column.cells[::-1], labels[::-1], strict=True) if label}
    for delimiter in DELIMITERS:
        parts = {label: {part.strip() for part in label.split(delimiter)} for label in places}
        counts = Counter(part for found in parts.values() for part in found)
        recurring = {part for part, count in counts.items() if count > 1}
        if joined := [label for label, found in parts.items() if len(found) > 1 and found <= recurring]:
            message = "%s: each of %s is one class; if they are several labels, choose --task multilabel"
            _log.warning(message, places[joined[-1]], some_of(sorted(joined), most=3))
            return


def number_labels(column: LabelColumn, rules: LabelRules, is_split_at_semicolons: bool) -> list[float | None]:
    def is_left_out(place: str, value: Any) -> bool:
        is_unlabelled = column.classes is not None and value == -1
        return is_missing(value) or is_unlabelled or plain_label(place, value) in rules.skipped

    present = [not is_left_out(*cell) for cell in column.cells]
    cells = [cell for cell, is_present in zip(column.cells, present, strict=True) if is_present]
    numbers = iter(read_numbers(cells, is_split_at_semicolons))
    return [next(numbers) if is_present else None for is_present in present]


def tag_labels(column: LabelColumn, rules: LabelRules) -> list[list[str] | None]:
    """A sentence that lacks one tag has none that can be trusted."""
    namer = Namer(column, rules, MISSING_SPELLINGS.difference(_MAY_BE_CLASSES))
    return [
        None if is_missing(value) else all_or_none([namer(place, item) for item in items_of(value)])
        for place, value in column.cells
    ]


def all_or_none(labels: Sequence[str | None]) -> list[str] | None:
    present = [label for label in labels if label is not None]
    return present if len(present) == len(labels) else None


def items_of(value: Any) -> list[Any]:
    """Of a list, of one written as text, or of a text split at its spaces."""
    items = as_list(value)
    return items if items is not None else [] if is_blank(value) else str(value).split()
