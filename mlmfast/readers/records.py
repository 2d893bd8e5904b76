"""Texts, pairs and sentences to give answers for: one record for each row, whatever it holds."""

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from mlmfast.errors import UsageError
from mlmfast.readers.columns import Columns, Wanted, choose_columns, find_column
from mlmfast.readers.conll import Sentence, holds_tagged_words, read_sentences
from mlmfast.readers.doubts import reads_as_before
from mlmfast.readers.fasta import read_proteins
from mlmfast.readers.files import read_lines
from mlmfast.readers.inert import inert_label
from mlmfast.readers.inputs import Input, file_format, open_table
from mlmfast.readers.names import TAGS_NAMES, WORDS_NAMES, plain_name
from mlmfast.readers.tables import Table, TextTable, cell_text, only_characters
from mlmfast.readers.values import as_list, is_blank, is_missing
from mlmfast.settings import Format, TableOptions, Task
from mlmfast.text.residues import spelled
from mlmfast.text.tokens import Framer

_log = logging.getLogger("mlmfast")


class Record(NamedTuple):
    place: str  # its file and line
    text: str
    pair: str | None = None
    words: list[str] | None = None  # where the input gives them; `text` then has them with spaces between
    label: Any = None  # a name, a number, a list of names, or a name for each word
    id: str | None = None
    is_protein: bool = False
    word_lines: list[int] | None = None  # where each word has a line of its own
    word_spans: list[tuple[int, int]] | None = None  # where the words were found in `text`, which stays as it was
    lacks_text: bool = False
    span: tuple[int, int] | None = None  # of a passage, in its document

    def spelled_for(self, framer: Framer, keeps_apart: bool = False) -> "Record":
        """A model of proteins reads any sequence as it reads FASTA's. A tagger `keeps_apart` the residues itself."""
        if self.lacks_text or not (self.is_protein or framer.reads_residues):
            return self
        if self.words is not None:
            in_upper_case = self._replace(text=self.text.upper(), words=[word.upper() for word in self.words])
            has_special_tokens = "<" in self.text
            return in_upper_case if self.text.isascii() and not has_special_tokens else self
        backend = None if keeps_apart else framer.backend
        return self._replace(text=spelled(self.text, backend), pair=self.pair and spelled(self.pair, backend))

    def place_of(self, word: int) -> str:
        return self.place if self.word_lines is None else f"{self.place.rpartition(':')[0]}:{self.word_lines[word]}"


def read_records(
    inputs: Sequence[Input], options: TableOptions, task: Task | None, known_tags: Collection[str] = ()
) -> Iterator[Record]:
    """Without a task, single texts. Blank lines of a text file are texts too."""
    is_fasta = [file_format(given, options) is Format.FASTA for given in inputs]
    if any(is_fasta) and not all(is_fasta):
        raise UsageError(f"{inputs[is_fasta.index(False)]}: it has no ids, unlike the FASTA files; give it on its own")
    return of_one_kind(record for given in inputs for record in _records(given, options, task, known_tags))


def check_ids_fit_a_table(inputs: Sequence[Input], options: TableOptions, other_format: str) -> None:
    """Before any work is done. An id that was changed could not be joined on."""
    for place, name in (own for given in inputs for own in _ids(given, options)):
        check_id_fits_a_table(place, name, other_format)


def check_id_fits_a_table(place: str, name: str, other_format: str) -> None:
    if inert_label(name) != name and not name.startswith("'"):
        raise UsageError(
            f"{place}: a spreadsheet would run the id {name!r} as a formula, and a table cannot prevent that "
            f"without changing it; give an --output that ends in {other_format}"
        )


def _ids(given: Input, options: TableOptions) -> Iterator[tuple[str, str]]:
    format, wanted = file_format(given, options), options.given_columns.get("id")
    if isinstance(given, Path) and format is Format.FASTA:
        yield from ((f"{given}:{protein.line}", protein.id) for protein in read_proteins(given, options))
    elif wanted is not None and format not in (Format.CONLL, Format.CONLLU):
        table = open_table(given, options)
        if table.sample:
            column = find_column(table.top, table.names, table.width, "--id-column", wanted)
            yield from ((place, _id(place, value, may_be_empty=True)) for place, (value,) in table.rows([column]))


def of_one_kind(records: Iterable[Record]) -> Iterator[Record]:
    are_pairs = None
    for record in records:
        if are_pairs not in (None, record.pair is not None):
            raise UsageError(f"{record.place}: some files hold pairs and some single texts; give --pair-column")
        are_pairs = record.pair is not None
        yield record


