"""Tables that are kept column by column: Parquet files, `datasets.Dataset`, and data frames."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mlmfast.errors import UsageError, first_line
from mlmfast.readers.objects import python_value
from mlmfast.readers.tables import Row, Table

_BATCH_ROWS = 256


class ArrowTable(Table):
    """`batches` gives the columns of some names, a few rows at a time."""

    def __init__(
        self, source: Path | str, description: str, schema: Any, batches: Callable[[list[str]], Iterable[Any]]
    ) -> None:
        super().__init__(source, description, schema.names)
        self._schema, self._batches = schema, batches
        features = _features(schema)
        for index, name in enumerate(schema.names):
            if classes := _class_names(features.get(name)):
                self.class_names[index] = classes

    @property
    def plain_columns(self) -> Sequence[int]:
        return [index for index, field in enumerate(self._schema) if _is_plain(field.type)]

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        for index, values in enumerate(self._values([self._schema.names[column] for column in columns])):
            # In a file, a row's number stands for its line.
            yield f"{self.source}:{index + 1}" if isinstance(self.source, Path) else f"{self.source}[{index}]", values

    def _values(self, names: list[str]) -> Iterator[list[Any]]:
        from pyarrow import ArrowException

        if not names:
            raise UsageError(f"{self.source}: none of its columns holds text")
        try:
            for batch in self._batches(list(dict.fromkeys(names))):
                yield from map(list, zip(*(batch.column(name).to_pylist() for name in names), strict=True))
        except (ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
            raise UsageError(f"{self.source}: {first_line(error)}") from error


def _is_plain(kind: Any) -> bool:
    """Text, numbers, or lists of them. Python cannot hold every date, and images are large."""
    from pyarrow import types

    if hasattr(kind, "value_type"):  # a list, or a dictionary's values
        return _is_plain(kind.value_type)
    texts = (types.is_string, types.is_large_string, types.is_string_view)
    return any(test(kind) for test in (*texts, types.is_integer, types.is_floating, types.is_decimal, types.is_boolean))


def _features(schema: Any) -> dict[str, Any]:
    """As `datasets` describes them in a schema."""
    try:
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, KeyError, ValueError):
        return {}


def _class_names(feature: Any) -> list[str] | None:
    """Of a ClassLabel, or of a list of them."""
    if isinstance(feature, list) and feature:
        return _class_names(feature[0])
    if not isinstance(feature, dict):
        return None
    if feature.get("_type") == "ClassLabel":
        return list(map(str, feature.get("names") or []))
    return _class_names(feature.get("feature"))


def parquet_table(source: Path, files: Sequence[Path]) -> Table:
    """One file, or a folder's files with the columns that its `name=value` subfolders stand for."""
    try:
        from pyarrow import ArrowException, dataset, unify_schemas
    except ImportError as error:
        raise UsageError(f"{source}: reading Parquet needs pyarrow; install it") from error

    paths = [str(path.absolute()) for path in files]
    where = {"partitioning": "hive", "partition_base_dir": str(source.absolute())} if source.is_dir() else {}
    try:
        found = dataset.dataset(paths, format="parquet", **where)
        schemas = [part.physical_schema for part in found.get_fragments()]
        partitions = [field for field in found.schema if field.name not in schemas[0].names]
        schema = (
            unify_schemas([found.schema, *schemas], promote_options="permissive") if len(files) > 1 else found.schema
        )
    except (ArrowException, OSError) as error:
        remedy = "; give its files one by one" if source.is_dir() else ""
        raise UsageError(f"{source}: {first_line(error)}{remedy}") from error

    def batches(names: list[str]) -> Iterator[Any]:
        """One file and one batch at a time, since reading ahead would take memory that grows with the files."""
        options = dataset.ParquetFragmentScanOptions(use_buffered_stream=True, buffer_size=2**20, pre_buffer=False)
        for part, own in zip(found.get_fragments(), schemas, strict=True):
            if lacking := set(names) - {*own.names, *(field.name for field in partitions)}:
                raise UsageError(f"{part.path} lacks the column {min(lacking)!r}; give such files one by one")
            yield from part.to_batches(
                schema, names, batch_size=_BATCH_ROWS, batch_readahead=0, fragment_scan_options=options
            )

    table = ArrowTable(source, "Parquet", schema, batches)
    table.files = files
    return table


def dataset_table(name: str, dataset: Any) -> Table:
    if dataset.format["type"] == "custom":
        raise UsageError(f"{name}: the dataset has a transform, which would not be applied; use its map method")

    def batches(names: list[str]) -> Iterable[Any]:
        return dataset.with_format("arrow", columns=names).iter(_BATCH_ROWS)

    return ArrowTable(name, "a dataset", dataset.features.arrow_schema, batches)


def arrow_table(name: str, frame: Any) -> Table:
    """For whatever offers Arrow's interface, as a frame of Polars does."""
    import pyarrow

    table = pyarrow.table(frame)
    return ArrowTable(name, "a table", table.schema, lambda names: table.select(names).to_batches(_BATCH_ROWS))


class FrameTable(Table):
    """pandas' DataFrame, whose columns may mix types as Arrow's cannot. An index that has a name is a last column."""

    def __init__(self, name: str, frame: Any) -> None:
        levels = [level for level in frame.index.names if level is not None and level not in frame.columns]
        super().__init__(name, "a data frame", list(map(str, [*frame.columns, *levels])))
        self._columns = [column for _, column in frame.items()] + list(map(frame.index.get_level_values, levels))

    @property
    def plain_columns(self) -> Sequence[int]:
        return [index for index, column in enumerate(self._columns) if column.dtype.kind not in "mM"]  # not times

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        for index, values in enumerate(zip(*(self._columns[column] for column in columns), strict=True)):
            yield f"{self.source}[{index}]", list(map(python_value, values))
