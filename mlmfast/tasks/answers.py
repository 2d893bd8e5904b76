"""A task model's answers for records: labels, numbers, entities, or a ranking."""

import heapq
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from mlmfast.data.records import Record
from mlmfast.data.tags import Entity, entities
from mlmfast.data.tokens import Example
from mlmfast.errors import UsageError
from mlmfast.settings import Task
from mlmfast.tasks.inference import one_ahead, stretches
from mlmfast.tasks.task_model import TaskModel

Answer = dict[str, Any]
_DENIAL = re.compile(r"^(no|not|non|false|neg|negative|0)(?![a-z0-9])|^(ir|un|non|not)(relevant|related)")
_DENYING_PREFIXES = ("no", "not", "non", "un", "in", "im", "ir", "dis", "mis")
_log = logging.getLogger("mlmfast")


def _with_logits(learner: TaskModel, records: Iterable[Record]) -> Iterator[tuple[list[Record], list[np.ndarray]]]:
    """A stretch at a time."""

    def framed(stretch: list[Record]) -> tuple[list[Record], list[list[Example]]]:
        return stretch, learner.examples(stretch)

    done = 0
    for stretch, examples in one_ahead(framed, stretches(records, min(1024, learner.rows_at_once))):
        yield stretch, [rows.astype(np.float64) for rows in learner.logits(examples)]
        done += len(stretch)
        _log.info("%s texts", f"{done:,}", extra={"activity": "Predicting"})
    learner.cutter.report()


def answers(learner: TaskModel, records: Iterable[Record]) -> Iterator[Answer]:
    for stretch, logits in _with_logits(learner, records):
        if learner.task is Task.TAG:
            for record, rows, words in zip(stretch, logits, learner.words(stretch), strict=True):
                probabilities = softmax(rows, 1) if len(rows) else rows
                yield _identity(record) | _tagged(learner, record.text, words.spans, probabilities)
        else:
            yield from (_labelled(learner, record, rows[0]) for record, rows in zip(stretch, logits, strict=True))


def ranking(learner: TaskModel, query: str, documents: Iterable[Record], top_k: int | None) -> list[Answer]:
    """Best first. With `top_k`, only that many are held."""
    relevance = _relevance(learner)
    pairs = (document._replace(text=query, pair=document.text) for document in documents)

    def scored() -> Iterator[tuple[float, float, Record]]:
        for stretch, rows in _with_logits(learner, pairs):
            scores, logits = relevance(np.concatenate(rows))
            yield from zip(scores.tolist(), logits.tolist(), stretch, strict=True)

    # A sigmoid rounds all large logits to 1, so the logit settles equal scores.
    found = (
        ((score, logit), _identity(pair) | {"index": index, "score": score, "text": pair.pair})
        for index, (score, logit, pair) in enumerate(scored())
    )
    merit = itemgetter(0)
    best = sorted(found, key=merit, reverse=True) if top_k is None else heapq.nlargest(top_k, found, key=merit)
    return [answer for _, answer in best]


def _relevance(learner: TaskModel) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """From the pairs' logits to their scores, and to one logit for each that orders them alike."""
    if learner.task is Task.REGRESS and len(learner.labels) == 1:
        # As in sentence-transformers, the score is a sigmoid unless the checkpoint names another activation.
        activate = expit if learner.saved.activation is None else learner.activated
        return lambda logits: (activate(logits)[:, 0], logits[:, 0])
    if learner.task is not Task.CLASSIFY or len(learner.labels) != 2:
        raise UsageError(
            f"{learner.name}: to rerank, it must give one score or two classes for a pair of texts, as a cross-encoder "
            "does"
        )
    sign = -1 if _denies(*reversed(learner.labels)) and not _denies(*learner.labels) else 1

    def by_two_classes(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        margins = sign * (logits[:, 1] - logits[:, 0])
        return expit(margins), margins

    return by_two_classes


def _denies(label: str, other: str) -> bool:
    """Of two classes the second is the relevant one, unless its name denies the first's."""
    own, others = (re.sub("[^a-z0-9]", "", name.casefold()) for name in (label, other))
    return _DENIAL.search(label.casefold()) is not None or own in [prefix + others for prefix in _DENYING_PREFIXES]


def _identity(record: Record) -> Answer:
    return {} if record.id is None else {"id": record.id}


def _labelled(learner: TaskModel, record: Record, logits: np.ndarray) -> Answer:
    answer = _identity(record) | {"text": record.text} | ({} if record.pair is None else {"pair": record.pair})
    by_label: dict[str, float] = {}
    for label, number in zip(learner.labels, learner.numbers(logits).tolist(), strict=True):
        by_label[label] = max(number, by_label.get(label, number))  # Two classes may have one name.
    if learner.task is Task.REGRESS:
        return answer | ({"score": by_label[learner.labels[0]]} if len(by_label) == 1 else {"scores": by_label})
    label = learner.labels[logits.argmax()]
    answer |= {"label": label, "score": by_label[label]}
    if learner.task is Task.MULTILABEL:
        answer["labels"] = learner.names(np.flatnonzero(logits > 0))
    return answer | {"probabilities": by_label}


def _tagged(learner: TaskModel, text: str, spans: list[tuple[int, int]], probabilities: np.ndarray) -> Answer:
    """Under tags such as parts of speech, every word is an entity. A score is the mean over the entity's words."""
    tags, scores = learner.names(probabilities.argmax(1)), probabilities.max(1)
    found = entities(tags) if learner.by_entity else [Entity(at, at + 1, tag) for at, tag in enumerate(tags)]
    described = []
    for first, after, label in found:
        start, end, score = spans[first][0], spans[after - 1][1], float(scores[first:after].mean())
        described.append({"text": text[start:end], "label": label, "start": start, "end": end, "score": score})
    return {"text": text, "words": [text[start:end] for start, end in spans], "tags": tags, "entities": described}