def _records(given: Input, options: TableOptions, task: Task | None, known_tags: Collection[str]) -> Iterator[Record]:
    if isinstance(given, Table):
        return _from_table(open_table(given, options), options, task)
    format = file_format(given, options)
    if "id" in options.given_columns and format in (Format.FASTA, Format.CONLL, Format.CONLLU):
        raise UsageError(f"{given}: --id-column is for tables, and this is {format}")
    if format is Format.FASTA:
        proteins = read_proteins(given, options)
        return (Record(f"{given}:{line}", residues, id=name, is_protein=True) for line, name, residues in proteins)
    is_named_as_text = format is Format.TEXT and options.format is None
    if has_a_word_a_line(given, options, task) or (
        is_named_as_text and task is Task.TAG and holds_tagged_words(given, options.encoding, known_tags)
    ):
        return (sentence_record(given, sentence) for sentence in read_sentences(given, options, tagged=False))
    return _from_table(open_table(given, options), options, task)


def has_a_word_a_line(path: Path, options: TableOptions, task: Task | None) -> bool:
    """Tagged files are often named .tsv. Such a one has no space inside a cell.

    Nor has a table of proteins or of Chinese, but only the tagged file has blank lines between its sentences.
    """
    format = file_format(path, options)
    if task is not Task.TAG or options.format is not None or format is not Format.TSV or "id" in options.given_columns:
        return format in (Format.CONLL, Format.CONLLU)
    rows = (line.split("\t") for _, line in read_lines(path, options.encoding))
    runs = 0  # of rows that are not blank
    for is_filled, run in groupby(rows, key=lambda cells: any(cell.strip() for cell in cells)):
        runs += is_filled
        if any(" " in cell.strip() for cells in run if not cells[0].startswith("#") for cell in cells):
            return False
    return runs > 1 or reads_as_before() or holds_tagged_words(path, options.encoding, ())


def sentence_record(path: Path, sentence: Sentence) -> Record:
    text, tags = " ".join(sentence.words), sentence.tags or None
    return Record(f"{path}:{sentence.lines[0]}", text, words=sentence.words, label=tags, word_lines=sentence.lines)


def _from_table(table: Table, options: TableOptions, task: Task | None) -> Iterator[Record]:
    if not table.sample:
        return
    columns = choose_columns(table, options, Wanted.TEXT if task in (None, Task.TAG) else Wanted.TEXTS)
    as_words = task is Task.TAG and _holds_words(table, columns.text)
    are_lists = as_words and any(map(as_list, table.sample[columns.text]))
    first_lacking, lacking = None, 0
    for record, _ in table_records(table, columns, as_words):
        if as_words and not are_lists and len(record.words or ()) == 1:
            record = record._replace(words=None)  # Without a space, nothing says that it is split.
        if record.lacks_text:
            first_lacking, lacking = first_lacking or record.place, lacking + 1
        yield record
    if lacking and not isinstance(table, TextTable):
        message = "%s: the text is missing, as in %d row(s) in all; each still has its row in the output"
        _log.warning(message, first_lacking, lacking)


def _holds_words(table: Table, column: int) -> bool:
    """Whether a tagger's input is already split into words, as it was for training."""
    names = list(map(plain_name, table.names or []))
    is_beside_tags = not {"tags", *TAGS_NAMES}.isdisjoint(names) and set(WORDS_NAMES).isdisjoint(names)
    is_named = bool(names) and (names[column] in WORDS_NAMES or is_beside_tags)
    return is_named or any(as_list(value) for value in table.sample[column])


def table_records(table: Table, columns: Columns, as_words: bool) -> Iterator[tuple[Record, list[Any]]]:
    """Each row's record, and the cells of its label columns."""
    roles = {"text": columns.text, "pair": columns.pair, "id": columns.id}
    used = {role: column for role, column in roles.items() if column is not None}
    is_absent = is_blank if isinstance(table, TextTable) else is_missing
    for place, values in table.rows([*used.values(), *columns.labels]):
        cells = dict(zip(used, values, strict=False))
        text, words = _text_and_words(place, cells["text"]) if as_words else (cell_text(place, cells["text"]), None)
        pair = cell_text(place, cells["pair"]) if "pair" in cells else None
        name = _id(place, cells["id"], may_be_empty=is_blank(text)) if "id" in cells else None
        lacks_text = is_absent(text) or (pair is not None and is_absent(pair))
        yield Record(place, text, pair, words, id=name, lacks_text=lacks_text), values[len(used) :]


def _text_and_words(place: str, value: Any) -> tuple[str, list[str]]:
    if (items := as_list(value)) is None:
        text = cell_text(place, value)
        return text, text.split()
    words = [cell_text(place, item) for item in items]
    return " ".join(words), words


def _id(place: str, value: Any, may_be_empty: bool) -> str:
    if isinstance(value, list | dict | bytes):
        raise UsageError(f"{place}: the id is a {type(value).__name__}; choose another --id-column")
    if is_blank(value) and not may_be_empty:
        raise UsageError(f"{place}: the id is empty; fill it in, or choose another --id-column")
    return "" if is_blank(value) else only_characters(place, getattr(value, "spelling", None) or str(value))
