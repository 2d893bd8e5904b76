"""The heads for sequences, choices, tokens and answers.

Each packs the call and then runs transformers' own head over the packed encoder, so its layers and its losses
are stock's. Only what padding would distort is done here.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mlmfast.models.batch import Batch, Call, Reads, prepare
from mlmfast.models.family import Pooling, Task
from mlmfast.models.stock_path import encoder_obstacle, head_obstacle, is_fast, replaced, warn_of_stock_path, warn_once
from mlmfast.ops.backend import autocast_dtype

_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


def plan(model: Any, call: Call, reads: Reads) -> Batch | str:
    """The packed call, or the reason why stock's code must run."""
    base = model.base_model
    batch = head_obstacle(model, call) or encoder_obstacle(base, call) or prepare(base, call, reads)
    if isinstance(batch, Batch) and batch.summary is not None and batch.summary.labels_on_padding:
        warn_once(model, "labels at padding are ignored; transformers would count them. Set them to -100.")
    return batch


def run_stock(model: Any, call: Call, reason: str) -> Any:
    if is_fast(model.base_model):  # It gives the warning.
        return model._stock_class.forward(model, **call, stock_reason=reason)
    warn_of_stock_path(model, reason, "cu_seq_lens_q" in call)
    return model._stock_class.forward(model, **call)


def wants_dict(model: Any, call: Call) -> bool:
    return model.config.return_dict if call.get("return_dict") is None else call["return_dict"]


def mean_loss(total: Tensor, count: Tensor | int, dtype: torch.dtype) -> Tensor:
    """0 for a count of 0. `dtype` is what stock's loss has outside autocast."""
    loss = total / (count.to(total.device).clamp(min=1) if isinstance(count, Tensor) else max(count, 1))
    return loss.to(dtype) if autocast_dtype(loss.device) is None else loss


def summed_cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int = -100) -> Tensor:
    wide = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(wide, labels.flatten().long(), ignore_index=ignore_index, reduction="sum")


def pooled_forward(self: Any, call: Call) -> Any:
    """Takes and returns what transformers' forward does. Packed input gets a result for each of its sequences."""
    pooling = self._family.pooling(self)
    batch = plan(self, _one_row_per_choice(call) if self._head.task is Task.CHOICES else call, Reads(pooling=pooling))
    if isinstance(batch, str):
        return run_stock(self, call, batch)
    if replaced(self, self._head.expected) or (pooling is Pooling.MEAN and batch.given_boundaries is None):
        return self._stock_class.forward(self, **call, packed_batch=batch)  # The head gets every position.
    if pooling is not Pooling.FIRST:  # Stock pools again, over the one position that it is given.
        call["attention_mask"] = torch.ones_like(batch.packed.key_counts)[:, None]
    return self._stock_class.forward(self, **call, packed_batch=batch, pooling=pooling)


def _one_row_per_choice(call: Call) -> Call:
    kept = dict.fromkeys(_PER_TOKEN, 1) | {"inputs_embeds": 2}  # how many of the last dimensions belong to a row
    return call | {
        name: call[name].flatten(0, -1 - count)
        for name, count in kept.items()
        if isinstance(call.get(name), Tensor) and call[name].ndim > count
    }


def token_forward(self: Any, call: Call) -> Any:
    """Takes and returns what transformers' forward does. Labels at padding are ignored."""
    batch = plan(self, call, Reads(labels=call.get("labels"), class_count=self.num_labels))
    if isinstance(batch, str):
        return run_stock(self, call, batch)
    output = self._stock_class.forward(self, **call | {"labels": None, "return_dict": True}, packed_batch=batch)
    if call.get("labels") is not None:
        labels = call["labels"].to(output.logits.device).flatten().masked_fill(batch.packed.row_of_entry < 0, -100)
        total = summed_cross_entropy(output.logits, labels)
        output = type(output)(loss=mean_loss(total, batch.packed.cu_selected[-1], output.logits.dtype), **output)
    return output if wants_dict(self, call) else output.to_tuple()


def answer_forward(self: Any, call: Call) -> Any:
    """Takes and returns what transformers' forward does. Padding gets the lowest logit, and so no probability."""
    batch = plan(self, call, Reads())
    if isinstance(batch, str):
        return run_stock(self, call, batch)
    changes = {"start_positions": None, "end_positions": None, "return_dict": True}
    output = self._stock_class.forward(self, **call | changes, packed_batch=batch)
    is_padding = (batch.packed.row_of_entry < 0).view(batch.shape)
    start, end = (
        logits.masked_fill(is_padding, torch.finfo(logits.dtype).min)
        for logits in (output.start_logits, output.end_logits)
    )
    loss = None
    if call.get("start_positions") is not None and call.get("end_positions") is not None:
        count = call.get("num_items_in_batch") if self._family.library_losses else None
        pairs = ((start, call["start_positions"]), (end, call["end_positions"]))
        loss = sum(_position_loss(self, batch, logits, positions, count) for logits, positions in pairs) / 2
    output = type(output)(loss=loss, start_logits=start, end_logits=end, hidden_states=output.hidden_states)
    return output if wants_dict(self, call) else output.to_tuple()


def _position_loss(model: Any, batch: Batch, logits: Tensor, positions: Tensor, count: Tensor | int | None) -> Tensor:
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
