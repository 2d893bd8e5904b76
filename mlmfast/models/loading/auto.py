"""`optimize`, and the Auto classes that call it."""

import warnings
from typing import Any, TypeVar

import transformers
from torch import nn

from mlmfast.models.engine.stock_path import is_fast
from mlmfast.models.swap import fast_class

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def optimize(module: AnyModule) -> AnyModule:
    """Speeds up every supported encoder inside `module`, in place, and returns `module`.

    Parameters, module tree and `state_dict` keys stay as they are. Calling it twice is harmless.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    found = False
    for name, submodule in module.named_modules():
        replacement = fast_class(submodule.__class__)
        if replacement is not None:
            submodule.__class__ = replacement
            if "forward" in vars(submodule):
                warnings.warn(
                    f"mlmfast: {name or 'the model'} has a `forward` attribute of its own, which hides the fast one. "
                    "Call optimize before whatever set it.",
                    stacklevel=2,
                )
        found |= is_fast(submodule) and isinstance(submodule, transformers.PreTrainedModel)
    if not found:
        warnings.warn(
            f"mlmfast: found no supported encoder in {type(module).__name__}; it runs as before", stacklevel=2
        )
    return module


class _Auto:
    @classmethod
    def _stock(cls) -> Any:
        """The class of the same name in transformers, which a user's subclass of ours leads to as well."""
        return getattr(transformers, next(own for own in cls.__mro__ if own.__module__ == __name__).__name__)

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """transformers' `from_pretrained`, then `optimize`."""
        loaded = cls._stock().from_pretrained(*args, **kwargs)
        optimize(loaded[0] if isinstance(loaded, tuple) else loaded)  # `output_loading_info` makes it a tuple.
        return loaded

    @classmethod
    def from_config(cls, *args: Any, **kwargs: Any) -> Any:
        """transformers' `from_config`, then `optimize`."""
        return optimize(cls._stock().from_config(*args, **kwargs))


class AutoModel(_Auto):
    """Loads the bare encoder."""


class AutoModelForMaskedLM(_Auto):
    """Loads the encoder with its masked-language-model head."""


class AutoModelForPreTraining(_Auto):
    """Loads the encoder with its pre-training heads: BERT's or ALBERT's two, or ELECTRA's discriminator."""


class AutoModelForNextSentencePrediction(_Auto):
    """Loads BERT with its next-sentence head."""


class AutoModelForSequenceClassification(_Auto):
    """Loads the encoder with a head that classifies or scores a text or a pair."""


class AutoModelForTokenClassification(_Auto):
    """Loads the encoder with a head that tags each token."""


class AutoModelForQuestionAnswering(_Auto):
    """Loads the encoder with a head that finds an answer's start and end."""


class AutoModelForMultipleChoice(_Auto):
    """Loads the encoder with a head that picks one of several texts."""
