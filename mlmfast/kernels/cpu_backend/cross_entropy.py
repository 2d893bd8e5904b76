"""The launcher of csrc/cpu/cross_entropy.h."""

import torch
from torch import Tensor

from mlmfast.kernels.cpu_backend import calls
from mlmfast.kernels.memory import empty


def cross_entropy_rows(
    logits: Tensor, *, labels: Tensor, classes: int, smoothing: float, gradient: bool, upstream: Tensor | None
) -> Tensor:
    losses = empty(logits, logits.shape[:1], torch.float32)
    calls.run(
        "cross_entropy",
        {"labels": labels, "upstream": upstream},
        {"logits": logits, "losses": losses},
        classes=classes,
        smoothing=smoothing,
        gradient=gradient,
    )
    return losses
