"""Turns each row of logits into its loss, its argmax and, in place, its gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlmfast.kernels.triton_backend.language import LOWEST, Pointer, Scalar
from mlmfast.kernels.triton_backend.launch import launch, power_of_two, settings


@triton.jit
def cross_entropy_kernel(
    logits: Pointer,
    labels: Pointer,
    upstream: Pointer,
    losses: Pointer,
    predictions: Pointer,
    smoothing: Scalar,
    GRADIENT: tl.constexpr,
    CLASSES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program owns one row of [rows, WIDTH] logits, of which the first CLASSES are real. It works in fp32.

    With the target t = (1 - smoothing) onehot + smoothing / CLASSES, the loss is logsumexp(x) - t.x and the
    gradient is upstream (softmax(x) - t). The second pass finds the row in the L2 cache. A row whose label is
    -1 is spare, and gets zeros.
    """
    row = tl.program_id(0)
    logits += row.to(tl.int64) * WIDTH
    label = tl.load(labels + row)
    label_logit = tl.load(logits + tl.maximum(label, 0)).to(tl.float32)
    maximum = tl.full((), LOWEST, tl.float32)
    total = tl.zeros((), tl.float32)
    logit_sum = tl.zeros((), tl.float32)
    prediction = tl.zeros((), tl.int32)
    for first in range(0, CLASSES, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        # Masking the load by WIDTH, which is aligned, keeps it in vectors.
        x = tl.load(logits + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
        if smoothing is not None:
            logit_sum += tl.sum(tl.where(columns < CLASSES, x, 0.0))
        x = tl.where(columns < CLASSES, x, -float("inf"))
        new_maximum = tl.maximum(maximum, tl.max(x))
        if predictions is not None:  # noqa: SIM102 (the first test is resolved when compiling)
            if new_maximum > maximum:
                prediction = tl.min(tl.where(x == new_maximum, columns, CLASSES))
        total = total * tl.exp(maximum - new_maximum) + tl.sum(tl.exp(x - new_maximum))
        maximum = new_maximum

    loss = tl.log(total) + (maximum - label_logit)
    label_share = 1.0
    even_share = 0.0
    if smoothing is not None:
        smoothing = tl.cast(smoothing, tl.float32)
        loss += smoothing * (label_logit - logit_sum / CLASSES)
        label_share = 1 - smoothing
        even_share = smoothing / CLASSES
    tl.store(losses + row, tl.where(label >= 0, loss, 0.0))
    if predictions is not None:
        tl.store(predictions + row, prediction)

    if GRADIENT:
        factor = tl.where(label >= 0, 1.0, 0.0)
        if upstream is not None:
            factor = tl.where(label >= 0, tl.load(upstream + row), 0.0)
        inverse_total = 1 / total
        tl.debug_barrier()  # Every thread has read the label's logit before one of them overwrites it.
        for first in range(0, WIDTH, BLOCK):
            columns = first + tl.arange(0, BLOCK)
            x = tl.load(logits + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
            target = tl.where(columns == label, label_share + even_share, even_share)
            gradient = (tl.exp(x - maximum) * inverse_total - target) * factor
            tl.store(logits + columns, tl.where(columns < CLASSES, gradient, 0.0), mask=columns < WIDTH)


def cross_entropy_rows(
    logits: Tensor,
    *,
    labels: Tensor,
    classes: int,
    smoothing: float,
    gradient: bool,
    upstream: Tensor | None,
    predictions: Tensor | None = None,
) -> Tensor:
    """Each row's fp32 loss. With `gradient`, the contiguous logits become theirs. Fills int32 `predictions`."""
    rows, width = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    constants = settings("cross_entropy", logits.device)
    # In a tile smaller than the block, spare threads would read what others are overwriting with the gradient.
    block = max(min(constants["BLOCK"], power_of_two(width)), 32 * constants["num_warps"])
    launch(
        cross_entropy_kernel,
        rows,
        logits,
        labels.contiguous(),
        upstream,
        losses,
        predictions,
        smoothing or None,
        GRADIENT=gradient,
        CLASSES=int(classes),
        WIDTH=int(width),
        **constants | {"BLOCK": block},
    )
    return losses
