"""Outputs that keep the place of logits that were not computed, and tell whoever reads them how to get them."""

import sys
import warnings
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch
from transformers.modeling_outputs import MaskedLMOutput
from transformers.models.albert.modeling_albert import AlbertForPreTrainingOutput
from transformers.models.bert.modeling_bert import BertForPreTrainingOutput

_FIELD_WALKERS = ("torch.", "dataclasses", "transformers.utils.generic")  # They read every field, as FSDP does.


class _WithoutLogits:
    _absent: ClassVar[str]  # the second field

    def __post_init__(self: Any) -> None:
        super().__post_init__()  # type: ignore[misc]  # It reads every field.
        self.__dict__["_will_warn"] = True

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if value is not None or name != type(self)._absent:
            return value
        reader = sys._getframe(1).f_globals.get("__name__", "")
        if not reader.startswith(_FIELD_WALKERS) and self.__dict__.pop("_will_warn", False):
            warnings.warn("mlmfast: logits were not computed; pass return_logits=True to get them", stacklevel=2)
        return value

    def __getitem__(self: Any, key: Any) -> Any:
        if key in (self._absent, 1):
            return getattr(self, self._absent)
        return super().__getitem__(key)  # type: ignore[misc]

    def __repr__(self: Any) -> str:
        return f"{type(self).__bases__[1].__name__}({', '.join(f'{name}={value!r}' for name, value in self.items())})"

    def to_tuple(self: Any) -> tuple[Any, ...]:
        values = [self.get(field.name) for field in fields(self)]
        return *values[:2], *(value for value in values[2:] if value is not None)


@dataclass(repr=False)
class MaskedLMOutputWithoutLogits(_WithoutLogits, MaskedLMOutput):
    _absent = "logits"


@dataclass(repr=False)
class PreTrainingOutputWithoutLogits(_WithoutLogits, BertForPreTrainingOutput):
    _absent = "prediction_logits"


@dataclass(repr=False)
class AlbertOutputWithoutLogits(_WithoutLogits, AlbertForPreTrainingOutput):
    _absent = "prediction_logits"


_BY_STOCK_CLASS: dict[type, type] = {
    MaskedLMOutput: MaskedLMOutputWithoutLogits,
    BertForPreTrainingOutput: PreTrainingOutputWithoutLogits,
    AlbertForPreTrainingOutput: AlbertOutputWithoutLogits,
}


def without_logits(stock: type) -> type:
    """A compiled graph cannot warn on a later read, so it returns stock's class."""
    return stock if torch.compiler.is_compiling() else _BY_STOCK_CLASS[stock]
