"""The packed training step, eagerly and as a CUDA graph."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers

import mlmfast
from mlmfast import MaskSampler
from mlmfast.models.owned.packed import owned
from mlmfast.settings import Objective
from mlmfast.training import ranks
from mlmfast.training.objectives import Loss, MaskedLoss
from mlmfast.training.ranks import Ranks
from mlmfast.training.step import GraphedStep, TrainingStep
from tests.helpers.steps import SAMPLER, detection_loss, packed_batches
from tests.helpers.support import (
    DEVICE,
    FAMILIES,
    MASK_ID,
    VOCAB,
    assert_same_output,
    dropout_rates,
    integers,
    tiny_stock,
    with_ours,
)


def make_step(model, lr=1e-3, dtype=torch.float32, objective="mlm"):
    sampler = MaskSampler(VOCAB, MASK_ID, [0], strategy="span") if objective == "mlm+sbo" else SAMPLER
    torch.manual_seed(0)
    if objective == "rtd":
        loss = detection_loss(model, mlmfast.optimize(tiny_stock(transformers.ElectraForMaskedLM))).to(DEVICE)
    else:
        loss = MaskedLoss(owned(model), 40, sampler, Objective(objective)).to(DEVICE)
    optimizer = torch.optim.AdamW(loss.parameters(), lr, fused=True, capturable=DEVICE.type == "cuda")
    return TrainingStep(loss, optimizer, Ranks(DEVICE), dtype, clip=1.0)


def model_for(objective):
    kinds = {"mlm+nsp": transformers.BertForPreTraining, "rtd": transformers.ElectraForPreTraining}
    kind = kinds.get(objective, transformers.BertForMaskedLM)
    return with_ours(tiny_stock(kind, hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1))[1]


def test_each_call_draws_new_masks_and_gives_stocks_loss_for_them(backend):
    stock, ours = with_ours(tiny_stock())
    step, ids = make_step(ours, lr=0), torch.randint(2, VOCAB, (2, 30), device=DEVICE)
    losses = [step([{"input_ids": ids.view(1, 60), "cu_seqlens": integers([0, 30, 60])}])[0] for _ in range(3)]
    assert len({loss.item() for loss in losses}) == 3
    for number, loss in enumerate(losses):
        masked = SAMPLER(ids, step=number)
        assert_same_output(loss, stock(masked.input_ids, labels=masked.labels).loss)


class Weighted(torch.nn.Module):
    """A loss whose every item has the value of its one parameter."""

    def __init__(self):
        super().__init__()
        self.value = torch.nn.Parameter(torch.tensor([3.0]))

    def prepare(self, weight, number):
        return weight, weight

    def forward(self, weight):
        return weight * self.value

    total, being_updated = Loss.total, Loss.being_updated


@pytest.mark.parametrize(
    ("weights", "clip", "loss", "after"),
    [([2.0, 6.0], 0.0, 3, 2), ([0.125, 0.25], 0.0, 3, 2), ([0.0, 0.0], 0.0, 0, 3), ([2.0], 0.25, 3, 2.75)],
    ids=["counts", "light class weights", "no label", "clipped"],
)
def test_a_step_follows_the_mean_over_all_its_parts(weights, clip, loss, after):
    module = Weighted()
    step = TrainingStep(
        module, torch.optim.SGD(module.parameters(), 1.0), Ranks(torch.device("cpu")), torch.float32, clip
    )
    assert step([torch.tensor([weight]) for weight in weights]).item() == pytest.approx(loss)
    assert module.value.item() == pytest.approx(after, abs=1e-5)


@pytest.mark.host
def test_a_program_keeps_its_own_process_group_and_starts_on_the_first_card(tmp_path, monkeypatch):
    cards = []
    monkeypatch.setattr(ranks, "resolve_device", lambda name, index: cards.append(index) or torch.device("cpu"))
    dist.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        with ranks.joined("auto") as alone:
            assert (alone.rank, alone.count, cards) == (0, 1, [0])
        assert dist.is_initialized()
    finally:
        dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.short
@pytest.mark.parametrize("objective", list(Objective))
def test_a_step_never_waits_for_the_card(objective):
    step, batch = make_step(model_for(objective), dtype=torch.bfloat16, objective=objective), packed_batches()[0]
    step(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite().all()


@pytest.mark.host
@pytest.mark.parametrize("objective", list(Objective))
def test_no_objective_reads_from_the_device(objective, launched):
    """Meta tensors have no values, so any read raises."""
    step = make_step(model_for(objective), objective=objective)
    loss, part = step.loss.to("meta"), {name: own.to("meta") for name, own in packed_batches()[0][0].items()}
    for model in loss.owned_models:
        model.module.tie_weights()  # Moving to meta unties them.
    inputs, counts = loss.prepare(part, step.number.to("meta"))
    (loss(inputs) / counts).sum().backward()
    assert all(own.grad is not None for own in loss.parameters())
    assert launched["sample"] == 1 and launched["pack"] == len(loss.owned_models)


def assert_replays_equal_eager_steps(eager, dtype, objective):
    graphed, batches, curves = copy.deepcopy(eager), packed_batches() * 2, []
    for step in (make_step(eager, 1e-3, dtype, objective), GraphedStep(make_step(graphed, 1e-3, dtype, objective))):
        torch.manual_seed(1)
        curves.append([step(batch).tolist() for batch in batches])
    assert curves[0] == curves[1]
    assert all(map(torch.equal, eager.parameters(), graphed.parameters()))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.short)])
@pytest.mark.parametrize("objective", list(Objective))
def test_replays_equal_eager_steps_bit_for_bit_with_new_masks_and_dropout(objective, dtype):
    assert_replays_equal_eager_steps(model_for(objective), dtype, objective)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES[1:])
def test_each_other_family_is_captured_too(family):
    kind = getattr(transformers, f"{family}ForMaskedLM")
    eager = with_ours(tiny_stock(kind, **dropout_rates(kind.config_class(), 0.1)))[1]
    assert_replays_equal_eager_steps(eager, torch.bfloat16, "mlm")


@pytest.mark.gpu
@pytest.mark.short
def test_a_graph_follows_a_tensor_learning_rate_and_refuses_a_changed_number():
    step, batch = make_step(with_ours(tiny_stock())[1], torch.tensor(1e-3, device=DEVICE)), packed_batches()[0]
    graphed = GraphedStep(step)
    for _ in range(3):
        graphed(batch)
    before = copy.deepcopy(step.loss)
    step.optimizer.param_groups[0]["lr"].zero_()
    graphed(batch)
    assert all(map(torch.equal, step.loss.parameters(), before.parameters()))
    step.optimizer.param_groups[0]["weight_decay"] = 0.5
    with pytest.raises(ValueError, match="changed after capture"):
        graphed(batch)
