"""`mlmfast.train`: pre-training on users' text, from a checkpoint or from scratch."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mlmfast.corpus.chunks import Chunks
from mlmfast.errors import UsageError
from mlmfast.models.families import family_or_none
from mlmfast.models.loading.checkpoints import writer_of
from mlmfast.models.loading.lengths import length_limit, record_length
from mlmfast.models.owned.packed import owned
from mlmfast.sampling.sampler import MaskSampler
from mlmfast.settings import Data, Masking, Objective, PathLike, TrainSettings
from mlmfast.text.tokens import Framer
from mlmfast.training import recipes
from mlmfast.training.corpus import Corpus
from mlmfast.training.extra_heads import DETECTION_HEAD, SPAN_HEAD, load_head, save_head
from mlmfast.training.generators import GENERATOR, detection_head, generator_for
from mlmfast.training.job import Job
from mlmfast.training.loop import Loop
from mlmfast.training.masked_scores import make_sampler, masked_scores
from mlmfast.training.objectives import MaskedLoss
from mlmfast.training.replaced_tokens import ReplacedTokenLoss
from mlmfast.training.run import Run, opened
from mlmfast.training.start import USUAL_LENGTH, Start, start_of
from mlmfast.training.state import Scores

_BATCH_TOKENS = 8192


def train(model: PathLike | None, data: Data, output: PathLike, **options: Any) -> dict[str, Any]:
    """As `mlmfast train`, whose options it takes with underscores. Returns `step` and the held-out scores."""
    settings = TrainSettings(model=None if model is None else str(model), data=data, output=output, **options)
    with opened(settings, "train") as run:
        return run.results or Loop(_job(settings, run), settings, run).fit()


def _job(settings: TrainSettings, run: Run) -> Job:
    start = start_of(settings, run)
    framer = _framer(start, settings)
    corpus = Corpus.of(settings, run, framer)
    masking = settings.masking or (Masking.SPAN if settings.objective is Objective.SBO else Masking.TOKEN)

    def sampler_for(counts: np.ndarray, seed: int) -> MaskSampler:
        return make_sampler(start.tokenizer, counts, masking, settings.mask_rate, seed, settings.mask_shares)

    loss = _loss(start, settings, framer.max_length, sampler_for(corpus.token_counts(), settings.seed))
    if run.ranks.count > 1:
        loss.freeze_unused(corpus.sources[0].example(0, "trial"), run.ranks.device)

    def score(examples: Chunks) -> Scores:
        return masked_scores(loss, examples, sampler_for(examples.store.counts, seed=0), run.ranks, run.dtype)

    losses_of_terms = [f"{term}_loss" for term in loss.terms if len(loss.terms) > 1]
    return Job(
        loss,
        corpus.order(settings.seed),
        partial(corpus.scores, score) if corpus.can_be_scored else None,
        _exporter(start, loss),
        ("accuracy", "loss", *losses_of_terms, *corpus.names_of_losses.values()),
        recipe=_recipe(start, settings, framer.max_length),
        best_metric="loss",
        epochs=1,
        batch_tokens=_BATCH_TOKENS,
        most_warmup=recipes.MOST_WARMUP_FROM_SCRATCH if settings.from_scratch else None,
        has_new_weights=start.has_new_weights,
    )


def _recipe(start: Start, settings: TrainSettings, max_length: int) -> recipes.Recipe:
    if not settings.from_scratch:
        return recipes.ADAPTING
    tokens = settings.batch_size * max_length if settings.batch_size else settings.batch_tokens or _BATCH_TOKENS
    return recipes.from_scratch(
        start.model.config.hidden_size, _has_norms_first(start.model), tokens, settings.optimizer
    )


def _has_norms_first(model: Any) -> bool:
    """A family that mlmfast lacks is taken not to, since that gives the lower rate."""
    family = family_or_none(model.config.model_type)
    return family is not None and any(family.blocks(layer).norm_first for layer in family.layers(model.base_model))


def _framer(start: Start, settings: TrainSettings) -> Framer:
    length = length_limit(start.model, start.tokenizer, settings.max_length, USUAL_LENGTH)
    framer = Framer(start.tokenizer, settings.max_length or min(length, settings.batch_tokens or length))
    record_length(start.model, start.tokenizer, framer.max_length, USUAL_LENGTH)
    if settings.objective is Objective.SBO and not framer.encloses:
        raise UsageError("--objective mlm+sbo needs a special token at each end of a text, which this tokenizer lacks")
    return framer


def _loss(start: Start, settings: TrainSettings, max_length: int, sampler: MaskSampler) -> MaskedLoss:
    if settings.objective is Objective.RTD:
        generator = owned(generator_for(start, settings, max_length))
        return ReplacedTokenLoss(owned(start.model), generator, detection_head(start), max_length, sampler)
    loss = MaskedLoss(owned(start.model), max_length, sampler, settings.objective)
    if settings.objective is Objective.SBO and start.weights_from is not None:
        load_head(loss.span_boundary, start.weights_from, SPAN_HEAD)
    return loss


def _exporter(start: Start, loss: MaskedLoss) -> Callable[[Path], None]:
    write_model = writer_of(start.checkpoint, start.model, start.tokenizer)

    def export(folder: Path) -> None:
        write_model(folder)
        if "sbo" in loss.terms:
            save_head(loss.span_boundary, folder / SPAN_HEAD)
        if isinstance(loss, ReplacedTokenLoss):
            writer_of(None, loss.generator, start.tokenizer)(folder / GENERATOR)
            if loss.detection is not None:
                save_head(loss.detection, folder / DETECTION_HEAD)

    return export
