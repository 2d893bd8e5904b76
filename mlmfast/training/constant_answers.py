"""Recognising a fine-tuned model that has learnt nothing: one that does not tell its own training texts apart."""

import random
from collections.abc import Sequence

import numpy as np
from scipy.special import entr

from mlmfast.inference.scoring import task_scores
from mlmfast.inference.task_model import TaskModel
from mlmfast.readers.records import Record
from mlmfast.settings import Task

_STEPS_OF_A_TRIAL = 100  # A shorter run need not have learnt yet.
_ROWS, _ROWS_AFTER_A_TRIAL = 512, 32
_ROUNDING = 1e-6
_LEAST_GAIN = 0.01


def sample_of(records: Sequence[Record], most: int) -> list[Record]:
    return random.Random(0).sample(records, min(most, len(records)))


def why_useless(trained: TaskModel, training: Sequence[Record], is_weighted: bool, steps: int) -> str | None:
    records = sample_of(training, _ROWS if steps >= _STEPS_OF_A_TRIAL else _ROWS_AFTER_A_TRIAL)
    records = records[: trained.rows_at_once]
    learner = trained.in_fp32()
    examples = learner.examples(records)
    if len({group[0].input_ids.tobytes() for group in examples}) < 2:
        return None
    logits = np.concatenate(learner.logits(examples))
    if np.ptp(logits, axis=0).max() < _ROUNDING * np.abs(logits).max():
        return "the model gives every text exactly the same numbers, as after too high a rate"
    if steps < _STEPS_OF_A_TRIAL:
        return None
    scores = task_scores(learner, records, examples)
    if is_weighted:  # Its loss is then higher by design, so only equal answers count against it.
        choices = logits > 0 if learner.task is Task.MULTILABEL else logits.argmax(1)
        if (choices != choices[0]).any():
            return None
    if scores["loss"] >= (1 - _LEAST_GAIN) * _loss_of_a_constant(learner, records) > 0:
        return "on its own training texts, the model does no better than one answer for all"
    return None


def _loss_of_a_constant(learner: TaskModel, records: Sequence[Record]) -> float:
    if learner.task is Task.REGRESS:
        return float(np.var([record.label for record in records]))
    counts = np.bincount(
        [own for record in records for own in learner.label_ids(record)], minlength=len(learner.labels)
    )
    if learner.task is Task.MULTILABEL:
        return float(np.mean(entr(counts / len(records)) + entr(1 - counts / len(records))))
    return float(entr(counts / counts.sum()).sum())
