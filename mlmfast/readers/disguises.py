"""A text file whose content plainly belongs to another format than its name says."""

import csv
import json
import re
from itertools import islice
from pathlib import Path

from mlmfast.readers.conll import holds_tagged_words
from mlmfast.readers.doubts import ask
from mlmfast.readers.files import read_lines
from mlmfast.readers.formats import format_of
from mlmfast.readers.header import recognised_count
from mlmfast.readers.values import are_labels, are_short
from mlmfast.settings import Format, TableOptions

_SAMPLE_LINES, _FEWEST_ROWS = 50, 3
_MARKUP = re.compile(r"<(!doctype html|html[ >]|\?xml )", re.IGNORECASE)
_JSON_ARRAY = re.compile(r'\[\s*\{\s*"[^"]*"\s*:')
_RESIDUES = re.compile(r"[A-Za-z.-]+\*?")
_CONLLU_TABS = 9


def check_content(path: Path, options: TableOptions, may_be_tagged: bool = False) -> None:
    """`may_be_tagged` says that the caller reads a word on each line as such."""
    named = format_of(path, options.format)
    if options.format is not None or named not in (Format.TEXT, Format.CSV, Format.TSV):
        return
    filled = (line.strip() for _, line in read_lines(path, options.encoding) if not line.isspace())
    if not (lines := list(islice(filled, _SAMPLE_LINES))):
        return
    if _MARKUP.match(lines[0]):
        ask(path, f"it looks like HTML or XML, but is named as {named}", f"extract its text, or give --format {named}")
    found = Format.JSONL if _are_json(lines) else Format.FASTA if _are_fasta(lines) else None
    if found is None and named is Format.TEXT and not may_be_tagged:
        found = _with_columns(path, lines, options)
    if found is not None:
        ask(path, f"it looks like {found}, but is named as {named}", f"give --format {found} or --format {named}")


def _are_json(lines: list[str]) -> bool:
    if _JSON_ARRAY.match(" ".join(lines[:3])):
        return True
    try:
        return all(isinstance(json.loads(line), dict) for line in lines[:3])
    except (ValueError, RecursionError):
        return False


def _are_fasta(lines: list[str]) -> bool:
    """A quoted email starts as FASTA does, but its lines have spaces."""
    residues = [line for line in lines if not line.startswith((">", ";"))]
    return lines[0].startswith(">") and bool(residues) and all(map(_RESIDUES.fullmatch, residues))


def _with_columns(path: Path, lines: list[str], options: TableOptions) -> Format | None:
    rows = [line for line in lines if not line.startswith("#")]
    if len(rows) < 2:
        return None
    if all(row.count("\t") == _CONLLU_TABS and row[0].isdecimal() for row in rows):
        return Format.CONLLU
    if len(rows) >= _FEWEST_ROWS and holds_tagged_words(path, options.encoding, ()):
        return Format.CONLL
    for separator in "\t,;|":
        if _are_a_table(rows, separator, options):
            return Format.TSV if separator == "\t" else Format.CSV
    return None


def _are_a_table(lines: list[str], separator: str, options: TableOptions) -> bool:
    """Prose has commas too, so a header or a column of labels must bear them out."""
    try:
        rows = list(csv.reader(lines, delimiter=separator))
    except csv.Error:
        return False
    if len(rows[0]) < 2:
        return False
    if recognised_count(rows[0], options) and are_short(rows[0]) and len(rows[-1]) > 1:
        return True
    if len(rows) < _FEWEST_ROWS or any(len(cells) != len(rows[0]) for cells in rows):
        return False
    is_spaced = any(cell.startswith(" ") for cells in rows for cell in cells)
    return separator == "\t" or (not is_spaced and any(map(are_labels, zip(*rows, strict=True))))
