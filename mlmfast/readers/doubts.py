"""The rule for all input: where two readings would train or answer differently, a command stops and asks.

A run that an earlier release began is the one exception, since its readings were settled when it began. After each
`ask` comes the reading that such a run took.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from mlmfast.errors import UsageError

_AS_BEFORE = ContextVar("as_before", default=False)


def ask(place: object, doubt: str, remedy: str) -> None:
    """`doubt` names both readings, and `remedy` what settles each."""
    if not reads_as_before():
        raise UsageError(f"{place}: {doubt}; {remedy}")


def reads_as_before() -> bool:
    return _AS_BEFORE.get()


@contextmanager
def reading(as_before: bool) -> Iterator[None]:
    token = _AS_BEFORE.set(as_before)
    try:
        yield
    finally:
        _AS_BEFORE.reset(token)
