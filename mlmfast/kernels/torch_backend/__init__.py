"""The backend for float64 and for every device without kernels of ours: torch's ops, with explicit backward passes."""

from collections.abc import Hashable

from mlmfast.kernels.casting import cast_and_join
from mlmfast.kernels.scaling import scale_rows
from mlmfast.kernels.segments import segment_means
from mlmfast.kernels.torch_backend.activations import (
    bias_activation,
    bias_activation_backward,
    gated_activation,
    gated_activation_backward,
)
from mlmfast.kernels.torch_backend.cross_entropy import cross_entropy_rows
from mlmfast.kernels.torch_backend.dropout import draw_seed
from mlmfast.kernels.torch_backend.embedding_tables import embeddings, table_gradients
from mlmfast.kernels.torch_backend.layer_norm import norm_backward, residual_norm
from mlmfast.kernels.torch_backend.packed_attention import attention, attention_backward
from mlmfast.kernels.torch_backend.rotary import rotate_
from mlmfast.kernels.torch_backend.rows import column_sum, gather_rows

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

NAME = "torch"
CLASS_ALIGNMENT = 1
JOINS_WEIGHTS = False
RECORDS = False


def variant(longest: int) -> Hashable:
    return None
