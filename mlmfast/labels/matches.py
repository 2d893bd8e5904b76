"""What an embedder learns from and is scored on: pairs that fit, triplets, or pairs with a score."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

from mlmfast.errors import UsageError
from mlmfast.option_values import option_name
from mlmfast.readers.columns import find_column
from mlmfast.readers.inputs import Input, file_format, open_table
from mlmfast.readers.names import ID_NAMES, plain_name
from mlmfast.readers.tables import Table, cell_text
from mlmfast.readers.values import are_labels, are_numbers, as_number, is_blank, is_missing
from mlmfast.settings import Format, LabelOptions
from mlmfast.text.subsets import MOST_HELD_OUT, ONE_IN, nothing_new

_NAMES = {
    "text": ("anchor", "query", "question", "sentence1", "sentence_1", "sentence_a", "text1", "text_a", "question1"),
    "pair": (
        *("positive", "document", "passage", "answer", "context"),
        *("sentence2", "sentence_2", "sentence_b", "text2", "text_b", "question2"),
    ),
    "negative": ("negative", "hard_negative"),
    "label": ("score", "label", "similarity", "relevance", "is_duplicate"),
}
_log = logging.getLogger("mlmfast")


class Match(NamedTuple):
    place: str
    texts: tuple[str, ...]  # a query, a text that fits it, and maybe one that does not
    score: float | None  # how well the two fit, if that is given

    @property
    def kind(self) -> str:
        return "scored pairs" if self.score is not None else "pairs" if len(self.texts) == 2 else "triplets"


def read_matches(inputs: Sequence[Input], options: LabelOptions) -> list[Match]:
    for name in ("skip_label", "keep_label", "rename_label", "label_separator", "split"):
        if getattr(options, name) is not None:
            raise UsageError(f"{option_name(name)} is for classes and tags, which pairs of texts do not have")
    matches = [match for given in inputs for match in _from_table(given, options)]
    if not matches:
        raise UsageError(f"{inputs[0]}: holds no pair of texts")
    if other := next((match for match in matches if match.kind != matches[0].kind), None):
        raise UsageError(f"{other.place}: it holds {other.kind}, but {matches[0].place} holds {matches[0].kind}")
    if matches[0].score is not None and len({match.score for match in matches}) == 1:
        raise UsageError(
            f"{inputs[0]}: every score is {matches[0].score:g}; for pairs that all fit, leave that column out"
        )
    return matches


def _from_table(given: Input, options: LabelOptions) -> Iterator[Match]:
    if isinstance(given, Path) and file_format(given, options) in (
        Format.TEXT,
        Format.FASTA,
        Format.CONLL,
        Format.CONLLU,
    ):
        raise UsageError(f"{given}: it has no columns, but an embedder needs a table of pairs or triplets")
    table = _opened(given, options)
    if not table.sample:
        return
    columns, first_lacking, lacking = _columns(table, options), None, 0
    _log.info("%s: %s", table, ", ".join(f"{role} from {table.column_name(own)}" for role, own in columns.items()))
    for place, values in table.rows(list(columns.values())):
        cells = dict(zip(columns, values, strict=True))
        if any(map(is_missing, cells.values())):
            first_lacking, lacking = first_lacking or place, lacking + 1
            continue
        score = as_number(cells["label"]) if "label" in cells else None
        if "label" in cells and (score is None or not math.isfinite(score)):
            raise UsageError(f"{place}: the score is not a number; choose another --label-column, or remove that one")
        yield Match(place, tuple(cell_text(place, cells[role]) for role in cells if role != "label"), score)
    if lacking:
        _log.warning("%s: a text or a score is missing; %d such row(s) skipped", first_lacking, lacking)


def _opened(given: Input, options: LabelOptions) -> Table:
    """Two of the names above mark a header. For other tasks they do not, since `positive` is then a label."""
    if options.header is None and isinstance(given, Path):
        table = open_table(given, replace(options, header=True))
        names = set(map(plain_name, table.names or []))
        if sum(not names.isdisjoint(known) for known in _NAMES.values()) >= 2:
            return table
    return open_table(given, options)


def _columns(table: Table, options: LabelOptions) -> dict[str, int]:
    """By role. Options come first, then names. Without a header, texts go by their order."""
    names = list(map(plain_name, table.names or []))
    asked = {role: getattr(options, f"{role}_column") for role in _NAMES}
    chosen = {
        role: find_column(table.top, table.names, table.width, f"--{role}-column", name)
        for role, name in asked.items()
        if name is not None
    }
    if len(set(chosen.values())) < len(chosen):
        raise UsageError(f"{table.top}: the options for columns must name different ones")
    for role in [own for own in _NAMES if own not in chosen]:
        found = [at for at, name in enumerate(names) if name in _NAMES[role] and at not in chosen.values()]
        if len(found) > 1:
            listed = " or ".join(map(table.column_name, found))
            raise UsageError(f"{table.top}: the {role} could be {listed}; give --{role}-column")
        if found:
            chosen[role] = found[0]
    left = [
        at
        for at in range(table.width)
        if at not in chosen.values()
        and not all(map(is_blank, table.sample[at]))
        and not (names and names[at] in ID_NAMES)
    ]
    if not names and not chosen:
        chosen = _by_order(table, left)
    elif left and not (asked["text"] and asked["pair"]):  # A column left over may mark pairs that do not fit.
        raise _unclear(table)
    if not {"text", "pair"}.issubset(chosen):
        raise _unclear(table)
    if {"negative", "label"}.issubset(chosen):
        raise UsageError(
            f"{table.top}: it has both negatives and scores, and an embedder learns from one; remove the other"
        )
    if "label" in chosen and asked["label"] is None and _may_be_classes(table, chosen["label"]):
        raise UsageError(
            f"{table.top}: the numbers in {table.column_name(chosen['label'])} may be classes, as of entailment, "
            "and not scores; if a higher one means a better fit, name it with --label-column"
        )
    return {role: chosen[role] for role in _NAMES if role in chosen}


def _may_be_classes(table: Table, column: int) -> bool:
    numbers = {as_number(value) for value in table.sample[column] if not is_missing(value)}
    is_named_as_a_score = table.names is not None and plain_name(table.names[column]) != "label"
    are_whole = all(number is not None and number.is_integer() for number in numbers)
    return are_whole and not numbers.issubset({0, 1}) and not is_named_as_a_score


def _by_order(table: Table, columns: list[int]) -> dict[str, int]:
    numbers = [at for at in columns if are_numbers(table.sample[at])]
    texts = [at for at in columns if at not in numbers]
    is_score_last = numbers in ([], columns[-1:])  # A number that comes first may be the row's own.
    if not is_score_last or len(texts) not in (2, 3) or any(are_labels(table.sample[at]) for at in texts[2:]):
        raise _unclear(table)
    return dict(zip(("text", "pair", "negative"), texts, strict=False)) | dict(zip(["label"], numbers, strict=False))


def _unclear(table: Table) -> UsageError:
    listed = ", ".join(map(table.column_name, range(min(table.width, 40))))
    return UsageError(
        f"{table.top}: the roles of {listed} are not clear; give --text-column and --pair-column, and for triplets "
        "--negative-column or for scores --label-column"
    )


def _comparable(text: str) -> str:
    return " ".join(text.casefold().split())


def _pair_of(match: Match) -> frozenset[str]:
    return frozenset(map(_comparable, match.texts[:2]))


def split(matches: list[Match]) -> tuple[list[Match], list[Match]]:
    """One in twenty of the different queries is held out with its rows, but no pair that training has turned round."""
    queries = sorted({_comparable(match.texts[0]) for match in matches}, key=lambda own: blake2b(own.encode()).digest())
    held = set(queries[: min(len(queries) // ONE_IN, MOST_HELD_OUT)])
    kept = [match for match in matches if _comparable(match.texts[0]) not in held]
    return kept, _new_among([match for match in matches if _comparable(match.texts[0]) in held], kept)


def without_copies(evaluated: list[Match], trained: list[Match]) -> list[Match]:
    new = _new_among(evaluated, trained)
    if not new:
        raise nothing_new(evaluated[0].place)
    if len(new) < len(evaluated):
        _log.warning(
            "%d of --eval-data's %d pairs are in --data, so they are not scored",
            len(evaluated) - len(new),
            len(evaluated),
        )
    return new


def _new_among(matches: list[Match], trained: list[Match]) -> list[Match]:
    seen = set(map(_pair_of, trained))
    return [match for match in matches if _pair_of(match) not in seen]
