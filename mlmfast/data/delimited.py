"""A CSV or TSV file, whatever its separator and whether or not its quotes are quoting."""

import csv
import logging
import re
from collections.abc import Iterator, Sequence
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

from mlmfast.data.files import RECORD_LIMIT, read_lines
from mlmfast.data.header import Cells, filled_count, first_table_row, has_header
from mlmfast.data.tables import SAMPLE_ROWS, Row, Table
from mlmfast.errors import UsageError
from mlmfast.settings import TableOptions

_SEPARATORS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_DECIMAL_COMMA = re.compile(r"(?<=[;\t])-?[\d.]++,\d++(?=[;\t]|$)|^-?[\d.]++,\d++(?=[;\t])")
_QUOTED = re.compile(r'"[^"]*+(?:""[^"]*+)*+"')
_log = logging.getLogger("mlmfast")
Numbered = tuple[int, Cells]  # a row, with the number of its first line


class DelimitedTable(Table):
    def __init__(self, path: Path, usual_separator: str, options: TableOptions) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
        self._path, self._encoding, self._first_line = path, options.encoding, 1
        lines = list(islice(dropwhile(lambda numbered: numbered[1].isspace(), self._lines()), SAMPLE_ROWS))
        if lines and (hint := re.fullmatch(r"sep=(.)\n?", lines[0][1])):  # Excel's way to name it
            self._separator = hint.group(1)
            self._first_line = lines.pop(0)[0] + 1
        else:
            sample = [_DECIMAL_COMMA.sub("0", line) for _, line in lines]
            candidates = dict.fromkeys([usual_separator, *_SEPARATORS])
            self._separator = max(candidates, key=lambda separator: _fitness(sample, separator, options))
        self._skip_title(lines, options)
        self._is_spaced = self._has_spaces_after_separators(lines)
        self._quotes_are_text = self._separator == "\t" and self._has_stray_quotes()

        first = list(islice((cells for _, cells in self._even_rows() if filled_count(cells)), SAMPLE_ROWS))
        is_named = bool(first) and (has_header(first, options) if options.header is None else options.header)
        if is_named is None:
            raise UsageError(f"{self.top}: the first row may be names or data; give --header or --no-header")
        separator = _SEPARATORS.get(self._separator, repr(self._separator))
        description = f"split at {separator}, {'with' if is_named else 'without'} a header"
        super().__init__(path, description, first[0] if is_named else None, len(first[0]) if first else 0)
        self.is_split_at_semicolons = self._separator == ";"

    @property
    def top(self) -> str:
        return f"{self._path}:{self._first_line}"

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        """An empty row counts where others follow it, so that answers line up with the rows of a spreadsheet."""
        repeats, has_warned, waiting = list[int](), False, list[int]()
        for number, cells in self._below_header():
            if self._repeats_header(cells):
                repeats.append(number)
            elif filled_count(cells) or cells == [""]:  # That is "", which pandas writes for an empty text.
                yield from ((f"{self._path}:{empty}", [""] * len(columns)) for empty in waiting)
                waiting.clear()
                has_warned = has_warned or self._warn_of_swallowed_rows(number, cells)
                yield f"{self._path}:{number}", [cells[index] for index in columns]
            elif len(cells) == self.width or self.width == 1:
                waiting.append(number)
        if repeats:
            _log.warning("%s:%d: the header is repeated; %d such row(s) skipped", self._path, repeats[0], len(repeats))

    def _first_rows(self) -> Iterator[list[Any]]:
        return (cells for _, cells in self._below_header() if filled_count(cells) and not self._repeats_header(cells))

    def _below_header(self) -> Iterator[Numbered]:
        return islice(self._even_rows(), self.names is not None, None)

    def _repeats_header(self, cells: Cells) -> bool:
        """As where files were joined. In a single column, the name may as well be a text."""
        if self.names is None or self.width == 1 or len(cells) != self.width:
            return False
        return all(cell.strip().lower() == name.strip().lower() for cell, name in zip(cells, self.names, strict=True))

    def _warn_of_swallowed_rows(self, number: int, cells: Cells) -> bool:
        """Two stray quotes make one cell of all between them. Prose, unlike a table, has a space after its commas."""
        for cell in cells:
            if self.width > 1 and (breaks := cell.count("\n")):
                separators = len(re.findall(rf"{re.escape(self._separator)}(?![ \n])", cell))
                if separators >= breaks * (self.width - 1):
                    _log.warning(
                        "%s:%d: a quoted cell runs on to line %d, and its lines look like rows; "
                        "if they are, quote each cell that holds a quote, and write that quote twice",
                        *(self._path, number, number + breaks),
                    )
                    return True
        return False

    def _lines(self) -> Iterator[tuple[int, str]]:
        return dropwhile(lambda numbered: numbered[0] < self._first_line, read_lines(self._path, self._encoding))

    def _skip_title(self, lines: list[tuple[int, str]], options: TableOptions) -> None:
        rows = _loosely_split([line for _, line in lines], self._separator)
        if rows:
            start = first_table_row([cells for _, cells in rows], options)
            self._first_line = lines[rows[start][0]][0]
            if any(filled_count(cells) for _, cells in rows[:start]):
                _log.warning("%s: the table starts here; what stands above it is taken for a title", self.top)

    def _has_spaces_after_separators(self, lines: list[tuple[int, str]]) -> bool:
        """As in a table that was typed. Its first row shows it."""
        first = next((line for number, line in lines if number == self._first_line), "")
        return 0 < first.count(self._separator) == first.count(f"{self._separator} ")

    def _has_stray_quotes(self) -> bool:
        """So in most TSV files: every line is one row, and some cell starts with a quote that does not enclose it."""
        width, stray = 0, 0
        for number, line in self._lines():
            if not line.isspace():
                cells = line.removesuffix("\n").split("\t")
                width = width or len(cells)
                if len(cells) < width or filled_count(cells[width:]):
                    return False
                if any(cell.startswith('"') and not _QUOTED.fullmatch(cell) for cell in cells):
                    stray = stray or number
        if stray and width == 1:
            raise UsageError(f"{self._path}:{stray}: the quote may be text or span lines; give --format text or csv")
        return stray > 0

    def _even_rows(self) -> Iterator[Numbered]:
        """Each row that is not empty has the first one's width."""
        quoting: Any = csv.QUOTE_NONE if self._quotes_are_text else csv.QUOTE_MINIMAL
        lines = (line for _, line in self._lines())
        reader = csv.reader(
            lines, delimiter=self._separator, quoting=quoting, skipinitialspace=self._is_spaced, strict=True
        )
        number, width = self._first_line, 0
        try:
            for cells in reader:
                width = width or len(cells)
                if filled_count(cells) and (len(cells) < width or filled_count(cells[width:])):
                    raise UsageError(
                        f"{self._path}:{number}: the row has {len(cells)} columns, but the first has {width}; "
                        "mend it, or read whole lines with --format text"
                    )
                yield number, cells[:width]
                number = self._first_line + reader.line_num
        except csv.Error as error:
            raise UsageError(
                f"{self._path}:{number}: {error}; a quote inside a quoted cell is written twice"
            ) from error


def _loosely_split(lines: list[str], separator: str) -> list[Numbered]:
    """Each row with the index of its first line. These lines may end inside a quoted cell."""
    reader, rows, first = csv.reader(lines, delimiter=separator), list[Numbered](), 0
    try:
        for cells in reader:
            rows.append((first, cells))
            first = reader.line_num
    except csv.Error:
        return []
    return rows


def _fitness(lines: list[str], separator: str, options: TableOptions) -> tuple[bool, int]:
    """Whether it splits nearly every row alike, and into how many columns it splits the first."""
    rows = [cells for _, cells in _loosely_split(lines, separator)]
    widths = [len(cells) for cells in rows[first_table_row(rows, options) :] if filled_count(cells)] or [0]
    return widths[0] > 1 and widths.count(widths[0]) >= 0.9 * len(widths), widths[0]
