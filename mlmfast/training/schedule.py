"""The learning rate at each step of a run."""

import math
from typing import NamedTuple

from mlmfast.settings import Schedule
from mlmfast.training.recipes import Recipe


class Plan(NamedTuple):
    """A recipe's schedule, in steps."""

    schedule: Schedule
    highest_rate: float
    steps: int
    warmup: int
    decay: int

    @classmethod
    def of(cls, recipe: Recipe, steps: int) -> "Plan":
        warmup = math.ceil(recipe.warmup * steps if recipe.warmup < 1 else recipe.warmup)
        decay = math.floor(recipe.decay * steps if recipe.decay < 1 else recipe.decay)
        decay = min(decay, steps - 1) if recipe.schedule is Schedule.WSD else 0
        return cls(recipe.schedule, recipe.lr, steps, warmup, decay)

    @property
    def last_stable_step(self) -> int | None:
        """Up to it, a longer run with the same warm-up has the same rates. None where they fall from the start."""
        return self.steps - self.decay if can_be_lengthened(self.schedule) else None


def can_be_lengthened(schedule: Schedule) -> bool:
    return schedule in (Schedule.WSD, Schedule.CONSTANT)


def learning_rate(plan: Plan, step: int) -> float:
    """For step 1 to the last. No step has a rate of 0."""
    rising = plan.highest_rate * step / plan.warmup if step <= plan.warmup else plan.highest_rate
    if plan.schedule is Schedule.WSD:
        return min(rising, plan.highest_rate * ((plan.steps + 1 - step) / (plan.decay + 1)))
    if plan.schedule is Schedule.CONSTANT or step <= plan.warmup:
        return rising
    done = (step - 1 - plan.warmup) / (plan.steps - plan.warmup)
    return plan.highest_rate * (1 - done if plan.schedule is Schedule.LINEAR else (1 + math.cos(math.pi * done)) / 2)
