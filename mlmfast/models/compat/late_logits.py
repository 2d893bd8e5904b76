"""The logits of a training call. Its loss needed only the labelled rows, so the others wait until they are read."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mlmfast.models.compat.later import can_run_later, computed_later
from mlmfast.models.compat.untraced import untraced
from mlmfast.models.engine.batch import Batch
from mlmfast.models.engine.blocks import Positions
from mlmfast.models.engine.family import Family, HeadParts, Stock, Transform, family_of
from mlmfast.models.engine.held_layers import run_layer
from mlmfast.models.engine.layer_loop import Place
from mlmfast.models.engine.plain import unwrapped
from mlmfast.models.engine.stack import Encoded, with_final_norm
from mlmfast.models.engine.vocabulary import decode, decoder_weights, transform
from mlmfast.ops import differentiable
from mlmfast.ops.backend import compute_dtype
from mlmfast.ops.passes.rows import RowMap
from mlmfast.ops.passes.runner import Rows


class Tail(nn.Module):
    """All that lies between the last layer's input and the logits."""

    def __init__(self, model: Stock) -> None:
        super().__init__()
        family, base = family_of(model), model.base_model
        head, layers = family.head_parts(model), family.layers(base)
        self.depth = len(layers) - 1
        self.last_layer = unwrapped(layers[-1]) if len(layers) else None
        self.final_norm = family.final_norm(base)
        parts: Any = head.transform or (None, None, None)
        self.dense, self.activation, self.norm = parts
        self.decoder, self.reads_table = head.decoder, head.reads_table
        self._parameters["bias"] = head.bias  # type: ignore[assignment]

    def head(self: Any) -> HeadParts:
        parts = None if self.dense is None else Transform(self.dense, self.activation, self.norm)
        return HeadParts(parts, self.decoder, self.bias, self.reads_table)


def can_finish_later(model: Stock) -> bool:
    """Whether the last layer's other rows and the head can run after the call."""
    return _obstacle_to_finishing(model) is None


@untraced
def _obstacle_to_finishing(model: Stock) -> str | None:
    family, base = family_of(model), model.base_model
    head, layers = family.head_parts(model), family.layers(base)
    parts = (layers[-1] if len(layers) else None, family.final_norm(base), *(head.transform or ()), head.decoder)
    can_wait = all(can_run_later(part) for part in parts if isinstance(part, nn.Module))
    return None if can_wait else "its weights exist only during its call"


def logits_in_graph(model: Stock, batch: Batch, encoded: Encoded, features: Tensor) -> Tensor:
    """For one whole graph of torch.compile, which cannot make a lazy tensor, and drops what it does not return."""
    family = family_of(model)
    if encoded.last_inputs is not None and not predicts_sparsely(model):
        rows, positions = encoded.last_inputs
        layers, head = family.layers(model.base_model), family.head_parts(model)
        rows = _last_layer(unwrapped(layers[-1]), len(layers) - 1, batch, positions, rows, positions.table)
        features = _joined(family, family.final_norm(model.base_model), head, batch, encoded.dtype, rows, features)
    return decode(family.head_parts(model), _in_stocks_shape(predicts_sparsely(model), batch, features))


def late_logits(model: Stock, batch: Batch, encoded: Encoded, features: Tensor, loss: Tensor, can_wait: bool) -> Tensor:
    """`features` are those of the rows that `encoded` has, and `can_wait` is what `can_finish_later` said."""
    tail, is_sparse = Tail(model), predicts_sparsely(model)
    head = tail.head()
    dtype = compute_dtype(features.device, features.dtype)
    dtype = dtype if head.bias is None else torch.promote_types(dtype, head.bias.dtype)
    rows = (int((batch.packed.selected_labels >= 0).sum()),) if is_sparse else batch.shape
    later = partial(computed_later, shape=(*rows, class_count(model, head)), dtype=dtype, loss=loss)

    if not can_wait:  # The last layer has computed every row, and the decoder's weights are copied now.
        weights = decoder_weights(head)
        assert weights is not None
        copies = [own.clone() for own in weights if own is not None]
        return later(partial(_from_weights, is_sparse, batch, dtype), nn.Module(), [features, *copies])
    if encoded.last_inputs is None or is_sparse:
        return later(partial(_from_features, is_sparse, batch, dtype), tail, [features])
    hidden, positions = encoded.last_inputs
    table = [] if positions.table is None else [positions.table]
    finish = partial(_from_last_inputs, family_of(model), batch, positions._replace(table=None), encoded.dtype, dtype)
    return later(finish, tail, [features, hidden, *table])


def class_count(model: Stock, head: HeadParts) -> int:
    """An adapter or a shard may not show the decoder's rows."""
    decoder: Stock = head.decoder
    if type(decoder) in (nn.Embedding, nn.Linear) and decoder.weight.ndim == 2:
        return decoder.weight.shape[0]
    return getattr(decoder, "out_features", None) or getattr(decoder, "num_embeddings", model.config.vocab_size)


def predicts_sparsely(model: Stock) -> bool:
    return getattr(model, "sparse_prediction", False)


def _in_stocks_shape(is_sparse: bool, batch: Batch, features: Tensor) -> Tensor:
    return features[batch.packed.selected_labels >= 0] if is_sparse else batch.unpack(features)


def _from_weights(
    is_sparse: bool, batch: Batch, dtype: torch.dtype, nothing: nn.Module, features: Tensor, *weights: Tensor
) -> Tensor:
    return nn.functional.linear(_in_stocks_shape(is_sparse, batch, features), *weights).to(dtype)


def _from_features(is_sparse: bool, batch: Batch, dtype: torch.dtype, tail: Tail, features: Tensor) -> Tensor:
    return decode(tail.head(), _in_stocks_shape(is_sparse, batch, features)).to(dtype)


def _from_last_inputs(
    family: Family,
    batch: Batch,
    positions: Positions,
    hidden_dtype: torch.dtype,
    dtype: torch.dtype,
    tail: Tail,
    selected_features: Tensor,
    hidden: Tensor,
    table: Tensor | None = None,
) -> Tensor:
    rows = _last_layer(tail.last_layer, tail.depth, batch, positions, hidden, table)
    features = _joined(family, tail.final_norm, tail.head(), batch, hidden_dtype, rows, selected_features)
    return _from_features(False, batch, dtype, tail, features)


def _last_layer(
    module: Stock, depth: int, batch: Batch, positions: Positions, hidden: Tensor, table: Tensor | None
) -> Tensor:
    with_table = Positions(positions.rotations, table, positions.buckets)
    return run_layer(module, Rows(hidden), batch, Place(depth), with_table).values


def _joined(
    family: Family, final_norm: Stock, head: HeadParts, batch: Batch, dtype: torch.dtype, rows: Tensor, selected: Tensor
) -> Tensor:
    """The features of all rows. The selected ones are kept, so that under dropout the logits still give the loss."""
    rows = with_final_norm(family, final_norm, batch, rows, dtype)
    slots = RowMap(batch.packed.slot_of_row, batch.packed.row_of_slot)
    in_their_rows = differentiable.gather(batch.backend, selected, slots, selected.dtype)
    return torch.where((slots.sources >= 0)[:, None], in_their_rows, transform(batch, head, rows))
