"""A run's output folder: whose it is, and the checkpoint and training state in it. See docs/formats.md."""

import json
import logging
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from mlmfast.errors import UsageError, first_line
from mlmfast.settings import Precision
from mlmfast.training.recipes import RECIPE_OPTIONS, Recipe
from mlmfast.training.schedule import can_be_lengthened
from mlmfast.training.state import State, check_version, read_state, write_state
from mlmfast.training.trackers import TRACKERS_FOLDERS
from mlmfast.writing import copy_permissions, move_into_place, partial_name, whole_file

RUN_VERSION = 4
FIRST_VERSION_THAT_ASKS = 3  # about input with two readings. From it on, run.json also says under which a run began.
RUN, STATE, METRICS, _LOCK = "run.json", "training_state.safetensors", "metrics.jsonl", ".lock"
STABLE_STATE = "stable_state.safetensors"  # from before the rate's decay. It stays when the run ends.
COMMAND = "the command"  # in a run's identity
_CONFIG, _WEIGHTS = "config.json", "model.safetensors"
_LENGTH = ("--steps", "--epochs")
# Runs had no choice of these.
_BEFORE_VERSION_4: dict[str, Any] = {"--optimizer": "adamw", "--betas": [0.9, 0.999], "--decay": 0.2}
_log = logging.getLogger("mlmfast")


class Length(NamedTuple):
    """As it was given."""

    steps: int | None
    epochs: float | None


class EarlierRun(NamedTuple):
    precision: Precision | None  # what it computes in, which version 1 did not record
    results: dict[str, Any] | None  # once it has ended
    recipe: Recipe
    warmup_steps: int | None  # which versions 1 to 3 did not record
    other_length: Length | None  # its own, if that is not the one now asked for

    @property
    def is_done(self) -> bool:
        return self.results is not None and self.other_length is None


def holds_state(path: Path) -> bool:
    return (path / STATE).exists() or (path / STABLE_STATE).exists()


def began_under(path: Path) -> int:
    """The version of run.json under which a run began, if it has got anywhere. That says how it reads its data."""
    with suppress(OSError, ValueError, KeyError, TypeError):  # `inspect` names what is wrong.
        run = json.loads((path / RUN).read_bytes())
        if holds_state(path) or run.get("results") is not None:
            return int(
                run["began_under"] if run["format_version"] >= FIRST_VERSION_THAT_ASKS else run["format_version"]
            )
    return RUN_VERSION


