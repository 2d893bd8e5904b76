"""Results go to stdout, and everything else to stderr. The library reports through `logging`, and this shows it."""

import json
import logging
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from mlmfast.readers.inert import printable

results = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
messages = Console(highlight=False, markup=False, emoji=False, soft_wrap=True, stderr=True)
_SECONDS_BETWEEN_LINES = 2


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


class _Handler(logging.Handler):
    """A record with an `activity` is progress: a bar on a terminal, and elsewhere a line now and then."""

    def __init__(self, live: Live) -> None:
        super().__init__()
        self._live, self._first, self._printed = live, dict[str, tuple[float, int]](), 0.0

    def emit(self, record: logging.LogRecord) -> None:
        activity, done, total = (getattr(record, name, 0) for name in ("activity", "done", "total"))
        if not activity:
            messages.print(printable(record.getMessage()))
            return
        now = time.monotonic()
        start, done_at_start = self._first.setdefault(str(activity), (now, done))
        label, detail = f"{activity} {done:,}/{total:,}" if total else f"{activity}:", record.getMessage()
        if done_at_start < done < total:
            detail += f"  {timedelta(seconds=round((now - start) * (total - done) / (done - done_at_start)))} left"
        if messages.is_terminal:
            row = Table.grid(padding=(0, 1))
            row.add_row(label, ProgressBar(total or None, done, width=8), detail)
            self._live.update(row)
        elif now - self._printed >= _SECONDS_BETWEEN_LINES or 0 < total == done:
            messages.print(f"{label}  {detail}")
            self._printed = now


@contextmanager
def reporting() -> Iterator[None]:
    log, live = logging.getLogger("mlmfast"), Live(console=messages, transient=True, redirect_stdout=False)
    handler, level = _Handler(live) if is_first_rank() else logging.NullHandler(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    if messages.is_terminal and is_first_rank():
        live.start()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
            yield
    finally:
        live.stop()
        log.removeHandler(handler)
        log.setLevel(level)


def _shown(value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:.4g}" if 0 < abs(value) < 0.001 else str(round(value, 4))


def print_scores(scores: dict[str, Any], as_json: bool) -> None:
    if not is_first_rank():
        return
    if as_json:
        results.print(json.dumps(scores))
        return
    for name, value in scores.items():
        if name != "classes":
            results.print(f"{name:{max(10, *map(len, scores))}} {_shown(value)}")
    if classes := {printable(name): ratios for name, ratios in scores.get("classes", {}).items()}:
        width = max(map(len, classes))
        results.print(f"\n{'':{width}}  precision  recall     f1  support")
        for name, ratios in classes.items():
            row = "{precision:9.3f}  {recall:6.3f}  {f1:5.3f}  {support:7}".format(**ratios)
            results.print(f"{name:{width}}  {row}")
