"""The files that sentence-transformers keeps beside a checkpoint: how it pools, normalises and cuts text."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from transformers.utils import cached_file

from mlmfast.errors import UsageError
from mlmfast.settings import Pooling

_LEGACY_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_SETTINGS = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")


class SentenceDefaults(NamedTuple):
    pooling: Pooling = Pooling.MEAN
    normalize: bool = False
    max_length: int | None = None
    lower_case: bool = False
    prefix: str = ""
    unsupported: str | None = None  # why `embed` cannot give this checkpoint's own vectors


def optional_file(name: str, file: str) -> str | None:
    quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return cached_file(name, file, **quiet)


def _read(name: str, file: str) -> Any:
    path = optional_file(name, file)
    try:
        return {} if path is None else json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from error


def sentence_defaults(name: str) -> SentenceDefaults:
    modules = _read(name, "modules.json")
    if not modules:
        return SentenceDefaults()
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    text, general = _read(name, _SETTINGS[1]), _read(name, _SETTINGS[2])
    prefix = (general.get("prompts") or {}).get(general.get("default_prompt_name"), "")
    defaults = SentenceDefaults(
        Pooling.MEAN, "Normalize" in kinds, text.get("max_seq_length"), bool(text.get("do_lower_case")), prefix
    )
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        return defaults._replace(unsupported=f"its modules are {', '.join(kinds)}")
    pooling = _read(name, f"{modules[1]['path']}/config.json")
    legacy = [
        key.removeprefix("pooling_mode_") for key, on in pooling.items() if key.startswith("pooling_mode_") and on
    ]
    modes = pooling.get("pooling_mode") or [_LEGACY_MODES.get(own, own) for own in legacy]
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in list(Pooling):
        return defaults._replace(unsupported=f"it pools by {mode or 'a missing config'}")
    if not pooling.get("include_prompt", True):
        return defaults._replace(unsupported="its pooling leaves the prompt out")
    return defaults._replace(pooling=Pooling(mode))


def sentence_files(name: str) -> dict[str, str]:
    """Each file's place in a checkpoint, and where it is now."""
    modules = _read(name, "modules.json")
    folders = [own["path"] for own in modules if own["path"] and Path(own["path"]).name == own["path"] != ".."]
    inner = [f"{own}/{file}" for own in folders for file in ("config.json", "model.safetensors", "pytorch_model.bin")]
    found = {file: optional_file(name, file) for file in (*_SETTINGS, *inner)} if modules else {}
    return {file: path for file, path in found.items() if path is not None}
