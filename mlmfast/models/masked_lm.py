"""The forward pass of a masked language model: the last layer and the head see only the labelled rows."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import MaskedLMOutput

from mlmfast.models.batch import Batch, prepare, row_count
from mlmfast.models.encoder import wanted_states
from mlmfast.models.family import HeadParts
from mlmfast.models.layer import activate, norm_of
from mlmfast.models.stock_path import (
    call_obstacle,
    encoder_obstacle,
    head_obstacle,
    is_plain,
    warn_of_stock_path,
    warn_once,
)
from mlmfast.ops.arguments import Dropout
from mlmfast.ops.backend import autocast_dtype, compute_dtype
from mlmfast.ops.loss import selected_cross_entropy
from mlmfast.reference.loss import cross_entropy


def forward(
    self: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    position_ids: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
    encoder_hidden_states: Tensor | None = None,
    encoder_attention_mask: Tensor | None = None,
    labels: Tensor | None = None,
    *,
    return_logits: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Takes and returns what transformers' forward does, with two more options.

    Args:
        max_labels: a bound on the number of labels, such as `MaskSampler` gives. With it, a call without an
            `attention_mask` reads nothing back from the device.
        return_logits: whether to compute logits for every position beside the loss. By default they are left out
            in training mode, where they would cost more than the rest of the head.
    """
    base, inputs = self.base_model, (input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
    extras = (encoder_hidden_states, encoder_attention_mask)
    return_dict = kwargs.pop("return_dict", None)
    return_dict = self.config.return_dict if return_dict is None else return_dict
    # Not in the signature: Trainer takes every parameter there with "label" in its name for a column it must have.
    max_labels = kwargs.pop("max_labels", None)
    item_count = kwargs.pop("num_items_in_batch", None)

    own_reason = head_obstacle(self)
    batch: Batch | str | None = (
        own_reason or call_obstacle(base, attention_mask, extras, kwargs) or encoder_obstacle(base)
    )
    if batch is None:
        head = self._family.head_parts(self)
        classes = row_count(head.decoder, self.config.vocab_size)
        batch = prepare(base, *inputs, kwargs, labels=labels, class_count=classes, max_labels=max_labels)
    if isinstance(batch, str):
        if own_reason:  # The encoder gives its own reasons.
            warn_of_stock_path(self, own_reason)
        output = self._stock_class.forward(self, *inputs, *extras, labels, return_dict=True, **kwargs)
        if labels is not None and item_count is not None:
            output.loss = _divide(cross_entropy(output.logits, labels, reduction="sum"), item_count)
        return output if return_dict else output.to_tuple()

    if batch.summary is not None and batch.summary.labels_on_padding:
        warn_once(self, "labels at padding are ignored; transformers would count them. Set them to -100.")
    if return_logits is None:
        return_logits = not (self.training and return_dict)
    return_logits = return_logits or labels is None
    states = wanted_states(self, kwargs)
    labelled_only = not return_logits and states is False and len(base._family.layers(base)) > 0

    encoded = base(packed_batch=batch, states=states, labelled_only=labelled_only)
    features = _transform(batch, head, encoded.rows)
    loss = None
    if labels is not None:
        rows = features if labelled_only else batch.backend.gather(features, batch.selection, features.dtype)
        count = batch.packed.cu_selected[-1] if item_count is None else item_count
        loss = _divide(_summed_loss(batch, head.decoder, rows), count)
        if autocast_dtype(loss.device) is None:
            loss = loss.to(features.dtype)
    logits = head.decoder(batch.unpack(features, features.dtype)) if return_logits else None

    kind = MaskedLMOutput if return_logits or torch.compiler.is_compiling() else OutputWithoutLogits
    output = kind(loss=loss, logits=logits, hidden_states=encoded.hidden_states)
    return output if return_dict else output.to_tuple()


def _transform(batch: Batch, head: HeadParts, hidden: Tensor) -> Tensor:
    if is_plain(head.dense, nn.Linear):  # The casts are explicit because autocast does nothing on meta tensors.
        dtype = compute_dtype(hidden.device, hidden.dtype)
        projected = nn.functional.linear(hidden.to(dtype), head.dense.weight.to(dtype), head.dense.bias.to(dtype))
    else:
        projected = head.dense(hidden)
    activated = activate(batch.backend, head.activation, projected)
    return batch.backend.residual_norm(activated, None, norm_of(head.norm), Dropout())


def _summed_loss(batch: Batch, decoder: Any, rows: Tensor) -> Tensor:
    labels = batch.packed.selected_labels
    if is_plain(decoder, nn.Linear):
        rows = rows.to(compute_dtype(rows.device, rows.dtype))
        return selected_cross_entropy(batch.backend, rows, decoder.weight, decoder.bias, labels)
    logits = decoder(rows)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return cross_entropy(logits, labels, ignore_index=-1, reduction="sum")


def _divide(total: Tensor, count: Tensor | int) -> Tensor:
    return total / (count.to(total.device).clamp(min=1) if isinstance(count, Tensor) else max(count, 1))


@dataclass(repr=False)
class OutputWithoutLogits(MaskedLMOutput):
    """Keeps the place of the logits, and tells whoever reads it how to get them."""

    def __post_init__(self) -> None:
        super().__post_init__()  # It reads every field.
        self.__dict__["_will_warn"] = True

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name == "logits" and value is None and self.__dict__.pop("_will_warn", False):
            warnings.warn("mlmfast: logits were not computed; pass return_logits=True to get them", stacklevel=2)
        return value

    def __getitem__(self, key: Any) -> Any:
        return self.logits if key in ("logits", 1) else super().__getitem__(key)

    def __repr__(self) -> str:
        return f"MaskedLMOutput({', '.join(f'{name}={value!r}' for name, value in self.items())})"

    def to_tuple(self) -> tuple[Any, ...]:
        return self.get("loss"), self.get("logits"), *(self[key] for key in self if key not in ("loss", "logits"))
