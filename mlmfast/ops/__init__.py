"""The ops that are useful without a model: they check their arguments, pick a backend and support autograd."""

from mlmfast.ops.loss import masked_linear_cross_entropy
from mlmfast.ops.packed_attention import attention

__all__ = ["attention", "masked_linear_cross_entropy"]
