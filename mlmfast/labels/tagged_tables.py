"""A table for tagging: each row has words and their tags, characters and theirs, or a text and its entities."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from mlmfast.errors import UsageError
from mlmfast.labels.cells import LabelColumn, LabelRules, declared_classes, items_of, tag_labels
from mlmfast.labels.labelled_rows import warn_of_rows_without_a_label, with_labels, with_text
from mlmfast.labels.spans import Span, Tagger, are_spans, covers_all, cut_at, read_spans, without_roles
from mlmfast.readers.columns import Columns
from mlmfast.readers.doubts import ask
from mlmfast.readers.names import WORDS_NAMES, plain_name
from mlmfast.readers.own_answers import BY_ENTITY, check_tags_agree
from mlmfast.readers.records import Record
from mlmfast.readers.tables import SAMPLE_ROWS, Table
from mlmfast.readers.values import as_list, is_blank, is_missing
from mlmfast.settings import LabelOptions, Split
from mlmfast.text.word_rules import WordRules

VERDICT, REJECTIONS = "answer", ("reject", "ignore")  # Prodigy's, on each row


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
    cells = [value for _, value in column.cells]
    # Most rows decide. In a table with a word on each row, some word is as long as its tag by chance.
    if 2 * sum(map(_has_a_tag_for_each_character, records, cells)) > len(records):
        records = list(map(_by_character, records))
        column = column._replace(cells=[(place, _characters_tags(value)) for place, value in column.cells])
    _check_whole_sentences(table, [value for _, value in column.cells[:SAMPLE_ROWS]])
    _check_entities_are_named(column, rules)
    return with_labels(records, tag_labels(column, rules), rules), declared_classes(column, rules)


def _has_a_tag_for_each_character(record: Record, value: Any) -> bool:
    """As `MKTA` has in `CHHC`, or in a list of four."""
    return record.words == [record.text] and len(_characters_tags(value) or ()) == len(record.text) > 1


def _characters_tags(value: Any) -> list[Any] | None:
    if is_missing(value):
        return None
    tags = items_of(value)
    return list(tags[0]) if len(tags) == 1 and as_list(value) is None else tags


def _by_character(record: Record) -> Record:
    spans = [(index, index + 1) for index, character in enumerate(record.text) if not character.isspace()]
    return record._replace(words=[record.text[start] for start, _ in spans], word_spans=spans)


def _check_whole_sentences(table: Table, tag_cells: Sequence[Any]) -> None:
    if len(tag_cells) > 1 and all(not isinstance(cell, list) and len(items_of(cell)) <= 1 for cell in tag_cells):
        raise UsageError(f"{table}: each row has one word; save it as CoNLL, with a blank line after each sentence")


def _check_entities_are_named(column: LabelColumn, rules: LabelRules) -> None:
    """Scored by word, a tagger that finds no entity is right nine times in ten."""
    if (
        "ner" not in plain_name(column.name).split("_")
        or column.classes
        or rules.known
        or "0" in rules.kept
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
    if VERDICT in (names := table.names or []):
        chosen = chosen._replace(labels=[*chosen.labels, names.index(VERDICT)])
    records, (column, *verdicts) = with_text(table, chosen, as_words=False)
    values = [value for _, value in column.cells]
    for index, (_, verdict) in enumerate(verdicts[0].cells if verdicts else ()):
        if verdict in REJECTIONS:
            values[index] = None
        elif verdict == "accept" and is_blank(values[index]):
            values[index] = []

    spans = [read_spans(record, value, rules) for record, value in zip(records, values, strict=True)]
    rows = [(record, own) for record, own in zip(records, spans, strict=True) if own is not None]
    warn_of_rows_without_a_label(records, spans)
    if any("\n" in record.text for record, _ in rows) and table.shortens_line_ends:
        raise UsageError(f"{table}: a line end in a cell may count as one character or two; save it as JSON Lines")

    by_default = WordRules.plain(all_characters=options.split is Split.CHARACTERS)
    is_ours = table.description == BY_ENTITY
    are_words = is_ours and all(covers_all(record.text, own) for record, own in rows)

    def words_of(text: str, entities: list[Span]) -> list[tuple[int, int]]:
        """`predict`'s own entities begin and end with words, however its tagger split them."""
        if are_words:
            return [(span.start, span.end) for span in entities]
        fits = word_rules.can_split(text) and options.split is not Split.CHARACTERS
        words = list((word_rules if fits else by_default).spans(text))
        return cut_at(words, entities) if is_ours else words

    tag = Tagger(rules.known, widens=options.split is not None)
    tagged = [tag(record, words_of(record.text, own), own) for record, own in rows]
    return tagged if rules.known else without_roles(tagged)
