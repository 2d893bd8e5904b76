"""CoNLL and CoNLL-U files: a word on each line, and a blank line after each sentence."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple

from mlmfast.errors import UsageError
from mlmfast.readers.columns import find_column
from mlmfast.readers.doubts import reads_as_before
from mlmfast.readers.files import read_lines
from mlmfast.readers.names import LABEL_NAMES, plain_name
from mlmfast.settings import TableOptions
from mlmfast.text.tags import Role, are_one_scheme, has_role_and_label, is_chunk_tag, parsed

_CONLLU_NAMES = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_WORD_NAMES = ("word", "words", "token", "tokens", "form")
_INDEX = re.compile(r"\d+([-.]\d+)?")  # A range, or an empty node, is not a word.
_KEYED_COMMENT = re.compile(r"# ?[\w .]+ = |# newdoc\b")
_COLUMNS_COMMENT = re.compile(r"# ?global\.columns ?=")
_DOCUMENT_START = "-DOCSTART-"
_PHRASES = {"NP", "VP"}  # the labels of syntactic chunks
_SAMPLE_LINES = 2000
_log = logging.getLogger("mlmfast")


class Sentence(NamedTuple):
    lines: list[int]  # of its words
    words: list[str]
    tags: list[str]  # empty unless they were asked for
    text: str | None  # from a `# text =` comment
    starts_document: bool


def read_sentences(path: Path, options: TableOptions, tagged: bool) -> Iterator[Sentence]:
    layout = _Layout(path, options, tagged)
    sentence = Sentence([], [], [], None, starts_document=True)
    for number, line in chain(read_lines(path, options.encoding), [(0, "")]):
        if not line.strip():
            if sentence.words:
                yield sentence
                sentence = Sentence([], [], [], None, starts_document=False)
        elif line.startswith((_DOCUMENT_START, "# newdoc")):
            sentence = sentence._replace(starts_document=True)
        elif layout.is_comment(line, before_words=not sentence.words):
            if line.startswith("# text ="):
                sentence = sentence._replace(text=line.removeprefix("# text =").strip())
        elif (cells := layout.sample.split(line)) != layout.header:
            if len(cells) != layout.width:
                raise UsageError(f"{path}:{number}: the row has {len(cells)} columns, but the first has {layout.width}")
            if layout.number is None or cells[layout.number].isdecimal():
                sentence.lines.append(number)
                sentence.words.append(cells[layout.word])
                if layout.tag is not None:
                    sentence.tags.append(cells[layout.tag].strip())


def holds_tagged_words(path: Path, encoding: str | None, known_tags: Collection[str]) -> bool:
    """For a file whose name says that it is plain text."""
    rows = _Sample(path, encoding).rows
    width = Counter(map(len, rows)).most_common(1)[0][0] if rows else 0
    known = {"O", *known_tags}
    tagged = Counter(
        column
        for row in rows
        if len(row) == width
        for column, cell in enumerate(row)
        if column and (cell in known or (has_role_and_label(cell) and cell.isupper()))
    )
    return any(count >= 0.75 * len(rows) for count in tagged.values())


class _Sample:
    """A file's first lines. `rows` has the cells of those that cannot be comments."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.lines = list(islice(read_lines(path, encoding), _SAMPLE_LINES))
        sure = [(at, line) for at, line in self.lines if line.strip() and not line.startswith(("#", _DOCUMENT_START))]
        self.is_tabbed = any("\t" in line.strip() for _, line in sure)
        self.rows = [self.split(line) for _, line in sure]
        self.top = f"{path}:{sure[0][0] if sure else 1}"

    def split(self, line: str) -> list[str]:
        return line.rstrip(" \t\n").split("\t") if self.is_tabbed else re.split(" +", line.strip(" \t\n"))

    def declared_names(self) -> list[str] | None:
        """CoNLL-U Plus names its columns in a comment."""
        comments = (line for _, line in self.lines if _COLUMNS_COMMENT.match(line))
        return next((line.partition("=")[2].split() for line in comments), None)

    def last_cells(self) -> set[str]:
        """Of the rows, and of the lines with a # inside a sentence, which are rows too."""
        inner = [
            self.split(line)
            for (_, before), (_, line) in pairwise(self.lines)
            if line.startswith("#") and before.strip() and not before.startswith("#")
        ]
        return {row[-1] for row in [*self.rows, *inner]}


