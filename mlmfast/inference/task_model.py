"""A model with a head for classes, a number or tags: from records to examples and logits."""

import copy
import functools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from scipy.special import expit, softmax

from mlmfast.devices import autocast, dtype_of, inference_device, resolve_device
from mlmfast.errors import UsageError
from mlmfast.inference.batching import each_result, stretches
from mlmfast.inference.chat_texts import cutter_for
from mlmfast.inference.pooling import pooled_last_layer
from mlmfast.inference.saved_heads import load_for_answers, no_head, task_of
from mlmfast.inference.target_scale import Scale
from mlmfast.labels.classes import folded, labels_in
from mlmfast.models.loading.checkpoints import load_config, load_tokenizer
from mlmfast.models.loading.lengths import saved_length_limit
from mlmfast.models.loading.source import Checkpoint
from mlmfast.models.owned.model import OwnedModel, PackedTexts
from mlmfast.models.owned.packed import owned
from mlmfast.models.owned.padded import next_token_logits
from mlmfast.models.owned.preparation import prepare_for_inference
from mlmfast.models.sentence_modules import SentenceDefaults, cross_encoder_defaults
from mlmfast.readers.inert import some_of
from mlmfast.readers.records import Record
from mlmfast.readers.unknown import mostly_known
from mlmfast.settings import LongTexts, ModelSettings, Precision, Task
from mlmfast.text.batches import PackedExamples
from mlmfast.text.tags import marks_entities
from mlmfast.text.tokens import Example, Framer, LabelSet
from mlmfast.text.word_rules import WORD_RULES, WordRules
from mlmfast.text.words import Words, found_words, given_words, spans_in, tagged_examples

_LOGITS_AT_ONCE = 2**22


