"""The learning rate's schedule, and the optimiser's groups and state."""

import pytest
import torch
import transformers

from mlmfast.kernels.cpu_backend.adamw import ClippedAdamW
from mlmfast.settings import Schedule
from mlmfast.training.optimizer import load_named_state, make_optimizer, named_state, set_learning_rate
from mlmfast.training.ranks import Ranks
from mlmfast.training.recipes import Recipe
from mlmfast.training.schedule import Plan, learning_rate

pytestmark = pytest.mark.host
ALONE = Ranks(torch.device("cpu"))


def rates(steps, **recipe):
    plan = Plan.of(Recipe(lr=0.5, **recipe), steps)
    return [learning_rate(plan, step) for step in range(1, steps + 1)]


@pytest.mark.parametrize(("warmup", "warm_steps"), [(0, 0), (0.11, 3), (1, 1), (5, 5)])
@pytest.mark.parametrize("schedule", ["linear", "cosine", "constant"])
def test_the_schedules_are_transformers_but_for_their_first_rate_of_0(schedule, warmup, warm_steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    name = "constant_with_warmup" if schedule == "constant" else schedule
    (factor,) = transformers.get_scheduler(name, optimizer, warm_steps, 20).lr_lambdas
    expected = [0.5 * factor(step) for step in [*range(1, warm_steps + 1), *range(warm_steps, 20)]]
    assert rates(20, schedule=Schedule(schedule), warmup=warmup) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("steps", "warmup", "decay", "expected"),
    [
        (10, 2, 0.3, [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]),
        (6, 0, 3, [1, 1, 1, 0.75, 0.5, 0.25]),
        (4, 4, 50, [0.25, 0.5, 0.5, 0.25]),
        (1, 0.2, 0.2, [1]),
    ],
    ids=["a share", "a number", "the two overlap", "one step"],
)
def test_wsd_warms_up_stays_and_decays(steps, warmup, decay, expected):
    assert rates(steps, schedule=Schedule.WSD, warmup=warmup, decay=decay) == [0.5 * own for own in expected]


@pytest.mark.parametrize("backend_name", ["cpu", "torch"])
def test_the_betas_are_the_recipes(backend_name, monkeypatch):
    monkeypatch.setenv("MLMFAST_BACKEND", backend_name)
    module = torch.nn.Linear(1, 1, bias=False)
    optimizer = make_optimizer(module, Recipe(0.1, betas=(0.5, 0.75)), 0.0, ALONE, torch.float32)
    module.weight.grad = torch.full((1, 1), 2.0)
    optimizer.step()
    state = optimizer.state[module.weight]
    assert (state["exp_avg"].item(), state["exp_avg_sq"].item()) == (1.0, 1.0)


@pytest.mark.parametrize("backend_name", ["cpu", "torch"])
def test_only_matrices_decay_and_a_restored_optimiser_goes_on_alike(backend_name, monkeypatch):
    monkeypatch.setenv("MLMFAST_BACKEND", backend_name)
    modules = [torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)]
    first, second = (make_optimizer(module, Recipe(0.1), 0.5, ALONE, torch.float32) for module in modules)
    assert isinstance(first, ClippedAdamW) == (backend_name == "cpu")
    assert isinstance(first.param_groups[0]["lr"], float) and not first.param_groups[0].get("capturable")

    def step(optimizer, module, gradient):
        for parameter in module.parameters():
            parameter.grad = torch.full_like(parameter, gradient)
        optimizer.step()

    weight, bias = (own.detach().clone() for own in modules[0].parameters())
    step(first, modules[0], 1.0)
    torch.testing.assert_close([modules[0].weight, modules[0].bias], [0.95 * weight - 0.1, bias - 0.1])
    modules[1].load_state_dict(modules[0].state_dict())
    load_named_state(second, modules[1], named_state(first, modules[0], ALONE))
    for optimizer, module in zip((first, second), modules, strict=True):
        step(optimizer, module, -3.0)
    assert all(map(torch.equal, modules[0].parameters(), modules[1].parameters()))


def test_a_rate_that_is_a_tensor_is_set_in_place_where_a_graph_reads_it():
    rate = torch.tensor(1.0)
    set_learning_rate(torch.optim.AdamW([torch.zeros(1)], rate), 0.25)
    assert rate == 0.25
