"""Attention through torch's own kernels. The backward pass runs the forward pass again, under autograd."""

import torch
from torch import Tensor

from mlmfast.kernels.head_layout import empty_gradients, named_gradients
from mlmfast.kernels.interface import Attended, AttentionGradients, Distances, Dropout, Heads, Sequences
from mlmfast.kernels.opaque import has_data, opaque
from mlmfast.kernels.torch_backend import grouped_attention, private_graph, rectangles
from mlmfast.kernels.torch_backend.dropout import masks_of
from mlmfast.kernels.torch_backend.precision import wide_dtype, widened, without_autocast


def pads(heads: Heads) -> bool:
    """On the CPU, padding costs more than a call for each length. Elsewhere, so many calls do."""
    return not heads.q.is_cpu and heads.q.shape[0] > 0 and heads.k.shape[0] > 0


def _is_captured(tensor: Tensor) -> bool:
    """A CUDA graph cannot read the lengths, and is replayed on others."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _attend_at_once(heads: Heads, sequences: Sequences, scale: float, distances: Distances, dropout: Dropout) -> Tensor:
    heads = rectangles.with_own_keys(heads)
    if not pads(heads):
        return rectangles.by_length(heads, sequences, scale, masks_of(dropout, heads.q), distances)
    if dropout.seed is not None:
        raise RuntimeError("a CUDA graph cannot capture dropout on the torch backend, whose seed is on the host")
    return rectangles.padded(heads, sequences, scale, 0.0, distances)


@opaque
@without_autocast
def attention(heads: Heads, *, sequences: Sequences, scale: float, distances: Distances, dropout: Dropout) -> Attended:
    """The log-sum-exp is left at zero, since this backend's backward pass does not read it."""
    q = heads.q
    if not has_data(q):
        output = q.new_empty(q.shape)
    elif pads(heads) and not _is_captured(q):
        output = grouped_attention.attention(heads, sequences, scale, distances, dropout)
    else:
        output = _attend_at_once(heads, sequences, scale, distances, dropout)
    return Attended(output.contiguous(), q.new_zeros((q.shape[1], q.shape[0]), dtype=wide_dtype(q)))


@opaque
@without_autocast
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
    if not has_data(grad_output):
        like_tables = (None if table is None else torch.empty_like(widened(table)) for table in distances)
        return named_gradients(matrices, Distances._make(like_tables))
    if pads(heads) and not _is_captured(grad_output):
        grad_tables = grouped_attention.attention_backward(
            grad_output, grad_heads, heads, sequences, scale, distances, dropout
        )
        return named_gradients(matrices, grad_tables)
    with private_graph.recording(heads, distances) as (leaves, tables):
        output = _attend_at_once(leaves, sequences, scale, tables, dropout)
        gradients, grad_tables = private_graph.gradients(output, leaves, tables, grad_output)
    for target, gradient in zip(grad_heads, gradients, strict=True):
        target.copy_(gradient)
    return named_gradients(matrices, grad_tables)
