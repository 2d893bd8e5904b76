"""Deciding what the packed path may skip, and when a whole call must run transformers' own code instead."""

import warnings
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from mlmfast.models.compat.alterations import edited_buffer, is_foreign, is_position_wise, mixing_module
from mlmfast.models.compat.probe import probe_obstacle
from mlmfast.models.compat.recognition import helper_methods, only_wraps_ours, unrecognised, unrecognised_attention
from mlmfast.models.engine.family import Expected, HeadKind, Stock, family_of
from mlmfast.models.engine.plain import active_hooks, has_user_hook, hooks_on, is_fast, unwrapped
from mlmfast.models.engine.planning import log_path
from mlmfast.models.engine.request import Request
from mlmfast.ops.packed_attention import MAX_HEAD_DIM
from mlmfast.ops.tracing import is_traced

_EXACT_ATTENTION = (None, "eager", "sdpa", "flex_attention", *(f"flash_attention_{version}" for version in (2, 3, 4)))
_warned: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()
_GIVEN_STOCKS_SHAPES = ("pooler", "contact_head")


@torch.compiler.assume_constant_result  # So it runs while a graph is traced, and does not split the graph.
def _warn(message: str) -> None:
    warnings.warn(f"mlmfast: {message}", stacklevel=3)


def warn_once(model: nn.Module, message: str) -> None:
    if torch.compiler.is_dynamo_compiling():
        _warn(message)
    elif message not in _warned.setdefault(model, set()):
        _warned[model].add(message)
        _warn(message)


def warn_of_stock_path(model: nn.Module, reason: str) -> None:
    if getattr(model, "_is_probe", False):
        raise RuntimeError(reason)  # It would compare stock with itself.
    log_path("stock path, because %s", reason)
    warn_once(model, f"running transformers' own forward pass, because {reason}")


def classes_in(expected: Expected) -> list[type]:
    return [kind for kinds in expected.values() for kind in (kinds if isinstance(kinds, tuple) else (kinds,))]


def replaced(root: Stock, expected: Expected) -> str | None:
    """Which of the expected submodules would do something that stock's does not, if any."""
    for path, stock in expected.items():
        module = root
        for name in path.split("."):
            module = None if module is None else module._modules.get(name)
        if path == "classifier" and hasattr(module, "modules_to_save"):  # PEFT trains a copy of it.
            module = module.original_module
        kind, attributes = type(module), getattr(module, "__dict__", {})
        # FSDP leaves sharded parameters in a norm until its layer is entered, so their type says nothing here.
        is_stocks = kind in (stock if type(stock) is tuple else (stock,)) and "forward" not in attributes
        if not is_stocks or (module is not None and hooks_on(module)):
            return f"its module {path} is replaced, wrapped or hooked"
        if attributes.get("is_causal"):
            return f"its module {path} is causal"
        if kind is nn.LayerNorm and not module.elementwise_affine:
            return f"its module {path} has no weight"
    return None


def _modules_under(roots: list[Any]) -> list[nn.Module]:
    for module in roots:  # The list grows by each module's children.
        if module is not None and module._modules:
            roots.extend(module._modules.values())
    return [module for module in roots if module is not None]


def modules_in_encoder(base: Stock) -> list[nn.Module]:
    return _modules_under([child for name, child in base._modules.items() if name not in _GIVEN_STOCKS_SHAPES])


def _hooked(modules: Sequence[nn.Module]) -> str | None:
    for module in modules:
        if hooks_on(module) and has_user_hook(module):
            return f"a hook on its {type(module).__name__} expects padded tensors"
    return None


def _kinds_of(modules: Sequence[nn.Module]) -> list[type]:
    kinds = []
    for module in modules:
        if type(module) not in kinds:
            kinds.append(type(module))
    return kinds


def _patched(modules: Sequence[nn.Module], kinds: Sequence[type]) -> str | None:
    if reason := unrecognised(*kinds):
        return reason
    for name in helper_methods(*kinds):
        for module in modules:
            if name in module.__dict__ and hasattr(type(module), name):
                return f"{name} is patched on its {type(module).__name__}"
    return None


def _altered(model: Stock, modules: Sequence[nn.Module]) -> str | None:
    """Which of these modules, of an encoder or of a head, would not do on rows what it does in stock's code."""
    kinds = _kinds_of(modules)
    reason = _patched(modules, kinds)
    if reason is None and any(is_foreign(kind) and not hasattr(kind, "_stock_class") for kind in kinds):
        return mixing_module(model)
    return reason


