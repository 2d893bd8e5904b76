"""A config with some of its values changed, as `--config` asks."""

import difflib
from collections.abc import Mapping
from typing import Any

from mlmfast.errors import UsageError

# A config works these out from others, but only while they are not set.
_FOLLOWS = {
    "layer_types": ("num_hidden_layers", "global_attn_every_n_layers"),
    "head_dim": ("hidden_size", "num_attention_heads"),
    "num_key_value_heads": ("num_attention_heads",),
    "pooler_hidden_size": ("hidden_size",),
}
# Published configs name the rotary bases so. transformers has since moved them.
_ROTARY_BASES = {
    "rope_theta": "rope_parameters.rope_theta",
    "global_rope_theta": "rope_parameters.full_attention.rope_theta",
    "local_rope_theta": "rope_parameters.sliding_attention.rope_theta",
}
_NOT_SETTINGS: tuple[str, ...] = ("model_type", "architectures", "transformers_version", "_name_or_path", "dtype")
_NOT_SETTINGS += ("return_dict", "output_attentions", "output_hidden_states")  # of a call, and not of the model
_SIZES = ("_size", "_layers", "_heads", "_dim", "_theta", "max_position_embeddings", "local_attention")
_KINDS = {bool: "true or false", int: "a number", float: "a number", str: "a text", list: "a list", dict: "a mapping"}


def changed_config(config: Any, changes: Mapping[str, Any]) -> Any:
    """A new one. A key with dots reaches into a mapping."""
    values = {key: value for key, value in config.to_dict().items() if key not in _NOT_SETTINGS}
    if config.model_type == "modernbert":  # It reads this key, but has it only where it was given.
        values.setdefault("global_attn_every_n_layers", 3)
    changed_paths = {_set(values, key, value, config) for key, value in changes.items()}
    for key, sources in _FOLLOWS.items():
        if key not in changed_paths and changed_paths.intersection(sources):
            values.pop(key, None)
    try:
        return type(config)(**values, name_or_path=config.name_or_path, architectures=config.architectures)
    except Exception as error:  # Its validation has classes of its own, and names the cause in its last line.
        cause = str(error).strip().splitlines()[-1].strip()
        raise UsageError(f"--config does not give a valid {config.model_type}: {cause}") from error


def _set(values: dict[str, Any], key: str, value: Any, config: Any) -> str:
    """Returns the path that the key stands for."""
    paths = _paths(values)
    other_names = {name: path for name, path in (config.attribute_map | _ROTARY_BASES).items() if path in paths}
    path = other_names.get(key, key)
    if path not in paths:
        raise _unknown(key, config.model_type, sorted([*paths, *other_names]))
    *outer, last = path.split(".")
    for name in outer:
        values = values[name]
    _check_kind(key, values[last], value)
    values[last] = float(value) if type(values[last]) is float and type(value) is int else value
    return path


def _paths(values: Mapping[Any, Any]) -> list[str]:
    paths = []
    for key, value in values.items():
        if isinstance(key, str):
            paths.append(key)
            paths += [f"{key}.{inner}" for inner in _paths(value)] if isinstance(value, dict) else []
    return paths


def _unknown(key: str, model_type: str, known: list[str]) -> UsageError:
    alike = [own for own in known if key in own and "." not in own] or difflib.get_close_matches(key, known, 1)
    advice = f"; write {' or '.join(alike[:3])}" if alike else ""
    return UsageError(f"--config sets {key}, which is no setting of {model_type}{advice}")


def _check_kind(key: str, before: Any, value: Any) -> None:
    kind = _KINDS.get(type(before))
    if kind is not None and value is not None and _KINDS.get(type(value)) != kind:
        raise UsageError(f"--config sets {key} to {value!r}, but it must be {kind}")
    if "dropout" in key and kind == "a number" and not (value is not None and 0 <= value < 1):
        raise UsageError(f"--config sets {key} to {value!r}, but it must be from 0 to below 1")
    may_be_zero = key in ("type_vocab_size", "conv_kernel_size")
    if kind == "a number" and key.endswith(_SIZES) and not may_be_zero and (value is None or value <= 0):
        raise UsageError(f"--config sets {key} to {value!r}, but it must be above 0")


def renew_saved_frequencies(model: Any, changes: Mapping[str, Any]) -> None:
    """ESM keeps its rotary frequencies among its weights, where they would outlast a change of their base."""
    for name in model.state_dict() if "rope_theta" in changes else ():
        if name.endswith(".inv_freq"):
            rotary = model.get_submodule(name.removesuffix(".inv_freq"))
            rotary.inv_freq.copy_(rotary.compute_default_rope_parameters(model.config)[0])
