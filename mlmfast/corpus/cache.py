"""The folder that holds the token stores: listing them, and clearing it. Importing this needs no torch."""

import json
import os
import re
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

FACTS, LOCK = "store.json", "lock"
_OF_OTHERS = 0o077
_STORE_NAME = re.compile(r"v\d+-[0-9a-f]{32}-[0-9a-f]{16}")
_STORE_FILE = re.compile(r"store\.json|(tokens|starts|documents|counts|(chunks|pairs)-\d+\.v\d+)\.bin|\..*\.partial")


class StoreSummary(NamedTuple):
    folder: Path
    size: int  # in bytes
    made: datetime
    tokens: int | None  # None if it is unfinished or damaged
    source: str | None


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mlmfast"
    return Path(os.environ.get("MLMFAST_CACHE") or default)


def make_private() -> None:
    """A store can be decoded to its text. A $MLMFAST_CACHE that also holds other things stays open itself."""
    root, stores = cache_folder(), _store_folders()
    is_ours = not os.environ.get("MLMFAST_CACHE") or len(stores) == len(list(root.glob("*")))
    for folder in [root, *stores] if is_ours else stores:
        with suppress(OSError):  # It is not there, is another user's, or is on a disk that cannot be written.
            if (mode := folder.stat().st_mode) & _OF_OTHERS:
                folder.chmod(mode & ~_OF_OTHERS)
                for path in _files_of(folder) if folder != root else ():
                    path.chmod(path.stat().st_mode & ~_OF_OTHERS)


def _store_folders() -> list[Path]:
    """The folder may hold other things, which are none of ours."""
    return [path for path in cache_folder().glob("v*") if _STORE_NAME.fullmatch(path.name) and path.is_dir()]


def list_stores() -> list[StoreSummary]:
    """Oldest first, and only those that this user can read."""
    make_private()
    folders = (folder for folder in _store_folders() if os.access(folder, os.R_OK))
    return sorted(map(_summary, folders), key=lambda store: store.made)


def _summary(folder: Path) -> StoreSummary:
    size, made = sum(path.stat().st_size for path in _files_of(folder)), folder.stat().st_mtime
    tokens = source = None
    with suppress(OSError, ValueError, KeyError, TypeError):
        facts = json.loads((folder / FACTS).read_bytes())
        tokens, source, made = int(facts["tokens"]), facts.get("source"), (folder / FACTS).stat().st_mtime
    return StoreSummary(folder, size, datetime.fromtimestamp(made), tokens, source)


def _files_of(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _STORE_FILE.fullmatch(path.name)]


def empty_store(folder: Path) -> None:
    """Under its lock. The file that marks a store as whole goes first."""
    for path in sorted(_files_of(folder), key=lambda path: path.name != FACTS):
        path.unlink()


def delete_store(folder: Path) -> None:
    """Under its lock. The folder stays if it holds a file that is not the store's."""
    empty_store(folder)
    (folder / LOCK).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def clear_store(folder: Path) -> bool:
    """False if another process is making it. One that only reads it keeps what it has mapped."""
    try:
        with FileLock(folder / LOCK, timeout=0):
            delete_store(folder)
    except Timeout:
        return False
    return True
