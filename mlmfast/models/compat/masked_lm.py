"""The heads that predict tokens: the last layer and the vocabulary see only the labelled rows."""

from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_outputs import MaskedLMOutput

from mlmfast.models.compat.apart import kept_apart
from mlmfast.models.compat.arguments import Arguments, as_returned, request_of, take_padding
from mlmfast.models.compat.handover import Handover, PackedRows
from mlmfast.models.compat.heads import run_stock
from mlmfast.models.compat.late_logits import (
    can_finish_later,
    class_count,
    late_logits,
    logits_in_graph,
    predicts_sparsely,
)
from mlmfast.models.compat.losses import mean_loss, summed_cross_entropy
from mlmfast.models.compat.stock_path import examine
from mlmfast.models.engine.batch import Batch, PooledRows
from mlmfast.models.engine.family import Stock, family_of
from mlmfast.models.engine.planning import Fallback, Reads, prepare
from mlmfast.models.engine.stack import Encoded
from mlmfast.models.engine.vocabulary import decode, decoder_weights, transform
from mlmfast.models.outputs import without_logits
from mlmfast.ops import differentiable


class Logits(Enum):
    """When they are computed."""

    NOW = auto()
    WHEN_READ = auto()
    NEVER = auto()


class _Prediction(NamedTuple):
    encoded: Encoded
    features: Tensor  # of the rows that `encoded` has, or of the selected ones if only those get logits
    loss: Tensor | None
    logits: Tensor | None  # unless they are left for later
    when: Logits
    can_wait: bool = False  # whether the last layer and the head can run after the call


def forward(self: Stock, arguments: Arguments) -> Any:
    """Takes and returns what transformers' forward does, with three more options.

    Args:
        max_labels: a bound on the number of labels, such as `MaskSampler` gives. With it, a call without an
            `attention_mask` reads nothing back from the device.
        return_logits: true to compute the logits at once, and false for none. By default, a training call with labels
            computes them when they are first read.
        skip_padding: whether padding is left uncomputed. By default it is where the labels ignore it.
    """
    labels, item_count = arguments.get("labels"), arguments.get("num_items_in_batch")
    when = _take_logits_option(self, arguments, labels is not None)
    batch = _plan(self, arguments, labels, None)
    if isinstance(batch, Fallback):
        return kept_apart(self, arguments, partial(_run_stock_with_right_loss, self, batch))
    count = batch.packed.cu_selected[-1] if item_count is None else item_count
    prediction = _predict(self, arguments, batch, None if labels is None else count, when)
    return _output(self, arguments, batch, prediction, MaskedLMOutput, {"loss": prediction.loss})


def pre_training_forward(self: Stock, arguments: Arguments) -> Any:
    """Takes and returns what transformers' forward does, with the masked LM's three options."""
    pair_head = family_of(self).pair_head
    assert pair_head is not None
    relations = arguments.get(pair_head.label)
    labels = None if relations is None else arguments.get("labels")  # Stock makes a loss only from both.
    when = _take_logits_option(self, arguments, labels is not None)
    batch = _plan(self, arguments, labels, PooledRows.FIRST)
    if isinstance(batch, Fallback):
        return run_stock(self, arguments, batch)

    count = None if labels is None else (batch.packed.selected_labels >= 0).sum()
    prediction = _predict(self, arguments, batch, count, when)
    loss, scores = prediction.loss, relation_logits(self, batch, prediction.encoded)
    if loss is not None and relations is not None:
        targets = relations.to(scores.device)
        loss = loss + mean_loss(summed_cross_entropy(scores, targets), (targets != -100).sum(), scores.dtype)
    return _output(self, arguments, batch, prediction, pair_head.output_class, {"loss": loss, pair_head.output: scores})


def relation_logits(model: Stock, batch: Batch, encoded: Encoded) -> Tensor:
    """Of a pre-training model's head for pairs."""
    family = family_of(model)
    assert family.pair_head is not None
    return family.pair_head.classifier(model)(family.pool(model.base_model, encoded.first_states(batch)))


def _run_stock_with_right_loss(model: Stock, fallback: Fallback, arguments: Arguments) -> Any:
    """Most families ignore `num_items_in_batch`."""
    labels, item_count = arguments.get("labels"), arguments.get("num_items_in_batch")
    output = run_stock(model, arguments | {"return_dict": True}, fallback)
    if labels is not None and item_count is not None and not family_of(model).library_losses:
        total = summed_cross_entropy(output.logits, labels.to(output.logits.device))
        output.loss = mean_loss(total, item_count, output.loss.dtype)
    return as_returned(model, arguments, output)


