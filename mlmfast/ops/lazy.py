"""A tensor whose values are computed when they are first read.

Its shape, dtype and place in the autograd graph exist from the start, so what only passes outputs on, as Trainer,
accelerate, DDP and FSDP do, leaves it unread.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mlmfast.ops.first_order import first_order

_FACTS = ("shape", "dtype", "device", "layout", "ndim", "is_cuda", "is_cpu", "is_meta", "requires_grad", "grad_fn")
# What needs no values, and the two copies that accelerate and DDP make of every output, which stay lazy.
_WITHOUT_READING = {
    *(getattr(Tensor, name).__get__ for name in (*_FACTS, "_base", "is_leaf", "is_sparse", "is_nested")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point, torch.is_floating_point),
    *(Tensor.register_hook, Tensor.float, Tensor.clone),
}
_COPIES = (torch.ops.aten.clone.default, torch.ops.aten._to_copy.default)


class Value:
    """Computed once, outside autograd. It lives as long as some tensor that could still be read needs it."""

    def __init__(self, compute: Callable[[], Tensor], watchers: list[Any] | None = None) -> None:
        self.watchers = [] if watchers is None else watchers  # the user's, of its gradient or a copy's
        self._compute: Callable[[], Tensor] | None = compute
        self._result: Tensor | None = None
        self._copies: WeakSet[Value] = WeakSet()

    @property
    def is_computed(self) -> bool:
        return self._result is not None

    def copy(self, dtype: torch.dtype) -> "Value":
        copy = Value(lambda: self._computed().to(dtype, copy=True), self.watchers)
        self._copies.add(copy)
        return copy

    def read(self) -> Tensor:
        """The reader may change it in place, so the copies that were asked for earlier are made first."""
        for copy in list(self._copies):
            copy._computed()
        return self._computed()

    def _computed(self) -> Tensor:
        if self._result is None:
            assert self._compute is not None
            with torch.inference_mode(False):
                self._result, self._compute = self._compute(), None
        return self._result


class LazyTensor(Tensor):
    """Any use of it is a use of one plain tensor, which is made at the first."""

    _value: Value
    _plain: Tensor | None

    def __new__(cls, value: Value, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Self:
        tensor: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        tensor._value, tensor._plain = value, None
        return tensor

    @torch.compiler.disable
    def _as_plain(self) -> Tensor:
        if self._plain is None:
            values = self._value.read()
            with torch.inference_mode(False), torch.enable_grad(), torch._C.DisableTorchFunctionSubclass():
                self._plain = _InPlaceOf.apply(self, [values])
        is_in_a_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        if is_in_a_function and self._plain._version > 0 and self._plain.requires_grad:
            # Its gradient would go to this tensor, past the change.
            raise RuntimeError("these logits were changed in place; give an autograd.Function what that op returned")
        return self._plain

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.retain_grad or (function is Tensor.register_hook and not _is_torchs(args[-1])):
            args[0]._value.watchers.append(function)
        if function in _WITHOUT_READING and args and args[0]._plain is None:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        args, kwargs = tree_map_only(LazyTensor, LazyTensor._as_plain, (args, kwargs or {}))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached by the lazy copies, and by native code that takes the tensor as it is."""
        options = kwargs or {}
        if function in _COPIES and options.keys() <= {"dtype"} and not args[0]._value.is_computed:
            with torch._C.DisableTorchFunctionSubclass():
                source, dtype = args[0], options.get("dtype", args[0].dtype)
                return LazyTensor(source._value.copy(dtype), source.shape, dtype, source.device)
        with torch.overrides.enable_reentrant_dispatch():  # Computing the values needs autograd and autocast.
            args, options = tree_map_only(LazyTensor, lambda tensor: tensor._value.read(), (args, options))
        return function(*args, **options)


def _is_torchs(hook: Any) -> bool:
    """Such as FSDP's, or the FLOP counter's, which wait for the gradient of any output."""
    home = str(getattr(getattr(hook, "func", hook), "__module__", ""))
    return home.startswith(("torch.distributed.", "torch.utils.", "torch.autograd."))


class _InPlaceOf(torch.autograd.Function):
    """The plain tensor's gradient is the lazy one's. The values come in a list, where autograd does not see them."""

    @staticmethod
    def forward(ctx: Any, lazy: LazyTensor, values: list[Tensor]) -> Tensor:
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return upstream, None


class Recipe:
    """How the values follow from some tensors."""

    def __init__(self, sources: Sequence[Tensor]) -> None:
        self.leaves = [source.detach().requires_grad_(source.requires_grad) for source in sources]
        self._result: Tensor | None = None

    def compute(self) -> Tensor:
        """From `leaves`, at which its graph ends."""
        raise NotImplementedError

    @property
    def is_computed(self) -> bool:
        return self._result is not None

    def values(self) -> Tensor:
        return self._with_graph().detach()

    def _with_graph(self) -> Tensor:
        if self._result is None:
            with torch.enable_grad():
                self._result = self.compute()
        return self._result

    def gradients(self, upstream: Tensor, keeps_graph: bool) -> list[Tensor | None]:
        result, trained = self._with_graph(), [leaf for leaf in self.leaves if leaf.requires_grad]
        found = iter(torch.autograd.grad(result, trained, upstream, retain_graph=keeps_graph, allow_unused=True))
        return [next(found) if leaf.requires_grad else None for leaf in self.leaves]


def lazy_tensor(recipe: Recipe, sources: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype) -> LazyTensor:
    """Its gradient reaches `sources`, from which the recipe's leaves were made."""
    return _Deferred.apply(recipe, shape, dtype, *sources)


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Recipe, shape: Sequence[int], dtype: torch.dtype, *sources: Tensor) -> LazyTensor:
        ctx.set_materialize_grads(False)  # DDP sends a gradient of None to every output.
        ctx.recipe = recipe
        return LazyTensor(Value(recipe.values), shape, dtype, sources[0].device)

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor | None) -> Any:
        recipe, keeps_graph = ctx.recipe, torch._C._autograd._get_current_graph_task_keep_graph()
        if not keeps_graph:  # As with saved tensors: a loss that is kept for a log must not hold the memory.
            ctx.recipe = None
        if upstream is None:
            return (None,) * len(ctx.needs_input_grad)
        if recipe is None:
            raise RuntimeError("Trying to backward through the graph a second time; give retain_graph=True")
        return None, None, None, *recipe.gradients(upstream, keeps_graph)
