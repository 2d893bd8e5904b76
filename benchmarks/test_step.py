"""A whole training step: sampling, forward, backward and fused AdamW, with dropout on."""

import copy
import re
from dataclasses import replace
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor

from benchmarks.comparison import Contender, Setup, compare
from benchmarks.configs import FAMILIES, ONE_DEBERTA_LAYER
from benchmarks.machine_code import absent_card
from benchmarks.rehearsal import sized
from benchmarks.report import STOCK
from benchmarks.steps import RaggedSteps, Steps
from mlmfast.kernels import cpu_products, triton_backend
from mlmfast.ops import backend, loss

each_filling = pytest.mark.parametrize("full", [True, False], ids=["full", "half_empty"])


def _peers(steps: Steps, with_gathered_head: bool = True) -> dict[str, Any]:
    peers = {STOCK: steps.stock, "stock, compiled": partial(steps.stock, compiled=True)}
    if with_gathered_head:
        peers["stock, gathered head, compiled"] = partial(steps.stock, compiled=True, gathered=True)
    return {name: build for name, build in peers.items() if re.search(steps.setup.peers, name)}


def _ours(steps: Steps) -> dict[str, Any]:
    graph = {"mlmfast, packed, CUDA graph": partial(steps.packed, graph=True)}
    return (graph if steps.setup.device.type == "cuda" else {}) | {"mlmfast, one import changed": steps.drop_in}


@each_filling
def test_whole_step(benchmark: Any, setup: Setup, full: bool) -> None:
    steps = Steps(setup, full)
    compare(
        benchmark, setup, f"Step: {steps.title}", _ours(steps) | _peers(steps), tokens=steps.tokens, flop=steps.flop
    )


@each_filling
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(benchmark: Any, setup: Setup, family: str, full: bool) -> None:
    """On a card the whole step, which one graph holds. On the CPU forward and backward, as for the headline."""
    on_card = setup.device.type == "cuda"
    steps = Steps(replace(setup, model=family), full, with_optimizer=on_card)
    contenders = (_ours(steps) if on_card else {"mlmfast": steps.drop_in}) | {STOCK: steps.stock}
    if family == "deberta-v3" and on_card:
        contenders["FlashDeBERTa"] = steps.flash_deberta
    title = f"{'Step' if on_card else 'Forward and backward'}: {steps.title}"
    compare(benchmark, setup, title, contenders, tokens=steps.tokens, flop=steps.flop)


@pytest.mark.parametrize("length", sized([512, 1024, 2048, 4096], [64]))
def test_deberta_on_long_texts(benchmark: Any, setup: Setup, length: int) -> None:
    """Stock's memory grows with the square of the length, so one layer is all that fits."""
    steps = Steps(replace(setup, model=ONE_DEBERTA_LAYER, batch=1, length=length), full=True, with_optimizer=False)
    contenders = {"mlmfast": steps.drop_in, STOCK: steps.stock}
    if setup.device.type == "cuda":
        contenders["FlashDeBERTa"] = steps.flash_deberta
    compare(benchmark, setup, f"Forward and backward: {steps.title}", contenders, tokens=steps.tokens)


@each_filling
def test_forward_and_backward(benchmark: Any, setup: Setup, full: bool) -> None:
    steps = Steps(setup, full, with_optimizer=False)
    contenders = {"mlmfast": steps.drop_in} | _peers(steps, with_gathered_head=False)
    compare(benchmark, setup, f"Forward and backward: {steps.title}", contenders, tokens=steps.tokens, flop=steps.flop)


def test_ragged_batches(benchmark: Any, setup: Setup) -> None:
    """oneDNN builds a kernel for each new shape, a cost that a repeated batch hides."""
    steps = RaggedSteps(setup)
    contenders = {"mlmfast": steps.drop_in, STOCK: steps.stock}
    compare(benchmark, setup, f"Two steps: {steps.title}", contenders, tokens=steps.tokens)


