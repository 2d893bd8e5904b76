"""The loss of each row of logits, and its gradient."""

import torch
from torch import Tensor

from mlmfast.kernels.torch_backend.precision import wide_dtype, without_autocast


@without_autocast
def cross_entropy_rows(
    logits: Tensor, *, labels: Tensor, classes: int, smoothing: float, gradient: bool, upstream: Tensor | None
) -> Tensor:
    """This backend pads no vocabulary, so every logit is a class's."""
    used, targets = labels >= 0, labels.clamp(min=0).long()[:, None]
    scores = logits.log_softmax(1, dtype=wide_dtype(logits))
    losses = -scores.gather(1, targets)[:, 0]
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * scores.mean(1)
    if gradient:
        scores.exp_().scatter_add_(1, targets, scores.new_full(targets.shape, smoothing - 1))
        if smoothing:
            scores -= smoothing / classes
        torch.mul(scores, (used if upstream is None else torch.where(used, upstream, 0))[:, None], out=logits)
    return torch.where(used, losses, 0)
