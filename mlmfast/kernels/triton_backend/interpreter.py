"""Makes Triton's interpreter treat bfloat16 as a card does, for the length of one launch.

The interpreter holds bfloat16 as raw 16-bit integers. Left alone, it multiplies those integers in `tl.dot`,
and truncates where a card rounds to nearest.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_lock = threading.Lock()  # The interpreter keeps its state in globals.
_stock_cast, _stock_dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot


def _widen(handle: TensorHandle) -> TensorHandle:
    if handle.dtype.scalar == tl.bfloat16:
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return TensorHandle(handle.data.astype(np.float32), tl.float32)


def _cast(builder: InterpreterBuilder, source: TensorHandle, target: tl.dtype) -> TensorHandle:
    if target.scalar == tl.bfloat16:
        rounded = torch.from_numpy(_widen(source).data).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
    return _stock_cast(builder, _widen(source) if source.dtype.scalar == tl.bfloat16 else source, target)


def _dot(builder: InterpreterBuilder, left: TensorHandle, right: TensorHandle, *rest: Any) -> TensorHandle:
    return _stock_dot(builder, _widen(left), _widen(right), *rest)


@contextmanager
def faithful_interpreter() -> Iterator[None]:
    if isinstance(tl.zeros, triton.JITFunction):
        raise RuntimeError("TRITON_INTERPRET was set after Triton was imported; set it before Python starts")
    if triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        raise RuntimeError(f"Triton 3.6's interpreter needs numpy<2.4, and this is numpy {np.__version__}")
    with (
        _lock,
        patch.multiple(InterpreterBuilder, cast_impl=_cast, create_dot=_dot),
        patch.object(interpreter, "_patch_lang", _once_for_each_module(interpreter._patch_lang)),
        np.errstate(all="ignore"),  # A card does not warn about overflow in lanes that are masked later.
    ):
        yield


def _once_for_each_module(patch_language: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The interpreter patches Triton's language anew at every call of a helper, which takes most of its time."""
    scopes: dict[str, Any] = {}

    def patch_once(function: Any) -> Any:
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return scopes[function.__module__]

    return patch_once
