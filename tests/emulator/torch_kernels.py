"""Stands in for torch's own CUDA kernels and for cuBLAS: each op runs its CPU twin, on the same memory.

What a card would refuse is still refused: tensors on two devices, and a wait during capture.
"""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch._decomp
from torch import Tensor
from torch._ops import OpOverload

from tests.emulator import graphs, native

Arguments = dict[str, Any]  # by name, in the schema's order

_CPU, _META = torch.device("cpu"), torch.device("meta")
# These launch nothing, so torch's own code for a card can stay.
_LAUNCHES_NOTHING = re.compile(
    r"empty|set_|resize_|as_strided|view|_reshape_alias|record_stream|is_pinned|_pin_memory|is_set_to|unfold$"
    r"|_local_scalar_dense|_fused_sdp_choice|_resize_output|_efficientzerotensor|_nested|_?cudnn|_has_"
)
# Their result, or its size, has to come back to the host.
_WAITS = {"nonzero", "masked_select", "equal", "_unique2", "unique_consecutive", "unique_dim", "bincount"}
_TAKES_HOST_TENSORS = {"_foreach_copy_", "index", "index_put_", "_index_put_impl_"}
_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch says that kernels are being overridden.
        for full_name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            namespace, _, name = full_name.partition("::")
            if namespace == "aten" and not _LAUNCHES_NOTHING.match(name.partition(".")[0]):
                _library.impl(name, _made_at_first_call(name), "CUDA", allow_override=True)
        _library.impl("copy_", _copy_, "CUDA", allow_override=True)
    # These have no twins, so torch makes convolutions and attention of plain ops.
    torch.backends.cudnn.enabled = False
    for kind in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(False)
    torch._C._jit_override_can_fuse_on_gpu(False)  # TorchScript would compile machine code.


def _made_at_first_call(name: str) -> Callable[..., Any]:
    twin = None

    def kernel(*args: Any, **kwargs: Any) -> Any:
        nonlocal twin
        if twin is None:
            packet, _, overload = name.partition(".")
            twin = Twin(getattr(getattr(torch.ops.aten, packet), overload or "default"))
        return twin(*args, **kwargs)

    return kernel


class Twin:
    def __init__(self, op: OpOverload) -> None:
        self.op, self.name, self.function = op, op.overloadpacket.__name__, _cpu_function(op)
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags
        arguments = op._schema.arguments
        self.positional = [argument.name for argument in arguments if not argument.kwarg_only]
        self.outs = [argument.name for argument in arguments if argument.is_out]
        # For each result, the argument that it is, or None for a new tensor.
        self.returned = [_argument_aliased_by(result, arguments) for result in op._schema.returns]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self.positional, args, strict=False)) | kwargs
        device = self._device_of(arguments)
        if self._waits(arguments):
            _wait_for(device)
        # An `out` without elements is resized to fit, which a view of the card's memory cannot be.
        unsized = [name for name in self.outs if isinstance(arguments[name], Tensor) and not arguments[name].numel()]
        with _below_autograd():
            on_host = _moved(arguments, _on_host)
            on_host |= {name: torch.empty(0, dtype=arguments[name].dtype, device=_CPU) for name in unsized}
            if not graphs.is_capturing():
                results = self._compute(on_host, device)
                returned, targets = self._make_room(results, arguments, unsized, device)
                _deliver(results, targets)
            else:
                returned, targets = self._make_room(self._shapes(arguments, unsized), arguments, unsized, device)
                replay = partial(self._replay, on_host, device, targets, _addresses([*arguments.values(), *returned]))
                graphs.submit(replay, torch.cuda.current_stream(device).cuda_stream)
        return returned[0] if len(returned) == 1 else tuple(returned) or None

    def _shapes(self, arguments: Arguments, unsized: list[str]) -> list[Any]:
        """The results without their values, which a capture cannot know."""
        if unsized or None in self.returned:
            return self._call(_moved(arguments, _on_meta))
        return [arguments[name] for name in self.returned]

    def _make_room(
        self, results: list[Any], arguments: Arguments, unsized: list[str], device: torch.device
    ) -> tuple[list[Any], list[Any]]:
        """What the op returns on the card, and the host's view of each that a result must still be copied to."""
        returned, targets = [], []
        for name, result in zip(self.returned, results, strict=True):
            if name is None:
                on_card = _moved_value(result, partial(_empty_on, device))
            elif name in unsized:
                on_card = arguments[name].resize_(result.shape)
            else:
                on_card = arguments[name]
            returned.append(on_card)
            targets.append(_moved_value(on_card, _on_host) if name is None or name in unsized else None)
        return returned, targets

    def _device_of(self, arguments: Arguments) -> torch.device:
        tensors = list(_tensors_in(arguments.values()))
        device = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
        if device is None:
            return torch.empty(0, device=arguments["device"]).device
        is_mixed = any(tensor.device != device and (tensor.is_cuda or tensor.ndim) for tensor in tensors)
        if is_mixed and self.name not in _TAKES_HOST_TENSORS:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {self.op}")
        return device

    def _waits(self, arguments: Arguments) -> bool:
        if self.name == "index":
            return any(index.dtype == torch.bool for index in _tensors_in(arguments["indices"]))
        return self.name in _WAITS

    def _call(self, arguments: Arguments) -> list[Any]:
        args = [arguments[name] for name in self.positional if name in arguments]
        kwargs = {name: value for name, value in arguments.items() if name not in self.positional}
        result = self.function(*args, **kwargs)
        return [result] if len(self.returned) == 1 else list(result or ())

    def _compute(self, on_host: Arguments, device: torch.device) -> list[Any]:
        if not self.is_random:
            return self._call(on_host)
        # The card's generator seeds the host's, and advances as a real kernel would make it.
        generator = on_host.get("generator") or torch.cuda.default_generators[device.index]
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed((generator.initial_seed() + 1_000_003 * generator.get_offset()) % 2**63)
            generator.set_offset(generator.get_offset() + 4)
            return self._call(on_host | {"generator": None} if "generator" in on_host else on_host)

    def _replay(self, on_host: Arguments, device: torch.device, targets: list[Any], addresses: list[int]) -> None:
        _check_allocated(addresses, self.name)
        with _below_autograd():
            _deliver(self._compute(on_host, device), targets)


