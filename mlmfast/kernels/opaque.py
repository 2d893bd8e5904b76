"""How launchers meet tracing: as custom ops under torch.compile, and shape-only on tensors without data.

A custom op takes flat arguments and returns distinct tensors, while a launcher takes and returns named tuples. This
file translates between the two, from the launcher's annotations.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar, get_args, get_origin, get_type_hints

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from mlmfast.recording.slots import Slot

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_ABSENT = torch.int8  # Among an op's results, an empty tensor of this dtype stands for None.


def has_data(tensor: Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, (FakeTensor, Slot)))


def opaque(launcher: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes a launcher one node of a compiled graph. Eager calls skip the dispatcher, which costs host time.

    The launcher must change no argument, or else have a name that ends in an underscore, change its first argument
    and return nothing. It is its own shape function, so it must run nothing on tensors without data. It must draw
    nothing from torch's generator, because a compiler takes equal calls for one.

    An argument may be a named tuple of plain values. The result is a tensor, a list or tuple of tensors, or a named
    tuple whose members are tensors, named tuples or None.
    """
    annotations, parameters = get_type_hints(launcher), inspect.signature(launcher).parameters
    groups = {name: _named_tuple_in(annotations[name]) for name in parameters}
    names = tuple(parameters)
    defaults = {name: given.default for name, given in parameters.items() if given.default is not given.empty}
    op, rebuild = _register(launcher, annotations, groups), _result_builder(annotations["return"])
    is_group = tuple(group is not None for group in groups.values())

    def traced(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        flat: list[Any] = []
        for place, name in enumerate(names):
            value = args[place] if place < len(args) else kwargs[name] if name in kwargs else defaults[name]
            flat.extend(value if is_group[place] else [value])
        return rebuild(op(*flat))

    @functools.wraps(launcher)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return traced(args, kwargs) if torch.compiler.is_dynamo_compiling() else launcher(*args, **kwargs)

    return call


def _named_tuple_in(annotation: Any) -> Any:
    """The class, if the annotation is a named tuple or an optional one."""
    return next((kind for kind in (annotation, *get_args(annotation)) if hasattr(kind, "_fields")), None)


@functools.cache
def _members(group: Any) -> dict[str, Any]:
    return get_type_hints(group)


def _register(launcher: Callable[..., Any], annotations: dict[str, Any], groups: dict[str, Any]) -> Any:
    """The custom op, in which each named tuple is a run of arguments and the result is a list."""
    flat_annotations: dict[str, Any] = {}
    for name, group in groups.items():
        if group is None:
            flat_annotations[name] = annotations[name]
        else:
            flat_annotations |= {f"{name}_{field}": kind for field, kind in _members(group).items()}
    in_place = launcher.__name__.endswith("_")

    def flat_launcher(*flat: Any) -> list[Tensor] | None:
        values = iter(flat)
        arguments = {
            name: next(values) if group is None else group(*(next(values) for _ in group._fields))
            for name, group in groups.items()
        }
        result = launcher(**arguments)
        return None if in_place else _distinct_tensors(_leaves(result, annotations["return"]), flat)

    flat_launcher.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=kind)
            for name, kind in flat_annotations.items()
        ],
        return_annotation=None if in_place else list[Tensor],
    )
    # Every backend has launchers of the same names.
    place = launcher.__module__.removeprefix("mlmfast.").removeprefix("kernels.").replace(".", "_")
    changed = list(flat_annotations)[:1] if in_place else []
    op = torch.library.custom_op(
        f"mlmfast::{place}_{launcher.__name__}".strip("_"), flat_launcher, mutates_args=changed
    )
    op.register_fake(flat_launcher)
    return op


def _leaves(result: Any, annotation: Any) -> list[Tensor | None]:
    """An absent named tuple gives a None for each of its leaves, so that every leaf has a fixed place."""
    group = _named_tuple_in(annotation)
    if group is None:
        return list(result) if isinstance(result, list | tuple) else [result]
    members = _members(group).items()
    return [leaf for field, kind in members for leaf in _leaves(getattr(result, field, None), kind)]


def _distinct_tensors(leaves: list[Tensor | None], arguments: tuple[Any, ...]) -> list[Tensor]:
    """Contiguous tensors that share memory with no argument and not with each other, as a custom op's must."""
    given = [item for argument in arguments for item in (argument if isinstance(argument, list) else [argument])]
    taken = {item.untyped_storage()._cdata for item in given if isinstance(item, Tensor)}
    tensors = []
    for leaf in leaves:
        if leaf is None:
            leaf = next(other for other in leaves if other is not None).new_empty(0, dtype=_ABSENT)
        elif leaf.untyped_storage()._cdata in taken or not leaf.is_contiguous():
            leaf = leaf.clone(memory_format=torch.contiguous_format)
        taken.add(leaf.untyped_storage()._cdata)
        tensors.append(leaf)
    return tensors


class _Member(NamedTuple):
    start: int
    stop: int
    optional: bool
    build: Callable[[Any], Any]


def _result_builder(annotation: Any) -> Callable[[Any], Any]:
    """The function that makes a launcher's result of its op's. All reading of annotations is done before tracing."""
    if annotation is type(None) or get_origin(annotation) is list:
        return lambda tensors: tensors
    if get_origin(annotation) is tuple:
        return lambda tensors: tuple(tensors)
    group = _named_tuple_in(annotation)
    if group is None:
        return lambda tensors: tensors[0]
    members, start = [], 0
    for kind in _members(group).values():
        stop = start + len(_leaves(None, kind))
        members.append(_Member(start, stop, type(None) in get_args(kind), _result_builder(kind)))
        start = stop

    def build_group(tensors: list[Tensor]) -> Any:
        values = []
        for start, stop, optional, build in members:
            values.append(None if optional and tensors[start].dtype == _ABSENT else build(tensors[start:stop]))
        return group(*values)

    return build_group
