"""Checks of a model that run as plain Python, even while torch.compile traces its call."""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

Check = Callable[..., str | None]
_models: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()  # torch 2.11 cannot pass a module out of a trace.
_checks: list[Check] = []


def remember(model: nn.Module) -> None:
    _models[id(model)] = model


def untraced(check: Check) -> Check:
    """`check` takes a model that was remembered, and constants. A compiled graph keeps the answer that it got."""
    number = len(_checks)
    _checks.append(check)

    @functools.wraps(check)
    def call(model: nn.Module, *constants: Any) -> str | None:
        if torch.compiler.is_dynamo_compiling():
            return _by_number(number, id(model), *constants)
        return check(model, *constants)

    return call


@torch.compiler.assume_constant_result
def _by_number(check: int, model: int, *constants: Any) -> str | None:
    return _checks[check](_models[model], *constants)
