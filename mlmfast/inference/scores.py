"""A task model's scores, in time and memory that grow with the rows plus the classes, not with their product."""

import math
import warnings
from collections import Counter
from collections.abc import Hashable, Sequence, Set
from typing import Any

from mlmfast.text.tags import entities

Scores = dict[str, Any]


class Tally:
    """For each label, how often it was true, was guessed, and was both. A ratio with nothing to divide by is 0."""

    def __init__(self) -> None:
        self._real, self._guessed, self._hits = Counter[str](), Counter[str](), Counter[str]()

    def add(self, real: Set[tuple[Hashable, str]], guessed: Set[tuple[Hashable, str]]) -> None:
        """Each is a set of things with their labels."""
        for counts, found in ((self._real, real), (self._guessed, guessed), (self._hits, real & guessed)):
            counts.update(label for _, label in found)

    def overall(self) -> dict[str, float]:
        return _ratios(self._hits.total(), self._real.total(), self._guessed.total())

    def by_class(self, labels: Sequence[str] | None = None) -> dict[str, Scores]:
        """By default, for the labels that occur."""
        return {
            label: _ratios(self._hits[label], self._real[label], self._guessed[label]) | {"support": self._real[label]}
            for label in labels or sorted(self._real | self._guessed)
        }


def _ratios(hits: int, real: int, guessed: int) -> dict[str, float]:
    return {"precision": hits / max(guessed, 1), "recall": hits / max(real, 1), "f1": 2 * hits / max(real + guessed, 1)}


def _mean_f1(classes: dict[str, Scores]) -> float:
    return sum(scores["f1"] for scores in classes.values()) / len(classes)


def _share_equal(truth: Sequence[Any], guesses: Sequence[Any]) -> float:
    return sum(real == guess for real, guess in zip(truth, guesses, strict=True)) / len(truth)


def class_scores(truth: Sequence[str], guesses: Sequence[str]) -> Scores:
    """`f1` is the mean over the classes that occur."""
    tally = Tally()
    tally.add(set(enumerate(truth)), set(enumerate(guesses)))
    classes = tally.by_class()
    return {"accuracy": _share_equal(truth, guesses), "f1": _mean_f1(classes), "classes": classes}


def entity_scores(truth: Sequence[Sequence[str]], guesses: Sequence[Sequence[str]]) -> Scores:
    """An entity is right if its words and its label are. `f1` is over all entities, and `accuracy` over words."""

    def spans(tags: Sequence[str]) -> set[tuple[Hashable, str]]:
        return {((entity.first, entity.end), entity.label) for entity in entities(tags)}

    tally = Tally()
    for real, guessed in zip(truth, guesses, strict=True):
        tally.add(spans(real), spans(guessed))
    accuracy = _share_equal([tag for tags in truth for tag in tags], [tag for tags in guesses for tag in tags])
    return tally.overall() | {"accuracy": accuracy, "classes": tally.by_class()}


class LabelSetScores:
    """`macro_f1` is the mean over all the model's labels, and `accuracy` the share of rows that are wholly right."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels, self._tally, self._rows, self._right = labels, Tally(), 0, 0

    def add(self, real: Set[str], guessed: Set[str]) -> None:
        self._tally.add({(None, label) for label in real}, {(None, label) for label in guessed})
        self._rows, self._right = self._rows + 1, self._right + (real == guessed)

    def result(self) -> Scores:
        classes, micro_f1 = self._tally.by_class(self._labels), self._tally.overall()["f1"]
        accuracy = self._right / self._rows
        return {"micro_f1": micro_f1, "macro_f1": _mean_f1(classes), "accuracy": accuracy, "classes": classes}


def correlations(truth: Sequence[float], guesses: Sequence[float]) -> dict[str, float | None]:
    """None where one side is constant."""
    from scipy import stats

    with warnings.catch_warnings(action="ignore", category=stats.DegenerateDataWarning):
        tests = {"spearman": stats.spearmanr, "pearson": stats.pearsonr}
        values = {name: float(test(truth, guesses)[0]) if len(truth) > 1 else math.nan for name, test in tests.items()}
    return {name: None if math.isnan(value) else value for name, value in values.items()}
