"""Remembering what was worked out about a tree of modules, for exactly as long as the tree stays as it was.

One native walk takes a digest of every module's class and attributes: numbers and texts by value, hooks by their keys,
a config by its attributes, a tensor by its type and its ties, and anything else by identity. A tensor's values, dtype
and shape are no part of it. The walk also lists the modules and tensors, so nothing that is remembered needs to hold
one, and a copy or a replica of the tree shares it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from mlmfast.kernels import native

Found = TypeVar("Found")
MEMORY = "_mlmfast_surveys"  # the attribute that holds them, and that is left out when a module is stored
_TENSOR_TYPES = (nn.Parameter, Tensor)
_MOST_STATES = 8  # of one module, such as training and evaluating


class _State(NamedTuple):
    findings: dict[Any, Any]
    pinned: list[Any]  # While these live, no other object can come to have their addresses.


class _States(dict[int, _State]):
    def __reduce__(self) -> Any:
        return dict, ()


class Survey:
    """Neither a named tuple nor a dataclass, which FSDP would look into."""

    def __init__(self, findings: dict[Any, Any] | None, modules: list[nn.Module], tensors: list[Tensor]) -> None:
        self.findings, self.modules, self.tensors = findings, modules, tensors

    def span_of(self, modules: Sequence[nn.Module]) -> slice:
        """The shortest run of the tensors that has all of these modules'."""
        theirs = set(map(id, _walk()(modules, _TENSOR_TYPES, MEMORY, None)[2]))
        places = [place for place, tensor in enumerate(self.tensors) if id(tensor) in theirs]
        return slice(places[0], places[-1] + 1) if places else slice(0)

    def remembered(self, find: Callable[..., Found], *args: Any) -> Found:
        """find(*args), whose answer must follow from the digest, and must hold no module or tensor."""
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
    state = None if states is None else states.get(digest)
    if state is None:
        if type(states) is not _States or len(states) >= _MOST_STATES:
            states = holder.__dict__[MEMORY] = _States()
        state = states[digest] = _State({}, [])
        _walk()(roots, _TENSOR_TYPES, MEMORY, state.pinned)
    return Survey(state.findings, modules, tensors)


@functools.cache
def _walk() -> Any:
    return native.module().survey
