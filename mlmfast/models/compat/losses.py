"""The heads' losses, where stock's own cannot be used because rows are missing or texts are packed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mlmfast.models.compat.arguments import Arguments
from mlmfast.models.engine.family import Stock, family_of
from mlmfast.ops.backend import autocast_dtype

NO_ANSWERS = {"start_positions": None, "end_positions": None}


def mean_loss(total: Tensor, count: Tensor | int, dtype: torch.dtype) -> Tensor:
    """0 for a count of 0. `dtype` is what stock's loss has outside autocast."""
    loss = total / (count.to(total.device).clamp(min=1) if isinstance(count, Tensor) else max(count, 1))
    return loss.to(dtype) if autocast_dtype(loss.device) is None else loss


def summed_cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int = -100) -> Tensor:
    wide = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(wide, labels.flatten().long(), ignore_index=ignore_index, reduction="sum")


def has_answers(arguments: Arguments) -> bool:
    return all(arguments.get(name) is not None for name in NO_ANSWERS)


def answer_loss(model: Stock, arguments: Arguments, start: Tensor, end: Tensor, is_candidate: Tensor) -> Tensor:
    """The logits and `is_candidate` are [texts, length]. As in stock, a position past a text's end is ignored."""
    count = arguments.get("num_items_in_batch") if family_of(model).library_losses else None

    def loss_of(logits: Tensor, positions: Tensor) -> Tensor:
        positions = positions.to(logits.device).reshape(len(logits)).clamp(min=0)
        inside = positions < logits.shape[1]
        counted = inside & is_candidate.gather(1, torch.where(inside, positions, 0).long()[:, None])[:, 0]
        total = summed_cross_entropy(never_chosen(logits, ~is_candidate), torch.where(counted, positions, -100))
        return mean_loss(total, counted.sum() if count is None else count, logits.dtype)

    return (loss_of(start, arguments["start_positions"]) + loss_of(end, arguments["end_positions"])) / 2


def never_chosen(logits: Tensor, where: Tensor) -> Tensor:
    return logits.masked_fill(where, torch.finfo(logits.dtype).min)
