"""The launchers of csrc/cpu/rows.h."""

from itertools import islice

import torch
from torch import Tensor

from mlmfast.kernels.cpu_backend import calls
from mlmfast.kernels.memory import empty
from mlmfast.kernels.opaque import opaque


@opaque
def cast_and_join(tensors: list[Tensor], *, counts: list[int], dtype: torch.dtype) -> list[Tensor]:
    remaining, results = iter(tensors), []
    for count in counts:
        group = list(islice(remaining, count))
        rows = [tensor.shape[0] for tensor in group]
        joined = empty(group[0], (sum(rows), *group[0].shape[1:]), dtype)
        for tensor, part in zip(group, joined.split_with_sizes(rows), strict=True):
            calls.run("copy_rows", {"values": tensor}, {"output": part})
        results.append(joined)
    return results


@opaque
def gather_rows(values: Tensor, *, index: Tensor, dtype: torch.dtype) -> Tensor:
    output = empty(values, (index.shape[0], values.shape[1]), dtype)
    calls.run("copy_rows", {"values": values, "index": index}, {"output": output})
    return output


@opaque
def scale_rows(values: Tensor, *, factor: float, addend: Tensor | None, dtype: torch.dtype) -> Tensor:
    output = empty(values, values.shape, dtype)
    calls.run("copy_rows", {"values": values, "addend": addend}, {"output": output}, factor=factor)
    return output


@opaque
def column_sum(values: Tensor) -> Tensor:
    sums = empty(values, values.shape[1:], torch.float32)
    calls.run("column_sum", {"values": values}, {"sums": sums})
    return sums


def segment_means(values: Tensor, *, boundaries: Tensor) -> Tensor:
    means = empty(values, (boundaries.shape[0] - 1, values.shape[1]), torch.float32)
    calls.run("segment_means", {"values": values, "boundaries": boundaries}, {"means": means})
    return means
