"""Muon beside torch's own, and inside a run and a CUDA graph."""

import copy

import pytest
import torch
import transformers

import mlmfast
from mlmfast.models.owned.packed import owned
from mlmfast.settings import Optimizer
from mlmfast.training import muon
from mlmfast.training.objectives import MaskedLoss
from mlmfast.training.optimizer import make_optimizer, set_learning_rate
from mlmfast.training.ranks import Ranks
from mlmfast.training.recipes import Recipe
from mlmfast.training.step import GraphedStep, TrainingStep
from tests.helpers.corpora import metrics
from tests.helpers.steps import SAMPLER, packed_batches
from tests.helpers.support import DEVICE, tiny_stock

RECIPE = Recipe(0.02, Optimizer.MUON, (0.8, 0.9))


def changes_after_three_steps(model, optimizers):
    before = copy.deepcopy(model.state_dict())
    torch.manual_seed(1)
    for _ in range(3):
        for parameter in model.parameters():
            parameter.grad = torch.randn(parameter.shape).to(DEVICE)
        for optimizer in optimizers:
            optimizer.step()
    return {name: own.detach() - before[name] for name, own in model.named_parameters()}


def by_torch(model):
    matrices = [own for name, own in model.named_parameters() if ".layer." in name and own.ndim == 2]
    others = [own for name, own in model.named_parameters() if ".layer." not in name and own.ndim == 2]
    groups = [{"params": others}, {"params": [own for own in model.parameters() if own.ndim == 1], "weight_decay": 0}]
    optimizers = [
        torch.optim.Muon(matrices, 0.02, weight_decay=0.5, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, 0.02, (0.8, 0.9), weight_decay=0.5),
    ]
    return changes_after_three_steps(model, optimizers)


def worst_error(changes, exact):
    return max(float((changes[name] - own).norm() / own.norm()) for name, own in exact.items())


@pytest.mark.parametrize("most_numbers", [2**20, 5000], ids=["whole batches", "split batches"])
def test_it_is_torchs_muon_for_the_layers_and_adamw_for_the_rest(backend, most_numbers, monkeypatch):
    """torch's rounds to bf16. With that taken out it is the truth, and with it a measure of what rounding does."""
    monkeypatch.setattr(muon, "_MOST_NUMBERS_ON_A_CPU", most_numbers)
    model = tiny_stock(transformers.BertForPreTraining)

    def ours(dtype):
        own = copy.deepcopy(model)
        return changes_after_three_steps(own, [make_optimizer(own, RECIPE, 0.5, Ranks(DEVICE), dtype)])

    rounded = by_torch(copy.deepcopy(model))
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
        exact = by_torch(copy.deepcopy(model))
    assert worst_error(ours(torch.float32), exact) < 1e-4
    assert 1e-4 < worst_error(ours(torch.bfloat16), exact) < 2 * worst_error(rounded, exact)


@pytest.mark.host
def test_matrices_of_one_shape_share_their_products(monkeypatch):
    shapes, orthogonalised = [], muon.orthogonalised
    monkeypatch.setattr(
        muon, "orthogonalised", lambda own, dtype: shapes.append(own.shape) or orthogonalised(own, dtype)
    )
    model = tiny_stock()
    make = make_optimizer(model, RECIPE, 0.0, Ranks(DEVICE), torch.float32)
    changes_after_three_steps(model, [make])
    assert shapes == [(8, 48, 48), (2, 80, 48), (2, 48, 80)] * 3


@pytest.mark.host
def test_a_gradient_of_zeros_moves_nothing():
    assert not muon.orthogonalised(torch.zeros(2, 3, 4), torch.float32).any()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_run_learns_with_it(options, held_out, precision):
    options |= {"precision": precision, "steps": 12, "lr": 5e-3}
    mlmfast.train(**options, optimizer="muon", eval_data=held_out)
    (_, before), (_, after) = metrics(options["output"], "eval_loss")
    assert after < before - 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("recomputes", [False, pytest.param(True, marks=pytest.mark.short)])
def test_muon_is_replayed_inside_the_graph_and_follows_the_rate(recomputes):
    eager = mlmfast.optimize(tiny_stock(hidden_dropout_prob=0.1))
    graphed, batches, curves = copy.deepcopy(eager), packed_batches(), []
    for model in (eager, graphed):
        loss = MaskedLoss(owned(model), 40, SAMPLER)
        if recomputes and model is graphed:
            loss.recompute_activations()
        optimizer = make_optimizer(loss, RECIPE, 0.1, Ranks(DEVICE), torch.bfloat16)
        step = TrainingStep(loss, optimizer, Ranks(DEVICE), torch.bfloat16, clip=1.0)
        take, curve = GraphedStep(step) if model is graphed else step, []
        torch.manual_seed(1)
        for number, batch in enumerate(batches, 1):
            set_learning_rate(optimizer, 0.01 / number)
            curve.append((take(batch).item(), step.gradient_norm.item()))
        curves.append(curve)
    assert curves[0] == curves[1] and len(take._graphs) == 1
    assert all(map(torch.equal, eager.parameters(), graphed.parameters()))
