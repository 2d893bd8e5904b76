"""A forked child answers, and a signal is seen between layers."""

import signal

import numpy as np
import pytest

from mlmfast import Encoder
from mlmfast.kernels.cpu_backend import calls, prepared_layers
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


def test_a_long_call_is_cut_between_layers_and_gives_the_same_bits(tmp_path, monkeypatch, launched):
    encoder = Encoder.from_pretrained(corpora.checkpoint(tmp_path, num_hidden_layers=3), device="cpu")
    expected = [encoder.embed(TEXTS, pooling=pooling) for pooling in ("mean", "cls")]
    assert launched["cpu::prepared_layers"] == 2
    monkeypatch.setattr(prepared_layers, "_MOST_WORK_IN_A_CALL", 1)
    assert np.array_equal([encoder.embed(TEXTS, pooling=pooling) for pooling in ("mean", "cls")], expected)
    assert launched["cpu::prepared_layers"] == 2 + 2 * 3

    def interrupted(kernel, arguments, call=calls.call):
        call(kernel, arguments)
        if kernel == "prepared_layers":
            signal.default_int_handler(signal.SIGINT, None)

    launched.clear()
    monkeypatch.setattr(calls, "call", interrupted)
    with pytest.raises(KeyboardInterrupt):
        encoder.embed(TEXTS)
    assert launched["cpu::prepared_layers"] == 1
