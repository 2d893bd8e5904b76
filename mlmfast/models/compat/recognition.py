"""Whether the code that the packed path skips is patched. What transformers' own code computes is probe.py's to judge.

A class's `forward` is followed into the methods and functions that it names, as far as the models' own files go. Each
must be a library's own. That is worked out once. Afterwards a call only checks that each name still leads to the same
object.
"""

import functools
import inspect
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.loss import loss_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from mlmfast.models.compat.names_read import DottedName, names_read

_LIBRARIES = ("torch", "transformers", "kernels", "numpy")  # transformers wraps some functions in classes of `kernels`.
_FOLLOWED_HOMES = ("transformers.models.", "transformers.activations", "transformers.loss.")
_MAKERS_OF_PATCHES = ("functools", "unittest")  # of the standard library
_INLINED = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.Dropout, nn.Identity, nn.SiLU, nn.CrossEntropyLoss)


class Watch(NamedTuple):
    owner: Any
    name: str
    value: Any


class Inspection:
    """Of one class or function."""

    def __init__(self) -> None:
        self._seen = set[int]()
        self.watches: list[Watch] = []
        self.helpers: list[str] = []  # the methods that a forward calls
        self.patched: str | None = None  # the first name that leads to no library's code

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
        if name not in ("forward", "__call__"):
            self.helpers.append(name)
        key = f"{home.__name__}.{name}"
        writer = getattr(inspect.unwrap(value), "__qualname__", "").partition(".")[0]
        if name == "forward" and writer not in ("forward", *(ancestor.__name__ for ancestor in kind.__mro__)):
            self.patched = self.patched or key
        self._callable(key, value, (kind, home), is_followed)

    def _callable(self, key: str, value: Any, classes: tuple[type, type] | None, is_followed: bool) -> None:
        *wrappers, inner = _layers_of(value)
        functions = [layer for layer in (*wrappers, inner) if isinstance(layer, FunctionType)]
        self.watches += [Watch(function, "__code__", function.__code__) for function in functions]
        if not all(map(_is_a_librarys, (*wrappers, inner))):
            self.patched = self.patched or key
            return
        if not isinstance(inner, FunctionType) or id(inner) in self._seen:
            return
        if is_followed or inner.__globals__.get("__name__", "").startswith(_FOLLOWED_HOMES):
            self._seen.add(id(inner))
            for dotted in names_read(inner.__code__, inner.__code__.co_filename):
                self._follow(dotted, inner, classes)

    def _follow(self, dotted: DottedName, function: FunctionType, classes: tuple[type, type] | None) -> None:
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
        return package in _LIBRARIES or _is_standard(package)
    if isinstance(value, type) and value.__module__.partition(".")[0] in sys.stdlib_module_names:
        return True
    package = (value if isinstance(value, type) else type(value)).__module__.partition(".")[0]
    is_plumbing = package in ("builtins", "typing", "collections") and not inspect.ismethod(value)
    return package in _LIBRARIES or is_plumbing or isinstance(value, functools._lru_cache_wrapper)


def _is_standard(package: str) -> bool:
    return package in sys.stdlib_module_names and package not in _MAKERS_OF_PATCHES


class _Inspections:
    def __init__(self) -> None:
        self._kept: dict[Any, Inspection] = {}
        self.generation = 0

    def of(self, subject: Any, name: str | None = None) -> Inspection:
        """Of a class, or with its `name` of a function."""
        inspection = self._kept.get(subject)
        if inspection is None or not inspection.is_current():
            self.generation += inspection is not None
            inspection = Inspection().of_class(subject) if name is None else Inspection().of_function(name, subject)
            self._kept[subject] = inspection
        return inspection

    def last_of(self, kind: type) -> Inspection:
        return self._kept[kind]


_inspections = _Inspections()


def generation() -> int:
    """It rises whenever code that was inspected turns out to have changed."""
    return _inspections.generation


def _reason(inspection: Inspection) -> str | None:
    return None if inspection.patched is None else f"{inspection.patched} is patched"


@torch.compiler.assume_constant_result  # So a compiled model is checked as it is traced.
def unrecognised(*kinds: type) -> str | None:
    """The reason, if one of these classes is patched."""
    for kind in kinds:
        if reason := _reason(_inspections.of(kind)):
            return reason
    return None


@torch.compiler.assume_constant_result
def helper_methods(*kinds: type) -> tuple[str, ...]:
    """Those that the forwards of these classes call, which `unrecognised` has just passed."""
    return tuple({name: None for kind in kinds for name in _inspections.last_of(kind).helpers})


@torch.compiler.assume_constant_result
def only_wraps_ours(kind: Any) -> bool:
    """transformers wraps the forward of each subclass of a layer, such as the one that FSDP makes of ours."""
    for layer in _layers_of(kind.forward):
        if layer is kind._our_forward or not _is_a_librarys(layer):
            return layer is kind._our_forward
    return False


@torch.compiler.assume_constant_result
def unrecognised_attention(implementation: str | None) -> str | None:
    """A model looks its attention up by name, and another function may have been registered under that name."""
    if implementation not in ALL_ATTENTION_FUNCTIONS:
        return None
    return _reason(_inspections.of(ALL_ATTENTION_FUNCTIONS[implementation], f"the attention {implementation!r}"))


@torch.compiler.assume_constant_result
def unrecognised_loss(name: str | None) -> str | None:
    """The same for a loss."""
    function = loss_utils.LOSS_MAPPING.get(name)
    return None if function is None else _reason(_inspections.of(function, f"loss_utils.{name}Loss"))
