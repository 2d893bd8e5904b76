"""The files of heads that an objective needs and transformers' models lack. They lie beside the checkpoint."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from mlmfast.errors import UsageError, first_line
from mlmfast.models.loading.source import Checkpoint

SPAN_HEAD, DETECTION_HEAD = "span_boundary_head.safetensors", "detection_head.safetensors"
_VERSION = "1"  # of both


def save_head(head: nn.Module, path: Path) -> None:
    save_file(head.state_dict(), path, {"format_version": _VERSION})


def load_head(head: nn.Module, checkpoint: Checkpoint, name: str) -> bool:
    """Whether the checkpoint has that file."""
    path = checkpoint.file(name)
    if path is None:
        return False
    try:
        with safe_open(path, "pt") as file:
            if file.metadata()["format_version"] != _VERSION:
                raise UsageError(f"{path}: its format is version {file.metadata()['format_version']}; upgrade mlmfast")
            head.load_state_dict({key: file.get_tensor(key) for key in file.keys()})  # noqa: SIM118
    except (SafetensorError, KeyError, TypeError, RuntimeError) as error:
        cause = f"is damaged or does not fit the model ({first_line(error)})"
        raise UsageError(f"{path} {cause}; without it, a new head is trained") from error
    return True
