"""The rows of a CSV or TSV file, whatever its separator and whether or not its quotes are quoting."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from mlmfast.data.files import RECORD_LIMIT, read_lines
from mlmfast.errors import UsageError

SEPARATORS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_SAMPLE_LINES = 200
_DECIMAL_COMMA = re.compile(r"(?<=;)-?\d+,\d+(?=;|$)|^-?\d+,\d+(?=;)")
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')


class Delimited:
    def __init__(self, path: Path, usual: str) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
        self.path, self._skipped = path, 0
        sample = list(islice((line for _, line in read_lines(path) if line.strip()), _SAMPLE_LINES))
        if sample and (hint := re.fullmatch(r"sep=(.)\n?", sample[0])):  # Excel's way to name it
            self.separator, self._skipped = hint.group(1), 1
        else:
            sample = [_DECIMAL_COMMA.sub("0", line) for line in sample]
            self.separator = max([usual, *SEPARATORS], key=lambda separator: _fitness(sample, separator))
        self._unquoted = self.separator == "\t" and self._quotes_are_text()

    def _quotes_are_text(self) -> bool:
        """So in most TSV files: every line is one row, and some cell starts with a quote that does not enclose it."""
        width, stray = 0, 0
        for number, line in read_lines(self.path):
            if line.strip():
                cells = line.removesuffix("\n").split("\t")
                width = width or len(cells)
                if len(cells) < width or any(map(str.strip, cells[width:])):
                    return False
                if any(cell.startswith('"') and not _QUOTED.fullmatch(cell) for cell in cells):
                    stray = stray or number
        if stray and width == 1:
            raise UsageError(f"{self.path}:{stray}: the quote may be text or span lines; give --format text or csv")
        return stray > 0

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not blank, with the number of its first line. All have the first row's width."""
        lines = (line for _, line in read_lines(self.path))
        reader = csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_NONE if self._unquoted else csv.QUOTE_MINIMAL,
            strict=True,
        )
        number, width, skipped = 1, None, self._skipped
        try:
            for cells in reader:
                if skipped and cells:
                    skipped = 0
                elif any(map(str.strip, cells)) or (cells == [""] and width == 1):  # That is "", an empty text.
                    width = width or len(cells)
                    if len(cells) < width or any(map(str.strip, cells[width:])):
                        raise UsageError(
                            f"{self.path}:{number}: the row has {len(cells)} columns, but the first has {width}; "
                            "mend it, or read whole lines with --format text"
                        )
                    yield number, cells[:width]
                number = reader.line_num + 1
        except csv.Error as error:
            raise UsageError(f"{self.path}:{number}: {error}; a quote inside a quoted cell is written twice") from error


def _fitness(sample: list[str], separator: str) -> tuple[bool, int]:
    """Whether it splits nearly every row alike, and into how many columns it splits the first."""
    try:
        widths = [len(cells) for cells in csv.reader(sample, delimiter=separator)] or [0]
    except csv.Error:
        return False, 0
    return widths[0] > 1 and widths.count(widths[0]) >= 0.9 * len(widths), widths[0]
