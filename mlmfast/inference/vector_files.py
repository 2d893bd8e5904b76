"""Writing vectors as they come: as .npy with a table of ids beside it, or as Parquet."""

import csv
from collections.abc import Iterable
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from mlmfast.errors import UsageError
from mlmfast.inference.side_files import IDS, beside
from mlmfast.writing import whole_file


class Block(NamedTuple):
    vectors: np.ndarray
    ids: list[str] | None


class VectorFile:
    """Parquet if its name says so, and otherwise NumPy's format."""

    def __init__(self, path: Path, has_ids: bool) -> None:
        self.path, self._has_ids, self._is_parquet = path, has_ids, path.suffix.lower() == ".parquet"
        if self._is_parquet and find_spec("pyarrow") is None:
            raise UsageError(f"{path}: writing Parquet needs pyarrow; install it")
        # A .npy file holds numbers alone.
        self.id_table = beside(path, IDS) if has_ids and not self._is_parquet else None

    def write(self, stack: ExitStack, blocks: Iterable[Block], width: int) -> int:
        """Returns the number of rows. The files take their names when `stack` ends without an error."""
        file = stack.enter_context(whole_file(self.path))
        if self._is_parquet:
            return _write_parquet(file, blocks, width, self._has_ids)
        table = None
        if self.id_table is not None:
            table = stack.enter_context(whole_file(self.id_table, "w", encoding="utf-8", newline=""))
        return _write_npy(file, table, blocks, width)


def _write_npy(file: IO[bytes], table: IO[str] | None, blocks: Iterable[Block], width: int) -> int:
    """NumPy's header leaves room for the number of rows to grow, and is written again at the end."""

    def write_header(rows: int) -> None:
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})

    write_header(0)
    if table is not None:
        csv.writer(table).writerow(["id"])
    rows = 0
    for vectors, ids in blocks:
        file.write(vectors.astype("<f4").tobytes())
        if table is not None:
            csv.writer(table).writerows([name] for name in ids or [])
        rows += len(vectors)
    write_header(rows)
    return rows


def _write_parquet(file: IO[bytes], blocks: Iterable[Block], width: int, has_ids: bool) -> int:
    import pyarrow
    from pyarrow import parquet

    fields = {"id": pyarrow.string()} if has_ids else {}
    schema = pyarrow.schema(fields | {"vector": pyarrow.list_(pyarrow.float32(), width)})
    rows = 0
    with parquet.ParquetWriter(file, schema, use_dictionary=False) as writer:
        for vectors, ids in blocks:
            column = pyarrow.FixedSizeListArray.from_arrays(vectors.astype(np.float32).ravel(), width)
            writer.write_table(pyarrow.table({"id": ids, "vector": column}, schema=schema))
            rows += len(vectors)
    return rows
