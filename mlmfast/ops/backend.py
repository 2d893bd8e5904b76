"""Choosing a backend and a compute dtype. A backend is a module, which mypy holds to `Kernels` here."""

import os
from importlib.util import find_spec

import torch

from mlmfast.errors import UsageError
from mlmfast.kernels import cpu_backend, torch_backend
from mlmfast.kernels.cpu_backend.calls import instruction_set
from mlmfast.kernels.interface import Kernels
from mlmfast.kernels.native import is_ampere_or_newer

_HAS_TRITON = find_spec("triton") is not None


def backend_name(device: torch.device, dtype: torch.dtype) -> str:
    """`cpu` for processors, `triton` for cards from sm_80 on, and `torch` for everything else and for float64.

    MLMFAST_BACKEND overrules that.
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
    if forced:
        return forced
    if device.type == "cpu":
        return "cpu"
    on_card = device.type == "meta" or (device.type == "cuda" and is_ampere_or_newer(device))
    return "triton" if on_card and _HAS_TRITON else "torch"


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
