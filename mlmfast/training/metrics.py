"""metrics.jsonl, and its plot."""

import json
import logging
import math
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mlmfast.errors import UsageError
from mlmfast.text.order import Cursor
from mlmfast.training.trackers import Trackers
from mlmfast.writing import whole_file, writing_to

_log = logging.getLogger("mlmfast")


def _records_in(path: Path, size: int | None = None) -> list[dict[str, Any]]:
    """Those in its first bytes."""
    records = []
    for number, line in enumerate(path.read_bytes()[:size].splitlines(keepends=True), 1):
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if not (isinstance(record, dict) and "step" in record and line.endswith(b"\n")):
            raise UsageError(f"{path}:{number}: the line is damaged; delete the file, and --resume goes on without it")
        records.append(record)
    return records


def use_of_sources(cursor: Cursor, sizes: list[int]) -> dict[str, float]:
    """How much of each source of a mix has been taken."""
    use: dict[str, float] = {}
    for index, size in enumerate(sizes if len(sizes) > 1 else []):
        use[f"source_{index + 1}_tokens"] = cursor.tokens[index]
        use[f"source_{index + 1}_epoch"] = cursor.examples[index] / size
    return use


class MetricsFile:
    def __init__(self, path: Path, size: int, trackers: Trackers) -> None:
        """What follows the first `size` bytes was logged after the last checkpoint, and will be logged again."""
        if path.exists():
            _records_in(path, size)
        self._path, self._trackers = path, trackers
        with path.open("ab") as file:
            file.truncate(min(size, path.stat().st_size))

    def write(self, record: dict[str, Any]) -> None:
        record = {name: value for name, value in record.items() if isinstance(value, int | float)}
        valid = {name: value if math.isfinite(value) else None for name, value in record.items()}
        with writing_to(self._path), self._path.open("ab") as file:
            file.write(f"{json.dumps(valid)}\n".encode())
        self._trackers.log({name: value for name, value in record.items() if name != "step"}, record["step"])

    def size_on_disk(self) -> int:
        with writing_to(self._path), self._path.open("ab") as file:
            os.fsync(file.fileno())
        return self._path.stat().st_size

    def close(self) -> None:
        self._trackers.close()

    def plot(self) -> None:
        if find_spec("matplotlib") is None:
            _log.warning("matplotlib is not installed, so there is no loss.png")
            return
        from matplotlib.figure import Figure

        records = _records_in(self._path)
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        for name, label, style in (("loss", "training", "-"), ("eval_loss", "held out", "o-")):
            if points := [(own["step"], own[name]) for own in records if name in own]:
                axes.plot(*zip(*points, strict=True), style, label=label)
        axes.set(xlabel="step", ylabel="loss")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        with whole_file(self._path.with_name("loss.png")) as file:
            figure.savefig(file, format="png", dpi=110)
