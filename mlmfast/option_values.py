"""Checking an option's value by its field's type, and giving it that type."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from enum import StrEnum
from numbers import Integral, Real
from typing import Any, get_args

from mlmfast.errors import UsageError

Labels = Sequence[str]
Numbers = Sequence[float]  # or in one text, with commas between
ConfigChanges = Mapping[str, Any]  # or texts of the form KEY=VALUE

# Each number's least and greatest value, where they are not the usual ones.
_USUAL_RANGE = (1, 10**9)
_RANGES = {
    **dict.fromkeys(("lr", "warmup", "decay", "weight_decay", "clip"), (0, math.inf)),
    **dict.fromkeys(("batch_size", "max_length"), (1, 10**6)),
    **dict.fromkeys(("batch_tokens", "micro_batch_tokens"), (1, 10**8)),
    "vocab_size": (1, 10**7),
    "epochs": (1e-9, 10**6),
    "seed": (0, 2**63 - 1),
    "dropout": (0, 0.99),
    "port": (0, 65_535),
    "mask_rate": (1e-9, 1),
}


def option_name(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def choice(kind: Any, name: str, value: Any) -> Any:
    if value not in list(kind):
        raise UsageError(f"{name} is {value!r}, but must be one of {', '.join(kind)}")
    return kind(value)


@dataclass(frozen=True, kw_only=True)
class Checked:
    def __post_init__(self) -> None:
        """Checks every field, of subclasses too, and gives it its own type."""
        for field in fields(self):
            value, kinds = getattr(self, field.name), _kinds_of(field.type)
            if value is not None or type(None) not in kinds:
                object.__setattr__(self, field.name, _checked(field.name, value, kinds))


def _kinds_of(annotation: Any) -> tuple[Any, ...]:
    return (Labels,) if annotation == Labels else get_args(annotation) or (annotation,)


def _checked(name: str, value: Any, kinds: tuple[Any, ...]) -> Any:
    if isinstance(kinds[0], type) and issubclass(kinds[0], StrEnum):
        return choice(kinds[0], option_name(name), value)
    if kinds[0] in (int, float):
        least, most = _RANGES.get(name, _USUAL_RANGE)
        is_number: bool = isinstance(value, Integral if kinds[0] is int else Real)
        if not (is_number and least <= value <= most and math.isfinite(value)):
            kind, end = "an integer" if kinds[0] is int else "a number", "on" if most == math.inf else f"to {most:,}"
            raise UsageError(f"{option_name(name)} is {value!r}, but must be {kind} from {least} {end}")
        return kinds[0](value)
    if kinds[0] == Labels:
        return tuple(map(str, [value] if isinstance(value, str | Real) else value)) or None
    if kinds[0] == Numbers:
        return _numbers(name, value)
    if kinds[0] == ConfigChanges:
        return _config_changes(value) or None
    return str(value) if kinds in ((str,), (str, type(None))) else value


def _numbers(name: str, value: Any) -> tuple[float, ...]:
    try:
        return tuple(float(own) for own in (value.split(",") if isinstance(value, str) else value))
    except (TypeError, ValueError):
        raise UsageError(f"{option_name(name)} is {value!r}, but must be numbers with commas between") from None


def _config_changes(value: Any) -> dict[str, Any]:
    """A value in a text is JSON, or else the text itself."""
    if isinstance(value, Mapping):
        try:
            return json.loads(json.dumps(dict(value)))
        except TypeError as error:
            raise UsageError(f"--config must hold what a config.json can: {error}") from None
    changes = {}
    for text in value if isinstance(value, list | tuple) else [value]:
        key, is_pair, given = (part.strip() for part in str(text).partition("="))
        if not (key and is_pair):
            raise UsageError(f"--config is {text!r}, but must be KEY=VALUE, such as num_hidden_layers=6")
        try:
            changes[key] = json.loads({"True": "true", "False": "false", "None": "null"}.get(given, given))
        except ValueError:
            changes[key] = given
    return changes
