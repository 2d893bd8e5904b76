"""The file that holds a run's training state. docs/formats.md describes it."""

import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mlmfast.errors import UsageError, first_line

STATE_VERSION = 2


class State(NamedTuple):
    tensors: dict[str, Tensor]
    facts: dict[str, Any]


def check_version(path: Path, version: int, newest: int) -> None:
    if version not in range(1, newest + 1):
        raise UsageError(f"{path}: its format is version {version}, which needs a newer mlmfast")


def write_state(state: State, path: Path) -> None:
    facts = json.dumps({"format_version": STATE_VERSION} | state.facts)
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
    return State(tensors, facts)


def _checksum(facts: str, tensors: dict[str, Tensor]) -> int:
    checksum = zlib.crc32(facts.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(name.encode(), checksum)
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum
