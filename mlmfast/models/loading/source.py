"""Where a checkpoint's files are: in a folder, or on the hub at some revision."""

import functools
import json
import shutil
import tempfile
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from transformers.utils import cached_file

from mlmfast.errors import UsageError
from mlmfast.settings import ModelSettings

MODULES, ADAPTER_CONFIG = "modules.json", "adapter_config.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "model.safetensors.index.json")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.revision is not None and Path(self.name).is_dir():
            raise UsageError(f"{self.name}: a folder has no revisions; give a name on the hub, or no revision")

    @classmethod
    def of(cls, settings: ModelSettings) -> Self:
        return cls(settings.model, settings.revision)

    def __str__(self) -> str:
        return self.name

    def file(self, path: str) -> str | None:
        """Its place on this machine, if the checkpoint has it, or else the base model of its adapter."""
        return self.own_file(path) or (self.base.file(path) if self.base else None)

    def own_file(self, path: str) -> str | None:
        quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        return cached_file(self.name, path, revision=self.revision, token=self.token, **quiet)

    def json(self, path: str) -> Any:
        """Empty if the checkpoint lacks the file."""
        return _parsed(self.file(path))

    @functools.cached_property
    def has_adapter(self) -> bool:
        return self.own_file(ADAPTER_CONFIG) is not None

    @property
    def own_weights(self) -> str | None:
        return next(filter(None, map(self.own_file, _WEIGHTS)), None)

    @functools.cached_property
    def base(self) -> "Checkpoint | None":
        """The model that its adapter belongs to, unless that model's weights lie beside the adapter."""
        if not self.has_adapter or self.own_weights is not None:
            return None
        settings = _parsed(self.own_file(ADAPTER_CONFIG))
        name = settings.get("base_model_name_or_path") if isinstance(settings, dict) else None
        if not name or not isinstance(name, str) or Path(name).resolve() == Path(self.name).resolve():
            raise UsageError(f"{self.name}: its {ADAPTER_CONFIG} names no other model as base_model_name_or_path")
        base = Checkpoint(name, None if Path(name).is_dir() else settings.get("revision"), self.token)
        try:
            is_adapter_alone = base.has_adapter and base.own_weights is None
        except (OSError, ValueError) as error:
            raise UsageError(f"{self.name}: its adapter's base model, {name}, is not to be found") from error
        if is_adapter_alone:
            raise UsageError(f"{self.name}: its adapter's base model, {name}, is only an adapter itself")
        return base

    @functools.cached_property
    def scratch(self) -> Path:
        """A folder that lasts as long as this object."""
        folder = tempfile.mkdtemp(prefix="mlmfast-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)

    @functools.cached_property
    def modules(self) -> list[dict[str, Any]]:
        """Those that sentence-transformers lists. Each has its files in a folder of the checkpoint, or at its top."""
        modules = self.json(MODULES) or []
        for module in modules:
            if not (isinstance(module, dict) and all(isinstance(module.get(key), str) for key in ("path", "type"))):
                raise UsageError(f"{self.name}: each entry of its {MODULES} must have a path and a type")
            if Path(module["path"]).is_absolute() or ".." in Path(module["path"]).parts:
                raise UsageError(f"{self.name}: its {MODULES} names {module['path']}, which is outside the checkpoint")
        return modules

    @property
    def subfolder(self) -> str:
        """Of the model and its tokenizer. Early versions of sentence-transformers kept them in `0_Transformer`."""
        has_own = self.modules and self.modules[0]["type"].endswith(".Transformer")
        return self.modules[0]["path"] if has_own else ""

    @property
    def options(self) -> dict[str, Any]:
        """For transformers' `from_pretrained`."""
        return {"revision": self.revision, "token": self.token, "subfolder": self.subfolder}


def _parsed(path: str | None) -> Any:
    try:
        return {} if path is None else json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from error