def _own_forward(module: Stock) -> bool:
    """Whether a call of the module reaches our forward."""
    kind: Stock = type(module)
    if not is_fast(module) or "forward" in module.__dict__:
        return False
    return kind.forward is kind._our_forward or only_wraps_ours(kind)


def _call_obstacle(config: Stock, request: Request) -> str | None:
    if is_traced():
        return "the call is being traced or transformed, which would fix this batch's packing"
    if getattr(config, "is_decoder", False) or request.has_decoder_inputs:
        return "it is used as a decoder, or with a cache"
    if request.is_causal or getattr(config, "is_causal", False):
        return "is_causal is set"
    if config._attn_implementation not in _EXACT_ATTENTION:
        return f"its attention is {config._attn_implementation!r}, which may compute something else"
    if request.wants_attentions:
        return "output_attentions needs the attention matrices"
    mask = request.attention_mask
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
        return "attention_mask is not a [batch, length] tensor"
    if active_hooks([*torch_modules._global_forward_hooks.values(), *torch_modules._global_forward_pre_hooks.values()]):
        return "a global module hook expects padded tensors"
    return None


def model_obstacle(model: Stock, request: Request) -> str | None:
    """Why this call of an encoder, or of a model with a head, must run stock's code whatever its values, if it must."""
    try:
        reason = None if model._head is None else head_obstacle(model, request)
        reason = reason or encoder_obstacle(model.base_model, request)
    except AttributeError as error:
        return f"its modules are not laid out as mlmfast knows them ({error})"
    given = request.ids_or_embeds()
    if reason or model._is_owned or model._is_probe or getattr(given, "is_meta", False):
        return reason
    return probe_obstacle(model, torch.is_grad_enabled())


def encoder_obstacle(base: Stock, request: Request) -> str | None:
    """Why the packed path cannot serve this call of the encoder as it is now, if it cannot."""
    if base._prepared_layers is not None:  # It was checked when it was loaded, and nobody else holds it.
        return None
    family = family_of(base)
    if family.embeddings_class is not None and not _own_forward(base.embeddings):
        return "its embeddings are replaced or wrapped"
    reason = _call_obstacle(base.config, request) or replaced(base, family.bypassed_in_base)
    if reason := reason or family.obstacle(base, request):
        return reason
    layers = [unwrapped(layer) for layer in family.layers(base)]
    for layer in layers:
        reason = replaced(layer, family.bypassed_in_layer) if _own_forward(layer) else "a layer is replaced or wrapped"
        if reason is not None:
            return reason
    if layers and family.blocks(layers[0]).attention.head_dim > MAX_HEAD_DIM:
        return f"its heads are wider than {MAX_HEAD_DIM}"
    inside = modules_in_encoder(base)
    _warn_of_hub_kernels(base, inside)
    if reason := _hooked(inside):
        return reason
    if base._is_owned:
        return None
    reason = _altered(base, [base, *inside]) or unrecognised_attention(base.config._attn_implementation)
    return reason or (None if base._is_probe else edited_buffer(base))


def _warn_of_hub_kernels(base: Stock, modules: Sequence[nn.Module]) -> None:
    """They get there if the user asks for them, or through a model around the encoder that `optimize` never saw."""
    for module in modules:
        if "_kernel_repo" in module.__dict__:
            advice = "Unless you chose that, call mlmfast.optimize on the outermost model"
            warn_once(base, f"its {type(module).__name__} runs a kernel from the hub in place of ours. {advice}")
            return


def head_obstacle(model: Stock, request: Request) -> str | None:
    """Why a head cannot hand its encoder a packed call, if it cannot."""
    if not _own_forward(model.base_model) or has_user_hook(model.base_model):
        return "its encoder is replaced, wrapped or hooked"
    reason = family_of(model).head_obstacle(model, request)
    if reason is not None or model._head.task not in (HeadKind.MASKED_LM, HeadKind.PRE_TRAINING):
        return reason
    inside = _modules_in_head(model)  # These heads take packed rows back from the encoder.
    reason = replaced(model, model._head.expected) or _hooked(inside)
    return reason or (None if model._is_owned else _altered(model, inside))


def _modules_in_head(model: Stock) -> list[nn.Module]:
    return _modules_under([module for module in model._modules.values() if module is not model.base_model])


def has_head_of_its_own(model: Stock) -> bool:
    """Whether the head has code that may mix positions, as an LSTM in the classifier's place does."""
    if model._is_owned:
        return False
    inside = _modules_in_head(model)
    for module in inside:
        if not is_position_wise(module) or "forward" in module.__dict__:
            return True
    return (_hooked(inside) or _patched(inside, _kinds_of(inside))) is not None
