"""MaskingCollator: the sampler as a data collator, for Trainer and DataLoader."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from mlmfast.sampling.sampler import MaskSampler

_MOST_WORKERS = 2**10


class MaskingCollator:
    """Pads a list of tokenised examples and masks them. It takes `MaskSampler`'s options.

    Every batch gets new masks. Without a `seed` they follow torch's generator, so `torch.manual_seed` and Trainer's
    `seed` set them, and Trainer restores them when it resumes. With one, they follow that seed alone.
    """

    def __init__(self, tokenizer: Any, **options: Any) -> None:
        self.tokenizer = tokenizer  # Trainer saves it with the model.
        self._sampler = MaskSampler.from_tokenizer(tokenizer, **options)
        # A DataLoader gives each epoch's workers fresh copies of the collator. They count their starts here.
        self._worker_starts = torch.zeros(_MOST_WORKERS, dtype=torch.int64, device="cpu") if "seed" in options else None
        self._next_steps: dict[int | None, int] = {None: 0}  # by worker
        self._share()

    def __call__(self, examples: Sequence[Mapping[str, Any] | Sequence[int] | Tensor]) -> dict[str, Tensor]:
        """An example is a tokenizer's output or bare ids. Its `labels` are replaced, and other columns are kept."""
        if not len(examples):
            raise ValueError("the batch has no examples")
        rows = [dict(own) if isinstance(own, Mapping) else {"input_ids": own} for own in examples]
        for row in rows:
            if "input_ids" not in row:
                raise ValueError(f"an example has the columns {list(row)}, but needs input_ids: tokenise it first")
            row.pop("labels", None)
        words = [row.pop("word_ids", None) for row in rows]
        batch = dict(self.tokenizer.pad(rows, return_tensors="pt", return_attention_mask=True))
        eligible = batch["attention_mask"].bool()
        if "special_tokens_mask" in batch:
            eligible = eligible & (batch.pop("special_tokens_mask") == 0)
        first = int(os.environ.get("RANK", 0)) << 32  # Ranks that are seeded alike still get masks of their own.
        example_ids = torch.arange(first, first + len(rows), device=eligible.device)
        ids = batch["input_ids"]
        word_ids = None if any(own is None for own in words) else [self._padded(own, ids.shape[1]) for own in words]
        masked = self._sampler(ids, eligible, step=self._step(), word_ids=word_ids, example_ids=example_ids)
        return batch | {"input_ids": masked.input_ids, "labels": masked.labels}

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
