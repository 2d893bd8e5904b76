"""Writing a file whole or not at all, and never over an input."""

import errno
import fcntl
import glob
import os
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from mlmfast.errors import UsageError
from mlmfast.signals import unwinding_on_signals

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SECONDS_TO_LOCK = 1


def check_output(path: Path, inputs: Iterable[Path], model: str, option: str = "--output") -> None:
    if (path.exists() and not path.is_file()) or not path.parent.is_dir():
        raise UsageError(f"{option} {path} must name an ordinary file in a folder that exists")
    if path.exists() and any(map(path.samefile, [*inputs, *filter(Path.is_file, Path(model).glob("*"))])):
        raise UsageError(f"{option} {path} is an input file, or one of the model's; choose another name")
    if path.exists() and not os.access(path, os.W_OK):
        raise UsageError(f"{option} {path} is read-only; choose another name")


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


def copy_permissions(source: Path, target: Path) -> None:
    """The owner, the group and any access list too, as far as this user may set them."""
    facts = source.stat()
    with suppress(OSError):
        os.chown(target, facts.st_uid if os.geteuid() == 0 else -1, facts.st_gid)
    shutil.copystat(source, target)
    os.utime(target)
    if target.stat().st_gid != facts.st_gid:  # Another group must not gain what that one had.
        target.chmod(facts.st_mode & ~0o070)


@contextmanager
def whole_file(path: Path, mode: str = "wb", is_private: bool = False, **options: Any) -> Iterator[IO[Any]]:
    """A file that is replaced keeps its permissions, which hold from the first byte on."""
    target = path.resolve()  # A link stays one.
    partial, is_new = partial_name(target), not target.exists()

    def create(name: str, flags: int) -> int:
        return os.open(name, flags, 0o666 if is_new and not is_private else 0o600)

    _remove_leftovers(target)
    with unwinding_on_signals():
        try:
            with writing_to(path), open(partial, mode, opener=create, **options) as file:
                with suppress(OSError):  # Where a disk has no locks, no other process takes this for a leftover either.
                    fcntl.flock(file, fcntl.LOCK_EX)
                if not (is_new or is_private):
                    copy_permissions(target, partial)
                yield file
                if not file.closed:
                    file.flush()
                move_into_place(partial, target)
        finally:
            partial.unlink(missing_ok=True)


def _remove_leftovers(target: Path) -> None:
    """Of a process that was killed while it wrote this file. One that lives holds a lock on its own."""
    for path in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if time.time() - path.stat().st_mtime > _SECONDS_TO_LOCK:
                path.unlink()
