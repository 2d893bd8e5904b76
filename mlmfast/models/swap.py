"""Giving one module instance another forward pass, by swapping its class for a look-alike subclass.

Assigning `instance.forward` would break pickling and DataParallel and turn gradient checkpointing off. A subclass
with a name of its own would leak that name into saved configs, and transformers finds what to capture by name.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from mlmfast.models.engine import embeddings, encoder, heads, layer, masked_lm
from mlmfast.models.engine.family import Family, Task
from mlmfast.models.engine.request import Arguments
from mlmfast.models.families import family_of_class

_FORWARDS = {
    Task.MASKED_LM: masked_lm.forward,
    Task.PRE_TRAINING: masked_lm.pre_training_forward,
    Task.SEQUENCES: heads.pooled_forward,
    Task.CHOICES: heads.pooled_forward,
    Task.TOKENS: heads.token_forward,
    Task.UNMASKED_TOKENS: heads.unmasked_token_forward,
    Task.ANSWERS: heads.answer_forward,
}


@functools.cache
def fast_class(stock: type[nn.Module]) -> type[nn.Module] | None:
    """The class to swap in for `stock`, or None if it is not one whose forward pass we know."""
    family = family_of_class(stock)
    members = None if family is None else _members(stock, family)
    if members is None:
        return None
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    ours = {"__reduce_ex__": _reduce, "_stock_class": stock, "_family": family}
    unprepared = {"_prepared_layers": None, "_kept_blocks": None}  # engine/preparation.py sets them on instances.
    return type(stock.__name__, (stock,), names | ours | unprepared | members)


def _members(stock: type[nn.Module], family: Family) -> dict[str, Any] | None:
    """A subclass of a model keeps a forward of its own. One of a layer could change any part, and is left alone."""
    if stock in (family.embeddings_class, family.layer_class):
        return {"forward": layer.forward if stock is family.layer_class else embeddings.forward}
    for known, head in ((family.base_class, None), *family.heads.items()):
        if issubclass(stock, known) and inspect.unwrap(stock.forward) is inspect.unwrap(known.forward):
            ours = encoder.forward if head is None else _FORWARDS[head.task]
            return {"forward": _with_signature(ours, inspect.signature(stock.forward)), "_head": head}
    return None


def _with_signature(ours: Callable[[Any, Arguments], Any], signature: inspect.Signature) -> Callable[..., Any]:
    """Families order their arguments differently, and Trainer, PEFT and pipelines read which ones there are."""
    names = [name for name, given in signature.parameters.items() if given.kind is given.POSITIONAL_OR_KEYWORD][1:]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False)) | kwargs
        if len(arguments) != len(args) + len(kwargs):
            signature.bind(self, *args, **kwargs)  # It raises what Python would.
        return ours(self, arguments)

    forward.__signature__, forward.__doc__ = signature, ours.__doc__  # type: ignore[attr-defined]
    return forward


def _reduce(module: Any, protocol: int) -> Any:
    """Pickle finds a class by its name, and that name leads to stock's."""
    if "_stock_class" not in vars(type(module)):
        return object.__reduce_ex__(module, protocol)
    return empty_instance, (module._stock_class,), module.__getstate__()


def empty_instance(stock: Any) -> nn.Module:
    """Pickled models name this function, so it must keep its name and its module."""
    return object.__new__(fast_class(stock) or stock)
