"""Finding input files, reading their lines, and writing a file whole or not at all."""

import gzip
import os
import re
import secrets
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from mlmfast.errors import UsageError
from mlmfast.settings import Format, Paths

RECORD_LIMIT = 2**24  # characters in a line or a cell
_FORMATS = {f".{own}": own for own in Format} | {
    **dict.fromkeys((".txt", ".raw", ".md", ".tokens"), Format.TEXT),
    **dict.fromkeys((".ndjson", ".json"), Format.JSONL),
    **dict.fromkeys((".iob", ".iob2", ".bio"), Format.CONLL),
    **dict.fromkeys((".fa", ".faa"), Format.FASTA),
    ".tab": Format.TSV,
}
SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, and what `surrogateescape` makes of a bad byte


def as_paths(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else list(map(Path, paths))


def list_files(paths: Paths) -> list[Path]:
    """A folder gives the files of known formats under it, in order of name. Not hidden ones, READMEs or licences."""
    files: list[Path] = []
    for path in as_paths(paths):
        if not path.exists():
            raise UsageError(f"{path}: no such file or folder")
        if path.is_file():
            files.append(path)
        elif not path.is_dir():
            raise UsageError(f"{path}: is a pipe or a device; save it as a file, since it is read more than once")
        elif found := sorted(own for own in _walk(path, set()) if _is_data(own)):
            files += found
        else:
            raise UsageError(f"{path}: holds no file that ends in {', '.join(_FORMATS)}; name the files themselves")
    if not files:
        raise UsageError("no input file was given")
    return files


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links, but enters no folder twice."""
    seen.add(folder.resolve())
    for path in sorted(own for own in folder.iterdir() if not own.name.startswith(".")):
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in seen:
            yield from _walk(path, seen)


def _is_data(path: Path) -> bool:
    return _suffix(path) in _FORMATS and path.name.lower().partition(".")[0] not in ("readme", "license", "licence")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def format_of(path: Path, given: str | None) -> Format:
    if given is None and _suffix(path) and _suffix(path) not in _FORMATS:
        raise UsageError(f"{path}: its name does not tell its format; give --format ({', '.join(Format)})")
    return _FORMATS.get(_suffix(path), Format.TEXT) if given is None else Format(given)


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line with its number. Its ending, of whatever kind, is a newline."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    number = 0
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(RECORD_LIMIT + 1), ""), 1):
                if len(line) > RECORD_LIMIT:
                    raise UsageError(f"{path}:{number}: the line is past the limit of {RECORD_LIMIT:,} characters")
                if bad := _NOT_TEXT.search(line):
                    byte = ord(bad.group()) & 0xFF
                    raise UsageError(f"{path}:{number}: byte 0x{byte:02x} is not UTF-8 text; save the file as UTF-8")
                yield number, line
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{path}:{number + 1}: the gzip data is damaged ({error})") from error


def check_output(path: Path, inputs: Iterable[Path], model: str, option: str = "--output") -> None:
    if (path.exists() and not path.is_file()) or not path.parent.is_dir():
        raise UsageError(f"{option} {path} must name an ordinary file in a folder that exists")
    if path.exists() and any(path.samefile(own) for own in [*inputs, *filter(Path.is_file, Path(model).glob("*"))]):
        raise UsageError(f"{option} {path} is an input file, or one of the model's; choose another name")


def partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


def move_into_place(source: Path, target: Path) -> None:
    """The bytes reach the disk before the name does."""
    with source.open("rb") as file:
        os.fsync(file.fileno())
    source.replace(target)


@contextmanager
def whole_file(path: Path, mode: str = "wb", **options: Any) -> Iterator[IO[Any]]:
    path = path.resolve()  # A link stays one.
    partial = partial_name(path)
    try:
        with partial.open(mode, **options) as file:
            yield file
        move_into_place(partial, path)
    finally:
        partial.unlink(missing_ok=True)
