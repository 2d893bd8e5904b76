"""A model with a head for classes, a number or tags: from records to examples, logits and scores."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
import transformers
from scipy.special import expit, log_softmax, softmax

from mlmfast.data.batches import Packed
from mlmfast.data.labelled import Record
from mlmfast.data.tokens import Example, Framer
from mlmfast.data.words import Words, found_words, given_words, tagged_examples
from mlmfast.devices import autocast, dtype_of, resolve_device
from mlmfast.errors import UsageError
from mlmfast.models.engine.packed import as_call
from mlmfast.models.engine.preparation import prepare_for_inference
from mlmfast.models.loading.checkpoints import load_config, load_model, load_tokenizer, saved_length_limit
from mlmfast.models.loading.source import Checkpoint
from mlmfast.models.sentence_modules import SentenceDefaults, cross_encoder_defaults
from mlmfast.settings import ModelSettings, Task
from mlmfast.tasks import scores
from mlmfast.tasks.inference import Cutter, each_result, stretches


def task_of(config: Any) -> Task | None:
    architecture = (config.architectures or [""])[0]
    if architecture.endswith("ForSequenceClassification"):
        return Task.REGRESS if config.num_labels == 1 or config.problem_type == "regression" else Task.CLASSIFY
    return Task.TAG if architecture.endswith("ForTokenClassification") else None


def no_head(name: str) -> UsageError:
    return UsageError(f"{name}: it has no head for classes, scores or tags; `mlmfast finetune` gives it one")


def auto_class(task: Task) -> Any:
    if task is Task.TAG:
        return transformers.AutoModelForTokenClassification
    return transformers.AutoModelForSequenceClassification


class TaskModel:
    """`dtype` is that of its autocast region, and `saved` has a cross-encoder's settings."""

    def __init__(
        self,
        name: str,
        model: Any,
        framer: Framer,
        task: Task,
        dtype: torch.dtype,
        saved: SentenceDefaults | None = None,
    ) -> None:
        self.name, self.model, self.framer, self.task, self.dtype = name, model, framer, task, dtype
        self.saved, self.cutter = saved or SentenceDefaults(), Cutter(framer)

    @functools.cached_property
    def labels(self) -> list[str]:
        names = self.model.config.id2label
        if sorted(names) != list(range(len(names))):
            raise UsageError(f"{self.name}: its id2label must number the labels from 0, without gaps")
        return [names[index] for index in range(len(names))]

    @functools.cached_property
    def by_entity(self) -> bool:
        return self.task is Task.TAG and scores.marks_entities(self.labels)

    @property
    def headline(self) -> str:
        return "spearman" if self.task is Task.REGRESS else "f1" if self.by_entity else "accuracy"

    @classmethod
    def load(cls, settings: ModelSettings) -> Self:
        checkpoint, device = Checkpoint.of(settings), resolve_device(settings.device)
        config, dtype = load_config(checkpoint), dtype_of(settings.precision, device)
        task = task_of(config)
        model, has_head = load_model(checkpoint, auto_class(task), config) if task else (None, False)
        if model is None or not has_head:
            raise no_head(checkpoint.name)
        prepare_for_inference(model.to(device), dtype)
        return cls.of(checkpoint, model, load_tokenizer(checkpoint, config), settings.max_length, dtype).for_a_call()

    @classmethod
    def of(cls, checkpoint: Checkpoint, model: Any, tokenizer: Any, max_length: int | None, dtype: torch.dtype) -> Self:
        """For a model that was loaded with its head."""
        task = task_of(model.config)
        assert task is not None
        saved = cross_encoder_defaults(checkpoint, model.config)
        if hasattr(model.config, "takes_pairs"):
            # `finetune` trains a head without such settings, though a checkpoint of its may still hold its source's.
            if saved.prefix or saved.unsupported or not isinstance(saved.activation, torch.nn.Identity | None):
                warnings.warn(
                    f"mlmfast: {checkpoint}: `finetune` trained its head, so its settings as a cross-encoder are not "
                    "used; to use them, remove takes_pairs from its config.json",
                    stacklevel=3,
                )
            saved = SentenceDefaults(activation=torch.nn.Identity())
        limit = saved_length_limit(model, tokenizer, max_length, saved.max_length)
        return cls(checkpoint.name, model, Framer(tokenizer, limit, saved.lower_case), task, dtype, saved)

    def for_a_call(self) -> Self:
        """The same model, with a count of cut texts that no other call shares."""
        if self.saved.unsupported:
            raise UsageError(f"{self.name}: mlmfast cannot give its scores, because {self.saved.unsupported}")
        return type(self)(self.name, self.model, self.framer, self.task, self.dtype, self.saved)

    def activated(self, logits: np.ndarray) -> np.ndarray:
        activation = self.saved.activation
        return logits if activation is None else activation(torch.from_numpy(logits)).detach().numpy()

    def numbers(self, logits: np.ndarray) -> np.ndarray:
        """A text's scores, or its classes' probabilities."""
        if self.task is Task.REGRESS or not isinstance(self.saved.activation, torch.nn.Identity | None):
            return self.activated(logits)
        return expit(logits) if self.model.config.problem_type == "multi_label_classification" else softmax(logits, -1)

    def label_ids(self, record: Record) -> list[int]:
        """Where the labels have names, their numbers are understood too."""
        ids = []
        for name in record.label if self.task is Task.TAG else [record.label]:
            if name in self.labels:
                ids.append(self.labels.index(name))
            elif name.isdecimal() and int(name) < len(self.labels) and not any(map(str.isdecimal, self.labels)):
                ids.append(int(name))
            else:
                known = ", ".join(self.labels[:12]) + ", …" * (len(self.labels) > 12)
                raise UsageError(
                    f"{record.place}: the label {name!r} was not seen in training, which had {known}; "
                    "mend it, or choose --label-column"
                )
        return ids

    def words(self, records: Sequence[Record]) -> list[Words]:
        encodings, unknown = self.framer.encode([own.text for own in records]), self.framer.unknown_id
        return [
            found_words(own.text, encoding) if own.words is None else given_words(own.words, encoding, unknown)
            for own, encoding in zip(records, encodings, strict=True)
        ]

    def examples(self, records: Sequence[Record]) -> list[list[Example]]:
        """Each record's examples, with its labels if it has any. Only tagging has more than one."""
        return [own for stretch in stretches(records) for own in self._examples(stretch)]

    def _examples(self, records: list[Record]) -> list[list[Example]]:
        if self.task is Task.TAG:
            return [
                tagged_examples(
                    self.framer, words, np.array(self.label_ids(own) if own.label else [0] * len(words.spans))
                )
                for own, words in zip(records, self.words(records), strict=True)
            ]
        takes_pairs = getattr(self.model.config, "takes_pairs", None)  # Only `finetune` records it.
        if takes_pairs not in (None, records[0].pair is not None):
            kind, remedy = ("pairs", "give --pair-column") if takes_pairs else ("single texts", "leave one column out")
            raise UsageError(f"{records[0].place}: the model is trained on {kind}, and this is not one; {remedy}")
        examples = self.cutter([self.saved.prefix + own.text for own in records], [own.pair for own in records])
        named = self.task is Task.CLASSIFY
        labels = [self.label_ids(own)[0] if named and own.label is not None else own.label for own in records]
        return [[example._replace(label=label)] for example, label in zip(examples, labels, strict=True)]

    def logits(self, groups: list[list[Example]]) -> list[np.ndarray]:
        """For each record, a row; or under tagging a row for each word."""
        device = self.model.device

        def run(packed: Packed) -> Any:
            with autocast(device, self.dtype):
                logits = self.model(**as_call(packed, self.framer.max_length), return_dict=True).logits.float()
            if self.task is not Task.TAG:
                return logits[:, None].cpu().numpy()
            marked = packed["tags"][0] != -100
            return np.split(logits[0, marked].cpu().numpy(), marked.cumsum(0)[packed["cu_seqlens"][1:-1] - 1].tolist())

        results = iter(each_result([own for group in groups for own in group], None, device, run))
        return [np.concatenate([next(results) for _ in group]) for group in groups]

    def scores(self, records: Sequence[Record], groups: list[list[Example]]) -> dict[str, Any]:
        logits = self.logits(groups)
        rows = np.concatenate(logits).astype(np.float64)
        if self.task is Task.REGRESS:
            truth, rows = np.array([own.label for own in records]), self.activated(rows)
            return {"loss": float(np.mean((rows[:, 0] - truth) ** 2))} | scores.correlations(truth, rows[:, 0])  # type: ignore[arg-type]
        ids = [self.label_ids(own) for own in records]
        flat = [index for own in ids for index in own]
        loss = {"loss": float(-log_softmax(rows, 1)[np.arange(len(rows)), flat].mean())}
        if self.by_entity:
            return loss | scores.entity_scores(
                list(map(self._names, ids)), [self._names(own.argmax(1)) for own in logits]
            )
        return loss | scores.class_scores(self._names(flat), self._names(rows.argmax(1)))

    def _names(self, ids: Any) -> list[str]:
        return [self.labels[index] for index in ids]
