"""The backend for processors: the C++ vector kernels of csrc/cpu/, on torch's own threads."""

from collections.abc import Hashable

import torch
from torch import Tensor

from mlmfast.kernels.cpu_backend.activations import (
    bias_activation,
    bias_activation_backward,
    gated_activation,
    gated_activation_backward,
)
from mlmfast.kernels.cpu_backend.cross_entropy import cross_entropy_rows
from mlmfast.kernels.cpu_backend.embedding_tables import embeddings, table_gradients
from mlmfast.kernels.cpu_backend.layer_norm import norm_backward, residual_norm
from mlmfast.kernels.cpu_backend.packed_attention import attention, attention_backward
from mlmfast.kernels.cpu_backend.rotary import rotate_
from mlmfast.kernels.cpu_backend.rows import cast_and_join, column_sum, gather_rows, scale_rows, segment_means

__all__ = [
    "CLASS_ALIGNMENT",
    "JOINS_WEIGHTS",
    "NAME",
    "RECORDS",
    "attention",
    "attention_backward",
    "bias_activation",
    "bias_activation_backward",
    "cast_and_join",
    "column_sum",
    "cross_entropy_rows",
    "draw_seed",
    "embeddings",
    "gated_activation",
    "gated_activation_backward",
    "gather_rows",
    "norm_backward",
    "residual_norm",
    "rotate_",
    "scale_rows",
    "segment_means",
    "table_gradients",
    "variant",
]

NAME = "cpu"
CLASS_ALIGNMENT = 1
JOINS_WEIGHTS = False
RECORDS = True


def draw_seed(device: torch.device) -> Tensor:
    return torch.randint(2**63 - 1, (1,), device=device)


def variant(longest: int) -> Hashable:
    return None
