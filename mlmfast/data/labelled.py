"""Reading texts, pairs and tagged sentences, with their labels where a task needs them."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from mlmfast.data.backends import spelled
from mlmfast.data.columns import Wanted, choose_columns
from mlmfast.data.conll import read_sentences
from mlmfast.data.fasta import read_proteins, warn_if_fasta
from mlmfast.data.files import SURROGATE, format_of, read_lines
from mlmfast.data.tables import Table, as_number
from mlmfast.errors import UsageError
from mlmfast.settings import Format, TableOptions, Task

_log = logging.getLogger("mlmfast")


class Record(NamedTuple):
    place: str  # its file and line
    text: str
    pair: str | None = None
    words: list[str] | None = None  # where the file gives them; `text` then joins them with spaces
    label: Any = None  # a name, a number, or a name for each word
    id: str | None = None
    is_protein: bool = False

    def spelled_for(self, backend: Tokenizer | None) -> "Record":
        return self._replace(text=spelled(self.text, backend)) if self.is_protein else self


def read_records(files: list[Path], options: TableOptions, task: Task | None, labelled: bool) -> Iterator[Record]:
    """Without a task, single texts. Blank lines of a text file are texts too."""
    is_fasta = [format_of(path, options.format) is Format.FASTA for path in files]
    if any(is_fasta) and labelled:
        raise UsageError(f"{files[is_fasta.index(True)]}: FASTA holds no labels; give a table of sequences and labels")
    if any(is_fasta) and not all(is_fasta):
        raise UsageError(f"{files[is_fasta.index(False)]}: it has no ids, unlike the FASTA files; give it on its own")
    paired = None
    for record in _records(files, options, task, labelled):
        if paired not in (None, record.pair is not None):
            raise UsageError(f"{record.place}: some files hold pairs and some single texts; give --pair-column")
        paired = record.pair is not None
        yield record


def _records(files: list[Path], options: TableOptions, task: Task | None, labelled: bool) -> Iterator[Record]:
    for path in files:
        format = format_of(path, options.format)
        if format is Format.TEXT and options.format is None:
            warn_if_fasta(path)
        if "id" in options.given_columns and format in (Format.FASTA, Format.CONLL, Format.CONLLU):
            raise UsageError(f"{path}: --id-column is for tables, and this is {format}")
        if format is Format.FASTA:
            for protein in read_proteins(path):
                yield Record(f"{path}:{protein.line}", protein.residues, id=protein.id, is_protein=True)
        elif _has_a_word_a_line(path, options, task, labelled):
            if labelled and task is not Task.TAG:
                raise UsageError(f"{path}: it has a label for each word, which suits --task tag alone")
            for own in read_sentences(path, options, labelled):
                yield Record(f"{path}:{own.line}", " ".join(own.words), None, own.words, own.tags if labelled else None)
        else:
            yield from _from_table(Table(path, options), options, task, labelled)


def labelled_records(files: list[Path], options: TableOptions, task: Task) -> list[Record]:
    records = [own for own in read_records(files, options, task, labelled=True) if own.words != []]
    if not records:
        raise UsageError(f"{files[0]}: holds no labelled text")
    if empty := [own.place for own in records if not own.text.strip() or own.pair == ""]:
        _log.warning("%s: a text is empty, as in %d row(s) in all; they are used as they are", empty[0], len(empty))
    return records


def _has_a_word_a_line(path: Path, options: TableOptions, task: Task | None, labelled: bool) -> bool:
    """Tagged files are often named .txt or .tsv. Such a .tsv has no space inside a cell."""
    format = format_of(path, options.format)
    if task is Task.TAG and options.format is None and format is Format.TSV and "id" not in options.given_columns:
        cells = (own.strip() for _, line in read_lines(path) if not line.startswith("#") for own in line.split("\t"))
        return not any(" " in cell for cell in cells)
    return format in (Format.CONLL, Format.CONLLU) or (task is Task.TAG and labelled and format is Format.TEXT)


def _from_table(table: Table, options: TableOptions, task: Task | None, labelled: bool) -> Iterator[Record]:
    if not table.sample:
        return
    wanted = Wanted.LABELLED if labelled else Wanted.TEXTS if task in (Task.CLASSIFY, Task.REGRESS) else Wanted.TEXT
    columns = choose_columns(table, options, wanted)._asdict()
    used = {role: index for role, index in columns.items() if index is not None}
    if task is Task.TAG and labelled:
        _check_tag_cells(table, table.sample[used["label"]])
    for number, values in table.rows(list(used.values())):
        row, place = dict(zip(used, values, strict=True)), f"{table.path}:{number}"
        name = _id(place, row["id"]) if "id" in row else None
        if task is Task.TAG and (labelled or isinstance(row["text"], list)):
            words = [table.text(number, own) for own in _items(row["text"])]
            tags = [_name(place, own) for own in _items(row["label"])] if labelled else None
            if tags is not None and len(tags) != len(words):
                raise UsageError(f"{place}: {len(words)} words have {len(tags)} tags; a word on each line is CoNLL")
            yield Record(place, " ".join(words), None, words, tags, name)
            continue
        label = None
        if labelled:
            label = _score(place, row["label"], table) if task is Task.REGRESS else _name(place, row["label"])
        pair = table.text(number, row["pair"]) if "pair" in row else None
        yield Record(place, table.text(number, row["text"]), pair, None, label, name)


def _id(place: str, value: Any) -> str:
    if isinstance(value, list | dict | bytes):
        raise UsageError(f"{place}: the id is a {type(value).__name__}; choose another --id-column")
    if value is None or not str(value).strip():
        raise UsageError(f"{place}: the id is empty; fill it in, or choose another --id-column")
    if bad := SURROGATE.search(str(value)):
        raise UsageError(f"{place}: {bad.group()!r} is not a character")
    return str(value)


def _check_tag_cells(table: Table, cells: Sequence[Any]) -> None:
    if any(isinstance(own, str) and re.fullmatch(r"\[.*]", own.strip(), re.DOTALL) for own in cells):
        raise UsageError(f"{table.path}: its tags are lists written as text; save the table as JSON Lines or Parquet")
    if len(cells) > 1 and all(len(_items(own)) <= 1 for own in cells):
        raise UsageError(
            f"{table.path}: each row has one word; save it as CoNLL, with a blank line after each sentence"
        )


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else ("" if value is None else str(value)).split()


def _name(place: str, value: Any) -> str:
    """1, 1.0 and "1.0" are one class."""
    if isinstance(value, list | dict):
        raise UsageError(f"{place}: the label is a {type(value).__name__}; choose --label-column, or --task tag")
    name = "" if value is None else str(value).strip()
    if not name:
        raise UsageError(f"{place}: the label is empty; fill it in, or choose --label-column")
    whole, _, fraction = name.partition(".")
    return whole if fraction and not fraction.strip("0") and whole.lstrip("-").isdecimal() else name


def _score(place: str, value: Any, table: Table) -> float:
    number = as_number(value.replace(",", ".") if table.has_decimal_commas else value)
    if number is None:
        raise UsageError(f"{place}: the label {value!r} is not a number; choose --label-column, or --task classify")
    return number
