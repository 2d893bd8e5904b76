"""`mlmfast.finetune`: teaching a checkpoint to classify, score or tag."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mlmfast.data.chunks import Subset
from mlmfast.data.classes import class_names, in_order_of_head
from mlmfast.data.labelled import read_labelled
from mlmfast.data.records import Record
from mlmfast.data.tokens import Example, Framer
from mlmfast.data.word_rules import WordRules
from mlmfast.models.loading.checkpoints import (
    Use,
    load_config,
    load_model,
    load_tokenizer,
    set_dropout,
    writer_of,
)
from mlmfast.models.loading.lengths import length_limit
from mlmfast.models.loading.source import Checkpoint
from mlmfast.models.sentence_modules import forget_activation, is_embedder
from mlmfast.settings import Data, FinetuneSettings, PathLike, Task
from mlmfast.tasks.saved_heads import PROBLEM_TYPES, auto_class
from mlmfast.tasks.scoring import score_names, task_scores
from mlmfast.tasks.task_model import TaskModel
from mlmfast.training.loop import Job, Loop
from mlmfast.training.objectives import TaskLoss
from mlmfast.training.run import Run, opened

_EPOCHS, _BATCH_SIZE = 3, 32
_log = logging.getLogger("mlmfast")


class _Listed(list[Example]):
    def example(self, index: int, draw: str) -> Example:
        return self[index]


def finetune(model: PathLike, data: Data, output: PathLike, *, task: str, **options: Any) -> dict[str, Any]:
    """As `mlmfast finetune`, whose options it takes with underscores. Returns `step` and the held-out scores."""
    settings = FinetuneSettings(model=str(model), data=data, output=output, task=task, **options)  # type: ignore[arg-type]
    with opened(settings, "finetune") as run:
        return run.results or Loop(_job(settings, run), settings, run).fit()


def _job(settings: FinetuneSettings, run: Run) -> Job:
    task, checkpoint = settings.task, Checkpoint.of(settings, is_resumed=run.has_state)
    records, labels = _records_and_labels(settings, run, checkpoint)
    if run.eval_data is None:
        kept, held = Subset.split(len(records))
        records, held_out = ([records[part.item(index)] for index in range(part.size)] for part in (kept, held))
    else:
        held_out = read_labelled(run.eval_data.inputs, settings, task, known=labels).records
    run.check_data_unchanged()

    learner = _learner(settings, run, checkpoint, labels, takes_pairs=records[0].pair is not None)
    examples = _Listed(example for group in learner.examples(records) for example in group)
    evaluate = partial(task_scores, learner, held_out, learner.examples(held_out)) if held_out else None
    learner.cutter.report()
    weights = None if settings.class_weights is None else _balanced_weights(learner, records)
    loss = TaskLoss(learner.model, learner.framer.max_length, task, weights)
    if run.ranks.count > 1:
        loss.freeze_unused(examples[0], run.ranks.device)
    write = writer_of(checkpoint, learner.model, learner.framer.tokenizer)
    word_rules = WordRules.learn([record.words or [] for record in records]) if task is Task.TAG else None

    def export(folder: Path) -> None:
        write(folder)
        if word_rules is not None:
            word_rules.save(folder)

    names = score_names(learner)
    return Job(loss, examples, evaluate, export, names, best_metric=names[0], epochs=_EPOCHS, batch_size=_BATCH_SIZE)


def _labels_of(checkpoint: Checkpoint) -> list[str]:
    return [name for _, name in sorted(load_config(checkpoint).id2label.items())]


def _records_and_labels(settings: FinetuneSettings, run: Run, checkpoint: Checkpoint) -> tuple[list[Record], list[str]]:
    """A run that is resumed keeps the labels that it began with, whichever release read them."""
    saved = _labels_of(Checkpoint(str(settings.output))) if run.has_state else []
    data = read_labelled(run.data.inputs, settings, settings.task, known=saved)
    if saved or settings.task is Task.REGRESS:
        return data.records, saved or ["score"]
    names = class_names(data, settings.task, kept=settings.keep_label or ())
    return data.records, in_order_of_head(names, _labels_of(checkpoint))


def _learner(
    settings: FinetuneSettings, run: Run, checkpoint: Checkpoint, labels: list[str], takes_pairs: bool
) -> TaskModel:
    task, config = settings.task, load_config(checkpoint)
    if task is Task.REGRESS and is_embedder(checkpoint):
        _log.warning(
            "%s is a sentence-embedding model, but --task regress makes a cross-encoder of it, which scores texts and "
            'is not taught to embed them. To train an embedder, see "Training an embedder" in docs/finetuning.md.',
            checkpoint,
        )
    config.id2label, config.label2id = dict(enumerate(labels)), {name: index for index, name in enumerate(labels)}
    config.problem_type = PROBLEM_TYPES[task]
    set_dropout(config, settings.dropout)
    forget_activation(config)
    # A run that is resumed keeps the tokenizer and the length that it began with, whichever release chose them.
    tokenizer = load_tokenizer(Checkpoint(str(settings.output)) if run.has_state else checkpoint, config)
    model = load_model(checkpoint, auto_class(task), config, Use.TRAINING).model
    if not run.has_state:  # It is saved with the tokenizer, where transformers' pipelines find it too.
        length = length_limit(model, tokenizer, settings.max_length)
        tokenizer.model_max_length = settings.max_length or min(length, settings.batch_tokens or length)
    model.config.takes_pairs = takes_pairs
    return TaskModel(checkpoint.name, model, Framer(tokenizer, tokenizer.model_max_length), task, run.dtype)


def _balanced_weights(learner: TaskModel, records: list[Record]) -> torch.Tensor:
    """Each class then counts as much as any other; or under `multilabel`, each label's presence as its absence."""
    ids = np.fromiter((index for record in records for index in learner.label_ids(record)), np.int64)
    counts = np.bincount(ids, minlength=len(learner.labels))
    if learner.task is Task.MULTILABEL:
        weights = np.maximum(len(records) - counts, 1) / np.maximum(counts, 1)
    else:
        weights = len(ids) / (np.count_nonzero(counts) * np.maximum(counts, 1))
    return torch.from_numpy(weights.astype(np.float32))
