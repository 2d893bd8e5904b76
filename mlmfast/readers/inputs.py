"""What `data` and `input` may be: files, or a table in memory. Both take the same path from here on."""

import hashlib
import json
import os
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlmfast.errors import UsageError
from mlmfast.readers.columnar import FrameTable, arrow_table, dataset_table, parquet_table
from mlmfast.readers.delimited import DelimitedTable
from mlmfast.readers.disguises import check_content
from mlmfast.readers.folders import check_rereadable, data_files
from mlmfast.readers.formats import format_of, is_parquet
from mlmfast.readers.objects import json_table, list_table
from mlmfast.readers.own_answers import by_text, holds_entity_rows
from mlmfast.readers.tables import Table, TextTable
from mlmfast.readers.workbooks import WorkbookTable
from mlmfast.settings import Data, Format, TableOptions

Input = Path | Table
Stamps = dict[Path, tuple[int, ...]]


def _is_instance(value: Any, module: str, *classes: str) -> bool:
    """Without importing the module: if no one has, the value is none of its."""
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], name) for name in classes))


def as_inputs(data: Data, name: str) -> list[Input]:
    """A table in memory, which messages call `name`; or the paths as they were given."""
    given: Any = data
    if isinstance(given, str | os.PathLike):
        return [Path(given)]
    if _is_instance(given, "pandas", "DataFrame"):
        return [FrameTable(name, given)]
    if _is_instance(given, "datasets", "Dataset"):
        return [dataset_table(name, given)]
    if _is_instance(given, "datasets", "DatasetDict", "IterableDatasetDict"):
        raise UsageError(f"{name}: it holds the splits {', '.join(map(str, given))}; give one of them")
    if _is_instance(given, "datasets", "IterableDataset"):
        raise UsageError(f"{name}: a streamed dataset cannot be read more than once; load it without streaming")
    if hasattr(given, "__arrow_c_stream__") and hasattr(given, "columns"):
        return [arrow_table(name, given)]
    if isinstance(given, Iterable) and not isinstance(given, Mapping | bytes):
        items = list(given)
        if not items:
            raise UsageError(f"{name}: it holds no file and no row")
        if all(isinstance(item, str | os.PathLike) for item in items):
            return list(map(Path, items))
        return [list_table(name, "a list", items)]
    kinds = "paths, a list of dicts, a DataFrame or a datasets.Dataset"
    raise UsageError(f"{name} is a {type(given).__name__}, but must be {kinds}")


def expanded(inputs: Sequence[Input], options: TableOptions, unwanted: Collection[Path] = ()) -> list[Input]:
    """With each folder's files in its place, but for the `unwanted` ones. A folder of Parquet files is one table."""
    found: list[Input] = []
    for given in inputs:
        if isinstance(given, Path):
            check_rereadable(given)
        if isinstance(given, Path) and given.is_dir():
            files = [path for path in data_files(given, options.files) if path.resolve() not in unwanted]
            found += [parquet_table(given, files)] if files and all(map(is_parquet, files)) else files
        else:
            found.append(given)
    return found


def list_inputs(data: Data, name: str, options: TableOptions) -> list[Input]:
    return expanded(as_inputs(data, name), options)


def files_among(inputs: Iterable[Input]) -> list[Path]:
    return [path for given in inputs for path in ([given] if isinstance(given, Path) else given.files)]


def file_format(given: Input, options: TableOptions) -> Format | None:
    return format_of(given, options.format) if isinstance(given, Path) else None


def open_table(given: Input, options: TableOptions) -> Table:
    table = given if isinstance(given, Table) else _table_in(given, options)
    if {"data", "annotations"} <= set(table.names or ()) and options.text_column is None:
        raise UsageError(f"{table}: is Label Studio's full export; export the project as JSON-MIN")
    return by_text(table) if holds_entity_rows(table.names) and options.text_column is None else table


def _table_in(path: Path, options: TableOptions) -> Table:
    check_content(path, options)
    match format := format_of(path, options.format):
        case Format.CSV | Format.TSV:
            return DelimitedTable(path, "," if format is Format.CSV else "\t", options)
        case Format.JSONL:
            return json_table(path, options.encoding)
        case Format.PARQUET:
            return parquet_table(path, [path])
        case Format.WORKBOOK:
            return WorkbookTable(path, options)
    return TextTable(path, options.encoding)


def text_fingerprint(inputs: Sequence[Input], options: TableOptions) -> str:
    """Of the content and of how it is read. Files' names and dates do not count."""
    reading: tuple[Any, ...] = (options.header, options.text_column)
    if options.encoding is not None:
        reading += (options.encoding,)
    if (settled := (options.sheet, options.quoting, options.gaps)) != (None, None, None):
        reading += settled
    digest = hashlib.sha256(repr(reading).encode())
    for given in inputs:
        if isinstance(given, Table) and not given.files:
            digest.update(_table_digest(given))
        for path in files_among([given]):
            with path.open("rb") as file:
                digest.update(format_of(path, options.format).encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


def _table_digest(table: Table) -> bytes:
    def spelled(value: Any) -> str:
        """A number of another class, such as Decimal, by its value. Any other object can be no text and no label."""
        return str(value) if hasattr(value, "__float__") else type(value).__name__

    encode = json.JSONEncoder(default=spelled, skipkeys=True).encode
    digest = hashlib.sha256(encode([table.names, table.class_names]).encode())
    for _, values in table.rows(table.plain_columns):
        digest.update(encode(values).encode())
    return digest.digest()


def stamps_of(inputs: Iterable[Input]) -> Stamps:
    """What any change to a file changes, even one that is then undone."""
    facts = {path: path.stat() for path in files_among(inputs)}
    return {path: (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in facts.items()}


def check_unchanged(before: Stamps) -> None:
    for path, stamp in stamps_of(before).items():
        if stamp != before[path]:
            raise changed(path)


def changed(what: object) -> UsageError:
    return UsageError(f"{what} changed while it was being read, so nothing was stored; run again when it is at rest")
