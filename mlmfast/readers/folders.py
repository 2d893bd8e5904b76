"""The files that a folder stands for."""

import os
from collections.abc import Iterator
from pathlib import Path

from mlmfast.errors import UsageError
from mlmfast.readers.doubts import ask, reads_as_before
from mlmfast.readers.formats import FORMATS, is_parquet, suffix_of
from mlmfast.readers.inert import some_of
from mlmfast.settings import Format

_NOT_DATA = ("readme", "license", "licence")
_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "dataset_info.json", "dataset_infos.json")
_WITHOUT_TEXT = (".png", ".jpg", ".jpeg", ".gif", ".wav", ".mp3", ".mp4", ".crc", ".md5", ".sha256", ".lock", ".fai")
# What Spark, Hive and Dask leave beside their parts: markers, summaries, and the work of tasks that did not finish
_BOOKKEEPING = (
    "_SUCCESS",
    "_metadata",
    "_common_metadata",
    "_temporary",
    "_started_",
    "_committed_",
    "_spark_metadata",
)


def check_rereadable(path: Path) -> None:
    if not os.path.exists(path):
        raise UsageError(f"{path}: no such file or folder")
    if not (path.is_file() or path.is_dir()):
        raise UsageError(f"{path}: is a pipe or a device; save it as a file, since it is read more than once")


def data_files(folder: Path, pattern: str | None) -> list[Path]:
    """In order of name: those whose path matches the pattern, or else all that may hold data."""
    found = sorted(_walk(folder, set()))
    if pattern is not None:
        if not (matches := [path for path in found if pattern and path.relative_to(folder).match(pattern)]):
            raise UsageError(f"{folder}: holds no file that matches --files {pattern!r}")
        return matches
    if (folder / "_delta_log").is_dir():
        ask(folder, "it is a Delta table, whose files may hold deleted rows", "export it, or give --files '*.parquet'")
    found = [path for path in found if not _is_aside(path)]
    parts = [path for path in found if not any(name.startswith("_") for name in path.relative_to(folder).parts)]
    if parts and all(map(is_parquet, parts)) and not reads_as_before():  # as pyarrow and Spark read such a folder
        return parts
    data = [path for path in found if _is_known(path)]
    if unknown := sorted(set(found) - set(data)):
        names = some_of([str(path.relative_to(folder)) for path in unknown], most=3)
        example = f"*{''.join((data or unknown)[0].suffixes[-1:])}"
        ask(
            folder,
            f"{len(unknown):,} file(s) of no known format may be data or not: {names}",
            f"say which to read, as in --files '{example}', and give --format for those that need it",
        )
    if not data:
        raise UsageError(f"{folder}: holds no file that ends in {', '.join(FORMATS)}")
    return data


def _is_aside(path: Path) -> bool:
    name = path.name.lower()
    is_open_workbook = name.startswith("~$")  # Excel's lock
    return (
        name.partition(".")[0] in _NOT_DATA or name in _SYSTEM_FILES or name.endswith(_WITHOUT_TEXT) or is_open_workbook
    )


def _is_known(path: Path) -> bool:
    format = FORMATS.get(suffix_of(path))
    if reads_as_before():
        return format not in (None, Format.WORKBOOK)
    return format is not None or is_parquet(path)


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links, but enters no folder twice."""
    seen.add(folder.resolve())
    for path in sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", *_BOOKKEEPING))):
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in seen:
            yield from _walk(path, seen)
