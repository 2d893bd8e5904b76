"""A masked language model's loss and accuracy, on masks that are the same at every call."""

from itertools import islice
from typing import Any

import numpy as np
import torch

from mlmfast.corpus.chunks import Chunks
from mlmfast.devices import autocast, inference_tokens
from mlmfast.errors import UsageError
from mlmfast.option_values import Numbers
from mlmfast.sampling.sampler import MaskSampler
from mlmfast.settings import Masking
from mlmfast.text.batches import in_order, to_device
from mlmfast.training.objectives import MaskedLoss
from mlmfast.training.ranks import Ranks


def make_sampler(
    tokenizer: Any, counts: np.ndarray, masking: Masking, rate: float, seed: int, shares: Numbers | None = None
) -> MaskSampler:
    """Span masking draws its random tokens by the corpus's `counts`, as SpanBERT does."""
    options: dict[str, Any] = {"token_counts": counts} if masking is Masking.SPAN else {}
    if shares is not None:
        options |= {"mask_prob": shares[0] / sum(shares), "random_prob": shares[1] / sum(shares)}
    try:
        return MaskSampler.from_tokenizer(tokenizer, strategy=masking, rate=rate, seed=seed, **options)
    except ValueError as error:
        raise UsageError(str(error)) from error


@torch.no_grad()
def masked_scores(
    loss: MaskedLoss, examples: Chunks, sampler: MaskSampler, ranks: Ranks, dtype: torch.dtype
) -> dict[str, Any]:
    """The ranks share the batches. `tokens` counts those that were predicted."""
    terms = len(loss.terms)
    totals = np.zeros(2 * terms + 1)
    for part in islice(in_order(examples, inference_tokens(ranks.device), "evaluation"), ranks.rank, None, ranks.count):
        inputs, counts = loss.prepare(to_device(part, ranks.device), 0, sampler)
        with autocast(ranks.device, dtype):
            totals += torch.cat([counts, loss(inputs, with_accuracy=True)]).cpu().numpy()
    *counts_and_sums, right = ranks.sum_on_host_(totals).tolist()
    items, sums = counts_and_sums[:terms], counts_and_sums[terms:]
    if not items[0]:
        raise UsageError(
            "no token of the evaluation text could be masked; it is too short, or all unknown to the model"
        )
    means = {f"{name}_loss": total / max(count, 1) for name, total, count in zip(loss.terms, sums, items, strict=True)}
    scores = {"loss": loss.total(list(means.values())), "accuracy": right / items[0], "tokens": int(items[0])}
    return scores | (means if terms > 1 else {})
