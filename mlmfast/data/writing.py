"""Writing a file whole or not at all, and never over an input."""

import errno
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from mlmfast.errors import UsageError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def check_output(path: Path, inputs: Iterable[Path], model: str, option: str = "--output") -> None:
    if (path.exists() and not path.is_file()) or not path.parent.is_dir():
        raise UsageError(f"{option} {path} must name an ordinary file in a folder that exists")
    if path.exists() and any(map(path.samefile, [*inputs, *filter(Path.is_file, Path(model).glob("*"))])):
        raise UsageError(f"{option} {path} is an input file, or one of the model's; choose another name")


def partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


def move_into_place(source: Path, target: Path) -> None:
    """The bytes reach the disk before the name does."""
    with source.open("rb") as file:
        os.fsync(file.fileno())
    source.replace(target)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """The system's error for a full disk names no file. This gives it one."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM and (error.filename is None or str(error.filename).endswith(".partial")):
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
        raise


@contextmanager
def whole_file(path: Path, mode: str = "wb", **options: Any) -> Iterator[IO[Any]]:
    target = path.resolve()  # A link stays one.
    partial = partial_name(target)
    try:
        with writing_to(path):
            with partial.open(mode, **options) as file:
                yield file
            move_into_place(partial, target)
    finally:
        partial.unlink(missing_ok=True)
