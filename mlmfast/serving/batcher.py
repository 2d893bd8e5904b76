"""One thread that computes for all requests. It takes whatever waits as one batch, and never waits for more."""

import asyncio
import threading
from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from prometheus_client import CollectorRegistry, Counter, Gauge

from mlmfast.readers.records import Record
from mlmfast.serving.refusals import overloaded
from mlmfast.text.batches import by_tokens

_CHARACTERS_IN_A_TEXT = 2000  # A longer one counts as several, so the queue's memory is bounded.
_MOST_TEXTS_IN_A_BATCH = 256


class Work(Hashable, Protocol):
    """What is to be done with texts. Requests whose work is equal share a batch."""

    def __call__(self, records: list[Record]) -> list[Any]:
        """A result for each."""


class _Job(NamedTuple):
    work: Work
    records: list[Record]
    size: int
    done: asyncio.Future[list[Any]]


class _Outcome(NamedTuple):
    job: _Job
    results: list[Any] | Exception


class Batcher:
    """`results` is called on the event loop, which alone counts what waits."""

    def __init__(self, most_waiting: int, registry: CollectorRegistry) -> None:
        self._most_waiting, self._waiting = most_waiting, 0
        self._jobs: deque[_Job] = deque()
        self._changed, self._is_closed = threading.Condition(), False
        self._batches = Counter("mlmfast_batches", "Batches computed.", registry=registry)
        self._texts = Counter("mlmfast_texts", "Texts in them.", registry=registry)
        Gauge("mlmfast_waiting_texts", "Texts not yet answered.", registry=registry).set_function(lambda: self._waiting)
        self._thread = threading.Thread(target=self._compute_until_closed, name="mlmfast-batcher", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    async def results(self, work: Work, records: list[Record]) -> list[Any]:
        """A large request goes a slice at a time, with others in between, and fills half the queue at most."""
        size = min(sum(map(_size_of, records)), max(1, self._most_waiting // 2))
        if self._waiting + size > self._most_waiting:
            raise overloaded()
        self._waiting += size
        try:
            results = []
            for own in by_tokens(records, _size_of, _MOST_TEXTS_IN_A_BATCH):
                job = _Job(work, own, sum(map(_size_of, own)), asyncio.get_running_loop().create_future())
                with self._changed:
                    self._jobs.append(job)
                    self._changed.notify()
                results += await job.done
            return results
        finally:
            self._waiting -= size

    def close(self) -> None:
        """After all that waits is computed."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _compute_until_closed(self) -> None:
        while (batch := self._next_batch()) is not None:
            if batch:
                outcomes = self._computed(batch)
                with suppress(RuntimeError):  # A second Ctrl-C has closed the loop.
                    batch[0].done.get_loop().call_soon_threadsafe(_hand_over, outcomes)

    def _next_batch(self) -> list[_Job] | None:
        """The oldest job, and those with the same work that fit beside it. Jobs whose clients have gone are dropped."""
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._is_closed)
            if not self._jobs:
                return None
            batch, others, size = list[_Job](), deque[_Job](), 0
            for job in (own for own in self._jobs if not own.done.cancelled()):
                if not batch or (job.work == batch[0].work and size + job.size <= _MOST_TEXTS_IN_A_BATCH):
                    batch.append(job)
                    size += job.size
                else:
                    others.append(job)
            self._jobs = others
            return batch

    def _computed(self, batch: list[_Job]) -> list[_Outcome]:
        """A batch that fails is halved until each fault is alone."""
        try:
            results = batch[0].work([record for job in batch for record in job.records])
        except Exception as error:
            if len(batch) == 1:
                return [_Outcome(batch[0], error.with_traceback(None))]
            results = None
        if results is None:
            return self._computed(batch[: len(batch) // 2]) + self._computed(batch[len(batch) // 2 :])
        self._batches.inc()
        self._texts.inc(len(results))
        in_turn = iter(results)
        return [_Outcome(job, [next(in_turn) for _ in job.records]) for job in batch]


def _size_of(record: Record) -> int:
    return 1 + (len(record.text) + len(record.pair or "")) // _CHARACTERS_IN_A_TEXT


def _hand_over(outcomes: list[_Outcome]) -> None:
    for job, results in outcomes:
        if job.done.cancelled():
            continue
        if isinstance(results, Exception):
            job.done.set_exception(results)
        else:
            job.done.set_result(results)
