"""The backend for NVIDIA cards from sm_80 on: one Triton kernel between each two products."""

from collections.abc import Hashable

import torch
from torch import Tensor

from mlmfast.kernels.casting import cast_and_join
from mlmfast.kernels.scaling import scale_rows
from mlmfast.kernels.segments import segment_means
from mlmfast.kernels.triton_backend.activations import (
    bias_activation,
    bias_activation_backward,
    gated_activation,
    gated_activation_backward,
)
from mlmfast.kernels.triton_backend.attention_forward import attention
from mlmfast.kernels.triton_backend.attention_gradients import attention_backward
from mlmfast.kernels.triton_backend.attention_tiles import fp32_precision, length_class
from mlmfast.kernels.triton_backend.cross_entropy import cross_entropy_rows
from mlmfast.kernels.triton_backend.embedding_tables import embeddings, table_gradients
from mlmfast.kernels.triton_backend.layer_norm import norm_backward, residual_norm
from mlmfast.kernels.triton_backend.rotary import rotate_
from mlmfast.kernels.triton_backend.rows import column_sum, gather_rows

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

NAME = "triton"
CLASS_ALIGNMENT = 64  # cuBLAS's fast kernels need aligned rows, and 30,522 and 250,002 are not.
JOINS_WEIGHTS = True
RECORDS = True


def draw_seed(device: torch.device) -> Tensor:
    """In device memory, so that each replay of a CUDA graph renews it."""
    return torch.randint(2**63 - 1, (1,), device=device)


def variant(longest: int) -> Hashable:
    return length_class(longest), fp32_precision()
