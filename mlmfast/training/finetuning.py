"""`mlmfast.finetune`: teaching a checkpoint to classify, score, tag or embed."""

import logging
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mlmfast.inference.saved_heads import PROBLEM_TYPES, auto_class
from mlmfast.inference.scoring import score_names, task_scores
from mlmfast.inference.target_scale import Scale, last_linear
from mlmfast.inference.task_model import TaskModel
from mlmfast.labels import held_out
from mlmfast.labels.classes import class_names, in_order_of_head
from mlmfast.labels.labelled import read_labelled
from mlmfast.models.loading.checkpoints import (
    Use,
    fit_to_tokenizer,
    load_config,
    load_model,
    load_tokenizer,
    set_dropout,
    writer_of,
)
from mlmfast.models.loading.lengths import length_limit
from mlmfast.models.loading.source import Checkpoint
from mlmfast.models.owned.packed import owned
from mlmfast.models.sentence_modules import forget_activation, is_embedder
from mlmfast.readers.doubts import reads_as_before
from mlmfast.readers.records import Record
from mlmfast.settings import Data, FinetuneSettings, PathLike, Split, Task
from mlmfast.text.backends import backend_of
from mlmfast.text.order import Epochs, Listed
from mlmfast.text.residues import reads_residues
from mlmfast.text.tags import are_one_scheme
from mlmfast.text.tokens import Framer
from mlmfast.text.word_rules import WordRules
from mlmfast.training.constant_answers import sample_of, why_useless
from mlmfast.training.embedders import embedding_job
from mlmfast.training.job import Job
from mlmfast.training.loop import Loop
from mlmfast.training.objectives import TaskLoss
from mlmfast.training.recipes import FINETUNING, FINETUNING_BATCH_SIZE, FINETUNING_EPOCHS
from mlmfast.training.run import Run, opened

_ROWS_TO_PLACE_A_HEAD = 64
_log = logging.getLogger("mlmfast")


def finetune(model: PathLike, data: Data, output: PathLike, *, task: str, **options: Any) -> dict[str, Any]:
    """As `mlmfast finetune`, whose options it takes with underscores. Returns `step` and the held-out scores."""
    settings = FinetuneSettings(model=str(model), data=data, output=output, task=task, **options)  # type: ignore[arg-type]
    job_for = embedding_job if settings.task is Task.EMBED else _job
    with opened(settings, "finetune") as run:
        return run.results or Loop(job_for(settings, run), settings, run).fit()


def _job(settings: FinetuneSettings, run: Run) -> Job:
    task, checkpoint = settings.task, Checkpoint.of(settings, is_resumed=run.has_state)
    config = load_config(checkpoint)
    # A run that is resumed keeps the tokenizer and the length that it began with, whichever release chose them.
    if run.has_state:
        tokenizer = run.ranks.on_first(lambda: load_tokenizer(Checkpoint(str(settings.output))))
        fit_to_tokenizer(checkpoint, config, tokenizer)
    else:
        tokenizer = load_tokenizer(checkpoint, config)
    by_character = settings.split is Split.CHARACTERS or reads_residues(tokenizer, backend_of(tokenizer))
    records, labels = _records_and_labels(settings, run, checkpoint, WordRules.plain(by_character))
    learner, has_head = _learner(settings, run, checkpoint, config, tokenizer, labels)
    learner.model.config.takes_pairs = records[0].pair is not None
    if task is Task.TAG:
        learner.word_rules = WordRules.learn([record.words or [] for record in records], by_character)
    records, evaluated = _sides(settings, run, learner, records)
    run.check_data_unchanged()
    if reads_as_before():  # Such a run goes on with the kind of score, and the scale, that it began with.
        learner.by_entity = task is Task.TAG and are_one_scheme(labels)
    elif task is Task.REGRESS:
        _standardise(learner, records, has_head)

    examples = Listed(example for group in learner.examples(records) for example in group)
    evaluate = partial(task_scores, learner, evaluated, learner.examples(evaluated)) if evaluated else None
    learner.cutter.report()
    weights = None if settings.class_weights is None else _balanced_weights(learner, records)
    loss = TaskLoss(learner.model, learner.framer.max_length, task, weights)
    if run.ranks.count > 1:
        loss.freeze_unused(examples[0], run.ranks.device)
    write = writer_of(checkpoint, learner.model.module, tokenizer)

    def export(folder: Path) -> None:
        with learner.scale.folded_into(last_linear(learner.model.module)) if task is Task.REGRESS else nullcontext():
            write(folder)
        if task is Task.TAG and learner.word_rules is not None:
            learner.word_rules.save(folder)

    names = score_names(learner)
    return Job(
        loss,
        Epochs(examples, settings.seed),
        evaluate,
        export,
        names,
        recipe=FINETUNING,
        best_metric=names[0],
        epochs=FINETUNING_EPOCHS,
        batch_size=FINETUNING_BATCH_SIZE,
        has_new_weights=not has_head,
        loss_unit=learner.scale.deviation**2,
        why_useless=partial(why_useless, learner, records, weights is not None),
    )


