"""The rows of labelled data that can be used. Those that lack a text or a label are counted and skipped."""

import logging
from collections.abc import Sequence
from typing import Any

from mlmfast.errors import UsageError
from mlmfast.labels.cells import LabelColumn, LabelRules
from mlmfast.readers.columns import Columns
from mlmfast.readers.records import Record, table_records
from mlmfast.readers.tables import Table
from mlmfast.readers.values import is_blank

_log = logging.getLogger("mlmfast")


def with_text(table: Table, chosen: Columns, as_words: bool) -> tuple[list[Record], list[LabelColumn]]:
    """A row that is empty throughout is not counted."""
    rows, lacking = [], []
    for record, cells in table_records(table, chosen, as_words):
        if not record.lacks_text:
            rows.append((record, cells))
        elif not all(map(is_blank, [record.text, *cells])):
            lacking.append(record.place)
    if lacking:
        _log.warning("%s: the text is missing; %d such row(s) skipped", lacking[0], len(lacking))
    columns = [
        LabelColumn(
            name=table.column_name(column) if table.names is None else table.names[column],
            cells=[(record.place, cells[index]) for record, cells in rows],
            classes=table.class_names.get(column),
        )
        for index, column in enumerate(chosen.labels)
    ]
    return [record for record, _ in rows], columns


def warn_of_rows_without_a_label(records: Sequence[Record], labels: Sequence[Any]) -> None:
    if left_out := [record.place for record, label in zip(records, labels, strict=True) if label is None]:
        _log.warning("%s: the label is missing, or is one to skip; %d such row(s) skipped", left_out[0], len(left_out))


def with_labels(records: Sequence[Record], labels: Sequence[Any], rules: LabelRules) -> list[Record]:
    """Under their new names, if they have any."""
    warn_of_rows_without_a_label(records, labels)

    def renamed(label: Any) -> Any:
        return (
            [rules.renamed.get(own, own) for own in label]
            if isinstance(label, list)
            else rules.renamed.get(label, label)
        )

    kept = [record._replace(label=renamed(own)) for record, own in zip(records, labels, strict=True) if own is not None]
    for record in kept:
        if record.words is not None and len(record.words) != len(record.label):
            counts = f"{len(record.words)} words have {len(record.label)} tags"
            raise UsageError(f"{record.place}: {counts}; give each word one")
    return kept
