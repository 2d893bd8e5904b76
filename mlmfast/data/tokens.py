"""Turning texts into a model's inputs: tokenising in parallel, cutting to length, and adding special tokens."""

import functools
import hashlib
import json
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Encoding

from mlmfast.data.backends import backend_of
from mlmfast.errors import UsageError
from mlmfast.sampling.words import continuations


class Example(NamedTuple):
    """One sequence. The arrays have an entry for each token."""

    input_ids: np.ndarray
    token_type_ids: np.ndarray | None = None
    word_ids: np.ndarray | None = None
    tags: np.ndarray | None = None
    label: int | float | None = None


class Framer:
    """Frames ids as the tokenizer would, whatever its template, within `max_length`."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self.tokenizer, self.max_length, self.vocab_size = tokenizer, max_length, len(tokenizer)
        self.backend = backend_of(tokenizer)
        self._templates = {count: self._template(count) for count in (1, 2)}
        if self.room(1) < 1:
            raise UsageError(f"--max-length {max_length} leaves no room beside the special tokens")

    def _template(self, count: int) -> tuple[list[np.ndarray], list[np.ndarray], list[int]]:
        """The ids and the type ids around the texts, and the type of each text."""
        probe = self.backend.encode(*[self.tokenizer.mask_token or self.tokenizer.unk_token] * count)
        ids, types = np.array(probe.ids, np.int32), np.array(probe.type_ids, np.int32)
        places = np.flatnonzero(np.array(probe.special_tokens_mask) == 0).tolist()
        gaps = [slice(start + 1, end) for start, end in zip([-1, *places], [*places, len(ids)], strict=True)]
        return [ids[gap] for gap in gaps], [types[gap] for gap in gaps], types[places].tolist()

    @functools.cached_property
    def fingerprint(self) -> str:
        parts = json.loads(self.backend.to_str())
        rules = [parts[name] for name in ("normalizer", "pre_tokenizer", "model", "added_tokens")]
        return hashlib.sha256(json.dumps(rules, sort_keys=True).encode()).hexdigest()[:16]

    @functools.cached_property
    def continuations(self) -> np.ndarray:
        return continuations(self.tokenizer).numpy()

    @property
    def lead(self) -> int:
        """How many special tokens come before the text."""
        return len(self._templates[1][0][0])

    @property
    def encloses(self) -> bool:
        """Whether a special token stands at each end of a text."""
        before, after = self._templates[1][0]
        return len(before) > 0 and len(after) > 0

    @property
    def unknown_id(self) -> int:
        """A byte-level vocabulary may have no unknown token. Its mask then stands in."""
        unknown = self.tokenizer.unk_token_id
        return self.tokenizer.mask_token_id if unknown is None else unknown

    def room(self, texts: int) -> int:
        return self.max_length - sum(map(len, self._templates[texts][0]))

    def encode(self, texts: list[str]) -> list[Encoding]:
        return self.backend.encode_batch(texts, add_special_tokens=False)

    def ids(self, texts: list[str]) -> list[np.ndarray]:
        return [np.array(own.ids, np.int32) for own in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def shares(self, first: int, second: int) -> tuple[int, int]:
        """How many tokens each text of a pair keeps. The longer one loses them."""
        room = self.room(2)
        if room < 2:
            raise UsageError(f"--max-length {self.max_length} leaves no room for a pair of texts")
        shorter = min(first, second, room // 2)
        longer = min(max(first, second), room - shorter)
        return (shorter, longer) if first <= second else (longer, shorter)

    def frame(self, first: np.ndarray, second: np.ndarray | None = None) -> Example:
        """Cuts the texts at their ends, where they do not fit."""
        if second is None:
            before, after = self._templates[1][0]
            return Example(np.concatenate([before, first[: self.room(1)], after]))
        (before, between, after), types, text_types = self._templates[2]
        sizes = self.shares(len(first), len(second))
        ids = np.concatenate([before, first[: sizes[0]], between, second[: sizes[1]], after])
        if "token_type_ids" not in self.tokenizer.model_input_names:
            return Example(ids)
        first_types, second_types = (np.full(*own, np.int32) for own in zip(sizes, text_types, strict=True))
        return Example(ids, np.concatenate([types[0], first_types, types[1], second_types, types[2]]))

    def beside(self, filler: int, *values: np.ndarray) -> np.ndarray:
        """A value for each token of a framed example, with `filler` at its special tokens."""
        first, *gaps = (np.full(len(own), filler, np.int32) for own in self._templates[len(values)][0])
        return np.concatenate([first, *(part for pair in zip(values, gaps, strict=True) for part in pair)])

    def unframed(self, ids: np.ndarray) -> np.ndarray:
        """Without the padding and the special tokens at its ends."""
        framing = [*np.concatenate(self._templates[1][0]), self.tokenizer.pad_token_id]
        inner = np.flatnonzero(~np.isin(ids, [own for own in framing if own is not None]))
        return ids[inner[0] : inner[-1] + 1] if len(inner) else ids[:0]
