"""FASTA files: a `>` line with an id, and then that record's residues on any number of lines."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mlmfast.errors import UsageError
from mlmfast.readers.doubts import ask
from mlmfast.readers.files import RECORD_LIMIT, read_lines
from mlmfast.settings import TableOptions

_NOT_A_RESIDUE = re.compile(r"[^A-Za-z.-]")
_GAP = re.compile(r"[.-]")
_STOP = "*"
Line = tuple[int, str]  # with its number


class Protein(NamedTuple):
    line: int  # of its header
    id: str
    residues: str  # in upper case


def read_proteins(path: Path, options: TableOptions) -> Iterator[Protein]:
    for header, lines in _records(path, options.encoding):
        protein = _protein(path, header, lines)
        if options.gaps is None and (gap := _GAP.search(protein.residues)):
            doubt = f"{protein.id!r} holds {gap.group()!r}, as an alignment does, which a model can read or not"
            ask(f"{path}:{protein.line}", doubt, "give --gaps to keep such gaps as tokens, or --no-gaps to drop them")
        yield protein._replace(residues=_GAP.sub("", protein.residues)) if options.gaps is False else protein


def _filled_lines(path: Path, encoding: str | None) -> Iterator[Line]:
    for number, line in read_lines(path, encoding):
        text = line.strip()
        if text and not text.startswith(";"):
            yield number, text


def _records(path: Path, encoding: str | None) -> Iterator[tuple[Line, list[Line]]]:
    """Each header, and the lines under it."""
    header: Line | None = None
    lines: list[Line] = []
    size = 0
    for number, text in _filled_lines(path, encoding):
        if text.startswith(">"):
            if header is not None:
                yield header, lines
            header, lines, size = (number, text), [], 0
        elif header is None:
            raise UsageError(f"{path}:{number}: text comes before the first header; a record starts with '>' and an id")
        else:
            lines.append((number, text))
            size += len(text)
            if size > RECORD_LIMIT:
                raise UsageError(f"{path}:{header[0]}: the record is past the limit of {RECORD_LIMIT:,} characters")
    if header is not None:
        yield header, lines


def _protein(path: Path, header: Line, lines: list[Line]) -> Protein:
    start, title = header
    words = title.removeprefix(">").split()
    if not words:
        raise UsageError(f"{path}:{start}: the header has no id; write one after '>'")
    pieces = []
    for number, text in lines:
        piece = "".join(text.split())
        if number == lines[-1][0]:
            piece = piece.removesuffix(_STOP)
        if bad := _NOT_A_RESIDUE.search(piece):
            raise UsageError(f"{path}:{number}: in the record {words[0]!r}, {_fault(bad.group())}")
        pieces.append(piece.upper())
    if not any(pieces):
        raise UsageError(f"{path}:{start}: the record {words[0]!r} has no residues; fill it in, or remove it")
    return Protein(start, words[0], "".join(pieces))


def _fault(character: str) -> str:
    if character == _STOP:
        return "a stop (*) comes before the end; end the record there, or write X for it"
    if character == ">":
        return "'>' is inside a line; start each header on a line of its own"
    return f"{character!r} is not a residue; a sequence holds only letters"
