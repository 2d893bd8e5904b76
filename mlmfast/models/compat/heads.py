"""The heads for sequences, choices, tokens and answers.

Each packs the call and then runs transformers' own head over the packed encoder, so its layers and its losses
are stock's. Only what skipped padding or packed texts would distort is done here.
"""

from typing import Any

import torch
from torch import Tensor

from mlmfast.models.compat.apart import Texts, kept_apart
from mlmfast.models.compat.arguments import Arguments, as_returned, request_of, take_padding
from mlmfast.models.compat.handover import Handover, run_stock_head
from mlmfast.models.compat.losses import (
    NO_ANSWERS,
    answer_loss,
    has_answers,
    mean_loss,
    never_chosen,
    summed_cross_entropy,
)
from mlmfast.models.compat.stock_path import (
    examine,
    has_head_of_its_own,
    replaced,
    warn_of_stock_path,
)
from mlmfast.models.engine.batch import Batch, PooledRows
from mlmfast.models.engine.family import HeadKind, Stock, family_of
from mlmfast.models.engine.padding import Padding
from mlmfast.models.engine.plain import is_fast
from mlmfast.models.engine.planning import Fallback, Reads, prepare
from mlmfast.models.engine.stack import Encoded


def run_head(
    model: Stock, arguments: Arguments, batch: Batch, pooling: PooledRows | None = None, encoded: Encoded | None = None
) -> Any:
    """Stock's forward of the head, over the packed encoder."""
    return run_stock_head(model, arguments, Handover(batch, pooling, encoded=encoded))


def run_stock(model: Stock, arguments: Arguments, fallback: Fallback) -> Any:
    """Stock's forward of the head, over stock's encoder."""

    def run(call: Arguments) -> Any:
        if is_fast(model.base_model):  # It gives the warning.
            return run_stock_head(model, call, Handover(fallback))
        warn_of_stock_path(model, fallback.reason)
        return model._stock_class.forward(model, **call)

    return kept_apart(model, arguments, run)


def _run_own_head(model: Stock, arguments: Arguments, padding: Padding) -> Any:
    """For a head that may read any position, and mix them. It gets what stock's encoder would give it."""

    def run(call: Arguments) -> Any:
        request = request_of(model, call)
        request = request.one_row_per_choice() if model._head.task is HeadKind.CHOICES else request
        batch = prepare(model.base_model, request, Reads(padding=padding))
        return run_stock(model, call, batch) if isinstance(batch, Fallback) else run_head(model, call, batch)

    return kept_apart(model, arguments, run)


def pooled_forward(self: Stock, arguments: Arguments) -> Any:
    """Takes and returns what transformers' forward does. Packed input gets a result for each of its sequences."""
    request = request_of(self, arguments)
    request = request.one_row_per_choice() if self._head.task is HeadKind.CHOICES else request
    traits = examine(self, request)
    if isinstance(traits, Fallback):
        return run_stock(self, arguments, traits)
    pooling = family_of(self).pooling(self)
    if replaced(self, self._head.expected) or (pooling is PooledRows.EVERY_TOKEN and has_head_of_its_own(self)):
        return _run_own_head(self, arguments, take_padding(self, arguments, is_returned=True))

    padding = take_padding(self, arguments, is_returned=False)
    batch = prepare(self.base_model, request, Reads(pooling=pooling, padding=padding), traits)
    if isinstance(batch, Fallback):
        return run_stock(self, arguments, batch)
    return run_pooled_head(self, arguments, batch, pooling)


def run_pooled_head(
    model: Stock, arguments: Arguments, batch: Batch, pooling: PooledRows, encoded: Encoded | None = None
) -> Any:
    if not pooling.is_one_row and batch.given_boundaries is None:
        return run_head(model, arguments, batch, None, encoded)  # Its own mask keeps the sequences apart.
    if pooling is PooledRows.EVERY_TOKEN:
        mask = batch.sequence_mask().int()
        mask[:, 0] = 1  # An empty sequence then has the mean of one row of zeros, and not 0 / 0.
        arguments["attention_mask"] = mask
    elif pooling is not PooledRows.FIRST:  # Stock pools again, over the one position that it is given.
        arguments["attention_mask"] = torch.ones_like(batch.packed.key_counts)[:, None]
    return run_head(model, arguments, batch, pooling, encoded)


