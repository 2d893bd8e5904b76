"""A model with a head for classes, a number or tags: from records to examples and logits."""

import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
import transformers
from scipy.special import expit, softmax

from mlmfast.data.batches import Packed
from mlmfast.data.classes import folded, labels_in
from mlmfast.data.inert import some_of
from mlmfast.data.records import Record
from mlmfast.data.tags import marks_entities
from mlmfast.data.tokens import Example, Framer, LabelSet
from mlmfast.data.word_rules import WORD_RULES, WordRules
from mlmfast.data.words import Words, found_words, given_words, spans_in, tagged_examples
from mlmfast.devices import autocast, dtype_of, inference_device, resolve_device
from mlmfast.errors import UsageError
from mlmfast.models.engine.packed import as_call
from mlmfast.models.engine.preparation import prepare_for_inference
from mlmfast.models.loading.checkpoints import load_config, load_model, load_tokenizer, saved_length_limit
from mlmfast.models.loading.source import Checkpoint
from mlmfast.models.sentence_modules import SentenceDefaults, cross_encoder_defaults
from mlmfast.settings import ModelSettings, Precision, Task
from mlmfast.tasks.inference import Cutter, each_result, stretches

PROBLEM_TYPES = {
    Task.CLASSIFY: "single_label_classification",
    Task.MULTILABEL: "multi_label_classification",
    Task.REGRESS: "regression",
    Task.TAG: None,
}
_LOGITS_AT_ONCE = 2**22


def task_of(config: Any) -> Task | None:
    architecture = (config.architectures or [""])[0]
    if architecture.endswith("ForSequenceClassification"):
        if config.problem_type == PROBLEM_TYPES[Task.MULTILABEL] and (
            config.num_labels > 1 or hasattr(config, "takes_pairs")  # Elsewhere, one logit is a cross-encoder's score.
        ):
            return Task.MULTILABEL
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
        word_rules: WordRules | None = None,
    ) -> None:
        self.name, self.model, self.framer, self.task, self.dtype = name, model, framer, task, dtype
        self.saved, self.word_rules, self.cutter = saved or SentenceDefaults(), word_rules, Cutter(framer)

    @functools.cached_property
    def labels(self) -> list[str]:
        names = self.model.config.id2label
        if sorted(names) != list(range(len(names))):
            raise UsageError(f"{self.name}: its id2label must number the labels from 0, without gaps")
        return [names[index] for index in range(len(names))]

    @functools.cached_property
    def by_entity(self) -> bool:
        return self.task is Task.TAG and marks_entities(self.labels)

    @property
    def rows_at_once(self) -> int:
        """How many records' logits may be held together."""
        return max(1, _LOGITS_AT_ONCE // (len(self.labels) * (64 if self.task is Task.TAG else 1)))

    @classmethod
    def load(cls, settings: ModelSettings) -> Self:
        checkpoint = Checkpoint.of(settings)
        device = resolve_device(inference_device(settings.device, settings.precision is Precision.INT8))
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
        has_rules = task is Task.TAG and checkpoint.file(WORD_RULES) is not None
        rules = WordRules.from_json(checkpoint.json(WORD_RULES), checkpoint.name) if has_rules else None
        return cls(checkpoint.name, model, Framer(tokenizer, limit, saved.lower_case), task, dtype, saved, rules)

    def for_a_call(self) -> Self:
        """The same model, with a count of cut texts that no other call shares."""
        if self.saved.unsupported:
            raise UsageError(f"{self.name}: mlmfast cannot give its scores, because {self.saved.unsupported}")
        return type(self)(self.name, self.model, self.framer, self.task, self.dtype, self.saved, self.word_rules)

    def activated(self, logits: np.ndarray) -> np.ndarray:
        activation = self.saved.activation
        return logits if activation is None else activation(torch.from_numpy(logits)).detach().numpy()

    def numbers(self, logits: np.ndarray) -> np.ndarray:
        """A text's scores, or its classes' probabilities."""
        if self.task is Task.REGRESS or not isinstance(self.saved.activation, torch.nn.Identity | None):
            return self.activated(logits)
        return expit(logits) if self.task is Task.MULTILABEL else softmax(logits, -1)

    @functools.cached_property
    def _ids_by_spelling(self) -> dict[str, int]:
        """Where the labels have names, their numbers are understood too. So is another case, if it is no other's."""
        numbered = list(enumerate(self.labels))[::-1]  # The first of two equal names counts.
        ids = {} if any(map(str.isdecimal, self.labels)) else {str(index): index for index, _ in numbered}
        by_folded = {folded(name): index for index, name in numbered}
        return ids | (by_folded if len(by_folded) == len(numbered) else {}) | {name: index for index, name in numbered}

    def label_ids(self, record: Record) -> list[int]:
        ids = []
        for position, name in enumerate(labels_in(record, self.task)):
            spelling = name if name in self._ids_by_spelling else folded(name)
            if spelling not in self._ids_by_spelling:
                raise UsageError(
                    f"{record.place_of(position)}: the label {name!r} was not seen in training, which had "
                    f"{some_of(self.labels)}; mend it, choose --label-column, or give --skip-label"
                )
            ids.append(self._ids_by_spelling[spelling])
        return ids

    def names(self, ids: Iterable[int]) -> list[str]:
        return [self.labels[index] for index in ids]

    def words(self, records: Sequence[Record]) -> list[Words]:
        """Known words are tokenised with spaces between them, as in training. Otherwise the tokenizer splits."""
        spans = list(map(self._known_spans, records))
        texts = [
            record.text if found is None else " ".join(record.text[start:end] for start, end in found)
            for record, found in zip(records, spans, strict=True)
        ]
        results = []
        for record, found, tokens in zip(records, spans, self.framer.encode(texts), strict=True):
            if found is None:
                results.append(found_words(record.text, tokens))
            else:
                words = [record.text[start:end] for start, end in found]
                results.append(given_words(words, tokens, self.framer.unknown_id)._replace(spans=found))
        return results

    def _known_spans(self, record: Record) -> list[tuple[int, int]] | None:
        if record.words is not None:
            return spans_in(record.text, record.words)
        if self.word_rules is not None and self.word_rules.can_split(record.text):
            return list(self.word_rules.spans(record.text))
        return None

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
        return [
            [example._replace(label=self._target(record))] for example, record in zip(examples, records, strict=True)
        ]

    def _target(self, record: Record) -> int | float | LabelSet | None:
        if record.label is None or self.task is Task.REGRESS:
            return record.label
        ids = self.label_ids(record)
        return LabelSet(ids, len(self.labels)) if self.task is Task.MULTILABEL else ids[0]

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
