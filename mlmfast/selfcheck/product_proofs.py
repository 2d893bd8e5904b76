"""The prepared product against plain PyTorch, in each of its kinds of arithmetic.

The factors are drawn so that their rounding is known. What remains is a sum, which is held to the rule for fp32.
"""

import torch
from torch import Tensor

from mlmfast.kernels.cpu_backend.prepared_weights import prepared_product, prepared_weight
from mlmfast.reference import rowwise
from mlmfast.reference.tolerance import share_of_tolerance
from mlmfast.selfcheck.proofs import Shares


def prove_prepared_product(dtype: torch.dtype, rows: int, depth: int, columns: int, may_use_dot: bool = True) -> Shares:
    generator = torch.Generator().manual_seed(0)
    if dtype == torch.int8:
        values, rounded_values = _near_bytes(rows, depth, generator)
        weight, rounded_weight = _near_signed_bytes(columns, depth, generator)
    else:
        values = torch.randn(rows, depth, generator=generator)
        weight = torch.randn(columns, depth, generator=generator) * depth**-0.5
        rounded_values, rounded_weight = values.to(dtype).float(), weight.to(dtype).float()
    bias, addend = torch.randn(columns, generator=generator), torch.randn(rows, columns, generator=generator)
    plain, exact = rounded_values @ rounded_weight.T, rounded_values.double() @ rounded_weight.double().T

    bare = prepared_product(values, prepared_weight(weight, None, dtype), may_use_dot=may_use_dot)
    with_bias = prepared_weight(weight, bias, dtype)
    whole = prepared_product(values, with_bias, function="gelu", addend=addend, may_use_dot=may_use_dot)
    plain_whole, exact_whole = (_finished(sums, bias, "gelu") + addend for sums in (plain, exact))
    shares = {
        "plain": share_of_tolerance(bare, plain, exact),
        "with a bias, GELU and a sum": share_of_tolerance(whole, plain_whole, exact_whole),
    }
    if dtype == torch.bfloat16:
        for function in (None, "gelu", "silu"):
            found = prepared_product(
                values.to(dtype), with_bias, function=function, dtype=dtype, may_use_dot=may_use_dot
            )
            plain_narrow, exact_narrow = (_finished(sums, bias, function) for sums in (plain, exact))
            shares[f"from bf16 to bf16, with {function}"] = share_of_tolerance(
                found, plain_narrow.to(dtype), exact_narrow
            )
    if dtype == torch.int8:  # Each seventh channel is made larger than a byte could hold, and kept in fp32.
        outliers = torch.arange(3, depth, 7)
        for drawn, rounded in ((values, rounded_values), (weight, rounded_weight)):
            large = 4 * drawn.abs().max() * torch.randn(len(drawn), len(outliers), generator=generator)
            drawn[:, outliers] = rounded[:, outliers] = large
        found = prepared_product(values, prepared_weight(weight, None, dtype, outliers), may_use_dot=may_use_dot)
        plain, exact = rounded_values @ rounded_weight.T, rounded_values.double() @ rounded_weight.double().T
        shares["with outliers"] = share_of_tolerance(found, plain, exact)
    return shares


def _finished(sums: Tensor, bias: Tensor, function: str | None) -> Tensor:
    return sums + bias if function is None else rowwise.bias_activation(sums, bias.to(sums.dtype), function)


def _near_bytes(rows: int, depth: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Values, and what they round to. Each row has its own scale and zero, which its first two values fix."""
    steps = torch.randint(1, 255, (rows, depth), generator=generator).float()
    offsets = _offsets(steps, generator)
    steps[:, :2], offsets[:, :2] = torch.tensor([0.0, 255.0]), 0
    steps -= torch.randint(256, (rows, 1), generator=generator)
    scales = 2.0 ** torch.randint(-9, -4, (rows, 1), generator=generator)
    return (steps + offsets) * scales, steps * scales


def _near_signed_bytes(columns: int, depth: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Each column's first weight fixes its scale. The one that it is added to has the other sign, and so does not."""
    steps = torch.randint(-62, 63, (columns, depth), generator=generator).float()
    offsets = _offsets(steps, generator)
    steps[:, 0], steps[:, -(-depth // 4)], offsets[:, 0] = 127, -5, 0
    scales = 2.0 ** torch.randint(-13, -9, (columns, 1), generator=generator)
    return (steps + offsets) * scales, steps * scales


def _offsets(like: Tensor, generator: torch.Generator) -> Tensor:
    return 0.8 * torch.rand(like.shape, generator=generator) - 0.4
