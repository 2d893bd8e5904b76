"""Running a part of a model after its call has returned, with the weights and the settings that it had in the call."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mlmfast.models.engine.family import Stock
from mlmfast.models.engine.plain import modules_under
from mlmfast.ops.backend import autocast_dtype
from mlmfast.ops.lazy import LazyTensor, Recipe, Value, lazy_tensor

_WAY_OUT = "Read them earlier, or give return_logits=True"
_held: "weakref.WeakKeyDictionary[Value, _Run]" = weakref.WeakKeyDictionary()


def can_run_later(part: nn.Module) -> bool:
    """Not if its weights exist only during its call: under FSDP, DataParallel, or a hook that fetches them."""
    for module in modules_under([part]):
        attributes = module.__dict__
        if "_is_fsdp_managed_module" in attributes or "_is_replica" in attributes or "forward" in attributes:
            return False
        for own in module._parameters.values():
            if own is not None and own.requires_grad and type(own) not in (nn.Parameter, Tensor):
                return False
    return True


def computed_later(
    compute: Callable[..., Tensor],
    part: nn.Module,
    inputs: Sequence[Tensor],
    shape: Sequence[int],
    dtype: torch.dtype,
    loss: Tensor,
) -> LazyTensor:
    """`compute(part, *inputs)`, when it is first read.

    If the loss's backward pass or an optimiser's step begins while the result is unread and still held, the trained
    weights of `part` are copied. Trainer, and any loop that keeps only the loss, has dropped the result by then.
    """
    run = _Run(compute, copy_of(part), inputs)
    result = lazy_tensor(run, [*inputs, *run.trained], shape, dtype)
    _held[result._value] = run
    _watch_optimizers()
    if loss.requires_grad:
        loss.register_hook(functools.partial(_before_backward, weakref.ref(result._value), result._value.watchers))
    return result


def _before_backward(value: "weakref.ref[Value]", watchers: list[Any], gradient: Tensor) -> None:
    if watchers:
        raise RuntimeError(
            "the loss was not computed from these logits, so their hook or retain_grad would miss its gradient; give "
            "return_logits=True"
        )
    if (held := value()) is not None:
        _held[held].keep_weights()


@functools.cache
def _watch_optimizers() -> None:
    """A fused optimiser changes weights without a trace."""

    def before_step(*arguments: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            for run in list(_held.values()):
                run.keep_weights()

    register_optimizer_step_pre_hook(before_step)


def copy_of(module: Stock) -> Stock:
    """It shares the tensors, and keeps the mode, the adapters and the submodules of this moment."""
    copy = object.__new__(type(module))
    children = {name: None if child is None else copy_of(child) for name, child in module._modules.items()}
    copy.__dict__.update(module.__dict__, _parameters=dict(module._parameters), _modules=children)
    return copy


class _Run(Recipe):
    def __init__(self, compute: Callable[..., Tensor], part: nn.Module, inputs: Sequence[Tensor]) -> None:
        parameters, device = list(_parameters_of(part)), inputs[0].device
        self._compute, self._part, self._input_count = compute, part, len(inputs)
        self._places = [(owner, name) for owner, name, own in parameters if own.requires_grad]
        self.trained = [owner[name] for owner, name in self._places]
        self._frozen = [(own, _version_of(own)) for _, _, own in parameters if not own.requires_grad]
        self._shared = [(own, _version_of(own)) for own in self.trained]  # whose memory is still the model's
        self._autocast_dtype, self._is_captured = autocast_dtype(device), is_capturing(device)
        super().__init__([*inputs, *self.trained])

    def keep_weights(self) -> None:
        if self._shared and not self.is_computed and not _has_changed(self._shared):
            inputs, weights = self.leaves[: self._input_count], self.leaves[self._input_count :]
            self.leaves = inputs + [weight.detach().clone().requires_grad_() for weight in weights]
            self._shared = []

    def compute(self) -> Tensor:
        inputs, weights = self.leaves[: self._input_count], self.leaves[self._input_count :]
        device, dtype = inputs[0].device, self._autocast_dtype
        if _has_changed(self._frozen + self._shared):
            raise RuntimeError(f"the logits are computed when first read, and a weight has changed since. {_WAY_OUT}")
        if self._is_captured and not is_capturing(device):
            raise RuntimeError(f"the logits are computed when first read, so the CUDA graph lacks them. {_WAY_OUT}")
        for (owner, name), weight in zip(self._places, weights, strict=True):
            owner[name] = weight
        with torch.autocast("cuda" if device.type == "meta" else device.type, dtype, enabled=dtype is not None):
            return self._compute(self._part, *inputs)


def _parameters_of(part: nn.Module) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    for module in modules_under([part]):
        for name, own in module._parameters.items():
            if own is not None:
                yield module._parameters, name, own


def _version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _has_changed(versions: list[tuple[Tensor, int]]) -> bool:
    return any(_version_of(tensor) != version for tensor, version in versions)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
