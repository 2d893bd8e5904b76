"""How a matrix product is made, forwards and backwards: from which copies of the weights, and into what."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mlmfast.kernels.cpu_backend.prepared_weights import PreparedWeight, prepared_product
from mlmfast.kernels.interface import Kernels
from mlmfast.kernels.memory import cast
from mlmfast.kernels.products import add_product_, product
from mlmfast.ops.passes.runner import Forward, Pass, Rows, Runner, Tensors, present

_VALUES, _FIRST_WEIGHT = 0, 3  # places among the tensors of `_Multiply`


def multiply(
    run: Runner, rows: Rows, weights: Sequence[Tensor], biases: Sequence[Tensor], addend: Tensor | None = None
) -> Tensor:
    """rows @ weight.T + bias + addend, as one product, for one linear layer or several that are joined.

    There is a bias for every weight, or none at all. The result may take the addend's memory.
    """
    op = _Multiply([weight.shape[0] for weight in weights], run.dtype, weights[0].dtype)
    return present(run.apply(op, rows.values, rows.copy, addend, *weights, *biases)[0])


def is_worth_joining(kernels: Kernels, weights: Sequence[Tensor], dtype: torch.dtype) -> bool:
    """Joining copies the weights, which costs nothing more if they need a cast anyway."""
    return kernels.JOINS_WEIGHTS or weights[0].dtype != dtype


class _Multiply(NamedTuple):
    widths: list[int]  # of each layer's result
    dtype: torch.dtype
    parameter_dtype: torch.dtype

    def forward(self, run: Pass, tensors: Tensors) -> Forward:
        values, copy, addend = tensors[:_FIRST_WEIGHT]
        first_bias = _FIRST_WEIGHT + len(self.widths)
        weight = present(self._compute_copy(run.kernels, tensors[_FIRST_WEIGHT:first_bias]))
        bias = self._compute_copy(run.kernels, tensors[first_bias:])
        factor = copy if copy is not None and copy.dtype == self.dtype else cast(present(values), self.dtype)
        if addend is None:
            result = product(factor, weight.T, bias)
        else:
            result = add_product_(run.own(addend) if bias is None else addend + bias, factor, weight.T)
        is_trained = any(run.wanted[_FIRST_WEIGHT:first_bias])
        return Forward([result], [factor if is_trained else None, weight if run.wanted[_VALUES] else None])

    def backward(self, run: Pass, upstream: Tensors, saved: Tensors) -> Tensors:
        factor, weight = saved
        grad_result, layers = cast(present(upstream[0]), self.dtype), len(self.widths)
        wanted_biases = run.wanted[_FIRST_WEIGHT + layers :]
        grad_values, grad_weights, grad_biases = None, [None] * layers, [None] * len(wanted_biases)
        if factor is not None:  # Summed in fp32, and written once, in the parameters' dtype.
            grad_weights = self._by_layer(product(grad_result.T, factor, None, self.parameter_dtype))
        if any(wanted_biases):
            grad_biases = self._by_layer(run.kernels.column_sum(grad_result))
        if weight is not None:
            grad_values = _with_product(run, run.take_gradient(_VALUES), grad_result, weight)
        return [grad_values, None, upstream[0], *grad_weights, *grad_biases]

    def _compute_copy(self, kernels: Kernels, parts: Tensors) -> Tensor | None:
        """Made anew at each call: a fused optimiser, or an edit through `.data`, leaves no trace for a cache to see."""
        if not parts:
            return None
        tensors = [present(part) for part in parts]
        if len(tensors) == 1 and tensors[0].dtype == self.dtype:
            return tensors[0]
        return kernels.cast_and_join(tensors, counts=[len(tensors)], dtype=self.dtype)[0]

    def _by_layer(self, joined: Tensor) -> list:
        return [joined] if len(self.widths) == 1 else list(joined.split_with_sizes(self.widths))


def _with_product(run: Pass, total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """total + left @ right. The sum is taken inside the product, which saves a pass over memory."""
    if total is None:
        return product(left, right)
    if total.dtype not in (left.dtype, torch.float32):  # A product can be added only to these.
        return add_product_(cast(total, torch.float32), left, right)
    return add_product_(run.own(total), left, right)


def multiply_prepared(
    run: Runner, rows: Rows, weight: PreparedWeight, function: str | None, addend: Tensor | None
) -> Tensor:
    """function(rows @ weight.T + bias) + addend, in one kernel. It has no gradient."""
    arrays = weight.words, weight.bias, weight.scales, weight.sums, weight.outliers, weight.outlier_words
    dtype = run.dtype if addend is None else addend.dtype
    op = _MultiplyPrepared(weight.depth, weight.columns, weight.numbers_in_word, function, dtype)
    return present(run.apply(op, rows.values if rows.copy is None else rows.copy, addend, *arrays)[0])


class _MultiplyPrepared(NamedTuple):
    depth: int
    columns: int
    numbers_in_word: int
    function: str | None
    dtype: torch.dtype

    def forward(self, run: Pass, tensors: Tensors) -> Forward:
        values, addend, words, bias, *for_int8 = tensors
        weight = PreparedWeight(
            self.depth, self.columns, self.numbers_in_word, present(words), present(bias), *for_int8
        )
        result = prepared_product(present(values), weight, function=self.function, addend=addend, dtype=self.dtype)
        return Forward([result])

    def backward(self, run: Pass, upstream: Tensors, saved: Tensors) -> Tensors:
        raise RuntimeError("a prepared weight is only for inference")
