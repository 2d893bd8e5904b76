"""Writing vectors as they come: as .npy with its ids and its origin beside it, or as Parquet."""

import csv
import json
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from mlmfast.errors import UsageError
from mlmfast.inference.side_files import IDS, ORIGIN, beside
from mlmfast.writing import whole_file

VECTORS_VERSION = 1
# What may stand beside each vector. A table of ids has all but the text, which a spreadsheet could run.
ID_COLUMNS, PASSAGE_COLUMNS = ("id",), ("id", "start", "end", "text")


class Block(NamedTuple):
    vectors: np.ndarray
    labels: list[Sequence[Any]]  # a row for each vector, or none


class VectorFile:
    """Parquet if its name says so, and otherwise NumPy's format."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path, self._columns, self._is_parquet = path, columns, path.suffix.lower() == ".parquet"
        if self._is_parquet and find_spec("pyarrow") is None:
            raise UsageError(f"{path}: writing Parquet needs pyarrow; install it")
        # A .npy file holds numbers alone.
        self.id_table = beside(path, IDS) if columns and not self._is_parquet else None
        self.origin_file = None if self._is_parquet else beside(path, ORIGIN)

    def write(self, stack: ExitStack, blocks: Iterable[Block], width: int, origin: dict[str, Any]) -> int:
        """Returns the number of rows. The files take their names when `stack` ends without an error."""
        file, origin = stack.enter_context(whole_file(self.path)), {"format_version": VECTORS_VERSION} | origin
        if self.origin_file is None:
            return _write_parquet(file, blocks, width, self._columns, json.dumps(origin))
        table = None
        if self.id_table is not None:
            table = csv.writer(stack.enter_context(whole_file(self.id_table, "w", encoding="utf-8", newline="")))
            table.writerow(_without_text(self._columns))
        rows = _write_npy(file, table, blocks, width)
        json.dump(origin, stack.enter_context(whole_file(self.origin_file, "w")), indent=2)
        return rows


def _without_text(row: Sequence[Any]) -> Sequence[Any]:
    return row[: PASSAGE_COLUMNS.index("text")]


def _write_npy(file: IO[bytes], table: Any, blocks: Iterable[Block], width: int) -> int:
    """NumPy's header leaves room for the number of rows to grow, and is written again at the end."""

    def write_header(rows: int) -> None:
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})

    write_header(0)
    rows = 0
    for vectors, labels in blocks:
        file.write(vectors.astype("<f4").tobytes())
        if table is not None:
            table.writerows(map(_without_text, labels))
        rows += len(vectors)
    write_header(rows)
    return rows


def _write_parquet(file: IO[bytes], blocks: Iterable[Block], width: int, columns: Sequence[str], origin: str) -> int:
    import pyarrow
    from pyarrow import parquet

    fields = {name: pyarrow.int64() if name in ("start", "end") else pyarrow.string() for name in columns}
    schema = pyarrow.schema(fields | {"vector": pyarrow.list_(pyarrow.float32(), width)}, {"mlmfast": origin})
    rows = 0
    with parquet.ParquetWriter(file, schema, use_dictionary=False) as writer:
        for vectors, labels in blocks:
            values = {name: [row[place] for row in labels] for place, name in enumerate(columns)}
            column = pyarrow.FixedSizeListArray.from_arrays(vectors.astype(np.float32).ravel(), width)
            writer.write_table(pyarrow.table(values | {"vector": column}, schema=schema))
            rows += len(vectors)
    return rows
