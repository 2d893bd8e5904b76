"""Whether the weights as they are now still work. A step's own loss is from before its update, and cannot tell."""

import math

import numpy as np
import torch

from mlmfast.devices import autocast, inference_tokens
from mlmfast.text.batches import Batches, by_tokens, pack, to_device
from mlmfast.training.objectives import Loss
from mlmfast.training.ranks import Ranks

_EXAMPLES, _EXAMPLES_TO_CONFIRM = 32, 1024
_MOST_RISE = 2.0  # in nats, or in variances of a regression's labels


class Trial:
    """The loss on a few training examples, without dropout. Make it before any weight is changed or restored."""

    def __init__(self, loss: Loss, batches: Batches, ranks: Ranks, dtype: torch.dtype) -> None:
        self._loss, self._batches, self._ranks, self._dtype = loss, batches, ranks, dtype
        self.at_start = self._mean_loss(_EXAMPLES)

    def failed_loss(self) -> float | None:
        """The loss, if it is not finite or far above the one at the start. Every rank gets the first one's."""
        return self._ranks.on_first(self._judged)

    def _judged(self) -> float | None:
        for examples in (_EXAMPLES, _EXAMPLES_TO_CONFIRM):
            loss = self._mean_loss(examples)
            if not math.isfinite(loss):
                break
            if loss <= self.at_start + _MOST_RISE:
                return None
        return loss

    @torch.no_grad()
    def _mean_loss(self, count: int) -> float:
        device, totals = self._ranks.device, np.zeros((2, len(self._loss.terms)))
        self._loss.eval()
        for run in by_tokens(self._batches.first(count), lambda own: len(own.input_ids), inference_tokens(device)):
            inputs, counts = self._loss.prepare(to_device(pack(run, range(len(run))), device), step=0)
            with autocast(device, self._dtype):
                totals += [self._loss(inputs).tolist(), counts.tolist()]
        self._loss.train()
        sums, counts_of_terms = totals
        return float((sums / np.where(counts_of_terms > 0, counts_of_terms, 1)).sum())
