"""A layer's terms for each distance, from the table that all layers share."""

import torch
from torch import Tensor, nn

from mlmfast.kernels.interface import NO_DISTANCES, Distances, Kernels
from mlmfast.models.engine.blocks import AttentionBlock, Disentangled, Positions, RelativeBias
from mlmfast.models.engine.submodules import project
from mlmfast.ops.embeddings import Lookup, look_up
from mlmfast.ops.passes.runner import present


def distances_of(kernels: Kernels, block: AttentionBlock, positions: Positions, dtype: torch.dtype) -> Distances:
    """`dtype` is the products'."""
    if isinstance(block.positions, RelativeBias):
        return Distances(bias=positions.table)
    if not isinstance(block.positions, Disentangled):
        return NO_DISTANCES
    table, buckets = block.positions.dropout(positions.table), present(positions.buckets)
    # A short batch has fewer distances than the table has buckets. The products take whichever are fewer.
    expands_first = len(buckets) < len(table)
    if expands_first:
        table = look_up(kernels, Lookup(table, buckets), table.dtype).rows

    def by_distance(linear: nn.Module | None) -> Tensor | None:
        if linear is None:
            return None
        rows = look_up(kernels, Lookup(project(kernels, linear, table), None if expands_first else buckets), dtype).rows
        return rows.unflatten(1, (-1, block.head_dim))

    return Distances(keys=by_distance(block.positions.to_keys), queries=by_distance(block.positions.to_queries))
