"""Tables with an object for each row: JSON Lines, a JSON array, or a list of dicts."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from mlmfast.errors import UsageError, first_line
from mlmfast.readers.doubts import ask
from mlmfast.readers.files import read_lines, read_text
from mlmfast.readers.names import PAIR_NAMES, TEXT_NAMES, plain_name
from mlmfast.readers.tables import SAMPLE_ROWS, Row, Table
from mlmfast.readers.values import is_blank

Placed = tuple[str, Any]
_PEEKED_CHARACTERS = 4096


class _Fraction(float):
    """As an id, 1.10 is not 1.1."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


_DECODER = json.JSONDecoder(parse_float=_Fraction)


class ObjectTable(Table):
    """A key that an object lacks is a missing value."""

    def __init__(self, source: Path | str, description: str, objects: Callable[[], Iterable[Placed]]) -> None:
        self._objects = objects
        self._keys = list({key: None for _, row in islice(self._checked(), SAMPLE_ROWS) for key in row})
        super().__init__(source, description, list(map(str, self._keys)))

    def _checked(self) -> Iterator[tuple[str, Mapping[Any, Any]]]:
        for place, row in self._objects():
            if not isinstance(row, Mapping):
                raise UsageError(f'{place}: not an object, such as {{"text": "..."}}')
            yield place, row

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        keys, known = [self._keys[index] for index in columns], set(self._keys)
        for place, row in self._checked():
            for key in row.keys() - known:
                known.add(key)
                if plain_name(str(key)) in (*TEXT_NAMES, *PAIR_NAMES) and not is_blank(row[key]):
                    doubt = f"{key!r} may hold text to read or not, but none of the first {SAMPLE_ROWS} rows has it"
                    ask(place, doubt, "give every row the same keys")
            yield place, [python_value(row.get(key)) for key in keys]


def python_value(value: Any) -> Any:
    """For what NumPy, pandas or torch hold in a row."""
    if isinstance(value, list | tuple):
        return list(map(python_value, value))
    if isinstance(value, set | frozenset):
        return sorted(map(python_value, value), key=str)
    if hasattr(value, "tolist"):
        return value.tolist()
    return None if type(value).__name__ in ("NAType", "NaTType") else value


def list_table(source: Path | str, description: str, rows: Sequence[Any]) -> Table:
    def objects() -> Iterator[Placed]:
        return ((f"{source}[{index}]", _as_object(row)) for index, row in enumerate(rows))

    return ObjectTable(source, description, objects)


def _as_object(row: Any) -> Any:
    """spaCy's examples are pairs of a text and an object with its entities."""
    match row:
        case [str(text), {"entities": entities}]:
            return {"text": text, "entities": entities}
    return row


def json_table(path: Path, encoding: str | None) -> Table:
    """An array is held in memory. Lines are read as they are needed."""
    if not read_text(path, encoding, _PEEKED_CHARACTERS).lstrip().startswith("["):
        return ObjectTable(path, "JSON Lines", lambda: _on_each_line(path, encoding))
    items = _parsed(path, 1, read_text(path, encoding))
    return list_table(path, "a JSON array", [{"text": item} if isinstance(item, str) else item for item in items])


def _on_each_line(path: Path, encoding: str | None) -> Iterator[Placed]:
    for number, line in read_lines(path, encoding):
        if not line.isspace():
            yield f"{path}:{number}", _as_object(_parsed(path, number, line.removesuffix("\n")))


def _parsed(path: Path, first_line_number: int, text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        number, cause = first_line_number + getattr(error, "lineno", 1) - 1, getattr(error, "msg", first_line(error))
        raise UsageError(f"{path}:{number}: not one JSON object on a line, or an array of them ({cause})") from error
