"""The files beside `embed`'s output, which no option names. Each is replaced or removed with its own output."""

import csv
import json
from contextlib import suppress
from pathlib import Path

import numpy as np

from mlmfast.errors import UsageError

IDS, PROJECTION, ORIGIN = ".ids.csv", ".pca.npz", ".origin.json"
_ENDINGS = (".npy", ".parquet")


def beside(output: Path, ending: str) -> Path:
    stem = output.stem if output.suffix.lower() in _ENDINGS else output.name
    return output.with_name(stem + ending)


def outdated(output: Path, written: list[Path], read: list[Path]) -> list[Path]:
    """Those of the old output that the new one has no use for. Refuses to replace any other file."""
    shape, found = _shape(output), []
    ids, projection = beside(output, IDS), beside(output, PROJECTION)
    if ids.is_file() and output.suffix.lower() != ".parquet":
        count = _id_count(ids)
        if shape is not None and count == shape[0]:
            found.append(ids)
        elif ids in written or (count is not None and not any(map(ids.samefile, read))):
            raise _not_ours(ids, output)
    if projection.is_file():
        is_shared = any(other != output and other.exists() for other in (beside(output, own) for own in _ENDINGS))
        if shape is not None and not is_shared and _dimensions(projection) == shape[1]:
            found.append(projection)
        elif projection in written:
            raise _not_ours(projection, output)
    origin = beside(output, ORIGIN)
    if origin in written and origin.exists() and not _is_an_origin(origin):
        raise _not_ours(origin, output)
    return [path for path in found if path not in written and not any(map(path.samefile, read))]


def _not_ours(path: Path, output: Path) -> UsageError:
    return UsageError(
        f"{path} is not from the present {output.name}, but has the name of a file that goes with it; move it, or "
        "choose another --output"
    )


def _shape(output: Path) -> tuple[int, int] | None:
    with suppress(Exception):  # Any other kind of file fails in a class of its own.
        if output.suffix.lower() != ".parquet":
            rows, width = np.load(output, mmap_mode="r").shape
            return rows, width
        from pyarrow import parquet

        with parquet.ParquetFile(output) as file:
            return file.metadata.num_rows, file.schema_arrow.field("vector").type.list_size
    return None


def _id_count(path: Path) -> int | None:
    with suppress(ValueError, csv.Error), path.open(encoding="utf-8", newline="") as file:
        rows = csv.reader(file)
        if next(rows, None) in (["id"], ["id", "start", "end"]):
            return sum(1 for _ in rows)
    return None


def _is_an_origin(path: Path) -> bool:
    with suppress(OSError, ValueError, TypeError):
        return {"format_version", "model", "prompt"}.issubset(json.loads(path.read_bytes()))
    return False


def _dimensions(path: Path) -> int | None:
    with suppress(Exception), np.load(path) as arrays:
        return len(arrays["components"]) if "format_version" in arrays else None
    return None
