"""A table for tagging: each row has words and their tags, characters and theirs, or a text and its entities."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from mlmfast.data.columns import Columns
from mlmfast.data.doubts import ask
from mlmfast.data.labelled_rows import with_labels, with_text
from mlmfast.data.labels import LabelColumn, LabelRules, declared_classes, items_of, tag_labels
from mlmfast.data.names import WORDS_NAMES, plain_name
from mlmfast.data.own_answers import check_tags_agree
from mlmfast.data.records import Record
from mlmfast.data.spans import Tagger, are_spans, read_spans, without_roles
from mlmfast.data.tables import SAMPLE_ROWS, Table
from mlmfast.data.values import as_list, is_blank, is_missing
from mlmfast.data.word_rules import WordRules
from mlmfast.errors import UsageError
from mlmfast.settings import LabelOptions, Split

_VERDICT = "answer"  # Prodigy's, on each row


def tagged_records(
    table: Table, chosen: Columns, options: LabelOptions, rules: LabelRules, word_rules: WordRules
) -> tuple[list[Record], list[str] | None]:
    """The records, and the tags that the table declares."""
    if are_spans(cell for _, (cell,) in islice(table.rows(chosen.labels), SAMPLE_ROWS)):
        return _from_spans(table, chosen, options, rules, word_rules), None
    if options.label_column is None:
        check_tags_agree(table)
    if options.text_column is None:  # Beside the text, its words may have a column of their own.
        names = list(map(plain_name, table.names or []))
        chosen = chosen._replace(text=next((at for at, name in enumerate(names) if name in WORDS_NAMES), chosen.text))
    records, (column,) = with_text(table, chosen, as_words=True)
    rows = [_by_character(record, value) for record, (_, value) in zip(records, column.cells, strict=True)]
    # In a table with a word on each row, some word is as long as its tag by chance.
    if 2 * sum(record.word_spans is not None for record, _ in rows) > len(rows):
        records, column = [own for own, _ in rows], column._replace(cells=[(own.place, value) for own, value in rows])
    _check_whole_sentences(table, [value for _, value in column.cells[:SAMPLE_ROWS]])
    _check_entities_are_named(column, rules)
    return with_labels(records, tag_labels(column, rules), rules), declared_classes(column, rules)


def _by_character(record: Record, value: Any) -> tuple[Record, Any]:
    """A text without spaces may have a tag for each character: `MKTA` with `CHHC`, or with a list of four."""
    if record.words != [record.text] or len(record.text) == 1 or is_missing(value):
        return record, value
    tags = items_of(value)
    if len(tags) == 1 and isinstance(value, str) and as_list(value) is None:
        tags = list(value.strip())
    if len(tags) != len(record.text):
        return record, value
    spans = [(index, index + 1) for index in range(len(tags))]
    return record._replace(words=list(record.text), word_spans=spans), tags


def _check_whole_sentences(table: Table, tag_cells: Sequence[Any]) -> None:
    if len(tag_cells) > 1 and all(not isinstance(cell, list) and len(items_of(cell)) <= 1 for cell in tag_cells):
        raise UsageError(f"{table}: each row has one word; save it as CoNLL, with a blank line after each sentence")


def _check_entities_are_named(column: LabelColumn, rules: LabelRules) -> None:
    """Scored by word, a tagger that finds no entity is right nine times in ten."""
    if (
        "ner" not in plain_name(column.name).split("_")
        or column.classes
        or rules.known
        or rules.kept
        or not column.cells
    ):
        return
    if all(str(tag).isdecimal() for _, value in column.cells[:SAMPLE_ROWS] for tag in items_of(value)):
        ask(
            column.cells[0][0],
            "the tags are numbers, which may stand for entities' tags or be classes of words",
            "name each, as in --rename-label 0=O --rename-label 1=B-PER, or give --keep-label 0 to score words",
        )


def _from_spans(
    table: Table, chosen: Columns, options: LabelOptions, rules: LabelRules, word_rules: WordRules
) -> list[Record]:
    if _VERDICT in (names := table.names or []):
        chosen = chosen._replace(labels=[*chosen.labels, names.index(_VERDICT)])
    records, (column, *verdicts) = with_text(table, chosen, as_words=False)
    values = [value for _, value in column.cells]
    for index, (_, verdict) in enumerate(verdicts[0].cells if verdicts else ()):
        if verdict in ("reject", "ignore"):
            values[index] = None
        elif verdict == "accept" and is_blank(values[index]):
            values[index] = []

    by_default = WordRules.plain(all_characters=options.split is Split.CHARACTERS)

    def split(text: str) -> Any:
        fits = word_rules.can_split(text) and options.split is not Split.CHARACTERS
        return (word_rules if fits else by_default).spans(text)

    tag = Tagger(split, rules.known, widens=options.split is not None)
    spans = [read_spans(record, value, rules) for record, value in zip(records, values, strict=True)]
    tagged = [tag(record, record.label) for record in with_labels(records, spans, LabelRules())]
    return tagged if rules.known else without_roles(tagged)
