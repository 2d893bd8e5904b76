"""Where a checkpoint's files are: in a folder, or on the hub at some revision."""

import functools
import json
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any, Self

import huggingface_hub as hub
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

from mlmfast.errors import UsageError, first_line
from mlmfast.settings import ModelSettings

MODULES, ADAPTER_CONFIG = "modules.json", "adapter_config.json"
_RUN = "run.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "model.safetensors.index.json", "pytorch_model.bin.index.json")


class HubFailure(UsageError, OSError):
    """The hub did not say whether a file exists, or did not send it."""


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    is_resumed: bool = False  # whether a run that began from it goes on
    _fetched: dict[str, str | None] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.revision is not None and Path(self.name).is_dir():
            raise UsageError(f"{self.name}: a folder has no revisions; give a name on the hub, or no revision")

    @classmethod
    def of(cls, settings: ModelSettings, is_resumed: bool = False) -> Self:
        return cls(settings.model, settings.revision, is_resumed=is_resumed)

    def __str__(self) -> str:
        return self.name

    def file(self, path: str) -> str | None:
        """Its place on this machine, if the checkpoint has it, or else the base model of its adapter."""
        return self.own_file(path) or (self.base.file(path) if self.base else None)

    def own_file(self, path: str) -> str | None:
        """None only on the hub's word that there is no such file, or in offline mode if the cache lacks it."""
        if Path(self.name).is_dir():
            return str(Path(self.name, path)) if Path(self.name, path).is_file() else None
        if path not in self._fetched:
            self._fetched[path] = self._fetch(path)
        return self._fetched[path]

    def _fetch(self, path: str) -> str | None:
        try:
            return hub.hf_hub_download(self.name, path, revision=self.revision, token=self.token)
        except (RepositoryNotFoundError, RevisionNotFoundError, HFValidationError) as error:
            what = (
                "a model on the hub" if self.revision is None else f"a model on the hub with revision {self.revision}"
            )
            raise UsageError(
                f"{self.name}: it is neither a folder nor {what}; for a private one, set HF_TOKEN"
            ) from error
        except Exception as error:  # Each client library has its own classes for a failed transfer.
            if _is_not_found(error) or _is_not_found(error.__cause__):  # A mirror's answer comes as the cause.
                return None
            cached = hub.try_to_load_from_cache(self.name, path, revision=self.revision)
            if cached is not None or hub.is_offline_mode():
                return cached if isinstance(cached, str) else None
            raise HubFailure(
                f"{self.name}: could not fetch its {path}, without which it may give other results: "
                f"{first_line(error.__cause__ or error)}. Try again, or set HF_HUB_OFFLINE=1 to use what is cached"
            ) from error

    def may_be_uncached(self, path: str) -> bool:
        """Offline, of a file that is not in the cache: whether the hub was asked for others and never for this one.

        The cache lists what the hub did not have, unless the whole checkpoint was downloaded at once.
        """
        config = None if Path(self.name).is_dir() or not hub.is_offline_mode() else self.own_file("config.json")
        if config is None or hub.try_to_load_from_cache(self.name, path, revision=self.revision) is not None:
            return False
        snapshot = Path(config).parent
        return (snapshot.parent.parent / ".no_exist" / snapshot.name).is_dir()

    @contextmanager
    def unless_trained_here(self) -> Iterator[None]:
        """Around the refusal of a part that would go unread. A model that was trained without it does not miss it."""
        try:
            yield
        except UsageError:
            if not (self.is_resumed or "format_version" in self.json(_RUN)):
                raise

    @property
    def commit(self) -> str | None:
        """Of a model on the hub. Its cache keeps each commit's files in a folder of that name."""
        if Path(self.name).is_dir():
            return None
        fetched = next(filter(None, map(self.own_file, ("config.json", MODULES, ADAPTER_CONFIG))), None)
        return self.revision if fetched is None else Path(fetched).parent.name

    def beside_model(self, file: str) -> str:
        return str(PurePosixPath(self.subfolder, file))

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
        except HubFailure:
            raise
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
        """For transformers' `from_pretrained`, which would otherwise ask whether to run the checkpoint's code."""
        return {"revision": self.revision, "token": self.token, "subfolder": self.subfolder, "trust_remote_code": False}


def _is_not_found(error: BaseException | None) -> bool:
    return isinstance(error, HfHubHTTPError) and error.response.status_code == HTTPStatus.NOT_FOUND


def _parsed(path: str | None) -> Any:
    try:
        return {} if path is None else json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from error
