"""A pre-training corpus as a stream of passages: the lines of its documents."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from mlmfast.data.backends import spelled
from mlmfast.data.columns import Wanted, choose_columns
from mlmfast.data.conll import read_sentences
from mlmfast.data.fasta import read_proteins, warn_if_fasta
from mlmfast.data.files import format_of, read_lines
from mlmfast.data.tables import Table
from mlmfast.errors import UsageError
from mlmfast.settings import Format, TableOptions

_TITLE = re.compile(r"= [^=].* =")  # as in WikiText, where `= = Section = =` stays inside its article


class Passage(NamedTuple):
    content: str | list[int]  # text, or ready-made token ids
    starts_document: bool
    place: tuple[Path, int]
    is_protein: bool = False

    def text_for(self, backend: Tokenizer | None) -> str:
        """Ready-made ids have none."""
        if not isinstance(self.content, str):
            return ""
        return spelled(self.content, backend) if self.is_protein else self.content


def read_passages(path: Path, options: TableOptions) -> Iterator[Passage]:
    match format_of(path, options.format):
        case Format.TEXT:
            if options.format is None:
                warn_if_fasta(path)
            yield from _from_text(path)
        case Format.FASTA:
            for protein in read_proteins(path):
                yield Passage(protein.residues, True, (path, protein.line), is_protein=True)
        case Format.CONLL | Format.CONLLU:
            for own in read_sentences(path, options, tagged=False):
                yield Passage(own.text or " ".join(own.words), own.starts_document, (path, own.line))
        case _:
            yield from _from_table(Table(path, options), options)


def _from_text(path: Path) -> Iterator[Passage]:
    """Blank lines separate documents, unless the file starts with a title. Then titles do."""
    titled, after_blank = None, True
    for number, line in read_lines(path):
        if text := line.strip():
            is_title = _TITLE.fullmatch(text) is not None
            titled = is_title if titled is None else titled
            yield Passage(text, after_blank and (is_title or not titled), (path, number))
        after_blank = not text


def _from_table(table: Table, options: TableOptions) -> Iterator[Passage]:
    """Each row is a document."""
    if not table.sample:
        return
    for number, (value,) in table.rows([choose_columns(table, options, Wanted.TEXT).text]):
        if isinstance(value, list):
            if any(type(own) is not int for own in value):
                raise UsageError(f"{table.path}:{number}: the list is not of token ids; choose --text-column")
            yield Passage(value, True, (table.path, number))
        else:
            lines = filter(None, map(str.strip, table.text(number, value).splitlines()))
            yield from (Passage(line, index == 0, (table.path, number)) for index, line in enumerate(lines))
