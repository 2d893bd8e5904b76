"""The training loop: steps, logs, evaluations and checkpoints."""

import logging
import math
import random
import signal
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mlmfast.devices import seed_generators
from mlmfast.errors import NotFinite, UsageError
from mlmfast.kernels import native
from mlmfast.models.engine.plain import is_fast
from mlmfast.ops.backend import backend_name, describe_backend
from mlmfast.readers.doubts import reads_as_before
from mlmfast.settings import FitSettings
from mlmfast.signals import deferred_signals
from mlmfast.text.batches import Batches, Examples, PackedExamples, to_device
from mlmfast.text.tokens import Example
from mlmfast.training.divergence import Trial
from mlmfast.training.folder import METRICS
from mlmfast.training.metrics import MetricsFile
from mlmfast.training.objectives import Loss
from mlmfast.training.optimizer import learning_rate, load_named_state, make_optimizer, named_state, set_learning_rate
from mlmfast.training.run import Run
from mlmfast.training.state import State
from mlmfast.training.step import GraphedStep, TrainingStep

Scores = dict[str, Any]
_log = logging.getLogger("mlmfast")


@dataclass(frozen=True)
class Job:
    loss: Loss
    examples: Examples
    evaluate: Callable[[], Scores] | None
    export: Callable[[Path], None]  # writes the plain checkpoint
    score_names: tuple[str, ...]  # The first is the one that is shown.
    best_metric: str  # These four apply where the settings are silent.
    epochs: float
    batch_tokens: int | None = None
    batch_size: int | None = None
    has_new_weights: bool = False
    loss_unit: float = 1.0  # what a loss of 1 is in the user's units
    why_useless: Callable[[int], str | None] = lambda steps: None  # of the trained model


@dataclass
class Progress:
    """All that a run remembers, but for its tensors."""

    step: int = 0
    cursor: int = 0
    tokens: int = 0
    unlogged: list[list[float]] = field(default_factory=list)  # each step's terms
    metrics_bytes: int = 0
    scores: Scores | None = None
    best: Scores | None = None
    scaler: dict[str, Any] = field(default_factory=dict)
    eval_every: int | None = None  # Version 1 of the state lacks these two.
    stale: int = 0  # evaluations since the best one


