"""A pre-training corpus as a stream of passages: the lines of its documents."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from mlmfast.errors import UsageError
from mlmfast.readers.columns import Wanted, choose_columns
from mlmfast.readers.conll import read_sentences
from mlmfast.readers.disguises import check_content
from mlmfast.readers.fasta import read_proteins
from mlmfast.readers.files import read_lines
from mlmfast.readers.formats import format_of
from mlmfast.readers.inputs import Input, open_table
from mlmfast.readers.tables import Table, cell_text
from mlmfast.readers.values import is_missing
from mlmfast.settings import Format, TableOptions
from mlmfast.text.residues import spelled

_TITLE = re.compile(r"= [^=].* =")  # as in WikiText, where `= = Section = =` stays inside its article
_log = logging.getLogger("mlmfast")


class Passage(NamedTuple):
    content: str | list[int]  # text, or ready-made token ids
    starts_document: bool
    place: str
    is_protein: bool = False

    def as_stored(self, backend: Tokenizer | None) -> str:
        """Its text; ready-made ids have none. A line inside a document follows a space, which byte-level BPE keeps."""
        if not isinstance(self.content, str):
            return ""
        text = spelled(self.content, backend) if self.is_protein else self.content
        return text if self.starts_document else f" {text}"


def read_passages(given: Input, options: TableOptions, of_proteins: bool = False) -> Iterator[Passage]:
    """With `of_proteins`, any text is read as FASTA's is."""
    passages = _passages(given, options)
    return (passage._replace(is_protein=True) for passage in passages) if of_proteins else passages


def _passages(given: Input, options: TableOptions) -> Iterator[Passage]:
    if isinstance(given, Table):
        yield from _from_table(open_table(given, options), options)
        return
    match format_of(given, options.format):
        case Format.TEXT:
            check_content(given, options)
            yield from _from_text(given, options.encoding)
        case Format.FASTA:
            for protein in read_proteins(given, options):
                yield Passage(protein.residues, True, f"{given}:{protein.line}", is_protein=True)
        case Format.CONLL | Format.CONLLU:
            for sentence in read_sentences(given, options, tagged=False):
                text = sentence.text or " ".join(sentence.words)
                yield Passage(text, sentence.starts_document, f"{given}:{sentence.lines[0]}")
        case _:
            yield from _from_table(open_table(given, options), options)


def _from_text(path: Path, encoding: str | None) -> Iterator[Passage]:
    """Blank lines separate documents, unless the file starts with a title. Then titles do."""
    titled, after_blank = None, True
    for number, line in read_lines(path, encoding):
        if text := line.strip():
            is_title = _TITLE.fullmatch(text) is not None
            titled = is_title if titled is None else titled
            yield Passage(text, after_blank and (is_title or not titled), f"{path}:{number}")
        after_blank = not text


def _from_table(table: Table, options: TableOptions) -> Iterator[Passage]:
    """Each row is a document."""
    if not table.sample:
        return
    first_missing, missing = None, 0
    for place, (value,) in table.rows([choose_columns(table, options, Wanted.TEXT).text]):
        if is_missing(value):
            first_missing, missing = first_missing or place, missing + 1
        elif isinstance(value, list):
            if any(type(item) is not int for item in value):
                raise UsageError(f"{place}: the list is not of token ids; choose --text-column")
            yield Passage(value, True, place)
        else:
            lines = filter(None, map(str.strip, cell_text(place, value).splitlines()))
            yield from (Passage(line, index == 0, place) for index, line in enumerate(lines))
    if missing:
        _log.warning("%s: the text is missing; %d such row(s) skipped", first_missing, missing)
