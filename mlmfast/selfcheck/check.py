"""What `mlmfast check` proves on the machine at hand."""

import math
import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

import mlmfast
from mlmfast.kernels import cpu_backend, native
from mlmfast.kernels.cpu_backend import calls
from mlmfast.kernels.packing import Limits, pack
from mlmfast.ops.backend import backend_name
from mlmfast.ops.triton_support import triton_obstacle
from mlmfast.reference import packing, sampling
from mlmfast.sampling.replacements import alias_table
from mlmfast.sampling.sampler import MaskSampler
from mlmfast.selfcheck.product_proofs import prove_prepared_product
from mlmfast.selfcheck.proofs import Prover

_VOCAB_SIZE, _MASK_ID, _LENGTHS = 100, 1, (700, 0, 1, 300, 37)
_OWN_THREADS = "started for each kernel, because torch shows no OpenMP runtime"


class Verdict(NamedTuple):
    kernel: str
    backend: str  # `native` for sampling and packing
    precision: str
    share: float  # of the tolerance; integer kernels give 0 or inf
    detail: str

    @property
    def passed(self) -> bool:
        return self.share <= 1


def environment(device: torch.device) -> dict[str, str]:
    versions = {
        name: metadata.version(name) if find_spec(name) else "absent" for name in ("torch", "triton", "transformers")
    }
    return {
        "mlmfast": mlmfast.__version__,
        "python": platform.python_version(),
        **versions,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "backend": backend_name(device, torch.float32),
        "instruction set": calls.instruction_set(),
        "CPU threads": f"{torch.get_num_threads()}, " + ("torch's own" if calls.torchs_openmp() else _OWN_THREADS),
        "native module": _native_places(device),
    }


def _native_places(device: torch.device) -> str:
    if not native.module().with_cuda:
        return "host only (built without nvcc)"
    obstacle = native.device_obstacle(device.index) if device.type == "cuda" else None
    return "host and CUDA" if obstacle is None else f"host only ({obstacle})"


def verdicts(device: torch.device, precisions: dict[str, torch.dtype]) -> Iterator[Verdict]:
    """The Triton kernels are left out where Triton cannot run, since nothing can call them there."""
    yield _judge("sampling", "native", "integer", partial(_prove_sampling, device))
    yield _judge("packing", "native", "integer", partial(_prove_packing, device))
    in_fp32, in_bf16 = (Prover("cpu", dtype, kernels=cpu_backend) for dtype in (torch.float32, torch.bfloat16))
    yield _judge("matrix product", "cpu", "fp32", partial(in_fp32.product, 101, 523, 211))
    yield _judge("matrix product", "cpu", "bf16", partial(in_bf16.product, 101, 1543, 211))
    for precision, dtype in {"fp32": torch.float32, "bf16": torch.bfloat16, "int8": torch.int8}.items():
        yield _judge("prepared product", "cpu", precision, partial(prove_prepared_product, dtype, 101, 1543, 211))
    for precision, dtype in precisions.items():
        yield from _prove_kernels(Prover("cpu", dtype, kernels=cpu_backend), precision)
    if triton_obstacle(device) is None:
        for precision, dtype in precisions.items():
            yield from _prove_kernels(Prover(device, dtype), precision)


