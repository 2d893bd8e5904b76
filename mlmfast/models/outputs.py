"""Outputs for `return_logits=False`. They keep the place of the logits, so that no other field moves into it."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch
from transformers.modeling_outputs import MaskedLMOutput
from transformers.models.albert.modeling_albert import AlbertForPreTrainingOutput
from transformers.models.bert.modeling_bert import BertForPreTrainingOutput


class _WithoutLogits:
    _absent: ClassVar[str]  # the second field

    def __getitem__(self: Any, key: Any) -> Any:
        return None if key == self._absent else super().__getitem__(key)  # type: ignore[misc]

    def to_tuple(self: Any) -> tuple[Any, ...]:
        values = [self.get(field.name) for field in fields(self)]
        return *values[:2], *(value for value in values[2:] if value is not None)


@dataclass
class MaskedLMOutputWithoutLogits(_WithoutLogits, MaskedLMOutput):
    _absent = "logits"


@dataclass
class PreTrainingOutputWithoutLogits(_WithoutLogits, BertForPreTrainingOutput):
    _absent = "prediction_logits"


@dataclass
class AlbertOutputWithoutLogits(_WithoutLogits, AlbertForPreTrainingOutput):
    _absent = "prediction_logits"


_BY_STOCK_CLASS: dict[type, type] = {
    MaskedLMOutput: MaskedLMOutputWithoutLogits,
    BertForPreTrainingOutput: PreTrainingOutputWithoutLogits,
    AlbertForPreTrainingOutput: AlbertOutputWithoutLogits,
}


def without_logits(stock: type) -> type:
    """torch.compile can build only transformers' own output classes."""
    return stock if torch.compiler.is_compiling() else _BY_STOCK_CLASS[stock]
