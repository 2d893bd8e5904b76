"""A block's linear modules on packed rows: through our products where they are plain, and called where they are not."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mlmfast.kernels.cpu_backend.prepared_weights import PreparedWeight
from mlmfast.kernels.interface import NO_DROPOUT, Dropout
from mlmfast.models.engine.blocks import Activation
from mlmfast.models.engine.family import Stock
from mlmfast.models.engine.plain import is_plain
from mlmfast.models.engine.submodules import activation_name, call_linear, weight_in
from mlmfast.ops.backend import autocast_dtype
from mlmfast.ops.passes.activations import activate, gate
from mlmfast.ops.passes.layer_norm import Branch
from mlmfast.ops.passes.linear import is_worth_joining, multiply, multiply_prepared
from mlmfast.ops.passes.runner import Rows, Runner


class PreparedLinear(nn.Module):
    """It stands among a layer's blocks for linear modules whose weights were laid out for the CPU's own product."""

    def __init__(self, weight: PreparedWeight) -> None:
        super().__init__()
        self.prepared = weight


def linear(
    run: Runner, module: Stock, rows: Rows, *, activation: Activation | None = None, addend: Tensor | None = None
) -> Tensor:
    """activation(module(rows)), or module(rows) + addend, in as few kernels as the module's kind allows."""
    function = None if activation is None else activation_name(activation)
    if activation is not None and function is None:
        values = linear(run, module, rows)
        return run.call(_activated, activation, values, width=values.shape[1], dtype=values.dtype)
    if isinstance(module, PreparedLinear):
        return multiply_prepared(run, rows, module.prepared, function, addend)
    if function is not None:
        values, bias, _ = branch(run, module, rows)
        return activate(run, values, bias, function)
    if is_plain(module, nn.Linear):
        return multiply(run, rows, [module.weight], _biases([module]), addend)
    result = run.call(_called, module, rows.values, run.dtype, width=_width_of(module), dtype=run.dtype)
    return result if addend is None else add_dropped(run, addend, result, 0.0)


def branch(run: Runner, module: Stock, rows: Rows, dropout: Dropout = NO_DROPOUT) -> Branch:
    """dropout(module(rows)), for the kernel that follows to finish. A plain module leaves it the bias too."""
    if is_plain(module, nn.Linear):
        return Branch(multiply(run, rows, [module.weight], []), module.bias, dropout)
    return Branch(linear(run, module, rows), None, dropout)


def linears(run: Runner, modules: Sequence[Stock], rows: Rows) -> list[Tensor]:
    """Of modules that read the same rows: one joined result where that pays, or else one for each."""
    rows = shared_by(modules, rows)
    if len(modules) > 1 and all(is_plain(module, nn.Linear) for module in modules):
        weights, biases = [module.weight for module in modules], _biases(modules)
        if len(biases) in (0, len(weights)) and is_worth_joining(run.kernels, weights, run.dtype):
            return [multiply(run, rows, weights, biases)]
    return [linear(run, module, rows) for module in modules]


def shared_by(modules: Sequence[Stock], rows: Rows) -> Rows:
    """A module that is called could change the values without a trace, and leave their copy behind."""
    are_ours = all(isinstance(module, PreparedLinear) or is_plain(module, nn.Linear) for module in modules)
    return rows if are_ours else Rows(rows.values)


def gated(run: Runner, modules: Sequence[Stock], rows: Rows, activation: Activation, dropout: Dropout) -> Tensor:
    """dropout(activation(x) y), where one module gives x and then y, or two give one each."""
    results, function = linears(run, modules, rows), activation_name(activation)
    if function is not None:
        return gate(run, results, function, dropout)
    width = sum([result.shape[1] for result in results]) // 2
    return run.call(_gated, activation, dropout.rate, *results, width=width, dtype=results[0].dtype)


def add_dropped(run: Runner, stream: Tensor, values: Tensor, rate: float) -> Tensor:
    """stream + dropout(values), where no norm follows whose kernel would do it."""
    dtype = torch.promote_types(stream.dtype, values.dtype)
    return run.call(_with_dropped, stream, values, rate, width=stream.shape[1], dtype=dtype)


def _width_of(module: Stock) -> int | None:
    """Of its result, unless that is in doubt, as after a weight was pruned by hand."""
    width, weight = getattr(module, "out_features", None), weight_in(module)
    return width if weight is None or weight.shape[:1] == (width,) else None


def _biases(modules: Sequence[Stock]) -> list[Tensor]:
    return [module.bias for module in modules if module.bias is not None]


def _called(module: nn.Module, values: Tensor, dtype: torch.dtype) -> Tensor:
    return call_linear(module, values.to(dtype) if autocast_dtype(values.device) is None else values)


def _activated(activation: Any, values: Tensor) -> Tensor:
    return activation(values)


def _gated(activation: Any, dropout_rate: float, *results: Tensor) -> Tensor:
    values, factors = results[0].chunk(2, dim=1) if len(results) == 1 else results
    return nn.functional.dropout(activation(values) * factors, dropout_rate)


def _with_dropped(stream: Tensor, values: Tensor, dropout_rate: float) -> Tensor:
    return stream + nn.functional.dropout(values, dropout_rate)
