"""Rotary positions."""

import torch
from torch import Tensor

from mlmfast.kernels.interface import Rotation
from mlmfast.kernels.opaque import opaque
from mlmfast.kernels.torch_backend.precision import widened, without_autocast


@opaque
@without_autocast
def rotate_(vectors: Tensor, *, rotation: Rotation, heads: int, back: bool) -> None:
    turned = widened(vectors[:, :heads])
    first, second = turned.chunk(2, dim=2)
    quarter_turned = torch.cat([second, -first] if back else [-second, first], dim=2)
    vectors[:, :heads] = turned * rotation.cos[:, None] + quarter_turned * rotation.sin[:, None]
