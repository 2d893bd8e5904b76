"""A task model's answers for records: labels, numbers, entities, or a ranking."""

import heapq
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, softmax

from mlmfast.errors import UsageError
from mlmfast.inference.batching import one_ahead, stretches
from mlmfast.inference.task_model import TaskModel
from mlmfast.readers.records import Record
from mlmfast.settings import Task
from mlmfast.text.tags import Entity, entities
from mlmfast.text.tokens import Example

Answer = dict[str, Any]
_DENIAL = re.compile(r"^(no|not|non|false|neg|negative|0)(?![a-z0-9])|^(ir|un|non|not)(relevant|related)")
_DENYING_PREFIXES = ("no", "not", "non", "un", "in", "im", "ir", "dis", "mis")
_log = logging.getLogger("mlmfast")


class Read(NamedTuple):
    record: Record
    logits: np.ndarray  # a row for each window, or under tagging for each word
    examples: list[Example]

    @property
    def is_cut(self) -> bool:
        return self.examples[0].is_cut


def read_together(learner: TaskModel, records: list[Record]) -> list[Read]:
    return _read_framed(learner, records, learner.examples(records))


def _read_framed(learner: TaskModel, records: list[Record], groups: list[list[Example]]) -> list[Read]:
    results = zip(records, learner.logits(groups), groups, strict=True)
    return [Read(record, rows.astype(np.float64), group) for record, rows, group in results]


def _read(learner: TaskModel, records: Iterable[Record]) -> Iterator[list[Read]]:
    """A stretch at a time."""

    def framed(stretch: list[Record]) -> tuple[list[Record], list[list[Example]]]:
        return stretch, learner.examples(stretch)

    done = 0
    for stretch, examples in one_ahead(framed, stretches(records, min(1024, learner.rows_at_once))):
        yield _read_framed(learner, stretch, examples)
        done += len(stretch)
        _log.info("%s texts", f"{done:,}", extra={"activity": "Predicting"})
    learner.cutter.report()


def logits_of_text(learner: TaskModel, read: Read) -> np.ndarray:
    """Over windows, a label is there if any has it. Classes and numbers are means, by the windows' tokens."""
    if len(read.logits) == 1:
        return read.logits[0]
    if learner.task is Task.MULTILABEL:
        return read.logits.max(0)
    return np.average(read.logits, 0, [example.weight for example in read.examples])


def best_windows(learner: TaskModel, reads: list[Read]) -> list[tuple[float, float]]:
    """For each pair, the score of its most relevant window, and a logit that orders the scores alike."""
    scores, logits = relevance_of(learner)(np.concatenate([read.logits for read in reads]))
    windows = zip(scores.tolist(), logits.tolist(), strict=True)
    return [max(islice(windows, len(read.logits))) for read in reads]


def answers(learner: TaskModel, records: Iterable[Record]) -> Iterator[Answer]:
    for stretch in _read(learner, records):
        if learner.task is Task.TAG:
            for (record, rows, _), words in zip(stretch, learner.words([own.record for own in stretch]), strict=True):
                spans, rows = ([], rows[:0]) if record.lacks_text else (words.spans, rows)
                tagged = _tagged(learner, record.text, spans, softmax(rows, 1) if len(rows) else rows)
                yield _identity(record) | tagged | {"truncated": False}
        else:
            for read in stretch:
                yield _labelled(learner, read.record, logits_of_text(learner, read)) | {"truncated": read.is_cut}


def ranking(learner: TaskModel, query: str, documents: Iterable[Record], top_k: int | None) -> list[Answer]:
    """Best first, and missing texts last. With `top_k`, only that many are held."""
    relevance_of(learner)  # It refuses a model that cannot rank, before any text is read.
    pairs = (document._replace(text=query, pair=document.text) for document in documents)

    def scored() -> Iterator[tuple[tuple[float, float], Read]]:
        for stretch in _read(learner, pairs):
            yield from zip(best_windows(learner, stretch), stretch, strict=True)

    def with_merits() -> Iterator[tuple[tuple[bool, float, float], Answer]]:
        """A sigmoid rounds all large logits to 1, so the logit settles equal scores."""
        for index, ((score, logit), read) in enumerate(scored()):
            pair, is_cut = read.record, read.is_cut
            answer = {"index": index, "score": None if pair.lacks_text else score, "text": pair.pair}
            yield (not pair.lacks_text, score, logit), _identity(pair) | answer | {"truncated": is_cut}

    found, merit = with_merits(), itemgetter(0)
    best = sorted(found, key=merit, reverse=True) if top_k is None else heapq.nlargest(top_k, found, key=merit)
    return [answer for _, answer in best]


def relevance_of(learner: TaskModel) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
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
    """A missing text gets the same fields, with nulls."""
    answer = _identity(record) | {"text": record.text} | ({} if record.pair is None else {"pair": record.pair})
    verdict = _verdict(learner, logits)
    if record.lacks_text:
        verdict = {name: dict.fromkeys(own) if isinstance(own, dict) else None for name, own in verdict.items()}
    return answer | verdict


def _verdict(learner: TaskModel, logits: np.ndarray) -> Answer:
    by_label: dict[str, float] = {}
    for label, number in zip(learner.labels, learner.numbers(logits).tolist(), strict=True):
        by_label[label] = max(number, by_label.get(label, number))  # Two classes may have one name.
    if learner.task is Task.REGRESS:
        return {"score": by_label[learner.labels[0]]} if len(by_label) == 1 else {"scores": by_label}
    label = learner.labels[logits.argmax()]
    answer: Answer = {"label": label, "score": by_label[label]}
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
