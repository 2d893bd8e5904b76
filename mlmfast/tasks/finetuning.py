"""`mlmfast.finetune`: teaching a checkpoint to classify, score or tag."""

import logging
import unicodedata
from functools import partial
from typing import Any

from mlmfast.data.chunks import Subset
from mlmfast.data.labelled import Record, labelled_records
from mlmfast.data.tables import as_number
from mlmfast.data.tokens import Example, Framer
from mlmfast.errors import UsageError
from mlmfast.models.loading.checkpoints import (
    length_limit,
    load_config,
    load_model,
    load_tokenizer,
    set_dropout,
    writer_of,
)
from mlmfast.models.loading.source import Checkpoint
from mlmfast.models.sentence_modules import forget_activation
from mlmfast.settings import FinetuneSettings, PathLike, Paths, Task
from mlmfast.tasks.task_model import TaskModel, auto_class
from mlmfast.training.loop import Job, Loop
from mlmfast.training.objectives import TaskLoss
from mlmfast.training.run import Run, opened

_EPOCHS, _BATCH_SIZE = 3, 32
_PROBLEMS = {Task.CLASSIFY: "single_label_classification", Task.REGRESS: "regression", Task.TAG: None}
_log = logging.getLogger("mlmfast")


class _Listed(list[Example]):
    def example(self, index: int, draw: str) -> Example:
        return self[index]


def finetune(model: PathLike, data: Paths, output: PathLike, *, task: str, **options: Any) -> dict[str, Any]:
    """As `mlmfast finetune`, whose options it takes with underscores. Returns `step` and the held-out scores."""
    settings = FinetuneSettings(model=str(model), data=data, output=output, task=task, **options)  # type: ignore[arg-type]
    with opened(settings, "finetune") as run:
        return run.results or Loop(_job(settings, run), settings, run).fit()


def _job(settings: FinetuneSettings, run: Run) -> Job:
    task, records = settings.task, labelled_records(run.data.files, settings, settings.task)
    checkpoint = Checkpoint.of(settings)
    config = load_config(checkpoint)
    labels = ["score"] if task is Task.REGRESS else _label_names(records, task)
    if set(labels) == set(config.id2label.values()):  # A head that knows these labels keeps their order.
        labels = [config.id2label[index] for index in range(len(labels))]
    config.id2label, config.label2id = dict(enumerate(labels)), {name: index for index, name in enumerate(labels)}
    config.problem_type, config.takes_pairs = _PROBLEMS[task], records[0].pair is not None
    set_dropout(config, settings.dropout)
    forget_activation(config)
    tokenizer, model = load_tokenizer(checkpoint, config), load_model(checkpoint, auto_class(task), config).model
    max_length = length_limit(model, tokenizer, settings.max_length, settings.batch_tokens)
    learner = TaskModel(checkpoint.name, model, Framer(tokenizer, max_length), task, run.dtype)

    if run.eval_data is None:
        parts = Subset.split(len(records))
        records, held_out = ([records[own.item(index)] for index in range(own.size)] for own in parts)
    else:
        held_out = labelled_records(run.eval_data.files, settings, task)
    examples = _Listed(own for group in learner.examples(records) for own in group)
    evaluate = partial(learner.scores, held_out, learner.examples(held_out)) if held_out else None
    learner.cutter.report()

    def merit(scores: dict[str, Any]) -> float:
        return -1 if scores[learner.headline] is None else scores[learner.headline]

    loss, export = TaskLoss(model, learner.framer.max_length, task), writer_of(checkpoint, model, tokenizer)
    if run.ranks.count > 1:
        loss.freeze_unused(examples[0], run.ranks.device)
    return Job(loss, examples, evaluate, export, learner.headline, merit, _EPOCHS, batch_size=_BATCH_SIZE)


def _label_names(records: list[Record], task: Task) -> list[str]:
    """Numbers in their own order, so that label 1 is class 1, and O first."""
    names = {name: own.place for own in records[::-1] for name in (own.label if task is Task.TAG else [own.label])}
    place, spellings = records[0].place, dict[str, str]()
    for name in names:
        other = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().removesuffix("."), name)
        if other != name:
            raise UsageError(
                f"{names[name]}: the label {name!r} looks like {other!r} ({names[other]}); spell them alike"
            )
    if len(names) < 2:
        raise UsageError(f"{place}: every label is {min(names)!r}, so there is nothing to learn; choose --label-column")
    if task is Task.CLASSIFY and len(names) > 20:
        if all(as_number(own) is not None for own in names) and any("." in own for own in names):
            raise UsageError(f"{place}: the labels are {len(names)} different numbers, which suits --task regress")
        if 2 * len(names) > len(records):
            raise UsageError(f"{place}: {len(records)} rows have {len(names)} different labels; choose --label-column")
    ordered = sorted(names, key=lambda own: (own != "O", as_number(own) is None, as_number(own) or 0, own))
    _log.info("%d labels: %s", len(ordered), ", ".join(ordered[:20]) + ", …" * (len(ordered) > 20))
    return ordered
