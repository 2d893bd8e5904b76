"""Deciding what the packed path may skip, and when a whole call must run transformers' own code instead."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from mlmfast.models.compat.alterations import edited_buffer, is_foreign, is_position_wise, mixing_module
from mlmfast.models.compat.probe import probe_obstacle
from mlmfast.models.compat.recognition import helper_methods, only_wraps_ours, unrecognised, unrecognised_attention
from mlmfast.models.engine.family import Expected, HeadKind, Stock, family_of
from mlmfast.models.engine.plain import active_hooks, has_user_hook, hooks_on, is_fast, modules_under, unwrapped
from mlmfast.models.engine.planning import Fallback, log_path
from mlmfast.models.engine.request import Request
from mlmfast.models.engine.survey import Survey, survey_of
from mlmfast.models.engine.traits import Traits, traits_of
from mlmfast.ops.packed_attention import MAX_HEAD_DIM
from mlmfast.ops.tracing import is_traced

_EXACT_ATTENTION = (None, "eager", "sdpa", "flex_attention", *(f"flash_attention_{version}" for version in (2, 3, 4)))
_warned: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()
_EMBEDDINGS_REPLACED = "its embeddings are replaced or wrapped"
_LAYER_REPLACED = "a layer is replaced or wrapped"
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
        if isinstance(module, nn.LayerNorm) and not module.elementwise_affine:
            return f"its module {path} has no weight"
    return None


def modules_in_encoder(base: Stock) -> list[nn.Module]:
    return modules_under([child for name, child in base._modules.items() if name not in _GIVEN_STOCKS_SHAPES])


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


def _patched_instance(modules: Sequence[nn.Module]) -> str | None:
    """Their classes have just been recognised."""
    for name in helper_methods(*_kinds_of(modules)):
        for module in modules:
            if name in module.__dict__ and hasattr(type(module), name):
                return f"{name} is patched on its {type(module).__name__}"
    return None


def _altered(model: Stock, modules: Sequence[nn.Module]) -> str | None:
    """Which of these modules, of an encoder or of a head, would not do on rows what it does in stock's code."""
    reason = _patched_instance(modules)
    if reason is None and any(is_foreign(kind) and not hasattr(kind, "_stock_class") for kind in _kinds_of(modules)):
        return mixing_module(model)
    return reason


def _has_our_forward(module: Stock) -> bool:
    return is_fast(module) and "forward" not in module.__dict__


def _reaches_our_forward(kind: Stock) -> bool:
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


def examine(model: Stock, request: Request) -> Traits | Fallback:
    """The encoder's traits, unless this call of it, or of its head, must run stock's code whatever its values."""
    try:
        if model._head is not None and (reason := _head_obstacle(model, request)):
            return Fallback(reason)
        base = model.base_model
        survey = survey_of(base)
        reason = _encoder_obstacle(base, survey, request)
    except AttributeError as error:
        return Fallback(f"its modules are not laid out as mlmfast knows them ({error})")
    if not (reason or model._is_probe or getattr(request.ids_or_embeds(), "is_meta", False)):
        reason = probe_obstacle(model, torch.is_grad_enabled())
    return traits_of(base, survey) if reason is None else Fallback(reason)


class _Tree(NamedTuple):
    """What a survey remembers of some modules. Their classes can be patched unseen, and are looked at in each call."""

    obstacle: str | None
    kinds: list[type]
    embeddings_kind: type | None = None
    layer_kinds: Sequence[type] = ()


def _encoder_obstacle(base: Stock, survey: Survey, request: Request) -> str | None:
    tree = survey.remembered(_encoder_tree, base)
    if tree.embeddings_kind is not None and not _reaches_our_forward(tree.embeddings_kind):
        return _EMBEDDINGS_REPLACED
    if reason := _call_obstacle(base.config, request) or tree.obstacle or family_of(base).obstacle(base, request):
        return reason
    if not all(_reaches_our_forward(kind) for kind in tree.layer_kinds):
        return _LAYER_REPLACED
    reason = unrecognised(*tree.kinds) or survey.remembered(_altered_encoder, base)
    reason = reason or unrecognised_attention(base.config._attn_implementation)
    return reason or (None if base._is_probe else edited_buffer(base))


def _encoder_tree(base: Stock) -> _Tree:
    family = family_of(base)
    if family.embeddings_class is not None and not _has_our_forward(base.embeddings):
        return _Tree(_EMBEDDINGS_REPLACED, [])
    if reason := replaced(base, family.bypassed_in_base):
        return _Tree(reason, [])
    layers = [unwrapped(layer) for layer in family.layers(base)]
    for layer in layers:
        if reason := (replaced(layer, family.bypassed_in_layer) if _has_our_forward(layer) else _LAYER_REPLACED):
            return _Tree(reason, [])
    if layers and family.blocks(layers[0]).attention.head_dim > MAX_HEAD_DIM:
        return _Tree(f"its heads are wider than {MAX_HEAD_DIM}", [])
    inside = modules_in_encoder(base)
    _warn_of_hub_kernels(base, inside)
    embeddings_kind = None if family.embeddings_class is None else type(base.embeddings)
    return _Tree(_hooked(inside), _kinds_of([base, *inside]), embeddings_kind, _kinds_of(layers))


def _altered_encoder(base: Stock) -> str | None:
    return _altered(base, [base, *modules_in_encoder(base)])


def _warn_of_hub_kernels(base: Stock, modules: Sequence[nn.Module]) -> None:
    """They get there if the user asks for them, or through a model around the encoder that `optimize` never saw."""
    for module in modules:
        if "_kernel_repo" in module.__dict__:
            advice = "Unless you chose that, call mlmfast.optimize on the outermost model"
            warn_once(base, f"its {type(module).__name__} runs a kernel from the hub in place of ours. {advice}")
            return


def _head_obstacle(model: Stock, request: Request) -> str | None:
    """Why a head cannot hand its encoder a packed call, if it cannot."""
    base = model.base_model
    if not (_has_our_forward(base) and _reaches_our_forward(type(base))) or has_user_hook(base):
        return "its encoder is replaced, wrapped or hooked"
    reason = family_of(model).head_obstacle(model, request)
    if reason is not None or model._head.task not in (HeadKind.MASKED_LM, HeadKind.PRE_TRAINING):
        return reason
    survey = _survey_of_head(model)  # These heads take packed rows back from the encoder.
    tree = survey.remembered(_head_tree, model)
    reason = tree.obstacle or unrecognised(*tree.kinds)
    return reason or survey.remembered(_altered_head, model)


def _children_of_head(model: Stock) -> list[nn.Module]:
    base = model.base_model
    return [module for module in model._modules.values() if module is not base]


def _survey_of_head(model: Stock) -> Survey:
    return survey_of(model, _children_of_head(model))


def _head_tree(model: Stock) -> _Tree:
    inside = modules_under(_children_of_head(model))
    return _Tree(replaced(model, model._head.expected) or _hooked(inside), _kinds_of(inside))


def _altered_head(model: Stock) -> str | None:
    return _altered(model, modules_under(_children_of_head(model)))


def has_head_of_its_own(model: Stock) -> bool:
    """Whether the head has code that may mix positions, as an LSTM in the classifier's place does."""
    inside = modules_under(_children_of_head(model))
    for module in inside:
        if not is_position_wise(module) or "forward" in module.__dict__:
            return True
    return (_hooked(inside) or unrecognised(*_kinds_of(inside)) or _patched_instance(inside)) is not None
