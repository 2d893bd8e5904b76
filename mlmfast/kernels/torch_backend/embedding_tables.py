"""The embeddings, and their tables' gradients."""

import torch
from torch import Tensor

from mlmfast.kernels.interface import Dropout, Norm, Normed
from mlmfast.kernels.opaque import opaque
from mlmfast.kernels.torch_backend.dropout import drop
from mlmfast.kernels.torch_backend.layer_norm import normalize
from mlmfast.kernels.torch_backend.precision import widened, without_autocast


@opaque
@without_autocast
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
    first, *others = (
        table if index is None else table.index_select(0, index) for table, index in zip(tables, ids, strict=True)
    )
    output, state = normalize(sum(others, widened(first)), norm, dtype, save)
    return Normed(drop(output, dropout).to(dtype), state, None)


@opaque
@without_autocast
def table_gradients(
    gradient: Tensor, *, ids: list[Tensor], sizes: list[int], padding_ids: list[int], onto: Tensor | None
) -> list[Tensor]:
    gradient = widened(gradient)
    first, *others = (
        torch.ops.aten.embedding_dense_backward(gradient, index, size, padding_id, False)
        for index, size, padding_id in zip(ids, sizes, padding_ids, strict=True)
    )
    return [first if onto is None else onto.add_(first), *others]
