"""CoNLL and CoNLL-U files: a word on each line, and a blank line after each sentence."""

import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from mlmfast.data.columns import find_column
from mlmfast.data.files import read_lines
from mlmfast.data.tables import LABEL_NAMES, plain_name
from mlmfast.errors import UsageError
from mlmfast.settings import TableOptions

ENTITY_TAG = re.compile(r"O|[BIESLU]-.+")
_CONLLU_NAMES = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_WORD_NAMES = ("word", "words", "token", "tokens", "form")
_INDEX = re.compile(r"\d+([-.]\d+)?")  # A range, or an empty node, is not a word.
_KEYED_COMMENT = re.compile(r"# [\w .]+ = |# newdoc\b")
_SAMPLE_LINES = 2000
_log = logging.getLogger("mlmfast")


class Sentence(NamedTuple):
    line: int
    words: list[str]
    tags: list[str]  # empty unless they were asked for
    text: str | None  # from a `# text =` comment
    starts_document: bool


def read_sentences(path: Path, options: TableOptions, tagged: bool) -> Iterator[Sentence]:
    layout = _Layout(path, options, tagged)
    start, words, tags, text, starts_document = 0, list[str](), list[str](), None, True
    for number, line in _lines_and_a_blank(path):
        if not line.strip():
            if words:
                yield Sentence(start, words, tags, text, starts_document)
                words, tags, text, starts_document = [], [], None, False
        elif line.startswith("-DOCSTART-") or layout.is_comment(line):
            starts_document |= line.startswith(("-DOCSTART-", "# newdoc"))
            text = line.removeprefix("# text =").strip() if line.startswith("# text =") else text
        elif number != layout.header_line:
            cells = layout.split(line)
            if len(cells) != layout.width:
                raise UsageError(f"{path}:{number}: the row has {len(cells)} columns, but the first has {layout.width}")
            if not layout.numbered or cells[0].isdecimal():
                start = start if words else number
                words.append(cells[layout.word])
                tags += [] if layout.tag is None else [cells[layout.tag].strip()]


def _lines_and_a_blank(path: Path) -> Iterator[tuple[int, str]]:
    yield from read_lines(path)
    yield 0, ""


class _Layout:
    """`#` starts a comment where rows are numbered. Elsewhere it may be a word, or begin a hashtag."""

    def __init__(self, path: Path, options: TableOptions, tagged: bool) -> None:
        lines = ((number, line) for number, line in read_lines(path) if line.strip())
        sample = [own for own in islice(lines, _SAMPLE_LINES) if not own[1].startswith(("#", "-DOCSTART-"))]
        self._tabbed = any("\t" in line.strip() for _, line in sample)
        rows = [self.split(line) for _, line in sample] or [[""]]
        self.width, names, self.header_line = len(rows[0]), None, None
        top = set(map(plain_name, rows[0]))
        if sample and (top & {*_WORD_NAMES} and top & {*LABEL_NAMES} if options.header is None else options.header):
            names, self.header_line = rows.pop(0), sample[0][0]
        rows = [row for row in rows if len(row) == self.width]
        self.numbered = self.width > 1 and bool(rows) and all(_INDEX.fullmatch(row[0]) for row in rows)
        names = list(_CONLLU_NAMES) if names is None and self.numbered and self.width == 10 else names
        place = f"{path}:{sample[0][0] if sample else 1}"
        plain = list(map(plain_name, names or []))
        self.word, self.tag = next((at for at, own in enumerate(plain) if own in _WORD_NAMES), int(self.numbered)), None
        if options.text_column is not None:
            self.word = find_column(place, names, self.width, "--text-column", options.text_column)
        if tagged and options.label_column is not None:
            self.tag = find_column(place, names, self.width, "--label-column", options.label_column)
        elif tagged and sample:
            named = [at for at, own in enumerate(plain) if own in LABEL_NAMES]
            self.tag = named[0] if len(named) == 1 else self._tag_column(place, rows)
        found = f", tags from column {self.tag + 1}" if self.tag is not None else ""
        _log.info("%s: a word on each line; words from column %d%s", path, self.word + 1, found)

    def _tag_column(self, place: str, rows: list[list[str]]) -> int:
        others = [own for own in range(self.numbered, self.width) if own != self.word]
        entities = [own for own in others if all(ENTITY_TAG.fullmatch(row[own].strip()) for row in rows)]
        if self.width - 1 in entities:  # CoNLL-2003 has chunks before them, in the same notation.
            return self.width - 1
        if len(entities or others) != 1:
            cause = f"any of columns {', '.join(str(own + 1) for own in entities or others)}" if others else "no column"
            raise UsageError(f"{place}: the tags could be in {cause}; give --label-column")
        return (entities or others)[0]

    def split(self, line: str) -> list[str]:
        return line.rstrip(" \t\n").split("\t") if self._tabbed else re.split(" +", line.strip(" \t\n"))

    def is_comment(self, line: str) -> bool:
        return line.startswith("#") and (
            self.numbered or ("\t" not in line if self._tabbed else bool(_KEYED_COMMENT.match(line)))
        )
