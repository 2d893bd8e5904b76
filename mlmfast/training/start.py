"""The model and the tokenizer that `train` starts from."""

import logging
from typing import Any, NamedTuple

import transformers

from mlmfast.corpus.vocabulary import complete_config, fit_config, new_tokenizer
from mlmfast.errors import UsageError
from mlmfast.models.loading.checkpoints import (
    Use,
    family_for,
    load_config,
    load_model,
    load_tokenizer,
    refuse_setfit_head,
    set_dropout,
)
from mlmfast.models.loading.config_changes import changed_config, renew_saved_frequencies
from mlmfast.models.loading.source import Checkpoint, HubFailure
from mlmfast.settings import Objective, TokenizerRules, TrainSettings
from mlmfast.training.new_models import config_of_size, untrained_model
from mlmfast.training.run import Run

USUAL_LENGTH = 512
_log = logging.getLogger("mlmfast")


class Start(NamedTuple):
    checkpoint: Checkpoint | None  # None under `--size`
    model: Any
    tokenizer: Any
    weights_from: Checkpoint | None  # None from scratch
    has_new_weights: bool


def start_of(settings: TrainSettings, run: Run) -> Start:
    checkpoint, config = _checkpoint_and_config(settings, run)
    if settings.config is not None:
        layers, config = config.num_hidden_layers, changed_config(config, settings.config)
        if config.num_hidden_layers != layers and not settings.from_scratch:
            raise UsageError(
                f"--config changes the number of layers from {checkpoint}'s {layers}, which needs --from-scratch"
            )
    kind = _model_class(settings, config)
    tokenizer = run.ranks.on_first(lambda: _tokenizer(checkpoint, settings, run, config))
    if settings.trains_a_tokenizer:
        fit_config(config, tokenizer)
    elif settings.from_scratch:
        complete_config(config, tokenizer)
    set_dropout(config, settings.dropout)
    if checkpoint is None or settings.from_scratch:
        model = untrained_model(settings.model or config.name_or_path, kind, config)
        return Start(checkpoint, model, tokenizer, weights_from=None, has_new_weights=True)

    model, has_head = load_model(checkpoint, kind, config, Use.TRAINING)
    renew_saved_frequencies(model, settings.config or {})
    if not has_head and model.base_model is not model:
        _log.warning("%s lacks a head for %s, so a new one starts from random weights", checkpoint, settings.objective)
    return Start(checkpoint, model, tokenizer, checkpoint, not has_head)


def _checkpoint_and_config(settings: TrainSettings, run: Run) -> tuple[Checkpoint | None, Any]:
    if settings.size is not None:
        return None, config_of_size(settings.size, settings.max_length or USUAL_LENGTH)
    checkpoint = Checkpoint.of(settings, is_resumed=run.has_state)
    config = load_config(checkpoint, settings.from_scratch)
    if settings.from_scratch and not checkpoint.is_resumed:
        refuse_setfit_head(checkpoint)
    return checkpoint, config


def _model_class(settings: TrainSettings, config: Any) -> Any:
    if settings.objective is Objective.NSP:
        _check_next_sentence_head(config)
        return transformers.AutoModelForPreTraining
    if settings.objective is Objective.RTD:
        family_for(config)
        return transformers.AutoModelForPreTraining if config.model_type == "electra" else transformers.AutoModel
    return transformers.AutoModelForMaskedLM


def _check_next_sentence_head(config: Any) -> None:
    pair_head = family_for(config).pair_head
    if pair_head is None or pair_head.label != "next_sentence_label":
        raise UsageError(
            f"--objective mlm+nsp needs BERT's next-sentence head, but the model is {config.model_type}; "
            "choose mlm or mlm+sbo"
        )
    if config.type_vocab_size < 2:
        raise UsageError(f"--objective mlm+nsp needs a type_vocab_size of 2, but {config.name_or_path} has one of 1")


def _tokenizer(checkpoint: Checkpoint | None, settings: TrainSettings, run: Run, config: Any) -> Any:
    if run.has_state:  # Training a tokenizer twice need not give the same one.
        return load_tokenizer(Checkpoint(str(settings.output)))
    if checkpoint is not None and not settings.trains_a_tokenizer:
        return load_tokenizer(checkpoint, config)
    _log.info("Training a tokenizer")
    size, rules = settings.vocab_size or config.vocab_size, settings.tokenizer_rules or TokenizerRules.BYTES
    tokenizer = new_tokenizer(tokenizer_if_any(checkpoint), run.data.inputs, settings, size, config, rules)
    if checkpoint is None:
        tokenizer.model_max_length = config.max_position_embeddings
    return tokenizer


def tokenizer_if_any(checkpoint: Checkpoint | None) -> Any | None:
    try:
        return None if checkpoint is None else load_tokenizer(checkpoint)
    except HubFailure:
        raise
    except UsageError:  # A folder may hold a config alone.
        return None
