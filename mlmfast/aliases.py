"""transformers' names and modules under mlmfast's name, so that a script changes only its import lines.

Nothing here imports transformers until one of them is asked for.
"""

import functools
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

_OURS, _THEIRS = "mlmfast", "transformers"
_NOTHING = object()
_overridden: dict[tuple[Any, str], Any] = {}


@functools.cache
def _own_modules() -> frozenset[str]:
    return frozenset(module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]))


def _counterpart(value: Any) -> Any:
    """Only what makes a model has another. The rest must not wait for torch's import."""
    makes_models = isinstance(value, type) and hasattr(value, "from_pretrained")
    if makes_models and (hasattr(value, "_model_mapping") or hasattr(value, "forward")):
        return import_module(f"{_OURS}.models.loading.auto").optimizing_class(value)
    if getattr(value, "__name__", None) == "pipeline" and callable(value):
        return import_module(f"{_OURS}.models.loading.auto").optimizing_pipeline(value)
    return value


def top_level(name: str) -> Any:
    if name in _own_modules() and not name.startswith("_"):
        return import_module(f"{_OURS}.{name}")
    if name.startswith("_") or not hasattr(import_module(_THEIRS), name):
        raise AttributeError(f"module {_OURS!r} has no attribute {name!r}")
    return _counterpart(getattr(sys.modules[_THEIRS], name))


def from_same_package(package: str, name: str) -> Any:
    """The `__getattr__` of a package of ours that has the name of one of transformers'."""
    if name.startswith("_"):
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    if find_spec(f"{package}.{name}") is not None:
        return import_module(f"{package}.{name}")
    return _counterpart(getattr(import_module(_THEIRS + package.removeprefix(_OURS)), name))


def top_level_names() -> list[str]:
    if find_spec(_THEIRS) is None:
        return []
    return [name for name in import_module(_THEIRS).__all__ if not name.startswith("_") and "." not in name]


def override(original: Any, name: str, value: Any) -> None:
    """Passes on what is set on a stand-in for a module or a class."""
    _overridden.setdefault((original, name), vars(original).get(name, _NOTHING))
    setattr(original, name, value)


def remove_override(original: Any, name: str) -> None:
    """Tools that patch see that the name is not the stand-in's own, and so undo their patch by deleting it."""
    before = _overridden.pop((original, name), _NOTHING)
    if before is _NOTHING:
        delattr(original, name)
    else:
        setattr(original, name, before)


class _Alias(ModuleType):
    """Stands for the module of transformers that has the same name. What is set on it is set on that one."""

    def _original(self) -> ModuleType:
        return import_module(_THEIRS + self.__name__.removeprefix(_OURS))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__all__":
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return _counterpart(getattr(self._original(), name))

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__") or isinstance(value, _Alias):
            super().__setattr__(name, value)
        else:
            override(self._original(), name, value)

    def __delattr__(self, name: str) -> None:
        remove_override(self._original(), name)

    def __dir__(self) -> list[str]:
        return dir(self._original())


class _Finder(MetaPathFinder, Loader):
    """It comes last, so Python asks it only for a module that mlmfast does not have."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, *inner = name.split(".")
        if package != _OURS or any(part.startswith("_") for part in inner):
            return None
        try:
            original = find_spec(".".join([_THEIRS, *inner]))
        except ModuleNotFoundError:
            return None
        return None if original is None else ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Alias(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        assert isinstance(module, _Alias)
        module._original()


def install() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.append(_Finder())
