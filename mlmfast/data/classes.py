"""The classes that a head is taught: which there are, whether they make sense, and in what order they stand."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from mlmfast.data.inert import some_of
from mlmfast.data.labelled import Labelled
from mlmfast.data.records import Record
from mlmfast.data.tags import has_role_and_label, marks_entities
from mlmfast.data.values import as_number
from mlmfast.errors import UsageError
from mlmfast.settings import Task

CLASS_LIMIT = 100_000
_NO_GOLD_LABEL = ("-1", "-", "?", "-100")
_LIKE_OUTSIDE = ("0", "Ο", "О")  # the digit, and the Greek and Cyrillic letters
_log = logging.getLogger("mlmfast")


def labels_in(record: Record, task: Task) -> list[str]:
    return [record.label] if task is Task.CLASSIFY else record.label


def folded(name: str) -> str:
    """What two spellings of one label have in common."""
    return unicodedata.normalize("NFKC", name).casefold().removesuffix(".")


def class_names(data: Labelled, task: Task, kept: Collection[str]) -> list[str]:
    """Those that the data declares, in its order. Otherwise O first, and numbers in theirs, so that 1 is class 1."""
    places: dict[str, str] = {}  # where each first occurs
    counts: Counter[str] = Counter()
    for record in data.records:
        for index, name in enumerate(labels_in(record, task)):
            counts[name] += 1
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
    if task is Task.TAG:
        _check_tags(names, places)
    elif task is Task.CLASSIFY and not declared:
        _check_few_enough(names, data.records)
    if task is not Task.TAG:
        for name in _marks_of_no_label(others):
            if name not in kept:
                message = (
                    "%s: %d row(s) have the label %r, which often stands for no label, but is trained as a class; "
                )
                _log.warning(f"{message}--skip-label=%s leaves them out", places[name], counts[name], name, name)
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


def _check_tags(names: list[str], places: dict[str, str]) -> None:
    """One slip among chunk tags would turn scoring by entity off."""
    chunk_tags = {name for name in names if has_role_and_label(name)}
    strays = [name for name in places if name != "O" and name not in chunk_tags]
    for name in strays:
        if chunk_tags and name in _LIKE_OUTSIDE and ("O" in names or not marks_entities(names)):
            raise UsageError(f"{places[name]}: the tag {name!r} is not the letter O; write that for no entity")
    if strays and len(chunk_tags) >= len(strays) and not marks_entities(names):
        message = "%s: the tag %r marks no chunk as the others do, so words are scored and not entities"
        _log.warning(message, places[strays[0]], strays[0])
    if all(as_number(name) is not None for name in names):
        message = "%s: the tags are numbers, so words are scored and not entities; give their names, or a ClassLabel"
        _log.warning(message, next(iter(places.values())))


def _marks_of_no_label(names: list[str]) -> Iterator[str]:
    """-1 beside 1 alone is a class, as is - beside +."""
    if set(names) not in ({"-1", "1"}, {"-1", "+1"}, {"-", "+"}):
        yield from (name for name in _NO_GOLD_LABEL if name in names)


def in_order_of_head(names: list[str], head: Sequence[str]) -> list[str]:
    """A head of this size is kept, so each class that it knows, in whatever case, stays in its place."""
    if len(head) != len(names) or set(head) == set(names):
        return list(head) if len(head) == len(names) else names
    by_spelling = {folded(name): name for name in names}
    placed = [by_spelling.pop(folded(name), None) for name in head]
    taken = set(placed)
    others = (name for name in names if name not in taken)
    return [next(others) if name is None else name for name in placed]
