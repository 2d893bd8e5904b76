"""A forked child answers, and a signal is seen between kernels."""

import signal
from contextlib import contextmanager
from unittest.mock import Mock

import numpy as np
import pytest

from mlmfast import Encoder
from mlmfast.kernels.cpu_backend import calls
from tests.helpers import corpora
from tests.helpers.support import output_of

pytestmark = pytest.mark.host
TEXTS = [" ".join(sentences) for sentences in corpora.documents(8)]
FORKING = """
import multiprocessing, sys, torch, mlmfast
torch.set_num_threads(2)
encoder, texts = mlmfast.Encoder.from_pretrained(sys.argv[1], device="cpu"), ["ba be bi " * 20] * 20
def answer(number):
    return encoder.embed(texts), torch.get_num_threads()
for has_answered in (False, True):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        ((vectors, threads),) = pool.map_async(answer, [0]).get(60)
    assert (vectors == encoder.embed(texts)).all() and threads == 2
"""


def test_a_child_that_is_forked_after_loading_answers_on_all_its_threads(tmp_path):
    output_of("-c", FORKING, corpora.checkpoint(tmp_path, intermediate_size=2048), CUDA_VISIBLE_DEVICES="")


@pytest.fixture
def slow_encoder(tmp_path, monkeypatch):
    """Its program looks for signals before every kernel, and runs for many times the timer's interval."""
    monkeypatch.setattr(calls, "_SECONDS_BETWEEN_SIGNALS", 0.0)
    return Encoder.from_pretrained(
        corpora.checkpoint(tmp_path, num_hidden_layers=12, intermediate_size=4096), device="cpu"
    )


@contextmanager
def on_a_timer(handler):
    """Calls the handler every millisecond, but only from inside a native program."""

    def inside(number, frame):
        if frame.f_code is calls.replay.__code__:
            handler()

    previous = signal.signal(signal.SIGALRM, inside)
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_a_handler_runs_during_a_long_call_and_may_use_the_encoder_itself(slow_encoder):
    others = [text[3:] for text in TEXTS[:6]]
    expected, expected_others = slow_encoder.embed(TEXTS), slow_encoder.embed(others)
    signals, answers = [], []

    def handler():
        signals.append(None)
        if len(signals) == 5:
            answers.append(slow_encoder.embed(others))

    with on_a_timer(handler):
        assert np.array_equal(slow_encoder.embed(TEXTS), expected)
    assert len(answers) == 1 and np.array_equal(answers[0], expected_others)


def test_an_interrupt_ends_a_long_call_and_spoils_no_later_one(slow_encoder):
    expected = slow_encoder.embed(TEXTS)
    with pytest.raises(KeyboardInterrupt), on_a_timer(Mock(side_effect=[None, None, KeyboardInterrupt])):
        slow_encoder.embed(TEXTS)
    assert np.array_equal(slow_encoder.embed(TEXTS), expected)
