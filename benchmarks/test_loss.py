"""The vocabulary loss, forward and backward, with 15% of the rows labelled and fp32 weights."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.comparison import Contender, Setup, compare, forward_and_backward
from benchmarks.rehearsal import sized
from benchmarks.workloads import WIDTH
from mlmfast import ops


@pytest.mark.parametrize("classes", sized([30_522, 250_002], [500]))
def test_loss(benchmark: Any, setup: Setup, classes: int) -> None:
    tokens = setup.batch * setup.length
    with setup.device:
        rows = torch.randperm(tokens)[: tokens * 3 // 20].sort().values  # The peers are given these for nothing.
        targets = torch.randint(classes, rows.shape)
        labels = torch.full((tokens,), -100).index_copy(0, rows, targets)
        inputs = torch.randn(tokens, WIDTH, dtype=setup.dtype), 0.05 * torch.randn(classes, WIDTH), torch.randn(classes)

    def ours(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return ops.masked_linear_cross_entropy(hidden, weight, labels, bias, max_labels=len(rows))

    def dense(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(hidden, weight, bias), labels)

    def gathered(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(hidden[rows], weight, bias), targets)

    def torch_fused(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.linear_cross_entropy(hidden[rows], weight, targets, linear_bias=bias)

    def liger(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        function = import_module("liger_kernel.ops.fused_linear_cross_entropy").LigerFusedLinearCrossEntropyFunction
        return function.apply(hidden[rows], weight.to(hidden.dtype), targets, bias.to(hidden.dtype))[0]

    def build(function: Callable[..., Tensor]) -> Contender:
        return forward_and_backward(setup.autocast()(function), *inputs)

    functions = {
        "mlmfast": ours,
        "dense": dense,
        "gathered": gathered,
        "gathered, compiled": torch.compile(gathered, dynamic=False),
        "gathered, torch's linear_cross_entropy": torch_fused,
        "gathered, Liger": liger,
    }
    contenders = {name: partial(build, function) for name, function in functions.items()}
    title = f"Loss: {tokens:,} rows, {classes:,} words, {setup.precision}"
    compare(benchmark, setup, title, contenders, tokens=tokens, flop=6 * len(rows) * WIDTH * classes)
