"""What the names of a checkpoint's weights say: which head it has, and whether a part of it would go unread."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file

from mlmfast.errors import UsageError
from mlmfast.models.engine.family import Family
from mlmfast.models.loading.source import Checkpoint

# The first parts of the names of transformers' heads. One of the first kind may lie unused beside any other.
PRE_TRAINING_HEADS = (
    *("cls", "lm_head", "predictions", "lm_predictions", "mask_predictions", "decoder", "sop_classifier", "pooler"),
    *("vocab_transform", "vocab_layer_norm", "vocab_projector", "contact_head"),
    *("generator_predictions", "generator_lm_head", "discriminator_predictions"),
    *("lm_loss", "embed_out", "output_projection", "pred_layer"),
)
TASK_HEADS = (
    *("classifier", "pre_classifier", "classification_head", "head", "dense", "score"),
    *("qa_outputs", "sequence_summary"),
)
_MADE_FROM_THE_CONFIG = ("position_ids", "token_type_ids", "inv_freq")
_MEANINGS = {
    r"distance_embedding": "holds relative positions",
    r"^linear\.": "is a projection of each token, as ColBERT has",
    r"^crf\.": "belongs to a CRF",
    r"\blayers?\.\d+\.": "belongs to a layer, or to a part of one, that its config does not build",
}
_TAGGERS_NAME = re.compile("Token|Tagg|Ner(?![a-z])|NER")
_SEQUENCES, _TOKENS = "ForSequenceClassification", "ForTokenClassification"


def check_all_are_read(name: str, model: Any, unread: Iterable[str], family: Family | None, runs_head: bool) -> None:
    """With `runs_head`, the model's head for a task is used as it was saved."""
    spare_heads = PRE_TRAINING_HEADS if runs_head else PRE_TRAINING_HEADS + TASK_HEADS
    spare_ends = _MADE_FROM_THE_CONFIG + (() if family is None else family.unread_weights)
    for key in sorted(unread):
        inner = key.removeprefix(f"{model.base_model_prefix}.")
        if inner.partition(".")[0] not in spare_heads and not inner.endswith(spare_ends):
            meanings = (meaning for pattern, meaning in _MEANINGS.items() if re.search(pattern, inner))
            raise UsageError(
                f"{name}: its weight {key} {next(meanings, 'belongs to code of its own')}, and transformers' "
                f"{type(model).__name__} never reads it, so it would run as another model. To go on without it, load "
                "the checkpoint with transformers and save it again"
            )


def weight_names(checkpoint: Checkpoint) -> set[str]:
    path = checkpoint.own_weights
    if path is None:
        return set()
    if path.endswith(".json"):
        return set(json.loads(Path(path).read_bytes())["weight_map"])
    if path.endswith(".safetensors"):
        with safe_open(path, "pt") as file:
            return set(file.keys())
    return set(torch.load(path, map_location="meta", weights_only=True))


def weights_under(checkpoint: Checkpoint, prefix: str) -> dict[str, torch.Tensor]:
    """By the rest of their names. Of a checkpoint in shards, none."""
    names, path = [name for name in weight_names(checkpoint) if name.startswith(prefix)], checkpoint.own_weights
    if not names or path is None or path.endswith(".json"):
        return {}
    weights = load_file(path) if path.endswith(".safetensors") else torch.load(path, "cpu", weights_only=True)
    return {name.removeprefix(prefix): weights[name] for name in names}


def head_by_weights(name: str, config: Any, weights: set[str]) -> str | None:
    """The class of transformers that has this checkpoint's head for sequences or tokens, if there is one."""
    mappings = {
        _SEQUENCES: transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
        _TOKENS: transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    }
    classes = {head: mapping[type(config)] for head, mapping in mappings.items() if type(config) in mapping}
    if not any(key.partition(".")[0] in TASK_HEADS for key in weights):
        return None
    needed = {head: _head_weights(kind, config) for head, kind in classes.items()}
    fitting = [head for head in classes if needed[head].issubset(weights)]
    if len(fitting) == 2 and needed[_SEQUENCES] != needed[_TOKENS]:  # A tagger would leave a part of it unread.
        fitting = fitting if any(".pooler." in key for key in needed[_SEQUENCES]) else [_SEQUENCES]
    if not fitting:
        return None
    labels, has_pooler = [str(label) for label in config.id2label.values()], any(".pooler." in key for key in weights)
    is_tagger = any(label.startswith(("B-", "I-")) for label in labels) or {"NOUN", "VERB"}.issubset(labels)
    is_tagger = is_tagger or _TAGGERS_NAME.search((config.architectures or [""])[0]) is not None
    if config.problem_type is None and is_tagger:
        meant = [_TOKENS]
    elif config.problem_type is not None or has_pooler:  # transformers' taggers have neither.
        meant = [_SEQUENCES]
    else:
        meant = fitting
    if len(meant) == 1 and meant[0] in fitting:
        return classes[meant[0]].__name__
    choices = " or ".join(classes[head].__name__ for head in fitting)
    raise UsageError(
        f"{name}: its weights and its config do not tell a head for texts from one for tokens. If it is one of "
        f"transformers', set architectures in its config.json to {choices}"
    )


def _head_weights(kind: Any, config: Any) -> set[str]:
    with torch.device("meta"):
        model = kind(config)
    encoder = f"{model.base_model_prefix}."
    return {key for key in model.state_dict() if not key.startswith(encoder) or key.startswith(f"{encoder}pooler.")}
