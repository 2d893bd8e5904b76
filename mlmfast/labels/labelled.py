"""Records with their labels, to train or to score on."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mlmfast.errors import UsageError
from mlmfast.labels.cells import (
    LabelColumn,
    LabelRules,
    class_labels,
    declared_classes,
    number_labels,
    plain_label,
    tag_labels,
)
from mlmfast.labels.label_sets import label_sets
from mlmfast.labels.labelled_rows import with_labels, with_text
from mlmfast.labels.tagged_tables import REJECTIONS, VERDICT, tagged_records
from mlmfast.readers.columns import Columns, Wanted, choose_columns
from mlmfast.readers.conll import read_sentences
from mlmfast.readers.disguises import check_content
from mlmfast.readers.doubts import ask
from mlmfast.readers.inputs import Input, file_format, open_table
from mlmfast.readers.names import LABEL_NAMES, plain_name
from mlmfast.readers.own_answers import answered_classes, holds_answers
from mlmfast.readers.records import Record, has_a_word_a_line, of_one_kind, sentence_record
from mlmfast.readers.tables import Table
from mlmfast.settings import Format, LabelOptions, Task
from mlmfast.text.word_rules import WordRules

_WANTED = {Task.MULTILABEL: Wanted.MULTILABELLED, Task.TAG: Wanted.TAGGED}


class Labelled(NamedTuple):
    records: list[Record]
    classes: list[str] | None  # in their order, where the data declares them
    kept: frozenset[str] = frozenset()  # labels that are meant, however they are spelled


def read_labelled(
    inputs: Sequence[Input],
    options: LabelOptions,
    task: Task,
    known: Collection[str] = (),
    word_rules: WordRules | None = None,
) -> Labelled:
    """`known` has the labels of the model that the data is for, if it has any yet. `word_rules` split plain text."""
    rules = _rules(options, known)
    parts = [_read(given, options, task, rules, word_rules or WordRules.plain()) for given in inputs]
    records = list(of_one_kind(record for part in parts for record in part.records))
    if not records:
        raise UsageError(f"{inputs[0]}: holds no labelled text")
    declared = [rules.renamed.get(own, own) for part in parts for own in part.classes or () if own not in rules.skipped]
    return Labelled(records, list(dict.fromkeys(declared)) or None, rules.kept.union(*(part.kept for part in parts)))


def _rules(options: LabelOptions, known: Collection[str]) -> LabelRules:
    def plain(names: Collection[str] | None) -> frozenset[str]:
        return frozenset(plain_label("an option", name) for name in names or ())

    renamed = {}
    for given in options.rename_label or ():
        old, _, new = given.rpartition("=")
        if not (old.strip() and new.strip()):
            raise UsageError(f"--rename-label is {given!r}, but must be OLD=NEW")
        renamed[plain_label("--rename-label", old)] = plain_label("--rename-label", new)
    kept = plain(options.keep_label).union(renamed, renamed.values())
    return LabelRules(plain(options.skip_label), kept, plain(known), renamed, options.label_separator)


def _read(given: Input, options: LabelOptions, task: Task, rules: LabelRules, word_rules: WordRules) -> Labelled:
    format = file_format(given, options)
    if format is Format.FASTA:
        raise UsageError(f"{given}: FASTA holds no labels; give a table of sequences and labels")
    is_tagged_text = task is Task.TAG and format is Format.TEXT
    if isinstance(given, Path) and (is_tagged_text or has_a_word_a_line(given, options, task)):
        if task is not Task.TAG:
            raise UsageError(f"{given}: it has a label for each word, which suits --task tag alone")
        check_content(given, options, may_be_tagged=True)
        records = [sentence_record(given, sentence) for sentence in read_sentences(given, options, tagged=True)]
        column = LabelColumn("", [(record.place, record.label) for record in records], None)
        return Labelled(with_labels(records, tag_labels(column, rules), rules), None)
    if isinstance(given, Path) and options.label_column is None:
        _check_label_is_inside(given)
    table = open_table(given, options)
    if not table.sample:
        return Labelled([], None)
    chosen = choose_columns(table, options, _WANTED.get(task, Wanted.LABELLED))
    if task is Task.TAG:
        return Labelled(*tagged_records(table, chosen, options, rules, word_rules))
    if options.label_column is None:
        _check_none_is_rejected(table, chosen)
    if holds_answers(table.names):
        rules = replace(rules, kept=rules.kept | answered_classes(table))
    return _from_table(table, chosen, task, rules)


def _check_label_is_inside(path: Path) -> None:
    for folder in path.parent.parts:
        name, equals, _ = folder.partition("=")
        if equals and plain_name(name) in LABEL_NAMES:
            doubt = f"its label may be in a column, or in the name of the folder {folder}"
            ask(path, doubt, "give --label-column, or give the whole folder as Parquet")


def _check_none_is_rejected(table: Table, chosen: Columns) -> None:
    names = table.names or []
    if VERDICT in names and names.index(VERDICT) not in chosen.labels:
        for place, (verdict,) in table.rows([names.index(VERDICT)]):
            if verdict in REJECTIONS:
                doubt = f"its {VERDICT} is {verdict!r}, so its label may be wrong, as in Prodigy, or may stand"
                ask(place, doubt, "remove such rows, or give --label-column to train on them")


def _from_table(table: Table, chosen: Columns, task: Task, rules: LabelRules) -> Labelled:
    records, columns = with_text(table, chosen, as_words=False)
    labels: Sequence[Any]
    if task is Task.MULTILABEL:
        sets, classes = label_sets(columns, rules)
        # Two labels that get one name count once.
        labels = [own and list({rules.renamed.get(name, name): name for name in own}.values()) for own in sets]
    elif task is Task.REGRESS:
        labels, classes = number_labels(columns[0], rules, table.is_split_at_semicolons), None
    else:
        labels, classes = class_labels(columns[0], rules), declared_classes(columns[0], rules)
    return Labelled(with_labels(records, labels, rules), classes, rules.kept)
