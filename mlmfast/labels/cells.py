"""A column of labels, as classes, numbers or tags. A row whose label is missing, or is to be skipped, gets None."""

import math
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mlmfast.errors import UsageError
from mlmfast.labels.numbers import read_numbers
from mlmfast.readers.doubts import ask
from mlmfast.readers.tables import only_characters
from mlmfast.readers.values import MISSING_SPELLINGS, are_numbers, as_list, is_blank, is_bracketed, is_missing

DELIMITERS = "|;,"
CLASS_OR_MISSING = frozenset({"None", "NA", "N/A", "n/a"})  # as for no emotion, North America, or not applicable
NUMBERS_FOR_NO_LABEL = ("-1", "-99", "-100", "-999", "-9999")
_FEWEST_SUMMED = 4
_NUMBERED = re.compile(r"(?:LABEL_)?\d+")


@dataclass(frozen=True)
class LabelRules:
    skipped: frozenset[str] = frozenset()
    kept: frozenset[str] = frozenset()  # These are classes, even if they are spelled like a missing value.
    known: frozenset[str] = frozenset()  # the labels of the model that the data is for, if it has any yet
    renamed: Mapping[str, str] = field(default_factory=dict)
    separator: str | None = None  # between the labels in a cell

    def settles(self, name: str) -> bool:
        return name in self.kept or name in self.known or name in self.skipped


class LabelColumn(NamedTuple):
    name: str
    cells: list[tuple[str, Any]]  # each row's place and value
    classes: list[str] | None  # what its numbers stand for


def plain_label(place: str, value: Any) -> str:
    """1, 1.0 and "1.0" are one class, and so are spellings that Unicode calls equal."""
    if isinstance(value, list | dict | bytes):
        raise UsageError(f"{place}: the label is a {type(value).__name__}; choose --label-column")
    name = unicodedata.normalize("NFC", only_characters(place, str(value).strip()))
    whole, _, fraction = name.partition(".")
    return whole if fraction and not fraction.strip("0") and whole.lstrip("-").isdecimal() else name


def declared_classes(column: LabelColumn, rules: LabelRules) -> list[str] | None:
    """None also where the model's names or the column's are only numbers, since the numbers must then match."""
    if column.classes is None:
        return None
    names = [unicodedata.normalize("NFC", name) for name in column.classes]
    are_others = bool(rules.known) and rules.known.isdisjoint(rules.renamed.get(name, name) for name in names)
    return None if are_others and (_are_numbered(rules.known) or _are_numbered(names)) else names


def _are_numbered(names: Collection[str]) -> bool:
    return all(map(_NUMBERED.fullmatch, names))


def _keep_or_skip(name: str) -> str:
    return f"give --keep-label={name} if it is one, or --skip-label={name} to leave out such rows"


def ask_if_a_class(place: str, name: str) -> None:
    ask(place, f"the label {name!r} may be a class, or may mark a row that has none", _keep_or_skip(name))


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


def _only_item(place: str, value: Any) -> Any:
    """Annotation tools write one label as a list of one."""
    items = as_list(value)
    is_loose_list = isinstance(value, str) and value.startswith("[") and is_bracketed(value) and "," in value
    if len(items) > 1 if items is not None else is_loose_list:
        raise UsageError(f"{place}: the label is a list; choose --task multilabel, --task tag or --label-column")
    return value if items is None else next(iter(items), None)


def class_labels(column: LabelColumn, rules: LabelRules) -> list[str | None]:
    cells = [(place, _only_item(place, value)) for place, value in column.cells]
    # Among numbers, NA is as R writes a missing one.
    doubtful = {"None"} if are_numbers([value for _, value in cells]) else CLASS_OR_MISSING
    for place, value in cells:
        if isinstance(value, str) and value.strip() in doubtful and not rules.settles(value.strip()):
            ask_if_a_class(place, value.strip())
    namer = Namer(column, rules)
    return [namer(place, value) for place, value in cells]


def number_labels(column: LabelColumn, rules: LabelRules, is_split_at_semicolons: bool) -> list[float | None]:
    def is_left_out(place: str, value: Any) -> bool:
        is_unlabelled = column.classes is not None and value == -1
        return is_missing(value) or is_unlabelled or plain_label(place, value) in rules.skipped

    cells = [(place, _only_item(place, value)) for place, value in column.cells]
    if rules.renamed:
        cells = [(place, rules.renamed.get(plain_label(place, value), value)) for place, value in cells]
    present = [not is_left_out(*cell) for cell in cells]
    cells = [cell for cell, is_present in zip(cells, present, strict=True) if is_present]
    numbers = read_numbers(cells, is_split_at_semicolons)
    _check_no_mark_among(numbers, [place for place, _ in cells], rules)
    if len(numbers) > _FEWEST_SUMMED:
        _check_last_is_no_total(numbers, *cells[-1], rules)
    found = iter(numbers)
    return [next(found) if is_present else None for is_present in present]


def _check_no_mark_among(numbers: list[float], places: list[str], rules: LabelRules) -> None:
    """Such as -1 among ratings from 0 to 5. Beside 0 and 1 alone, it is the third of three."""
    negatives, others = {own for own in numbers if own < 0}, {own for own in numbers if own >= 0}
    name = f"{min(negatives):g}" if len(negatives) == 1 else None
    if name in NUMBERS_FOR_NO_LABEL and name not in rules.kept and (name != "-1" or max(others, default=0) > 1):
        doubt = f"{name} is the only label below 0, and may be a number like the others or mark a row that has none"
        ask(places[numbers.index(min(negatives))], doubt, _keep_or_skip(name))


def _check_last_is_no_total(numbers: list[float], place: str, value: Any, rules: LabelRules) -> None:
    *others, last = numbers
    name = plain_label(place, value)
    if math.isclose(last, math.fsum(others), rel_tol=1e-6) and last > max(others) and name not in rules.kept:
        remedy = f"give --skip-label={name} to leave it out, or --keep-label={name}"
        ask(place, f"{name} is the sum of the labels above it, so this may be a row of totals or data", remedy)


def tag_labels(column: LabelColumn, rules: LabelRules) -> list[list[str] | None]:
    """A sentence that lacks one tag has none that can be trusted."""
    namer = Namer(column, rules, MISSING_SPELLINGS - {"None", "NA"})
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