def _sides(
    settings: FinetuneSettings, run: Run, learner: TaskModel, records: list[Record]
) -> tuple[list[Record], list[Record]]:
    """The records to train on, and those to evaluate on."""
    given = None
    if run.eval_data is not None:
        given = read_labelled(run.eval_data.inputs, settings, learner.task, learner.labels, learner.word_rules).records
    if reads_as_before():
        return held_out.split_by_place(records) if given is None else (records, given)
    records = list(learner.readable(records))
    if given is None:
        return held_out.split(records, learner.framer)
    return records, held_out.without_copies(list(learner.readable(given)), records, learner.framer)


def _standardise(learner: TaskModel, records: list[Record], has_head: bool) -> None:
    head = last_linear(learner.model.module)
    scale = Scale.of(records, head)
    if has_head:
        sample, reader = sample_of(records, _ROWS_TO_PLACE_A_HEAD), learner.in_fp32()
        answers = np.concatenate(reader.logits(reader.examples(sample)))[:, 0].astype(np.float64)
        scale.adopt(head, answers, np.array([record.label for record in sample]))
    learner.scale = scale


def _labels_of(checkpoint: Checkpoint) -> list[str]:
    return [name for _, name in sorted(load_config(checkpoint).id2label.items())]


def _records_and_labels(
    settings: FinetuneSettings, run: Run, checkpoint: Checkpoint, word_rules: WordRules
) -> tuple[list[Record], list[str]]:
    """A run that is resumed keeps the labels that it began with, whichever release read them."""
    saved = run.ranks.on_first(lambda: _labels_of(Checkpoint(str(settings.output)))) if run.has_state else []
    data = read_labelled(run.data.inputs, settings, settings.task, saved, word_rules)
    if saved or settings.task is Task.REGRESS:
        return data.records, saved or ["score"]
    names = class_names(data, settings.task)
    return data.records, in_order_of_head(names, _labels_of(checkpoint))


def _learner(
    settings: FinetuneSettings, run: Run, checkpoint: Checkpoint, config: Any, tokenizer: Any, labels: list[str]
) -> tuple[TaskModel, bool]:
    """On the run's device, and whether the checkpoint's own head is kept."""
    task = settings.task
    if task is Task.REGRESS and is_embedder(checkpoint):
        _log.warning(
            "%s is a sentence-embedding model, but --task regress makes a cross-encoder of it, which scores texts and "
            "is not taught to embed them. To train an embedder, give --task embed.",
            checkpoint,
        )
    config.id2label, config.label2id = dict(enumerate(labels)), {name: index for index, name in enumerate(labels)}
    config.problem_type = PROBLEM_TYPES[task]
    set_dropout(config, settings.dropout)
    forget_activation(config)
    model, has_head = load_model(checkpoint, auto_class(task), config, Use.TRAINING)
    if not run.has_state:  # It is saved with the tokenizer, where transformers' pipelines find it too.
        length = length_limit(model, tokenizer, settings.max_length)
        tokenizer.model_max_length = settings.max_length or min(length, settings.batch_tokens or length)
    framer = Framer(tokenizer, tokenizer.model_max_length)
    return TaskModel(checkpoint.name, owned(model.to(run.ranks.device).eval()), framer, task, run.dtype), has_head


def _balanced_weights(learner: TaskModel, records: list[Record]) -> torch.Tensor:
    """Each class then counts as much as any other; or under `multilabel`, each label's presence as its absence."""
    ids = np.fromiter((index for record in records for index in learner.label_ids(record)), np.int64)
    counts = np.bincount(ids, minlength=len(learner.labels))
    if learner.task is Task.MULTILABEL:
        weights = np.maximum(len(records) - counts, 1) / np.maximum(counts, 1)
    else:
        weights = len(ids) / (np.count_nonzero(counts) * np.maximum(counts, 1))
    return torch.from_numpy(weights.astype(np.float32))