def test_what_each_saving_adds(benchmark: Any, setup: Setup) -> None:
    steps = Steps(setup, full=False)
    stages = (
        {"mlmfast: kernels, packing, sampled rows, graph": partial(steps.packed, graph=True)}
        if setup.device.type == "cuda"
        else {}
    )
    stages |= {
        "mlmfast: kernels, packing, sampled rows": steps.drop_in,
        "mlmfast: kernels, packing": partial(steps.encoder_only, packing=True),
        "mlmfast: kernels": partial(steps.encoder_only, packing=False),
        STOCK: steps.stock,
    }
    compare(benchmark, setup, f"Savings: {steps.title}", stages, tokens=steps.tokens)


def test_cost_at_ten_times_the_tokens(benchmark: Any, setup: Setup) -> None:
    def build(batch: int) -> Contender:
        steps = Steps(replace(setup, batch=batch), full=True, with_optimizer=False)
        return Contender(steps.drop_in().run, tokens=steps.tokens)

    small = max(1, setup.batch // 2)
    sizes = {f"mlmfast, {batch}×{setup.length}": partial(build, batch) for batch in (small, 10 * small)}
    title = f"Scaling of forward and backward: BERT-{setup.model}, {setup.precision}"
    compare(benchmark, setup, title, sizes, tokens=small * setup.length)


def test_host_time(benchmark: Any, setup: Setup) -> None:
    """With so few tokens a card is always waiting, and the step's time is Python's."""
    if setup.device.type != "cuda":
        pytest.skip("needs a CUDA card")
    steps = Steps(replace(setup, batch=2, length=32), full=False)
    contenders = {"mlmfast": steps.drop_in, "mlmfast, packed": partial(steps.packed, graph=False), "stock": steps.stock}
    compare(benchmark, setup, f"Host time: {steps.title}", contenders, tokens=steps.tokens)


def _product_as_on_a_card(left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Without the CPU's choice of a multiplier, or its widening of bf16."""
    return (torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)).to(dtype)


class _DropoutAsOnACard(torch.nn.Dropout):
    def forward(self, values: Tensor) -> Tensor:
        return values * 1.0 if self.training else values


def test_host_time_without_a_card(benchmark: Any, setup: Setup, monkeypatch: pytest.MonkeyPatch) -> None:
    """Twelve layers too narrow for arithmetic to count. Triton does all its work for each launch but the launch.

    torch's dropout takes several ops on the CPU. Stock gets what it has on a card: one op each way between the
    products, and none inside attention.
    """
    if setup.device.type == "cuda":
        pytest.skip("test_host_time measures this on the card itself")
    steps = Steps(replace(setup, model="narrow", dtype=torch.bfloat16, batch=2, length=8), False, with_optimizer=False)
    steps.drop_in().run()  # The probe needs real kernels.
    monkeypatch.setenv("MLMFAST_BACKEND", "triton")
    monkeypatch.setattr(backend, "load_backend", lambda name, device: triton_backend)
    monkeypatch.setattr(loss, "load_backend", backend.load_backend)
    monkeypatch.setattr(cpu_products, "product", _product_as_on_a_card)
    monkeypatch.setattr(cpu_products, "add_product_", lambda total, left, right: total.add_(torch.mm(left, right)))

    def stock(dropout: bool) -> Contender:
        model = copy.deepcopy(steps.weights).train(dropout)
        for layer in model.bert.encoder.layer:
            layer.attention.self.dropout.p = 0.0
        for module in model.modules():
            if type(module) is torch.nn.Dropout:
                module.__class__ = _DropoutAsOnACard
        return Contender(steps.padded(model).run)

    contenders = {
        "mlmfast, Triton backend": lambda: Contender(steps.drop_in().run),
        "stock": partial(stock, dropout=True),
        "stock, no dropout at all": partial(stock, dropout=False),
    }
    with absent_card(90):
        compare(benchmark, setup, "Host time of forward and backward, 12 layers", contenders, tokens=steps.tokens)
