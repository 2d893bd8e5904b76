"""The launchers of csrc/cpu/attention_forward.h and csrc/cpu/attention_backward.h."""

from typing import Any

import torch
from torch import Tensor

from mlmfast.kernels.cpu_backend import calls
from mlmfast.kernels.cpu_backend.rows import column_sum
from mlmfast.kernels.head_layout import empty_gradients, empty_output, named_gradients
from mlmfast.kernels.interface import Attended, AttentionGradients, Distances, Dropout, Heads, Sequences
from mlmfast.kernels.memory import empty
from mlmfast.kernels.opaque import opaque
from mlmfast.recording.counts import larger, smaller

# Each group of sequences has its own sums for the distances' gradients. With 12 heads, this keeps 96 threads busy.
_MOST_GROUPS = 8


def _matrices(tensors: Heads | Distances, prefix: str = "") -> dict[str, Tensor | None]:
    """The kernels take a token's heads side by side, as one row."""
    return {prefix + name: None if tensor is None else tensor.flatten(1) for name, tensor in tensors._asdict().items()}


def _inputs(heads: Heads, sequences: Sequences, distances: Distances) -> dict[str, Tensor | None]:
    boundaries = {"cu_seqlens_q": sequences.cu_seqlens_q, "cu_seqlens_k": sequences.cu_seqlens_k}
    return _matrices(heads) | _matrices(distances) | boundaries | {"seqused_k": sequences.seqused_k}


def _sizes(heads: Heads, sequences: Sequences, distances: Distances) -> dict[str, Any]:
    _, query_heads, head_dim = heads.q.shape
    of_heads = {"heads": query_heads, "key_heads": heads.k.shape[1], "head_dim": head_dim}
    return of_heads | {"window": sequences.window, "reach": distances.reach}


def _by_name(attended: Attended) -> dict[str, Tensor | None]:
    return {"output": attended.output.flatten(1), "log_sum_exp": attended.log_sum_exp.flatten(0)}


@opaque
def attention(heads: Heads, *, sequences: Sequences, scale: float, distances: Distances, dropout: Dropout) -> Attended:
    queries, query_heads, _ = heads.q.shape
    attended = Attended(empty_output(heads.q), empty(heads.q, (query_heads, queries), torch.float32))
    calls.run(
        "attention",
        _inputs(heads, sequences, distances),
        _by_name(attended),
        scale=scale,
        dropout=dropout,
        **_sizes(heads, sequences, distances),
    )
    return attended


@opaque
def attention_backward(
    grad_output: Tensor,
    *,
    heads: Heads,
    attended: Attended,
    sequences: Sequences,
    scale: float,
    distances: Distances,
    dropout: Dropout,
    products: int,
) -> AttentionGradients:
    matrices, grad_heads = empty_gradients(heads, products)
    sequence_count = sequences.number
    groups = larger(smaller(sequence_count, _MOST_GROUPS), 1) if distances.reach else sequence_count + 1
    partial_sums = Distances._make(
        None if table is None else empty(table, (groups * table.shape[0], *table.shape[1:]), torch.float32)
        for table in distances
    )
    calls.run(
        "attention_backward",
        _inputs(heads, sequences, distances) | _by_name(attended) | {"grad_output": grad_output.flatten(1)},
        _matrices(grad_heads, "grad_") | _matrices(partial_sums, "grad_"),
        scale=scale,
        dropout=dropout,
        groups=groups,
        **_sizes(heads, sequences, distances),
    )
    grad_distances = Distances._make(
        None if sums is None or table is None else column_sum(sums.view(groups, table.numel())).view(table.shape)
        for sums, table in zip(partial_sums, distances, strict=True)
    )
    return named_gradients(matrices, grad_distances)
