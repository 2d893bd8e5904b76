"""Encoder: text in; vectors, rankings, answers, filled masks and scores out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mlmfast.checks import check_integer
from mlmfast.devices import inference_device, inference_tokens, resolve_device
from mlmfast.errors import UsageError
from mlmfast.inference.answers import Answer, answers, ranking
from mlmfast.inference.batching import Texts, checked_text, checked_texts, each_result, numbered_records, stretches
from mlmfast.inference.saved_heads import load_for_answers, no_head, task_of
from mlmfast.inference.task_model import TaskModel
from mlmfast.inference.vectors import Embedder, LayerRows, VectorOptions
from mlmfast.models.loading.checkpoints import load_config, load_tokenizer
from mlmfast.models.loading.lengths import saved_length_limit
from mlmfast.models.loading.source import Checkpoint
from mlmfast.models.owned.model import OwnedModel, PackedTexts
from mlmfast.models.owned.preparation import prepare_for_inference
from mlmfast.models.sentence_modules import SentenceDefaults, sentence_defaults
from mlmfast.option_values import choice
from mlmfast.readers.records import Record
from mlmfast.readers.values import is_blank
from mlmfast.settings import LongTexts, PathLike, Task
from mlmfast.text.batches import PackedExamples, by_tokens
from mlmfast.text.tokens import Example, Framer
from mlmfast.text.words import found_words, windows

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int8)


@dataclass(frozen=True)
class Ranked:
    index: int  # among the texts
    score: float
    text: str
    truncated: bool = False


@dataclass(frozen=True)
class Candidate:
    token: str
    score: float  # its probability


@dataclass(frozen=True, eq=False)
class Word:
    text: str
    start: int
    end: int
    vector: np.ndarray


class Encoder:
    """Make one with `from_pretrained`. Its methods take any iterable of texts; one string counts as a list of one."""

    _task_model: TaskModel | None = None  # if the checkpoint has a head for classes, scores or tags
    _why_no_answers = "it has no head for classes, scores or tags"

    def __init__(
        self, name: str, model: OwnedModel, framer: Framer, has_head: bool, defaults: SentenceDefaults
    ) -> None:
        self._name, self._model, self._framer, self._has_head, self._defaults = name, model, framer, has_head, defaults

    @classmethod
    def from_pretrained(
        cls,
        name: PathLike,
        *,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
        max_length: int | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
    ) -> Self:
        """By default on a GPU if there is one, in float32, and with the checkpoint's own limit on length."""
        if max_length is not None:
            check_integer("max_length", max_length, least=1)
        if dtype not in (None, *_DTYPES):
            raise UsageError(f"dtype is {dtype!r}, but must be one of {', '.join(map(str, _DTYPES))}")
        checkpoint = Checkpoint(str(name), revision, token)
        target = resolve_device(inference_device("auto" if device is None else device, dtype == torch.int8))
        config = load_config(checkpoint)
        tokenizer, defaults = load_tokenizer(checkpoint, config), sentence_defaults(checkpoint)
        task = task_of(checkpoint, config)
        model, has_head = load_for_answers(checkpoint, config, task)
        limit = saved_length_limit(model, tokenizer, max_length, defaults.max_length)
        framer = Framer(tokenizer, limit, defaults.lower_case)

        prepared = prepare_for_inference(model.to(target), dtype or torch.float32, framer.sample_ids())
        for module in defaults.after_pooling:
            module.to(target)
        encoder = cls(checkpoint.name, prepared, framer, has_head and task is None, defaults)
        if has_head and task is not None:
            encoder._task_model = TaskModel.of(checkpoint, prepared, tokenizer, max_length, task)
        else:
            encoder._why_no_answers = str(no_head(checkpoint))
        return encoder

    def embed(
        self,
        texts: Texts,
        *,
        pooling: str | None = None,
        layers: Sequence[int] = (-1,),
        combine: str = "mean",
        normalize: bool | None = None,
        batch_tokens: int | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate_dim: int | None = None,
        long_texts: str = "cut",
    ) -> np.ndarray:
        """A float32 row for each text. The defaults are a sentence-transformers checkpoint's, or else a plain mean.

        `layers` counts as `hidden_states` does: 0 is the embeddings, and -1 the last layer.
        """
        options = VectorOptions(
            pooling, layers, combine, normalize, prompt, prompt_name, truncate_dim, batch_tokens, long_texts
        )
        embedder = self._embedder(options)
        return np.concatenate([np.zeros((0, embedder.width), np.float32), *embedder.blocks(numbered_records(texts))])

    def rerank(self, query: str, texts: Texts, *, top_k: int | None = None, long_texts: str = "cut") -> list[Ranked]:
        """The texts by a cross-encoder's score for the query, best first."""
        if top_k is not None:
            check_integer("top_k", top_k, least=1)
        found = ranking(self._learner(long_texts), checked_text(query, "the query"), numbered_records(texts), top_k)
        return [Ranked(**answer) for answer in found]

    def predict(self, texts: str | Iterable[str | Sequence[str]], *, long_texts: str = "cut") -> list[Answer]:
        """What `mlmfast.predict` gives, for texts or for pairs of texts."""
        learner = self._learner(long_texts)
        records = _records([texts] if isinstance(texts, str) else texts, learner.task)
        return list(answers(learner, map(learner.spelled, records)))

    def embed_words(self, texts: Texts, *, layers: Sequence[int] = (-1,), combine: str = "mean") -> list[list[Word]]:
        """Each text's words, each with the mean of its pieces' vectors. A long text is read in overlapping windows."""
        layer_rows = self._layer_rows(layers, combine)
        framer, results = self._framer, []
        room, lead = framer.room(1), framer.lead

        def run(packed: PackedExamples) -> Any:
            rows = layer_rows(packed).cpu().numpy()
            return np.split(rows, packed["cu_seqlens"][1:-1].tolist())

        for stretch in stretches(checked_texts(texts), 256):
            found = list(map(found_words, stretch, framer.encode(stretch)))
            covers = [windows(len(own.ids), room) for own in found]
            cut = [
                own.ids[start : start + room] for own, cover in zip(found, covers, strict=True) for start, *_ in cover
            ]
            states = iter(self._each(list(map(framer.frame, cut)), run))
            for text, words, cover in zip(stretch, found, covers, strict=True):
                rows = np.concatenate([next(states)[lead + low - at : lead + high - at] for at, low, high in cover])
                pieces = zip(words.spans, words.firsts, words.ends, strict=True)
                results.append([Word(text[slice(*span)], *span, rows[low:high].mean(0)) for span, low, high in pieces])
        return results

    def fill(self, text: str, *, top_k: int = 5) -> list[list[Candidate]]:
        """The likeliest tokens for each mask in the text. `[MASK]` stands for the model's own mask token."""
        check_integer("top_k", top_k, least=1)
        tokenizer, mask_id = self._framer.tokenizer, self._mask_id()
        ids = self._framer.ids_with_masks(checked_text(text, "the text").replace("[MASK]", tokenizer.mask_token))
        if mask_id not in ids:
            raise UsageError("the text has no mask; write [MASK] where a word should be filled in")
        if len(ids) > self._framer.room(1):
            raise UsageError(f"the text has {len(ids)} tokens, but the limit is {self._framer.room(1)}; shorten it")
        example = self._framer.frame(ids)

        def run(packed: PackedExamples) -> Any:
            best = [own.softmax(1).topk(min(top_k, own.shape[1])) for own in self._logits(packed)]
            return [np.stack([torch.cat(parts).cpu().numpy() for parts in zip(*best, strict=True)], -1)]

        (masks,) = self._each([example._replace(tags=np.where(example.input_ids == mask_id, 0, -100))], run)
        return [[Candidate(tokenizer.decode([int(token)]), score) for score, token in own] for own in masks.tolist()]

    def score(self, texts: Texts) -> np.ndarray:
        """Each text's pseudo-log-likelihood: the sum of each token's log-probability with that token masked.

        A long text is read in overlapping windows, so the sum covers all of it.
        """
        mask_id, framer, totals = self._mask_id(), self._framer, [np.zeros(0)]

        def variants(stretch: list[str]) -> Iterator[tuple[int, Example]]:
            for index, text_ids in enumerate(framer.ids(stretch)):
                for start, low, high in windows(len(text_ids), framer.room(1)):
                    ids = framer.frame(text_ids[start : start + framer.room(1)]).input_ids
                    for at in range(framer.lead + low - start, framer.lead + high - start):
                        hidden = np.arange(len(ids)) == at
                        yield index, Example(np.where(hidden, mask_id, ids), tags=np.where(hidden, ids, -100))

        def run(packed: PackedExamples) -> Any:
            labels, scores = packed["tags"][packed["tags"] != -100], []
            for logits in self._logits(packed):
                scores.append(logits.log_softmax(1).gather(1, labels[: len(logits), None])[:, 0])
                labels = labels[len(logits) :]
            return torch.cat(scores).cpu().numpy()

        for stretch in stretches(checked_texts(texts)):
            totals.append(np.zeros(len(stretch)))
            limit = inference_tokens(self._model.device)
            for batch in by_tokens(variants(stretch), lambda own: len(own[1].input_ids), limit):
                np.add.at(totals[-1], [index for index, _ in batch], self._each([own for _, own in batch], run))
        return np.concatenate(totals)

    def _each(self, examples: list[Example], run: Any) -> list[np.ndarray]:
        return each_result(examples, inference_tokens(self._model.device), self._model.device, run)

    def _embedder(self, options: VectorOptions) -> Embedder:
        return Embedder(self._name, self._model, self._framer, self._defaults, options)

    def _layer_rows(self, layers: Sequence[int], combine: str) -> LayerRows:
        return LayerRows(self._model, self._framer.max_length, layers, combine)

    def _learner(self, long_texts: str = "cut") -> TaskModel:
        if self._task_model is None:
            raise UsageError(self._why_no_answers)
        return self._task_model.for_a_call(choice(LongTexts, "long_texts", long_texts))

    def _mask_id(self) -> int:
        if not self._has_head or self._framer.tokenizer.mask_token_id is None:
            raise UsageError(f"{self._name}: it has no masked-language-model head; choose a model that has one")
        return self._framer.tokenizer.mask_token_id

    def _logits(self, packed: PackedExamples) -> Iterator[Tensor]:
        """At the tagged positions."""
        return self._model.masked_logits(PackedTexts.of(packed, self._framer.max_length), packed["tags"])


def _records(items: Iterable[str | Sequence[str]], task: Task) -> Iterator[Record]:
    are_pairs = None
    for index, item in enumerate(items):
        place, is_pair = f"text {index}", isinstance(item, tuple | list)
        if is_pair and (len(item) != 2 or task is Task.TAG):
            allowed = "one text, since the model tags words" if task is Task.TAG else "one text or two"
            raise UsageError(f"{place} has {len(item)} parts, but must be {allowed}")
        if are_pairs not in (None, is_pair):
            raise UsageError(f"{place}: some are pairs and some single texts; give one kind")
        are_pairs = is_pair
        text, pair = item if isinstance(item, tuple | list) else (item, None)
        text, pair = checked_text(text, place), checked_text(pair, place) if is_pair else None
        yield Record(place, text, pair, lacks_text=is_blank(text) or (is_pair and is_blank(pair)))
