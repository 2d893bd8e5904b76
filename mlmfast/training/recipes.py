"""How the weights are updated, where the settings are silent. docs/benchmarks.md has the measurements behind it."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

from mlmfast.errors import UsageError
from mlmfast.option_values import option_name
from mlmfast.settings import FitSettings, Optimizer, Schedule


@dataclass(frozen=True)
class Recipe:
    lr: float
    optimizer: Optimizer = Optimizer.ADAMW
    betas: tuple[float, float] = (0.9, 0.999)
    schedule: Schedule = Schedule.LINEAR
    warmup: float = 0.1
    decay: float = 0.2

    def under(self, settings: FitSettings) -> Self:
        """With whatever the settings give in place of its own."""
        given = {own.name: getattr(settings, own.name) for own in fields(self)}
        recipe = replace(self, **{name: value for name, value in given.items() if value is not None})
        if settings.decay is not None and recipe.schedule is not Schedule.WSD:
            raise UsageError(f"--decay is for --schedule wsd, but the schedule is {recipe.schedule}")
        return recipe

    def by_option(self) -> dict[str, Any]:
        return {option_name(own.name): getattr(self, own.name) for own in fields(self)}

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        """Of what `by_option` gave, after a trip through JSON."""
        first_beta, second_beta = options["--betas"]
        return cls(
            lr=float(options["--lr"]),
            optimizer=Optimizer(options["--optimizer"]),
            betas=(first_beta, second_beta),
            schedule=Schedule(options["--schedule"]),
            warmup=float(options["--warmup"]),
            decay=float(options["--decay"]),
        )


ADAPTING, FINETUNING = Recipe(lr=1e-4), Recipe(lr=5e-5)
FINETUNING_EPOCHS, FINETUNING_BATCH_SIZE = 3, 32
RECIPE_OPTIONS = frozenset(ADAPTING.by_option())


# From scratch, at a width of 128: by whether the norms come first, and by optimiser.
_NARROW = 128
_NARROW_RATES = {
    (True, Optimizer.ADAMW): 2.5e-3,
    (True, Optimizer.MUON): 5e-3,
    (False, Optimizer.ADAMW): 1e-3,
    (False, Optimizer.MUON): 2e-3,
}
_FALL_WITH_WIDTH = {Optimizer.ADAMW: 1.0, Optimizer.MUON: 0.75}  # as a power of it
# Muon's products are about 4.4 × width / tokens of the layers' own. At half this, it only ties AdamW on the clock.
_LEAST_TOKENS_PER_WIDTH_FOR_MUON = 16
MOST_WARMUP_FROM_SCRATCH = 2000  # steps


def from_scratch(width: int, norm_first: bool, step_tokens: int, optimizer: Optimizer | None) -> Recipe:
    if optimizer is None:
        muon_wins = norm_first and step_tokens >= _LEAST_TOKENS_PER_WIDTH_FOR_MUON * width
        optimizer = Optimizer.MUON if muon_wins else Optimizer.ADAMW
    rate = _NARROW_RATES[norm_first, optimizer] * min(1, _NARROW / width) ** _FALL_WITH_WIDTH[optimizer]
    return Recipe(float(f"{rate:.2g}"), optimizer, (0.9, 0.98), Schedule.WSD, warmup=0.2)
