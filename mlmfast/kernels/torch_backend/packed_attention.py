"""Attention through torch's own kernels. The backward pass runs the forward pass again, under autograd."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from mlmfast.kernels.head_layout import empty_gradients, named_gradients
from mlmfast.kernels.interface import Attended, AttentionGradients, Distances, Dropout, Heads, Sequences
from mlmfast.kernels.opaque import has_data, opaque
from mlmfast.kernels.torch_backend import rectangles
from mlmfast.kernels.torch_backend.dropout import masks_of, replacing_default_generator
from mlmfast.kernels.torch_backend.precision import wide_dtype, widened, without_autocast


def pads(heads: Heads) -> bool:
    """On the CPU, padding costs more than a call for each length. Elsewhere, reading the lengths does."""
    return not heads.q.is_cpu and heads.q.shape[0] > 0 and heads.k.shape[0] > 0


def _attend(heads: Heads, sequences: Sequences, scale: float, distances: Distances, dropout: Dropout) -> Tensor:
    q, k, v = heads
    if k.shape[1] != q.shape[1]:
        sharing = q.shape[1] // k.shape[1]
        heads = Heads(q, k.repeat_interleave(sharing, dim=1), v.repeat_interleave(sharing, dim=1))
    masks = masks_of(dropout, q)
    if not pads(heads):
        return rectangles.by_length(heads, sequences, scale, masks, distances)
    if masks is None:
        return rectangles.padded(heads, sequences, scale, 0.0, distances)
    with replacing_default_generator(masks.generator):
        return rectangles.padded(heads, sequences, scale, masks.rate, distances)


def _leaf(tensor: Tensor) -> Tensor:
    return (tensor.clone() if tensor.is_inference() else tensor.detach()).requires_grad_()


@contextmanager
def _recording(heads: Heads, distances: Distances) -> Iterator[tuple[Heads, Distances]]:
    """The inputs as the leaves of a private graph, wherever the call comes from.

    Inside a custom op autograd is not only off but left out of dispatch. The hooks keep what this graph saves from any
    hooks of the caller's, such as those with which gradient checkpointing counts a layer's tensors.
    """
    with (
        torch.inference_mode(False),
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        tables = Distances._make(None if table is None else _leaf(widened(table)) for table in distances)
        yield Heads._make(map(_leaf, heads)), tables


@opaque
@without_autocast
def attention(heads: Heads, *, sequences: Sequences, scale: float, distances: Distances, dropout: Dropout) -> Attended:
    """The log-sum-exp is left at zero, since this backend's backward pass does not read it."""
    q = heads.q
    if not has_data(q):
        output = q.new_empty(q.shape)
    elif dropout.seed is not None and pads(heads):
        # torch chooses its kernel, and so its mask, by whether gradients are wanted. Both passes must choose alike.
        with _recording(heads, distances) as (leaves, tables):
            output = _attend(leaves, sequences, scale, tables, dropout).detach()
    else:
        output = _attend(heads, sequences, scale, distances, dropout)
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
    with _recording(heads, distances) as (leaves, tables):
        output = _attend(leaves, sequences, scale, tables, dropout)
        grad_q, grad_k, grad_v, bias, keys, queries = _gradients(output, [*leaves, *tables], grad_output)
    for target, gradient in zip(grad_heads, (grad_q, grad_k, grad_v), strict=True):
        assert gradient is not None
        target.copy_(gradient)
    return named_gradients(matrices, Distances(bias, keys, queries))


def _gradients(output: Tensor, leaves: list[Tensor | None], grad_output: Tensor) -> list[Tensor | None]:
    given = [leaf for leaf in leaves if leaf is not None]
    if output.requires_grad:
        gradients = iter(torch.autograd.grad(output, given, grad_output, materialize_grads=True))
    else:  # There are no sequences.
        gradients = map(torch.zeros_like, given)
    return [None if leaf is None else next(gradients) for leaf in leaves]
