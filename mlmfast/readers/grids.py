"""What CSV files and workbooks share: rows of text, perhaps under a title and a header."""

import logging
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from mlmfast.errors import UsageError
from mlmfast.readers.doubts import ask
from mlmfast.readers.header import Cells, filled_count, first_table_row, has_header
from mlmfast.readers.inert import as_it_was
from mlmfast.readers.own_answers import holds_answers
from mlmfast.readers.tables import SAMPLE_ROWS, Row, Table
from mlmfast.settings import TableOptions

_log = logging.getLogger("mlmfast")
Numbered = tuple[int, Cells]  # a row, with the number of its first line


class GridTable(Table):
    """A subclass calls `_find_start`, and then this constructor."""

    _path: Path
    _first_line = 1
    _doubtful_title: int | None = None

    def __init__(self, layout: str, options: TableOptions) -> None:
        first = list(islice((cells for _, cells in self._even_rows() if filled_count(cells)), SAMPLE_ROWS))
        is_named = bool(first) and (has_header(first, options) if options.header is None else options.header)
        if is_named is None:
            raise UsageError(f"{self.top}: the first row may be names or data; give --header or --no-header")
        if self._doubtful_title is not None and not is_named:
            doubt = "this may be a title, or a row that lacks a column"
            ask(f"{self._path}:{self._doubtful_title}", doubt, "remove it, fill it in, or give the table a header")
        description = f"{layout}, {'with' if is_named else 'without'} a header"
        super().__init__(self._path, description, first[0] if is_named else None, len(first[0]) if first else 0)

    @abstractmethod
    def _even_rows(self) -> Iterator[Numbered]:
        """From `_first_line` on. Each row that is not empty has the first one's width."""

    def _find_start(self, rows: list[Numbered], options: TableOptions) -> None:
        if not rows:
            return
        start = first_table_row([cells for _, cells in rows], options)
        self._first_line, width = rows[start][0], len(rows[start][1])
        if title := [(number, cells) for number, cells in rows[:start] if filled_count(cells)]:
            _log.info("%s: the table starts here, under a title", self.top)
            is_set_apart = not filled_count(rows[start - 1][1])
            lacks_one_cell = any(filled_count(cells) >= width - 1 for _, cells in title)
            if lacks_one_cell and (not is_set_apart or any(len(cells) == width for _, cells in title)):
                self._doubtful_title = title[0][0]

    @property
    def top(self) -> str:
        return f"{self._path}:{self._first_line}"

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        """An empty row counts where others follow it, so that answers line up with the rows of a spreadsheet."""
        waiting: list[int] = []
        escaped = {at for at, name in enumerate(self.names or []) if name != "id"} if holds_answers(self.names) else ()
        for number, cells in self._below_header():
            if filled_count(cells) or cells == [""]:  # That is "", which pandas writes for an empty text.
                yield from ((f"{self._path}:{empty}", [""] * len(columns)) for empty in waiting)
                waiting.clear()
                yield f"{self._path}:{number}", [as_it_was(cells[at]) if at in escaped else cells[at] for at in columns]
            elif len(cells) == self.width or self.width == 1:
                waiting.append(number)

    def _first_rows(self) -> Iterator[list[Any]]:
        return (cells for _, cells in self._below_header() if filled_count(cells))

    def _below_header(self) -> Iterator[Numbered]:
        rows = islice(self._even_rows(), self.names is not None, None)
        return ((number, cells) for number, cells in rows if not self._repeats_header(cells))

    def _repeats_header(self, cells: Cells) -> bool:
        """As where files were joined. In a single column, the name may as well be a text."""
        if self.names is None or self.width == 1 or len(cells) != self.width:
            return False
        return all(cell.strip().lower() == name.strip().lower() for cell, name in zip(cells, self.names, strict=True))
