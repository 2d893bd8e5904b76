"""Recording the backward pass of a list of ops that were recorded forwards."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from mlmfast.kernels.interface import Kernels
from mlmfast.ops.passes.runner import Op
from mlmfast.recording.slots import Slot

# Slots, or None. Ops are typed for tensors, and take both.
Slots = Sequence[Any]


class Applied(NamedTuple):
    op: Op
    tensors: Slots
    wanted: list[bool]
    outputs: Slots
    saved: Slots


def record_backward(kernels: Kernels, ops: Sequence[Applied], upstream: dict[Slot, Slot]) -> dict[Slot, Slot]:
    """From the gradients of some outputs to those of the tensors that came from outside."""
    gradients = dict(upstream)
    for applied in reversed(ops):
        incoming = [gradients.pop(output, None) for output in applied.outputs]
        if all(gradient is None for gradient in incoming):
            continue
        run = _BackwardPass(kernels, applied, gradients, incoming)
        found: Slots = applied.op.backward(run, incoming, applied.saved)  # type: ignore[arg-type]
        for tensor, is_wanted, gradient in zip(applied.tensors, applied.wanted, found, strict=True):
            if is_wanted:
                gradients[tensor] = gradients[tensor] + gradient if tensor in gradients else gradient
    return gradients


class _BackwardPass:
    def __init__(self, kernels: Kernels, applied: Applied, gradients: dict[Slot, Slot], incoming: Slots) -> None:
        self.kernels, self.wanted = kernels, applied.wanted
        self._tensors, self._gradients = applied.tensors, gradients
        self._in_hand = [gradient for gradient in incoming if gradient is not None]

    def own(self, tensor: Any) -> Tensor:
        """One buffer may be the gradient of two values, as of a sum's two terms."""
        readers = sum(other.buffer is tensor.buffer for other in (*self._gradients.values(), *self._in_hand))
        is_ours_alone = readers == 1 and tensor.buffer in tensor.trace.stretch.made and tensor.is_contiguous()
        return tensor if is_ours_alone else tensor.clone()

    def take_gradient(self, place: int) -> Any:
        gradient = self._gradients.pop(self._tensors[place], None)
        if gradient is not None:
            self._in_hand.append(gradient)
        return gradient
