"""One sheet of an Excel or OpenDocument workbook, as the table that its CSV file would be."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlmfast.errors import UsageError, first_line
from mlmfast.readers.grids import GridTable, Numbered
from mlmfast.readers.header import filled_count, recognised_count
from mlmfast.readers.inert import some_of
from mlmfast.readers.names import plain_name
from mlmfast.readers.tables import SAMPLE_ROWS
from mlmfast.settings import TableOptions

_MOST_LINES_OF_NOTES = 20


class WorkbookTable(GridTable):
    def __init__(self, path: Path, options: TableOptions) -> None:
        from python_calamine import CalamineError, CalamineWorkbook

        self._path = path
        try:
            with path.open("rb") as file:
                sheet = _chosen_sheet(path, CalamineWorkbook.from_filelike(file), options)
                self._rows = _rows_of(sheet)
        except CalamineError as error:
            raise UsageError(
                f"{path}: it could not be read as a workbook ({first_line(error)}); save it again, without a password"
            ) from error
        self._find_start(self._rows[:SAMPLE_ROWS], options)
        super().__init__(f"the sheet {sheet.name!r}", options)

    def _even_rows(self) -> Iterator[Numbered]:
        return (row for row in self._rows if row[0] >= self._first_line)


def _chosen_sheet(path: Path, book: Any, options: TableOptions) -> Any:
    """The one that is named, or else the only one that is not hidden, empty or a few lines of notes."""
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if (given := options.sheet) is not None:
        names = [sheet.name for sheet in sheets]
        by_number = {str(number): name for number, name in enumerate(names, 1)}
        name = (by_number | {plain_name(name): name for name in names}).get(plain_name(given))
        if name is None:
            raise UsageError(f"{path}: --sheet {given!r} matches no sheet; they are {some_of(list(map(repr, names)))}")
        return book.get_sheet_by_name(name)
    shown = (book.get_sheet_by_name(sheet.name) for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible)
    filled = [sheet for sheet in shown if sheet.height]
    if not filled:
        raise UsageError(f"{path}: no sheet that is shown holds anything")
    tables = [sheet for sheet in filled if _has_known_names(sheet, options)]
    if len(tables) == 1 and all(sheet is tables[0] or _holds_only_notes(sheet) for sheet in filled):
        return tables[0]
    if len(filled) > 1:
        listed = some_of([repr(sheet.name) for sheet in filled])
        raise UsageError(f"{path}: the data could be on any of the sheets {listed}; give --sheet")
    return filled[0]


def _has_known_names(sheet: Any, options: TableOptions) -> bool:
    rows = (list(map(_text, values)) for values in sheet.to_python(nrows=_MOST_LINES_OF_NOTES))
    return any(recognised_count(cells, options) for cells in rows)


def _holds_only_notes(sheet: Any) -> bool:
    return bool(sheet.width == 1 and sheet.height <= _MOST_LINES_OF_NOTES)


def _rows_of(sheet: Any) -> list[Numbered]:
    """A cell that is merged over several rows belongs to each of them."""
    rows = [list(map(_text, values)) for values in sheet.to_python()]
    top, left = sheet.start or (0, 0)
    for (first_row, column), (last_row, _) in sheet.merged_cell_ranges or ():
        if first_row >= top and 0 <= column - left < sheet.width:
            for cells in rows[first_row - top + 1 : last_row - top + 1]:
                cells[column - left] = rows[first_row - top][column - left]
    blank = [] if sheet.width == 1 else [""] * sheet.width  # as a CSV reader has it
    return [(number, cells if filled_count(cells) else blank) for number, cells in enumerate(rows, top + 1)]


def _text(value: Any) -> str:
    """A workbook has no whole numbers, so the id 7 is stored as 7.0."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).replace("\r\n", "\n")
