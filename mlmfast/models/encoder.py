"""The forward pass of the bare encoder: pack once, run the layers, unpack."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput
from transformers.utils.output_capturing import capture_outputs

from mlmfast.kernels.interface import Rotation
from mlmfast.models.batch import Batch, Call, prepare
from mlmfast.models.family import Pooling
from mlmfast.models.stock_path import PADDING_IS_POOLED, encoder_obstacle, is_plain, warn_of_stock_path
from mlmfast.models.submodules import norm_of
from mlmfast.ops import differentiable
from mlmfast.ops.backend import autocast_dtype


def forward(self: Any, call: Call) -> Any:
    """Takes and returns what transformers' forward does. Hidden states at padding are zeros.

    Our heads add arguments. `stock_reason` says why they chose stock's code. `packed_batch` is the call as they have
    packed it. With that, `selected_only` asks for the packed rows (all, or those selected), and `pooling` for a
    [sequences, 1, width] result.
    """
    batch, pooler = call.pop("packed_batch", None), self._modules.get("pooler")
    if "selected_only" in call:
        return _encode(self, batch, call, call["selected_only"])
    if batch is None:
        batch = call.pop("stock_reason", None) or encoder_obstacle(self, call) or prepare(self, call)
    pooling = call.pop("pooling", None) if isinstance(batch, Batch) else None
    if isinstance(batch, Batch) and pooler is not None and batch.summary and batch.summary.padded_starts:
        batch = PADDING_IS_POOLED
    if isinstance(batch, str):
        warn_of_stock_path(self, batch, "cu_seq_lens_q" in call)
        return self._stock_class.forward(self, **call)

    encoded = _encode(self, batch, call, pooling in (Pooling.FIRST, Pooling.FIRST_UNMASKED))
    if pooling is None:
        last = batch.unpack(encoded.rows, encoded.dtype) if encoded.unpacked is None else encoded.unpacked
    else:
        pooled = batch.mean_rows(encoded.rows) if pooling is Pooling.MEAN else encoded.first_rows(batch)
        last = pooled.to(encoded.dtype)[:, None]
    fields = {"last_hidden_state": last, "hidden_states": encoded.hidden_states}
    if pooler is not None:
        by_sequence = pooling is not None or batch.given_boundaries is None
        fields["pooler_output"] = pooler(last if by_sequence else encoded.first_rows(batch).to(last.dtype)[:, None])
    output = self._family.output_class(**fields)
    return output.to_tuple() if call.get("return_dict", self.config.return_dict) is False else output


class Encoded(NamedTuple):
    rows: Tensor
    selected_only: bool
    dtype: torch.dtype  # of stock's hidden states
    unpacked: Tensor | None  # the rows in stock's shape, if hidden states were asked for
    hidden_states: tuple[Tensor | None, ...] | None

    def first_rows(self, batch: Batch) -> Tensor:
        return batch.rows_at(self.rows, batch.first_entries(), self.selected_only)


def _encode(self: Any, batch: Batch, call: Call, selected_only: bool) -> Encoded:
    states = call.get("output_hidden_states", self.config.output_hidden_states)
    states = False if states is None else states  # Anything but False selects some, as transformers sees fit.
    selected_only = selected_only and states is False and len(self._family.layers(self)) > 0
    unpacked: list[tuple[Tensor, Tensor]] = []
    embedded = self.embeddings(packed_batch=batch)
    dtype = _stock_dtype(self, embedded)

    def after_each(rows: Tensor) -> Tensor:
        if states is False:
            return rows
        state = batch.unpack(rows, dtype)
        # As in stock, the loss must depend on the returned state: attribution methods read its gradient.
        onward = batch.pack(state).to(rows.dtype) if rows.requires_grad else rows
        unpacked.extend([(rows, state), (onward, state)])
        return onward

    def unpacked_form(rows: Tensor | None) -> Tensor | None:
        return next((state for own, state in unpacked if own is rows), None)

    capture = {"output_hidden_states": states, "return_dict": True}
    if "tie_last_hidden_states" in call:
        capture["tie_last_hidden_states"] = call["tie_last_hidden_states"]
    output = _run_layers(self, embedded, batch, selected_only, dtype, after_each, **capture)
    hidden_states = None if output.hidden_states is None else tuple(map(unpacked_form, output.hidden_states))
    last = output.last_hidden_state
    return Encoded(last, selected_only, dtype, unpacked_form(last), hidden_states)


def _stock_dtype(self: Any, embedded: Tensor) -> torch.dtype:
    """Read from a result where it can be: outside its module's call, a parameter under FSDP shows another dtype."""
    if autocast_dtype(embedded.device) is None or embedded.dtype == torch.float64:
        return embedded.dtype
    # CUDA's autocast runs LayerNorm in fp32 whatever its parameters are.
    widened = embedded.is_cuda or embedded.is_meta
    return torch.float32 if widened else self._family.embedding_parts(self.embeddings).norm.weight.dtype


@capture_outputs
def _run_layers(
    self: Any,
    embedded: Tensor,
    batch: Batch,
    selected_only: bool,
    dtype: torch.dtype,
    after_each: Callable[[Tensor], Tensor],
    **capture_options: Any,
) -> BaseModelOutput:
    """Enters each layer through its own call, where FSDP, checkpointing and output capture wait for it."""
    hidden, layers, rotations = after_each(embedded), self._family.layers(self), None
    if self._family.pre_norm:
        positions, rotations = batch.packed.packed_positions[None], {}
        for kind in self.rotary_emb.layer_types:
            cos, sin = self.rotary_emb(embedded, positions, kind)
            rotations[kind] = Rotation(cos[0], sin[0])
    last = len(layers) - 1 if selected_only else -1
    for depth, layer in enumerate(layers):
        options = {"packed_batch": batch, "depth": depth, "selected_only": depth == last, "rotations": rotations}
        hidden = after_each(layer(hidden, **options))
    if self._family.pre_norm:
        if is_plain(self.final_norm, nn.LayerNorm) and self.final_norm.elementwise_affine:
            hidden = differentiable.residual_norm(batch.backend, hidden, norm_of(self.final_norm))
        else:  # accelerate makes it an FSDP unit of its own.
            hidden = self.final_norm(hidden.to(dtype))
        hidden = after_each(hidden.to(dtype))
    return BaseModelOutput(last_hidden_state=hidden)
