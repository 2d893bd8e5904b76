"""A prepared model on a card, where a small batch would wait for Python: it is rounded up, and a graph replays it."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from mlmfast.graphs import Graphs, rounded_length, rounded_rows
from mlmfast.kernels import native
from mlmfast.models.engine.family import Stock
from mlmfast.models.owned.model import PackedTexts
from mlmfast.models.owned.packed import PackedModel
from mlmfast.models.owned.prepared_layers import PreparedLayers
from mlmfast.ops.backend import autocast_dtype

_MOST_ROWS = 4096  # A larger batch keeps a card busy while Python queues it, and spare rows would only add to that.


def can_replay_graphs(prepared: PreparedLayers) -> bool:
    """Only if packing and attention never wait for the device."""
    device = prepared.traits.device
    return device.type == "cuda" and native.asserts_on(device) and prepared.traits.backend.NAME == "triton"


class GraphedModel(PackedModel):
    def __init__(self, module: Stock, prepared: PreparedLayers) -> None:
        super().__init__(module, prepared)
        self._graphs = Graphs(self.device)

    def layer_rows(self, texts: PackedTexts, layers: Sequence[int]) -> list[Tensor]:
        compute = super().layer_rows
        states = self._replayed(tuple(layers), lambda rounded: compute(rounded, layers), texts)
        return [rows[: texts.input_ids.shape[1]] for rows in states]

    def mean_rows(self, texts: PackedTexts) -> Tensor:
        compute = super().mean_rows
        (rows,) = self._replayed("means", lambda rounded: [compute(rounded)], texts)
        return rows[: texts.number]

    def first_rows(self, texts: PackedTexts) -> Tensor:
        compute = super().first_rows
        (rows,) = self._replayed("first rows", lambda rounded: [compute(rounded)], texts)
        return rows[: texts.number]

    def task_logits(self, texts: PackedTexts, by_token: bool) -> Tensor:
        compute = super().task_logits
        (logits,) = self._replayed(("logits", by_token), lambda rounded: [compute(rounded, by_token)], texts)
        return logits[: texts.input_ids.shape[1] if by_token else texts.number]

    def _replayed(
        self, name: Hashable, compute: Callable[[PackedTexts], list[Tensor]], texts: PackedTexts
    ) -> list[Tensor]:
        if texts.input_ids.shape[1] > _MOST_ROWS:
            return compute(texts)
        longest = rounded_length(texts.longest)

        def work(inputs: Sequence[Tensor]) -> list[Tensor]:
            boundaries, ids, *types = inputs
            return compute(PackedTexts(ids, types[0] if types else None, boundaries, longest))

        choices = (name, longest, autocast_dtype(self.device), torch.backends.cuda.matmul.fp32_precision)
        # What a capture makes in inference mode, torch's generator among it, could not be used outside that mode.
        with torch.inference_mode(False), torch.no_grad():
            return self._graphs.run(choices, work, _rounded_up(texts))


def _rounded_up(texts: PackedTexts) -> list[Tensor]:
    """The boundaries, the ids and any token types, with spare tokens, and with empty texts up to a power of four."""
    tokens, slots = texts.input_ids.shape[1], 1
    while slots < texts.number:
        slots *= 4
    boundaries = torch.cat([texts.boundaries, texts.boundaries[-1:].expand(slots - texts.number)])
    by_token = [ids for ids in (texts.input_ids, texts.token_type_ids) if ids is not None]
    return [boundaries, *(torch.nn.functional.pad(ids, (0, rounded_rows(tokens) - tokens)) for ids in by_token)]
