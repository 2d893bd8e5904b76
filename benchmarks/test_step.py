"""A whole training step: sampling, forward, backward and fused AdamW, with dropout on."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import pytest

from benchmarks.comparison import Contender, Setup, compare
from benchmarks.configs import FAMILIES, ONE_DEBERTA_LAYER
from benchmarks.rehearsal import sized
from benchmarks.report import STOCK
from benchmarks.steps import RaggedSteps, Steps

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
