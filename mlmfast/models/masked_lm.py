"""The heads that predict tokens: the last layer and the vocabulary see only the labelled rows."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import MaskedLMOutput
from transformers.models.bert.modeling_bert import BertForPreTrainingOutput

from mlmfast.models.batch import Batch, Call, Reads, row_count
from mlmfast.models.encoder import Encoded
from mlmfast.models.family import HeadParts, Pooling
from mlmfast.models.heads import mean_loss, plan, run_stock, summed_cross_entropy, wants_dict
from mlmfast.models.outputs import without_logits
from mlmfast.models.stock_path import head_obstacle, is_plain
from mlmfast.models.submodules import activate, norm_of
from mlmfast.ops import differentiable
from mlmfast.ops.backend import compute_dtype


def forward(self: Any, call: Call) -> Any:
    """Takes and returns what transformers' forward does, with two more options.

    Args:
        max_labels: a bound on the number of labels, such as `MaskSampler` gives. With it, a call without an
            `attention_mask` reads nothing back from the device.
        return_logits: whether to compute logits for every position beside the loss. By default they are left out
            in training mode, where they would cost more than the rest of the head.
    """
    labels, item_count = call.get("labels"), call.get("num_items_in_batch")
    with_logits, as_dict = _wants_logits(self, call, labels is not None), wants_dict(self, call)
    batch = _plan(self, call, labels, None)
    if isinstance(batch, str):
        output = run_stock(self, call | {"return_dict": True}, batch)
        if labels is not None and item_count is not None and not self._family.library_losses:
            total = summed_cross_entropy(output.logits, labels.to(output.logits.device))
            output.loss = mean_loss(total, item_count, output.loss.dtype)
        return output if as_dict else output.to_tuple()

    count = batch.packed.cu_selected[-1] if item_count is None else item_count
    encoded, loss, logits = _predict(self, call, batch, None if labels is None else count, with_logits)
    kind = MaskedLMOutput if with_logits else without_logits(MaskedLMOutput)
    output = kind(loss=loss, logits=logits, hidden_states=encoded.hidden_states)
    return output if as_dict else output.to_tuple()


def pre_training_forward(self: Any, call: Call) -> Any:
    """Takes and returns what transformers' forward does, with the masked LM's `max_labels` and `return_logits`."""
    next_sentence_label = call.get("next_sentence_label")
    labels = None if next_sentence_label is None else call.get("labels")  # Stock makes a loss only from both.
    with_logits = _wants_logits(self, call, labels is not None)
    batch = _plan(self, call, labels, Pooling.FIRST)
    if isinstance(batch, str):
        return run_stock(self, call, batch)

    count = None if labels is None else (batch.packed.selected_labels >= 0).sum()
    encoded, loss, logits = _predict(self, call, batch, count, with_logits)
    relation = self.cls.seq_relationship(self.bert.pooler(encoded.first_rows(batch).to(encoded.dtype)[:, None]))
    if loss is not None and next_sentence_label is not None:
        targets = next_sentence_label.to(relation.device)
        loss = loss + mean_loss(summed_cross_entropy(relation, targets), (targets != -100).sum(), relation.dtype)
    kind = BertForPreTrainingOutput if with_logits else without_logits(BertForPreTrainingOutput)
    output = kind(
        loss=loss, prediction_logits=logits, seq_relationship_logits=relation, hidden_states=encoded.hidden_states
    )
    return output if wants_dict(self, call) else output.to_tuple()


def _wants_logits(model: Any, call: Call, has_loss: bool) -> bool:
    asked = call.pop("return_logits", None)
    return not has_loss or (not (model.training and wants_dict(model, call)) if asked is None else asked)


def _plan(model: Any, call: Call, labels: Tensor | None, pooling: Pooling | None) -> Batch | str:
    # Not in the signature: Trainer takes every parameter there with "label" in its name for a column it must have.
    max_labels = call.pop("max_labels", None)
    reason = head_obstacle(model, call, takes_rows=True)
    if reason is not None:
        return reason
    classes = row_count(model._family.head_parts(model).decoder, model.config.vocab_size)
    return plan(model, call, Reads(labels, classes, max_labels, pooling))


def _predict(
    model: Any, call: Call, batch: Batch, count: Tensor | int | None, with_logits: bool
) -> tuple[Encoded, Tensor | None, Tensor | None]:
    """The encoder's rows, the summed loss over `count` if there is one, and the logits."""
    sparse = count is not None and getattr(model, "sparse_prediction", False)  # Only the labelled rows get logits.
    options = {name: call[name] for name in ("output_hidden_states", "tie_last_hidden_states") if name in call}
    encoded = model.base_model(packed_batch=batch, selected_only=sparse or not with_logits, **options)
    head = model._family.head_parts(model)
    features, labels, logits = transform(batch, head, encoded.rows), batch.packed.selected_labels, None
    if count is None:
        return encoded, None, head.decoder(batch.unpack(features))
    rows = features
    if not encoded.selected_only:
        rows = differentiable.gather(batch.backend, features, batch.selection, features.dtype)
    if with_logits:
        logits = head.decoder(rows[labels >= 0] if sparse else batch.unpack(features))
    if is_plain(head.decoder, nn.Linear):
        total = batch.vocabulary_loss(rows, head.decoder.weight, head.decoder.bias, labels)
    elif logits is None:
        total = summed_cross_entropy(head.decoder(rows), labels, ignore_index=-1)
    elif sparse:  # An adapter's dropout, and FSDP, expect one call of the decoder.
        total = summed_cross_entropy(logits, labels[labels >= 0])
    else:
        entries = batch.packed.entry_of_row[batch.packed.row_of_slot]  # A spare slot finds any, and has no label.
        total = summed_cross_entropy(logits.flatten(0, 1)[entries], labels, ignore_index=-1)
    return encoded, mean_loss(total, count, torch.float32 if model._family.library_losses else features.dtype), logits


def transform(batch: Batch, head: HeadParts, hidden: Tensor) -> Tensor:
    """What the head does before the vocabulary."""
    if is_plain(head.dense, nn.Linear):  # The casts are explicit because autocast does nothing on meta tensors.
        dtype, bias = compute_dtype(hidden.device, hidden.dtype), head.dense.bias
        bias = None if bias is None else bias.to(dtype)
        projected = nn.functional.linear(hidden.to(dtype), head.dense.weight.to(dtype), bias)
    else:
        projected = head.dense(hidden)
    activated = activate(batch.backend, head.activation, projected)
    return differentiable.residual_norm(batch.backend, activated, norm_of(head.norm))
