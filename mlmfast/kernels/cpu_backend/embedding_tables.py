"""The launchers for the embeddings and for their tables' gradients."""

import torch
from torch import Tensor

from mlmfast.kernels.cpu_backend import calls
from mlmfast.kernels.cpu_backend.layer_norm import new_results, results_by_name
from mlmfast.kernels.interface import Dropout, Norm, Normed
from mlmfast.kernels.memory import empty
from mlmfast.kernels.opaque import opaque


@opaque
def embeddings(
    tables: list[Tensor],
    *,
    ids: list[Tensor | None],
    norm: Norm,
    dropout: Dropout,
    dtype: torch.dtype,
    save: bool,
    copy_dtype: torch.dtype | None = None,
) -> Normed:
    rows = (tables[0] if ids[0] is None else ids[0]).shape[0]
    results = new_results(norm.gain, (rows, norm.gain.shape[0]), dtype, copy_dtype, keep_total=False, save=save)
    inputs = {"gain": norm.gain, "shift": norm.shift}
    for place, (table, table_ids) in enumerate(zip(tables, ids, strict=True)):
        inputs |= {f"table_{place}": table, f"ids_{place}": table_ids}
    calls.run("embeddings", inputs, results_by_name(results), eps=norm.eps, centered=norm.centered, dropout=dropout)
    return results


@opaque
def table_gradients(
    gradient: Tensor, *, ids: list[Tensor], sizes: list[int], padding_ids: list[int], onto: Tensor | None
) -> list[Tensor]:
    tables = [] if onto is None else [onto.contiguous()]
    tables += [empty(gradient, (size, gradient.shape[1]), torch.float32).zero_() for size in sizes[len(tables) :]]
    for table, table_ids, padding_id in zip(tables, ids, padding_ids, strict=True):
        calls.run("add_rows", {"values": gradient, "ids": table_ids}, {"table": table}, padding_id=padding_id)
    return tables
