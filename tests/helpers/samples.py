"""Ids for the sampler's tests."""

import torch

from tests.helpers.support import DEVICE

VOCAB, MASK, SPECIAL = 1000, 3, (0, 1, 2)
SIGNIFICANCE = 1e-4


def padded(lengths, vocab=VOCAB, width=None):
    mask = torch.arange(width or max(*lengths, 1)) < torch.tensor(lengths)[:, None]
    return (torch.randint(4, vocab, mask.shape) * mask).to(DEVICE), mask.to(DEVICE)
