"""Where a checkpoint's files are: in a folder, or on the hub at some revision."""

import functools
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from transformers.utils import cached_file

from mlmfast.errors import UsageError
from mlmfast.settings import ModelSettings

MODULES = "modules.json"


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
        """Its place on this machine, if the checkpoint has it."""
        quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        return cached_file(self.name, path, revision=self.revision, token=self.token, **quiet)

    def json(self, path: str) -> Any:
        """Empty if the checkpoint lacks the file."""
        found = self.file(path)
        try:
            return {} if found is None else json.loads(Path(found).read_bytes())
        except ValueError as error:
            raise UsageError(f"{found}: {error}") from error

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
