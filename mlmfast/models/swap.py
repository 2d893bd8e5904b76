"""Giving one module instance another forward pass, by swapping its class for a look-alike subclass.

Assigning `instance.forward` would break pickling and DataParallel and turn gradient checkpointing off. A subclass
with a name of its own would leak that name into saved configs, and transformers finds what to capture by name.
"""

import functools
import inspect
from typing import Any

from torch import nn

from mlmfast.models import bert, embeddings, encoder, layer, masked_lm

FAMILIES = (bert.FAMILY,)


@functools.cache
def fast_class(stock: type[nn.Module]) -> type[nn.Module] | None:
    """The class to swap in for `stock`, or None if it is not one whose forward pass we know."""
    for family in FAMILIES:
        # A subclass of a model keeps a forward of its own. One of a layer could change any part, and is left alone.
        for known, forward, subclasses in (
            (family.base_class, encoder.forward, True),
            (family.masked_lm_class, masked_lm.forward, True),
            (family.embeddings_class, embeddings.forward, False),
            (family.layer_class, layer.forward, False),
        ):
            inherits = subclasses and issubclass(stock, known)
            if stock is known or (inherits and inspect.unwrap(stock.forward) is inspect.unwrap(known.forward)):
                names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
                ours = {"forward": forward, "__reduce_ex__": _reduce, "_stock_class": stock, "_family": family}
                return type(stock.__name__, (stock,), names | ours)
    return None


def _reduce(module: Any, protocol: int) -> Any:
    """Pickle finds a class by its name, and that name leads to stock's."""
    if "_stock_class" not in vars(type(module)):
        return object.__reduce_ex__(module, protocol)
    return empty_instance, (module._stock_class,), module.__getstate__()


def empty_instance(stock: Any) -> nn.Module:
    """Pickled models name this function, so it must keep its name and its module."""
    return object.__new__(fast_class(stock) or stock)
