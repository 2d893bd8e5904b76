"""A drop-in engine for BERT-family encoders: the same results and checkpoints as transformers, sooner."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlmfast import ops
    from mlmfast.models.loading.auto import (
        AutoModel,
        AutoModelForMaskedLM,
        AutoModelForMultipleChoice,
        AutoModelForNextSentencePrediction,
        AutoModelForPreTraining,
        AutoModelForQuestionAnswering,
        AutoModelForSequenceClassification,
        AutoModelForTokenClassification,
        optimize,
    )
    from mlmfast.sampling.collator import MaskingCollator
    from mlmfast.sampling.sampler import MaskSampler
    from mlmfast.tasks.encoder import Encoder
    from mlmfast.tasks.finetuning import finetune
    from mlmfast.tasks.prediction import predict
    from mlmfast.tasks.pretraining import train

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
    **{name: "models.loading.auto" for name in __all__ if name.startswith("Auto")},
    "optimize": "models.loading.auto",
    "MaskSampler": "sampling.sampler",
    "MaskingCollator": "sampling.collator",
    "Encoder": "tasks.encoder",
    "train": "tasks.pretraining",
    "finetune": "tasks.finetuning",
    "predict": "tasks.prediction",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("mlmfast.ops")
    if name not in _HOMES:
        raise AttributeError(f"module 'mlmfast' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"mlmfast.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
