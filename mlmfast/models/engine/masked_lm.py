"""The heads that predict tokens: the last layer and the vocabulary see only the labelled rows."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import MaskedLMOutput

from mlmfast.models.engine.batch import Batch, Pooling
from mlmfast.models.engine.encoder import Encoded
from mlmfast.models.engine.family import Stock, family_of
from mlmfast.models.engine.handover import Handover
from mlmfast.models.engine.heads import mean_loss, run_stock, summed_cross_entropy, wants_dict
from mlmfast.models.engine.planning import Reads, plan_head, row_count
from mlmfast.models.engine.request import Arguments, request_of
from mlmfast.models.engine.stock_path import head_obstacle, rows_obstacle
from mlmfast.models.engine.vocabulary import decode, decoder_weights, transform
from mlmfast.models.outputs import without_logits
from mlmfast.ops import differentiable


def forward(self: Stock, arguments: Arguments) -> Any:
    """Takes and returns what transformers' forward does, with two more options.

    Args:
        max_labels: a bound on the number of labels, such as `MaskSampler` gives. With it, a call without an
            `attention_mask` reads nothing back from the device.
        return_logits: whether to compute logits for every position beside the loss. By default they are left out
            in training mode, where they would cost more than the rest of the head.
    """
    labels, item_count = arguments.get("labels"), arguments.get("num_items_in_batch")
    with_logits, as_dict = _wants_logits(self, arguments, labels is not None), wants_dict(self, arguments)
    batch = _plan(self, arguments, labels, None)
    if isinstance(batch, str):
        output = run_stock(self, arguments | {"return_dict": True}, batch)
        if labels is not None and item_count is not None and not family_of(self).library_losses:
            total = summed_cross_entropy(output.logits, labels.to(output.logits.device))
            output.loss = mean_loss(total, item_count, output.loss.dtype)
        return output if as_dict else output.to_tuple()

    count = batch.packed.cu_selected[-1] if item_count is None else item_count
    encoded, loss, logits = _predict(self, arguments, batch, None if labels is None else count, with_logits)
    kind = MaskedLMOutput if with_logits else without_logits(MaskedLMOutput)
    output = kind(loss=loss, logits=logits, hidden_states=encoded.hidden_states)
    return output if as_dict else output.to_tuple()


def pre_training_forward(self: Stock, arguments: Arguments) -> Any:
    """Takes and returns what transformers' forward does, with the masked LM's `max_labels` and `return_logits`."""
    pair_head = family_of(self).pair_head
    assert pair_head is not None
    relations = arguments.get(pair_head.label)
    labels = None if relations is None else arguments.get("labels")  # Stock makes a loss only from both.
    with_logits = _wants_logits(self, arguments, labels is not None)
    batch = _plan(self, arguments, labels, Pooling.FIRST)
    if isinstance(batch, str):
        return run_stock(self, arguments, batch)

    count = None if labels is None else (batch.packed.selected_labels >= 0).sum()
    encoded, loss, logits = _predict(self, arguments, batch, count, with_logits)
    scores = relation_logits(self, batch, encoded)
    if loss is not None and relations is not None:
        targets = relations.to(scores.device)
        loss = loss + mean_loss(summed_cross_entropy(scores, targets), (targets != -100).sum(), scores.dtype)
    kind = pair_head.output_class if with_logits else without_logits(pair_head.output_class)
    output = kind(
        loss=loss, prediction_logits=logits, hidden_states=encoded.hidden_states, **{pair_head.output: scores}
    )
    return output if wants_dict(self, arguments) else output.to_tuple()


def relation_logits(model: Stock, batch: Batch, encoded: Encoded) -> Tensor:
    """Of a pre-training model's head for pairs."""
    family = family_of(model)
    assert family.pair_head is not None
    return family.pair_head.classifier(model)(family.pool(model.base_model, encoded.first_states(batch)))


def _wants_logits(model: Stock, arguments: Arguments, has_loss: bool) -> bool:
    asked = arguments.pop("return_logits", None)
    return not has_loss or (not (model.training and wants_dict(model, arguments)) if asked is None else asked)


def _plan(model: Stock, arguments: Arguments, labels: Tensor | None, pooling: Pooling | None) -> Batch | str:
    # Not in the signature: Trainer takes every parameter there with "label" in its name for a column it must have.
    max_labels, request = arguments.pop("max_labels", None), request_of(model, arguments)
    if reason := head_obstacle(model, request) or rows_obstacle(model):
        return reason
    classes = row_count(family_of(model).head_parts(model).decoder, model.config.vocab_size)
    return plan_head(model, request, Reads(labels, classes, max_labels, pooling))


def _predict(
    model: Stock, arguments: Arguments, batch: Batch, count: Tensor | int | None, with_logits: bool
) -> tuple[Encoded, Tensor | None, Tensor | None]:
    """The encoder's rows, the summed loss over `count` if there is one, and the logits."""
    sparse = count is not None and getattr(model, "sparse_prediction", False)  # Only the labelled rows get logits.
    options = {
        name: arguments[name] for name in ("output_hidden_states", "tie_last_hidden_states") if name in arguments
    }
    encoded = model.base_model(handover=Handover(batch, selected_only=sparse or not with_logits), **options)
    family = family_of(model)
    head = family.head_parts(model)
    features, labels, logits = transform(batch, head, encoded.rows), batch.packed.selected_labels, None
    if count is None:
        return encoded, None, decode(head, batch.unpack(features))
    rows = features
    if not encoded.selected_only:
        rows = differentiable.gather(batch.backend, features, batch.selection, features.dtype)
    if with_logits:
        logits = decode(head, rows[labels >= 0] if sparse else batch.unpack(features))
    weights = decoder_weights(head)
    if weights is not None:
        total = batch.vocabulary_loss(rows, weights.weight, weights.bias, labels)
    elif logits is None:
        total = summed_cross_entropy(decode(head, rows), labels, ignore_index=-1)
    elif sparse:  # An adapter's dropout, and FSDP, expect one call of the decoder.
        total = summed_cross_entropy(logits, labels[labels >= 0])
    else:
        entries = batch.packed.entry_of_row[batch.packed.row_of_slot]  # A spare slot finds any, and has no label.
        total = summed_cross_entropy(logits.flatten(0, 1)[entries], labels, ignore_index=-1)
    return encoded, mean_loss(total, count, torch.float32 if family.library_losses else features.dtype), logits
