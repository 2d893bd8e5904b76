"""Refusing a config that asks for another model than transformers would build from it."""

import difflib
import inspect
import re
import sys
from typing import Any

import transformers

from mlmfast.errors import UsageError
from mlmfast.models.engine.family import Family

_ANOTHER_MODEL = "so it would run as another model"
# The kinds of position that a family's code has. None where it is always rotary, whatever a config calls that.
_ALWAYS_ROTARY = ("modernbert", "eurobert", "nomic_bert", "gte", "jina_embeddings_v3", "esmc")
_POSITIONS = {"esm": ("absolute", "rotary")} | dict.fromkeys(_ALWAYS_ROTARY)
# Published configs hold these beside keys of like names, and no code reads them.
_LEFT_OVER = re.compile(r"pooler_|gradient_checkpointing|position_embedding_type|directionality|output_past|use_cache")


def check_config(name: str, config: Any, family: Family | None) -> None:
    """`family` is None for one that mlmfast lacks."""
    attention = config._attn_implementation
    if attention is not None and "/" in attention:
        raise UsageError(f"{name}: its attn_implementation is {attention}, which is code from the hub and is never run")
    if family is not None and family.adopted_settings is not None:
        _check_adopted(name, config, family.adopted_settings(config))
    else:
        check_own_code(name, getattr(config, "auto_map", None), "config.json")

    kind, kinds = getattr(config, "position_embedding_type", None), _POSITIONS.get(config.model_type, ("absolute",))
    is_unread = family is not None or "position_embedding_type" not in _keys_read(config)
    if is_unread and kind is not None and kinds is not None and kind not in kinds:
        raise UsageError(
            f"{name}: its position_embedding_type is {kind!r}, but transformers' {config.model_type} has no such "
            f"positions, {_ANOTHER_MODEL}"
        )


def check_own_code(name: str, auto_map: Any, file: str) -> None:
    """`auto_map` is a mapping from Auto classes, or in an old tokenizer's settings a list."""
    if auto_map:
        raise UsageError(
            f"{name}: the auto_map of its {file} names code of its own, which is never run, and without which it may "
            "give other results. If that code only repeats transformers', remove the key"
        )


def _check_adopted(name: str, config: Any, computed: Any) -> None:
    for key, value in computed.items():
        saved = vars(config).get(key, value)
        if saved != value and (saved or value):
            raise UsageError(
                f"{name}: its {key} is {saved!r}, which only the checkpoint's own code reads. transformers computes "
                f"as if it were {value!r}, {_ANOTHER_MODEL}. To accept that, remove the key from config.json"
            )


def check_keys_are_read(name: str, config: Any, saved: dict[str, Any]) -> None:
    """For a model that is built anew, where no weight's shape would show a mistyped key.

    A published config has keys that nothing reads any more. There, only one that contradicts a like key is refused.
    """
    known = _keys_read(config)
    is_published = "transformers_version" in saved or "architectures" in saved
    for key, value in saved.items():
        if key in known or key.startswith("_") or key.endswith("_token_id") or _LEFT_OVER.match(key):
            continue
        meant = _key_meant(key, sorted(own for own in known if hasattr(config, own)))
        if not is_published or (meant is not None and _contradicts(value, getattr(config, meant))):
            advice = "; remove it" if meant is None else f"; write {meant}"
            raise UsageError(f"{name}: its config sets {key}, which {config.model_type} never reads{advice}")


def _key_meant(key: str, keys: list[str]) -> str | None:
    """One that has the same words and one more, or else nearly the same letters."""
    words = set(key.split("_"))
    longer = [own for own in keys if len(words) > 1 and words < set(own.split("_"))]
    return next(iter(longer or difflib.get_close_matches(key, keys, 1, cutoff=0.8)), None)


def _contradicts(value: Any, other: Any) -> bool:
    return type(value) is type(other) and value != other


def _keys_read(config: Any) -> set[str]:
    """The config's own fields, and whatever its code or its model's asks it for."""
    kind = type(config)
    keys = {*kind().to_dict(), *kind.attribute_map, "torch_dtype", "num_labels", "attn_implementation"}
    modules = [kind.__module__]
    if kind in transformers.MODEL_MAPPING:
        modules.append(transformers.MODEL_MAPPING[kind].__module__)
    for module in modules:
        source = inspect.getsource(sys.modules[module])
        keys.update(re.findall(r"""(?:config\.|config, ["']|kwargs\.(?:pop|get)\(["'])(\w+)""", source))
    return keys | ({"rope_theta", "rope_scaling"} if "rope_parameters" in keys else set())
