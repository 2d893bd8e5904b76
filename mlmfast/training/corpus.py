"""The text of `train`: each source's examples and what is held out of it, and the scores on that."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mlmfast.corpus import splitting
from mlmfast.corpus.chunks import Chunks, lone_documents
from mlmfast.corpus.store import TokenStore, open_store
from mlmfast.settings import Objective, TrainSettings
from mlmfast.text.order import Epochs, Mix, Order
from mlmfast.text.tokens import Framer
from mlmfast.training.run import Run, Source
from mlmfast.training.state import Scores

_log = logging.getLogger("mlmfast")


@dataclass(frozen=True)
class Corpus:
    """Without `--data-weights`, all of `--data` is one source."""

    sources: list[Chunks]
    weights: list[float]
    held_out: dict[int, Chunks]  # by the source's place, where it has enough text
    eval_data: Chunks | None

    @classmethod
    def of(cls, settings: TrainSettings, run: Run, framer: Framer) -> "Corpus":
        def store_of(source: Source) -> TokenStore:
            return open_store(source.inputs, settings, framer, source.fingerprint)

        pairs, stores = settings.objective is Objective.NSP, list(map(store_of, run.data.parts or [run.data]))
        held_out: dict[int, Chunks]
        if len(stores) == 1 and run.eval_data is not None:
            sources, held_out = [splitting.whole(stores[0], framer, pairs)], {}
        else:
            sources, held_out = _split(stores, framer, pairs)
        eval_data = None
        if run.eval_data is not None:
            eval_data = splitting.apart_from(sources, store_of(run.eval_data), pairs, run.eval_data.inputs[0])
        if pairs and (lone := sum(lone_documents(store, framer) for store in stores)):
            _log.warning("%s documents of one sentence give no pair, and are left out", f"{lone:,}")
        return cls(sources, list(settings.data_weights or [1.0]), held_out, eval_data)

    @property
    def is_mix(self) -> bool:
        return len(self.sources) > 1

    @property
    def can_be_scored(self) -> bool:
        return self.eval_data is not None or bool(self.held_out)

    @property
    def names_of_losses(self) -> dict[int, str]:
        return {place: f"source_{place + 1}_loss" for place in self.held_out if self.is_mix}

    def order(self, seed: int) -> Order:
        return Mix(self.sources, self.weights, seed) if self.is_mix else Epochs(self.sources[0], seed)

    def token_counts(self) -> np.ndarray:
        """In the proportions in which training meets them."""
        counts = [source.store.counts for source in self.sources]
        if not self.is_mix:
            return counts[0]
        return np.average([own / own.sum() for own in counts], 0, self.weights) * np.sum(counts)

    def scores(self, score: Callable[[Chunks], Scores]) -> Scores:
        """Those of `--eval-data`, or else the sources' weighted means. A mix adds each source's own loss."""
        by_source = {place: score(examples) for place, examples in self.held_out.items()}
        if self.eval_data is not None:
            overall = score(self.eval_data)
        else:
            overall = _weighted_mean(list(by_source.values()), [self.weights[place] for place in by_source])
        return overall | {name: by_source[place]["loss"] for place, name in self.names_of_losses.items()}


def _split(stores: list[TokenStore], framer: Framer, pairs: bool) -> tuple[list[Chunks], dict[int, Chunks]]:
    sides = [splitting.split(store, framer, pairs) for store in stores]
    sources, held_out = [kept for kept, _ in sides], {}
    for place, (_, held) in enumerate(sides):
        others = sources[:place] + sources[place + 1 :]
        if held is not None and others:
            held = splitting.apart_from_others(held, others, pairs)
        if held is not None:
            held_out[place] = held
        elif others:
            _log.warning("Source %d has too little text of its own to hold any out, so it is not scored.", place + 1)
    return sources, held_out


def _weighted_mean(scores: list[Scores], weights: list[float]) -> Scores:
    if len(scores) == 1:
        return scores[0]
    means: Scores = {name: float(np.average([own[name] for own in scores], weights=weights)) for name in scores[0]}
    return means | {"tokens": sum(own["tokens"] for own in scores)}