def _prove_kernels(prover: Prover, precision: str) -> Iterator[Verdict]:
    proofs = {
        "attention": partial(prover.attention, [70, 0, 1, 150], tail=3),
        "attention, dropout": partial(prover.attention, [9, 30], [140, 33], used=[131, 33], rate=0.1),
        "attention, window": partial(prover.attention, [100, 7], head_dim=26, window=9),
        "attention, shared keys": partial(prover.attention, [40, 9], sharing=3, head_dim=32, rate=0.1),
        "attention, relative bias": partial(prover.attention, [70, 1, 9], terms=["bias"], rate=0.1),
        "attention, disentangled": partial(prover.attention, [70, 1, 9], terms=["keys", "queries"], rate=0.1),
        "cross-entropy": partial(prover.cross_entropy, 13, 40, 9001),
        "embeddings": partial(prover.embeddings, 150, 96, rate=0.1),
        "residual and LayerNorm": partial(prover.residual_norm, 37, 768, rate=0.1),
        "fp32 stream": partial(prover.post_norm_stream, 37, 768, rate=0.1),
        "bias and GELU": partial(prover.bias_activation, 37, 1000),
        "pre-norm": partial(prover.pre_norm, 37, 768, rate=0.1),
        "RMSNorm": partial(prover.rms_norm, 37, 768),
        "SwiGLU": partial(prover.gated_activation, 37, 300, function="silu"),
        "gated GELU": partial(prover.gated_activation, 37, 300, rate=0.1),
        "rotary positions": partial(prover.rotary, 37, 3, 64),
        "gather": partial(prover.gather_rows, 37, 312),
        "scaled branch": partial(prover.scaled_branch, 37, 312),
        "mean pooling": partial(prover.segment_means, 37, 312),
        "cast and join": partial(prover.cast_and_join, 37, 312),
    }
    for kernel, proof in proofs.items():
        yield _judge(kernel, prover.kernels.NAME, precision, proof)


def _judge(kernel: str, backend: str, precision: str, proof: Callable[[], dict[str, float]]) -> Verdict:
    try:
        worst, share = max(proof().items(), key=lambda item: item[1])
    except Exception as error:  # A kernel that cannot run here has failed, and the others still get their turn.
        return Verdict(kernel, backend, precision, math.inf, f"{type(error).__name__}: {error}")
    return Verdict(kernel, backend, precision, share, worst if share else "")


def _ragged_ids() -> torch.Tensor:
    ids = torch.randint(2, _VOCAB_SIZE, (len(_LENGTHS), max(_LENGTHS)), generator=torch.Generator().manual_seed(0))
    return ids * (torch.arange(max(_LENGTHS)) < torch.tensor(_LENGTHS)[:, None])


def _identical(ours: Any, expected: Any) -> float:
    return 0.0 if ours == expected else math.inf


def _prove_sampling(device: torch.device) -> dict[str, float]:
    ids, counts = _ragged_ids(), torch.arange(_VOCAB_SIZE)
    words, table, shares = (ids % 3 > 0).cumsum(1), alias_table(counts <= _MASK_ID, counts).tolist(), {}
    define = partial(sampling.mask_sequence, step=7, mask_token_id=_MASK_ID, special_token_ids=(0, _MASK_ID))
    for strategy in sampling.STRATEGIES:
        sampler = MaskSampler(_VOCAB_SIZE, _MASK_ID, [0], strategy=strategy, token_counts=counts, seed=5)
        masked = sampler(ids.to(device), step=7, word_ids=words.to(device))
        expected = [
            define(tokens, seed=5, example=row, replacements=table, strategy=strategy, word_ids=words[row].tolist())
            for row, tokens in enumerate(ids.tolist())
        ]
        shares[strategy] = _identical(
            list(zip(masked.input_ids.tolist(), masked.labels.tolist(), strict=True)), expected
        )
    return shares


def _prove_packing(device: torch.device) -> dict[str, float]:
    ids = _ragged_ids().to(device)
    mask, labels = (ids != 0) & (ids % 11 != 0), torch.where(ids % 7 == 1, ids, -100)
    limits = Limits(vocab_size=_VOCAB_SIZE, class_count=_VOCAB_SIZE)
    arrays: dict[str, Any] = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    packed, _ = pack(ids.shape, ids.device, limits, max_length=ids.shape[1], pad_token_id=0, read=True, **arrays)
    expected = packing.pack(ids, mask, labels, 0)
    return {name: _identical(getattr(packed, name).tolist(), values.tolist()) for name, values in expected.items()}
