"""What `--objective rtd` trains beside the model: a generator, and a head for the detection."""

import logging
from pathlib import Path
from typing import Any

import torch
import transformers

from mlmfast.corpus.vocabulary import fit_config
from mlmfast.errors import UsageError
from mlmfast.models.engine.detection import DetectionHead
from mlmfast.models.loading.checkpoints import Use, load_config, load_model, set_dropout
from mlmfast.models.loading.config_changes import changed_config, renew_saved_frequencies
from mlmfast.models.loading.lengths import position_limit, record_length
from mlmfast.models.loading.source import Checkpoint
from mlmfast.models.loading.weights import weights_under
from mlmfast.settings import TrainSettings
from mlmfast.training.extra_heads import DETECTION_HEAD, load_head
from mlmfast.training.new_models import untrained_model
from mlmfast.training.replaced_tokens import holds_gradient_apart, share_embeddings
from mlmfast.training.start import USUAL_LENGTH, Start, tokenizer_if_any

GENERATOR = "generator"  # a folder of the checkpoint
_log = logging.getLogger("mlmfast")


def generator_for(start: Start, settings: TrainSettings, max_length: int) -> Any:
    """That of `--generator`, or the one that was saved with the model, or a new one. It shares the embeddings."""
    source = Checkpoint(settings.generator) if settings.generator is not None else _saved_generator(start)
    is_new = source is None or settings.from_scratch
    config = _smaller(start.model.config) if source is None else load_config(source, settings.from_scratch)
    changes = _changes_for_both(settings) if config.model_type == start.model.config.model_type else {}
    config = changed_config(config, changes) if changes else config
    if settings.trains_a_tokenizer:
        fit_config(config, start.tokenizer)
    set_dropout(config, settings.dropout)
    if source is None or is_new:
        generator = untrained_model("the generator", transformers.AutoModelForMaskedLM, config)
    else:
        generator = _trained(source, config, start.tokenizer)
        renew_saved_frequencies(generator, changes)
    if is_new and not settings.from_scratch:
        _log.warning("The generator starts from random weights; --generator gives a trained one")

    words, generators_words = (own.get_input_embeddings().weight for own in (start.model, generator))
    if words.shape != generators_words.shape:
        raise UsageError(
            f"{source}: its word embeddings have shape {list(generators_words.shape)}, but to be shared they must have "
            f"the model's, which is {list(words.shape)}"
        )
    if max_length > position_limit(generator):
        raise UsageError(f"{source}: its limit is {position_limit(generator)} tokens; give that as --max-length")
    if not (is_new or holds_gradient_apart(start.model.config) or torch.equal(words, generators_words)):
        _log.warning("%s has other word embeddings than the model, and now takes the model's", source)
    record_length(generator, start.tokenizer, max_length, USUAL_LENGTH)
    share_embeddings(start.model, generator, is_new)
    return generator


def _saved_generator(start: Start) -> Checkpoint | None:
    if start.weights_from is None:
        return None
    config, weights = (start.weights_from.file(f"{GENERATOR}/{own}") for own in ("config.json", "model.safetensors"))
    return None if config is None or weights is None else Checkpoint(str(Path(config).parent))


def _smaller(config: Any) -> Any:
    """ELECTRA's has a third of the width. Others' embeddings are as wide as they, so theirs has half the depth."""
    if config.model_type != "electra":
        return changed_config(config, {"num_hidden_layers": max(1, config.num_hidden_layers // 2)})
    heads, fewer = config.num_attention_heads, max(1, config.num_attention_heads // 3)
    sizes = {name: getattr(config, name) * fewer // heads for name in ("hidden_size", "intermediate_size")}
    return changed_config(config, sizes | {"num_attention_heads": fewer})


def _changes_for_both(settings: TrainSettings) -> dict[str, Any]:
    """Those of `--config` that change no weight's shape."""
    return {key: value for key, value in (settings.config or {}).items() if "rope" in key or "dropout" in key}


def _trained(source: Checkpoint, config: Any, tokenizer: Any) -> Any:
    own = tokenizer_if_any(source)
    if own is not None and own.get_vocab() != tokenizer.get_vocab():
        raise UsageError(f"{source}: its tokenizer has other tokens than the model's, so it cannot be the generator")
    generator, has_head = load_model(source, transformers.AutoModelForMaskedLM, config, Use.TRAINING)
    if not has_head:
        _log.warning("%s lacks a masked-LM head, so a new one starts from random weights", source)
    return generator


def detection_head(start: Start) -> DetectionHead | None:
    """None for ELECTRA, whose own is in its model."""
    config = start.model.config
    if config.model_type == "electra":
        return None
    is_deberta = config.model_type == "deberta-v2"
    head = DetectionHead(config.hidden_size, config.layer_norm_eps if is_deberta else None)
    if start.weights_from is None or load_head(head, start.weights_from, DETECTION_HEAD):
        return head
    published = weights_under(start.weights_from, "mask_predictions.") if is_deberta else {}
    shapes, needed = ({name: own.shape for name, own in weights.items()} for weights in (published, head.state_dict()))
    if shapes == needed:
        head.load_state_dict(published)
    else:
        _log.warning("%s lacks a head for rtd, so a new one starts from random weights", start.weights_from)
    return head
