"""The classes that a head is taught: which there are, whether they make sense, and in what order they stand."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence

from mlmfast.errors import UsageError
from mlmfast.labels.cells import DELIMITERS, NUMBERS_FOR_NO_LABEL, ask_if_a_class
from mlmfast.labels.labelled import Labelled
from mlmfast.readers.inert import some_of
from mlmfast.readers.records import Record
from mlmfast.readers.values import as_number
from mlmfast.settings import Task
from mlmfast.text.tags import OUTSIDE_TAGS, are_one_scheme, has_role_and_label, is_padding, marks_entities, parsed

CLASS_LIMIT = 100_000
_NO_LABEL = re.compile(r"[-–—?._]+|(?i:unlabell?ed|no[ _]label)")
_NO_TAG = ("_", "-1", "-100")
_FEWEST_ROWS_FOR_A_SLIP = 20
_LIKE_OUTSIDE = ("0", "Ο", "О")  # the digit, and the Greek and Cyrillic letters
_log = logging.getLogger("mlmfast")


def labels_in(record: Record, task: Task) -> list[str]:
    return [record.label] if task is Task.CLASSIFY else record.label


def folded(name: str) -> str:
    """What two spellings of one label have in common."""
    return unicodedata.normalize("NFKC", name).casefold().removesuffix(".")


def class_names(data: Labelled, task: Task) -> list[str]:
    """Those that the data declares, in its order. Otherwise O first, and numbers in theirs, so that 1 is class 1."""
    places: dict[str, str] = {}  # where each first occurs
    rows: Counter[str] = Counter()  # how many have each
    for record in data.records:
        rows.update(set(labels_in(record, task)))
        for index, name in enumerate(labels_in(record, task)):
            if name not in places:
                places[name] = record.place_of(index)
    declared = data.classes or []
    others = sorted(places.keys() - declared, key=_rank)
    names, top = [*declared, *others], data.records[0].place
    if len(names) > CLASS_LIMIT:
        raise UsageError(f"{top}: {len(names):,} labels are past the limit of {CLASS_LIMIT:,}; choose --label-column")
    if len(places) < (1 if task is Task.MULTILABEL else 2):
        cause = f"every label is {min(places)!r}" if places else "no row has a label"
        raise UsageError(f"{top}: {cause}, so there is nothing to learn; choose --label-column")
    _check_spellings({name: place for name, place in reversed(places.items()) if name not in declared})
    unsettled = {name: places[name] for name in others if name not in data.kept}
    for name in _marks_of_no_label(others, task):
        if name in unsettled:
            ask_if_a_class(places[name], name)
    if task is Task.TAG:
        _check_one_scheme(places, unsettled)
        _check_no_row_decides(rows, len(data.records), unsettled)
    elif task is Task.CLASSIFY and not declared:
        _check_few_enough(names, data.records)
        _check_not_joined(places, data.kept)
    _log.info("%d labels: %s", len(names), some_of(names, most=20))
    return names


def _rank(name: str) -> tuple[bool, bool, float, str]:
    number = as_number(name)
    return name != "O", number is None, number or 0, name


def _check_spellings(places: dict[str, str]) -> None:
    spellings: dict[str, str] = {}
    for name, place in places.items():
        other = spellings.setdefault(folded(name), name)
        if other != name:
            raise UsageError(f"{place}: the label {name!r} looks like {other!r} ({places[other]}); spell them alike")


def _check_few_enough(names: list[str], records: list[Record]) -> None:
    top = records[0].place
    if len(names) > 20:
        if all(as_number(name) is not None for name in names) and any("." in name for name in names):
            raise UsageError(f"{top}: the labels are {len(names)} different numbers, which suits --task regress")
        if 2 * len(names) > len(records):
            raise UsageError(f"{top}: {len(records)} rows have {len(names)} different labels; choose --label-column")


def _check_not_joined(places: dict[str, str], kept: Collection[str]) -> None:
    """As `sea|sky` is, whose parts recur in other company."""
    for delimiter in DELIMITERS:
        parts = {name: {part.strip() for part in name.split(delimiter)} for name in places}
        counts = Counter(part for found in parts.values() for part in found)
        joined = [name for name, found in parts.items() if len(found) > 1 and all(counts[own] > 1 for own in found)]
        if joined and set(joined).isdisjoint(kept):
            raise UsageError(
                f"{places[joined[0]]}: {joined[0]!r} may be one class or several labels; choose --task multilabel, or "
                f"give --keep-label={joined[0]!r} if each such cell is one class"
            )


def _check_one_scheme(places: dict[str, str], unsettled: dict[str, str]) -> None:
    tags = [name for name in places if not is_padding(name)]
    if not marks_entities(tags) or not any(map(has_role_and_label, tags)):
        return
    is_one_scheme = are_one_scheme(tags)
    for name in unsettled:
        if name in _LIKE_OUTSIDE and ("O" in places or not is_one_scheme):
            raise UsageError(f"{places[name]}: the tag {name!r} is not the letter O; give --rename-label {name}=O")
        if not (has_role_and_label(name) or is_padding(name) or is_one_scheme or name in OUTSIDE_TAGS):
            raise _slip(places[name], name, "marks no chunk as the others do")


def _check_no_row_decides(rows: Counter[str], total: int, unsettled: dict[str, str]) -> None:
    """A few rows must not decide whether entities are scored, or words."""
    common = [name for name, count in rows.items() if count > max(1, total // 100)]
    if total < _FEWEST_ROWS_FOR_A_SLIP or not any(parsed(name)[1] for name in common):
        return
    by_entity = marks_entities(common)
    if marks_entities(rows) != by_entity:
        for name in unsettled:
            if marks_entities([*common, name]) != by_entity:
                raise _slip(unsettled[name], name, "is rare, but decides whether entities or words are scored")


def _slip(place: str, name: str, fault: str) -> UsageError:
    return UsageError(
        f"{place}: the tag {name!r} {fault}, so it may be a slip or meant; give --rename-label {name}=TAG to mend it, "
        f"--skip-label={name} to leave out its sentences, or --keep-label={name}"
    )


def _marks_of_no_label(names: list[str], task: Task) -> list[str]:
    """-1 is a class beside 1 alone and beside -2, as is - beside +."""
    if task is Task.TAG:
        return [name for name in names if name in _NO_TAG]
    is_scale = set(names) in ({"-1", "1"}, {"-1", "+1"}) or "-2" in names or "+" in names
    marks = [name for name in names if name in NUMBERS_FOR_NO_LABEL or _NO_LABEL.fullmatch(name)]
    return [name for name in marks if not (is_scale and name in ("-1", "-", "--"))]


def in_order_of_head(names: list[str], head: Sequence[str]) -> list[str]:
    """A head of this size is kept, so each class that it knows, in whatever case, stays in its place."""
    if len(head) != len(names) or set(head) == set(names):
        return list(head) if len(head) == len(names) else names
    by_spelling = {folded(name): name for name in names}
    placed = [by_spelling.pop(folded(name), None) for name in head]
    taken = set(placed)
    others = (name for name in names if name not in taken)
    return [next(others) if name is None else name for name in placed]
