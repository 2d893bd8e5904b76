"""The packed training step, eagerly and as a CUDA graph."""

import copy

import pytest
import torch

from mlmfast import MaskSampler
from mlmfast.training.step import GraphedStep, TrainingStep
from tests.support import DEVICE, MASK_ID, VOCAB, assert_same_output, integers, tiny_stock, with_ours

SAMPLER = MaskSampler(VOCAB, MASK_ID, [0])


def make_step(model, lr=1e-3, autocast_dtype=None):
    optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True, capturable=DEVICE.type == "cuda")
    return TrainingStep(model, SAMPLER, optimizer, 40, autocast_dtype)


def packed_batches():
    """One shape, with other lengths, an empty sequence and a tail."""
    boundaries = ([0, 30, 45, 64], [0, 5, 45, 50], [0, 20, 60, 60], [0, 1, 24, 64])
    return [(torch.randint(2, VOCAB, (1, 64), device=DEVICE), integers(own)) for own in boundaries]


def test_each_call_draws_new_masks_and_gives_stocks_loss_for_them(backend):
    stock, ours = with_ours(tiny_stock())
    step, ids = make_step(ours, lr=0), torch.randint(2, VOCAB, (2, 30), device=DEVICE)
    losses = [step(ids.view(1, 60), integers([0, 30, 60])) for _ in range(3)]
    assert len({loss.item() for loss in losses}) == 3
    for number, loss in enumerate(losses):
        masked = SAMPLER(ids, step=number)
        assert_same_output(loss, stock(masked.input_ids, labels=masked.labels).loss)


@pytest.mark.gpu
def test_a_step_never_waits_for_the_card():
    step, batch = (
        make_step(with_ours(tiny_stock(hidden_dropout_prob=0.1))[1], autocast_dtype=torch.bfloat16),
        packed_batches()[0],
    )
    step(*batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step(*batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.gpu
@pytest.mark.parametrize("autocast_dtype", [None, torch.bfloat16])
def test_replays_equal_eager_steps_bit_for_bit_with_new_masks_and_dropout(autocast_dtype):
    eager = with_ours(tiny_stock(hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1))[1]
    graphed, batches, curves = copy.deepcopy(eager), packed_batches() * 2, []
    for step in (make_step(eager, 1e-3, autocast_dtype), GraphedStep(make_step(graphed, 1e-3, autocast_dtype))):
        torch.manual_seed(1)
        curves.append([step(*batch).item() for batch in batches])
    assert curves[0] == curves[1]
    assert all(map(torch.equal, eager.parameters(), graphed.parameters()))


@pytest.mark.gpu
def test_a_graph_follows_a_tensor_learning_rate_and_refuses_a_changed_number():
    step, batch = make_step(with_ours(tiny_stock())[1], torch.tensor(1e-3, device=DEVICE)), packed_batches()[0]
    graphed = GraphedStep(step)
    for _ in range(3):
        graphed(*batch)
    before = copy.deepcopy(step.model)
    step.optimizer.param_groups[0]["lr"].zero_()
    graphed(*batch)
    assert all(map(torch.equal, step.model.parameters(), before.parameters()))
    step.optimizer.param_groups[0]["weight_decay"] = 0.5
    with pytest.raises(ValueError, match="changed after capture"):
        graphed(*batch)
