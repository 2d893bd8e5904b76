"""What `predict` writes, as input: someone has corrected its answers, or trains another model on them."""

from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

from mlmfast.errors import UsageError
from mlmfast.readers.doubts import ask
from mlmfast.readers.objects import ObjectTable, Placed
from mlmfast.readers.tables import Table
from mlmfast.readers.values import is_blank
from mlmfast.text.tags import entities

ENTITY_COLUMNS = ("text", "label", "start", "end", "score")
CONTEXT = "context"  # the whole text, on the first row of its entities
BY_ENTITY = "a row for each entity"
_OF_A_NUMBER = {"text", "score", "truncated"}
_OF_A_TAGGER = ("words", "tags", "entities")


def holds_answers(header: Collection[str] | None) -> bool:
    names = set(header or ())
    has_classes = "label" in names and any(name == "probabilities" or name.startswith("p(") for name in names)
    return has_classes or names - {"id", "pair"} == _OF_A_NUMBER or holds_entity_rows(names)


def holds_entity_rows(header: Collection[str] | None) -> bool:
    return {"row", *ENTITY_COLUMNS, CONTEXT} <= set(header or ())


def answered_classes(table: Table) -> set[str]:
    """Each has its probability there, so it is a class however it is spelled."""
    names = table.names or []
    classes = {name[2:-1] for name in names if name.startswith("p(")}
    if "probabilities" in names:
        for _, (by_class,) in islice(table.rows([names.index("probabilities")]), 1):
            classes |= set(by_class) if isinstance(by_class, dict) else set()
    return classes


def by_text(table: Table) -> Table:
    """From a row for each entity to one for each text, with its spans."""
    names, texts = table.names or [], dict[Any, tuple[str, dict[str, Any]]]()
    for place, values in table.rows(range(table.width)):
        row = dict(zip(names, values, strict=True))
        if all(map(is_blank, values)):
            continue
        _, text = texts.setdefault(row["row"], (place, {"id": row.get("id"), "text": "", "spans": []}))
        text["text"] = text["text"] or row[CONTEXT]
        if not is_blank(row["label"]):
            text["spans"].append({name: row[name] for name in ENTITY_COLUMNS})

    def objects() -> Iterator[Placed]:
        for place, text in texts.values():
            if text["spans"] and is_blank(text["text"]):
                raise UsageError(f"{place}: no row of this text has its {CONTEXT}, which holds the whole text")
            yield place, text

    return ObjectTable(table.source, BY_ENTITY, objects)


def check_tags_agree(table: Table) -> None:
    """A tagger's answer says the same twice, and someone may have corrected only one."""
    names = table.names or []
    if not set(_OF_A_TAGGER) <= set(names):
        return
    for place, (words, tags, found) in table.rows([names.index(name) for name in _OF_A_TAGGER]):
        if not all(isinstance(value, list) for value in (words, tags, found)):
            continue
        words, tags = list(map(str, words)), list(map(str, tags))
        given = [_spelled(own.get("label"), str(own.get("text"))) for own in found if isinstance(own, dict)]
        by_chunk = [_spelled(label, "".join(words[first:end])) for first, end, label in entities(tags)]
        if len(given) == len(found) and given not in (by_chunk, list(map(_spelled, tags, words))):
            ask(place, "its tags and its entities differ", "give --label-column tags or --label-column entities")


def _spelled(label: Any, text: str) -> tuple[Any, str]:
    return label, "".join(text.split())
