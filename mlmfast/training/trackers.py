"""The copies of a run's metrics that `--tensorboard` and `--report-to` ask for."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mlmfast.errors import UsageError, first_line
from mlmfast.settings import FitSettings

_BOARD, _OTHERS = "tensorboard", "trackers"
TRACKERS_FOLDERS = (_BOARD, _OTHERS)  # in --output
_log = logging.getLogger("mlmfast")


def check_trackers(settings: FitSettings) -> None:
    """Before anything is loaded."""
    if settings.tensorboard and find_spec("tensorboard") is None:
        raise UsageError("--tensorboard needs the tensorboard package; install it")
    _classes(settings)


def _classes(settings: FitSettings) -> dict[str, Any]:
    names = [name.strip() for given in settings.report_to or () for name in given.split(",")]
    if names in ([], ["none"]):
        return {}
    if find_spec("accelerate") is None:
        raise UsageError("--report-to needs the accelerate package; install it")
    from accelerate import tracking
    from accelerate.utils import LoggerType

    known, installed = tracking.LOGGER_TYPE_TO_CLASS, [str(own) for own in tracking.get_available_trackers()]
    for name in names:
        if name not in known:
            raise UsageError(f"--report-to is {name!r}, but must be one of {', '.join(sorted(known))}")
        if name in LoggerType.list() and name not in installed:  # Others are classes that the program has registered.
            raise UsageError(f"--report-to {name} needs the {name} package; install it")
    return {name: known[name] for name in names}


class Trackers:
    """They get numbers and the run's settings, and never its text."""

    def __init__(self, settings: FitSettings, identity: dict[str, Any], step: int) -> None:
        """`step` is the last one that is already logged."""
        folder, self._board, self._others = Path(settings.output), None, dict[str, Any]()
        if settings.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(folder / _BOARD, purge_step=step + 1 if step else None)
        for name, kind in _classes(settings).items():
            try:
                self._others[name] = _started(kind, folder, identity)
            except Exception as error:  # Each has its own classes for a missing key or server.
                self.close()
                raise UsageError(f"--report-to {name} could not start: {first_line(error)}") from error

    def log(self, numbers: dict[str, float], step: int) -> None:
        if self._board is not None:
            for name, value in numbers.items():
                self._board.add_scalar(name, value, step)
        for name, tracker in self._others.items():
            try:
                tracker.log(numbers, step=step)
            except Exception as error:  # metrics.jsonl has the numbers, so this is no reason to lose the run.
                _log.warning("%s did not take the metrics of step %d: %s", name, step, first_line(error))

    def close(self) -> None:
        if self._board is not None:
            self._board.close()
        for name, tracker in self._others.items():
            try:
                tracker.finish()
            except Exception as error:
                _log.warning("%s did not finish: %s", name, first_line(error))


def _started(kind: Any, folder: Path, identity: dict[str, Any]) -> Any:
    from accelerate import PartialState

    PartialState()  # A tracker logs through accelerate's logger, which needs one.
    name = folder.resolve().name
    tracker = kind(name, str(folder / _OTHERS)) if kind.requires_logging_directory else kind(name)
    tracker.start()
    given = {option.removeprefix("--"): value for option, value in identity.items() if value is not None}
    tracker.store_init_configuration(
        {option: value if isinstance(value, int | float) else str(value) for option, value in given.items()}
    )
    return tracker
