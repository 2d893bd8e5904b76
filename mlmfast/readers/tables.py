"""What every table has, whether it is a file or in memory: a row of names, and rows of values with their places."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from mlmfast.errors import UsageError
from mlmfast.readers.files import RECORD_LIMIT, SURROGATE, read_lines
from mlmfast.readers.values import is_blank

SAMPLE_ROWS = 200
Row = tuple[str, list[Any]]  # its place, as a message gives it, and its values


class Table(ABC):
    """`names` is None where there is no header. `class_names` has, by column, what its numbers stand for."""

    is_split_at_semicolons = False
    files: Sequence[Path] = ()  # of a table that is a folder

    def __init__(self, source: Path | str, description: str, names: list[str] | None, width: int | None = None) -> None:
        self.source, self.description, self.names = source, description, names
        self.width = len(names or []) if width is None else width
        self.class_names: dict[int, list[str]] = {}

    def __str__(self) -> str:
        return str(self.source)

    @abstractmethod
    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        """The values of these columns, in Python's own types."""

    @property
    def top(self) -> str:
        """The place of its names."""
        return f"{self.source}:1" if isinstance(self.source, Path) else self.source

    @property
    def shortens_line_ends(self) -> bool:
        """Whether a cell was saved with a \\r\\n, which is read as one character."""
        return False

    @property
    def plain_columns(self) -> Sequence[int]:
        """Those that may hold text or labels. Any other is read only if an option names it."""
        return range(self.width)

    def _first_rows(self) -> Iterator[list[Any]]:
        return (values for _, values in self.rows(self.plain_columns))

    @functools.cached_property
    def sample(self) -> list[Sequence[Any]]:
        """The first rows' values, column by column. Empty if there are no rows."""
        rows = list(islice(self._first_rows(), SAMPLE_ROWS))
        columns = dict(zip(self.plain_columns, zip(*rows, strict=True), strict=False))
        return [columns.get(index, [None] * len(rows)) for index in range(self.width)] if rows else []

    def column_name(self, index: int) -> str:
        return f"column {index + 1}" if self.names is None else repr(self.names[index])


class TextTable(Table):
    """A text on each line."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        super().__init__(path, "", ["text"])
        self._path, self._encoding = path, encoding

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        for number, line in read_lines(self._path, self._encoding):
            yield f"{self._path}:{number}", [line.removesuffix("\n")] * len(columns)


def cell_text(place: str, value: Any) -> str:
    """A null or a NaN is an empty text, and a number is its digits."""
    if not isinstance(value, str | int | float | None):
        raise UsageError(
            f"{place}: the text is a {type(value).__name__}; choose --text-column, or give each text a row of its own"
        )
    text = value if isinstance(value, str) else "" if is_blank(value) else str(value)
    if len(text) > RECORD_LIMIT:
        raise UsageError(f"{place}: the text is past the limit of {RECORD_LIMIT:,} characters")
    return only_characters(place, text)


def only_characters(place: str, text: str) -> str:
    """JSON can spell half of a surrogate pair, and Python can hold one."""
    if bad := SURROGATE.search(text):
        raise UsageError(f"{place}: {bad.group()!r} is not a character")
    return text
