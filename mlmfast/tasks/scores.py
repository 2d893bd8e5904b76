"""A task model's scores, by scikit-learn and SciPy, and the entities that a sequence of tags spells."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from mlmfast.data.conll import ENTITY_TAG


class Entity(NamedTuple):
    first: int  # word
    end: int
    label: str


def marks_entities(labels: Sequence[str]) -> bool:
    return all(map(ENTITY_TAG.fullmatch, labels))


def entities(tags: Sequence[str]) -> list[Entity]:
    """From BIO, BIOES or BILOU. As in the CoNLL evaluation, an I- tag that continues nothing starts an entity."""
    found: list[Entity] = []
    is_open = False
    for index, tag in enumerate(tags):
        if tag != "O":
            if is_open and tag[0] in "IEL" and found[-1].label == tag[2:]:
                found[-1] = found[-1]._replace(end=index + 1)
            else:
                found.append(Entity(index, index + 1, tag[2:]))
        is_open = tag[0] in "BI"
    return found


def class_scores(truth: Sequence[str], guesses: Sequence[str]) -> dict[str, Any]:
    """`f1` is the mean over the classes that occur."""
    from sklearn.metrics import accuracy_score

    classes = _by_class(truth, guesses, sorted({*truth, *guesses}))
    mean = sum(own["f1"] for own in classes.values()) / len(classes)
    return {"accuracy": float(accuracy_score(truth, guesses)), "f1": mean, "classes": classes}


def entity_scores(truth: Sequence[Sequence[str]], guesses: Sequence[Sequence[str]]) -> dict[str, Any]:
    """An entity is right if its words and its label are. `f1` is over all entities, and `accuracy` over words."""
    from sklearn.metrics import accuracy_score, precision_recall_fscore_support

    real, guessed = (
        {(index, own.first, own.end): own.label for index, tags in enumerate(side) for own in entities(tags)}
        for side in (truth, guesses)
    )
    spans, labels = list(real | guessed), sorted({*real.values(), *guessed.values()})
    sides = [real.get(span, "") for span in spans], [guessed.get(span, "") for span in spans]
    overall = [0.0] * 3
    if spans:
        overall = precision_recall_fscore_support(*sides, labels=labels, average="micro", zero_division=0)[:3]
    accuracy = accuracy_score(*([tag for tags in side for tag in tags] for side in (truth, guesses)))
    scores = dict(zip(("precision", "recall", "f1", "accuracy"), map(float, (*overall, accuracy)), strict=True))
    return scores | {"classes": _by_class(*sides, labels) if spans else {}}


def _by_class(truth: Sequence[str], guesses: Sequence[str], labels: list[str]) -> dict[str, dict[str, Any]]:
    from sklearn.metrics import precision_recall_fscore_support

    columns = precision_recall_fscore_support(truth, guesses, labels=labels, average=None, zero_division=0)
    return {
        label: {"precision": float(precision), "recall": float(recall), "f1": float(f1), "support": int(support)}
        for label, precision, recall, f1, support in zip(labels, *columns, strict=True)
    }


def correlations(truth: Sequence[float], guesses: Sequence[float]) -> dict[str, float | None]:
    """None where one side is constant."""
    from scipy import stats

    with warnings.catch_warnings(action="ignore", category=stats.DegenerateDataWarning):
        tests = {"spearman": stats.spearmanr, "pearson": stats.pearsonr}
        values = {name: float(test(truth, guesses)[0]) if len(truth) > 1 else math.nan for name, test in tests.items()}
    return {name: None if math.isnan(value) else value for name, value in values.items()}
