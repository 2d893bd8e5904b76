"""The copies of the weights that a layer's products read, for the backends that leave copying to torch."""

import torch
from torch import Tensor

from mlmfast.kernels.opaque import opaque


@opaque
def cast_and_join(tensors: list[Tensor], *, counts: list[int], dtype: torch.dtype) -> list[Tensor]:
    """Copies in `dtype`, by one launch. Each result joins the next `count` tensors along their rows."""
    results: list[Tensor] = []
    targets: list[Tensor] = []
    for count in counts:
        first = tensors[len(targets)]
        if count == 1:
            results.append(torch.empty_like(first, dtype=dtype, memory_format=torch.contiguous_format))
            targets.append(results[-1])
        else:
            rows = [tensor.shape[0] for tensor in tensors[len(targets) : len(targets) + count]]
            results.append(first.new_empty((sum(rows), *first.shape[1:]), dtype=dtype))
            targets += results[-1].split_with_sizes(rows)
    torch._foreach_copy_(targets, tensors)
    return results
