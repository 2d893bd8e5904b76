"""Whether a module's class still has the code that the packed path was tested against, and does in its place.

A class's `forward` is followed into the methods and functions that it names. Those of a model's own file must have a
fingerprint in known_code.json. Any other must be torch's or transformers' own, and so not a patch. That is worked out
once. Afterwards a call only checks that each name still leads to the same object.
"""

import functools
import inspect
import json
import sys
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.loss import loss_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from mlmfast.models.engine.fingerprints import read

KNOWN_CODE = Path(__file__).with_name("known_code.json")
_FINGERPRINTS: dict[str, list[str]] = json.loads(KNOWN_CODE.read_text())["fingerprints"]
_LIBRARIES = ("torch", "transformers", "kernels")  # transformers wraps some functions in classes of `kernels`.
_INLINED = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.Dropout, nn.Identity, nn.SiLU, nn.CrossEntropyLoss)


def _helper_methods() -> dict[str, list[str]]:
    helpers: dict[str, list[str]] = {}
    for key in _FINGERPRINTS:
        _, *owner, name = key.split(".")
        if owner and name != "forward":
            helpers.setdefault(owner[0], []).append(name)
    return helpers


HELPER_METHODS = _helper_methods()  # by the name of a class, those that its forward calls


class Watch(NamedTuple):
    owner: Any
    name: str
    value: Any


class Inspection:
    """Of one class or function. `is_known` judges a fingerprint, or gives None for a name that it has none for."""

    def __init__(self, is_known: Callable[[str, str | None], bool | None]) -> None:
        self._is_known, self._seen = is_known, set[int]()
        self.watches: list[Watch] = []
        self.changed: str | None = None  # the first name that is not recognised

    def is_current(self) -> bool:
        for owner, name, value in self.watches:  # noqa: SIM110 (a generator takes twice as long)
            if getattr(owner, name, None) is not value:
                return False
        return True

    def of_class(self, kind: type) -> "Inspection":
        home = _library_ancestor(kind)
        if home is not None and id(kind) not in self._seen:
            self._seen.add(id(kind))
            self._method(kind, home, "__call__", is_followed=False)
            self._method(kind, home, "forward", is_followed=True)
        return self

    def of_function(self, name: str, function: Any) -> "Inspection":
        self._callable(name, function, None, is_followed=True)
        return self

    def _method(self, kind: type, home: type, name: str, is_followed: bool) -> None:
        owner = getattr(kind, "_stock_class", kind) if name == "forward" else kind  # Ours stands for that one's.
        value = getattr(owner, name, None)
        if inspect.ismethod(value) or not callable(value):  # A class method is a new object at each look.
            return
        self.watches.append(Watch(owner, name, value))
        key = f"{_short(home.__module__)}.{home.__name__}.{name}"
        writer = getattr(inspect.unwrap(value), "__qualname__", "").partition(".")[0]
        if name == "forward" and writer not in ("forward", *(ancestor.__name__ for ancestor in kind.__mro__)):
            self.changed = self.changed or key
        self._callable(key, value, (kind, home), is_followed)

    def _callable(self, key: str, value: Any, classes: tuple[type, type] | None, is_followed: bool) -> None:
        *wrappers, inner = _layers_of(value)
        functions = [layer for layer in (*wrappers, inner) if isinstance(layer, FunctionType)]
        self.watches += [Watch(function, "__code__", function.__code__) for function in functions]
        reading, is_known = None, self._is_known(key, None)
        if isinstance(inner, FunctionType) and (is_followed or is_known is not None):
            reading = read(inner.__code__, inner.__code__.co_filename)
        if is_known is not None and reading is not None:
            is_known = self._is_known(key, reading.fingerprint)
        elif is_known is None or not isinstance(inner, FunctionType):
            is_known = _is_a_librarys(inner)
        if not (is_known and all(map(_is_a_librarys, wrappers))):
            self.changed = self.changed or key
        elif reading is not None and id(inner) not in self._seen:
            self._seen.add(id(inner))
            for dotted in reading.names:
                self._follow(dotted, inner, classes)

    def _follow(self, dotted: tuple[str, ...], function: FunctionType, classes: tuple[type, type] | None) -> None:
        if dotted[0] == "self":
            if classes is not None and len(dotted) > 1:
                self._method(*classes, dotted[1], is_followed=False)
            return
        if dotted[0] in function.__code__.co_varnames:
            return
        owner = sys.modules.get(function.__globals__["__name__"])
        for name in dotted:
            if not isinstance(owner, ModuleType) or not hasattr(owner, name):
                return
            value = getattr(owner, name)
            if callable(value):
                self.watches.append(Watch(owner, name, value))
                self._callable(f"{_short(owner.__name__)}.{name}", value, None, is_followed=False)
                kind = value if isinstance(value, type) else type(value)
                if issubclass(kind, nn.Module):  # such as a loss, or an activation that is kept as a global
                    self.of_class(kind)
            owner = value


