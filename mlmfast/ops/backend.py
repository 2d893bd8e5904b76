"""Choosing a backend and a compute dtype. A backend is a module; the two have the same functions."""

import os
from importlib.util import find_spec
from types import ModuleType

import torch

from mlmfast.kernels.native import is_ampere_or_newer
from mlmfast.ops import torch_backend

_HAS_TRITON = find_spec("triton") is not None


def backend_name(device: torch.device, dtype: torch.dtype) -> str:
    """`triton` for cards from sm_80 on, `torch` for everything else and for float64, or what MLMFAST_BACKEND says."""
    forced = os.environ.get("MLMFAST_BACKEND", "")
    if forced not in ("", "torch", "triton"):
        raise ValueError(f"MLMFAST_BACKEND is {forced!r}, but must be 'triton' or 'torch'")
    if forced == "triton" and dtype == torch.float64:
        raise TypeError("MLMFAST_BACKEND is 'triton', which takes float32, float16 and bfloat16, but not float64")
    if forced:
        return forced
    on_card = device.type == "meta" or (device.type == "cuda" and is_ampere_or_newer(device))
    return "triton" if on_card and _HAS_TRITON and dtype != torch.float64 else "torch"


def load_backend(name: str, device: torch.device) -> ModuleType:
    if name == "torch":
        return torch_backend
    from mlmfast.kernels.launch import INTERPRETED
    from mlmfast.ops import triton_backend

    if device.type not in ("cuda", "meta") and not INTERPRETED:
        raise RuntimeError(f"MLMFAST_BACKEND is 'triton' and the tensors are on {device}: set TRITON_INTERPRET=1 too")
    return triton_backend


def select_backend(device: torch.device, dtype: torch.dtype) -> ModuleType:
    return load_backend(backend_name(device, dtype), device)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Meta tensors stand in for a card's, so they follow CUDA's setting."""
    kind = "cuda" if device.type == "meta" else device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def compute_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The dtype in which torch would multiply matrices of `dtype` here."""
    return dtype if dtype == torch.float64 else autocast_dtype(device) or dtype
