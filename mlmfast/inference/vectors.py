"""A vector for each text, as sentence-transformers makes it: prompt, encoder, pooling, later modules and cut."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlmfast.checks import check_integer
from mlmfast.errors import UsageError
from mlmfast.inference.batching import checked_text, each_result, one_ahead, stretches
from mlmfast.inference.chat_texts import cutter_for
from mlmfast.inference.pooling import pooled, pooled_last_layer
from mlmfast.models.owned.model import OwnedModel, PackedTexts
from mlmfast.models.sentence_modules import SentenceDefaults
from mlmfast.option_values import choice
from mlmfast.readers.records import Record
from mlmfast.settings import Combine, LongTexts, Pooling
from mlmfast.text.batches import PackedExamples
from mlmfast.text.tokens import Example, Framer

_LEAST_LENGTH = np.float32(1e-12)
ALWAYS_KNOWN_PROMPTS = ("query", "document")  # sentence-transformers takes them for empty where they are not saved.


class VectorOptions(NamedTuple):
    """The arguments of `Encoder.embed`."""

    pooling: str | None = None
    layers: Sequence[int] = (-1,)
    combine: str = Combine.MEAN
    normalize: bool | None = None
    prompt: str | None = None
    prompt_name: str | None = None
    truncate_dim: int | None = None
    batch_tokens: int | None = None
    long_texts: str = LongTexts.CUT


class LayerRows:
    """The packed rows of some of a model's layers, as one fp32 matrix."""

    def __init__(self, model: OwnedModel, max_length: int, layers: Sequence[int], combine: str) -> None:
        count = model.layer_count
        if not len(layers) or any(layer not in range(-count - 1, count + 1) for layer in layers):
            raise UsageError(f"layers is {list(layers)}, but must hold numbers from {-count - 1} to {count}")
        self._model, self._max_length, self._layers = model, max_length, layers
        self._joins = choice(Combine, "combine", combine) is Combine.CONCAT
        self.width = model.config.hidden_size * (len(layers) if self._joins else 1)

    def __call__(self, packed: PackedExamples) -> Tensor:
        texts = PackedTexts.of(packed, self._max_length)
        states = [rows.float() for rows in self._model.layer_rows(texts, self._layers)]
        if len(states) == 1:
            return states[0]
        return torch.cat(states, 1) if self._joins else torch.stack(states).mean(0)

    def pooled(self, packed: PackedExamples, modes: Sequence[str], skipped: int) -> Tensor:
        if tuple(self._layers) == (-1,):
            return pooled_last_layer(self._model, PackedTexts.of(packed, self._max_length), modes, skipped)
        return pooled(packed["cu_seqlens"], self(packed), modes, skipped)


class Embedder:
    """One call's options, checked and settled against the checkpoint's own."""

    def __init__(
        self, name: str, model: OwnedModel, framer: Framer, saved: SentenceDefaults, options: VectorOptions
    ) -> None:
        if saved.unsupported:
            raise UsageError(f"{name}: mlmfast cannot give its sentence vectors, because {saved.unsupported}")
        self._framer, self._saved, self._options, self._device = framer, saved, options, model.device
        self._rows = LayerRows(model, framer.max_length, options.layers, options.combine)
        asked = options.pooling
        self._modes = saved.pooling.split() if asked is None else [choice(Pooling, "pooling", asked)]
        self.prompt = _prompt(name, saved, options)
        self._cutter = cutter_for(framer, saved.uses_chat, choice(LongTexts, "long_texts", options.long_texts))
        self._skipped = unpooled_tokens(framer, saved, self.prompt)

        whole_width = self._width_after_modules(name, self._rows.width * len(self._modes))
        if options.truncate_dim is not None:
            check_integer("truncate_dim", options.truncate_dim, least=1)
            if options.truncate_dim > whole_width:
                raise UsageError(
                    f"truncate_dim is {options.truncate_dim}, but the vectors have only {whole_width} numbers"
                )
        self.width = min(options.truncate_dim or saved.truncate_dim or whole_width, whole_width)

    def _width_after_modules(self, name: str, width: int) -> int:
        if not self._saved.after_pooling:
            return width
        try:
            return self._through_modules(torch.zeros(0, width, device=self._device)).shape[1]
        except RuntimeError as error:
            raise UsageError(f"{name}: its modules after pooling do not take vectors of {width} numbers") from error

    def _through_modules(self, vectors: Tensor) -> Tensor:
        for module in self._saved.after_pooling:
            vectors = module(vectors)
        return vectors

    def blocks(self, records: Iterable[Record]) -> Iterator[np.ndarray]:
        """The vectors of one stretch of the texts after another."""
        yield from map(self.vectors, one_ahead(self.framed, stretches(records)))
        self._cutter.report()

    def framed(self, records: list[Record]) -> list[list[Example]]:
        return self._cutter(records, self.prompt)

    def vectors(self, groups: list[list[Example]]) -> np.ndarray:
        """A text in windows gets the mean of their vectors, by their tokens, from before any normalising."""
        examples = [example for group in groups for example in group]
        rows = each_result(examples, self._options.batch_tokens, self._device, self._of_batch)
        if len(rows) > len(groups):
            windows = iter(rows)
            rows = [np.average([next(windows) for _ in own], 0, [one.weight for one in own]) for own in groups]
        vectors = np.stack(rows).astype(np.float32, copy=False)
        # The checkpoint's own normalising comes before the cut, and the caller's after it.
        if self._options.normalize is None and self._saved.normalize:
            vectors = _of_length_one(vectors)
        vectors = vectors[:, : self.width]
        return _of_length_one(vectors) if self._options.normalize else vectors

    def _of_batch(self, packed: PackedExamples) -> Any:
        return self._through_modules(self._rows.pooled(packed, self._modes, self._skipped)).cpu().numpy()


def unpooled_tokens(framer: Framer, saved: SentenceDefaults, prompt: str) -> int:
    """The prompt's and the special tokens before it, where the checkpoint leaves them out of its pooling."""
    if not prompt or saved.pools_prompt or saved.uses_chat:
        return 0
    ids = framer.frame(*framer.ids([prompt])).input_ids
    return len(ids) - int(ids[-1] in framer.tokenizer.all_special_ids)


def _of_length_one(vectors: np.ndarray) -> np.ndarray:
    """As torch's `normalize`, which for one short text takes several times as long."""
    with np.errstate(all="ignore"):  # What is not finite is reported later.
        return vectors / np.maximum(np.sqrt(np.square(vectors).sum(1, keepdims=True)), _LEAST_LENGTH)


def _prompt(name: str, saved: SentenceDefaults, options: VectorOptions) -> str:
    prompts, wanted = saved.prompts or {}, options.prompt_name
    if wanted is None:
        return saved.default_prompt if options.prompt is None else checked_text(options.prompt, "the prompt")
    if options.prompt is not None:
        raise UsageError("give a prompt or a prompt's name, not both")
    if wanted not in prompts and wanted not in ALWAYS_KNOWN_PROMPTS:
        raise UsageError(f"{name}: it has no prompt called {wanted!r}; it has {', '.join(prompts) or 'none'}")
    if not any(prompts.values()):
        warnings.warn(f"mlmfast: {name} saves no prompts, so none is used; give the prompt's own text", stacklevel=4)
    return prompts.get(wanted, "")
