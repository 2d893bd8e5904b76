"""Keeping the hub's kernels out of the models that we run.

transformers can download kernels for activations, RMSNorm and rotary positions, and newer releases do so by default:
as a model loads onto a card, and whenever it changes mode there. We have kernels for all of these, so the download
could only fail offline, or hide a module from ours. A model with a `kernel_config` keeps what its user chose.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MethodType
from typing import Any

import torch
import transformers
from torch import nn

from mlmfast.models.engine.plain import is_fast
from mlmfast.models.families import MODEL_TYPES

WITHOUT_HUB_KERNELS = {"use_kernels": False}  # for `from_pretrained`
_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")


def leave_out_hub_kernels(root: nn.Module) -> None:
    """Of each model in it that holds an encoder of ours. transformers switches them for a whole model at a time."""
    for model in root.modules():
        if _has_default_kernels(model) and any(map(is_fast, model.modules())):
            vars(model).update(_use_kernels=False, _kernels_mode=None)
            for module in _replaceable(model):
                _restore_forward(module)


def _has_default_kernels(model: nn.Module) -> bool:
    return bool(vars(model).get("_use_kernels")) and getattr(model, "kernel_config", None) is None


def _replaceable(model: nn.Module) -> Iterator[nn.Module]:
    for module in model.modules():
        yield from vars(module).get("_kernel_funcs", {}).values()  # functions that were made into modules
        if hasattr(type(module), "kernel_layer_name"):
            yield module


def _restore_forward(module: nn.Module) -> None:
    """transformers' own reset is missing from older releases, and in newer ones discards a user's patch too."""
    attributes = vars(module)
    if _is_borrowed(attributes.get("forward")):
        del attributes["forward"]
    elif _is_borrowed(attributes.get("_old_forward")):  # What accelerate's hook calls, under a `device_map`
        attributes["_old_forward"] = MethodType(type(module).forward, module)
    attributes.pop("_kernel_repo", None)


def _is_borrowed(forward: Any) -> bool:
    """A kernel is the `forward` of another class, bound to the module."""
    return isinstance(forward, MethodType) and getattr(forward.__func__, "__qualname__", "").endswith(".forward")


def loading_options(kind: Any, name: Any, options: Mapping[str, Any]) -> dict[str, bool]:
    """What to add to the options of `kind.from_pretrained(name)`. Any other family loads as it would without us."""
    if options.get("kernel_config") is not None:
        return {}
    config = getattr(kind, "config_class", None) or options.get("config")
    model_type = getattr(config, "model_type", None)
    if model_type is None and name is not None and _leaves_the_cpu(options):
        model_type = _saved_model_type(name, {key: options[key] for key in _HUB_OPTIONS if key in options})
    return WITHOUT_HUB_KERNELS if model_type in MODEL_TYPES else {}


def _leaves_the_cpu(options: Mapping[str, Any]) -> bool:
    """Nothing is fetched for a CPU, so an ordinary load is spared a second look at the hub."""
    is_placed = any(options.get(key) is not None for key in ("device_map", "quantization_config"))
    return is_placed or torch.get_default_device().type != "cpu"


def _saved_model_type(name: Any, hub_options: dict[str, Any]) -> str | None:
    """An adapter's is its base model's. What cannot be read is left for the load itself to report."""
    try:
        if adapter := transformers.utils.find_adapter_config_file(name, **hub_options):
            name = json.loads(Path(adapter).read_text()).get("base_model_name_or_path") or name
            hub_options = {key: value for key, value in hub_options.items() if key not in ("revision", "subfolder")}
        return transformers.PreTrainedConfig.get_config_dict(name, **hub_options)[0].get("model_type")
    except (OSError, ValueError):
        return None
