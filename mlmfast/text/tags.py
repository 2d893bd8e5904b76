"""Tags that mark chunks, in any usual scheme, and the entities that a sequence of them spells."""

import functools
import re
from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import NamedTuple

UNTYPED = "entity"  # the label of a chunk whose tags give none
OUTSIDE_TAGS = ("O", "o", "0")
_PADDING = re.compile(r"\[[A-Za-z]+\]|</?[A-Za-z]+>|_*(?:PAD|pad)_*")  # which some add to a tag set, beside X
_PREFIXED = re.compile(r"(?P<letter>[BIMELSUW])[-_](?P<label>.+)", re.IGNORECASE)
_SUFFIXED = re.compile(r"(?P<label>.+)[-_](?P<letter>[BIMELSUW])")


class Role(Enum):
    OUTSIDE = auto()
    FIRST = auto()
    INNER = auto()
    LAST = auto()
    WHOLE = auto()


_ROLES = {"B": Role.FIRST} | dict.fromkeys("IM", Role.INNER) | dict.fromkeys("EL", Role.LAST)
_ROLES |= dict.fromkeys("SUW", Role.WHOLE)


class Entity(NamedTuple):
    first: int  # word
    end: int
    label: str


def has_role_and_label(tag: str) -> bool:
    return bool(_PREFIXED.fullmatch(tag) or _SUFFIXED.fullmatch(tag))


def is_chunk_tag(tag: str) -> bool:
    """By its form alone."""
    return tag in ("O", "B", "I") or has_role_and_label(tag)


@functools.lru_cache(maxsize=2**14)
def parsed(tag: str) -> tuple[Role, str]:
    """A tag that is a label alone continues a chunk, as in the IO scheme."""
    if tag in OUTSIDE_TAGS or tag == "X" or is_padding(tag):
        return Role.OUTSIDE, ""
    if tag in _ROLES:
        return _ROLES[tag], UNTYPED
    found = _PREFIXED.fullmatch(tag) or _SUFFIXED.fullmatch(tag)
    return (_ROLES[found["letter"].upper()], found["label"]) if found else (Role.INNER, tag)


def is_padding(tag: str) -> bool:
    return _PADDING.fullmatch(tag) is not None


def marks_entities(tags: Collection[str]) -> bool:
    """Whether a model with these tags finds chunks, though a few may only pad the set. Parts of speech do not."""
    inside = [tag for tag in tags if tag not in OUTSIDE_TAGS and not is_padding(tag)]
    mostly_chunks = bool(inside) and 2 * sum(map(has_role_and_label, inside)) >= len(inside)
    return mostly_chunks or are_one_scheme([tag for tag in tags if not is_padding(tag)])


def are_one_scheme(tags: Collection[str]) -> bool:
    inside = [tag for tag in tags if tag not in OUTSIDE_TAGS]
    if all(map(has_role_and_label, inside)):
        return True
    if all(tag in _ROLES or has_role_and_label(tag) for tag in inside):
        return "B" in inside or "I" in inside
    return "O" in tags and all(len(tag) > 1 and not has_role_and_label(tag) for tag in inside)


def entities(tags: Sequence[str]) -> list[Entity]:
    """As in the CoNLL evaluation, an inner or last tag that continues nothing starts an entity."""
    found: list[Entity] = []
    is_open = False
    for index, (role, label) in enumerate(map(parsed, tags)):
        if is_open and role in (Role.INNER, Role.LAST) and found[-1].label == label:
            found[-1] = found[-1]._replace(end=index + 1)
        elif role is not Role.OUTSIDE:
            found.append(Entity(index, index + 1, label))
        is_open = role in (Role.FIRST, Role.INNER)
    return found