def token_forward(self: Stock, arguments: Arguments) -> Any:
    """Takes and returns what transformers' forward does, and takes `skip_padding`."""
    request, labels = request_of(self, arguments), arguments.get("labels")
    traits = examine(self, request)
    if isinstance(traits, Fallback):
        return run_stock(self, arguments, traits)
    if has_head_of_its_own(self):
        return _run_own_head(self, arguments, take_padding(self, arguments, is_returned=True))

    padding = take_padding(self, arguments, is_returned=labels is None)
    batch = prepare(self.base_model, request, Reads(labels, self.num_labels, padding=padding), traits)
    if isinstance(batch, Fallback):
        return run_stock(self, arguments, batch)
    output = run_head(self, arguments | {"labels": None, "return_dict": True}, batch)
    if labels is not None:
        labels = labels.to(output.logits.device).flatten().masked_fill(batch.packed.row_of_entry < 0, -100)
        total = summed_cross_entropy(output.logits, labels)
        dtype = torch.float32 if self._head.has_fp32_loss else output.logits.dtype
        output = type(output)(loss=mean_loss(total, batch.packed.cu_selected[-1], dtype), **output)
    return as_returned(self, arguments, output)


def unmasked_token_forward(self: Stock, arguments: Arguments) -> Any:
    """Takes and returns what transformers' forward does, and takes `skip_padding`."""
    request = request_of(self, arguments)
    traits = examine(self, request)
    if isinstance(traits, Fallback):
        return run_stock(self, arguments, traits)
    if has_head_of_its_own(self):
        return _run_own_head(self, arguments, take_padding(self, arguments, is_returned=True))
    padding = take_padding(self, arguments, is_returned=not _ignores_masked_tokens(arguments))
    batch = prepare(self.base_model, request, Reads(padding=padding), traits)
    return run_stock(self, arguments, batch) if isinstance(batch, Fallback) else run_head(self, arguments, batch)


def _ignores_masked_tokens(arguments: Arguments) -> bool:
    labels, mask = arguments.get("labels"), arguments.get("attention_mask")
    if labels is None or mask is None or labels.shape != mask.shape:
        return False
    return bool(((labels == -100) | (mask.to(labels.device) != 0)).all())


def answer_forward(self: Stock, arguments: Arguments) -> Any:
    """Takes and returns what transformers' forward does, with one more option.

    Args:
        skip_padding: whether padding is left uncomputed and gets the lowest logit, and so no probability.
    """
    request = request_of(self, arguments)
    traits = examine(self, request)
    if isinstance(traits, Fallback):
        return run_stock(self, arguments, traits)
    padding = take_padding(self, arguments, is_returned=True)
    if padding is Padding.SKIPPED and _has_masked_answer(arguments):
        padding = Padding.ASKED_FOR
    if has_head_of_its_own(self):
        return _run_own_head(self, arguments, padding)
    batch = prepare(self.base_model, request, Reads(padding=padding), traits)
    if isinstance(batch, Fallback):
        return run_stock(self, arguments, batch)

    output = run_head(self, arguments | NO_ANSWERS | {"return_dict": True}, batch)
    has_row = (batch.packed.row_of_entry >= 0).view(batch.shape)
    start, end = never_chosen(output.start_logits, ~has_row), never_chosen(output.end_logits, ~has_row)
    loss = None
    if has_answers(arguments) and batch.given_boundaries is None:
        loss = answer_loss(self, arguments, start, end, has_row)
    elif has_answers(arguments) and batch.given_boundaries is not None:  # A position counts from its text's start.
        longest = min(batch.longest, start.numel())
        texts = Texts(batch.given_boundaries[:-1], batch.given_boundaries.diff(), longest, batch.shape)
        loss = answer_loss(self, arguments, texts.padded(start, 0), texts.padded(end, 0), texts.is_token)
    output = type(output)(loss=loss, start_logits=start, end_logits=end, hidden_states=output.hidden_states)
    return as_returned(self, arguments, output)


def _has_masked_answer(arguments: Arguments) -> bool:
    mask: Tensor | None = arguments.get("attention_mask")
    if mask is None or not has_answers(arguments) or arguments.get("cu_seq_lens_q") is not None:
        return False
    positions = torch.stack([arguments[name].to(mask.device).flatten() for name in NO_ANSWERS], 1).clamp(min=0)
    is_answer = positions[:, :, None] == torch.arange(mask.shape[1], device=mask.device)
    return bool((is_answer & (mask[:, None] == 0)).any())
