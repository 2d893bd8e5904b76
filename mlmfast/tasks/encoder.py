"""Encoder: text in; vectors, filled masks and scores out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import transformers
from tokenizers import normalizers
from torch import Tensor

from mlmfast.checks import check_integer
from mlmfast.data.batches import Packed, by_tokens
from mlmfast.data.files import SURROGATE
from mlmfast.data.tokens import Example, Framer
from mlmfast.data.words import found_words, windows
from mlmfast.devices import inference_tokens, resolve_device
from mlmfast.errors import UsageError
from mlmfast.models.engine import batch as batches
from mlmfast.models.engine.batch import Batch
from mlmfast.models.engine.family import family_of
from mlmfast.models.engine.packed import as_call, encode
from mlmfast.models.engine.planning import Reads
from mlmfast.models.engine.vocabulary import vocabulary_logits
from mlmfast.models.loading.checkpoints import length_limit, load_config, load_model, load_tokenizer, position_limit
from mlmfast.models.sentence_modules import SentenceDefaults, sentence_defaults
from mlmfast.settings import Combine, PathLike, Pooling, choice
from mlmfast.tasks.inference import Cutter, each_result, stretches

Texts = str | Iterable[str]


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

    def __init__(self, name: str, model: Any, framer: Framer, has_head: bool, defaults: SentenceDefaults) -> None:
        self._name, self._model, self._framer, self._has_head, self._defaults = name, model, framer, has_head, defaults

    @classmethod
    def from_pretrained(
        cls,
        name: PathLike,
        *,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
        max_length: int | None = None,
    ) -> Self:
        """By default on a card if there is one, in float32, and with the checkpoint's own limit on length."""
        if max_length is not None:
            check_integer("max_length", max_length, least=1)
        if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
            raise UsageError(f"dtype is {dtype!r}, but must be torch.float32, torch.bfloat16 or torch.float16")
        name, target = str(name), resolve_device("auto" if device is None else device)
        config = load_config(name)
        tokenizer, defaults = load_tokenizer(name, config), sentence_defaults(name)
        model, has_head = load_model(name, transformers.AutoModelForMaskedLM, config)
        own_length = defaults.max_length and min(defaults.max_length, position_limit(model))
        framer = Framer(tokenizer, length_limit(model, tokenizer, max_length or own_length))
        if defaults.lower_case:
            steps = [normalizers.Lowercase(), framer.backend.normalizer]
            framer.backend.normalizer = normalizers.Sequence([own for own in steps if own is not None])
        for parameter in model.to(target).eval().requires_grad_(False).parameters():
            parameter.data = parameter.data.to(dtype)  # Buffers, such as rotary frequencies, stay in fp32.
        return cls(name, model, framer, has_head, defaults)

    def embed(
        self,
        texts: Texts,
        *,
        pooling: str | None = None,
        layers: Sequence[int] = (-1,),
        combine: str = "mean",
        normalize: bool | None = None,
        batch_tokens: int | None = None,
    ) -> np.ndarray:
        """A float32 row for each text. The defaults are a sentence-transformers checkpoint's, or else a plain mean.

        `layers` counts as `hidden_states` does: 0 is the embeddings, and -1 the last layer.
        """
        width = self._width(layers, combine)
        blocks = self._embed_blocks(texts, pooling, layers, combine, normalize, batch_tokens)
        return np.concatenate([np.zeros((0, width), np.float32), *blocks])

    def _embed_blocks(
        self,
        texts: Texts,
        pooling: str | None,
        layers: Sequence[int],
        combine: str,
        normalize: bool | None,
        batch_tokens: int | None = None,
        prefix: str | None = None,
    ) -> Iterator[np.ndarray]:
        defaults, cutter = self._defaults, Cutter(self._framer)
        if defaults.unsupported:
            raise UsageError(f"{self._name}: mlmfast cannot give its sentence vectors, because {defaults.unsupported}")
        method = choice(Pooling, "pooling", defaults.pooling if pooling is None else pooling)
        prefix = defaults.prefix if prefix is None else prefix

        def run(packed: Packed) -> Any:
            if method is Pooling.CLS and tuple(layers) == (-1,):
                batch, encoded = encode(self._model, self._call(packed), Reads(pooling=batches.Pooling.FIRST))
                vectors = encoded.first_rows(batch).float()
            else:
                vectors = _pool(*self._rows(packed, layers, combine), method)
            unit = defaults.normalize if normalize is None else normalize
            return (torch.nn.functional.normalize(vectors) if unit else vectors).cpu().numpy()

        for stretch in stretches(_checked(texts)):
            yield np.stack(self._each(cutter([prefix + text for text in stretch]), run, batch_tokens))
        cutter.report()

    def embed_words(self, texts: Texts, *, layers: Sequence[int] = (-1,), combine: str = "mean") -> list[list[Word]]:
        """Each text's words, each with the mean of its pieces' vectors. A long text is read in overlapping windows."""
        self._width(layers, combine)
        framer, results = self._framer, []
        room, lead = framer.room(1), framer.lead

        def run(packed: Packed) -> Any:
            rows = self._rows(packed, layers, combine)[1].cpu().numpy()
            return np.split(rows, packed["cu_seqlens"][1:-1].tolist())

        for stretch in stretches(_checked(texts), 256):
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
        (ids,) = self._framer.ids([own.replace("[MASK]", tokenizer.mask_token) for own in _checked([text])])
        if mask_id not in ids:
            raise UsageError("the text has no mask; write [MASK] where a word should be filled in")
        if len(ids) > self._framer.room(1):
            raise UsageError(f"the text has {len(ids)} tokens, but the limit is {self._framer.room(1)}; shorten it")
        example = self._framer.frame(ids)

        def run(packed: Packed) -> Any:
            best = [own.softmax(1).topk(min(top_k, own.shape[1])) for own in self._logits(packed)]
            return [np.stack([torch.cat(own).double().cpu().numpy() for own in zip(*best, strict=True)], -1)]

        (masks,) = self._each([example._replace(tags=np.where(example.input_ids == mask_id, 0, -100))], run)
        return [[Candidate(tokenizer.decode([int(token)]), score) for score, token in own] for own in masks.tolist()]

    def score(self, texts: Texts) -> np.ndarray:
        """Each text's pseudo-log-likelihood: the sum of each token's log-probability with that token masked."""
        mask_id, cutter, totals = self._mask_id(), Cutter(self._framer), [np.zeros(0)]
        specials = self._framer.max_length - self._framer.room(1)

        def variants(examples: list[Example]) -> Iterator[tuple[int, Example]]:
            for index, (ids, *_) in enumerate(examples):
                for at in range(self._framer.lead, self._framer.lead + len(ids) - specials):
                    hidden = np.arange(len(ids)) == at
                    yield index, Example(np.where(hidden, mask_id, ids), tags=np.where(hidden, ids, -100))

        def run(packed: Packed) -> Any:
            labels, scores = packed["tags"][packed["tags"] != -100], []
            for logits in self._logits(packed):
                scores.append(logits.log_softmax(1).gather(1, labels[: len(logits), None])[:, 0])
                labels = labels[len(logits) :]
            return torch.cat(scores).cpu().numpy()

        for stretch in stretches(_checked(texts)):
            totals.append(np.zeros(len(stretch)))
            limit = inference_tokens(self._model.device)
            for batch in by_tokens(variants(cutter(stretch)), lambda own: len(own[1].input_ids), limit):
                np.add.at(totals[-1], [index for index, _ in batch], self._each([own for _, own in batch], run))
        cutter.report()
        return np.concatenate(totals)

    def _each(self, examples: list[Example], run: Any, batch_tokens: int | None = None) -> list[np.ndarray]:
        if batch_tokens is not None:
            check_integer("batch_tokens", batch_tokens, least=1)
        return each_result(examples, batch_tokens or inference_tokens(self._model.device), self._model.device, run)

    def _call(self, packed: Packed) -> dict[str, Any]:
        return as_call(packed, self._framer.max_length)

    def _width(self, layers: Sequence[int], combine: str) -> int:
        """Of a vector, once the options are checked."""
        base = self._model.base_model
        count = len(family_of(base).layers(base))  # A step of ALBERT may run several.
        if not len(layers) or any(own not in range(-count - 1, count + 1) for own in layers):
            raise UsageError(f"layers is {list(layers)}, but must hold numbers from {-count - 1} to {count}")
        joined = choice(Combine, "combine", combine) is Combine.CONCAT
        return self._model.config.hidden_size * (len(layers) if joined else 1)

    def _rows(self, packed: Packed, layers: Sequence[int], combine: str) -> tuple[Batch, Tensor]:
        batch, encoded = encode(self._model, self._call(packed), Reads(), all_layers=tuple(layers) != (-1,))
        if encoded.hidden_states is None:
            return batch, encoded.rows.float()
        states = [encoded.hidden_states[index][0].float() for index in layers]  # type: ignore[index]
        return batch, torch.cat(states, 1) if combine == Combine.CONCAT else torch.stack(states).mean(0)

    def _mask_id(self) -> int:
        if not self._has_head or self._framer.tokenizer.mask_token_id is None:
            raise UsageError(f"{self._name}: it has no masked-language-model head; choose a model that has one")
        return self._framer.tokenizer.mask_token_id

    def _logits(self, packed: Packed) -> Iterator[Tensor]:
        """At the tagged positions."""
        reads = Reads(packed["tags"], self._model.config.vocab_size)
        batch, encoded = encode(self._model, self._call(packed), reads)
        return vocabulary_logits(self._model, batch, encoded.rows)


def _pool(batch: Batch, rows: Tensor, method: Pooling) -> Tensor:
    if method is Pooling.CLS:
        return rows[batch.first_entries()]
    if method is Pooling.MEAN:
        return batch.mean_rows(rows)
    return torch.segment_reduce(rows, "max", offsets=batch.packed.cu_seqlens, unsafe=True)


def _checked(texts: Texts) -> Iterator[str]:
    for index, text in enumerate([texts] if isinstance(texts, str) else texts):
        if not isinstance(text, str):
            raise TypeError(f"text {index} must be a string, not {type(text).__name__}")
        if bad := SURROGATE.search(text):
            raise UsageError(f"text {index} holds {bad.group()!r}, which is not a character; give it as UTF-8")
        yield text
