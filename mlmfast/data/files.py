"""Finding input files, and reading their text."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from fsspec import available_compressions
from fsspec.core import OpenFile
from fsspec.implementations.local import LocalFileSystem

from mlmfast.data.inert import some_of
from mlmfast.errors import UsageError, first_line
from mlmfast.settings import Format, Paths

RECORD_LIMIT = 2**24  # characters in a line or a cell
_FORMATS = {f".{format}": format for format in Format} | {
    **dict.fromkeys((".txt", ".raw", ".md", ".tokens"), Format.TEXT),
    **dict.fromkeys((".ndjson", ".json"), Format.JSONL),
    **dict.fromkeys((".iob", ".iob2", ".bio"), Format.CONLL),
    **dict.fromkeys((".fa", ".faa"), Format.FASTA),
    ".conllup": Format.CONLLU,
    ".tab": Format.TSV,
}
# By fsspec's names. It would also open a zip archive, but read only its first member.
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".lzma": "lzma", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
_ARCHIVES = (".zip", ".tar", ".tgz", ".7z", ".rar")
_NOT_DATA = ("readme", "license", "licence")
SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, and what `surrogateescape` makes of a bad byte
_BYTE_ORDER_MARK = "\ufeff"
_log = logging.getLogger("mlmfast")


def list_files(paths: Paths) -> list[Path]:
    """A folder gives the files of known formats under it, in order of name. Not hidden ones, READMEs or licences."""
    given: Iterable[Any] = [paths] if isinstance(paths, str | os.PathLike) else paths
    files: list[Path] = []
    for path in map(Path, given):
        if not os.path.exists(path):
            raise UsageError(f"{path}: no such file or folder")
        if path.is_file():
            files.append(path)
        elif path.is_dir():
            files += _data_files(path)
        else:
            raise UsageError(f"{path}: is a pipe or a device; save it as a file, since it is read more than once")
    return files


def _data_files(folder: Path) -> list[Path]:
    found = sorted(path for path in _walk(folder, set()) if path.name.lower().partition(".")[0] not in _NOT_DATA)
    data = [path for path in found if _suffix(path) in _FORMATS]
    if not data:
        raise UsageError(f"{folder}: holds no file that ends in {', '.join(_FORMATS)}; name the files themselves")
    if skipped := [str(path.relative_to(folder)) for path in found if _suffix(path) not in _FORMATS]:
        _log.warning("%s: %d file(s) of no known format are skipped: %s", folder, len(skipped), some_of(skipped))
    return data


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links, but enters no folder twice."""
    seen.add(folder.resolve())
    for path in sorted(entry for entry in folder.iterdir() if not entry.name.startswith(".")):
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in seen:
            yield from _walk(path, seen)


def _suffix(path: Path) -> str:
    """The one before that of any compression."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in _CODECS else name.suffix


def format_of(path: Path, given: str | None) -> Format:
    suffix = _suffix(path)
    if suffix in _ARCHIVES:
        raise UsageError(f"{path}: is an archive; unpack it, and give its files or their folder")
    if given is None and suffix and suffix not in _FORMATS:
        raise UsageError(f"{path}: its name does not tell its format; give --format ({', '.join(Format)})")
    return _FORMATS.get(suffix, Format.TEXT) if given is None else Format(given)


@contextmanager
def _opened(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    codec = _CODECS.get(path.suffix.lower())
    if codec not in available_compressions():
        package = "backports.zstd" if codec == "zstd" else codec
        raise UsageError(f"{path}: reading it needs the package {package}; install that, or unpack the file")
    text = {"encoding": encoding or "utf-8", "errors": "surrogateescape", "newline": ""}
    with OpenFile(LocalFileSystem(), str(path.absolute()), "rt", codec, **text) as file:
        try:
            yield file
        except (UsageError, MemoryError):
            raise
        except UnicodeError as error:
            raise UsageError(f"{path}: it is not {encoding} text ({error}); give another --encoding") from error
        except Exception as error:  # Each codec reports damage in a class of its own.
            cause = f"the {codec} data is damaged" if codec else "it could not be read"
            raise UsageError(f"{path}: {cause} ({first_line(error)})") from error


def _bad_byte(place: str, character: str, encoding: str | None) -> UsageError:
    return UsageError(
        f"{place}: byte 0x{ord(character) & 0xFF:02x} is not {encoding or 'UTF-8'} text; "
        "name the file's encoding with --encoding, such as cp1252 or utf-16"
    )


def read_lines(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Each line with its number. Its ending, of whatever kind, is a newline."""
    number, follows_return = 0, False
    with _opened(path, encoding) as file:
        while raw := file.readline(RECORD_LIMIT + 2):
            # A program that writes "\r\n" to a text file on Windows ends each line with "\r\r\n".
            ends_last_line, follows_return = follows_return and raw == "\r\n", raw.endswith("\r")
            if ends_last_line:
                continue
            number += 1
            if len(raw) - raw.endswith("\r\n") > RECORD_LIMIT:
                raise UsageError(f"{path}:{number}: the line is past the limit of {RECORD_LIMIT:,} characters")
            if bad := _NOT_TEXT.search(raw):
                raise _bad_byte(f"{path}:{number}", bad.group(), encoding)
            line = raw.rstrip("\r\n") + "\n" if raw.endswith(("\r", "\r\n")) else raw
            if line := line.removeprefix(_BYTE_ORDER_MARK):  # Files that were joined have one at each start.
                yield number, line


def read_text(path: Path, encoding: str | None, most: int = -1) -> str:
    """The whole file, or its first characters."""
    with _opened(path, encoding) as file:
        text = file.read(most)
    if bad := _NOT_TEXT.search(text):
        number = text.count("\n", 0, bad.start()) + 1
        raise _bad_byte(f"{path}:{number}", bad.group(), encoding)
    return text.removeprefix(_BYTE_ORDER_MARK)
