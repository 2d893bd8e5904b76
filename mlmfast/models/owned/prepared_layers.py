"""The embeddings and all the layers of a model that is only run, as one program."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlmfast.kernels.interface import Distances, Norm
from mlmfast.models.engine.batch import Batch
from mlmfast.models.engine.blocks import Layer
from mlmfast.models.engine.family import Stock, family_of
from mlmfast.models.engine.layer_loop import LayerInputs, LayerToRun, Place, choices_for, layers_in_turn
from mlmfast.models.engine.stack import first_inputs
from mlmfast.models.engine.submodules import is_plain_table, norm_of
from mlmfast.models.engine.survey import Survey
from mlmfast.models.engine.traits import traits_of
from mlmfast.ops.passes.embedding_tables import embed_for_inference
from mlmfast.ops.passes.layer_norm import normalize
from mlmfast.ops.passes.rows import RowMap, gather, mean_of_each
from mlmfast.ops.passes.runner import Rows, Runner, Tensors, present
from mlmfast.ops.programs.native import Workspaces
from mlmfast.ops.programs.replays import Operands, Replays, Setting


class PreparedLayer(NamedTuple):
    blocks: Layer  # whose linear modules have their weights as the products read them
    bucket_keys: Tensor | None  # DeBERTa's, [buckets, width]
    bucket_queries: Tensor | None


class _Tables(NamedTuple):
    """Of embeddings that are one kernel."""

    by_kind: list[Tensor | None]  # words, types and positions
    norm: Norm


class PreparedLayers:
    """Several threads may run them at once. Whatever the products' dtype, the stream is fp32."""

    def __init__(self, base: Stock, layers: Sequence[PreparedLayer], dtype: torch.dtype, is_laid_out: bool) -> None:
        """`dtype` is that of the rows which the products read."""
        traits = traits_of(base)._replace(survey=Survey(None, [], []))
        # Our own product takes any number of rows as it comes.
        self.traits = traits._replace(takes_spare_rows=False) if is_laid_out else traits
        self._base, self._layers, self._family = base, layers, family_of(base)
        self._dtype, self._is_laid_out = dtype, is_laid_out
        self._tables, self._replays = _tables_of(base), Replays(Workspaces())
        final_norm = self._family.final_norm(base)
        self._final_norm = None if final_norm is None else norm_of(copy.deepcopy(final_norm))

    def __reduce__(self) -> Any:
        """Copies of the layers: multiprocessing moves what it pickles, and the programs here hold their addresses."""
        return PreparedLayers, (self._base, copy.deepcopy(self._layers), self._dtype, self._is_laid_out)

    def run(
        self, batch: Batch, states: Sequence[int], selected_only: bool = False, as_means: bool = False
    ) -> list[Tensor]:
        """The rows of these `hidden_states`, or their means by sequence.

        With `selected_only`, the last state has the selected rows alone.
        """
        packed, place = batch.packed, Place(0, selected_only)
        if self._tables is None:
            like_the_stream = first_inputs(self._base, batch).values.float()
            first: Tensors = (like_the_stream, None, None)
        else:
            like_the_stream = self._tables.norm.gain
            first = (packed.packed_ids, packed.packed_types, packed.packed_positions)
        # The positions read only its dtype and its device.
        positions = self._family.positions(self._base, batch, like_the_stream)
        inputs = LayerInputs.of(batch, positions, place)

        def on_operands(run: Runner, by_rows: Tensors, fixed: Tensors) -> Tensors:
            bias, buckets, *tables = fixed
            stream = self._embedded(run, by_rows[: len(first)], tables)
            given = inputs.like(by_rows[len(first) :])
            found = self._states(run, stream, given, bias, buckets, batch, place, states)
            return [mean_of_each(run, rows, given.cu_seqlens) for rows in found] if as_means else found

        bias = positions.table if positions.buckets is None else None
        results = self._replays.run(
            on_operands,
            (choices_for(batch, place, self.traits.layers.windows), tuple(states), as_means),
            Setting(batch.backend, self._dtype, is_native=self._is_laid_out),
            Operands(
                (*first, *inputs.flat()),
                (bias, positions.buckets, *(() if self._tables is None else self._tables.by_kind)),
            ),
        )
        return [present(rows) for rows in results]

    def _embedded(self, run: Runner, first: Tensors, tables: Tensors) -> Rows:
        """From the three kinds of ids, or from rows that are embedded already."""
        if self._tables is None:
            return Rows(present(first[0]))
        lookups = [(table, ids) for table, ids in zip(tables, first, strict=True) if table is not None]
        return embed_for_inference(run, [table for table, _ in lookups], [ids for _, ids in lookups], self._tables.norm)

    def _states(
        self,
        run: Runner,
        stream: Rows,
        inputs: LayerInputs,
        bias: Tensor | None,
        buckets: Tensor | None,
        batch: Batch,
        place: Place,
        states: Sequence[int],
    ) -> list[Tensor]:
        layers = [LayerToRun(own.blocks, self._dtype, partial(_distances, own, bias, buckets)) for own in self._layers]
        numbers = [state % (len(layers) + 1) for state in states]
        found = layers_in_turn(run, layers, stream, inputs, None, batch, place, numbers)
        rows = {number: own.values for number, own in found.items()}
        if self._final_norm is not None:
            rows[len(layers)] = normalize(run, rows[len(layers)], self._final_norm, torch.float32)
        return [rows[number] for number in numbers]


def _tables_of(base: Stock) -> _Tables | None:
    family = family_of(base)
    parts = family.embeddings_of(base)
    if parts.norm is None or parts.reweigh or parts.before_norm or family.widening(base) is not None:
        return None
    modules: list[Any] = [parts.words, parts.types, parts.positions]
    if not all(module is None or is_plain_table(module) for module in modules):
        return None
    return _Tables(
        [None if module is None else module.weight for module in modules], norm_of(copy.deepcopy(parts.norm))
    )


def _distances(layer: PreparedLayer, bias: Tensor | None, buckets: Tensor | None, run: Runner) -> Distances:
    def by_distance(by_bucket: Tensor | None) -> Tensor | None:
        if by_bucket is None or buckets is None:
            return None
        rows = gather(run, by_bucket, RowMap(buckets, buckets), run.dtype)  # Only a gradient would read the inverse.
        head_dim = layer.blocks.attention.head_dim
        return rows.view(rows.shape[0], rows.shape[1] // head_dim, head_dim)

    return Distances(bias, by_distance(layer.bucket_keys), by_distance(layer.bucket_queries))
