"""Using a layer's or a head's stock submodules on packed rows: through our kernels where they are plain."""

from functools import partial

import torch
from torch import Tensor, nn
from transformers import activations

from mlmfast.kernels.interface import Kernels, Norm
from mlmfast.kernels.memory import in_memory
from mlmfast.models.engine.family import Stock
from mlmfast.models.engine.plain import is_plain
from mlmfast.ops import differentiable
from mlmfast.ops.backend import compute_dtype
from mlmfast.ops.embeddings import Lookup

ACTIVATIONS: dict[type, str] = {
    activations.GELUActivation: "gelu",
    activations.NewGELUActivation: "gelu_tanh",
    activations.GELUTanh: "gelu_tanh",
    activations.SiLUActivation: "silu",
    nn.SiLU: "silu",
}


def norm_of(module: Stock) -> Norm:
    """Of torch's LayerNorm, or of an RMSNorm as transformers writes them."""
    if isinstance(module, nn.LayerNorm):
        shift = module.bias
        return Norm(in_memory(module.weight), None if shift is None else in_memory(shift), module.eps)
    return Norm(in_memory(module.weight), None, module.variance_epsilon, centered=False)


def working_dtype(gain: Tensor, module: Stock) -> torch.dtype:
    """Of the values around a norm: its own, unless it was kept in fp32 beside a module with 16-bit weights."""
    if gain.dtype != torch.float32:
        return gain.dtype
    weight = weight_in(module)
    return weight.dtype if weight is not None and weight.dtype in (torch.bfloat16, torch.float16) else gain.dtype


def weight_in(module: Stock) -> Tensor | None:
    """None unless it is a plain tensor."""
    weight = module._modules.get("base_layer", module)._parameters.get("weight")  # PEFT wraps a module so.
    return weight if type(weight) in (nn.Parameter, Tensor) else None


def activation_name(activation: Stock) -> str | None:
    """As the kernels know it; None if they do not."""
    if isinstance(activation, str):
        return activation
    name = ACTIVATIONS.get(type(activation))
    return name if name is not None and is_plain(activation, type(activation)) and _acts_as_made(activation) else None


def _acts_as_made(activation: Stock) -> bool:
    """Some keep the function that they call in an attribute, where another may have been put."""
    function = activation.__dict__.get("act")
    if type(activation) is activations.GELUActivation:
        return function is nn.functional.gelu or getattr(function, "__name__", "") == "_gelu_python"
    if type(activation) is activations.GELUTanh:
        is_torchs = isinstance(function, partial) and function.func is nn.functional.gelu
        return is_torchs or getattr(function, "__name__", "") == "_gelu_tanh_python"
    return True


def call_linear(module: Stock, rows: Tensor) -> Tensor:
    """torch multiplies a batch by a sparse weight, as stock gives it, but not a matrix."""
    weight = module._parameters.get("weight")
    return module(rows[None])[0] if weight is not None and weight.is_sparse else module(rows)


def project(backend: Kernels, module: Stock, values: Tensor) -> Tensor:
    if not is_plain(module, nn.Linear):
        return call_linear(module, values)
    weight = module.weight
    return differentiable.linear(backend, values, weight, module.bias, compute_dtype(weight.device, weight.dtype))


def is_plain_table(module: Stock) -> bool:
    return (
        is_plain(module, nn.Embedding) and module.max_norm is None and not (module.sparse or module.scale_grad_by_freq)
    )


def lookup_of(module: Stock, ids: Tensor) -> Lookup:
    """A module that does more than look rows up is called for its rows."""
    if is_plain_table(module):
        return Lookup(module.weight, ids, module.padding_idx)
    return Lookup(module(ids.long()).expand(ids.shape[0], -1))  # Stock would broadcast a single row.
