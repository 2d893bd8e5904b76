"""What a user may have put into a model that the packed path would read differently. Only values can tell."""

import functools
import math
from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary
from transformers.modeling_layers import GradientCheckpointingLayer

from mlmfast.kernels.memory import is_in_memory
from mlmfast.kernels.opaque import has_data
from mlmfast.models.compat.later import copy_of, is_capturing
from mlmfast.models.compat.untraced import untraced
from mlmfast.models.engine.family import Stock

# Where the modules are written that treat each position alone, and the exceptions among them.
_POSITION_WISE_HOMES = (
    *(f"torch.nn.modules.{name}" for name in ("linear", "sparse", "dropout", "activation", "normalization", "loss")),
    *("torch.nn.modules.container", "torch.distributed.", "transformers.activations", "transformers.models.", "peft."),
)
_MIXING = (nn.MultiheadAttention, nn.Softmax, nn.LogSoftmax, nn.GroupNorm, GradientCheckpointingLayer)
_TRIAL_SHAPE, _TRIAL_WIDTH, _DRAWN_SIZE = (3, 5), 8, 0.3
_ROUNDING = 0.02  # in 16 bits

_checked_versions = WeakTensorKeyDictionary()
_mixes: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def is_position_wise(module: nn.Module) -> bool:
    """By its class alone, and apart from its submodules."""
    return type(module).__module__.startswith(_POSITION_WISE_HOMES) and not isinstance(module, _MIXING)


def is_foreign(kind: type) -> bool:
    return not kind.__module__.startswith(_POSITION_WISE_HOMES)


@untraced
def edited_buffer(base: Stock) -> str | None:
    """Stock takes positions and token types from two buffers where a call gives none."""
    embeddings = base._modules.get("embeddings")
    for name in ("position_ids", "token_type_ids"):
        buffer = getattr(embeddings, name, None)
        if isinstance(buffer, Tensor) and has_data(buffer) and not _is_as_made(name, buffer):
            return f"the buffer {name} of its embeddings was edited"
    return None


def _is_as_made(name: str, buffer: Tensor) -> bool:
    """A card's buffer is read again only after torch has seen it change, and never while a graph is captured."""
    version = None if buffer.is_inference() else buffer._version
    if not buffer.is_cpu and (_checked_versions.get(buffer, -1) == version or is_capturing(buffer.device)):
        return True
    is_as_made = buffer.cpu().equal(_as_made(name, buffer.shape, buffer.dtype))
    if is_as_made and not buffer.is_cpu:
        _checked_versions[buffer] = version
    return is_as_made


@functools.lru_cache(maxsize=16)
def _as_made(name: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    values = torch.arange(shape.numel(), dtype=dtype, device="cpu").view(shape)
    return values if name == "position_ids" else values.zero_()


@untraced
def mixing_module(model: Stock) -> str | None:
    """A module of the user's own in a linear layer's or a table's place is given rows, which must not change it.

    Those of a model's head are looked at, or those of a bare encoder.
    """
    roots = [child for name, child in model._modules.items() if name != "pooler" and child is not model.base_model]
    for module in _outermost_foreign(roots):
        if module not in _mixes:
            _mixes[module] = _mixes_positions(module)
        if _mixes[module]:
            return f"its {type(module).__name__} does not treat each position alone"
    return None


def _outermost_foreign(modules: list[nn.Module | None]) -> Iterator[nn.Module]:
    for module in modules:
        if module is not None and is_foreign(type(module)) and not hasattr(module, "_stock_class"):
            yield module
        elif module is not None:
            yield from _outermost_foreign(list(module._modules.values()))


@torch.no_grad()
def _mixes_positions(module: nn.Module) -> bool:
    """A copy of it is tried once on a small batch, and on the same values as rows.

    In the copy, weights that are all zeros are drawn anew: an adapter starts so, which would hide what it does.
    """
    inner = next((own for own in module.modules() if isinstance(own, nn.Linear | nn.Embedding)), None)
    parameters, generator = list(module.parameters()), torch.Generator("cpu")
    if not all(type(own) in (nn.Parameter, Tensor) and has_data(own) and is_in_memory(own) for own in parameters):
        return False
    if any(hasattr(own, "_is_fsdp_managed_module") for own in module.modules()):
        return False  # Its weights are not here, and a call would wait for the other ranks.
    if inner is None and any(not is_foreign(kind) for kind in type(module).__mro__):
        return False  # It is a kind of activation, dropout or norm.

    def drawn(shape: Sequence[int], like: Tensor) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(like)

    trial, like = copy_of(module).eval(), parameters[0] if parameters else torch.empty(_TRIAL_WIDTH, device="cpu")
    for part in trial.modules():
        for name, own in part._parameters.items():
            if own is not None and own.is_floating_point() and not own.any():
                part._parameters[name] = nn.Parameter(drawn(own.shape, own) * _DRAWN_SIZE)
    if isinstance(inner, nn.Embedding):
        batch = torch.arange(math.prod(_TRIAL_SHAPE), device=like.device).view(_TRIAL_SHAPE) % inner.num_embeddings
    else:
        width = (like.shape[-1] if like.ndim else _TRIAL_WIDTH) if inner is None else inner.in_features
        batch = drawn((*_TRIAL_SHAPE, width), like)
    try:
        expected = trial(batch.clone()).flatten(0, 1).float()
    except Exception:  # It needs more than a guessed input, so nothing was learnt.
        return False
    try:
        return bool((trial(batch.flatten(0, 1)) - expected).norm() > _ROUNDING * expected.norm())
    except Exception:
        return True
