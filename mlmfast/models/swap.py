"""Giving one module instance another forward pass, by swapping its class for a look-alike subclass.

Assigning `instance.forward` would break pickling and DataParallel and turn gradient checkpointing off. A subclass
with a name of its own would leak that name into saved configs, and transformers finds what to capture by name.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from mlmfast.models.compat import encoder, heads, masked_lm
from mlmfast.models.compat.apart import kept_apart, texts_in
from mlmfast.models.compat.arguments import Arguments
from mlmfast.models.compat.recognition import unrecognised
from mlmfast.models.compat.stock_path import classes_in, warn_of_stock_path
from mlmfast.models.compat.untraced import remember
from mlmfast.models.engine import embeddings, held_layers
from mlmfast.models.engine.family import Family, Head, HeadKind
from mlmfast.models.engine.survey import MEMORY
from mlmfast.models.families import family_of_class

_FORWARDS = {
    HeadKind.MASKED_LM: masked_lm.forward,
    HeadKind.PRE_TRAINING: masked_lm.pre_training_forward,
    HeadKind.SEQUENCES: heads.pooled_forward,
    HeadKind.CHOICES: heads.pooled_forward,
    HeadKind.TOKENS: heads.token_forward,
    HeadKind.UNMASKED_TOKENS: heads.unmasked_token_forward,
    HeadKind.ANSWERS: heads.answer_forward,
}
_SET_ON_SOME_INSTANCES = {
    "_skips_padding": None,  # by `optimize`
    "_is_probe": False,
}


def swap_class(module: nn.Module) -> bool:
    """Whether the module had stock's forward, and now has ours."""
    fast = fast_class(type(module))
    if fast is not None:
        module.__class__ = fast
        remember(module)
    return fast is not None


def restore_classes(model: nn.Module) -> None:
    for module in model.modules():
        module.__class__ = getattr(module, "_stock_class", type(module))
        module.__dict__.pop(MEMORY, None)


def fast_class(stock: Any) -> type[nn.Module] | None:
    """The class to swap in for `stock`, or None if it is not one whose forward pass we know."""
    return _fast_class(stock, stock.forward)


@functools.cache
def _fast_class(stock: type[nn.Module], forward: object) -> type[nn.Module] | None:
    """It shows its `forward`'s signature, so one that was made under a patch does not outlast the patch."""
    family = family_of_class(stock)
    members = None if family is None else _members(stock, family)
    if members is None:
        return None
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    ours = {"__reduce_ex__": _reduce, "_stock_class": stock, "_family": family, "_fast_class": staticmethod(fast_class)}
    fast: Any = type(stock.__name__, (stock,), names | ours | _SET_ON_SOME_INSTANCES | members)
    fast._our_forward = fast.forward  # By now transformers may have wrapped it.
    return fast


def _members(stock: type[nn.Module], family: Family) -> dict[str, Any] | None:
    """A subclass of a model keeps a forward of its own. One of a layer could change any part, and is left alone."""
    if stock in (family.embeddings_class, family.layer_class):
        return {"forward": held_layers.forward if stock is family.layer_class else embeddings.forward}
    for known, head in ((family.base_class, None), *family.heads.items()):
        if issubclass(stock, known) and inspect.unwrap(stock.forward) is inspect.unwrap(known.forward):
            ours = encoder.forward if head is None else _FORWARDS[head.task]
            return {"forward": _in_place_of(stock, head, ours), "_head": head, "_known_class": known}
    return None


def _in_place_of(
    stock: type[nn.Module], head: Head | None, ours: Callable[[Any, Arguments], Any]
) -> Callable[..., Any]:
    """Families order their arguments differently, and Trainer, PEFT and pipelines read which ones there are."""
    relied_on, names = (stock, *classes_in({} if head is None else head.expected)), _positional_names(stock.forward)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False)) | kwargs if args else kwargs
        # A head that is patched may read any position, and so gets the whole result of the packed encoder.
        if "handover" not in kwargs and (reason := unrecognised(*relied_on)):
            warn_of_stock_path(self.base_model, reason)
            if texts_in(self, arguments) is None:
                return stock.forward(self, *args, **kwargs)
            return kept_apart(self, arguments, lambda call: stock.forward(self, **call))
        if len(arguments) != len(args) + len(kwargs):
            inspect.signature(stock.forward).bind(self, *args, **kwargs)  # It raises what Python would.
        return ours(self, arguments)

    forward.__signature__, forward.__doc__ = inspect.signature(stock.forward), ours.__doc__  # type: ignore[attr-defined]
    return forward


def _positional_names(forward: Callable[..., Any]) -> tuple[str, ...]:
    parameters = inspect.signature(forward).parameters.items()
    return tuple(name for name, given in parameters if given.kind is given.POSITIONAL_OR_KEYWORD)[1:]


def _reduce(module: Any, protocol: int) -> Any:
    """Pickle finds a class by its name, and that name leads to stock's."""
    if "_stock_class" not in vars(type(module)):
        return object.__reduce_ex__(module, protocol)
    state = {name: value for name, value in module.__getstate__().items() if name != MEMORY}
    return empty_instance, (module._stock_class,), state


def empty_instance(stock: Any) -> nn.Module:
    """Pickled models name this function, so it must keep its name and its module."""
    module = object.__new__(fast_class(stock) or stock)
    remember(module)
    return module
