"""Choosing a backend and a compute dtype. A backend is a module, which mypy holds to `Kernels` here."""

import os
from importlib.util import find_spec

import torch

from mlmfast.kernels import cpu_backend, torch_backend
from mlmfast.kernels.interface import Kernels
from mlmfast.kernels.native import is_ampere_or_newer

_HAS_TRITON = find_spec("triton") is not None


def backend_name(device: torch.device, dtype: torch.dtype) -> str:
    """`triton` for cards from sm_80 on, `cpu` for the processor, and `torch` for everything else and for float64.

    MLMFAST_BACKEND overrides that.
    """
    forced = os.environ.get("MLMFAST_BACKEND", "")
    if forced not in ("", "cpu", "torch", "triton"):
        raise ValueError(f"MLMFAST_BACKEND is {forced!r}, but must be 'triton', 'cpu' or 'torch'")
    if forced in ("cpu", "triton") and dtype == torch.float64:
        raise TypeError(f"MLMFAST_BACKEND is {forced!r}, which takes float32, float16 and bfloat16, but not float64")
    if forced:
        return forced
    if dtype == torch.float64:
        return "torch"
    if device.type == "cpu":
        return "cpu"
    on_card = device.type == "meta" or (device.type == "cuda" and is_ampere_or_newer(device))
    return "triton" if on_card and _HAS_TRITON else "torch"


def load_backend(name: str, device: torch.device) -> Kernels:
    if name == "torch":
        return torch_backend
    if name == "cpu":
        if device.type not in ("cpu", "meta"):
            raise RuntimeError(f"MLMFAST_BACKEND is 'cpu', but the tensors are on {device}")
        return cpu_backend  # type: ignore[return-value]  # mypy sees only the names in its `__all__`.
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
