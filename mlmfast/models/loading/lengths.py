"""How many tokens a model may be given, and how many it is given by default."""

from typing import Any

import torch
from torch import nn

from mlmfast.checks import INT32_MAX
from mlmfast.errors import UsageError
from mlmfast.models.engine.family import family_of
from mlmfast.models.engine.plain import is_fast
from mlmfast.models.engine.request import Request
from mlmfast.models.families import MODEL_TYPES

_TRAINED_LENGTH = "trained_length"  # in a config


def _position_table(model: Any) -> nn.Embedding | None:
    tables = (own for name, own in model.named_modules() if name.endswith(".position_embeddings"))
    return next((table for table in tables if isinstance(table, nn.Embedding)), None)


def _configured_length(model: Any) -> int:
    """A table that has a row for padding numbers its positions from the next."""
    length, table = getattr(model.config, "max_position_embeddings", None) or -1, _position_table(model)
    if length < 1:
        return INT32_MAX
    return length if table is None or table.padding_idx is None else length - table.padding_idx - 1


def position_limit(model: Any) -> int:
    """A model without a table of positions has none, unless a longer text would change its rotary frequencies."""
    configured = _configured_length(model)
    if _position_table(model) is not None or model.config.model_type not in MODEL_TYPES:
        return configured
    if not is_fast(model):
        return INT32_MAX
    longer = Request(input_ids=torch.empty(1, configured + 1, dtype=torch.int64, device="meta"))
    return INT32_MAX if family_of(model).obstacle(model.base_model, longer) is None else configured


def length_limit(model: Any, tokenizer: Any, asked: int | None, usual: int | None = None) -> int:
    """What was asked for, within the model's positions.

    By default it is the length that the model was trained at here, or else the least of every limit there is.
    `usual` is one more such limit, for pre-training.
    """
    most, trained = position_limit(model), getattr(model.config, _TRAINED_LENGTH, None)
    if usual is None and hasattr(model.config, "takes_pairs") and tokenizer.model_max_length < INT32_MAX:
        trained = tokenizer.model_max_length  # `finetune` marks the config so, and saves its length there.
    if asked is not None and asked > most:
        raise UsageError(f"--max-length is {asked}, but the model's limit is {most}")
    if asked is not None:
        return asked
    if trained is not None:
        return min(trained, most)
    return int(min(_configured_length(model), tokenizer.model_max_length, usual or most))


def saved_length_limit(model: Any, tokenizer: Any, asked: int | None, saved: int | None) -> int:
    """The same, where sentence-transformers' limit, if one is saved, overrules the tokenizer's."""
    return length_limit(model, tokenizer, asked or (saved and min(saved, position_limit(model))))


def record_length(model: Any, tokenizer: Any, length: int, usual: int) -> None:
    """Of pre-training, where it is longer than the default would be afterwards."""
    if length > length_limit(model, tokenizer, None, usual):
        setattr(model.config, _TRAINED_LENGTH, length)
        tokenizer.model_max_length = max(tokenizer.model_max_length, length)
        if length > _configured_length(model):  # Only a model without a table of positions gets here.
            model.config.max_position_embeddings = length
