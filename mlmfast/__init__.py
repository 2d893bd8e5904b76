"""A drop-in engine for BERT-family encoders: the same results and checkpoints as transformers, sooner.

Every public name of transformers can be imported from here. Its model classes and `pipeline` give optimised models.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mlmfast import aliases

if TYPE_CHECKING:
    from transformers import *  # noqa: F403
    from transformers import (
        AutoModel,
        AutoModelForMaskedLM,
        AutoModelForMultipleChoice,
        AutoModelForNextSentencePrediction,
        AutoModelForPreTraining,
        AutoModelForQuestionAnswering,
        AutoModelForSequenceClassification,
        AutoModelForTokenClassification,
    )

    from mlmfast import ops
    from mlmfast.inference.encoder import Encoder
    from mlmfast.inference.prediction import predict
    from mlmfast.models.loading.auto import optimize
    from mlmfast.sampling.collator import MaskingCollator
    from mlmfast.sampling.sampler import MaskSampler
    from mlmfast.training.finetuning import finetune
    from mlmfast.training.pretraining import train

__version__ = "0.1.0"
__all__ = [
    "AutoModel",
    "AutoModelForMaskedLM",
    "AutoModelForMultipleChoice",
    "AutoModelForNextSentencePrediction",
    "AutoModelForPreTraining",
    "AutoModelForQuestionAnswering",
    "AutoModelForSequenceClassification",
    "AutoModelForTokenClassification",
    "Encoder",
    "MaskSampler",
    "MaskingCollator",
    "finetune",
    "ops",
    "optimize",
    "predict",
    "train",
]

# Names load on first use, so that the ops and the sampler work without importing transformers.
_HOMES = {
    "optimize": "models.loading.auto",
    "MaskSampler": "sampling.sampler",
    "MaskingCollator": "sampling.collator",
    "Encoder": "inference.encoder",
    "train": "training.pretraining",
    "finetune": "training.finetuning",
    "predict": "inference.prediction",
}
aliases.install()


def _load(name: str) -> Any:
    if name in _HOMES:
        globals()[name] = getattr(import_module(f"mlmfast.{_HOMES[name]}"), name)
        return globals()[name]
    return aliases.top_level(name)


def __dir__() -> list[str]:
    return sorted({*__all__, *aliases.top_level_names()})


if not TYPE_CHECKING:  # A checker that saw it would take any misspelt name for a real one.
    __getattr__ = _load
