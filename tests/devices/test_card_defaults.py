"""What the commands choose on a card, on a recent one and on those that lack our kernels."""

import json
import logging
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import mlmfast
from mlmfast.kernels import native
from mlmfast.settings import Precision
from mlmfast.training.ranks import Ranks
from mlmfast.training.run import _agreed_precision
from tests.helpers import corpora
from tests.helpers.support import (
    DEVICE,
    assert_same_output,
    assert_within_tolerance,
    packed_form,
    ragged_batch,
    shares_in_low_precision,
    tiny_stock,
    with_ours,
    without,
)

pytestmark = [pytest.mark.gpu, pytest.mark.short]
TEXTS = ["ba be bi bo .", "ka", "du da , de di do du fa fe ."]


@pytest.fixture
def train(tmp_path, caplog):
    """Gives the losses of three steps, and the log."""
    model, data = corpora.checkpoint(tmp_path / "model"), corpora.corpus(tmp_path / "a.txt", count=8)
    sizes = {"steps": 3, "batch_tokens": 64, "max_length": 32, "log_every": 1, "lr": 1e-3}

    def run(name, **options):
        caplog.clear()
        with caplog.at_level(logging.INFO, "mlmfast"):
            mlmfast.train(model, data, tmp_path / name, eval_data=corpora.other_corpus(tmp_path), **sizes, **options)
        return [loss for _, loss in corpora.metrics(tmp_path / name)], caplog.text

    return run


@pytest.fixture(params=["T4", "ROCm"])
def card_without_our_kernels(request, monkeypatch):
    if request.param == "T4":
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (7, 5))
    else:
        monkeypatch.setattr(native, "torch", _TorchForRocm())
    native.is_ampere_or_newer.cache_clear()
    yield
    native.is_ampere_or_newer.cache_clear()


class _TorchForRocm:
    """torch itself would look for AMD's libraries if its own `version.hip` were set."""

    version = SimpleNamespace(hip="7.0")

    def __getattr__(self, name):
        return getattr(torch, name)


def test_by_default_a_run_takes_the_card_in_bf16_and_replays_a_graph(train, tmp_path):
    losses, log = train("card")
    assert "on cuda:0 in bfloat16 with the triton backend" in log and "without a CUDA graph" not in log
    assert json.loads((tmp_path / "card/run.json").read_text())["precision"] == "bf16"
    assert losses == pytest.approx(train("cpu", device="cpu", precision="fp32")[0], rel=torch.finfo(torch.bfloat16).eps)


def test_a_run_from_before_precisions_were_recorded_goes_on_in_bf16():
    assert _agreed_precision(Precision.AUTO, SimpleNamespace(precision=None), Ranks(DEVICE)) is Precision.BF16


def test_by_default_the_commands_embed_in_bf16(tmp_path, capsys, launched):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    options = {"model": corpora.checkpoint(tmp_path / "model"), "input": tmp_path / "texts.txt"}
    vectors = {}
    for precision in ("auto", "bf16", "fp32"):
        corpora.command(capsys, "embed", output=tmp_path / f"{precision}.npy", precision=precision, **options)
        vectors[precision] = np.load(tmp_path / f"{precision}.npy")
    assert launched["attention_forward"] == 3 * 2
    assert (vectors["auto"] == vectors["bf16"]).all() and (vectors["auto"] != vectors["fp32"]).any()


def test_a_mask_and_labels_may_stay_on_the_host():
    ours, batch = with_ours(tiny_stock())[1], ragged_batch()
    on_host = {name: batch[name].cpu() for name in ("attention_mask", "labels")}
    assert torch.equal(ours(**batch | on_host).loss, ours(**batch).loss)


def test_without_our_kernels_a_run_is_in_fp32_and_has_the_cpus_losses(card_without_our_kernels, train, launched):
    losses, log = train("card")
    assert "on cuda:0 in float32 with the torch backend" in log and "sampling and packing run on the host" in log
    assert set(launched) == {"sample", "pack"}
    assert losses == pytest.approx(train("cpu", device="cpu", precision="fp32")[0], abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_without_our_kernels_autocast_errs_like_stock(card_without_our_kernels, dtype):
    assert_within_tolerance(shares_in_low_precision(*with_ours(tiny_stock()), ragged_batch(), dtype))


def test_without_our_kernels_packed_input_needs_no_bound_on_its_lengths(card_without_our_kernels):
    (stock, ours), batch = with_ours(tiny_stock()), ragged_batch()
    assert_same_output(ours(**without(packed_form(batch), "max_length_q")).loss, stock(**batch).loss)
