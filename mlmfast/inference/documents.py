"""Documents, and the passages into which `embed --chunk-tokens` divides them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from mlmfast.errors import UsageError
from mlmfast.inference.batching import stretches
from mlmfast.readers.disguises import check_content
from mlmfast.readers.files import read_lines
from mlmfast.readers.inputs import Input, file_format
from mlmfast.readers.records import Record, read_records
from mlmfast.settings import EmbedSettings, Format
from mlmfast.text.pieces import Tokens
from mlmfast.text.tokens import Framer

# From the best place to end a passage to the worst, after which comes any word's end.
_ENDS = [re.compile(own) for own in (r"\n\s*\n", r"""[.!?…]["'”’)\]]*\s|[。！？]""", r"\n")]


def read_documents(inputs: Sequence[Input], settings: EmbedSettings) -> Iterator[Record]:
    """A text file is one, and its path is its id. Any other record without an id has its table and its number."""
    for given in inputs:
        if isinstance(given, Path) and file_format(given, settings) is Format.TEXT:
            check_content(given, settings)
            if settings.given_columns:
                raise UsageError(f"{given}: a text file has no columns, and with --chunk-tokens its path is its id")
            yield Record(str(given), "".join(line for _, line in read_lines(given, settings.encoding)), id=str(given))
            continue
        for number, record in enumerate(read_records([given], settings, None), 1):
            yield record if record.id is not None else record._replace(id=f"{given}#{number}")


def passages(documents: Iterable[Record], framer: Framer, most_tokens: int) -> Iterator[Record]:
    """In order and without overlap. White space between them is left out. A blank document has an empty one."""
    for stretch in stretches(documents, 256):
        for document, tokens in zip(stretch, framer.encode([own.text for own in stretch]), strict=True):
            if not document.text.strip():
                yield document._replace(text="", span=(0, 0))
            start = 0
            for end in [*_cuts(document.text, tokens, most_tokens), len(document.text)]:
                whole = document.text[start:end]
                if text := whole.strip():
                    first = start + len(whole) - len(whole.lstrip())
                    yield document._replace(text=text, span=(first, first + len(text)))
                start = end


def _cuts(text: str, tokens: Tokens, most: int) -> Iterator[int]:
    """Each is at the best kind of end in the second half of the room."""
    first = 0
    while len(tokens.ids) - first > most:
        places = np.arange(first + (most + 1) // 2, first + most + 1)  # of the tokens that could begin the next
        words = places[tokens.begins_word[places]]
        first = int(_best(text, tokens, words) if len(words) else places[-1])
        yield int(tokens.starts[first])


def _best(text: str, tokens: Tokens, words: np.ndarray) -> int:
    low, high = int(tokens.starts[words[0] - 1]), int(tokens.starts[words[-1]]) + 1
    for pattern in _ENDS:
        ends = [found.end() for found in pattern.finditer(text, low, high)]
        # A byte-level token may hold the space before its word, so the next word is the first that ends later.
        following = words[tokens.ends[words] > ends[-1]] if ends else words[:0]
        if len(following):
            return following[0]
    return words[-1]


def check_room(framer: Framer, prompt: str, most_tokens: int) -> None:
    room = framer.room(1) - len(framer.ids([prompt])[0])
    if most_tokens > room:
        raise UsageError(f"--chunk-tokens is {most_tokens}, but the model has room for {room} beside its prompt")
