"""The heads for sequences, choices, tokens and answers.

Each packs the call and then runs transformers' own head over the packed encoder, so its layers and its losses
are stock's. Only what padding would distort is done here.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mlmfast.models.engine.batch import Batch, Pooling
from mlmfast.models.engine.family import Stock, Task, family_of
from mlmfast.models.engine.handover import Handover, with_handover
from mlmfast.models.engine.planning import Reads, plan_head
from mlmfast.models.engine.request import Arguments, request_of
from mlmfast.models.engine.stock_path import is_fast, replaced, warn_of_stock_path, warn_once
from mlmfast.ops.backend import autocast_dtype


def run_stock(model: Stock, arguments: Arguments, plan: Batch | str, pooling: Pooling | None = None) -> Any:
    """Stock's forward of the head, over the packed encoder or, given a reason, over stock's."""
    if is_fast(model.base_model):  # It gives any warning.
        arguments = with_handover(model, arguments, Handover(plan, pooling))
    elif isinstance(plan, str):
        warn_of_stock_path(model, plan, "cu_seq_lens_q" in arguments)
    return model._stock_class.forward(model, **arguments)


def wants_dict(model: Stock, arguments: Arguments) -> bool:
    return model.config.return_dict if arguments.get("return_dict") is None else arguments["return_dict"]


def mean_loss(total: Tensor, count: Tensor | int, dtype: torch.dtype) -> Tensor:
    """0 for a count of 0. `dtype` is what stock's loss has outside autocast."""
    loss = total / (count.to(total.device).clamp(min=1) if isinstance(count, Tensor) else max(count, 1))
    return loss.to(dtype) if autocast_dtype(loss.device) is None else loss


def summed_cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int = -100) -> Tensor:
    wide = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(wide, labels.flatten().long(), ignore_index=ignore_index, reduction="sum")


def pooled_forward(self: Stock, arguments: Arguments) -> Any:
    """Takes and returns what transformers' forward does. Packed input gets a result for each of its sequences."""
    pooling, request = family_of(self).pooling(self), request_of(self, arguments)
    if self._head.task is Task.CHOICES:
        request = request.one_row_per_choice()
    batch = plan_head(self, request, Reads(pooling=pooling))
    if isinstance(batch, str) or replaced(self, self._head.expected):
        return run_stock(self, arguments, batch)  # The head gets every position.
    if pooling in (Pooling.MEAN, Pooling.EVERY_TOKEN) and batch.given_boundaries is None:
        return run_stock(self, arguments, batch)  # Its own mask keeps the sequences apart.
    if pooling is Pooling.EVERY_TOKEN:
        mask = batch.sequence_mask().int()
        mask[:, 0] = 1  # An empty sequence then has the mean of one row of zeros, and not 0 / 0.
        arguments["attention_mask"] = mask
    elif pooling is not Pooling.FIRST:  # Stock pools again, over the one position that it is given.
        arguments["attention_mask"] = torch.ones_like(batch.packed.key_counts)[:, None]
    return run_stock(self, arguments, batch, pooling)


def unmasked_token_forward(self: Stock, arguments: Arguments) -> Any:
    """Takes and returns what transformers' forward does."""
    return run_stock(self, arguments, plan_head(self, request_of(self, arguments)))


def token_forward(self: Stock, arguments: Arguments) -> Any:
    """Takes and returns what transformers' forward does. Labels at padding are ignored."""
    batch = plan_head(
        self, request_of(self, arguments), Reads(labels=arguments.get("labels"), class_count=self.num_labels)
    )
    if isinstance(batch, str):
        return run_stock(self, arguments, batch)
    output = run_stock(self, arguments | {"labels": None, "return_dict": True}, batch)
    if arguments.get("labels") is not None:
        labels = arguments["labels"].to(output.logits.device).flatten().masked_fill(batch.packed.row_of_entry < 0, -100)
        total = summed_cross_entropy(output.logits, labels)
        output = type(output)(loss=mean_loss(total, batch.packed.cu_selected[-1], output.logits.dtype), **output)
    return output if wants_dict(self, arguments) else output.to_tuple()


def answer_forward(self: Stock, arguments: Arguments) -> Any:
    """Takes and returns what transformers' forward does, with one more option.

    Args:
        skip_padding: whether padding is left uncomputed and gets the lowest logit, and so no probability. By default
            it is `config.skip_padding`, or else true only in evaluation mode without positions, where no loss is made.
    """
    has_positions = arguments.get("start_positions") is not None and arguments.get("end_positions") is not None
    skips = arguments.pop("skip_padding", None)
    skips = getattr(self.config, "skip_padding", None) if skips is None else skips
    reads_padding = (self.training or has_positions) if skips is None else not skips
    batch = plan_head(self, request_of(self, arguments), Reads(padding=reads_padding))
    if isinstance(batch, str):
        return run_stock(self, arguments, batch)
    changes = {"start_positions": None, "end_positions": None, "return_dict": True}
    output = run_stock(self, arguments | changes, batch)
    is_padding = (batch.packed.row_of_entry < 0).view(batch.shape)
    start, end = (
        logits.masked_fill(is_padding, torch.finfo(logits.dtype).min)
        for logits in (output.start_logits, output.end_logits)
    )
    loss = None
    if has_positions:
        count = arguments.get("num_items_in_batch") if family_of(self).library_losses else None
        pairs = ((start, arguments["start_positions"]), (end, arguments["end_positions"]))
        loss = sum(_position_loss(self, batch, logits, positions, count) for logits, positions in pairs) / 2
    output = type(output)(loss=loss, start_logits=start, end_logits=end, hidden_states=output.hidden_states)
    return output if wants_dict(self, arguments) else output.to_tuple()


def _position_loss(model: Stock, batch: Batch, logits: Tensor, positions: Tensor, count: Tensor | int | None) -> Tensor:
    """As in stock, a position past the end is ignored. In packed input it counts from its own sequence's start."""
    real = (batch.packed.row_of_entry >= 0).view(batch.shape)
    if batch.given_boundaries is not None:
        offsets = torch.arange(min(batch.every_row.max_seqlen_k, logits.numel()), device=logits.device)
        real = offsets < batch.given_boundaries.diff()[:, None]
        entries = torch.where(real, batch.given_boundaries[:-1, None] + offsets, 0)
        logits = logits.flatten()[entries].masked_fill(~real, torch.finfo(logits.dtype).min)
    positions = positions.to(logits.device).reshape(len(logits)).clamp(min=0)
    inside = positions < logits.shape[1]
    counted = inside & real.gather(1, torch.where(inside, positions, 0).long()[:, None])[:, 0]
    # The warning needs a read, so it is given only where packing has already waited for the device.
    if batch.summary is not None and batch.given_boundaries is None and (inside & ~counted).any():
        warn_once(model, "answer positions at padding are ignored; transformers would count them.")
    total = summed_cross_entropy(logits, torch.where(counted, positions, -100))
    return mean_loss(total, counted.sum() if count is None else count, logits.dtype)
