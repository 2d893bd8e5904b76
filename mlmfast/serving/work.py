"""The three things that a served model does with a batch of texts."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlmfast.inference.answers import best_windows, logits_of_text, read_together
from mlmfast.inference.encoder import Encoder
from mlmfast.inference.vectors import VectorOptions
from mlmfast.readers.records import Record
from mlmfast.settings import LongTexts


class Vector(NamedTuple):
    numbers: np.ndarray
    tokens: int
    is_cut: bool


class Relevance(NamedTuple):
    score: float
    logit: float
    is_cut: bool


class Labelled(NamedTuple):
    """For each label."""

    scores: list[float]
    logits: list[float]
    is_cut: bool


@dataclass(frozen=True)
class Embedding:
    encoder: Encoder
    options: VectorOptions

    def __call__(self, records: list[Record]) -> list[Vector]:
        embedder = self.encoder._embedder(self.options)
        groups = embedder.framed(records)
        return [
            Vector(numbers, sum(len(example.input_ids) for example in group), group[0].is_cut)
            for numbers, group in zip(embedder.vectors(groups), groups, strict=True)
        ]


@dataclass(frozen=True)
class Reranking:
    encoder: Encoder
    long_texts: LongTexts

    def __call__(self, records: list[Record]) -> list[Relevance]:
        learner = self.encoder._learner(self.long_texts)
        reads = read_together(learner, records)
        return [Relevance(*best, read.is_cut) for best, read in zip(best_windows(learner, reads), reads, strict=True)]


@dataclass(frozen=True)
class Predicting:
    encoder: Encoder
    long_texts: LongTexts
    of_pairs: bool  # Pairs and single texts cannot share a batch.

    def __call__(self, records: list[Record]) -> list[Labelled]:
        learner, results = self.encoder._learner(self.long_texts), []
        for read in read_together(learner, [learner.spelled(record) for record in records]):
            logits = logits_of_text(learner, read)
            results.append(Labelled(learner.numbers(logits).tolist(), logits.tolist(), read.is_cut))
        return results
