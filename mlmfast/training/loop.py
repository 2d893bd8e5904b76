"""The training loop: steps, logs, evaluations and checkpoints."""

import logging
import math
import random
import signal
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlmfast.devices import seed_generators
from mlmfast.errors import NotFinite, UsageError
from mlmfast.ops.backend import describe_backend
from mlmfast.settings import FitSettings, Optimizer
from mlmfast.signals import deferred_signals
from mlmfast.text.batches import PackedExamples, to_device
from mlmfast.text.tokens import Example
from mlmfast.training.best import note_merit
from mlmfast.training.divergence import Trial
from mlmfast.training.folder import METRICS
from mlmfast.training.job import Job
from mlmfast.training.metrics import MetricsFile, use_of_sources
from mlmfast.training.optimizer import load_named_state, make_optimizer, named_state, set_learning_rate
from mlmfast.training.run import Run
from mlmfast.training.schedule import learning_rate
from mlmfast.training.state import Progress, Scores, State
from mlmfast.training.step import GraphedStep, may_capture
from mlmfast.training.trackers import Trackers

_NAMES = {Optimizer.ADAMW: "AdamW", Optimizer.MUON: "Muon"}
_log = logging.getLogger("mlmfast")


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
        self.batches = job.batches(settings)
        self.recipe = job.recipe.under(settings) if run.earlier is None else run.earlier.recipe
        self.plan, self._last_usable_step = job.plan(settings, self.recipe, self.batches, run.earlier)
        self.steps = self.plan.steps
        limit = settings.micro_batch_tokens or (16_384 if device.type == "cuda" else 4096)
        self.accumulation = self.batches.accumulation(run.ranks.count, limit)
        if settings.gradient_checkpointing:
            loss.recompute_activations()
        optimizer = make_optimizer(
            loss, self.recipe, settings.weight_decay, run.ranks, run.dtype, settings.shard_optimizer
        )
        self.step = job.step_class(loss, optimizer, run.ranks, run.dtype, settings.clip)
        self.graphed = device.type == "cuda" and may_capture(self.step, settings.graph, self.accumulation)
        self.progress, self._best_weights = Progress(job.order.start), dict[str, Tensor]()
        self._unread: list[Tensor] = []
        self._metrics: MetricsFile | None = None
        self._trial, self._saved_step = Trial(loss, self.batches, run.ranks, run.dtype), 0

    def fit(self) -> Scores:
        """Returns `step` and the scores of the checkpoint that was kept."""
        state = self.ranks.on_first(partial(self.run.folder.take, self._last_usable_step))
        if state is not None:
            self._restore(state)
        del state
        self.ranks.on_first(self._begin)
        device, precision = self.ranks.device, str(self.run.dtype).removeprefix("torch.")
        _log.info(
            "%s %s steps on %s examples, on %s in %s with %s; %d rank(s) × %d micro-batch(es).",
            f"Resuming after step {self.progress.step:,} of" if self.progress.step else "Training for",
            *(f"{self.steps:,}", f"{self.batches.epoch_size:,}", device, precision),
            *(describe_backend(device, self.run.dtype), self.ranks.count, self.accumulation),
        )
        _log.info(
            "%s, at a rate of %.3g under the %s schedule.",
            _NAMES[self.recipe.optimizer],
            self.recipe.lr,
            self.recipe.schedule,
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

    def _begin(self) -> None:
        folder, progress = self.run.folder, self.progress
        trackers = Trackers(self.settings, folder.identity | self.recipe.by_option(), progress.step)
        folder.begin(self.recipe, self.plan.warmup)
        self._metrics = MetricsFile(folder.path / METRICS, progress.metrics_bytes, trackers)

    def _take_steps(self, received: list[int]) -> int:
        """Returns the signal that stopped them, or 0."""
        settings, progress = self.settings, self.progress
        take = GraphedStep(self.step) if self.graphed else self.step
        progress.eval_every = progress.eval_every or self._steps_between_evaluations()
        if progress.step == 0:
            self._evaluate()
        elif progress.step == self.plan.last_stable_step:  # It may have been saved for another length.
            self._save(is_stable=True)
        if self.ranks.count > 1:
            self.step.rehearse(self._own_parts(self.batches.take(self.job.order.start))[0])
        self._mark = time.perf_counter(), sum(progress.cursor.tokens)
        while progress.step < self.steps:
            examples = self.batches.take(progress.cursor)
            progress.step, progress.cursor = progress.step + 1, progress.cursor.after(examples)
            set_learning_rate(self.step.optimizer, learning_rate(self.plan, progress.step))
            # Seeded afresh, so that no generator's state has to be saved.
            seed = int(random.Random(f"{settings.seed} {progress.step} {self.ranks.rank}").random() * 2**53)
            seed_generators(self.ranks.device, seed)
            self._unread.append(take(self._own_parts(examples)))
            last, is_stable = progress.step == self.steps, progress.step == self.plan.last_stable_step
            if progress.step % settings.log_every == 0:
                self._log_losses()
            if progress.step % progress.eval_every == 0:
                self._off_the_clock(self._evaluate)
                if not last and self._is_out_of_patience():
                    return 0
            stopped_by = 0 if last else self.ranks.greatest(max(received, default=0))
            if is_stable or stopped_by or (not last and progress.step % settings.save_every == 0):
                self._off_the_clock(partial(self._save, is_stable=is_stable, is_last_chance=bool(stopped_by)))
                if stopped_by:
                    return stopped_by
        # A longer run would not do these two here, so they follow the save from which this one can be lengthened.
        if self._unread or progress.unlogged:
            self._log_losses()
        if progress.step % progress.eval_every:
            self._evaluate()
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
        if losses:
            self.progress.gradient_norm = self.step.gradient_norm.item()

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
        loss, tokens = self.job.loss.total(means), sum(progress.cursor.tokens)
        rate = (tokens - self._mark[1]) / (now - self._mark[0])
        progress.unlogged, self._mark = [], (now, tokens)
        record: dict[str, Any] = {"step": progress.step, "loss": loss}
        record |= {f"{name}_loss": mean for name, mean in zip(names, means, strict=True) if len(names) > 1}
        record |= {"lr": learning_rate(self.plan, progress.step), "grad_norm": progress.gradient_norm}
        record |= {"epoch": sum(progress.cursor.examples) / self.batches.epoch_size, "tokens_per_second": round(rate)}
        self._record(record | use_of_sources(progress.cursor, self.job.order.sizes))
        score = "" if progress.scores is None else f"  eval {self._headline(progress.scores)}"
        extra = {"activity": "step", "done": progress.step, "total": self.steps}
        _log.info("loss %.3f%s  %s tokens/s", loss, score, f"{rate:,.0f}", extra=extra)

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
        if self.settings.keep_best and note_merit(progress, scores, previous, self._best_metric):
            self._best_weights = {name: weight.to("cpu", copy=True) for name, weight in self._weights().items()}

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

    def _save(self, *, is_stable: bool, is_last_chance: bool = False) -> None:
        def save(tensors: dict[str, Tensor]) -> None:
            assert self._metrics is not None
            self.progress.metrics_bytes = self._metrics.size_on_disk()
            self.progress.scaler = self.step.scaler.state_dict()
            for kind, weights in (("weight", self._weights()), ("best", self._best_weights)):
                tensors |= {f"{kind}/{name}": own for name, own in weights.items()}
            self.run.folder.save(self.job.export, State(tensors, self.progress), is_stable)

        if self._failed_loss() is not None and not is_last_chance:
            _log.info("Step %s is not saved, because its loss is far above the first.", f"{self.progress.step:,}")
            return
        self.ranks.on_first(partial(save, named_state(self.step.optimizer, self.job.loss, self.ranks)))
        self._saved_step = self.progress.step

    def _restore(self, state: State) -> None:
        self.progress, tensors = state.progress, state.tensors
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
