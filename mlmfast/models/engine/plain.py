"""Whether a module is as transformers made it, so that its call may be skipped and its parameters read instead."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from mlmfast.kernels.memory import is_in_memory
from mlmfast.models.engine.family import Stock

# Hooks that only observe, and lose nothing if their module is skipped.
_PASSIVE_HOOK_HOMES = ("transformers.utils.output_capturing", "torch.utils.module_tracker")
# FSDP's first version and torch's activation checkpointing wrap a module, and pass their call on to it.
_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def is_fast(module: nn.Module) -> bool:
    return hasattr(type(module), "_stock_class")


def hooks_on(module: nn.Module) -> list[Any]:
    if not (module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks):
        return []
    kinds = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return active_hooks([hook for kind in kinds for hook in kind.values()])


def active_hooks(hooks: Iterable[Any]) -> list[Any]:
    return [hook for hook in hooks if not _home(hook).startswith(_PASSIVE_HOOK_HOMES)]


def _home(hook: Any) -> str:
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


def has_user_hook(module: nn.Module) -> bool:
    """FSDP's hooks, and the one that checkpointing puts on embeddings, must fire but do not mind packed shapes."""
    return any(
        not _home(hook).startswith("torch.distributed.")
        and not getattr(hook, "__name__", "").startswith("make_inputs_require_grad")
        for hook in hooks_on(module)
    )


def is_plain(module: nn.Module, stock: Any) -> bool:
    """Whether skipping the module's call, and reading its parameters instead, changes nothing."""
    if type(module) is not stock or "forward" in module.__dict__ or hooks_on(module):
        return False
    for own in module._parameters.values():
        if own is not None and not (type(own) in (nn.Parameter, Tensor) and is_in_memory(own)):
            return False
    return True


def runs_alone(module: Stock) -> bool:
    """Whether a call of this layer, or of these embeddings, would run our forward once and nothing else.

    It is then left out, and the stream's 16-bit copy may pass. A hook or a wrapper could change the stream unseen, and
    a checkpoint would keep the copy alive.
    """
    kind: Stock = type(module)
    if torch.compiler.is_compiling() or not is_fast(module) or kind.forward is not kind._our_forward:
        return False
    return has_a_bare_call(module) and not (
        torch_modules._global_backward_hooks or torch_modules._global_backward_pre_hooks
    )


def has_a_bare_call(module: Stock) -> bool:
    """As far as the module's own attributes go."""
    attributes = module.__dict__
    is_checkpointed = module.training and attributes.get("gradient_checkpointing")
    return not ("forward" in attributes or "_compiled_call_impl" in attributes or hooks_on(module) or is_checkpointed)


def modules_under(roots: list[Any]) -> list[nn.Module]:
    """Several times as quick as torch's `modules`. A module that is shared comes more than once."""
    for module in roots:  # The list grows by each module's children.
        if module is not None and module._modules:
            roots.extend(module._modules.values())
    return [module for module in roots if module is not None]


def unwrapped(module: Stock) -> Stock:
    for name in _WRAPPED:
        if name in module._modules:
            return unwrapped(module._modules[name])
    return module
