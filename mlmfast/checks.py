"""Argument checks whose errors name the argument, the value and the limit. None reads a device."""

from collections.abc import Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

INDEX_DTYPES = (torch.int32, torch.int64)
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INT32_MAX = 2**31 - 1


def check_rate(name: str, value: float) -> None:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number from 0 to 1, not {value!r}")
    if not 0 <= value <= 1:
        raise ValueError(f"{name} is {value}, outside 0 to 1")


def check_integer(name: str, value: int, least: int = 0, most: int = INT32_MAX) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer from {least} to {most}, not {value!r}")
    if not least <= value <= most:
        raise ValueError(f"{name} is {value}, outside {least} to {most}")


def check_tensor(
    name: str,
    value: Tensor,
    dtypes: Sequence[torch.dtype] | None = None,
    shape: Sequence[int | str] | None = None,
    device: torch.device | None = None,
) -> None:
    """A string in `shape` names a dimension of any size."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if dtypes is not None and value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}, but must be {' or '.join(map(str, dtypes))}")
    if shape is not None and (
        value.ndim != len(shape)
        or any(not isinstance(wanted, str) and size != wanted for size, wanted in zip(value.shape, shape, strict=True))
    ):
        raise ValueError(f"{name} has shape {list(value.shape)}, but must be [{', '.join(map(str, shape))}]")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but must be on {device} with the other tensors")


def check_cu_seqlens(name: str, cu_seqlens: Tensor, device: torch.device) -> None:
    check_tensor(name, cu_seqlens, INDEX_DTYPES, ["sequences + 1"], device)
    if cu_seqlens.shape[0] < 2:
        raise ValueError(f"{name} has {cu_seqlens.shape[0]} boundaries, but one sequence already needs 2")
