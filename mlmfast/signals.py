"""Stopping in good order when a terminal, a scheduler or a container asks for it."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class _Signalled(BaseException):
    """Its argument is the signal's number."""


@contextmanager
def _handling(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()  # No other thread may set a handler.
    before = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP still end the process, but only after the `finally` clauses inside this block have run."""

    def unwind(number: int, frame: Any) -> None:
        raise _Signalled(number)

    numbers = [own for own in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(own) == signal.SIG_DFL]
    try:
        with _handling(numbers, unwind):
            yield
    except _Signalled as signalled:
        if signalled.args[0] in numbers:  # Otherwise an outer block has set the handler.
            signal.raise_signal(signalled.args[0])
            raise SystemExit(128 + signalled.args[0]) from None  # A container's first process ignores it.
        raise


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Ctrl-C, SIGTERM and SIGHUP are only noted. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    with _handling([signal.SIGINT, signal.SIGTERM, *([] if is_under_nohup else [signal.SIGHUP])], note):
        yield received
