"""Which columns of a table hold the text, its pair and its label."""

import logging
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from mlmfast.data.tables import ID_NAMES, LABEL_NAMES, PAIR_NAMES, TEXT_NAMES, Table, are_labels, plain_name
from mlmfast.errors import UsageError
from mlmfast.settings import Format, TableOptions

_log = logging.getLogger("mlmfast")


class Wanted(Enum):
    TEXT = auto()  # one text
    TEXTS = auto()  # a text or a pair
    LABELLED = auto()  # a text or a pair, and a label


class Columns(NamedTuple):
    text: int
    pair: int | None
    label: int | None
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
    width, place = len(table.sample), f"{table.path}:1"
    names = [plain_name(name) for name in table.names] if table.names else None
    chosen = {
        role: find_column(place, table.names, width, f"--{role}-column", name)
        for role, name in options.given_columns.items()
    }
    id_column = chosen.get("id")
    texts_by_name = [index for index, name in enumerate(names or []) if name in (*TEXT_NAMES, *PAIR_NAMES)]
    if id_column is not None and id_column in (chosen.get("text"), chosen.get("pair"), *texts_by_name):
        del chosen["id"]  # A text may be its own id.
    if len(set(chosen.values())) < len(chosen):
        raise UsageError(f"{place}: --text-column, --pair-column and --label-column must name different columns")

    def free() -> list[int]:
        return [own for own in range(width) if own not in chosen.values() and not (names and names[own] in ID_NAMES)]

    def filled() -> list[int]:
        return [own for own in free() if any(str(value or "").strip() or value == 0 for value in table.sample[own])]

    def settle(role: str, candidates: list[int]) -> None:
        if len(candidates) > 1:
            listed = ", ".join(map(table.column_name, candidates))
            raise UsageError(f"{place}: the {role} could be any of {listed}; give --{role}-column")
        if not candidates:
            listed = ", ".join(map(table.column_name, range(width)))
            raise UsageError(f"{place}: found no {role} column among {listed}; give --{role}-column")
        chosen[role] = candidates[0]

    def named(known: Sequence[str]) -> list[int]:
        return [own for own in free() if names and names[own] in known]

    if "text" not in chosen and (found := named(TEXT_NAMES)):
        settle("text", [own for own in found if names and names[own] == "text"] or found)
    if wanted is not Wanted.TEXT and "pair" not in chosen and (found := named(PAIR_NAMES)):
        settle("pair", found)
    if wanted is Wanted.LABELLED and "label" not in chosen:
        settle("label", named(LABEL_NAMES) or [own for own in filled() if are_labels(table.sample[own])])
    if "text" not in chosen:
        texts = [own for own in filled() or free() if own not in named(LABEL_NAMES)]
        texts = [own for own in texts if not are_labels(table.sample[own])] or texts
        if wanted is not Wanted.TEXT and names is None and len(texts) == 2 and "pair" not in chosen:
            chosen["pair"] = texts.pop()
        settle("text", texts)
    unused = [own for own in filled() if any(" " in str(value).strip() for value in table.sample[own])]
    unused = [own for own in unused if not are_labels(table.sample[own])]
    if wanted is not Wanted.TEXT and "pair" not in chosen and options.text_column is None and unused:
        _log.warning(
            "%s: %s is not used; --pair-column would pair it with the text", place, table.column_name(unused[0])
        )
    roles = [
        "text",
        *(["pair"] if wanted is not Wanted.TEXT else []),
        *(["label"] if wanted is Wanted.LABELLED else []),
    ]
    used = {role: chosen[role] for role in roles if role in chosen}
    described = ", ".join(f"{role} from {table.column_name(index)}" for role, index in used.items())
    if table.format is not Format.TEXT:
        _log.info("%s: %s; %s", table.path, table.description, described)
    return Columns(used["text"], used.get("pair"), used.get("label"), id_column)
