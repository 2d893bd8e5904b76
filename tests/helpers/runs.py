"""Stopping a run at a chosen step, and comparing two runs."""

import pytest
import torch

from tests.helpers.corpora import metrics, weights

DROPOUT = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
KILLER = """
import os, signal, sys
from mlmfast.cli import main
from mlmfast.training import folder
move, states = folder.move_into_place, []
def dying(source, target):
    states.extend([target] * (target.name == folder.STATE))
    if len(states) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    move(source, target)
folder.move_into_place = dying
main()
"""


def at_step(monkeypatch, number, action):
    """Runs the action just before that step's update is computed."""
    from mlmfast.training import loop

    rate = loop.learning_rate

    def watched(plan, step):
        if step == number:
            monkeypatch.setattr(loop, "learning_rate", rate)
            action()
        return rate(plan, step)

    monkeypatch.setattr(loop, "learning_rate", watched)


def stopped_at(monkeypatch, number, command, **options):
    """As by a kill before that step: nothing more is saved."""
    at_step(monkeypatch, number, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        command(**options)


def assert_same_run(first, second):
    assert all(metrics(first, name) == metrics(second, name) != [] for name in ("loss", "eval_loss"))
    assert all(torch.equal(own, weights(second)[name]) for name, own in weights(first).items())
