"""Attention, forward and backward, on 12 heads of 64 and a fixed number of tokens."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.comparison import Contender, Setup, compare, forward_and_backward
from benchmarks.rehearsal import sized
from benchmarks.workloads import HEADS, spread_lengths
from mlmfast import ops

HEAD_DIM = 64
_SHAPES = sized([(128, True), (512, True), (512, False), (2048, True), (8192, True)], [(32, True), (32, False)])


@pytest.mark.parametrize("rate", [0.1, 0.0], ids=["dropout", "plain"])
@pytest.mark.parametrize(("length", "full"), _SHAPES)
def test_attention(benchmark: Any, setup: Setup, length: int, full: bool, rate: float) -> None:
    batch = setup.batch * setup.length // length
    if batch == 0:
        pytest.skip(f"--batch times --length is less than one sequence of {length}")
    lengths = torch.tensor([length] * batch if full else spread_lengths(batch, length), device=setup.device)
    real, longest = torch.arange(length, device=setup.device) < lengths[:, None], int(lengths.max())
    cu_seqlens = F.pad(lengths.cumsum(0), (1, 0)).int()
    *padded, upstream = torch.randn(4, batch, length, HEADS, HEAD_DIM, device=setup.device, dtype=setup.dtype)
    upstream = upstream * real[..., None, None]
    boundaries = (cu_seqlens, cu_seqlens, longest, longest)

    def ours(q: Tensor, k: Tensor, v: Tensor, rate: float) -> Tensor:
        return ops.attention(q, k, v, *boundaries, dropout_p=rate)

    def flash(q: Tensor, k: Tensor, v: Tensor, rate: float) -> Tensor:
        return torch.ops.aten._flash_attention_forward(q, k, v, *boundaries, rate, False, False)[0]

    def cudnn(q: Tensor, k: Tensor, v: Tensor, rate: float) -> Tensor:
        return torch.ops.aten._cudnn_attention_forward(q, k, v, None, *boundaries, True, rate, False, False)[0]

    def sdpa(q: Tensor, k: Tensor, v: Tensor, rate: float) -> Tensor:
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(*heads_first, None if full else real[:, None, None], rate).transpose(1, 2)

    def sdpa_with_cudnn(q: Tensor, k: Tensor, v: Tensor, rate: float) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return sdpa(q, k, v, rate)

    def build(function: Callable[..., Tensor], packed: bool) -> Contender:
        *inputs, own_upstream = (x[real] if packed else x for x in (*padded, upstream))
        timed, exact = (
            forward_and_backward(partial(function, rate=p), *inputs, upstream=own_upstream) for p in (rate, 0.0)
        )
        return replace(timed, results=lambda: [x if packed else x[real] for x in exact.run()])

    contenders = {
        "mlmfast": partial(build, ours, True),
        "FlashAttention-2, packed": partial(build, flash, True),
        "cuDNN, packed": partial(build, cudnn, True),
        "SDPA, padded": partial(build, sdpa, False),
        "SDPA held to cuDNN, padded": partial(build, sdpa_with_cudnn, False),
    }
    title = f"Attention: {batch}×{length}, {'full' if full else 'half-empty'}, dropout {rate}, {setup.precision}"
    flop = 12 * HEADS * HEAD_DIM * int(lengths.square().sum())
    compare(benchmark, setup, title, contenders, tokens=int(lengths.sum()), flop=flop, as_graphs=True)
