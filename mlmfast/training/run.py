"""What `train` and `finetune` do before they load anything: join the other ranks and claim the output folder."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from mlmfast.devices import dtype_of, is_recent_card, multiplies_in_bf16
from mlmfast.errors import UsageError
from mlmfast.option_values import option_name
from mlmfast.readers.doubts import reading
from mlmfast.readers.inputs import (
    Input,
    Stamps,
    as_inputs,
    check_unchanged,
    expanded,
    files_among,
    stamps_of,
    text_fingerprint,
)
from mlmfast.settings import FitSettings, Precision, TableOptions, TrainSettings
from mlmfast.training.folder import COMMAND, FIRST_VERSION_THAT_ASKS, EarlierRun, RunFolder, began_under, holds_state
from mlmfast.training.ranks import Ranks, joined
from mlmfast.training.trackers import check_trackers

# A run may be resumed with other values of these. The files that --files finds count through their fingerprint.
_FREE = {
    *("output", "resume", "files"),
    *("device", "graph", "micro_batch_tokens", "shard_optimizer", "gradient_checkpointing"),
    *("save_every", "log_every", "tensorboard", "report_to"),
}
_log = logging.getLogger("mlmfast")


@dataclass(frozen=True)
class Source:
    inputs: list[Input]
    stamps: Stamps  # from before the fingerprint was taken
    fingerprint: str
    parts: tuple["Source", ...] = ()  # of a weighted mix

    @classmethod
    def mixed(cls, parts: Sequence["Source"]) -> "Source":
        inputs = [given for part in parts for given in part.inputs]
        stamps = {path: stamp for part in parts for path, stamp in part.stamps.items()}
        return cls(inputs, stamps, " ".join(part.fingerprint for part in parts), tuple(parts))

    @classmethod
    def of(cls, given: list[Input], options: TableOptions, held_out: Sequence[Input] = ()) -> "Source":
        """A folder that also holds the evaluation files does not give them. A file that is named is always read."""
        unwanted = {path.resolve() for path in files_among(held_out)}
        inputs = expanded(given, options, unwanted)
        if not inputs:
            raise UsageError("--data holds only the files of --eval-data")
        return cls(inputs, stamps_of(inputs), text_fingerprint(inputs, options))


@dataclass(frozen=True)
class Run:
    ranks: Ranks
    dtype: torch.dtype
    folder: RunFolder
    data: Source
    eval_data: Source | None
    has_state: bool
    earlier: EarlierRun | None  # what the folder holds, if the run has begun before

    @property
    def results(self) -> dict[str, Any] | None:
        """Of a run that has already ended."""
        return self.earlier.results if self.earlier is not None and self.earlier.is_done else None

    def check_data_unchanged(self) -> None:
        """Once it has been read, since run.json will record its fingerprint."""
        check_unchanged(self.data.stamps | (self.eval_data.stamps if self.eval_data else {}))


@contextmanager
def opened(settings: FitSettings, command: str) -> Iterator[Run]:
    check_trackers(settings)
    output = Path(settings.output)
    with (
        joined(settings.device) as ranks,
        reading(as_before=ranks.on_first(lambda: began_under(output)) < FIRST_VERSION_THAT_ASKS),
    ):
        data, eval_data = _sources(settings)
        names = [own.name for own in fields(settings) if own.name not in _FREE]
        identity = {COMMAND: command} | {option_name(name): getattr(settings, name) for name in names}
        identity |= {"--data": data.fingerprint, "--eval-data": eval_data and eval_data.fingerprint}
        folder = RunFolder(output, identity, settings.resume)
        shared = (folder.identity, settings.micro_batch_tokens, settings.shard_optimizer, settings.save_every)
        if ranks.greatest(ranks.on_first(lambda: shared) != shared):
            raise UsageError("the ranks were given different data or settings")
        earlier, has_state = ranks.on_first(lambda: (folder.inspect(), holds_state(output)))
        folder.precision = _agreed_precision(settings.precision, earlier, ranks)
        dtype = dtype_of(folder.precision, ranks.device)
        if earlier is not None and earlier.is_done:
            _log.info("The run in %s has already ended.", output)
        elif earlier is not None and dtype == torch.bfloat16 and not multiplies_in_bf16(ranks.device):
            _log.warning("The run began in bf16 and keeps to it, which is slow on this device.")
        torch.manual_seed(settings.seed)  # for new weights
        try:
            yield Run(ranks, dtype, folder, data, eval_data, has_state, earlier)
        finally:
            folder.close()


def _sources(settings: FitSettings) -> tuple[Source, Source | None]:
    given, output = as_inputs(settings.data, "data"), Path(settings.output)
    given_for_eval = [] if settings.eval_data is None else as_inputs(settings.eval_data, "eval_data")
    if any(output.resolve().is_relative_to(path.resolve()) for path in files_among([*given, *given_for_eval])):
        raise UsageError(f"--output {output} is inside the data, where its logs would be read as text")
    eval_data = Source.of(given_for_eval, settings) if given_for_eval else None
    held_out = eval_data.inputs if eval_data else []
    weights = settings.data_weights if isinstance(settings, TrainSettings) else None
    if weights is not None and len(weights) != len(given):
        raise UsageError(f"--data-weights has {len(weights)} weight(s) for {len(given)} --data; give one for each")
    if weights is None or len(given) == 1:
        return Source.of(given, settings, held_out), eval_data
    return Source.mixed([Source.of([own], settings, held_out) for own in given]), eval_data


def _agreed_precision(asked: Precision, earlier: EarlierRun | None, ranks: Ranks) -> Precision:
    """What the run began in. For a new run, `auto` is bf16 if that suits every rank."""
    if asked is not Precision.AUTO:
        return asked
    if earlier is None:
        in_bf16 = multiplies_in_bf16(ranks.device)
    elif earlier.precision is None:  # Under version 1 of run.json, `auto` was fp32 on every CPU.
        in_bf16 = is_recent_card(ranks.device)
    else:
        return earlier.precision
    some_rank_needs_fp32 = ranks.greatest(not in_bf16)
    return Precision.FP32 if some_rank_needs_fp32 else Precision.BF16