class RunFolder:
    """`identity` is what must not change between the start of a run and its end, by the name a user knows it by.

    It has None for the parts of the recipe that were not given. A run that goes on keeps its own.
    """

    def __init__(self, path: Path, identity: dict[str, Any], resume: bool) -> None:
        self.path, self.identity, self._resume = path, json.loads(json.dumps(identity)), resume
        self._lock = FileLock(path / _LOCK, timeout=0)
        self.precision: Precision | None = None  # Set before `take`, from what `inspect` finds. Never `auto`.
        self._passes_over_the_state = False  # for the stable one
        self._settled: dict[str, Any] = {}  # by `begin`

    def inspect(self) -> EarlierRun | None:
        """Refuses a folder that is not this run's. Returns None if the run has not begun. Writes nothing."""
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"--output {self.path} is a file, but must be a folder")
        if not (self.path / RUN).exists():
            if others := sorted(own.name for own in self.path.glob("*") if not _is_ours(own)):
                raise UsageError(f"--output {self.path} holds something else ({others[0]}); choose an empty folder")
            return None
        try:
            run = json.loads((self.path / RUN).read_text())
            check_version(self.path / RUN, run["format_version"], RUN_VERSION)
            before: dict[str, Any] = (_BEFORE_VERSION_4 if run["format_version"] < 4 else {}) | dict(run["identity"])
            recipe = Recipe.from_options(before)
            precision = None if run["format_version"] == 1 else Precision(run["precision"])
        except UsageError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            cause = f"holds something else ({RUN}), or that file is damaged"
            raise UsageError(f"--output {self.path} {cause}; choose an empty folder") from error
        changed = self._changed_since(before)
        asks_for_a_length = self._resume and any(self.identity.get(name) is not None for name in _LENGTH)
        only_length_differs = asks_for_a_length and bool(changed) and set(changed).issubset(_LENGTH)
        if changed and not (only_length_differs and can_be_lengthened(recipe.schedule)):
            changes = "; ".join(_difference(name, before.get(name), self.identity[name]) for name in changed)
            remedy = "resume with the same settings, or choose" if self._resume else "choose"
            if only_length_differs:
                remedy = f"only a wsd or constant run can be lengthened, and it is {recipe.schedule}, so {remedy}"
            raise UsageError(f"--output {self.path} holds another run: {changes}; {remedy} another folder")
        if not self._resume:
            raise UsageError(f"--output {self.path} already holds this run; add --resume, or choose another folder")
        other_length = Length(*map(before.get, _LENGTH)) if changed else None
        earlier = EarlierRun(precision, run.get("results"), recipe, run.get("warmup_steps"), other_length)
        if earlier.is_done:
            self._check_checkpoint()
        elif earlier.results is not None:
            self._check_stable_state()
        return earlier

    def _changed_since(self, before: dict[str, Any]) -> list[str]:
        """A setting that is newer than the run was not given to it. Of another command's, only that fact matters."""
        is_same_command = before.get(COMMAND) == self.identity.get(COMMAND)
        return [
            name
            for name, now in self.identity.items()
            if (name in before or is_same_command)
            and not (name in RECIPE_OPTIONS and now is None)
            and before.get(name) != now
        ]

    def _check_stable_state(self) -> None:
        if not (self.path / STABLE_STATE).exists():
            raise UsageError(
                f"{self.path / STABLE_STATE} is missing, so the run cannot be lengthened; give its folder as --model, "
                "with another --output"
            )

    def take(self, last_usable_step: int | None = None) -> State | None:
        """Locks the folder, and changes nothing in it. Returns the latest saved state, if there is one.

        A run whose length changes gives `last_usable_step`. After it, the rates of the two lengths differ.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise UsageError(f"--output {self.path} is in use by another process") from None
        earlier = self.inspect()
        if earlier is not None and earlier.is_done:
            raise UsageError(f"--output {self.path} holds a run that has ended meanwhile")
        if earlier is not None and earlier.precision not in (None, self.precision):
            raise UsageError(f"--output {self.path} holds a run that has begun meanwhile in {earlier.precision}")
        saved_steps: list[int] = []
        for path in filter(Path.exists, (self.path / STATE, self.path / STABLE_STATE)):
            state = read_state(path)
            if last_usable_step is None or state.progress.step <= last_usable_step:
                self._passes_over_the_state = bool(saved_steps)
                return state
            saved_steps.append(state.progress.step)
            del state
        if saved_steps:
            raise UsageError(
                f"--output {self.path} needs a state of step {last_usable_step:,} or before to take that length, but "
                f"its earliest is of step {min(saved_steps):,}; give its own --steps or --epochs"
            )
        return None

    def begin(self, recipe: Recipe, warmup_steps: int) -> None:
        """Records the run as it now is. It comes after `take`, and after all else that may refuse the run."""
        for leftover in self.path.glob(".*.partial"):
            _remove(leftover)
        if self._passes_over_the_state:
            (self.path / STATE).unlink()
        self._settled = {"identity": self.identity | recipe.by_option(), "warmup_steps": warmup_steps}
        self._write_run()
        if not holds_state(self.path) and (self.path / _CONFIG).exists():
            _log.warning("%s is missing, so the run begins again at step 0", self.path / STATE)

    def _check_checkpoint(self) -> None:
        """Of a run that has ended, which nothing can write again."""
        for path in (self.path / _CONFIG, self.path / _WEIGHTS):
            if not path.exists():
                raise UsageError(f"{path} is missing, and the run has ended; train again in another --output")
        try:
            with safe_open(self.path / _WEIGHTS, "pt"):
                pass
        except SafetensorError as error:
            raise UsageError(f"{self.path / _WEIGHTS} is damaged ({first_line(error)})") from error

    def save(self, export: Callable[[Path], None], state: State | None, is_stable: bool = False) -> None:
        """Every file is written aside first, so a full disk changes nothing. Each then takes its place whole.

        config.json marks a checkpoint, so it follows the weights. The state, which alone says where a run is, is last.
        """
        aside = partial_name(self.path / "checkpoint")
        try:
            aside.mkdir(0o700)
            export(aside)
            if state is not None:
                write_state(state, aside / (STABLE_STATE if is_stable else STATE))
            last = {aside / _CONFIG: 1, aside / STATE: 2, aside / STABLE_STATE: 2}
            for path in sorted(filter(Path.is_file, aside.rglob("*")), key=lambda own: last.get(own, 0)):
                target = self.path / path.relative_to(aside)
                target.parent.mkdir(exist_ok=True)
                copy_permissions(target if target.exists() else self.path / RUN, path)
                move_into_place(path, target)
            _flush_names(self.path)
            if is_stable:
                (self.path / STATE).unlink(missing_ok=True)
        except Exception as error:  # safetensors and tokenizers each report a full disk in a class of their own.
            message = f"could not save to {self.path} ({first_line(error)}); what was saved before is whole"
            raise OSError(f"{message}, and --resume goes on from it") from error
        finally:
            _remove(aside)

    def finish(self, results: dict[str, Any]) -> None:
        self._write_run(results=results)
        _flush_names(self.path)
        (self.path / STATE).unlink(missing_ok=True)

    def close(self) -> None:
        if self._lock.is_locked:
            (self.path / _LOCK).unlink(missing_ok=True)
            self._lock.release()

    def _write_run(self, **more: Any) -> None:
        run: dict[str, Any] = {"format_version": RUN_VERSION, "began_under": began_under(self.path)}
        run |= self._settled | {"precision": self.precision}
        with whole_file(self.path / RUN, "w") as file:
            json.dump(run | more, file, indent=2)


def _is_ours(path: Path) -> bool:
    return path.name in (_LOCK, *TRACKERS_FOLDERS) or path.match(".*.partial")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _flush_names(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _difference(name: str, before: Any, now: Any) -> str:
    if name in ("--data", "--eval-data") and before and now:
        return f"{name} has other content"
    return "{} was {} and is now {}".format(name, *("not given" if own is None else own for own in (before, now)))
