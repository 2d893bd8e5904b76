"""MaskSampler: BERT's token selection and 80/10/10 replacement, on the device that holds the batch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mlmfast.checks import INDEX_DTYPES, check_cu_seqlens, check_integer, check_rate, check_tensor
from mlmfast.kernels.packing import as_mask
from mlmfast.kernels.sampling import sample
from mlmfast.reference.sampling import RATE_UNIT, STRATEGIES, budget, rate_in_parts
from mlmfast.sampling.replacements import alias_table
from mlmfast.sampling.words import as_word_ids, continuations

_INT64_MAX = 2**63 - 1


@dataclass(frozen=True)
class MaskedBatch:
    input_ids: Tensor
    labels: Tensor  # the original id where selected, -100 elsewhere
    max_labels: int  # a bound on the number of selected tokens, from shapes alone


class MaskSampler:
    """Selects `max(1, floor(rate * n + 0.5))` of each sequence's `n` tokens that are neither padding nor special.

    The `word` and `span` strategies select whole words, or runs of them, and may fall short of that count.

    Of those, `mask_prob` become the mask token, `random_prob` a random token that is not special, and the rest
    stay. Random tokens are uniform, or follow `token_counts`. The result depends only on `seed`, the step, the
    example's id and its tokens: not on padding, packing, threads or device.
    """

    def __init__(
        self,
        vocab_size: int,
        mask_token_id: int,
        special_token_ids: Iterable[int],
        *,
        strategy: str = "token",
        rate: float = 0.15,
        mask_prob: float = 0.8,
        random_prob: float = 0.1,
        token_counts: ArrayLike | Tensor | None = None,
        seed: int = 0,
    ) -> None:
        check_integer("vocab_size", vocab_size, least=1)
        check_integer("mask_token_id", mask_token_id, most=vocab_size - 1)
        check_integer("seed", seed, most=_INT64_MAX)
        if strategy not in STRATEGIES:
            raise ValueError(f"strategy is {strategy!r}, but must be 'token', 'word' or 'span'")
        for name, value in (("rate", rate), ("mask_prob", mask_prob), ("random_prob", random_prob)):
            check_rate(name, value)
        check_rate("mask_prob + random_prob", round(mask_prob + random_prob, 12))
        is_special = torch.zeros(vocab_size, dtype=torch.bool, device="cpu")
        for token in [mask_token_id, *special_token_ids]:
            check_integer("an id in special_token_ids", token, most=vocab_size - 1)
            is_special[token] = True

        self._rate, self._seed, self._mask_token_id = float(rate), int(seed), int(mask_token_id)
        self._thresholds = round(mask_prob * 2**32), round((mask_prob + random_prob) * 2**32)
        self._strategy, self._knows_words = strategy, False
        self._host_tables = [is_special, torch.zeros_like(is_special), alias_table(is_special, token_counts)]
        self._device_tables: dict[torch.device, list[Tensor]] = {}

    @property
    def seed(self) -> int:
        return self._seed

    @classmethod
    def from_tokenizer(cls, tokenizer: Any, **options: Any) -> Self:
        """Takes the vocabulary size, the mask token, the special tokens and the marks of words from a tokenizer."""
        if tokenizer.mask_token_id is None:
            raise ValueError("the tokenizer has no mask token, so it cannot be used for masked language modelling")
        added = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
        sampler = cls(len(tokenizer), tokenizer.mask_token_id, [*tokenizer.all_special_ids, *added], **options)
        if sampler._strategy != "token":
            sampler._host_tables[1], sampler._knows_words = continuations(tokenizer), True
        return sampler

    def __call__(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        step: int | Tensor,
        cu_seqlens: Tensor | None = None,
        word_ids: Any = None,
        example_ids: Tensor | Iterable[int] | None = None,
    ) -> MaskedBatch:
        """Masks [batch, length] ids, or [tokens] or [1, tokens] ids that `cu_seqlens` splits. Never waits for a card.

        `step` is an integer, or a tensor on the batch's device so that a CUDA graph can advance it. `example_ids`
        default to the sequences' numbers; give them when ranks or micro-batches share a step, as a tensor on
        that device if the call must not wait for a copy. `word_ids` are a tokenizer's lists, or a tensor with -1
        outside words; without them, words follow the vocabulary's marks. The `token` strategy does not read them.
        """
        sequences = _count_sequences(input_ids, cu_seqlens)
        device = input_ids.device
        if attention_mask is not None:
            check_tensor("attention_mask", attention_mask, shape=input_ids.shape, device=device)
            attention_mask = as_mask(attention_mask)
        if word_ids is None and self._strategy == "word" and not self._knows_words:
            raise ValueError("the word strategy needs word_ids, or a sampler made by from_tokenizer")
        word_ids = None if word_ids is None or self._strategy == "token" else as_word_ids(word_ids, input_ids)
        if example_ids is not None:
            if not isinstance(example_ids, Tensor):
                example_ids = torch.tensor(list(example_ids), device=device)
            check_tensor("example_ids", example_ids, INDEX_DTYPES, [sequences], device)
        if isinstance(step, Tensor):
            check_tensor("step", step, INDEX_DTYPES, [1] * step.ndim, device)
            device_step, host_step = step, 0
        else:
            check_integer("step", step, most=_INT64_MAX)
            device_step, host_step = None, int(step)

        if device not in self._device_tables:
            self._device_tables[device] = [table.to(device) for table in self._host_tables]
        rate = rate_in_parts(self._rate)
        is_special, continues_word, replacements = self._device_tables[device]
        masked_ids, labels = sample(
            input_ids,
            attention_mask,
            cu_seqlens,
            word_ids,
            example_ids,
            device_step,
            is_special,
            continues_word,
            replacements,
            STRATEGIES.index(self._strategy),
            host_step,
            self._seed,
            rate,
            *self._thresholds,
            self._mask_token_id,
        )
        if cu_seqlens is None:
            max_labels = sequences * budget(input_ids.shape[-1], self._rate)
        else:  # However the tokens are split, rounding adds at most one to each sequence.
            max_labels = min(rate * input_ids.numel() // RATE_UNIT + sequences, input_ids.numel())
        return MaskedBatch(masked_ids, labels, max_labels)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_device_tables": {}}


def _count_sequences(input_ids: Tensor, cu_seqlens: Tensor | None) -> int:
    check_tensor("input_ids", input_ids, INDEX_DTYPES)
    if input_ids.ndim != 1:
        check_tensor("input_ids", input_ids, shape=["batch", "length"] if cu_seqlens is None else [1, "tokens"])
    if cu_seqlens is None:
        return 1 if input_ids.ndim == 1 else input_ids.shape[0]
    check_cu_seqlens("cu_seqlens", cu_seqlens, input_ids.device)
    return cu_seqlens.shape[0] - 1
