"""The forward pass of the embeddings module."""

from typing import Any

import torch
from torch import Tensor, nn

from mlmfast.models.batch import Batch, SharedTable
from mlmfast.models.stock_path import is_plain
from mlmfast.models.submodules import norm_of
from mlmfast.ops.backend import autocast_dtype, compute_dtype
from mlmfast.ops.embeddings import Lookup, embeddings


def forward(self: Any, *args: Any, packed_batch: Batch | None = None, **kwargs: Any) -> Tensor:
    if packed_batch is None:
        return self._stock_class.forward(self, *args, **kwargs)
    batch, packed, parts = packed_batch, packed_batch.packed, self._family.embedding_parts(self)
    given = batch.inputs_embeds
    if given is not None and given.dtype == torch.float64:  # The model's kernels may not take it.
        given = given.to(parts.norm.weight.dtype)
    words = _lookup(parts.words, packed.packed_ids) if given is None else Lookup(batch.pack(given))
    others = (parts.types, packed.packed_types), (parts.positions, packed.packed_positions)
    lookups = [words, *(_lookup(module, ids) for module, ids in others if module is not None)]
    norm = norm_of(parts.norm)
    for table, _, _ in lookups:
        if table.shape[1:] != norm.gain.shape:
            raise ValueError(f"an embedding table has shape {list(table.shape)}, but the width is {len(norm.gain)}")
    dtype = norm.gain.dtype if batch.backend.WIDE_STREAM else compute_dtype(norm.gain.device, norm.gain.dtype)
    if self._family.pre_norm and autocast_dtype(norm.gain.device) is not None:  # This starts the residual stream.
        dtype = torch.promote_types(dtype, torch.float32)
    rows, shared_table = embeddings(batch.backend, lookups, norm, batch.dropout(0, parts.dropout_rate), dtype)
    if shared_table is not None:
        batch.word_table = SharedTable(words.table, shared_table)
    return rows


def _lookup(module: Any, ids: Tensor) -> Lookup:
    """A module that does more than look rows up is called for its rows."""
    if is_plain(module, nn.Embedding) and module.max_norm is None and not (module.sparse or module.scale_grad_by_freq):
        return Lookup(module.weight, ids, module.padding_idx)
    return Lookup(module(ids.long()).expand(ids.shape[0], -1))  # Stock would broadcast a single row.