def _short(module: str) -> str:
    return module.rpartition(".")[2]


def _library_ancestor(kind: type) -> type | None:
    """The class whose code this one should have. A class of the user's own has none, and is called."""
    for ancestor in kind.__mro__:
        is_transformers = ancestor.__module__.startswith(("transformers.models.", "transformers.activations"))
        if (is_transformers and _function_in(ancestor) is None) or (ancestor is kind and kind in _INLINED):
            return ancestor
    return None


def _layers_of(value: Any) -> Iterator[Any]:
    """A decorated function's wrappers, and then itself. `functools.wraps` makes a patch look like one of them."""
    while value is not None:
        yield value
        attributes = {} if isinstance(value, type) else getattr(value, "__dict__", {})
        scripted = attributes.get("_torchdynamo_inline")  # TorchScript keeps the function there.
        value = attributes.get("__wrapped__") or scripted or _function_in(type(value))


def _function_in(kind: type) -> Any:
    """Where the package `kernels` is installed, transformers has it make some functions into modules."""
    if not (issubclass(kind, nn.Module) and kind.__name__ == "Func"):
        return None
    return inspect.getclosurevars(kind.forward).nonlocals.get("func")


def _is_a_librarys(value: Any) -> bool:
    """A function is judged by where it was written, which `functools.wraps` cannot change."""
    if isinstance(value, BuiltinFunctionType):
        return True
    if isinstance(value, FunctionType):
        package = value.__globals__.get("__name__", "").partition(".")[0]
        return package in _LIBRARIES or package in ("contextlib", "typing")
    package = (value if isinstance(value, type) else type(value)).__module__.partition(".")[0]
    is_plumbing = package in ("builtins", "typing", "collections") and not inspect.ismethod(value)
    return package in _LIBRARIES or is_plumbing or isinstance(value, functools._lru_cache_wrapper)


def _is_in_table(key: str, fingerprint: str | None) -> bool | None:
    return fingerprint in _FINGERPRINTS[key] if key in _FINGERPRINTS else None


_inspections: dict[Any, Inspection] = {}


def _reason(key: str) -> str:
    name = key.partition(".")[2] if key.count(".") > 1 else key
    return f"{name} is patched, or in transformers {_release()} is not the code that mlmfast was tested against"


@functools.cache
def _release() -> str:
    return metadata.version("transformers")


@torch.compiler.assume_constant_result  # So a compiled model is checked as it is traced.
def unrecognised(*kinds: type) -> str | None:
    """The reason, if one of these classes has other code than the packed path knows."""
    for kind in kinds:
        inspection = _inspections.get(kind)
        if inspection is None or not inspection.is_current():
            inspection = _inspections[kind] = Inspection(_is_in_table).of_class(kind)
        if inspection.changed is not None:
            return _reason(inspection.changed)
    return None


@torch.compiler.assume_constant_result
def only_wraps_ours(kind: Any) -> bool:
    """transformers wraps the forward of each subclass of a layer, such as the one that FSDP makes of ours."""
    for layer in _layers_of(kind.forward):
        if layer is kind._our_forward or not _is_a_librarys(layer):
            return layer is kind._our_forward
    return False


def _unrecognised_function(key: str, function: Any) -> str | None:
    inspection = _inspections.get(function)
    if inspection is None or not inspection.is_current():
        inspection = _inspections[function] = Inspection(_is_in_table).of_function(key, function)
    return inspection.changed and _reason(inspection.changed)


@torch.compiler.assume_constant_result
def unrecognised_attention(implementation: str | None) -> str | None:
    """A model looks its attention up by name, and another function may have been registered under that name."""
    if implementation not in ALL_ATTENTION_FUNCTIONS:
        return None
    return _unrecognised_function(f"the attention {implementation!r}", ALL_ATTENTION_FUNCTIONS[implementation])


@torch.compiler.assume_constant_result
def unrecognised_loss(name: str | None) -> str | None:
    """The same for a loss."""
    function = loss_utils.LOSS_MAPPING.get(name)
    return None if function is None else _unrecognised_function(f"loss_utils.{name}Loss", function)
