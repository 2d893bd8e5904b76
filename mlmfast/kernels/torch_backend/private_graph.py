"""Autograd inside a kernel: a graph of its own, which the caller's modes and hooks do not reach."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from mlmfast.kernels.interface import Distances, Heads
from mlmfast.kernels.torch_backend.precision import widened


@contextmanager
def recording(heads: Heads, distances: Distances) -> Iterator[tuple[Heads, Distances]]:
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


def _leaf(tensor: Tensor) -> Tensor:
    return (tensor.clone() if tensor.is_inference() else tensor.detach()).requires_grad_()


def gradients(output: Tensor, heads: Heads, tables: Distances, grad_output: Tensor) -> tuple[Heads, Distances]:
    """Of the leaves that `recording` gave."""
    leaves = [*heads, *(table for table in tables if table is not None)]
    if output.requires_grad:
        found = iter(torch.autograd.grad(output, leaves, grad_output, materialize_grads=True))
    else:  # There are no sequences.
        found = map(torch.zeros_like, leaves)
    grad_heads = Heads(next(found), next(found), next(found))
    return grad_heads, Distances._make(None if table is None else next(found) for table in tables)
