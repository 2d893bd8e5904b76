"""The kernels between the products: beside torch's own ops, and beside a plain copy of as many bytes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.comparison import Contender, Setup, compare, forward_and_backward
from benchmarks.workloads import VOCAB_SIZE, WIDTH, workload
from mlmfast.kernels.interface import Dropout, Norm
from mlmfast.ops import differentiable
from mlmfast.ops.backend import select_backend
from mlmfast.ops.embeddings import Lookup, embeddings
from mlmfast.reference import rowwise

# The least that each must read and write, in bytes for each token, with bf16 activations.
BYTES_PER_TOKEN = {
    "residual_norm": 4 * 2 * WIDTH,
    "norm_backward": 4 * 2 * WIDTH,
    "bias_activation": 2 * 2 * 4 * WIDTH,
    "bias_activation_backward": 3 * 2 * 4 * WIDTH,
    "embeddings": (4 + 2 * 2) * WIDTH,
    "gather_rows": (2 + 4) * WIDTH,
    "column_sum": 2 * 3 * WIDTH,
    "cross_entropy": 2 * 2 * VOCAB_SIZE * 3 // 20,
}


@pytest.fixture(autouse=True)
def _needs_a_card(setup: Setup) -> None:
    if setup.device.type != "cuda":
        pytest.skip("these kernels run only on a CUDA card")


@pytest.mark.parametrize("kernel", BYTES_PER_TOKEN)
def test_beside_a_copy(benchmark: Any, setup: Setup, kernel: str) -> None:
    """The copy's ratio is the share of its bandwidth that the kernel reaches, any second-stage sum included."""
    tokens = setup.batch * setup.length
    source, target = torch.randn(2, tokens * BYTES_PER_TOKEN[kernel] // 8, device=setup.device)
    contenders = {
        "mlmfast": lambda: Contender(workload(kernel, setup.device, tokens)),
        "copy": lambda: Contender(lambda: target.copy_(source)),
    }
    compare(benchmark, setup, f"Bandwidth: {kernel}", contenders, tokens=tokens, as_graphs=True)


@pytest.mark.parametrize("op", ["residual_norm", "bias_activation", "embeddings"])
def test_beside_torch(benchmark: Any, setup: Setup, op: str) -> None:
    kernels = select_backend(setup.device, setup.dtype)
    tokens, seed, sizes = setup.batch * setup.length, kernels.draw_seed(setup.device), (VOCAB_SIZE, 2, 512)
    normal = partial(torch.randn, device=setup.device, dtype=setup.dtype)
    ids = [torch.randint(size, (tokens,), device=setup.device, dtype=torch.int32) for size in sizes]
    inputs = {
        "residual_norm": [normal(tokens, WIDTH), normal(tokens, WIDTH), normal(WIDTH), normal(WIDTH)],
        "bias_activation": [normal(tokens, 4 * WIDTH), normal(4 * WIDTH)],
        "embeddings": [*(normal(size, WIDTH).float() for size in sizes), normal(WIDTH).float(), normal(WIDTH).float()],
    }[op]
    upstream = normal(tokens, 4 * WIDTH if op == "bias_activation" else WIDTH)

    def ours(rate: float, *x: Tensor) -> Tensor:
        if op == "bias_activation":
            return differentiable.bias_activation(kernels, x[0], x[1], "gelu")
        norm, dropout = Norm(x[-2], x[-1], 1e-12), Dropout(seed if rate else None, 0, rate)
        if op == "residual_norm":
            return differentiable.residual_norm(kernels, x[0], norm, dropout=dropout, residual=x[1])
        lookups = [Lookup(table, table_ids) for table, table_ids in zip(x[:3], ids, strict=True)]
        return embeddings(kernels, lookups, norm, dropout, setup.dtype).rows

    def plain(rate: float, *x: Tensor) -> Tensor:
        """torch's ops under autograd, which a compiler can fuse. The torch backend's launchers are opaque to it."""
        if op == "bias_activation":
            return rowwise.bias_activation(x[0], x[1])
        if op == "residual_norm":
            return rowwise.residual_norm(F.dropout(x[0], rate), None, x[1], x[2], x[3], 1e-12)
        return F.dropout(rowwise.embeddings(list(x[:3]), ids, [None] * 3, x[3], x[4], 1e-12), rate).to(setup.dtype)

    def build(apply: Callable[..., Tensor], wrap: Callable[[Any], Any] = lambda function: function) -> Contender:
        timed = forward_and_backward(wrap(lambda *x: apply(0.1, *x)), *inputs, upstream=upstream)
        return replace(timed, results=forward_and_backward(partial(apply, 0.0), *inputs, upstream=upstream).run)

    contenders = {
        "mlmfast": partial(build, ours),
        "eager": partial(build, plain),
        "compiled": partial(build, plain, torch.compile),
    }
    compare(benchmark, setup, f"Forward and backward: {op}", contenders, tokens=tokens, as_graphs=True)
