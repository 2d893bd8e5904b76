"""Attention through torch's own kernels. The backward pass runs the forward pass again, under autograd."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from mlmfast.kernels.interface import Attended, Dropout, Heads, Sequences
from mlmfast.kernels.opaque import has_data, opaque
from mlmfast.kernels.torch_backend import rectangles
from mlmfast.kernels.torch_backend.dropout import masks_of, replacing_default_generator
from mlmfast.kernels.torch_backend.precision import wide_dtype, without_autocast


def pads(heads: Heads) -> bool:
    """On the CPU, padding costs more than a call for each length. Elsewhere, reading the lengths does."""
    return not heads.q.is_cpu and heads.q.shape[0] > 0 and heads.k.shape[0] > 0


def _attend(heads: Heads, sequences: Sequences, scale: float, dropout: Dropout) -> Tensor:
    masks = masks_of(dropout, heads.q)
    if not pads(heads):
        return rectangles.by_length(heads, sequences, scale, masks)
    if masks is None:
        return rectangles.padded(heads, sequences, scale, 0.0)
    with replacing_default_generator(masks.generator):
        return rectangles.padded(heads, sequences, scale, masks.rate)


@contextmanager
def _recording(heads: Heads) -> Iterator[Heads]:
    """The heads as the leaves of a private graph, wherever the call comes from.

    Inside a custom op autograd is not only off but left out of dispatch. The hooks keep what this graph saves from any
    hooks of the caller's, such as those with which gradient checkpointing counts a layer's tensors.
    """
    with (
        torch.inference_mode(False),
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        yield Heads(*((part.clone() if part.is_inference() else part.detach()).requires_grad_() for part in heads))


@opaque
@without_autocast
def attention(heads: Heads, *, sequences: Sequences, scale: float, dropout: Dropout) -> Attended:
    """The log-sum-exp is left at zero, since this backend's backward pass does not read it."""
    q = heads.q
    if not has_data(q):
        output = q.new_empty(q.shape)
    elif dropout.seed is not None and pads(heads):
        # torch chooses its kernel, and so its mask, by whether gradients are wanted. Both passes must choose alike.
        with _recording(heads) as leaves:
            output = _attend(leaves, sequences, scale, dropout).detach()
    else:
        output = _attend(heads, sequences, scale, dropout)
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
    dropout: Dropout,
    joined: bool,
) -> list[Tensor]:
    if has_data(grad_output):
        with _recording(heads) as leaves:
            output = _attend(leaves, sequences, scale, dropout)
            grad_q, grad_k, grad_v = _gradients(output, leaves, grad_output)
    else:
        grad_q, grad_k, grad_v = heads
    products = [[grad_q, grad_k, grad_v]] if joined else [[grad_q], [grad_k, grad_v]]
    return [torch.stack(parts, dim=1) for parts in products]


def _gradients(output: Tensor, leaves: Heads, grad_output: Tensor) -> tuple[Tensor, ...]:
    if not output.requires_grad:  # There are no sequences.
        return tuple(torch.zeros_like(leaf) for leaf in leaves)
    return torch.autograd.grad(output, leaves, grad_output, materialize_grads=True)
