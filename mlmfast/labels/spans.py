"""Entities given by their characters, as annotation tools and `predict` write them, turned into a tag for each word."""

import ast
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

from mlmfast.errors import UsageError
from mlmfast.labels.cells import LabelRules, plain_label
from mlmfast.readers.records import Record
from mlmfast.readers.values import as_list, as_number, is_blank, is_missing
from mlmfast.text.tags import OUTSIDE_TAGS, Role, marks_entities, parsed

_KEYS = {
    "start": ("start", "start_offset", "startOffset", "start_char", "begin"),
    "end": ("end", "end_offset", "endOffset", "end_char"),
    "label": ("label", "labels", "type", "entity_group", "entity", "tag"),
}
# Where a scheme has no tag for a role, the next serves.
_STAND_INS = {
    Role.WHOLE: (Role.WHOLE, Role.FIRST, Role.LAST, Role.INNER),
    Role.FIRST: (Role.FIRST, Role.INNER),
    Role.INNER: (Role.INNER,),
    Role.LAST: (Role.LAST, Role.INNER),
}
WordSpans = list[tuple[int, int]]  # each one's characters


class Span(NamedTuple):
    start: int
    end: int
    label: str


def _items(value: Any) -> list[Any] | None:
    """Also as Python writes them into a CSV cell, and as spaCy wraps them."""
    if isinstance(value, str) and as_list(value) is None:
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            value = ast.literal_eval(value.strip())
    return as_list(value.get("entities") if isinstance(value, Mapping) else value)


def are_spans(values: Iterable[Any]) -> bool:
    lists = [items for items in map(_items, values) if items is not None]
    return bool(lists) and all(isinstance(items[0], list | tuple | Mapping) for items in lists if items)


def read_spans(record: Record, value: Any, rules: LabelRules) -> list[Span] | None:
    """In order. None if they are missing, or one has a label to skip."""
    if is_missing(value):
        return None
    if (items := _items(value)) is None:
        raise UsageError(f"{record.place}: the entities are not a list, as they are in other rows")
    spans = sorted({_span(record, item) for item in items})
    if not rules.skipped.isdisjoint(span.label for span in spans):
        return None
    return [span._replace(label=rules.renamed.get(span.label, span.label)) for span in spans]


def _span(record: Record, item: Any) -> Span:
    """Without any space at its ends, which a mouse often selects too."""
    place, text, quoted = record.place, record.text, None
    if isinstance(item, Mapping):
        parts = [next((item[key] for key in keys if item.get(key) is not None), None) for keys in _KEYS.values()]
        quoted = item.get("text")
    else:
        parts = list(item) if isinstance(item, list | tuple) and len(item) == 3 else [None] * 3
    first, last, label = as_number(parts[0]), as_number(parts[1]), parts[2]
    if isinstance(label, list) and len(label) == 1:
        (label,) = label
    if first is None or last is None or first % 1 or last % 1 or is_blank(label) or isinstance(label, list):
        raise UsageError(f"{place}: an entity is {str(item)[:80]}, but must have a start, an end and one label")
    start, end = int(first), int(last)
    covered = text[start:end]
    if not 0 <= start < end <= len(text) or covered.isspace():
        raise UsageError(f"{place}: the entity from {start} to {end} covers no words of its {len(text)} characters")
    if isinstance(quoted, str) and quoted.split() != covered.split():
        raise UsageError(
            f"{place}: the entity's text is {quoted!r}, but characters {start} to {end} are {covered!r}; "
            "count characters from 0, as Python does, and not bytes or UTF-16 units"
        )
    start += len(covered) - len(covered.lstrip())
    return Span(start, start + len(covered.strip()), plain_label(place, label))


def covers_all(text: str, spans: list[Span]) -> bool:
    return "".join(text.split()) == "".join(word for span in spans for word in text[span.start : span.end].split())


def cut_at(words: WordSpans, spans: list[Span]) -> WordSpans:
    edges = sorted({edge for span in spans for edge in span[:2]})
    inside = (edges[bisect_right(edges, start) : bisect_left(edges, end)] for start, end in words)
    return [part for (start, end), cuts in zip(words, inside, strict=True) for part in pairwise([start, *cuts, end])]


class Tagger:
    """Tags in the scheme of the `known` ones, or else in IOB2. With `widens`, an entity takes each word it touches."""

    def __init__(self, known: Collection[str], widens: bool) -> None:
        self._widens = widens
        self._are_chunks = not known or marks_entities(known)
        self._tags = {parsed(tag): tag for tag in sorted(known, reverse=True) if parsed(tag)[0] is not Role.OUTSIDE}
        self._outside = next((tag for tag in OUTSIDE_TAGS if tag in known), "O")

    def __call__(self, record: Record, words: WordSpans, spans: list[Span]) -> Record:
        starts, ends = [start for start, _ in words], [end for _, end in words]
        extents = [(bisect_right(ends, span.start), bisect_left(starts, span.end)) for span in spans]
        for (before, (_, after)), (span, (first, _)) in pairwise(zip(spans, extents, strict=True)):
            if first < after and (self._widens or span.start < before.end):
                both = " and ".join(f"{record.text[own.start : own.end]!r} ({own.label})" for own in (before, span))
                raise UsageError(f"{record.place}: {both} overlap, but a word has one tag; keep one of them")
        tags = [self._outside] * len(words)
        for span, (first, after) in zip(spans, extents, strict=True):
            if not self._widens and (starts[first], ends[after - 1]) != span[:2]:
                raise UsageError(
                    f"{record.place}: the entity {record.text[span.start : span.end]!r} is only a part of "
                    f"{record.text[starts[first] : ends[after - 1]]!r}; give --split words to tag whole words, or "
                    "--split characters to tag each character"
                )
            roles = [Role.WHOLE] if after - first == 1 else [Role.FIRST, *[Role.INNER] * (after - first - 2), Role.LAST]
            label = span.label
            if self._are_chunks and label.startswith(("B-", "I-")):  # as a pipeline gives each word's own tag
                roles[0], label = Role.FIRST if label[0] == "B" else Role.INNER, label[2:]
            if label != "O":
                tags[first:after] = [self._tag(role, label) for role in roles]
        return record._replace(words=[record.text[start:end] for start, end in words], word_spans=words, label=tags)

    def _tag(self, role: Role, label: str) -> str:
        if not self._are_chunks:
            return label
        usual = f"B-{label}" if role in (Role.WHOLE, Role.FIRST) else f"I-{label}"
        return next((self._tags[own, label] for own in _STAND_INS[role] if (own, label) in self._tags), usual)


def without_roles(records: list[Record]) -> list[Record]:
    """Where every word is an entity of its own, the labels are classes of words, such as parts of speech."""
    if not all(tag.startswith("B-") for record in records for tag in record.label):
        return records
    return [record._replace(label=[tag.removeprefix("B-") for tag in record.label]) for record in records]
