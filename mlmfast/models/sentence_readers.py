"""Skipping padding inside a sentence-transformers model, whose own modules mask it."""

from typing import Any

from torch import nn

from mlmfast.models.engine.plain import is_fast

_LIBRARY = "sentence_transformers."
_POOLERS = ("Pooling", "SpladePooling", "MultiVectorMask")
_BLIND_TO_PADDING = ("Dense", "Dropout", "LayerNorm", "LSTM", "Normalize", "WeightedLayerPooling", "WordWeights")
_OTHER_INPUTS = ("StaticEmbedding", "SparseStaticEmbedding", "SparseAutoEncoder")


class SkipsMaskedPadding:
    """A hook on a Transformer module. Pickled models name this class, so it must keep its name and its module."""

    def __init__(self, owner: nn.Module) -> None:
        self.owner = owner

    def __call__(self, transformer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The modules are looked at anew each time, since one of the user's own may have been added."""
        model = transformer.auto_model
        model = model.get_base_model() if hasattr(model, "get_base_model") else model  # from under PEFT's wrapper
        if not is_fast(model) or not args or "query_expansion_positions" in args[0]:
            return None  # Code that is not ours, or ColBERT's expanded query, may read it.
        is_decided = model._skips_padding is not None or getattr(model.config, "skip_padding", None) is not None
        if is_decided or not _masks_padding(self.owner):
            return None
        return args, {"skip_padding": True} | kwargs


def skip_padding_under_pooling(root: nn.Module) -> None:
    """The encoder itself is not marked, so whoever calls it directly still gets its padding."""
    for owner in root.modules():
        if not (isinstance(owner, nn.Sequential) and _is_the_librarys(owner)):
            continue
        for module in _steps_of(owner):
            has_hook = any(isinstance(hook, SkipsMaskedPadding) for hook in module._forward_pre_hooks.values())
            if _is_transformer(module) and not has_hook and any(map(is_fast, module.modules())):
                module.register_forward_pre_hook(SkipsMaskedPadding(owner), with_kwargs=True)


def _is_the_librarys(module: nn.Module) -> bool:
    return type(module).forward.__module__.startswith(_LIBRARY) and "forward" not in vars(module)


def _is_transformer(module: nn.Module) -> bool:
    return type(module).__name__ in ("Transformer", "MLMTransformer") and _is_the_librarys(module)


def _steps_of(owner: nn.Module) -> list[nn.Module]:
    """Its modules, with those of all a Router's routes in the Router's place."""
    steps: list[nn.Module] = []
    for module in owner.children():
        is_router = type(module).__name__ == "Router" and _is_the_librarys(module)
        steps += _steps_of(module) if is_router or type(module) in (nn.ModuleDict, nn.Sequential) else [module]
    return steps


def _masks_padding(owner: nn.Module) -> bool:
    readers = [module for module in _steps_of(owner) if not _is_transformer(module)]
    names = {type(module).__name__ for module in readers}
    is_known = names <= {*_POOLERS, *_BLIND_TO_PADDING, *_OTHER_INPUTS} and all(map(_is_the_librarys, readers))
    return is_known and not names.isdisjoint(_POOLERS)
