"""What the owner of a model can ask of it."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mlmfast.kernels.segments import segment_means
from mlmfast.models.engine.family import Stock


class PackedTexts(NamedTuple):
    """Tokens after the last boundary are spare, and a repeated boundary is an empty text."""

    input_ids: Tensor  # [1, tokens]
    token_type_ids: Tensor | None
    boundaries: Tensor
    longest: int  # a bound on the lengths, by which attention sizes its tiles or its padding

    @property
    def number(self) -> int:
        return self.boundaries.shape[0] - 1

    @classmethod
    def of(cls, packed: dict[str, Tensor], max_length: int) -> "PackedTexts":
        """`max_length` serves where the batch does not give its own bound."""
        longest = int(packed["longest"]) if "longest" in packed else max_length
        return cls(packed["input_ids"], packed.get("token_type_ids"), packed["cu_seqlens"], longest)


class OwnedModel(ABC):
    def __init__(self, module: Stock) -> None:
        self.module = module  # transformers' model, which has the config and the parameters
        self.config = module.config
        self.layer_count = self._layer_count()

    @functools.cached_property
    def device(self) -> torch.device:
        """It is not asked for until the module is where it will stay."""
        return self.module.device

    @abstractmethod
    def _layer_count(self) -> int: ...

    @abstractmethod
    def layer_rows(self, texts: PackedTexts, layers: Sequence[int]) -> list[Tensor]:
        """[tokens, width] for each of these `hidden_states`."""

    @abstractmethod
    def token_rows(self, texts: PackedTexts) -> Tensor:
        """Of a model that is being trained: the last layer, with a row for each entry, and zeros for spare ones."""

    def mean_rows(self, texts: PackedTexts) -> Tensor:
        """The mean of each text's rows in the last layer, in fp32."""
        return segment_means(self.layer_rows(texts, [-1])[0], boundaries=texts.boundaries)

    @abstractmethod
    def first_rows(self, texts: PackedTexts) -> Tensor:
        """The last layer's first row of each text."""

    @abstractmethod
    def task_logits(self, texts: PackedTexts, by_token: bool) -> Tensor:
        """A row for each text, or for each token."""

    @abstractmethod
    def masked_logits(self, texts: PackedTexts, labels: Tensor) -> Iterator[Tensor]:
        """In fp32, for a few of the labelled tokens at a time."""
