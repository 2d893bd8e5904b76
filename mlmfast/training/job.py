"""What a command hands to the training loop, and the batches and the plan that follow from it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mlmfast.errors import UsageError
from mlmfast.readers.doubts import reads_as_before
from mlmfast.settings import FitSettings
from mlmfast.text.batches import Batches
from mlmfast.text.order import Epochs, Order
from mlmfast.training.folder import EarlierRun, Length
from mlmfast.training.objectives import Loss
from mlmfast.training.recipes import Recipe
from mlmfast.training.schedule import Plan
from mlmfast.training.state import Scores
from mlmfast.training.step import TrainingStep


@dataclass(frozen=True)
class Job:
    loss: Loss
    order: Order
    evaluate: Callable[[], Scores] | None
    export: Callable[[Path], None]  # writes the plain checkpoint
    score_names: tuple[str, ...]  # The first is the one that is shown.
    recipe: Recipe  # These six apply where the settings are silent.
    best_metric: str
    epochs: float
    batch_tokens: int | None = None
    batch_size: int | None = None
    most_warmup: int | None = None  # in steps
    step_class: type[TrainingStep] = TrainingStep
    has_new_weights: bool = False
    loss_unit: float = 1.0  # what a loss of 1 is in the user's units
    why_useless: Callable[[int], str | None] = lambda steps: None  # of the trained model

    def batches(self, settings: FitSettings) -> Batches:
        tokens, max_length = settings.batch_tokens or self.batch_tokens, self.loss.max_length
        size = settings.batch_size or (None if settings.batch_tokens else self.batch_size)
        if size is None and tokens is not None and tokens < max_length:
            raise UsageError(f"--batch-tokens is {tokens}, less than --max-length, which is {max_length}")
        if isinstance(self.order, Epochs) and not reads_as_before():
            (examples,) = self.order.sizes  # A step ends with its epoch, so more room than that would stay empty.
            size, tokens = size and min(size, examples), tokens and min(tokens, examples * max_length)
        return Batches(self.order, max_length, tokens, size)

    def plan(
        self, settings: FitSettings, recipe: Recipe, batches: Batches, earlier: EarlierRun | None
    ) -> tuple[Plan, int | None]:
        """Also, where the run's length changes, the last step that has the same rate under both lengths."""

        def plan_for(length: Length) -> Plan:
            return Plan.of(recipe, length.steps or batches.steps_in(length.epochs or self.epochs))

        plan = plan_for(Length(settings.steps, settings.epochs))
        if earlier is None:
            if settings.warmup is None and self.most_warmup is not None:
                plan = plan._replace(warmup=min(plan.warmup, self.most_warmup))
            return plan, None

        before = plan if earlier.other_length is None else plan_for(earlier.other_length)
        if earlier.results is not None and plan.steps <= before.steps:
            raise UsageError(
                f"--output {settings.output} holds a finished run of {before.steps:,} steps, which {plan.steps:,} "
                "would not lengthen; give more, or its own --steps or --epochs"
            )
        # A run keeps the warm-up that it began with. Where that is not recorded, it follows from the length then.
        plan = plan._replace(warmup=before.warmup if earlier.warmup_steps is None else earlier.warmup_steps)
        return plan, None if plan.steps == before.steps else min(own.steps - own.decay for own in (before, plan))
