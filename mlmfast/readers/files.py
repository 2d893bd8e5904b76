"""Reading a file's text."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from fsspec import available_compressions
from fsspec.core import OpenFile
from fsspec.implementations.local import LocalFileSystem

from mlmfast.errors import UsageError, first_line
from mlmfast.readers.formats import CODECS

RECORD_LIMIT = 2**24  # characters in a line or a cell
SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, and what `surrogateescape` makes of a bad byte
_BYTE_ORDER_MARK = "\ufeff"


@contextmanager
def _opened(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    codec = CODECS.get(path.suffix.lower())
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


def unchanged_lines(path: Path, encoding: str | None) -> Iterator[str]:
    with _opened(path, encoding) as file:
        yield from file


def read_text(path: Path, encoding: str | None, most: int = -1) -> str:
    """The whole file, or its first characters."""
    with _opened(path, encoding) as file:
        text = file.read(most)
    if bad := _NOT_TEXT.search(text):
        number = text.count("\n", 0, bad.start()) + 1
        raise _bad_byte(f"{path}:{number}", bad.group(), encoding)
    return text.removeprefix(_BYTE_ORDER_MARK)
