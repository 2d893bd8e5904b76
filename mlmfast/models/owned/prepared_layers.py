"""All the layers of a model that is only run, as one program."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mlmfast.kernels.interface import Distances, Rotation
from mlmfast.models.engine.batch import Batch
from mlmfast.models.engine.blocks import Layer, Rotary
from mlmfast.models.engine.family import Stock, family_of
from mlmfast.models.engine.layer import Context, layer
from mlmfast.models.engine.layout import Layout
from mlmfast.models.engine.planning import LayerFacts
from mlmfast.models.engine.stack import first_inputs
from mlmfast.models.engine.submodules import norm_of
from mlmfast.ops.passes.layer_norm import normalize
from mlmfast.ops.passes.rows import RowMap, gather
from mlmfast.ops.passes.runner import Rows, Runner, Tensors, present
from mlmfast.ops.programs.native import Workspaces
from mlmfast.ops.programs.replays import Operands, Replays, Setting


class PreparedLayer(NamedTuple):
    blocks: Layer  # whose linear modules have their weights as the products read them
    bucket_keys: Tensor | None  # DeBERTa's, [buckets, width]
    bucket_queries: Tensor | None


class PreparedLayers:
    """Several threads may run them at once. Whatever the products' dtype, the stream is fp32."""

    def __init__(self, layers: Sequence[PreparedLayer], facts: LayerFacts, dtype: torch.dtype, is_native: bool) -> None:
        """`dtype` is that of the rows which the products read."""
        self.facts, self._layers, self._dtype, self._is_native = facts, layers, dtype, is_native
        self._windows = sorted({own.blocks.attention.window for own in layers} - {None})  # type: ignore[type-var]
        self._replays = Replays(Workspaces())

    def run(self, base: Stock, batch: Batch, states: Sequence[int], selected_only: bool) -> list[Tensor]:
        """The rows of these `hidden_states`. With `selected_only`, the last has the selected rows alone."""
        family, embedded = family_of(base), first_inputs(base, batch).values.float()
        positions = family.positions(base, batch, embedded)
        names = list(positions.rotations)
        tables = [table for name in names for table in positions.rotations[name]]

        def on_operands(run: Runner, by_rows: Tensors, fixed: Tensors) -> Tensors:
            rows, *others = by_rows
            layout, cosines, sines = Layout._make(others[len(tables) :]), others[: len(tables) : 2], others[1::2]
            rotations = {name: Rotation._make(pair) for name, *pair in zip(names, cosines, sines, strict=False)}
            found = self._states(run, batch, layout, rotations, Rows(present(rows)), *fixed)
            if (final_norm := family.final_norm(base)) is not None:
                found[-1] = normalize(run, found[-1], norm_of(final_norm), torch.float32)
            return [found[place] for place in states]

        bias = positions.table if positions.buckets is None else None
        operands = Operands((embedded, *tables, *Layout.of(batch, selected_only)), (bias, positions.buckets))
        key = (tuple(states), tuple(map(batch.is_cut_by, self._windows)), batch.backend.variant(batch.longest))
        setting = Setting(batch.backend, self._dtype, self._is_native)
        with torch.no_grad():
            return list(map(present, self._replays.run(on_operands, key, setting, operands)))

    def _states(
        self,
        run: Runner,
        batch: Batch,
        layout: Layout,
        rotations: dict[str, Rotation],
        stream: Rows,
        bias: Tensor | None,
        buckets: Tensor | None,
    ) -> list[Tensor]:
        states = [stream.values]
        for depth, (blocks, *by_bucket) in enumerate(self._layers):
            attention = blocks.attention
            keys, queries = (_by_distance(run, table, buckets, attention.head_dim) for table in by_bucket)
            context = Context(
                sequences=layout.sequences(batch, attention.window),
                selection=layout.selection(batch) if depth == len(self._layers) - 1 else None,
                rotation=rotations[attention.positions.table] if isinstance(attention.positions, Rotary) else None,
                distances=Distances(bias, keys, queries),
                seed=None,
                depth=depth,
                stream_dtype=torch.float32,
            )
            stream = layer(run, blocks, stream, context)
            states.append(stream.values)
        if not self._layers and (selection := layout.selection(batch)) is not None:
            states[-1] = gather(run, stream.values, selection.rows)
        return states


def _by_distance(run: Runner, by_bucket: Tensor | None, buckets: Tensor | None, head_dim: int) -> Tensor | None:
    if by_bucket is None or buckets is None:
        return None
    # Only a gradient would read the inverse.
    rows = gather(run, by_bucket, RowMap(buckets, inverse=buckets), run.dtype)
    return rows.view(rows.shape[0], rows.shape[1] // head_dim, head_dim)
