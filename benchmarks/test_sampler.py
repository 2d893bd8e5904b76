"""Masking one batch, beside transformers' DataCollatorForLanguageModeling."""

from itertools import count
from typing import Any

import pytest
import torch
import transformers

from benchmarks.comparison import Contender, Setup, compare
from benchmarks.workloads import VOCAB_SIZE, numbered_tokenizer, with_offsets
from mlmfast import MaskSampler


@pytest.mark.filterwarnings("ignore:Random token replacement")
@pytest.mark.parametrize("strategy", ["token", "word", "span"])
def test_sampler(benchmark: Any, setup: Setup, strategy: str) -> None:
    """transformers has no span masking, so spans are set beside its tokens and its whole words."""
    tokenizer = numbered_tokenizer()
    sampler = MaskSampler.from_tokenizer(tokenizer, strategy=strategy)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    ids, steps = torch.randint(5, VOCAB_SIZE, (setup.batch, setup.length)), count()
    special, draws = ids < 5, 1 + 200_000 // ids.numel()

    def contender(mask: Any, own: Any) -> Contender:
        """Random masks can agree only in their rate."""
        return Contender(
            lambda: mask(own), lambda: [torch.stack([mask(own) != -100 for _ in range(draws)]).float().mean()]
        )

    def ours(own: torch.Tensor) -> torch.Tensor:
        return sampler(own, step=next(steps)).labels

    def whole_words() -> Contender:
        own = transformers.DataCollatorForLanguageModeling(tokenizer, whole_word_mask=True)
        rows = map(with_offsets, ids.tolist(), (ids % 5 != 0).cumsum(1).tolist())
        return contender(
            lambda x: own(x)["labels"], [{name: torch.tensor(x) for name, x in row.items()} for row in rows]
        )

    contenders = {f"mlmfast, {setup.device.type}": lambda: contender(ours, ids.to(setup.device))}
    contenders |= {
        "mlmfast, cpu": lambda: contender(ours, ids),
        "transformers' collator, masking alone": lambda: contender(
            lambda x: collator.torch_mask_tokens(x.clone(), special)[1], ids
        ),
        "transformers' collator, whole call": lambda: contender(lambda x: collator(list(x))["labels"], ids),
    }
    contenders |= {} if strategy == "token" else {"transformers' collator, whole words": whole_words}
    compare(benchmark, setup, f"Sampler: {strategy}, {setup.batch}×{setup.length}", contenders, tokens=ids.numel())
