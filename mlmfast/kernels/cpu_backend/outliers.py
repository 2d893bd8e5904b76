"""Which of a layer's input channels are multiplied in fp32 beside an int8 product.

In a trained encoder a few channels hold values, or meet weights, that are tens of times as large as the rest. They set
the scale of a whole row, and leave few steps for the others. They are the same channels for any text, so a small
sample of inputs shows them.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

_CHANNELS_FOR_EACH_OUTLIER = 48  # A channel in fp32 costs as much as four in int8, so this adds a twelfth.
# By how much a product's error must shrink for that to be paid, and by how much that of a model's worst one must.
# MiniLM stays below the second, and loses little without. RoBERTa and ALBERT need every product above the first.
_LEAST_GAIN, _LEAST_GREATEST_GAIN = 1.5, 3


def outlier_channels(products: Iterable[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """For each product of a model, which is a [columns, depth] weight and some [rows, depth] of its inputs."""
    candidates = [_largest_channels(weight, sample) for weight, sample in products]
    is_needed = any(gain > _LEAST_GREATEST_GAIN for _, gain in candidates)
    return [channels if is_needed and gain > _LEAST_GAIN else channels[:0] for channels, gain in candidates]


def _largest_channels(weight: Tensor, sample: Tensor) -> tuple[Tensor, float]:
    """With the factor by which the error shrinks without them."""
    weights = weight.abs().amax(0)
    sizes = sample.abs().amax(0) * (weights / weights.median().clamp(min=1e-30)).clamp(min=1)
    channels = sizes.topk(weight.shape[1] // _CHANNELS_FOR_EACH_OUTLIER).indices.sort().values
    remaining = _rounding_error(weight.index_fill(1, channels, 0), sample.index_fill(1, channels, 0))
    return channels, float(_rounding_error(weight, sample) / remaining)


def _rounding_error(weight: Tensor, sample: Tensor) -> Tensor:
    """In proportion to the product's: each factor's steps, times the size of the other factor."""
    value_steps = sample.amax(1).clamp(min=0) - sample.amin(1).clamp(max=0)
    weight_steps = 2 * weight.abs().amax(1)
    return torch.hypot(value_steps.norm() * weight.norm(), weight_steps.norm() * sample.norm())
