"""Walks a full-size training step on meta tensors and counts it. Any host read or stray CPU tensor fails the walk.

python -m benchmarks.step_counts
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mlmfast
from mlmfast.kernels import native
from mlmfast.kernels.triton_backend import launch

_NATIVE_LAUNCHES = {"sample": 2, "pack": 4, "check_layout": 1}
_FREE_OPS = ("empty", "empty_like", "new_empty", "empty_strided", "detach", "_unsafe_view", "promote_types")


class Launch(NamedTuple):
    kernel: Any
    args: tuple[Any, ...]
    constants: dict[str, Any]

    @property
    def name(self) -> str:
        return self.kernel.__name__.removesuffix("_kernel")

    @property
    def bytes_moved(self) -> int:
        """With each tensor argument read or written once. Kernels that skip rows move less."""
        return sum(arg.numel() * arg.element_size() for arg in self.args if isinstance(arg, torch.Tensor))


@contextmanager
def recorded_launches() -> Iterator[list[Launch]]:
    """Collects the Triton launches made on meta tensors."""
    launches: list[Launch] = []
    with patch.object(launch, "rehearse", lambda *parts: launches.append(Launch(*parts))):
        yield launches


@contextmanager
def autocast_on_meta(dtype: torch.dtype) -> Iterator[None]:
    """`torch.autocast("cuda")` turns itself off on a machine without a card."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)


@dataclass
class StepCounts:
    tokens: int
    triton_launches: list[Launch] = field(default_factory=list)
    other_launches: Counter[str] = field(default_factory=Counter)
    product_dtypes: set[torch.dtype] = field(default_factory=set)
    flop: int = 0
    saved_bytes: int = 0

    @property
    def launches(self) -> int:
        return len(self.triton_launches) + self.other_launches.total()


class _Counter(TorchDispatchMode):
    def __init__(self, counts: StepCounts) -> None:
        super().__init__()
        self.counts = counts
        self.last_product: torch.Tensor | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if not all(tensor.is_meta for tensor in tensors):
            raise RuntimeError(f"{name} met a tensor that is not on the device")
        # A card adds a 16-bit product to fp32 in one launch. On meta tensors `add_product_` takes two.
        ends_product = name == "add" and any(tensor is self.last_product for tensor in tensors)
        if not op.is_view and name not in _FREE_OPS and not ends_product:
            self.counts.other_launches[name] += 1
        if name in ("mm", "addmm", "addmm_"):
            left, right = tensors[:2] if name == "mm" else tensors[1:3]
            self.counts.flop += 2 * left.numel() * right.shape[1]
            self.counts.product_dtypes.add(left.dtype)
        result = op(*args, **kwargs or {})
        if name not in _FREE_OPS:
            self.last_product = result if name == "mm" and result.dtype != tensors[0].dtype else None
        return result


def count_step(config: Any = None, batch: int = 32, length: int = 512) -> StepCounts:
    """Sampling, forward and backward in bf16 with fp32 parameters, on packed input. BERT-base by default."""
    config = config or transformers.BertConfig()
    with torch.device("meta"):
        model = mlmfast.AutoModelForMaskedLM.from_config(config).train()
        input_ids = torch.empty(1, batch * length, dtype=torch.int64)
        cu_seqlens = torch.empty(batch + 1, dtype=torch.int32)
    sampler = mlmfast.MaskSampler(config.vocab_size, 1, [0])
    sampler(input_ids, cu_seqlens=cu_seqlens, step=0)  # The first call copies its tables to the device.
    counts, saved = StepCounts(batch * length), {}

    def note_native(job: str, *args: Any, **kwargs: Any) -> None:
        counts.other_launches[job] += _NATIVE_LAUNCHES[job]

    def note_saved(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, torch.nn.Parameter):
            saved[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    with recorded_launches() as counts.triton_launches, patch.object(native, "run", note_native), _Counter(counts):
        masked = sampler(input_ids, cu_seqlens=cu_seqlens, step=0)
        with autocast_on_meta(torch.bfloat16), torch.autograd.graph.saved_tensors_hooks(note_saved, lambda x: x):
            packing = {"cu_seq_lens_q": cu_seqlens, "max_length_q": length, "max_labels": masked.max_labels}
            loss = model(input_ids=masked.input_ids, labels=masked.labels, **packing).loss
        loss.backward()
    counts.saved_bytes = sum(storage.nbytes() for storage in saved.values())
    # Attention counts as two products forward and four backward, whatever the kernels recompute.
    queries = [own.args[0] for own in counts.triton_launches if own.name == "attention_forward"]
    counts.flop += sum(6 * 2 * q.numel() * length for q in queries)
    return counts


if __name__ == "__main__":
    step = count_step()
    print(f"MFLOP per token: {step.flop / step.tokens / 1e6:.1f}")
    print(f"saved KB per token: {step.saved_bytes / step.tokens / 1e3:.1f}")
    print(f"launches: {step.launches}")
    print(dict(Counter(own.name for own in step.triton_launches) + step.other_launches))
