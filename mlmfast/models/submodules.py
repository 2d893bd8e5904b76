"""Using a layer's or a head's stock submodules on packed rows: through our kernels where they are plain."""

from typing import Any

from torch import Tensor, nn
from transformers import activations

from mlmfast.kernels.cpu_products import Multiplier, multiplier
from mlmfast.kernels.interface import Kernels, Norm
from mlmfast.models.stock_path import is_plain
from mlmfast.ops import differentiable
from mlmfast.ops.backend import autocast_dtype
from mlmfast.ops.linear import Linear

# The activations that the GELU kernels compute, and whether each is the tanh form.
_GELUS = {activations.GELUActivation: False, activations.NewGELUActivation: True, activations.GELUTanh: True}


def norm_of(module: nn.LayerNorm) -> Norm:
    return Norm(module.weight, module.bias, module.eps)


def gelu_form(activation: Any) -> bool | None:
    """Whether the activation is GELU's tanh form or its exact form; None if it is neither."""
    return _GELUS[type(activation)] if type(activation) in _GELUS and is_plain(activation, type(activation)) else None


def activate(backend: Kernels, activation: Any, values: Tensor) -> Tensor:
    tanh = gelu_form(activation)
    return activation(values) if tanh is None else differentiable.bias_gelu(backend, values, None, tanh)


def project(module: Any, values: Tensor) -> Tensor:
    may_be_skipped = is_plain(module, nn.Linear) and autocast_dtype(values.device) is None
    if may_be_skipped and multiplier(values, module.weight.T) is not Multiplier.TORCH:
        return Linear.apply(values, module.weight, module.bias)
    return module(values)
