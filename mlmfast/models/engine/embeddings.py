"""From a packed batch to the rows that the layers start with."""

from typing import Any

import torch
from torch import Tensor

from mlmfast.models.engine.batch import Batch, SharedTable
from mlmfast.models.engine.family import EmbeddingParts, Stock, family_of
from mlmfast.models.engine.layer import dropout_at
from mlmfast.models.engine.plain import runs_alone
from mlmfast.models.engine.submodules import lookup_of, norm_of, project, working_dtype
from mlmfast.ops.backend import compute_dtype
from mlmfast.ops.embeddings import Embedded, Lookup, embeddings, look_up
from mlmfast.ops.passes.layer_norm import copy_dtype
from mlmfast.ops.passes.runner import Rows


def embed(base: Stock, batch: Batch) -> Rows:
    """Through the embeddings module's own call where anything waits for it there, as FSDP and checkpointing do."""
    family = family_of(base)
    if family.embeddings_class is None or runs_alone(base.embeddings):
        return embedded_rows(family.embeddings_of(base), batch)
    return Rows(base.embeddings(packed_batch=batch))


def forward(self: Stock, *args: Any, packed_batch: Batch | None = None, **kwargs: Any) -> Tensor:
    if packed_batch is None:
        return self._stock_class.forward(self, *args, **kwargs)
    return embedded_rows(family_of(self).embedding_parts(self), packed_batch).values


def embedded_rows(parts: EmbeddingParts, batch: Batch) -> Rows:
    rows = _rows(parts, batch)
    is_bypassed = parts.only_for_ids and batch.inputs_embeds is not None
    if parts.zeroes_masked and batch.has_fillers and not is_bypassed:
        return Rows(rows.values * batch.is_key()[:, None])
    return rows


def _rows(parts: EmbeddingParts, batch: Batch) -> Rows:
    given, packed, kernels = batch.inputs_embeds, batch.packed, batch.backend
    if given is None:
        words = lookup_of(parts.words, packed.packed_ids)
    else:  # The model's kernels may not take float64.
        words = Lookup(batch.pack(given.to(batch.parameter_dtype) if given.dtype == torch.float64 else given))
    norm = None if parts.norm is None else norm_of(parts.norm)
    dtype = batch.stream_dtype(words.table.dtype if norm is None else working_dtype(norm.gain, parts.words))
    if given is not None and parts.only_for_ids:
        return Rows(words.table.to(dtype))

    def rows_of(embedded: Embedded) -> Tensor:
        if embedded.shared_table is not None and batch.word_table is None:  # The words come first.
            batch.word_table = SharedTable(words.table, embedded.shared_table)
        return embedded.rows

    others = (parts.types, packed.packed_types), (parts.positions, packed.packed_positions)
    lookups = [words, *(lookup_of(module, ids) for module, ids in others if module is not None)]
    if parts.reweigh is not None:
        lookups[0] = Lookup(parts.reweigh(batch, rows_of(look_up(kernels, words, dtype))))
    if norm is None or parts.before_norm is not None:
        total = rows_of(look_up(kernels, lookups[0], dtype))
        for lookup in lookups[1:]:
            total = total + look_up(kernels, lookup, dtype).rows
        if norm is None:
            return Rows(total)
        total = project(kernels, parts.before_norm, total)
        lookups, dtype = [Lookup(total)], batch.stream_dtype(total.dtype)
    for table, _, _ in lookups:
        if table.shape[1:] != norm.gain.shape:
            raise ValueError(f"an embedding table has shape {list(table.shape)}, but the width is {len(norm.gain)}")
    dropout, narrow = (
        dropout_at(batch.seed, 0, parts.dropout_rate),
        copy_dtype(dtype, compute_dtype(batch.device, dtype)),
    )
    embedded = embeddings(kernels, lookups, norm, dropout, dtype, copy_dtype=narrow)
    return Rows(rows_of(embedded), embedded.copy)
