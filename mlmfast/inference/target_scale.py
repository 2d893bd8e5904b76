"""Regression on any scale: a model learns standardised numbers, and is saved with the scale folded into its head."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import nn

from mlmfast.errors import UsageError
from mlmfast.readers.records import Record

_LARGEST, _LEAST_DEVIATION = 1e30, 1e-30  # The saved head computes in fp32.
_LARGEST_HEAD_NORM = 2


def last_linear(model: Any) -> nn.Linear:
    return [module for module in model.modules() if isinstance(module, nn.Linear) and module.out_features == 1][-1]


class Scale(NamedTuple):
    """The user's number is `mean + deviation * standard`."""

    mean: float = 0.0
    deviation: float = 1.0

    @classmethod
    def of(cls, records: Sequence[Record], head: nn.Linear) -> Self:
        """A head without a bias cannot hold a mean."""
        numbers = np.array([record.label for record in records], np.float64)
        largest = records[int(np.abs(numbers).argmax())]
        if abs(largest.label) > _LARGEST:
            raise UsageError(f"{largest.place}: the label {largest.label:g} is past the limit of {_LARGEST:g}")
        if numbers.std() < max(_LEAST_DEVIATION, 1e-6 * abs(numbers.mean())):
            raise UsageError(
                f"{records[0].place}: the labels hardly differ from {numbers.mean():.7g}, and a model's numbers have "
                "seven digits, so there is nothing to learn; subtract what they share, or choose --label-column"
            )
        mean = 0.0 if head.bias is None else float(numbers.mean())
        return cls(mean, float(np.sqrt(np.mean((numbers - mean) ** 2))))

    def standard(self, numbers: Any) -> Any:
        return (numbers - self.mean) / self.deviation

    def restored(self, standard: Any) -> Any:
        return self.mean + self.deviation * standard

    @contextmanager
    def folded_into(self, head: nn.Linear) -> Iterator[None]:
        """Meanwhile the head gives the user's numbers. Afterwards it is as it was, bit for bit."""
        before = {name: tensor.clone() for name, tensor in head.state_dict().items()}
        _follow_with(head, self.deviation, self.mean)
        try:
            yield
        finally:
            head.load_state_dict(before)

    def adopt(self, head: nn.Linear, answers: np.ndarray, truth: np.ndarray) -> None:
        """Makes a trained head give standard numbers, from its `answers` for some rows.

        If those are in the user's units, it goes on from them. Otherwise only their order is kept.
        """
        are_in_the_units = (
            np.mean((answers - truth) ** 2) < 2 * self.deviation**2 and answers.std() > self.deviation / 10
        )
        own = self
        if not are_in_the_units:
            least = float(head.weight.detach().norm()) / _LARGEST_HEAD_NORM
            own = type(self)(float(answers.mean()), max(float(answers.std()), least, _LEAST_DEVIATION))
        _follow_with(head, 1 / own.deviation, -own.mean / own.deviation)


@torch.no_grad()
def _follow_with(head: nn.Linear, factor: float, shift: float) -> None:
    head.weight.copy_(head.weight.cpu().double() * factor)
    if head.bias is not None:
        head.bias.copy_(head.bias.cpu().double() * factor + shift)
