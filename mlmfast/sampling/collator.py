"""MaskingCollator: the sampler as a data collator, for Trainer and DataLoader."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from mlmfast.checks import check_rate
from mlmfast.sampling.sampler import MaskedBatch, MaskSampler

_MOST_WORKERS = 2**10


def _checked(return_tensors: str) -> str:
    if return_tensors not in ("pt", "np"):
        raise ValueError(f"return_tensors is {return_tensors!r}, but must be 'pt' or 'np'")
    return return_tensors


class MaskingCollator:
    """Pads a list of tokenised examples and masks them.

    It takes the arguments of transformers' `DataCollatorForLanguageModeling`, and `MaskSampler`'s options.

    Every batch gets new masks. Without a `seed` they follow torch's generator, so `torch.manual_seed` and Trainer's
    `seed` set them, and Trainer restores them when it resumes. With one, they follow that seed alone.
    """

    def __init__(
        self,
        tokenizer: Any,
        mlm: bool = True,
        whole_word_mask: bool = False,
        mlm_probability: float | None = None,
        mask_replace_prob: float | None = None,
        random_replace_prob: float | None = None,
        pad_to_multiple_of: int | None = None,
        return_tensors: str = "pt",
        seed: int | None = None,
        **options: Any,
    ) -> None:
        self.tokenizer = tokenizer  # Trainer saves it with the model.
        self.mlm, self.pad_to_multiple_of, self.return_tensors = mlm, pad_to_multiple_of, _checked(return_tensors)
        if whole_word_mask and not mlm:
            raise ValueError("whole_word_mask needs mlm=True")
        for stocks, ours, value in (
            ("whole_word_mask", "strategy", "word" if whole_word_mask else None),
            ("mlm_probability", "rate", mlm_probability),
            ("mask_replace_prob", "mask_prob", mask_replace_prob),
            ("random_replace_prob", "random_prob", random_replace_prob),
            ("seed", "seed", seed),
        ):
            if value is not None and options.setdefault(ours, value) != value:
                raise ValueError(f"{stocks} and {ours} say the same thing, and differ; give one of them")
        if whole_word_mask and not {"mask_prob", "random_prob"} & options.keys():  # as in transformers
            options |= {"mask_prob": 1.0, "random_prob": 0.0}
        if mlm:
            self._sampler = MaskSampler.from_tokenizer(tokenizer, **options)
        # A DataLoader gives each epoch's workers fresh copies of the collator. They count their starts here.
        self._worker_starts = None if seed is None else torch.zeros(_MOST_WORKERS, dtype=torch.int64, device="cpu")
        self._next_steps: dict[int | None, int] = {None: 0}  # by worker
        self._share()

    @property
    def mlm_probability(self) -> float:
        """It may be set, as a schedule of masking rates does."""
        return self._sampler._rate

    @mlm_probability.setter
    def mlm_probability(self, rate: float) -> None:
        check_rate("mlm_probability", rate)
        self._sampler._rate = float(rate)

    def __call__(
        self, examples: Sequence[Mapping[str, Any] | Sequence[int] | Tensor], return_tensors: str | None = None
    ) -> dict[str, Any]:
        """An example is a tokenizer's output or bare ids. Its `labels` are replaced, and other columns are kept."""
        if not len(examples):
            raise ValueError("the batch has no examples")
        rows = [dict(example) if isinstance(example, Mapping) else {"input_ids": example} for example in examples]
        for row in rows:
            if "input_ids" not in row:
                raise ValueError(f"an example has the columns {list(row)}, but needs input_ids: tokenise it first")
            row.pop("labels", None)
            row.pop("offset_mapping", None)
        words = [row.pop("word_ids", None) for row in rows]
        padding = {"pad_to_multiple_of": self.pad_to_multiple_of, "return_attention_mask": True}
        batch = dict(self.tokenizer.pad(rows, return_tensors="pt", **padding))
        ids, is_special = batch["input_ids"], batch.pop("special_tokens_mask", None)
        if self.mlm:
            eligible = batch["attention_mask"].bool()
            masked = self._masked(ids, eligible if is_special is None else eligible & (is_special == 0), words)
            batch |= {"input_ids": masked.input_ids, "labels": masked.labels}
        else:
            batch["labels"] = ids.masked_fill(ids == self.tokenizer.pad_token_id, -100)
        if _checked(return_tensors or self.return_tensors) == "np":
            return {name: values.cpu().numpy() for name, values in batch.items()}
        return batch

    def _masked(self, ids: Tensor, eligible: Tensor, words: list[Any]) -> MaskedBatch:
        first = int(os.environ.get("RANK", 0)) << 32  # Ranks that are seeded alike still get masks of their own.
        example_ids = torch.arange(first, first + len(ids), device=eligible.device)
        word_ids = None if any(row is None for row in words) else [self._padded(row, ids.shape[1]) for row in words]
        return self._sampler(ids, eligible, step=self._step(), word_ids=word_ids, example_ids=example_ids)

    def _padded(self, word_ids: Any, length: int) -> list[int | None]:
        padding = [None] * (length - len(word_ids))
        return [*padding, *word_ids] if self.tokenizer.padding_side == "left" else [*word_ids, *padding]

    def _step(self) -> int:
        if self._worker_starts is None:
            return int(torch.randint(2**63 - 1, (), device="cpu"))
        information = get_worker_info()
        worker = None if information is None else information.id % _MOST_WORKERS
        if worker not in self._next_steps:
            self._worker_starts[worker] += 1
            self._next_steps[worker] = (int(self._worker_starts[worker]) * _MOST_WORKERS + (worker or 0)) << 32
        self._next_steps[worker] += 1
        return self._next_steps[worker] - 1

    def _share(self) -> None:
        if self._worker_starts is not None:
            self._worker_starts.share_memory_()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._share()
