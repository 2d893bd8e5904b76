"""Where a delimited table starts, and whether its first row names the columns."""

from collections import Counter
from collections.abc import Sequence

from mlmfast.readers.names import LABEL_NAMES, PAIR_NAMES, TEXT_NAMES, plain_name
from mlmfast.readers.values import are_labels, are_numbers, are_short, is_blank, is_missing
from mlmfast.settings import TableOptions

_MOST_TITLE_ROWS = 20
_LONGEST_NAME = 200
Cells = list[str]


def filled_count(cells: Cells) -> int:
    return sum(not is_blank(cell) for cell in cells)


def recognised_count(cells: Cells, options: TableOptions) -> int:
    given = (plain_name(name) for name in options.given_columns.values() if not name.isdecimal())
    known = {*TEXT_NAMES, *PAIR_NAMES, *LABEL_NAMES, *given}
    return len(known.intersection(plain_name(cell) for cell in cells if len(cell) <= _LONGEST_NAME))


def first_table_row(rows: Sequence[Cells], options: TableOptions) -> int:
    """The index of the header, or of the first row of data. Above it are only empty rows and a title."""
    filled = [index for index, cells in enumerate(rows) if filled_count(cells)]
    if not filled:
        return 0
    widths = Counter(len(rows[index]) for index in reversed(filled))  # On a tie, the last row's counts.
    width = widths.most_common(1)[0][0]
    for count, index in enumerate(filled[1:_MOST_TITLE_ROWS], 1):
        cells, above = rows[index], [rows[earlier] for earlier in filled[:count]]
        if len(cells) != width:
            continue
        is_set_apart = index - 1 not in filled
        are_captions = all(len(row) != width or filled_count(row) == 1 < width for row in above)
        names_above = max(recognised_count(row, options) for row in above)
        is_header = options.header is not False and recognised_count(cells, options) > names_above and are_short(cells)
        if is_header and (are_captions or (is_set_apart and not names_above)):
            return index
        are_unsplit = all(len(row) == 1 for row in above)
        if are_captions and not names_above and filled_count(cells) > 1 and (is_set_apart or are_unsplit):
            return index
    return filled[0]


def has_header(rows: Sequence[Cells], options: TableOptions) -> bool | None:
    """None where the rows leave it in doubt."""
    columns = [(top.strip(), [cell.strip() for cell in below]) for top, *below in zip(*rows, strict=True)]
    is_named = recognised_count(rows[0], options) > 0
    if len(rows) > 1 and any(are_numbers([top]) and are_numbers(below) for top, below in columns):
        is_numbered = [top for top, _ in columns] == list(map(str, range(len(columns))))  # as pandas names columns
        return None if is_named or is_numbered else False
    if is_named:
        return True
    if any(top and top in below and are_labels([top, *below]) for top, below in columns):
        return False
    if any(not is_missing(top) and are_numbers(below) for top, below in columns) and are_short(rows[0]):
        return True
    return None
