"""Turning texts into a model's inputs: tokenising in parallel, cutting to length, and adding special tokens."""

import functools
import hashlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer, normalizers

from mlmfast.errors import UsageError
from mlmfast.sampling.words import continuations
from mlmfast.text.backends import backend_of
from mlmfast.text.pieces import PIECE_CHARACTERS, Tokens, by_pieces
from mlmfast.text.residues import reads_residues

_SPREAD_TOKENS = 32
_SAMPLES = [
    "The river flows into the sea, and the boats follow it.",
    "Who wrote this letter in 1987? Nobody knows.",
    "prices rose by 3.5% (after tax) last year",
    "A dog runs.",
    "In this paper, we show that larger models need fewer steps; see Table 2 for details.",
    "I really did not like the film, but my sister loved it!",
    "Der Zug fährt um acht Uhr ab. 明天会下雨吗",
    "MKTAYIAKQRQISFVKSHFSRQ",
]


class LabelSet(NamedTuple):
    """Some of a head's labels."""

    ids: list[int]
    width: int


class Matched(NamedTuple):
    """The texts that an example holds one after another, for an embedder."""

    lengths: list[int]
    keys: list[int]  # Texts of the same tokens have the same.
    score: float


class Example(NamedTuple):
    """One sequence. The arrays have an entry for each token."""

    input_ids: np.ndarray
    token_type_ids: np.ndarray | None = None
    word_ids: np.ndarray | None = None
    tags: np.ndarray | None = None
    label: int | float | LabelSet | Matched | None = None
    is_cut: bool = False
    source: int = 0  # in a mix
    weight: int = 1  # of a window: the tokens that it answers for