class _Layout:
    def __init__(self, path: Path, options: TableOptions, tagged: bool) -> None:
        self.sample = sample = _Sample(path, options.encoding)
        self.width = len(sample.rows[0]) if sample.rows else 1
        has_header = bool(sample.rows) and (_is_header(sample.rows[0]) if options.header is None else options.header)
        self.header = sample.rows.pop(0) if has_header else None
        self._rows = [row for row in sample.rows if len(row) == self.width and row != self.header]
        self.is_numbered = self.width > 1 and bool(self._rows) and all(_INDEX.fullmatch(row[0]) for row in self._rows)
        self._last_cells = sample.last_cells()
        self._ends_in_chunk_tags = are_one_scheme(self._last_cells)

        declared = sample.declared_names()
        if declared and sample.rows and len(declared) != self.width:
            raise UsageError(f"{sample.top}: the row has {self.width} columns, but global.columns has {len(declared)}")
        is_conllu = self.is_numbered and self.width == len(_CONLLU_NAMES)
        names = self.header or declared or (_CONLLU_NAMES if is_conllu else None)
        plain_names = list(map(plain_name, names or []))
        self.number = 0 if self.is_numbered else None  # the column that tells words from ranges
        if declared and "id" in plain_names and not reads_as_before():
            self.number = plain_names.index("id")
        if options.text_column is not None:
            self.word = find_column(sample.top, names, self.width, "--text-column", options.text_column)
        else:
            self.word = next((at for at, name in enumerate(plain_names) if name in _WORD_NAMES), int(self.is_numbered))

        self.tag: int | None = None
        if tagged and options.label_column is not None:
            self.tag = find_column(sample.top, names, self.width, "--label-column", options.label_column)
        elif tagged and self._rows:
            named = [at for at, name in enumerate(plain_names) if name in LABEL_NAMES]
            adds_entities = declared is not None and bool(self._chunk_columns())
            self.tag = named[0] if len(named) == 1 and not adds_entities else self._tag_column()
        found = "" if self.tag is None else f", tags from column {self.tag + 1}"
        _log.info("%s: a word on each line; words from column %d%s", path, self.word + 1, found)

    def _other_columns(self) -> list[int]:
        return [column for column in range(self.width) if column not in (self.number, self.word)]

    def _chunk_columns(self) -> list[int]:
        """Those that are mostly chunk tags: a slip in one is reported when its labels are read."""
        counts = {at: sum(is_chunk_tag(row[at].strip()) for row in self._rows) for at in self._other_columns()}
        return [column for column, count in counts.items() if 2 * count > len(self._rows)]

    def _marked(self, column: int) -> dict[int, str]:
        """The label of each row that is inside a chunk."""
        tags = (parsed(row[column].strip()) for row in self._rows)
        return {index: label for index, (role, label) in enumerate(tags) if role is not Role.OUTSIDE}

    def _tag_column(self) -> int:
        """Entities rather than phrases, which CoNLL-2003 has too; and outer entities rather than nested ones."""
        marked = {column: self._marked(column) for column in self._chunk_columns()}
        marked = {at: labels for at, labels in marked.items() if _PHRASES.isdisjoint(labels.values())} or marked
        outer = [at for at, labels in marked.items() if all(labels.keys() >= other.keys() for other in marked.values())]
        candidates = outer[-1:] or list(marked) or self._other_columns()
        if len(candidates) != 1:
            cause = f"any of columns {', '.join(str(at + 1) for at in candidates)}" if candidates else "no column"
            raise UsageError(f"{self.sample.top}: the tags could be in {cause}; give --label-column")
        return candidates[0]

    def is_comment(self, line: str, before_words: bool) -> bool:
        """Unless rows are numbered, `#` may be a word or begin a hashtag. Then its line ends in a tag."""
        if not line.startswith("#"):
            return False
        cells = self.sample.split(line)
        if self.is_numbered or _KEYED_COMMENT.match(line) or (self.sample.is_tabbed and len(cells) == 1):
            return True
        if not before_words:
            return False
        if len(cells) != self.width:
            return True
        ends_in_a_tag = cells[-1] in self._last_cells or cells[-1] == cells[0] or is_chunk_tag(cells[-1])
        return not ends_in_a_tag and (cells[0] == "#" or self._ends_in_chunk_tags)


def _is_header(cells: list[str]) -> bool:
    names = set(map(plain_name, cells))
    is_data = _INDEX.fullmatch(cells[0]) or any(map(is_chunk_tag, cells))
    return not (is_data or names.isdisjoint(_WORD_NAMES) or names.isdisjoint(LABEL_NAMES))
