"""The forward pass of the bare encoder: pack once, run the layers, unpack."""

from typing import Any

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
        return _encode(self, return_dict=True, **kwargs)
    inputs = (input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
    extras = (encoder_hidden_states, encoder_attention_mask, *cache_arguments)
    reason = call_obstacle(self, attention_mask, extras, kwargs) or encoder_obstacle(self)
    if reason is None:
        batch = prepare(self, *inputs, kwargs)
        if self.pooler is not None and batch.summary is not None and batch.summary.padded_starts:
            reason = "its pooler reads the first position, which is padding here"
    if reason is not None:
        warn_of_stock_path(self, reason)
        return self._stock_class.forward(self, *inputs, *extras, **kwargs)

    encoded = _encode(self, packed_batch=batch, output_hidden_states=wanted_states(self, kwargs), return_dict=True)
    last = batch.unpack(encoded.last_hidden_state)
    states = unpack_states(batch, encoded)
    if states is not None and encoded.hidden_states[-1] is encoded.last_hidden_state:
        states = (*states[:-1], last)
    output = BaseModelOutputWithPoolingAndCrossAttentions(
        last_hidden_state=last,
        pooler_output=None if self.pooler is None else self.pooler(_sequences_for_pooling(batch, last)),
        hidden_states=states,
    )
    return output.to_tuple() if kwargs.get("return_dict", self.config.return_dict) is False else output


def wanted_states(model: Any, options: dict[str, Any]) -> Any:
    return options.get("output_hidden_states", model.config.output_hidden_states)


def unpack_states(batch: Batch, encoded: Any) -> tuple[Tensor | None, ...] | None:
    """What transformers captured, which has None for each layer that was not asked for."""
    if encoded.hidden_states is None:
        return None
    return tuple(None if state is None else batch.unpack(state) for state in encoded.hidden_states)


@capture_outputs
def _encode(self: Any, packed_batch: Batch, labelled_only: bool = False, **capture_options: Any) -> BaseModelOutput:
    """Enters each module through its own call, where FSDP, checkpointing and output capture wait for it."""
    hidden = self.embeddings(packed_batch=packed_batch)
    layers = self._family.layers(self)
    for depth, layer in enumerate(layers):
        last = depth == len(layers) - 1
        hidden = layer(hidden, packed_batch=packed_batch, depth=depth, labelled_only=labelled_only and last)
    return BaseModelOutput(last_hidden_state=hidden)


def _sequences_for_pooling(batch: Batch, last: Tensor) -> Tensor:
    """Input that came packed is pooled once for each of its sequences."""
    if batch.given_boundaries is None:
        return last
    flat = last.flatten(0, 1)
    return flat.index_select(0, batch.given_boundaries[:-1].clamp(0, flat.shape[0] - 1))[:, None]
