"""Records with their labels, to train or to score on. Rows that lack a text or a label are counted and skipped."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mlmfast.data.columns import Wanted, choose_columns
from mlmfast.data.conll import read_sentences
from mlmfast.data.inputs import Input, file_format, open_table
from mlmfast.data.label_sets import label_sets
from mlmfast.data.labels import (
    LabelColumn,
    LabelRules,
    class_labels,
    declared_classes,
    items_of,
    number_labels,
    plain_label,
    tag_labels,
)
from mlmfast.data.records import Record, has_a_word_a_line, of_one_kind, sentence_record, table_records
from mlmfast.data.tables import Table
from mlmfast.data.values import is_blank, is_missing
from mlmfast.errors import UsageError
from mlmfast.settings import Format, LabelOptions, TableOptions, Task

_log = logging.getLogger("mlmfast")


class Labelled(NamedTuple):
    records: list[Record]
    classes: list[str] | None  # in their order, where the data declares them


def read_labelled(inputs: Sequence[Input], options: TableOptions, task: Task, known: Collection[str] = ()) -> Labelled:
    """`known` has the labels of the model that the data is for, if it has any yet."""
    skipped, kept = (options.skip_label, options.keep_label) if isinstance(options, LabelOptions) else (None, None)
    rules = LabelRules(
        skipped=frozenset(plain_label("--skip-label", name) for name in skipped or ()),
        kept=frozenset(kept or ()),
        known=frozenset(known),
    )
    parts = [_read(given, options, task, rules) for given in inputs]
    records = list(of_one_kind(record for part in parts for record in part.records))
    if not records:
        raise UsageError(f"{inputs[0]}: holds no labelled text")
    declared = [name for part in parts for name in part.classes or () if name not in rules.skipped]
    return Labelled(records, list(dict.fromkeys(declared)) or None)


def labelled_records(
    inputs: Sequence[Input], options: TableOptions, task: Task, known: Collection[str] = ()
) -> list[Record]:
    return read_labelled(inputs, options, task, known).records


def _read(given: Input, options: TableOptions, task: Task, rules: LabelRules) -> Labelled:
    format = file_format(given, options)
    if format is Format.FASTA:
        raise UsageError(f"{given}: FASTA holds no labels; give a table of sequences and labels")
    is_tagged_text = task is Task.TAG and format is Format.TEXT
    if isinstance(given, Path) and (is_tagged_text or has_a_word_a_line(given, options, task)):
        if task is not Task.TAG:
            raise UsageError(f"{given}: it has a label for each word, which suits --task tag alone")
        records = [sentence_record(given, sentence) for sentence in read_sentences(given, options, tagged=True)]
        column = LabelColumn("", [(record.place, record.label) for record in records], None)
        return Labelled(_complete(records, [column], tag_labels(column, rules)), None)
    return _from_table(open_table(given, options), options, task, rules)


def _from_table(table: Table, options: TableOptions, task: Task, rules: LabelRules) -> Labelled:
    if not table.sample:
        return Labelled([], None)
    chosen = choose_columns(table, options, Wanted.MULTILABELLED if task is Task.MULTILABEL else Wanted.LABELLED)
    if task is Task.TAG:
        chosen = chosen._replace(pair=None)
        _check_whole_sentences(table, table.sample[chosen.labels[0]])
    rows = _with_text(list(table_records(table, chosen, as_words=task is Task.TAG)))
    records = [record for record, _ in rows]
    columns = [
        LabelColumn(
            name=table.column_name(column) if table.names is None else table.names[column],
            cells=[(record.place, cells[index]) for record, cells in rows],
            classes=table.class_names.get(column),
        )
        for index, column in enumerate(chosen.labels)
    ]
    labels: Sequence[Any]
    classes = declared_classes(columns[0], rules)
    match task:
        case Task.CLASSIFY:
            labels = class_labels(columns[0], rules)
        case Task.MULTILABEL:
            labels, classes = label_sets(columns, rules)
        case Task.REGRESS:
            labels, classes = number_labels(columns[0], rules, table.is_split_at_semicolons), None
        case Task.TAG:
            labels = tag_labels(columns[0], rules)
    return Labelled(_complete(records, columns, labels), classes)


def _check_whole_sentences(table: Table, tag_cells: Sequence[Any]) -> None:
    if len(tag_cells) > 1 and all(not isinstance(cell, list) and len(items_of(cell)) <= 1 for cell in tag_cells):
        raise UsageError(f"{table}: each row has one word; save it as CoNLL, with a blank line after each sentence")


def _with_text(rows: list[tuple[Record, list[Any]]]) -> list[tuple[Record, list[Any]]]:
    """A row that is empty throughout is not worth a word."""
    lacking = [
        record.place for record, cells in rows if record.lacks_text and not all(map(is_blank, [record.text, *cells]))
    ]
    if lacking:
        _log.warning("%s: the text is missing; %d such row(s) skipped", lacking[0], len(lacking))
    return [(record, cells) for record, cells in rows if not record.lacks_text]


def _complete(records: list[Record], columns: list[LabelColumn], labels: Sequence[Any]) -> list[Record]:
    if left_out := [index for index, label in enumerate(labels) if label is None]:
        values = (columns[0].cells[index][1] for index in left_out)
        spelling = next((value.strip() for value in values if is_missing(value) and not is_blank(value)), None)
        remedy = "" if spelling is None else f"; if {spelling!r} is a class, give --keep-label {spelling}"
        message = "%s: the label is missing, or is one to skip; %d such row(s) skipped%s"
        _log.warning(message, records[left_out[0]].place, len(left_out), remedy)
    kept = [record._replace(label=label) for record, label in zip(records, labels, strict=True) if label is not None]
    for record in kept:
        if record.words is not None and len(record.words) != len(record.label):
            counts = f"{len(record.words)} words have {len(record.label)} tags"
            raise UsageError(f"{record.place}: {counts}; a word on each line is CoNLL")
    return kept
