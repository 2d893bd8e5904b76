"""The tools that must see torch's own ops: `torch.jit.trace`, `torch.export` and `torch.func`."""

import warnings

import torch


def is_traced() -> bool:
    """They would record a kernel's empty result and not the kernel, or hand it tensors that have no address."""
    return torch.jit.is_tracing() or _is_exporting() or torch._C._are_functorch_transforms_active()


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """Traced directly by torch 2.11, the call says yes under torch.compile too."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result  # So it runs while a graph is traced, and does not split the graph.
def warn_of_plain_ops(name: str) -> None:
    warnings.warn(f"mlmfast: {name} runs as torch's own ops, because it is being traced or transformed", stacklevel=3)
