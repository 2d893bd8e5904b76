"""The launcher of csrc/cpu/prepared_layers.h, whose structures these follow."""

import copy
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlmfast.kernels.cpu_backend import calls
from mlmfast.kernels.cpu_backend.prepared_weights import PreparedWeight
from mlmfast.kernels.interface import Norm, Rotation
from mlmfast.kernels.memory import empty
from mlmfast.kernels.packing import Packed

_MOST_WORK_IN_A_CALL = 2**35  # multiply-adds: about half a second on two cores


class PreparedAttention(NamedTuple):
    qkv: PreparedWeight
    out: PreparedWeight
    norm: Norm | None
    heads: int
    key_heads: int
    head_dim: int
    scale: float
    window: int | None
    rotation: int | None
    has_bias: bool
    bucket_keys: Tensor | None
    bucket_queries: Tensor | None


class PreparedFeedForward(NamedTuple):
    up: PreparedWeight
    down: PreparedWeight
    norm: Norm
    function: str
    gated: bool


class PreparedLayer(NamedTuple):
    attention: PreparedAttention
    feed_forward: PreparedFeedForward
    norm_first: bool


class PreparedLayers:
    """Several threads may run them at once. Each has a workspace of its own, which it keeps for its next call."""

    def __init__(self, layers: Sequence[PreparedLayer]) -> None:
        self._layers = layers  # The native object holds only their addresses.
        width = layers[0].attention.qkv.depth
        self._native = calls.module().PreparedLayers([calls.described(layer) for layer in layers], width)
        self._of_thread = threading.local()

    def __reduce__(self) -> Any:
        """Copies: multiprocessing moves what it pickles into shared memory, away from the addresses held here."""
        return PreparedLayers, (copy.deepcopy(self._layers),)

    def __len__(self) -> int:
        return len(self._layers)

    def stretches(self, rows: int, longest: int) -> list[range]:
        """The depths of each native call. Python sees a signal only between calls, so none may take long."""
        attention, feed_forward, _ = self._layers[0]
        weights = (attention.qkv, attention.out, feed_forward.up, feed_forward.down)
        work = rows * (sum(own.depth * own.columns for own in weights) + 2 * longest * attention.out.depth)
        count = max(1, _MOST_WORK_IN_A_CALL // work)
        return [range(first, min(first + count, len(self))) for first in range(0, len(self), count)]

    def run(
        self,
        rows: Tensor,
        depths: range,
        packed: Packed,
        *,
        selected_only: bool,
        rotations: Sequence[Rotation],
        bias: Tensor | None,
        buckets: Tensor | None,
    ) -> Tensor:
        """`bias` and `buckets` have an entry for each distance. The result is in the dtype of `rows`."""
        reach = len(buckets) // 2 if buckets is not None else 0 if bias is None else bias.shape[1] // 2
        inputs: dict[str, Tensor | None] = {"input": rows, "cu_seqlens": packed.cu_seqlens}
        inputs |= {"key_counts": packed.key_counts, "bias": bias, "buckets": buckets}
        if selected_only:
            inputs |= {"kept_rows": packed.row_of_slot, "cu_kept": packed.cu_selected}
        output = empty(rows, (packed.row_of_slot.shape[0], rows.shape[1]) if selected_only else rows.shape)
        rotations = [Rotation(cos.contiguous(), sin.contiguous()) for cos, sin in rotations]
        workspace = self._workspace(rows, self._native.workspace_floats(rows.shape[0], reach))
        calls.run(
            "prepared_layers",
            inputs,
            {"output": output, "workspace": workspace},
            layers=self._native,
            first_layer=depths.start,
            end_layer=depths.stop,
            rotations=[calls.described(rotation) for rotation in rotations],
            reach=reach,
        )
        return output

    def _workspace(self, like: Tensor, floats: int) -> Tensor:
        kept = getattr(self._of_thread, "workspace", None)
        if kept is None or kept.shape[0] < floats:
            kept = self._of_thread.workspace = None  # freed before the next is made
            kept = self._of_thread.workspace = empty(like, [floats], torch.float32)
        return kept[:floats]
