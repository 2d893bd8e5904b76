"""The rules that decide whether a result is right. Nothing else holds a tolerance."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor


def share_of_tolerance(ours: Tensor, plain: Tensor, exact: Tensor, *, gradient: bool = False) -> float:
    """How much of its allowance a kernel's error uses: it passes at 1 or less.

    Against `exact` (float64), the maximum and the root-mean-square error may each be twice that of plain
    PyTorch in the same dtype, three times for a gradient, plus a floor. The floor is 1e-6 of the result's
    size, and one rounding divided by the root of the element count: with few elements, plain can be lucky.
    """
    if ours.shape != exact.shape or not ours.isfinite().all():
        return math.inf
    if exact.numel() == 0:
        return 0.0
    floor = 1e-6 + max(torch.finfo(result.dtype).eps for result in (ours, plain)) / math.sqrt(exact.numel())
    shares = []
    for size in (_largest, _root_mean_square):
        error = size(ours.double() - exact)
        allowance = (3 if gradient else 2) * size(plain.double() - exact) + floor * size(exact)
        shares.append(_share(error, allowance))
    return max(shares)


def output_share(ours: Tensor, stock: Tensor) -> float:
    """A whole model's fp32 output matches stock's within 1e-4, relative: it passes at 1 or less."""
    return _share(_norm(ours - stock), 1e-4 * _norm(stock))


def gradient_shares(ours: Mapping[str, Tensor], stock: Mapping[str, Tensor]) -> dict[str, float]:
    """Each fp32 gradient's error over 1e-4 of its norm plus 1e-6 of the norm of all: they pass at 1 or less.

    The second term is for key biases, whose true gradient is zero.
    """
    overall = math.hypot(*map(_norm, stock.values()))
    return {name: _share(_norm(ours[name] - own), 1e-4 * _norm(own) + 1e-6 * overall) for name, own in stock.items()}


def _share(error: float, allowance: float) -> float:
    return 0.0 if error == 0 else error / allowance if allowance > 0 else math.inf


def _largest(values: Tensor) -> float:
    return values.detach().abs().max().item()


def _root_mean_square(values: Tensor) -> float:
    return _norm(values) / math.sqrt(values.numel())


def _norm(values: Tensor) -> float:
    return values.detach().double().norm().nan_to_num(math.inf).item()
