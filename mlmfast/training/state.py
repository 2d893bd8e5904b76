"""The file that holds a run's training state. docs/formats.md describes it."""

import json
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mlmfast.errors import UsageError, first_line
from mlmfast.text.order import Cursor

STATE_VERSION = 3


Scores = dict[str, Any]


@dataclass
class Progress:
    """All that a run remembers, but for its tensors."""

    cursor: Cursor
    step: int = 0
    unlogged: list[list[float]] = field(default_factory=list)  # each step's terms
    metrics_bytes: int = 0
    scores: Scores | None = None
    best: Scores | None = None
    scaler: dict[str, Any] = field(default_factory=dict)
    eval_every: int | None = None  # Version 1 of the state lacks these two.
    stale: int = 0  # evaluations since the best one
    gradient_norm: float | None = None  # of the latest step


class State(NamedTuple):
    tensors: dict[str, Tensor]
    progress: Progress


def check_version(path: Path, version: int, newest: int) -> None:
    if version not in range(1, newest + 1):
        raise UsageError(f"{path}: its format is version {version}, which needs a newer mlmfast")


def write_state(state: State, path: Path) -> None:
    facts = json.dumps({"format_version": STATE_VERSION, "progress": asdict(state.progress)})
    tensors = {name: tensor.cpu() for name, tensor in state.tensors.items()}
    save_file(tensors, path, {"mlmfast": facts, "crc32": str(_checksum(facts, tensors))})


def read_state(path: Path) -> State:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
            facts = json.loads(metadata["mlmfast"])
            check_version(path, facts["format_version"], STATE_VERSION)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        has_checksum = facts["format_version"] > 1 or "crc32" in metadata
        if has_checksum and metadata["crc32"] != str(_checksum(metadata["mlmfast"], tensors)):
            raise ValueError("its checksum differs")
    except UsageError:
        raise
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        remedy = "restore it from a copy, or start from this folder's checkpoint in another --output"
        raise UsageError(f"{path}: the training state is damaged ({first_line(error)}); {remedy}") from error
    return State(tensors, _progress_of(facts["progress"], facts["format_version"]))


def _progress_of(saved: dict[str, Any], version: int) -> Progress:
    """Before version 3 there was one source, whose examples `cursor` counted."""
    examples, tokens = ([saved["cursor"]], [saved.pop("tokens")]) if version < 3 else saved["cursor"]
    progress: dict[str, Any] = saved | {"cursor": Cursor(examples, tokens)}
    return Progress(**progress)


def _checksum(facts: str, tensors: dict[str, Tensor]) -> int:
    checksum = zlib.crc32(facts.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(name.encode(), checksum)
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum
