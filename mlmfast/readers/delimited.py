"""A CSV or TSV file, whatever its separator and whether or not its quotes are quoting."""

import csv
import functools
import re
from collections.abc import Iterator
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

from mlmfast.errors import UsageError
from mlmfast.readers.doubts import ask
from mlmfast.readers.files import RECORD_LIMIT, read_lines, unchanged_lines
from mlmfast.readers.grids import GridTable, Numbered
from mlmfast.readers.header import Cells, filled_count, first_table_row, recognised_count
from mlmfast.readers.own_answers import holds_answers
from mlmfast.readers.tables import SAMPLE_ROWS
from mlmfast.settings import TableOptions

_SEPARATORS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_DECIMAL_COMMA = re.compile(r"(?<=[;\t])-?[\d.]++,\d++(?=[;\t]|$)|^-?[\d.]++,\d++(?=[;\t])")
_QUOTED = re.compile(r'"[^"]*+(?:""[^"]*+)*+"')
_TOO_MANY_FOR_STRAYS = 5  # lines in which a cell starts with a quote


class DelimitedTable(GridTable):
    def __init__(self, path: Path, usual_separator: str, options: TableOptions) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
        self._path, self._encoding, self._quoting = path, options.encoding, options.quoting
        lines = list(islice(dropwhile(lambda numbered: numbered[1].isspace(), self._lines()), SAMPLE_ROWS))
        if lines and (hint := re.fullmatch(r"sep=(.)\n?", lines[0][1])):  # Excel's way to name it
            self._separator = hint.group(1)
            self._first_line = lines.pop(0)[0] + 1
        else:
            sample = [_DECIMAL_COMMA.sub("0", line) for _, line in lines]
            candidates = dict.fromkeys([usual_separator, *_SEPARATORS])
            self._separator = max(candidates, key=lambda separator: _fitness(sample, separator, options))
        rows = _loosely_split([line for _, line in lines], self._separator)
        self._find_start([(lines[index][0], cells) for index, cells in rows], options)
        self._is_spaced = self._has_spaces_after_separators(lines)
        if options.quoting is None:
            self._quotes_are_text = self._separator == "\t" and self._has_stray_quotes()
        else:
            self._quotes_are_text = not options.quoting
        super().__init__(f"split at {_SEPARATORS.get(self._separator, repr(self._separator))}", options)
        self.is_split_at_semicolons = self._separator == ";"

    def _check_not_swallowed(self, number: int, cells: Cells) -> None:
        """Two stray quotes make one cell of all the rows between them."""
        for cell in cells:
            if (breaks := cell.count("\n")) and self._may_be_rows(cell, breaks, len(cells)):
                ask(
                    f"{self._path}:{number}",
                    f"the quotes here and on line {number + breaks} may enclose one cell, or be text in separate rows",
                    "give --quoting or --no-quoting",
                )

    def _may_be_rows(self, cell: str, breaks: int, width: int) -> bool:
        """In prose, unlike most tables, a comma has a space after it, and only a greeting ends in one."""
        separators = cell.count(self._separator)
        as_in_prose = cell.count(f"{self._separator} ") + (cell.count(f"{self._separator}\n") if breaks < 3 else 0)
        is_prose = width > 1 and not self._is_spaced and as_in_prose == separators
        return separators >= breaks * (width - 1) and not is_prose and not self._is_by_a_csv_writer

    @functools.cached_property
    def _is_by_a_csv_writer(self) -> bool:
        """Which leaves no stray quote. It shows in a quoted header, or in other cells that needed their quotes."""
        before = rf"(?:^|(?<={re.escape(self._separator)})) ?"
        opening, whole = (
            re.compile(f'{before}"'),
            re.compile(rf"{before}({_QUOTED.pattern})(?={re.escape(self._separator)}|$)"),
        )
        lines = list(islice(((at, line) for at, line in self._lines() if opening.search(line)), _TOO_MANY_FOR_STRAYS))
        cells = [(at, cell[1:-1]) for at, line in lines for cell in whole.findall(line)]
        are_needed = (at == self._first_line or self._separator in cell or '""' in cell for at, cell in cells)
        return len(lines) == _TOO_MANY_FOR_STRAYS or any(are_needed)

    @property
    def shortens_line_ends(self) -> bool:
        rows = csv.reader(unchanged_lines(self._path, self._encoding), delimiter=self._separator)
        return any("\r\n" in cell for cells in rows for cell in cells)

    def _lines(self) -> Iterator[tuple[int, str]]:
        return dropwhile(lambda numbered: numbered[0] < self._first_line, read_lines(self._path, self._encoding))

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
            raise UsageError(
                f"{self._path}:{stray}: the quote may be text or span lines; give --quoting or --no-quoting"
            )
        return stray > 0

    def _even_rows(self) -> Iterator[Numbered]:
        quoting: Any = csv.QUOTE_NONE if self._quotes_are_text else csv.QUOTE_MINIMAL
        lines = (line for _, line in self._lines())
        reader = csv.reader(
            lines, delimiter=self._separator, quoting=quoting, skipinitialspace=self._is_spaced, strict=True
        )
        number, width, is_settled = self._first_line, 0, self._quoting is not None
        try:
            for cells in reader:
                is_settled = is_settled or (not width and holds_answers(cells))
                width = width or len(cells)
                if filled_count(cells) and (len(cells) < width or filled_count(cells[width:])):
                    raise UsageError(
                        f"{self._path}:{number}: the row has {len(cells)} columns, but the first has {width}; "
                        "mend it, or read whole lines with --format text"
                    )
                if not is_settled and self._first_line + reader.line_num > number + 1:
                    self._check_not_swallowed(number, cells[:width])
                yield number, cells[:width]
                number = self._first_line + reader.line_num
        except csv.Error as error:
            raise UsageError(
                f"{self._path}:{number}: {error}; write a quote inside a quoted cell twice, or give --no-quoting"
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


def _fitness(lines: list[str], separator: str, options: TableOptions) -> tuple[bool, bool, int]:
    """Whether it splits nearly every row alike, whether it finds known names in the first, and how many columns."""
    rows = [cells for _, cells in _loosely_split(lines, separator)]
    rows = [cells for cells in rows[first_table_row(rows, options) :] if filled_count(cells)] or [[]]
    width = len(rows[0])
    is_even = width > 1 and sum(len(cells) == width for cells in rows) >= 0.9 * len(rows)
    return is_even, is_even and recognised_count(rows[0], options) > 0, width