class Loop:
    def __init__(self, job: Job, settings: FitSettings, run: Run) -> None:
        self.job, self.settings, self.run, self.ranks = job, settings, run, run.ranks
        device, loss = run.ranks.device, job.loss.to(run.ranks.device).train()
        if settings.keep_best and job.evaluate is None:
            option = "--patience" if settings.patience else "--best-metric" if settings.best_metric else "--keep-best"
            raise UsageError(f"{option} needs something to evaluate on; give --eval-data")
        self._best_metric = (settings.best_metric or job.best_metric).removeprefix("eval_")
        if self._best_metric not in job.score_names:
            names = ", ".join(job.score_names)
            raise UsageError(f"--best-metric is {settings.best_metric!r}, but must here be one of {names}")
        if settings.lr == 0 and job.has_new_weights:
            raise UsageError("--lr is 0, so new weights would be saved untrained; give a rate above 0")
        if job.evaluate is None:
            _log.warning(
                "There is too little different text to hold any out, so evaluation is skipped; --eval-data gives some."
            )
        tokens = settings.batch_tokens or job.batch_tokens
        size = settings.batch_size or (None if settings.batch_tokens else job.batch_size)
        if size is None and tokens is not None and tokens < loss.max_length:
            raise UsageError(f"--batch-tokens is {tokens}, less than --max-length, which is {loss.max_length}")
        if not reads_as_before():  # A step ends with its epoch, so more room than that would stay empty.
            size = size and min(size, len(job.examples))
            tokens = tokens and min(tokens, len(job.examples) * loss.max_length)
        self.batches = Batches(job.examples, settings.seed, loss.max_length, tokens, size)
        self.steps = settings.steps or self.batches.steps_in(settings.epochs or job.epochs)
        limit = settings.micro_batch_tokens or (16_384 if device.type == "cuda" else 4096)
        self.accumulation = self.batches.accumulation(run.ranks.count, limit)
        self.step = TrainingStep(loss, make_optimizer(loss, settings, device), run.ranks, run.dtype, settings.clip)
        self.graphed = device.type == "cuda" and self._may_capture()
        self.progress, self._best_weights = Progress(), dict[str, Tensor]()
        self._unread: list[Tensor] = []
        self._metrics: MetricsFile | None = None
        self._trial, self._saved_step = Trial(loss, self.batches, run.ranks, run.dtype), 0

    def _may_capture(self) -> bool:
        obstacles = {
            "--no-graph was given": not self.settings.graph,
            "stock's forward pass gives each step other shapes": not is_fast(self.step.loss.model),
            "there are several ranks": self.ranks.count > 1,
            "fp16 needs a gradient scaler": self.run.dtype == torch.float16,
            "sampling and packing run on the host here": not native.asserts_on(self.ranks.device),
            "the torch backend seeds dropout on the host": backend_name(self.ranks.device, self.run.dtype) == "torch",
        }
        reasons = [reason for reason, holds in obstacles.items() if holds]
        if reasons:
            _log.info("Steps run without a CUDA graph, because %s.", reasons[0])
        return not reasons

    def fit(self) -> Scores:
        """Returns `step` and the scores of the checkpoint that was kept."""
        state = self.ranks.on_first(self.run.folder.begin)
        if state is not None:
            self._restore(state)
        del state
        self.ranks.on_first(self._open_metrics)
        device, precision = self.ranks.device, str(self.run.dtype).removeprefix("torch.")
        _log.info(
            "%s %s steps on %s examples, on %s in %s with %s; %d rank(s) × %d micro-batch(es).",
            f"Resuming after step {self.progress.step:,} of" if self.progress.step else "Training for",
            *(f"{self.steps:,}", f"{len(self.job.examples):,}", device, precision),
            *(describe_backend(device, self.run.dtype), self.ranks.count, self.accumulation),
        )
        try:
            with deferred_signals() as received:
                stopped_by = self._take_steps(received)
                if not stopped_by:
                    return self._finish()
            _log.warning("Stopped and saved at step %d; add --resume to go on.", self.progress.step)
            signal.raise_signal(stopped_by)
            raise SystemExit(128 + stopped_by)
        finally:
            if self._metrics is not None:
                self._metrics.close()

    def _open_metrics(self) -> None:
        path, progress = self.run.folder.path / METRICS, self.progress
        self._metrics = MetricsFile(path, progress.metrics_bytes, progress.step, self.settings.tensorboard)

    def _take_steps(self, received: list[int]) -> int:
        """Returns the signal that stopped them, or 0."""
        settings, progress = self.settings, self.progress
        take = GraphedStep(self.step) if self.graphed else self.step
        progress.eval_every = progress.eval_every or self._steps_between_evaluations()
        if progress.step == 0:
            self._evaluate()
        if self.ranks.count > 1:
            self.step.rehearse(self._own_parts(self.batches.take(0))[0])
        self._mark = time.perf_counter(), progress.tokens
        while progress.step < self.steps:
            examples = self.batches.take(progress.cursor)
            progress.step, progress.cursor = progress.step + 1, progress.cursor + len(examples)
            progress.tokens += sum(len(example.input_ids) for example in examples)
            set_learning_rate(self.step.optimizer, learning_rate(settings, progress.step, self.steps))
            # Seeded afresh, so that no generator's state has to be saved.
            seed = int(random.Random(f"{settings.seed} {progress.step} {self.ranks.rank}").random() * 2**53)
            seed_generators(self.ranks.device, seed)
            self._unread.append(take(self._own_parts(examples)))
            last = progress.step == self.steps
            if last or progress.step % settings.log_every == 0:
                self._log_losses()
            if last or progress.step % progress.eval_every == 0:
                self._off_the_clock(self._evaluate)
                if not last and self._is_out_of_patience():
                    return 0
            stopped_by = self.ranks.greatest(max(received, default=0))
            if not last and (stopped_by or progress.step % settings.save_every == 0):
                self._off_the_clock(partial(self._save, is_last_chance=bool(stopped_by)))
                if stopped_by:
                    return stopped_by
        return 0

    def _steps_between_evaluations(self) -> int:
        tenth = -(-self.steps // 10)
        if self.settings.eval_every is not None:
            return self.settings.eval_every
        # A run that has begun without this number is of version 1, which chose it so.
        if not self.settings.keep_best or self.progress.step > 0:
            return max(100, tenth)
        return min(tenth, self.batches.steps_in(1))

    def _is_out_of_patience(self) -> bool:
        progress, patience = self.progress, self.settings.patience
        if patience is None or not self.ranks.greatest(progress.stale >= patience):
            return False
        if progress.unlogged:
            self._log_losses()
        message = "Stopping at step %s: %d evaluation(s) have not bettered %s."
        _log.info(message, f"{progress.step:,}", patience, self._best_metric)
        return True

    def _own_parts(self, examples: list[Example]) -> list[PackedExamples]:
        own = range(self.ranks.rank * self.accumulation, (self.ranks.rank + 1) * self.accumulation)
        parts = self.batches.parts(examples, self.ranks.count * self.accumulation, own, self.graphed)
        return [to_device(part, self.ranks.device) for part in parts]

    def _read_losses(self) -> None:
        """The only wait for the card."""
        losses, self._unread = torch.stack(self._unread).tolist() if self._unread else [], []
        for step, terms in enumerate(losses, self.progress.step - len(losses) + 1):
            if not math.isfinite(sum(terms)):
                raise self._diverged(f"the loss is {sum(terms)} at step {step}")
        self.progress.unlogged += losses

    def _diverged(self, what: str) -> UsageError:
        return self._failure(f"{what}, so the run has diverged", "a lower --lr")

    def _failure(self, what: str, remedy: str) -> UsageError:
        held = f"only the checkpoint of step {self._saved_step:,}" if self._saved_step else "no model"
        return UsageError(f"{what}. {self.run.folder.path} holds {held}; try {remedy} in another --output")

    def _off_the_clock(self, action: Callable[[], None]) -> None:
        self._read_losses()
        start = time.perf_counter()
        action()
        self._mark = self._mark[0] + time.perf_counter() - start, self._mark[1]

    def _log_losses(self) -> None:
        self._read_losses()
        progress, now, names = self.progress, time.perf_counter(), self.job.loss.terms
        means = [self.job.loss_unit * sum(own) / len(own) for own in zip(*progress.unlogged, strict=True)]
        rate = (progress.tokens - self._mark[1]) / (now - self._mark[0])
        progress.unlogged, self._mark = [], (now, progress.tokens)
        record = {"step": progress.step, "loss": sum(means)}
        record |= {f"{name}_loss": mean for name, mean in zip(names, means, strict=True) if len(names) > 1}
        record["lr"] = learning_rate(self.settings, progress.step, self.steps)
        self._record(record | {"epoch": progress.cursor / len(self.job.examples), "tokens_per_second": round(rate)})
        score = "" if progress.scores is None else f"  eval {self._headline(progress.scores)}"
        extra = {"activity": "step", "done": progress.step, "total": self.steps}
        _log.info("loss %.3f%s  %s tokens/s", sum(means), score, f"{rate:,.0f}", extra=extra)

    def _headline(self, scores: Scores) -> str:
        name = self.job.score_names[0]
        value = scores[name]
        return f"{name} {'undefined' if value is None else format(value, '.3f')}"

    def _record(self, record: dict[str, Any]) -> None:
        if self._metrics is not None:
            self._metrics.write(record)

    def _evaluate(self) -> None:
        if self.job.evaluate is None:
            return
        progress, previous = self.progress, self.progress.scores
        self.job.loss.eval()
        try:
            scores = progress.scores = {"step": progress.step} | self.job.evaluate()
        except NotFinite:
            raise self._diverged(f"a held-out result is not finite at step {progress.step}") from None
        self.job.loss.train()
        if not math.isfinite(scores["loss"]):
            raise self._diverged(f"the held-out loss is {scores['loss']} at step {progress.step}")
        self._record({name if name == "step" else f"eval_{name}": value for name, value in scores.items()})
        _log.info("step %s: held-out loss %.4f, %s", f"{progress.step:,}", scores["loss"], self._headline(scores))
        if self.settings.keep_best:
            self._note_merit(scores, previous)

    def _note_merit(self, scores: Scores, previous: Scores | None) -> None:
        progress = self.progress
        if progress.best is None or self._is_better(scores, progress.best):
            progress.best, progress.stale = scores, 0
            self._best_weights = {name: weight.to("cpu", copy=True) for name, weight in self._weights().items()}
            return
        # A new head's guesses often score better than the first things it learns, such as that most words are O.
        is_setting_out = progress.best["step"] == 0 and previous is not None and scores["loss"] < previous["loss"]
        progress.stale += not is_setting_out

    def _is_better(self, scores: Scores, best: Scores) -> bool:
        was_guessed = best["step"] == 0 and self._merit(best) == 1  # A new head can guess a few rows right.
        if was_guessed and self._merit(scores) == 1:
            return scores["loss"] < best["loss"]
        return self._merit(scores) > self._merit(best)

    def _merit(self, scores: Scores) -> float:
        value = scores[self._best_metric]
        return -math.inf if value is None else -value if self._best_metric.endswith("loss") else value

    def _weights(self) -> dict[str, Tensor]:
        return {name: parameter.detach() for name, parameter in self.job.loss.named_parameters()}

    def _failed_loss(self) -> float | None:
        """Raises where there is no way back: at a weight or a result that is not finite."""
        if not torch.stack([own.isfinite().all() for own in self._weights().values()]).all():
            raise self._diverged(f"a weight is not finite at step {self.progress.step}")
        loss = self._trial.failed_loss()
        if loss is not None and not math.isfinite(loss):
            raise self._diverged(f"the loss is {loss} after step {self.progress.step}")
        return loss

    def _save(self, is_last_chance: bool) -> None:
        def save() -> None:
            assert self._metrics is not None
            self.progress.metrics_bytes = self._metrics.size_on_disk()
            self.progress.scaler = self.step.scaler.state_dict()
            tensors = named_state(self.step.optimizer, self.job.loss)
            for kind, weights in (("weight", self._weights()), ("best", self._best_weights)):
                tensors |= {f"{kind}/{name}": own for name, own in weights.items()}
            self.run.folder.save(self.job.export, State(tensors, {"progress": asdict(self.progress)}))

        if self._failed_loss() is not None and not is_last_chance:
            _log.info("Step %s is not saved, because its loss is far above the first.", f"{self.progress.step:,}")
            return
        self.ranks.on_first(save)
        self._saved_step = self.progress.step

    def _restore(self, state: State) -> None:
        self.progress, tensors = Progress(**state.facts["progress"]), state.tensors
        for name, weight in self._weights().items():
            if f"weight/{name}" not in tensors or tensors[f"weight/{name}"].shape != weight.shape:
                raise UsageError(f"--model has changed since the run began: its {name} does not fit the saved state")
            weight.copy_(tensors[f"weight/{name}"])
        self._best_weights = {name[5:]: own.clone() for name, own in tensors.items() if name.startswith("best/")}
        load_named_state(self.step.optimizer, self.job.loss, tensors)
        self.step.number.fill_(self.progress.step)
        self._saved_step = self.progress.step
        if self.progress.scaler:
            self.step.scaler.load_state_dict(self.progress.scaler)

    def _finish(self) -> Scores:
        def finish() -> None:
            assert self._metrics is not None
            self.run.folder.save(self.job.export, None)
            self._metrics.size_on_disk()
            self._metrics.plot()
            self.run.folder.finish(results)

        weights, results = self._weights(), self.progress.best or self.progress.scores or {"step": self.steps}
        if results["step"] == 0:
            cause = f"no evaluation bettered the {self._best_metric} from before the first step, so nothing was learnt"
            raise self._failure(cause, "more --epochs or another --lr")
        for name, best in self._best_weights.items():
            weights[name].copy_(best)
        if (loss := self._failed_loss()) is not None:
            first, last = (self.job.loss_unit * own for own in (self._trial.at_start, loss))
            raise self._diverged(f"the loss has risen from {first:.3g} to {last:.3g}")
        self.job.loss.eval()
        if reason := self.ranks.on_first(lambda: self.job.why_useless(results["step"])):
            raise self._failure(f"{reason}, so nothing was learnt", "another --lr, more --epochs or other labels")
        self.ranks.on_first(finish)
        _log.info("Saved the model of step %s in %s", f"{results['step']:,}", self.run.folder.path)
        return results
