"""Text, CSV, TSV, JSON Lines and Parquet files as tables: a row of names, and rows of values with their lines."""

import json
import math
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from mlmfast.data.delimited import SEPARATORS, Delimited
from mlmfast.data.files import RECORD_LIMIT, SURROGATE, format_of, read_lines
from mlmfast.errors import UsageError, first_line
from mlmfast.settings import Format, TableOptions

# The names by which a column is recognised, in lower case and with spaces as underscores.
TEXT_NAMES = (
    *("text", "sentence", "content", "document", "review", "tweet", "tokens", "words", "input_ids"),
    *("sentence1", "sentence_1", "sentence_a", "text1", "text_a", "premise", "question1"),
)
PAIR_NAMES = ("sentence2", "sentence_2", "sentence_b", "text2", "text_b", "text_pair", "hypothesis", "question2")
LABEL_NAMES = (
    *("label", "labels", "gold_label", "class", "category", "sentiment", "target", "score", "similarity"),
    *("tag", "tags", "ner_tags", "pos_tags", "upos"),
)
ID_NAMES = ("id", "idx", "index", "")
_SAMPLE_ROWS = 200
Row = tuple[int, list[Any]]


def plain_name(name: str) -> str:
    return "_".join(name.casefold().split())


def as_number(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError):
        return None
    return number if math.isfinite(number) else None


def inert(text: str) -> str:
    """For a cell that is written. A spreadsheet would run one that starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text


def inert_name(text: str) -> str:
    """For a label or an id. One such as -1 stays the number that it is."""
    return text if as_number(text) is not None else inert(text)


class Table:
    """`names` is None where there is no header. `sample` holds the first rows' values, column by column."""

    def __init__(self, path: Path, options: TableOptions) -> None:
        self.path, self.format = path, format_of(path, options.format)
        self.description, self._header = str(self.format), False
        self.names: list[str] | None = None
        self.has_decimal_commas = False
        if self.format in (Format.CSV, Format.TSV):
            self._delimited = Delimited(path, "," if self.format is Format.CSV else "\t")
            first = [cells for _, cells in islice(self._delimited, _SAMPLE_ROWS)]
            self._header = bool(first) and (
                self._has_header(first, options) if options.header is None else options.header
            )
            self.names, width = first[0] if self._header else None, len(first[0]) if first else 0
            self.has_decimal_commas = self._delimited.separator == ";"  # That is why a spreadsheet uses it.
            separator = SEPARATORS.get(self._delimited.separator, self._delimited.separator)
            self.description = f"split at {separator}, {'with' if self._header else 'without'} a header"
        else:
            self.names = self._own_names()
            width = len(self.names)
        rows = [values for _, values in islice(self.rows(range(width), required=False), _SAMPLE_ROWS)]
        self.sample = list(zip(*rows, strict=True))

    def _own_names(self) -> list[str]:
        if self.format is Format.JSONL:
            return list({name: None for _, record in islice(self._objects(), _SAMPLE_ROWS) for name in record})
        return self._parquet().schema_arrow.names if self.format is Format.PARQUET else ["text"]

    def _has_header(self, rows: list[list[str]], options: TableOptions) -> bool:
        given = options.given_columns.values()
        known = {*TEXT_NAMES, *PAIR_NAMES, *LABEL_NAMES, *(plain_name(own) for own in given if not own.isdecimal())}
        columns = [(top.strip(), [own.strip() for own in below]) for top, *below in zip(*rows, strict=True)]
        named = known.intersection(map(plain_name, rows[0]))
        if any(_are_numbers([top, *below]) for top, below in columns) and len(rows) > 1:
            if not named and [top for top, _ in columns] != list(map(str, range(len(columns)))):  # as pandas names them
                return False
        elif named:
            return True
        elif any(top and top in below and are_labels([top, *below]) for top, below in columns):
            return False
        elif any(top and _are_numbers(below) for top, below in columns) and _are_short(rows[0]):
            return True
        raise UsageError(f"{self.path}:1: the first row may be names or data; give --header or --no-header")

    def column_name(self, index: int) -> str:
        return f"column {index + 1}" if self.names is None else repr(self.names[index])

    def rows(self, columns: Sequence[int], required: bool = True) -> Iterator[Row]:
        """The values of these columns. In Parquet, a row's number stands for its line."""
        if self.format is Format.JSONL:
            names = [(self.names or [])[index] for index in columns]
            for number, record in self._objects():
                if required and (missing := [name for name in names if name not in record]):
                    raise UsageError(f"{self.path}:{number}: the record has no {missing[0]!r}")
                yield number, [record.get(name) for name in names]
        elif self.format is Format.PARQUET:
            yield from enumerate(self._parquet_rows([(self.names or [])[index] for index in columns]), 1)
        elif self.format in (Format.CSV, Format.TSV):
            for number, cells in islice(self._delimited, self._header, None):
                yield number, [cells[index] for index in columns]
        else:
            yield from ((number, [line.removesuffix("\n")]) for number, line in read_lines(self.path))

    def text(self, number: int, value: Any) -> str:
        """A null is an empty text, and a number is its digits."""
        if not isinstance(value, str | int | float | None):
            raise UsageError(f"{self.path}:{number}: the text is a {type(value).__name__}; choose --text-column")
        text = "" if value is None else str(value)
        if len(text) > RECORD_LIMIT:
            raise UsageError(f"{self.path}:{number}: the text is past the limit of {RECORD_LIMIT:,} characters")
        if bad := SURROGATE.search(text):  # JSON can spell half of a pair.
            raise UsageError(f"{self.path}:{number}: {bad.group()!r} is not a character")
        return text

    def _objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in read_lines(self.path):
            if line.strip():
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError) as error:
                    cause = getattr(error, "msg", first_line(error))
                    raise UsageError(f"{self.path}:{number}: not one JSON object on a line ({cause})") from error
                if not isinstance(record, dict):
                    raise UsageError(f'{self.path}:{number}: not a JSON object, such as {{"text": "..."}}')
                yield number, record

    def _parquet(self) -> Any:
        try:
            from pyarrow import ArrowException, parquet
        except ImportError as error:
            raise UsageError(f"{self.path}: reading Parquet needs pyarrow; install it") from error
        try:
            return parquet.ParquetFile(self.path, buffer_size=2**20, pre_buffer=False)
        except ArrowException as error:
            raise UsageError(f"{self.path}: {first_line(error)}") from error

    def _parquet_rows(self, names: list[str]) -> Iterator[list[Any]]:
        file = self._parquet()
        try:
            for batch in file.iter_batches(batch_size=256, columns=names):
                yield from map(list, zip(*(batch.column(name).to_pylist() for name in names), strict=True))
        except (OSError, ValueError) as error:
            raise UsageError(f"{self.path}: {first_line(error)}") from error


def _are_numbers(values: Sequence[str]) -> bool:
    return bool(values) and all(as_number(value.replace(",", ".")) is not None for value in values)


def _are_short(values: Sequence[str]) -> bool:
    return all(len(value.split()) <= 3 for value in values)


def are_labels(values: Sequence[Any]) -> bool:
    """Numbers, or a few short values that recur."""
    texts = [str(value).strip() for value in values]
    return _are_numbers(texts) or (_are_short(texts) and 2 * len(set(texts)) <= len(texts))
