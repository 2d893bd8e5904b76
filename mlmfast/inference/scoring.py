"""Running a task model over labelled records, a stretch at a time, and scoring what it gives."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import log_softmax

from mlmfast.inference.scores import LabelSetScores, Scores, class_scores, correlations, entity_scores
from mlmfast.inference.task_model import TaskModel
from mlmfast.readers.records import Record
from mlmfast.settings import Task
from mlmfast.text.tokens import Example

Results = Iterator[tuple[Record, np.ndarray]]  # each record with its logits


def score_names(learner: TaskModel) -> tuple[str, ...]:
    """The first is the headline."""
    if learner.task is Task.REGRESS:
        return "spearman", "pearson", "loss"
    if learner.task is Task.MULTILABEL:
        return "micro_f1", "macro_f1", "accuracy", "loss"
    return ("f1", "precision", "recall", "accuracy", "loss") if learner.by_entity else ("accuracy", "f1", "loss")


def task_scores(learner: TaskModel, records: Sequence[Record], groups: list[list[Example]]) -> Scores:
    def results() -> Results:
        step = learner.rows_at_once
        for first in range(0, len(records), step):
            logits = learner.logits(groups[first : first + step])
            yield from zip(records[first : first + step], (rows.astype(np.float64) for rows in logits), strict=True)

    by_task = {Task.REGRESS: _of_numbers, Task.MULTILABEL: _of_label_sets}
    return by_task.get(learner.task, _of_classes)(learner, results())


def _of_numbers(learner: TaskModel, results: Results) -> Scores:
    truth, logits = zip(*((record.label, rows) for record, rows in results), strict=True)
    guesses = learner.scale.restored(learner.activated(np.concatenate(logits))[:, 0])
    return {"loss": float(np.mean((guesses - truth) ** 2))} | correlations(truth, guesses.tolist())


def _of_label_sets(learner: TaskModel, results: Results) -> Scores:
    scores, losses = LabelSetScores(learner.labels), []
    for record, (logits,) in results:
        ids = learner.label_ids(record)
        losses.append((np.logaddexp(0, logits).sum() - logits[ids].sum()) / len(logits))
        scores.add(set(learner.names(ids)), set(learner.names(np.flatnonzero(logits > 0))))
    return {"loss": float(np.mean(losses))} | scores.result()


def _of_classes(learner: TaskModel, results: Results) -> Scores:
    truth, guesses, losses = [], [], []
    for record, rows in results:
        ids = learner.label_ids(record)
        losses.append(-log_softmax(rows, 1)[np.arange(len(ids)), ids])
        truth.append(learner.names(ids))
        guesses.append(learner.names(rows.argmax(1)))
    loss = {"loss": float(np.concatenate(losses).mean())}
    if learner.by_entity:
        return loss | entity_scores(truth, guesses)
    return loss | class_scores([name for row in truth for name in row], [name for row in guesses for name in row])