def _cpu_function(op: OpOverload) -> Callable[..., Any]:
    """The op itself, except where only a card has it."""
    name, overload = op.overloadpacket.__name__, op._overloadname
    if name in ("mm", "addmm", "bmm", "baddbmm"):
        return partial(_product, getattr(torch, name))
    if name == "addmm_":
        return lambda total, *factors, **scales: _product(torch.addmm, total, *factors, out=total, **scales)
    if name.startswith("_fused_rms_norm"):
        return torch._decomp.decomposition_table[op]
    if name in ("_softmax", "_log_softmax") and overload == "default":
        return lambda values, dim, widens: op(values.float() if widens else values, dim, False)
    if name in ("_softmax_backward_data", "_log_softmax_backward_data") and overload == "default":
        return lambda upstream, output, dim, dtype: op(upstream, output, dim, upstream.dtype).to(dtype)
    if overload.startswith("Tensor") and "Scalar" in op.overloadpacket.overloads():
        return op.overloadpacket  # A number that torch wrapped in a tensor arrives here as a number.
    return op


def _product(multiply: Callable[..., Tensor], *args: Any, out: Tensor | None = None, **scales: Any) -> Tensor:
    """As cuBLAS does, it sums in fp32 or wider and rounds once: to a last argument's dtype, or else to the factors'."""
    *tensors, dtype = args if isinstance(args[-1], torch.dtype) else (*args, args[-1].dtype)
    *addend, left, right = tensors
    if left.dtype != right.dtype or any(own.dtype not in (left.dtype, dtype) for own in addend):
        raise RuntimeError(f"a product's tensors must have the same dtype, but got {[own.dtype for own in tensors]}")
    wide = torch.promote_types(left.dtype, torch.float32)
    result = multiply(*(tensor.to(wide) for tensor in tensors), **scales).to(dtype)
    if out is None:
        return result
    return (out if out.numel() else out.resize_(result.shape)).copy_(result)


def _copy_(to: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    device = to.device if to.is_cuda else source.device
    if to.device != source.device:
        if graphs.is_capturing():
            raise RuntimeError("a transfer between devices during capture")
        if not non_blocking:
            _wait_for(device)
    host_to, host_source, addresses = _on_host(to), _on_host(source), _addresses([to, source])

    def copy() -> None:
        _check_allocated(addresses, "copy_")
        with _below_autograd():
            host_to.copy_(host_source)

    graphs.submit(copy, torch.cuda.current_stream(device).cuda_stream if graphs.is_capturing() else None)
    return to


def _argument_aliased_by(result: torch.Argument, arguments: list[torch.Argument]) -> str | None:
    if result.alias_info is None:
        return None
    aliases = result.alias_info.before_set
    return next(own.name for own in arguments if own.alias_info and own.alias_info.before_set == aliases)


@contextmanager
def _below_autograd() -> Iterator[None]:
    with torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableTorchDispatch():
        yield


def _wait_for(device: torch.device) -> None:
    """A real wait, which a capture and `set_sync_debug_mode` both notice."""
    torch.empty(1, device=device).item()


def _tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def _moved(arguments: Arguments, move: Callable[[Any], Any]) -> Arguments:
    return {name: _moved_value(value, move) for name, value in arguments.items()}


def _moved_value(value: Any, move: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return [_moved_value(item, move) for item in value]
    return move(value) if isinstance(value, Tensor | torch.device) else value


def _on_host(value: Tensor | torch.device) -> Tensor | torch.device:
    """The same memory as a CPU tensor, which does not keep it alive."""
    if isinstance(value, torch.device):
        return _CPU
    if not value.is_cuda:
        return value
    storage = value.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
    view = torch.empty(0, dtype=value.dtype, device=_CPU)
    view.set_(alias, value.storage_offset(), value.shape, value.stride())
    torch._C._set_neg(view, value.is_neg())  # torch leaves a lazy negation to the kernel of a copy.
    return view


def _on_meta(value: Tensor | torch.device) -> Tensor | torch.device:
    if isinstance(value, torch.device):
        return _META
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_META) if value.is_cuda else value


def _empty_on(device: torch.device, like: Tensor) -> Tensor:
    return torch.empty_like(like, device=device)


def _deliver(results: list[Any], targets: list[Any]) -> None:
    for result, target in zip(results, targets, strict=True):
        if isinstance(target, Tensor):
            target.copy_(result)
        elif isinstance(target, list):
            _deliver(result, target)


def _addresses(values: Any) -> list[int]:
    return [tensor.data_ptr() for tensor in _tensors_in(values) if tensor.is_cuda and tensor.numel()]


def _check_allocated(addresses: list[int], name: str) -> None:
    if not all(map(native.library.emulator_is_allocated, addresses)):
        raise graphs.CudaError(f"a graph's {name} uses memory that was freed after the capture")
