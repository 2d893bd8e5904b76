"""Dropout from a private generator, so that a backward pass can draw its forward pass's mask again."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mlmfast.kernels.dropout import dropout_numbers
from mlmfast.kernels.interface import Dropout
from mlmfast.kernels.opaque import has_data

_SITE_STRIDE = 0x9E3779B97F4A7C15  # Odd, so that sites differ in the low 32 bits, which are all that the CPU reads.


def draw_seed(device: torch.device) -> Tensor:
    """On the host whatever the device, since a generator is seeded from there."""
    return torch.randint(2**63 - 1, (1,), device="cpu")


class Masks(NamedTuple):
    """The masks of one seed and site. The same shapes in the same order give the same masks."""

    generator: torch.Generator
    rate: float

    def factors(self, like: Tensor) -> Tensor:
        """The next mask: 0 where an element is dropped, and 1 / (1 - rate) where it survives.

        On the CPU torch draws one element at a time, which takes 6% of a BERT step. So, much as the attention kernels
        do, this draws words only for rows and columns there. An element survives if offset[row] + factor[row] *
        word[column], modulo 2^32, reaches a threshold. With odd factors, each row and each column is exactly a run of
        independent draws.
        """
        threshold, keep_scale = dropout_numbers(self.rate)
        keep = like.new_empty(like.shape)
        if like.is_cpu:
            *rows, columns = like.shape
            offsets, factors = self._words((2, *rows, 1))
            words = self._words((*rows[:-1], 1, columns))
            torch.ge(torch.addcmul(offsets, factors | 1, words), threshold, out=keep)
        else:
            keep.bernoulli_(1 - self.rate, generator=self.generator)
        return keep.mul_(keep_scale)

    def _words(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randint(-(2**31), 2**31, shape, generator=self.generator, dtype=torch.int32, device="cpu")


def masks_of(dropout: Dropout, values: Tensor) -> Masks | None:
    """None if nothing is dropped, or if the values have no data to drop."""
    if dropout.seed is None or not has_data(values):
        return None
    seed = (int(dropout.seed) + dropout.site * _SITE_STRIDE) % 2**63
    return Masks(torch.Generator(values.device).manual_seed(seed), dropout.rate)


def drop(values: Tensor, dropout: Dropout) -> Tensor:
    """Of values in fp32 or wider. It is its own backward pass."""
    masks = masks_of(dropout, values)
    return values if masks is None else masks.factors(values).mul_(values)


@contextmanager
def replacing_default_generator(generator: torch.Generator) -> Iterator[None]:
    """For an op that takes no generator: the device's default one has this one's state for a while."""
    device = generator.device
    if device.type == "cpu":
        before, set_state = torch.get_rng_state(), partial(torch.set_rng_state)
    else:
        module = torch.get_device_module(device)
        before, set_state = module.get_rng_state(device), partial(module.set_rng_state, device=device)
    set_state(generator.get_state())
    try:
        yield
    finally:
        set_state(before)
