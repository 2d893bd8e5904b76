"""Packed batches for the training step."""

import torch

from mlmfast import MaskSampler
from mlmfast.models.owned.packed import owned
from mlmfast.training.replaced_tokens import ReplacedTokenLoss, share_embeddings
from tests.helpers.support import DEVICE, MASK_ID, VOCAB, integers

SAMPLER = MaskSampler(VOCAB, MASK_ID, [0])


def detection_loss(model, generator, head=None):
    share_embeddings(model, generator, is_new=False)
    return ReplacedTokenLoss(owned(model), owned(generator), head, 40, SAMPLER)


def packed_batches():
    """Steps of two micro-batches. All have one shape, with other lengths, an empty sequence and a tail."""
    parts = []
    for own in ([0, 30, 45, 64], [0, 5, 45, 50], [0, 20, 60, 60], [0, 1, 24, 64]):
        ids, boundaries = torch.randint(2, VOCAB, (1, 64), device=DEVICE), integers(own)
        ids[0, boundaries[:-1]] = ids[0, boundaries[1:] - 1] = 0  # a special token at either end
        parts.append({"input_ids": ids, "cu_seqlens": boundaries, "label": integers([0, 1, 1], torch.int64)})
    return [[first, second] for first, second in zip(parts, parts[1:] + parts[:1], strict=True)]
