"""Which task a checkpoint's head serves, and loading it for that."""

from typing import Any

import transformers

from mlmfast.errors import UsageError
from mlmfast.models.loading.checkpoints import (
    Loaded,
    Use,
    encoder_class,
    load_model,
    refuse_setfit_head,
    saved_architecture,
)
from mlmfast.models.loading.source import Checkpoint
from mlmfast.models.sentence_modules import cross_encoder_defaults, has_scoring_modules
from mlmfast.settings import Task

PROBLEM_TYPES = {
    Task.CLASSIFY: "single_label_classification",
    Task.MULTILABEL: "multi_label_classification",
    Task.REGRESS: "regression",
    Task.TAG: None,
}


def task_of(checkpoint: Checkpoint, config: Any) -> Task | None:
    """Where the head is sentence-transformers' modules, the config is given their number of labels."""
    if has_scoring_modules(checkpoint):
        modules: Any = cross_encoder_defaults(checkpoint, config).after_pooling
        config.num_labels = modules[-1].linear.out_features if modules else 1
        return Task.REGRESS if config.num_labels == 1 else Task.CLASSIFY
    architecture = saved_architecture(checkpoint, config)
    if architecture.endswith("ForSequenceClassification"):
        if config.problem_type == PROBLEM_TYPES[Task.MULTILABEL] and (
            config.num_labels > 1 or hasattr(config, "takes_pairs")  # Elsewhere, one logit is a cross-encoder's score.
        ):
            return Task.MULTILABEL
        return Task.REGRESS if config.num_labels == 1 or config.problem_type == "regression" else Task.CLASSIFY
    return Task.TAG if architecture.endswith("ForTokenClassification") else None


def auto_class(task: Task) -> Any:
    if task is Task.TAG:
        return transformers.AutoModelForTokenClassification
    return transformers.AutoModelForSequenceClassification


def load_for_answers(checkpoint: Checkpoint, config: Any, task: Task | None) -> Loaded:
    """Without a task, the head is the masked LM's."""
    if task is None:
        return load_model(checkpoint, encoder_class(checkpoint, config), config, Use.ENCODING)
    if has_scoring_modules(checkpoint) and cross_encoder_defaults(checkpoint, config).answer_tokens:
        return load_model(checkpoint, transformers.AutoModelForCausalLM, config, Use.ANSWERS)
    if has_scoring_modules(checkpoint):
        return Loaded(load_for_answers(checkpoint, config, None).model, has_head=True)
    return load_model(checkpoint, auto_class(task), config, Use.ANSWERS)


def no_head(checkpoint: Checkpoint) -> UsageError:
    try:
        refuse_setfit_head(checkpoint)
    except UsageError as refusal:
        return refusal
    return UsageError(f"{checkpoint}: it has no head for classes, scores or tags; `mlmfast finetune` gives it one")
