"""A linear layer laid out once for csrc/cpu/prepared_product.h, in fp32, bf16 or int8."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mlmfast.kernels.cpu_backend import calls
from mlmfast.kernels.memory import empty

DTYPES = (torch.float32, torch.bfloat16, torch.int8)
_WORD_BYTES = 4
_LARGEST_BYTE = 127
_LINE_BYTES = 64  # One more cache line in each row keeps rows from sharing the sets of the L1 cache.


class PreparedWeight(NamedTuple):
    """As in csrc/cpu/jobs.h. It shares no memory with the layer that it was made from."""

    depth: int
    columns: int
    numbers_in_word: int
    words: Tensor
    bias: Tensor
    scales: Tensor | None
    sums: Tensor | None
    outliers: Tensor | None = None
    outlier_words: Tensor | None = None


def prepared_weight(
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    outliers: Tensor | None = None,
    usual_input: Tensor | None = None,
) -> PreparedWeight:
    """`weight` is [columns, depth], as a linear layer holds it.

    For int8, the channels `outliers` stay in fp32, and the bias makes up for what rounding the weights does to
    `usual_input`. That error would be nearly the same in every row, and so would add up over a text.
    """
    _, column_multiple, stretch_words = calls.module().layout
    (columns, depth), numbers_in_word = weight.shape, _WORD_BYTES // dtype.itemsize
    spare_columns = -columns % column_multiple
    padded = F.pad(weight.detach().float(), (0, -depth % numbers_in_word, 0, spare_columns))
    bias = padded.new_zeros(len(padded)) if bias is None else F.pad(bias.detach().float(), (0, spare_columns))
    apart: dict[str, Tensor] = {}
    if outliers is not None and len(outliers):
        apart = {"outliers": outliers.int(), "outlier_words": _in_panels(padded[:, outliers], len(outliers))}
        padded = padded.index_fill(1, outliers, 0)

    if dtype != torch.int8:
        words = _in_panels(padded.to(dtype), stretch_words)
        return PreparedWeight(depth, columns, numbers_in_word, words, bias, None, None)

    by_word = padded.unflatten(1, (numbers_in_word, -1)).transpose(1, 2)  # [columns, words, numbers in a word]
    scales = _byte_scales(by_word)
    by_word = (by_word / scales[:, None, None]).round()
    sums = by_word.sum((1, 2)).int()
    if usual_input is not None:
        lost = padded - by_word.transpose(1, 2).flatten(1) * scales[:, None]
        bias = bias + lost[:, :depth] @ usual_input
    words = _in_panels(by_word.to(dtype).flatten(1), stretch_words)
    return PreparedWeight(depth, columns, numbers_in_word, words, bias, scales, sums, **apart)


def _in_panels(numbers: Tensor, stretch_words: int) -> Tensor:
    """From a row for each column, whose numbers are in the order of its words, to the layout of csrc/cpu/jobs.h."""
    panel_columns = calls.module().layout[0]
    words = numbers.contiguous().flatten().view(torch.int32).view(len(numbers) // panel_columns, panel_columns, -1)
    stretches = [stretch.transpose(1, 2).flatten() for stretch in words.split(stretch_words, dim=2)]
    return torch.cat(stretches, out=empty(words, [words.numel()]))


def _byte_scales(by_word: Tensor) -> Tensor:
    """For each column, the finest scale at which every byte fits, and so does the sum of each half of a word.

    Without VNNI, x86 adds the two products of such a half in 16 bits, and 255 × 128 is the most that those hold. A
    column's largest weight seldom has a large neighbour, so this costs far less than giving up the eighth bit.
    """
    halves = by_word[:, :, 0::2] + by_word[:, :, 1::2]
    reach = torch.maximum(by_word.abs().amax((1, 2)), halves.abs().amax((1, 2)))
    return (reach / _LARGEST_BYTE).clamp(min=torch.finfo(torch.float32).tiny)


def prepared_product(
    values: Tensor,
    weight: PreparedWeight,
    *,
    function: str | None = None,
    addend: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    may_use_dot: bool = True,
) -> Tensor:
    """function(values @ weight.T + bias) + addend, in `dtype`. The result's rows have room to spare.

    All are fp32, but with a weight in bf16 the values and the result may be that too.
    """
    padded_columns, spare_columns = weight.bias.shape[0], _LINE_BYTES // dtype.itemsize
    result = empty(values, (values.shape[0], padded_columns + spare_columns), dtype).narrow(1, 0, padded_columns)
    depth, columns, numbers_in_word, words, bias, scales, sums, outliers, outlier_words = weight
    arrays = {"words": words, "bias": bias, "scales": scales, "sums": sums}
    calls.run(
        "prepared_product",
        {"values": values, "addend": addend, "outliers": outliers, "outlier_words": outlier_words} | arrays,
        {"result": result},
        depth=depth,
        columns=columns,
        numbers_in_word=numbers_in_word,
        function=function,
        may_use_dot=may_use_dot,
    )
    return result.narrow(1, 0, columns)
