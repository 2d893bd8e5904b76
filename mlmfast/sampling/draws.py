"""Drawing one token from each row of logits, on their device, with noise that follows from a key for each row.

The largest of the logits plus Gumbel noise is an exact draw, and unlike a search of the cumulative distribution it
hardly ever changes when the logits are rounded differently, as on another number of ranks. Drawing first a block of
the vocabulary and then a token in it needs only 2·√V random numbers for a row, in place of V.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# SplitMix64's constants, as signed integers
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
_UNIFORM_BITS = 23  # With a half added, they still fit fp32, so no uniform number is 0 or 1.


def _high_bits(values: Tensor, shift: int) -> Tensor:
    return (values >> shift) & (2 ** (64 - shift) - 1)


def _mixed(key: Tensor, counter: Tensor | int) -> Tensor:
    values = key + (counter + 1) * torch.full_like(key, _INCREMENT)
    values = (values ^ _high_bits(values, 30)) * _MULTIPLIERS[0]
    values = (values ^ _high_bits(values, 27)) * _MULTIPLIERS[1]
    return values ^ _high_bits(values, 31)


def token_keys(seed: int, step: Tensor | int, example_ids: Tensor, positions: Tensor) -> Tensor:
    """One for each token, from its example and its place in that. It does not depend on how a step is divided."""
    of_run = _mixed(torch.full_like(example_ids, seed), 0)
    return _mixed(_mixed(_mixed(of_run, step), example_ids), positions)


def draw(logits: Tensor, keys: Tensor) -> Tensor:
    """[rows] of ids, each by the softmax of its row of fp32 logits."""
    vocab_size = logits.shape[1]
    side = math.isqrt(vocab_size - 1) + 1
    bits = _high_bits(_mixed(keys[:, None], torch.arange(2 * side, device=keys.device)), 64 - _UNIFORM_BITS)
    noise = -(-((bits.float() + 0.5) / 2**_UNIFORM_BITS).log()).log()
    blocks = F.pad(logits, (0, side * side - vocab_size), value=-math.inf).unflatten(1, (side, side))
    block = (blocks.logsumexp(2) + noise[:, :side]).argmax(1)
    inside = blocks[torch.arange(len(block), device=block.device), block]
    return (block * side + (inside + noise[:, side:]).argmax(1)).clamp(max=vocab_size - 1)
