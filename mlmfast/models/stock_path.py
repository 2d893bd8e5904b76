"""Deciding what the packed path may skip, and when a whole call must run transformers' own code instead."""

import warnings
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from mlmfast.models.family import Bypassed
from mlmfast.ops.packed_attention import MAX_HEAD_DIM

# Hooks that only observe, and lose nothing if their module is skipped.
_PASSIVE_HOOK_HOMES = ("transformers.utils.output_capturing", "torch.utils.module_tracker")
_EXACT_ATTENTION = (None, "eager", "sdpa", "flex_attention", *(f"flash_attention_{version}" for version in (2, 3, 4)))
_warned: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


@torch.compiler.assume_constant_result  # So it runs while a graph is traced, and does not split the graph.
def _warn(message: str) -> None:
    warnings.warn(f"mlmfast: {message}", stacklevel=3)


def warn_once(model: nn.Module, message: str) -> None:
    if torch.compiler.is_dynamo_compiling():
        _warn(message)
    elif message not in _warned.setdefault(model, set()):
        _warned[model].add(message)
        _warn(message)


def warn_of_stock_path(model: nn.Module, reason: str, packed_input: bool = False) -> None:
    danger = ". It may let packed sequences attend to each other" if packed_input else ""
    warn_once(model, f"running transformers' own forward pass, because {reason}{danger}")


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """Traced directly by torch 2.11, the call says yes under torch.compile too."""
    return torch.compiler.is_exporting()


def is_fast(module: nn.Module) -> bool:
    return hasattr(type(module), "_stock_class")


def _hooks(module: nn.Module) -> list[Any]:
    kinds = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return _active([hook for kind in kinds for hook in kind.values()]) if any(kinds) else []


def _active(hooks: Iterable[Any]) -> list[Any]:
    return [hook for hook in hooks if not _home(hook).startswith(_PASSIVE_HOOK_HOMES)]


def _home(hook: Any) -> str:
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


def has_user_hook(module: nn.Module) -> bool:
    """FSDP's hooks, and the one that checkpointing puts on embeddings, must fire but do not mind packed shapes."""
    return any(
        not _home(hook).startswith("torch.distributed.")
        and not getattr(hook, "__name__", "").startswith("make_inputs_require_grad")
        for hook in _hooks(module)
    )


def is_plain(module: nn.Module, stock: Any) -> bool:
    """Whether skipping the module's call, and reading its parameters instead, changes nothing."""
    if type(module) is not stock or "forward" in module.__dict__ or _hooks(module):
        return False
    return all(type(parameter) in (nn.Parameter, Tensor) for parameter in module._parameters.values())


def _replaced(root: Any, bypassed: Bypassed) -> str | None:
    for path, stock in bypassed.items():
        module = root
        for name in path.split("."):
            module = module._modules.get(name)
        # FSDP leaves sharded parameters in a norm until its layer is entered, so their type says nothing here.
        if type(module) is not stock or "forward" in module.__dict__ or _hooks(module):
            return f"its module {path} is replaced, wrapped or hooked"
        if module.__dict__.get("is_causal"):
            return f"its module {path} is causal"
        if stock is nn.LayerNorm and module.bias is None:
            return f"its module {path} has no bias"
    return None


def _hooked(root: nn.Module) -> str | None:
    pending: list[Any] = [root]
    for module in pending:
        if has_user_hook(module):
            return f"a hook on its {type(module).__name__} expects padded tensors"
        pending += [child for child in module._modules.values() if child is not None]
    return None


def _own_forward(module: Any) -> bool:
    """Whether a call of the module reaches our forward."""
    return is_fast(module) and "forward" not in module.__dict__


def call_obstacle(base: Any, attention_mask: Any, extras: Iterable[Any], options: dict[str, Any]) -> str | None:
    """Why the packed path cannot serve this call, if it cannot. `extras` are arguments that only a decoder uses."""
    if torch.jit.is_tracing() or _is_exporting() or torch._C._are_functorch_transforms_active():
        return "the call is being traced or transformed, which would fix this batch's packing"
    extras = [*extras, options.get("past_key_values"), options.get("cache")]
    if base.config.is_decoder or any(extra is not None and not isinstance(extra, bool) for extra in extras):
        return "it is used as a decoder, or with a cache"
    if options.get("is_causal") or getattr(base.config, "is_causal", False):
        return "is_causal is set"
    if base.config._attn_implementation not in _EXACT_ATTENTION:
        return f"its attention is {base.config._attn_implementation!r}, which may compute something else"
    if options.get("output_attentions", base.config.output_attentions):
        return "output_attentions needs the attention matrices"
    if attention_mask is not None and not (isinstance(attention_mask, Tensor) and attention_mask.ndim == 2):
        return "attention_mask is not a [batch, length] tensor"
    return None


def encoder_obstacle(base: Any) -> str | None:
    """Why the packed path cannot serve this encoder as it is now, if it cannot."""
    family = base._family
    if _active([*torch_modules._global_forward_hooks.values(), *torch_modules._global_forward_pre_hooks.values()]):
        return "a global module hook expects padded tensors"
    reason = _replaced(base, family.bypassed_in_base)
    if reason is not None:
        return reason
    layers = family.layers(base)
    if not all(_own_forward(module) for module in (base.embeddings, *layers)):
        return "its embeddings or one of its layers is replaced or wrapped"
    if base.config.hidden_size // base.config.num_attention_heads > MAX_HEAD_DIM:
        return f"its heads are wider than {MAX_HEAD_DIM}"
    for layer in layers:
        reason = reason or _replaced(layer, family.bypassed_in_layer)
    for name, child in base._modules.items():
        if name != "pooler" and child is not None:  # The pooler is called with stock's shapes.
            reason = reason or _hooked(child)
    return reason


def head_obstacle(model: Any) -> str | None:
    """Why a masked-LM head cannot take packed rows from its encoder, if it cannot."""
    base = model.base_model
    if not _own_forward(base) or has_user_hook(base):
        return "its encoder is replaced, wrapped or hooked"
    reason = _replaced(model, model._family.bypassed_in_masked_lm)
    for child in model._modules.values():
        if child is not base and child is not None:
            reason = reason or _hooked(child)
    return reason
