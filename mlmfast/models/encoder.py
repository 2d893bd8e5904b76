"""The forward pass of the bare encoder: pack once, run the layers, unpack."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPoolingAndCrossAttentions
from transformers.utils.output_capturing import capture_outputs

from mlmfast.models.batch import Batch, prepare
from mlmfast.models.stock_path import call_obstacle, encoder_obstacle, warn_of_stock_path


def forward(
    self: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    position_ids: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
    encoder_hidden_states: Tensor | None = None,
    encoder_attention_mask: Tensor | None = None,
    *cache_arguments: Any,
    **kwargs: Any,
) -> Any:
    """Takes and returns what transformers' forward does. Hidden states at padding are zeros."""
    if "packed_batch" in kwargs:  # One of our heads has packed the call, and takes packed rows back.
        return _encode(self, **kwargs)
    inputs = (input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
    extras = (encoder_hidden_states, encoder_attention_mask, *cache_arguments)
    batch = (
        call_obstacle(self, attention_mask, extras, kwargs) or encoder_obstacle(self) or prepare(self, *inputs, kwargs)
    )
    if not isinstance(batch, str) and self.pooler is not None and batch.summary and batch.summary.padded_starts:
        batch = "its pooler reads the first position, which is padding here"
    if isinstance(batch, str):
        warn_of_stock_path(self, batch, "cu_seq_lens_q" in kwargs)
        return self._stock_class.forward(self, *inputs, *extras, **kwargs)

    encoded = _encode(self, batch, wanted_states(self, kwargs))
    last = batch.unpack(encoded.rows) if encoded.unpacked is None else encoded.unpacked
    output = BaseModelOutputWithPoolingAndCrossAttentions(
        last_hidden_state=last,
        pooler_output=None if self.pooler is None else self.pooler(_sequences_for_pooling(batch, last)),
        hidden_states=encoded.hidden_states,
    )
    return output.to_tuple() if kwargs.get("return_dict", self.config.return_dict) is False else output


def wanted_states(model: Any, options: dict[str, Any]) -> Any:
    """False, or whatever selects hidden states in this version of transformers."""
    wanted = options.get("output_hidden_states", model.config.output_hidden_states)
    return False if wanted is None else wanted


class Encoded(NamedTuple):
    rows: Tensor
    unpacked: Tensor | None  # the same in stock's shape, if hidden states were asked for
    hidden_states: tuple[Tensor | None, ...] | None


def _encode(self: Any, packed_batch: Batch, states: Any, labelled_only: bool = False) -> Encoded:
    unpacked: list[tuple[Tensor, Tensor]] = []

    def after_each(rows: Tensor) -> Tensor:
        if states is False:
            return rows
        state = packed_batch.unpack(rows)
        # As in stock, the loss must depend on the returned state: attribution methods read its gradient.
        onward = packed_batch.pack(state).to(rows.dtype) if rows.requires_grad else rows
        unpacked.extend([(rows, state), (onward, state)])
        return onward

    def unpacked_form(rows: Tensor | None) -> Tensor | None:
        return next((state for own, state in unpacked if own is rows), None)

    output = _run_modules(self, packed_batch, labelled_only, after_each, output_hidden_states=states, return_dict=True)
    hidden_states = None if output.hidden_states is None else tuple(map(unpacked_form, output.hidden_states))
    return Encoded(output.last_hidden_state, unpacked_form(output.last_hidden_state), hidden_states)


@capture_outputs
def _run_modules(
    self: Any, batch: Batch, labelled_only: bool, after_each: Callable[[Tensor], Tensor], **capture_options: Any
) -> BaseModelOutput:
    """Enters each module through its own call, where FSDP, checkpointing and output capture wait for it."""
    hidden = after_each(self.embeddings(packed_batch=batch))
    layers = self._family.layers(self)
    for depth, layer in enumerate(layers):
        last = depth == len(layers) - 1
        hidden = after_each(layer(hidden, packed_batch=batch, depth=depth, labelled_only=labelled_only and last))
    return BaseModelOutput(last_hidden_state=hidden)


def _sequences_for_pooling(batch: Batch, last: Tensor) -> Tensor:
    """Input that came packed is pooled once for each of its sequences."""
    if batch.given_boundaries is None:
        return last
    flat = last.flatten(0, 1)
    return flat.index_select(0, batch.given_boundaries[:-1].clamp(0, flat.shape[0] - 1))[:, None]
