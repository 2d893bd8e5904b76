"""Any number of labels for each row: from lists, from delimited cells, or from columns of 0 and 1."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from mlmfast.errors import UsageError
from mlmfast.labels.cells import (
    CLASS_OR_MISSING,
    DELIMITERS,
    LabelColumn,
    LabelRules,
    Namer,
    all_or_none,
    ask_if_a_class,
    declared_classes,
)
from mlmfast.readers.doubts import ask
from mlmfast.readers.names import LABEL_NAMES, plain_name
from mlmfast.readers.values import MISSING_SPELLINGS, as_flag, as_list, is_blank, is_bracketed, is_missing

_log = logging.getLogger("mlmfast")


class LabelSets(NamedTuple):
    rows: list[list[str] | None]  # None where a row's labels are missing
    classes: list[str] | None  # all of them, where the table says which there are


def label_sets(columns: Sequence[LabelColumn], rules: LabelRules) -> LabelSets:
    if len(columns) > 1 or _is_named_for_its_label(columns[0]):
        names = [unicodedata.normalize("NFC", column.name.strip()) for column in columns]
        rows = zip(*(column.cells for column in columns), strict=True)
        flags = [(cells[0][0], [value for _, value in cells]) for cells in rows]
        return LabelSets([_flagged(place, values, names, rules) for place, values in flags], sorted(names))

    (column,) = columns
    places, lists = [place for place, _ in column.cells], _lists(column, rules)
    classes = declared_classes(column, rules)
    if width := _flag_count([items for items in lists if items is not None], column.classes):
        names = classes or list(map(str, range(width)))
        found = zip(places, lists, strict=True)
        return LabelSets([items and _flagged(place, items, names, rules) for place, items in found], names)
    namer = Namer(column, rules, MISSING_SPELLINGS - {"None", "NA"})
    for place, items in zip(places, lists, strict=True):
        for item in items or ():
            if item in ("N/A", "n/a") and not rules.settles(item):
                ask_if_a_class(place, item)
    named = (
        None if items is None else all_or_none([namer(place, item) for item in items if item != ""])
        for place, items in zip(places, lists, strict=True)
    )
    return LabelSets([labels and sorted(set(labels)) for labels in named], classes)


def _is_named_for_its_label(column: LabelColumn) -> bool:
    values = [value for _, value in column.cells if not is_missing(value)]
    is_generic = column.classes is not None or plain_name(column.name) in LABEL_NAMES
    return not is_generic and all(as_flag(value) is not None for value in values)


def _flagged(place: str, values: Sequence[Any], names: Sequence[str], rules: LabelRules) -> list[str] | None:
    if any(is_missing(value) or str(value).strip() in rules.skipped for value in values):
        return None
    if len(values) != len(names):
        raise UsageError(f"{place}: the list has {len(values)} items, but most rows have {len(names)} of 0 and 1")
    for name, value in zip(names, values, strict=True):
        if as_flag(value) is None:
            raise UsageError(
                f"{place}: the label {name!r} is {value!r}, but must be 0 or 1; "
                "choose --label-column, or leave out such rows with --skip-label"
            )
    labels = sorted(name for name, value in zip(names, values, strict=True) if as_flag(value))
    return labels if rules.skipped.isdisjoint(labels) else None


def _flag_count(lists: list[list[Any]], classes: list[str] | None) -> int:
    """The length of lists such as [0, 1, 1, 0], or 0. Most rows decide, so that a slip is reported with its place."""
    flags = Counter(len(items) for items in lists if len(items) > 1 and all(as_flag(own) is not None for own in items))
    width, count = next(iter(flags.most_common(1)), (0, 0))
    if width == 2 and count < len(lists) and not any(len(items) == 2 and items[0] == items[1] for items in lists):
        return 0  # Beside [0] and [1], [0, 1] holds the numbers of two labels.
    return width if 2 * count > len(lists) and (classes is None or len(classes) == width) else 0


def _lists(column: LabelColumn, rules: LabelRules) -> list[list[Any] | None]:
    """Among lists, an empty cell is a missing value. Among delimited cells it is the way to write no label."""
    values = [value for _, value in column.cells]
    lists = [as_list(value) for value in values]
    has_lists = any(items is not None for items in lists)
    texts = {
        value: place
        for (place, value), items in zip(column.cells, lists, strict=True)
        if items is None and isinstance(value, str)
    }
    splitter = _Splitter(texts, rules)

    def items_in(place: str, value: Any) -> list[Any] | None:
        if is_blank(value):
            return None if has_lists or "" in rules.skipped else []
        if is_missing(value) and (name := value.strip()) not in rules.kept | rules.known:
            if name in CLASS_OR_MISSING and name not in rules.skipped:
                ask_if_a_class(place, name)
            return None
        return splitter(value) if isinstance(value, str) else [value]

    if not has_lists and "" not in rules.skipped and (empty := sum(map(is_blank, values))):
        _log.info(
            "%s row(s) have an empty cell, and so none of the labels; --skip-label '' leaves them out", f"{empty:,}"
        )
    return [items_in(*cell) if items is None else items for cell, items in zip(column.cells, lists, strict=True)]


class _Splitter:
    """At the first of `|`, `;` and `,` that the column has. A later one may be part of a name: `Arts, crafts|Sport`."""

    def __init__(self, places: dict[str, str], rules: LabelRules) -> None:
        self._whole, self._is_given = rules.known | rules.kept, rules.separator is not None
        places = {_unbracketed(text): place for text, place in places.items() if _unbracketed(text) not in self._whole}
        self._delimiter = rules.separator or next(
            (own for own in DELIMITERS if any(own in text for text in places)), None
        )
        if self._delimiter is None and _are_words_in_any_order(set(places), self._whole):
            self._delimiter, alone = " ", {*places, *self._whole}
            if doubtful := next((text for text in places if not alone.issuperset(text.split())), None):
                remedy = "give --label-separator ' ' if it is several, or --label-separator '|' if it is one"
                ask(places[doubtful], f"{doubtful!r} may be one label or several", remedy)
        self._names = {name for text in places for name in _split(text, self._delimiter)} | self._whole

    def __call__(self, text: str) -> list[str]:
        text = _unbracketed(text)
        names = [text] if text in self._whole else _split(text, self._delimiter)
        return names if self._is_given else [part for name in names for part in self._parts(name)]

    def _parts(self, name: str) -> list[str]:
        """Some cells may have another delimiter, between labels that also stand alone."""
        for mark in DELIMITERS:
            if mark in name and name not in self._whole and self._names.issuperset(parts := _split(name, mark)):
                return parts
        return [name]


def _unbracketed(text: str) -> str:
    text = text.strip()
    return text[1:-1] if is_bracketed(text) and not text.startswith("(") else text


def _split(text: str, delimiter: str | None) -> list[str]:
    parts = [text] if delimiter is None else text.split(delimiter)
    return [part.strip() for part in parts if part.strip()]


def _are_words_in_any_order(texts: set[str], known: frozenset[str]) -> bool:
    """So for `sea sky`, `sky` and `food sea`, whose words recur in other company. Not so for `science fiction`."""
    counts = Counter(word for text in texts | known for word in set(text.split()))
    joined = {word for text in texts if " " in text for word in text.split()}
    return 2 * sum(counts[word] > 1 for word in joined) > len(joined)
