"""What an op is, and the plain way to run one: at once, under torch's autograd. `programs/` has the other way."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from mlmfast.kernels.interface import Kernels
from mlmfast.ops.first_order import first_order

Tensors = Sequence[Tensor | None]


class Rows(NamedTuple):
    """A [rows, width] matrix. Beside an fp32 one, the norm that wrote it may have written a copy for the products.

    The copy stands in for a cast, so it has no gradient of its own. Drop it where other code could change the values.
    """

    values: Tensor
    copy: Tensor | None = None


class Forward(NamedTuple):
    outputs: Tensors
    saved: Tensors = ()  # for the backward pass
    copy: Tensor | None = None  # of the first output


class Pass(Protocol):
    """What one pass of one op is given."""

    @property
    def kernels(self) -> Kernels: ...

    @property
    def wanted(self) -> Sequence[bool]:
        """For each of the op's tensors, whether it needs a gradient."""

    def own(self, tensor: Tensor) -> Tensor:
        """The tensor or a copy, to be changed in place. In a forward pass, no later op may read the tensor."""

    def take_gradient(self, place: int) -> Tensor | None:
        """What later ops have found of this tensor's gradient. An op that takes it adds its own part to it."""


class Op(Protocol):
    """It holds settings and index tensors. Whatever may have a gradient comes in `tensors`."""

    def forward(self, run: Pass, tensors: Tensors) -> Forward: ...

    def backward(self, run: Pass, upstream: Tensors, saved: Tensors) -> Tensors:
        """From a gradient for each output to one for each of its tensors."""


class Runner(Protocol):
    @property
    def kernels(self) -> Kernels: ...

    @property
    def dtype(self) -> torch.dtype:
        """Of the products."""

    def next_part(self, dtype: torch.dtype) -> "Runner":
        """For what follows, such as the next layer, whose gradients should not wait for the earlier part's."""

    def apply(self, op: Op, *tensors: Tensor | None) -> Tensors:
        """The op's outputs, and then its copy."""

    def call(self, function: Callable[..., Tensor], *args: Any, width: int | None, dtype: torch.dtype) -> Tensor:
        """For work that only torch can differentiate, such as an adapter. Its result has a row for each of the first
        tensor among its arguments, and is cast to `dtype`. `width` is the expected one, if that is known."""


class Eager(NamedTuple):
    kernels: Kernels
    dtype: torch.dtype

    def next_part(self, dtype: torch.dtype) -> "Eager":
        return Eager(self.kernels, dtype)

    def apply(self, op: Op, *tensors: Tensor | None) -> Tensors:
        is_training = torch.is_grad_enabled()
        wanted = [is_training and tensor is not None and tensor.requires_grad for tensor in tensors]
        run = _EagerPass(self.kernels, wanted)
        if is_training:
            return _Applied.apply(op, run, *tensors)
        outputs, _, copy = op.forward(run, tensors)
        return *outputs, copy

    def call(self, function: Callable[..., Tensor], *args: Any, width: int | None, dtype: torch.dtype) -> Tensor:
        return function(*args).to(dtype)


class _EagerPass(NamedTuple):
    kernels: Kernels
    wanted: Sequence[bool]

    def own(self, tensor: Tensor) -> Tensor:
        return tensor.clone(memory_format=torch.contiguous_format)

    def take_gradient(self, place: int) -> Tensor | None:
        return None  # Autograd adds them up.


class _Applied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Op, run: _EagerPass, *tensors: Tensor | None) -> Any:
        outputs, saved, copy = op.forward(run, tensors)
        ctx.save_for_backward(*saved)
        ctx.op, ctx.run = op, run
        return *outputs, copy

    @staticmethod
    @first_order
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        gradients = ctx.op.backward(ctx.run, upstream[:-1], ctx.saved_tensors)
        kept = [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, ctx.run.wanted, strict=True)]
        return None, None, *kept


def present(tensor: Tensor | None) -> Tensor:
    """For a tensor that the op's own code guarantees."""
    assert tensor is not None
    return tensor