class Framer:
    """Frames ids as the tokenizer would, whatever its template, within `max_length`.

    Without a `backend`, the tokenizer's own Python code runs, which gives no offsets.
    """

    def __init__(self, tokenizer: Any, max_length: int, lower_case: bool = False) -> None:
        self.tokenizer, self.max_length, self.vocab_size = tokenizer, max_length, len(tokenizer)
        self.backend = backend_of(tokenizer)
        self._templates = {count: self._template(count) for count in (1, 2)}
        if self.room(1) < 1:
            raise UsageError(f"--max-length {max_length} leaves no room beside the special tokens")
        self._split_special_tokens()  # The templates' probe is a special token, so this comes after them.
        if lower_case:
            backend = self._needed_backend("do_lower_case")
            steps = [normalizers.Lowercase(), backend.normalizer]
            backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._split_special_tokens()

    def _split_special_tokens(self) -> None:
        """If the tokenizer does. It is the one setting that a backend loses when it is copied or pickled."""
        if self.backend is not None:
            self.backend.encode_special_tokens = self.tokenizer.split_special_tokens

    def _needed_backend(self, purpose: str) -> Tokenizer:
        if self.backend is None:
            name = type(self.tokenizer).__name__
            raise UsageError(f"{name} is not built on the tokenizers library, which {purpose} needs")
        return self.backend

    def _template(self, count: int) -> tuple[list[np.ndarray], list[np.ndarray], list[int]]:
        """The ids and the type ids around the texts, and the type of each text."""
        token = self.tokenizer.mask_token or self.tokenizer.unk_token or self.tokenizer.all_special_tokens[0]
        if self.backend is None:
            probe = self.tokenizer(*[token] * count, return_token_type_ids=True, split_special_tokens=False)
            ids, types = np.array(probe.input_ids, np.int32), np.array(probe.token_type_ids, np.int32)
            is_text = ids == self.tokenizer.convert_tokens_to_ids(token)
        else:
            probe = self.backend.encode(*[token] * count)
            ids, types = np.array(probe.ids, np.int32), np.array(probe.type_ids, np.int32)
            is_text = np.array(probe.special_tokens_mask) == 0
        places = np.flatnonzero(is_text).tolist()
        gaps = [slice(start + 1, end) for start, end in zip([-1, *places], [*places, len(ids)], strict=True)]
        return [ids[gap] for gap in gaps], [types[gap] for gap in gaps], types[places].tolist()

    @functools.cached_property
    def fingerprint(self) -> str:
        if self.backend is None:
            rules = [type(self.tokenizer).__name__, self.tokenizer.get_vocab(), self.tokenizer.init_kwargs]
        else:
            parts = json.loads(self.backend.to_str())
            rules = [parts[name] for name in ("normalizer", "pre_tokenizer", "model", "added_tokens")]
            rules += ["split_special_tokens"] if self.backend.encode_special_tokens else []
        return hashlib.sha256(json.dumps(rules, sort_keys=True, default=str).encode()).hexdigest()[:16]

    @functools.cached_property
    def continuations(self) -> np.ndarray:
        return continuations(self.tokenizer).numpy()

    @functools.cached_property
    def reads_residues(self) -> bool:
        return reads_residues(self.tokenizer, self.backend)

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
        """A byte-level vocabulary may have no unknown token. Its mask, or another special token, then stands in."""
        candidates = (self.tokenizer.unk_token_id, self.tokenizer.mask_token_id, *self.tokenizer.all_special_ids)
        return next(own for own in candidates if own is not None)

    def room(self, texts: int) -> int:
        return self.max_length - sum(map(len, self._templates[texts][0]))

    def encode(self, texts: list[str]) -> list[Tokens]:
        backend = self._needed_backend("finding words in a text")

        def tokenise(pieces: list[str]) -> list[Tokens]:
            return list(map(Tokens.of, backend.encode_batch(pieces, add_special_tokens=False)))

        return list(map(Tokens.joined, by_pieces(texts, tokenise)))

    def ids(self, texts: list[str]) -> list[np.ndarray]:
        if max(map(len, texts), default=0) <= PIECE_CHARACTERS:
            return self._ids(texts)
        return [np.concatenate([ids for _, ids in pieces]) for pieces in by_pieces(texts, self._ids)]

    def _ids(self, texts: list[str]) -> list[np.ndarray]:
        if self.backend is None:
            lists = [self.tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]
        else:
            lists = [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]
        return [np.array(ids, np.int32) for ids in lists]

    def sample_ids(self) -> Iterator[list[int]]:
        """Of a few framed texts, without what the model does not know, and of tokens from all over its vocabulary."""
        spread = np.linspace(0, self.vocab_size - 1, _SPREAD_TOKENS).astype(np.int32)
        for ids in (*self.ids(_SAMPLES), spread):
            if len(known := ids[~np.isin(ids, self.tokenizer.all_special_ids)]):
                yield self.frame(known).input_ids.tolist()

    def ids_with_masks(self, text: str) -> np.ndarray:
        """Even from a tokenizer that would split its special tokens."""
        if not self.tokenizer.split_special_tokens:
            return self.ids([text])[0]
        return np.array(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False), np.int32)

    def shares(self, first: int, second: int) -> tuple[int, int]:
        """How many tokens each text of a pair keeps. The longer one loses them."""
        room = self.room(2)
        if room < 2:
            raise UsageError(f"--max-length {self.max_length} leaves no room for a pair of texts")
        if self.backend is None and min(first, second) > room // 2:  # Here the odd token is always the first text's.
            return room - room // 2, room // 2
        shorter = min(first, second, room // 2)
        longer = min(max(first, second), room - shorter)
        return (shorter, longer) if first <= second else (longer, shorter)

    def frame(self, first: np.ndarray, second: np.ndarray | None = None) -> Example:
        """Cuts the texts where they do not fit, on the side that the tokenizer names."""
        if second is None:
            before, after = self._templates[1][0]
            ids = np.concatenate([before, self._cut(first, self.room(1)), after])
            return Example(ids, is_cut=len(first) > self.room(1))
        (before, between, after), types, text_types = self._templates[2]
        sizes = self.shares(len(first), len(second))
        ids = np.concatenate([before, self._cut(first, sizes[0]), between, self._cut(second, sizes[1]), after])
        is_cut = sizes != (len(first), len(second))
        if "token_type_ids" not in self.tokenizer.model_input_names:
            return Example(ids, is_cut=is_cut)
        first_types, second_types = (np.full(*own, np.int32) for own in zip(sizes, text_types, strict=True))
        return Example(ids, np.concatenate([types[0], first_types, types[1], second_types, types[2]]), is_cut=is_cut)

    def kept(self, *texts: np.ndarray) -> list[np.ndarray]:
        """What `frame` keeps of a text, or of each of a pair."""
        sizes = [self.room(1)] if len(texts) == 1 else self.shares(*map(len, texts))
        return list(map(self._cut, texts, sizes))

    def _cut(self, ids: np.ndarray, size: int) -> np.ndarray:
        if len(ids) <= size:
            return ids
        return ids[len(ids) - size :] if self.tokenizer.truncation_side == "left" else ids[:size]

    def beside(self, filler: int, *values: np.ndarray) -> np.ndarray:
        """A value for each token of a framed example, with `filler` at its special tokens."""
        first, *gaps = (np.full(len(own), filler, np.int32) for own in self._templates[len(values)][0])
        return np.concatenate([first, *(part for pair in zip(values, gaps, strict=True) for part in pair)])

    def unframed(self, ids: np.ndarray) -> np.ndarray:
        """Without the padding and the special tokens at its ends."""
        framing = [*np.concatenate(self._templates[1][0]), self.tokenizer.pad_token_id]
        inner = np.flatnonzero(~np.isin(ids, [own for own in framing if own is not None]))
        return ids[inner[0] : inner[-1] + 1] if len(inner) else ids[:0]