class TaskModel:
    """`dtype` is that of its autocast region, and `saved` has a cross-encoder's settings."""

    def __init__(
        self,
        name: str,
        model: OwnedModel,
        framer: Framer,
        task: Task,
        dtype: torch.dtype,
        saved: SentenceDefaults | None = None,
        word_rules: WordRules | None = None,
    ) -> None:
        self.name, self.model, self.framer, self.task, self.dtype = name, model, framer, task, dtype
        self.saved = saved or SentenceDefaults()
        self.word_rules = WordRules.plain(all_characters=True) if framer.reads_residues else word_rules
        self.scale = Scale()  # of a regression's numbers, while it is being trained
        self.cutter = cutter_for(framer, self.saved.uses_chat)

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
    def load(cls, settings: ModelSettings, long_texts: LongTexts = LongTexts.CUT) -> Self:
        checkpoint = Checkpoint.of(settings)
        device = resolve_device(inference_device(settings.device, settings.precision is Precision.INT8))
        config, dtype = load_config(checkpoint), dtype_of(settings.precision, device)
        task = task_of(checkpoint, config)
        if task is None:
            raise no_head(checkpoint)
        tokenizer, (model, has_head) = load_tokenizer(checkpoint, config), load_for_answers(checkpoint, config, task)
        if not has_head:
            raise no_head(checkpoint)
        learner = cls.of(checkpoint, owned(model.to(device)), tokenizer, settings.max_length, task)
        learner.model = prepare_for_inference(model, dtype, learner.framer.sample_ids())
        return learner.for_a_call(long_texts)

    @classmethod
    def of(cls, checkpoint: Checkpoint, model: OwnedModel, tokenizer: Any, max_length: int | None, task: Task) -> Self:
        """For a model that was loaded with its head, and is on its device. That head computes in fp32."""
        saved = cross_encoder_defaults(checkpoint, model.config)
        if hasattr(model.config, "takes_pairs"):
            # `finetune` trains a head without such settings, though a checkpoint of its may still hold its source's.
            if saved.default_prompt or saved.unsupported or not isinstance(saved.activation, torch.nn.Identity | None):
                warnings.warn(
                    f"mlmfast: {checkpoint}: `finetune` trained its head, so its settings as a cross-encoder are not "
                    "used; to use them, remove takes_pairs from its config.json",
                    stacklevel=3,
                )
            saved = SentenceDefaults(activation=torch.nn.Identity())
        limit = saved_length_limit(model.module, tokenizer, max_length, saved.max_length)
        has_rules = task is Task.TAG and checkpoint.file(WORD_RULES) is not None
        rules = WordRules.from_json(checkpoint.json(WORD_RULES), checkpoint.name) if has_rules else None
        for module in saved.after_pooling:
            module.to(model.device)
        framer = Framer(tokenizer, limit, saved.lower_case)
        return cls(checkpoint.name, model, framer, task, torch.float32, saved, rules)

    def for_a_call(self, long_texts: LongTexts = LongTexts.CUT) -> Self:
        """The same model, with a count of cut texts that no other call shares."""
        if self.saved.unsupported:
            raise UsageError(f"{self.name}: mlmfast cannot give its scores, because {self.saved.unsupported}")
        twin = type(self)(self.name, self.model, self.framer, self.task, self.dtype, self.saved, self.word_rules)
        twin.cutter = cutter_for(self.framer, self.saved.uses_chat, long_texts)
        return twin

    def in_fp32(self) -> Self:
        twin = copy.copy(self)
        twin.dtype, twin.cutter = torch.float32, cutter_for(self.framer, self.saved.uses_chat)
        return twin

    def spelled(self, record: Record) -> Record:
        return record.spelled_for(self.framer, keeps_apart=self.task is Task.TAG)

    def readable(self, records: Iterable[Record]) -> Iterator[Record]:
        """For a command, which refuses data that is mostly unknown tokens."""
        return mostly_known(map(self.spelled, records), self.framer, self._as_it_is_read)

    def _as_it_is_read(self, record: Record) -> str:
        spans = self._known_spans(record) if self.task is Task.TAG else None
        return _spaced(record.text, spans)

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
                    f"{some_of(self.labels)}; give --rename-label '{name}=NAME' or --skip-label, or choose "
                    "--label-column"
                )
            ids.append(self._ids_by_spelling[spelling])
        return ids

    def names(self, ids: Iterable[int]) -> list[str]:
        return [self.labels[index] for index in ids]

    def words(self, records: Sequence[Record]) -> list[Words]:
        """Known words are tokenised with spaces between them, as in training. Otherwise the tokenizer splits."""
        spans = list(map(self._known_spans, records))
        texts = [_spaced(record.text, found) for record, found in zip(records, spans, strict=True)]
        results = []
        for record, found, tokens in zip(records, spans, self.framer.encode(texts), strict=True):
            if found is None:
                results.append(found_words(record.text, tokens))
            else:
                words = [record.text[start:end] for start, end in found]
                results.append(given_words(words, tokens, self.framer.unknown_id)._replace(spans=found))
        return results

    def _known_spans(self, record: Record) -> list[tuple[int, int]] | None:
        if record.word_spans is not None:
            return record.word_spans
        if record.words is not None:
            return spans_in(record.text, record.words)
        if self.word_rules is not None and self.word_rules.can_split(record.text):
            return list(self.word_rules.spans(record.text))
        return None

    def examples(self, records: Sequence[Record]) -> list[list[Example]]:
        """Each record's examples, with its labels if it has any. Only a text in windows has more than one."""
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
        groups = self.cutter(records, self.saved.default_prompt)
        return [
            [example._replace(label=self._target(record)) for example in group]
            for group, record in zip(groups, records, strict=True)
        ]

    def _target(self, record: Record) -> int | float | LabelSet | None:
        if record.label is None:
            return None
        if self.task is Task.REGRESS:
            return self.scale.standard(record.label)
        ids = self.label_ids(record)
        return LabelSet(ids, len(self.labels)) if self.task is Task.MULTILABEL else ids[0]

    def logits(self, groups: list[list[Example]]) -> list[np.ndarray]:
        """For each record, a row for each window; or under tagging a row for each word."""
        device = self.model.device

        def run(packed: PackedExamples) -> Any:
            with autocast(device, self.dtype):
                logits = self._head_output(PackedTexts.of(packed, self.framer.max_length)).float()
            if self.task is not Task.TAG:
                return logits[:, None].cpu().numpy()
            marked = packed["tags"][0] != -100
            return np.split(logits[marked].cpu().numpy(), marked.cumsum(0)[packed["cu_seqlens"][1:-1] - 1].tolist())

        results = iter(each_result([own for group in groups for own in group], None, device, run))
        return [np.concatenate([next(results) for _ in group]) for group in groups]

    def _head_output(self, texts: PackedTexts) -> torch.Tensor:
        if self.saved.answer_tokens:
            yes, *no = next_token_logits(self.model.module, texts, self.saved.answer_tokens).split(1, dim=1)
            return yes - no[0] if no else yes
        if not self.saved.after_pooling:
            return self.model.task_logits(texts, by_token=self.task is Task.TAG)
        values = pooled_last_layer(self.model, texts, self.saved.pooling.split())
        for module in self.saved.after_pooling:
            values = module(values)
        return values


def _spaced(text: str, spans: Sequence[tuple[int, int]] | None) -> str:
    """The words at `spans` with a space between each two, or the text as it is where no words are known."""
    return text if spans is None else " ".join(text[start:end] for start, end in spans)
