"""Users' text as a terminal, a plot or a spreadsheet may be given it: as text, and never as a command."""

import re
from collections.abc import Sequence

from mlmfast.readers.values import as_number

# Control characters, those that turn the direction of writing round, and those that XML forbids
_ACTIVE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@]")


def printable(text: str) -> str:
    """On one line, with such characters spelled as Python spells them."""
    return _ACTIVE.sub(lambda found: ascii(found.group())[1:-1], text)


def printable_json(line: str) -> str:
    """The same JSON, with those escaped that `json.dumps` leaves as they are."""
    return _ACTIVE.sub(lambda found: f"\\u{ord(found.group()):04x}", line)


def some_of(names: Sequence[str], most: int = 12) -> str:
    """For a message."""
    return ", ".join(map(printable, names[:most])) + (", …" if len(names) > most else "")


def inert(text: str) -> str:
    """For a cell that is written. A spreadsheet would run one that starts like a formula."""
    return f"'{text}" if _FORMULA.match(text.lstrip("'")) else text


def as_it_was(cell: str) -> str:
    """Undoes `inert`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell.lstrip("'")) else cell


def inert_label(text: str) -> str:
    """One such as -1 stays the number that it is."""
    return text if as_number(text) is not None else inert(text)
