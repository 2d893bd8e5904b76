"""Remembering what was worked out about a tree of modules, for exactly as long as the tree stays as it was.

One native walk takes a digest of every module's class and attributes: numbers and texts by value, hooks by their keys,
a config by its attributes, a tensor by its type and its ties, and anything else by identity. A tensor's values, dtype
and shape are no part of it. The walk also lists the modules and tensors, so nothing that is remembered needs to hold
one, and a copy or a replica of the tree shares it.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from mlmfast.kernels import native

Found = TypeVar("Found")
MEMORY = "_mlmfast_surveys"  # the attribute that holds them, and that is left out when a module is stored
_TENSOR_TYPES = (nn.Parameter, Tensor)
_MOST_MISSES = 3
_MOST_STATES = 8  # of one module, such as training and evaluating


class _State:
    """What is remembered under one digest."""

    def __init__(self, by_identity: list[Any]) -> None:
        """Once one of these objects is gone, another may come to have its address, and the digest means nothing."""
        self.findings: dict[Any, Any] = {}
        self.gone: list[Any] = []
        self._watched = [self._watch(thing) for thing in {id(thing): thing for thing in by_identity}.values()]

    def _watch(self, thing: Any) -> Any:
        try:
            return weakref.ref(thing, self.gone.append)
        except TypeError:  # It cannot be watched, and so is kept.
            return thing


class _States(dict[int, _State]):
    misses_in_a_row = 0

    def __reduce__(self) -> Any:
        return dict, ()


class Survey:
    """Neither a named tuple nor a dataclass, which FSDP would look into."""

    def __init__(
        self,
        findings: dict[Any, Any] | None,
        modules: list[nn.Module],
        tensors: list[Tensor],
        is_restless: bool = False,
    ) -> None:
        self.findings, self.modules, self.tensors = findings, modules, tensors
        self.is_restless = is_restless  # The tree changes at every call, so a recording would never be replayed.

    def span_of(self, modules: Sequence[nn.Module]) -> slice:
        """The shortest run of the tensors that has all of these modules'."""
        theirs = set(map(id, _walk()(modules, _TENSOR_TYPES, MEMORY, None)[2]))
        places = [place for place, tensor in enumerate(self.tensors) if id(tensor) in theirs]
        return slice(places[0], places[-1] + 1) if places else slice(0)

    def remembered(self, find: Callable[..., Found], *args: Any) -> Found:
        """find(*args), remembered under `find` alone. It must follow from the digest, and hold no module or tensor."""
        if self.findings is None:
            return find(*args)
        if find not in self.findings:
            self.findings[find] = find(*args)
        return self.findings[find]


def survey_of(holder: nn.Module, roots: Sequence[nn.Module | None] | None = None) -> Survey:
    """Of the roots, or else of the holder itself, which has one of our classes."""
    if torch.compiler.is_compiling():  # Its own guards watch whatever is read.
        return Survey(None, [], [])
    roots = (holder,) if roots is None else roots
    digest, modules, tensors = _walk()(roots, _TENSOR_TYPES, MEMORY, None)
    states = holder.__dict__.get(MEMORY)
    if type(states) is not _States:
        states = holder.__dict__[MEMORY] = _States()
    state = states.get(digest)
    if state is not None and not state.gone:
        states.misses_in_a_row = 0
        return Survey(state.findings, modules, tensors)
    if len(states) >= _MOST_STATES:
        states.clear()
    by_identity: list[Any] = []
    _walk()(roots, _TENSOR_TYPES, MEMORY, by_identity)
    state = states[digest] = _State(by_identity)
    states.misses_in_a_row += 1
    return Survey(state.findings, modules, tensors, is_restless=states.misses_in_a_row > _MOST_MISSES)


@functools.cache
def _walk() -> Any:
    return native.module().survey
