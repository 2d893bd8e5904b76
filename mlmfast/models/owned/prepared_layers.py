"""All the layers of a model that is only run, as one program."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mlmfast.kernels.interface import Distances
from mlmfast.models.engine.batch import Batch
from mlmfast.models.engine.blocks import Layer
from mlmfast.models.engine.family import Stock, family_of
from mlmfast.models.engine.layer_loop import LayerInputs, LayerSetting, Place, choices_for, layers_in_turn
from mlmfast.models.engine.stack import first_inputs
from mlmfast.models.engine.submodules import norm_of
from mlmfast.models.engine.survey import Survey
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

    def __init__(self, layers: Sequence[PreparedLayer], survey: Survey, dtype: torch.dtype, is_native: bool) -> None:
        """`dtype` is that of the rows which the products read. `survey` has what planning asks, for good."""
        self.survey, self._layers, self._dtype, self._is_native = survey, layers, dtype, is_native
        windows = [own.blocks.attention.window for own in layers]
        self._windows = sorted({window for window in windows if window is not None})
        self._replays = Replays(Workspaces())

    def run(self, base: Stock, batch: Batch, states: Sequence[int], selected_only: bool) -> list[Tensor]:
        """The rows of these `hidden_states`. With `selected_only`, the last has the selected rows alone."""
        family, embedded, place = family_of(base), first_inputs(base, batch).values.float(), Place(0, selected_only)
        positions = family.positions(base, batch, embedded)
        inputs = LayerInputs.of(Rows(embedded), batch, positions, place)

        def on_operands(run: Runner, by_rows: Tensors, fixed: Tensors) -> Tensors:
            bias, buckets = fixed
            given, count = inputs.like(by_rows), len(self._layers)
            wanted = sorted({state % (count + 1) for state in states} - {0, count})
            layers = [
                LayerSetting(own.blocks, self._dtype, partial(_distances, own, bias, buckets)) for own in self._layers
            ]
            *earlier, last = layers_in_turn(run, layers, given, None, batch, place, lambda index: index + 1 in wanted)
            found = {0: given.stream.values} | {state: rows.values for state, rows in zip(wanted, earlier, strict=True)}
            final_norm, rows = family.final_norm(base), last.values
            found[count] = rows if final_norm is None else normalize(run, rows, norm_of(final_norm), torch.float32)
            return [found[state % (count + 1)] for state in states]

        bias = positions.table if positions.buckets is None else None
        results = self._replays.run(
            on_operands,
            (choices_for(batch, place, self._windows), tuple(states)),
            Setting(batch.backend, self._dtype, self._is_native),
            Operands(inputs.flat(), (bias, positions.buckets)),
        )
        return [present(rows) for rows in results]


def _distances(layer: PreparedLayer, bias: Tensor | None, buckets: Tensor | None, run: Runner) -> Distances:
    def by_distance(by_bucket: Tensor | None) -> Tensor | None:
        if by_bucket is None or buckets is None:
            return None
        rows = gather(run, by_bucket, RowMap(buckets, buckets), run.dtype)  # Only a gradient would read the inverse.
        head_dim = layer.blocks.attention.head_dim
        return rows.view(rows.shape[0], rows.shape[1] // head_dim, head_dim)

    return Distances(bias, by_distance(layer.bucket_keys), by_distance(layer.bucket_queries))