def _take_logits_option(model: Stock, arguments: Arguments, has_loss: bool) -> Logits:
    """Only a backward pass tells us that weights are about to change, so without one nothing is left for later."""
    asked = arguments.pop("return_logits", None)
    if not has_loss or asked:
        return Logits.NOW
    if asked is not None:
        return Logits.NEVER
    return Logits.WHEN_READ if model.training and torch.is_grad_enabled() else Logits.NOW


def _plan(model: Stock, arguments: Arguments, labels: Tensor | None, pooling: PooledRows | None) -> Batch | Fallback:
    # Not in the signature: Trainer takes every parameter there with "label" in its name for a column it must have.
    max_labels, request = arguments.pop("max_labels", None), request_of(model, arguments)
    padding = take_padding(model, arguments, is_returned=labels is None)
    traits = examine(model, request)
    if isinstance(traits, Fallback):
        return traits
    classes = class_count(model, family_of(model).head_parts(model))
    return prepare(model.base_model, request, Reads(labels, classes, max_labels, pooling, padding=padding), traits)


def _predict(model: Stock, arguments: Arguments, batch: Batch, count: Tensor | int | None, when: Logits) -> _Prediction:
    """The loss is the sum over `count`, if there is one. The last layer computes every row in only two cases:

    - The logits are wanted now, and not only at the labels.
    - They are wanted later, but the last layer cannot run then, as under FSDP.
    """
    family = family_of(model)
    is_sparse = count is not None and predicts_sparsely(model)  # Only the labelled rows get logits.
    can_wait = when is Logits.WHEN_READ and can_finish_later(model)
    needed = PackedRows.SELECTED if is_sparse or can_wait or when is Logits.NEVER else PackedRows.ALL
    options = {
        name: arguments[name] for name in ("output_hidden_states", "tie_last_hidden_states") if name in arguments
    }
    encoded = model.base_model(handover=Handover(batch, rows=needed), **options)
    head = family.head_parts(model)
    features, labels = transform(batch, head, encoded.rows, model), batch.packed.selected_labels
    if count is None:
        return _Prediction(encoded, features, None, decode(head, batch.unpack(features)), when)

    rows, weights, logits = features, decoder_weights(head), None
    if not encoded.selected_only:
        rows = differentiable.gather(batch.backend, features, batch.selection, features.dtype)
    if when is Logits.WHEN_READ and weights is None and not can_wait:
        when = Logits.NOW  # The decoder must be called, and only this call has its weights.
    if when is Logits.NOW:
        logits = decode(head, rows[labels >= 0] if is_sparse else batch.unpack(features))
        total = _loss_of_logits(batch, logits)
    elif weights is None:
        total = summed_cross_entropy(decode(head, rows), labels, ignore_index=-1)
    else:
        total = batch.vocabulary_loss(rows, weights.weight, weights.bias, labels)
    loss = mean_loss(total, count, torch.float32 if family.library_losses else features.dtype)
    return _Prediction(encoded, rows if is_sparse else features, loss, logits, when, can_wait)


def _loss_of_logits(batch: Batch, logits: Tensor) -> Tensor:
    """So the loss depends on them, as in stock, and the decoder is called once."""
    labels = batch.packed.selected_labels
    if logits.ndim == 2:
        return summed_cross_entropy(logits, labels[labels >= 0])
    entries = batch.packed.entry_of_row[batch.packed.row_of_slot]  # A spare slot finds any, and has no label.
    return summed_cross_entropy(logits.flatten(0, 1)[entries], labels, ignore_index=-1)


def _output(
    model: Stock, arguments: Arguments, batch: Batch, prediction: _Prediction, kind: type, fields: dict[str, Any]
) -> Any:
    name = "logits" if kind is MaskedLMOutput else "prediction_logits"
    fields = fields | {name: prediction.logits, "hidden_states": prediction.encoded.hidden_states}
    if prediction.when is Logits.NEVER:
        kind = without_logits(kind)
    elif prediction.when is Logits.WHEN_READ and torch.compiler.is_dynamo_compiling() and batch.summary is None:
        fields[name] = logits_in_graph(model, batch, prediction.encoded, prediction.features)
    elif prediction.when is Logits.WHEN_READ:  # Under torch.compile, reading the summary has broken the graph already.
        return _with_late_logits(model, arguments, batch, prediction, kind, fields, name)
    return as_returned(model, arguments, kind(**fields))


@torch.compiler.disable
def _with_late_logits(
    model: Stock,
    arguments: Arguments,
    batch: Batch,
    prediction: _Prediction,
    kind: type,
    fields: dict[str, Any],
    name: str,
) -> Any:
    logits = late_logits(model, batch, prediction.encoded, prediction.features, fields["loss"], prediction.can_wait)
    return as_returned(model, arguments, kind(**fields | {name: logits}))
