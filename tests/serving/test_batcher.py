"""Which requests share a batch."""

import asyncio
import threading

import pytest
from prometheus_client import CollectorRegistry

from mlmfast.readers.records import Record
from mlmfast.serving.batcher import Batcher

pytestmark = pytest.mark.host


def test_waiting_requests_share_a_batch_only_if_their_work_is_the_same():
    batches, has_begun, may_end = [], threading.Event(), threading.Event()

    def slow(records):
        has_begun.set()
        may_end.wait(60)
        return [None]

    def work_named(name):
        def work(records):
            batches.append([record.text for record in records])
            return [name + record.text for record in records]

        return work

    async def answers():
        first, second = work_named("a"), work_named("b")
        busy = asyncio.create_task(batcher.results(slow, [Record("", "0")]))
        await asyncio.to_thread(has_begun.wait, 60)
        requests = [(first, "1"), (second, "2"), (first, "3")]
        waiting = [asyncio.create_task(batcher.results(work, [Record("", text)])) for work, text in requests]
        await asyncio.sleep(0)  # Each joins the queue.
        may_end.set()
        await busy
        return await asyncio.gather(*waiting)

    batcher = Batcher(100, CollectorRegistry())
    try:
        assert asyncio.run(answers()) == [["a1"], ["b2"], ["a3"]]
    finally:
        batcher.close()
    assert batches == [["1", "3"], ["2"]]
