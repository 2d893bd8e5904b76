"""Choosing a backend and a compute dtype. A backend is a module, which mypy holds to `Kernels` here."""

import functools
import os
import warnings

import torch

from mlmfast.errors import UsageError
from mlmfast.kernels import cpu_backend, torch_backend
from mlmfast.kernels.cpu_backend.calls import instruction_set
from mlmfast.kernels.interface import Kernels
from mlmfast.kernels.native import is_ampere_or_newer
from mlmfast.ops.triton_support import triton_obstacle


def backend_name(device: torch.device, dtype: torch.dtype) -> str:
    """`cpu` for processors, `triton` for cards from sm_80 on, and `torch` for everything else and for float64.

    Such a card gets `torch` too, with a warning, where Triton cannot run. MLMFAST_BACKEND overrules the choice.
    """
    forced = os.environ.get("MLMFAST_BACKEND", "")
    if forced not in ("", "cpu", "torch", "triton"):
        raise UsageError(f"MLMFAST_BACKEND is {forced!r}, but must be 'triton', 'cpu' or 'torch'")
    if dtype == torch.float64:
        if forced in ("cpu", "triton"):
            raise TypeError(
                f"MLMFAST_BACKEND is {forced!r}, which takes float32, float16 and bfloat16, but not float64"
            )
        return "torch"
    if forced == "triton":
        if obstacle := _obstacle_on(str(device)):
            raise UsageError(f"MLMFAST_BACKEND is 'triton', which cannot be used because {obstacle}")
        return "triton"
    if forced:
        return forced
    if device.type == "cpu":
        return "cpu"
    return _usual_backend(str(device))


@torch.compiler.assume_constant_result  # These two run while a graph is traced, and do not split the graph.
def _obstacle_on(device: str) -> str | None:
    return triton_obstacle(torch.device(device))


@torch.compiler.assume_constant_result
def _usual_backend(name: str) -> str:
    device = torch.device(name)
    if device.type == "meta":
        return "torch" if triton_obstacle(device) else "triton"
    if device.type != "cuda" or not is_ampere_or_newer(device):
        return "torch"
    if obstacle := triton_obstacle(device):
        _warn_once(f"mlmfast: {name} runs the slower torch backend, because {obstacle}")
        return "torch"
    return "triton"


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def describe_backend(device: torch.device, dtype: torch.dtype) -> str:
    """For people: such as "the cpu backend (avx2 kernels)"."""
    name = backend_name(device, dtype)
    return f"the cpu backend ({instruction_set()} kernels)" if name == "cpu" else f"the {name} backend"


def load_backend(name: str, device: torch.device) -> Kernels:
    if name == "torch":
        return torch_backend
    if name == "cpu":
        if device.type not in ("cpu", "meta"):
            raise RuntimeError(f"MLMFAST_BACKEND is 'cpu', but the tensors are on {device}")
        return cpu_backend
    from mlmfast.kernels import triton_backend

    if device.type not in ("cuda", "meta") and not triton_backend.launch.INTERPRETED:
        raise RuntimeError(f"MLMFAST_BACKEND is 'triton' and the tensors are on {device}: set TRITON_INTERPRET=1 too")
    return triton_backend


def select_backend(device: torch.device, dtype: torch.dtype) -> Kernels:
    return load_backend(backend_name(device, dtype), device)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Meta tensors stand in for a card's, so they follow CUDA's setting."""
    kind = "cuda" if device.type == "meta" else device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def compute_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The dtype in which torch would multiply matrices of `dtype` here."""
    return dtype if dtype == torch.float64 else autocast_dtype(device) or dtype
