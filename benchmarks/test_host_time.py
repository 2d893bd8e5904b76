"""Python's share: twelve layers too narrow for arithmetic to count, on two short texts."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import pytest
import torch
import transformers
from torch import Tensor

import mlmfast
from benchmarks.comparison import Contender, Setup, compare
from benchmarks.configs import config_of
from benchmarks.machine_code import absent_card
from benchmarks.report import STOCK
from benchmarks.steps import Steps
from mlmfast.kernels import cpu_products, triton_backend
from mlmfast.ops import backend, loss

pytestmark = pytest.mark.filterwarnings("error:mlmfast")
JOBS = ("masked LM", "classifier", "inference", "LoRA")
each_job = pytest.mark.parametrize("job", JOBS, ids=lambda job: job.replace(" ", "_"))
_LENGTHS = (8, 5)


class Job:
    """Forward and backward with dropout on, or for inference a classifier's forward pass."""

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        self.name, self.dtype, config = name, dtype, config_of("narrow")
        is_masked = name == "masked LM"
        auto = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForSequenceClassification
        self.weights = auto.from_config(config)
        mask = torch.arange(max(_LENGTHS)) < torch.tensor(_LENGTHS)[:, None]
        ids = torch.randint(5, config.vocab_size, mask.shape) * mask
        self.batch = {"input_ids": ids, "attention_mask": mask.long()}
        if name != "inference":
            is_sampled = mask & (torch.arange(mask.shape[1]) % 3 == 1)
            self.batch["labels"] = torch.where(is_sampled, ids, -100) if is_masked else torch.tensor([0, 1])

    def contender(self, change: Callable[[Any], Any]) -> Contender:
        model = change(copy.deepcopy(self.weights))
        if self.name == "LoRA":
            import peft

            model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=4))
        model.train(self.name != "inference")
        parameters = list(model.parameters())
        autocast = partial(torch.autocast, "cpu", self.dtype, enabled=self.dtype != torch.float32)

        def infer() -> None:
            with torch.inference_mode(), autocast():
                model(**self.batch)

        def train() -> None:
            for parameter in parameters:  # As an optimiser does it. The model's own `zero_grad` walks every module.
                parameter.grad = None
            with autocast():
                value = model(**self.batch).loss
            value.backward()

        return Contender(infer if self.name == "inference" else train)


@each_job
def test_host_time_on_the_cpu_backend(benchmark: Any, setup: Setup, job: str) -> None:
    if setup.device.type != "cpu":
        pytest.skip("needs --device cpu")
    work = Job(job, torch.float32)
    changes = {"mlmfast": mlmfast.optimize, STOCK: lambda model: model}
    contenders = {name: partial(work.contender, change) for name, change in changes.items()}
    compare(benchmark, setup, f"Host time, CPU backend: {job}", contenders, tokens=sum(_LENGTHS))


def _product_as_on_a_card(left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """A card widens a result inside the product. Here the values do not matter, so an empty tensor stands for it."""
    result = torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)
    return result if result.dtype == dtype else torch.empty_like(result, dtype=dtype)


def _sum_as_on_a_card(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """There it is one op too."""
    torch.mm(left, right)
    return total


class _DropoutAsOnACard(torch.nn.Dropout):
    def forward(self, values: Tensor) -> Tensor:
        return values * 1.0 if self.training else values


def _as_on_a_card(model: Any) -> Any:
    """torch's dropout takes several ops on the CPU. On a card it is one op each way, and none inside attention."""
    for layer in model.bert.encoder.layer:
        layer.attention.self.dropout.p = 0.0
    for module in model.modules():
        if type(module) is torch.nn.Dropout:
            module.__class__ = _DropoutAsOnACard
    return model


@pytest.fixture
def on_triton(setup: Setup, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """Triton does all its work for each launch but the launch, on tensors in the host's memory."""
    if setup.device.type == "cuda":
        pytest.skip("test_host_time_on_a_card measures this on the card itself")
    monkeypatch.setattr(backend, "backend_name", lambda device, dtype: "triton")
    monkeypatch.setattr(backend, "load_backend", lambda name, device: triton_backend)
    monkeypatch.setattr(loss, "load_backend", backend.load_backend)
    with absent_card(90):
        yield


@each_job
def test_host_time_on_triton_without_a_card(
    benchmark: Any, setup: Setup, job: str, request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch
) -> None:
    work = Job(job, torch.bfloat16)
    work.contender(mlmfast.optimize).run()  # The probe needs real kernels.
    request.getfixturevalue("on_triton")
    monkeypatch.setattr(cpu_products, "product", _product_as_on_a_card)
    monkeypatch.setattr(cpu_products, "add_product_", _sum_as_on_a_card)
    # Where the processor has bf16, torch would give a joined product to oneDNN, whose call takes twice as long.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    changes = {"mlmfast": mlmfast.optimize, STOCK: _as_on_a_card}
    contenders = {name: partial(work.contender, change) for name, change in changes.items()}
    compare(benchmark, setup, f"Host time, Triton backend: {job}", contenders, tokens=sum(_LENGTHS))


def test_host_time_on_a_card(benchmark: Any, setup: Setup) -> None:
    """With so few tokens a card is always waiting, and the step's time is Python's."""
    if setup.device.type != "cuda":
        pytest.skip("needs a CUDA card")
    steps = Steps(replace(setup, batch=2, length=32), full=False)
    contenders = {"mlmfast": steps.drop_in, "mlmfast, packed": partial(steps.packed, graph=False), "stock": steps.stock}
    compare(benchmark, setup, f"Host time: {steps.title}", contenders, tokens=steps.tokens)
