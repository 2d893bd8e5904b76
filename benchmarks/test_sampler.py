"""Masking one batch, beside transformers' DataCollatorForLanguageModeling."""

from itertools import count
from typing import Any

import torch
import transformers

from benchmarks.comparison import Contender, Setup, compare
from benchmarks.workloads import VOCAB_SIZE
from mlmfast import MaskSampler


def test_sampler(benchmark: Any, setup: Setup) -> None:
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(5, VOCAB_SIZE))]
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(words)})
    sampler, collator = MaskSampler.from_tokenizer(tokenizer), transformers.DataCollatorForLanguageModeling(tokenizer)
    ids, steps = torch.randint(5, VOCAB_SIZE, (setup.batch, setup.length)), count()
    special, draws = ids < 5, 1 + 200_000 // ids.numel()

    def contender(mask: Any, own: torch.Tensor) -> Contender:
        """Random masks can agree only in their rate."""
        return Contender(
            lambda: mask(own), lambda: [torch.stack([mask(own) != -100 for _ in range(draws)]).float().mean()]
        )

    def ours(own: torch.Tensor) -> torch.Tensor:
        return sampler(own, step=next(steps)).labels

    contenders = {f"mlmfast, {setup.device.type}": lambda: contender(ours, ids.to(setup.device))}
    contenders |= {
        "mlmfast, cpu": lambda: contender(ours, ids),
        "transformers' collator, masking alone": lambda: contender(
            lambda x: collator.torch_mask_tokens(x.clone(), special)[1], ids
        ),
        "transformers' collator, whole call": lambda: contender(lambda x: collator(list(x))["labels"], ids),
    }
    compare(benchmark, setup, f"Sampler: {setup.batch}×{setup.length}", contenders, tokens=ids.numel())
