"""`optimize`, and the stand-ins for transformers' model classes and `pipeline` that call it."""

import functools
import warnings
from abc import ABCMeta
from collections.abc import Callable
from os import PathLike
from typing import Any, TypeVar

import transformers
from torch import nn

from mlmfast import aliases
from mlmfast.models.engine.plain import is_fast
from mlmfast.models.families import UnknownLayout
from mlmfast.models.loading.hub_kernels import leave_out_hub_kernels, loading_options
from mlmfast.models.sentence_readers import skip_padding_under_pooling
from mlmfast.models.swap import swap_class

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def optimize(module: AnyModule, *, skip_padding: bool | None = None) -> AnyModule:
    """Speeds up every supported encoder inside `module`, in place, and returns `module`.

    Parameters, module tree and `state_dict` keys stay as they are. Calling it twice is harmless.

    Args:
        skip_padding: whether these models leave padding uncomputed, where a call does not say. Unlike the same key of
            a config, it is not saved with a checkpoint.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    found, cause = False, ""
    for name, submodule in module.named_modules():
        try:
            is_swapped = swap_class(submodule)
        except UnknownLayout as error:
            is_swapped, cause = False, f", because {error}"
        if is_swapped and "forward" in vars(submodule):
            warnings.warn(
                f"mlmfast: {name or 'the model'} has a `forward` attribute of its own, which hides the fast one. "
                "Call optimize before whatever set it.",
                stacklevel=2,
            )
        if is_fast(submodule) and isinstance(submodule, transformers.PreTrainedModel):
            found = True
            if skip_padding is not None:
                vars(submodule)["_skips_padding"] = skip_padding
    leave_out_hub_kernels(module)
    skip_padding_under_pooling(module)
    if not found:
        warnings.warn(
            f"mlmfast: found no supported encoder in {type(module).__name__}{cause}; it runs as before", stacklevel=2
        )
    return module


@functools.cache
def optimizing_class(stock: Any) -> type:
    """What `mlmfast.X` is, for an Auto class or a model class of transformers. A base class for users' own stays."""
    if stock.__name__.endswith("PreTrainedModel") or not stock.__module__.startswith("transformers."):
        return stock
    members: dict[str, Any] = {"__module__": "mlmfast", "__doc__": stock.__doc__, "_stands_for": stock}
    members["from_pretrained"] = _optimizing_loader(stock, "from_pretrained")
    if not issubclass(stock, nn.Module):
        members["from_config"] = _optimizing_loader(stock, "from_config")
    return _StandIn(stock.__name__, (stock,), members)


class _StandIn(ABCMeta):
    """A stand-in makes instances of its stock class and optimises them. `isinstance` and patches go to that class.

    A user's subclass of one is a subclass of stock's, whose instances are optimised. It may derive from `ABC` too.
    """

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return optimize(type.__call__(vars(cls).get("_stands_for", cls), *args, **kwargs))

    def __instancecheck__(cls, instance: Any) -> bool:
        return type.__instancecheck__(vars(cls).get("_stands_for", cls), instance)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return type.__subclasscheck__(vars(cls).get("_stands_for", cls), subclass)

    def __init__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        type.__setattr__(cls, "_was_made", True)

    def _passes_on(cls, name: str) -> bool:
        """While the class is being made, transformers sets some attributes that are the stand-in's own."""
        return "_stands_for" in vars(cls) and "_was_made" in vars(cls) and name not in vars(cls)

    def __setattr__(cls, name: str, value: Any) -> None:
        if cls._passes_on(name):
            aliases.override(vars(cls)["_stands_for"], name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(cls, name: str) -> None:
        if cls._passes_on(name):
            aliases.remove_override(vars(cls)["_stands_for"], name)
        else:
            super().__delattr__(name)


def _optimizing_loader(stock: Any, name: str) -> Any:
    @functools.wraps(getattr(stock, name).__func__)
    def load(cls: Any, *args: Any, **kwargs: Any) -> Any:
        skip_padding = kwargs.pop("skip_padding", None)
        if name == "from_pretrained":
            kwargs |= loading_options(cls, args[0] if args else kwargs.get("pretrained_model_name_or_path"), kwargs)
        is_users_subclass = issubclass(stock, nn.Module) and "_stands_for" not in vars(cls)
        if is_users_subclass:  # Making its instance optimises it.
            loaded = getattr(stock, name).__func__(cls, *args, **kwargs)
            leave_out_hub_kernels(_model_in(loaded))
        else:
            loaded = getattr(stock, name)(*args, **kwargs)
        if skip_padding is not None or not is_users_subclass:
            optimize(_model_in(loaded), skip_padding=skip_padding)
        return loaded

    return classmethod(load)


def _model_in(loaded: Any) -> nn.Module:
    """`output_loading_info` makes it a tuple."""
    return loaded[0] if isinstance(loaded, tuple) else loaded


@functools.cache
def optimizing_pipeline(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock, assigned=("__name__", "__qualname__", "__doc__"))
    def pipeline(*args: Any, **kwargs: Any) -> Any:
        given = kwargs.get("model_kwargs") or {}
        model = args[1] if len(args) > 1 else kwargs.get("model")
        if isinstance(model, str | PathLike) and (added := loading_options(None, model, kwargs | given)):
            kwargs["model_kwargs"] = given | added
        made = stock(*args, **kwargs)
        optimize(made.model)
        return made

    pipeline.__module__ = "mlmfast"
    return pipeline
