"""The commands on a card give what they give on a CPU: offline, with real checkpoints and real text, in fp32."""

import json
from unittest.mock import patch

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

from mlmfast.cli.demo_run import paragraphs
from tests.helpers import corpora
from tests.helpers.corpora import command, metrics, weights
from tests.helpers.support import ROOT, SMALL_MODEL, downloading, fast_path_only

pytestmark = pytest.mark.gpu
EXAMPLES = ROOT / "docs/examples"
BACKWARD = {"attention_query_gradient", "attention_key_gradient", "norm_backward", "sum_runs"}


@pytest.fixture
def offline(monkeypatch):
    """Downloads a model, and then cuts the hub off."""

    def download(name):
        with downloading(name):
            transformers.AutoTokenizer.from_pretrained(name)
            transformers.AutoModel.from_pretrained(name)
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        return name

    return download


@pytest.fixture
def on_both(capsys, launched, tmp_path):
    """Runs a command on the CPU and then on the card. Gives the two outputs' paths, or else what each run printed."""

    def run(*words, output=None, **options):
        results = []
        for device in ("cpu", "cuda"):
            place = {} if output is None else {"output": tmp_path / f"{device}-{output}"}
            launched.clear()
            with fast_path_only():
                printed = command(capsys, *words, device=device, precision="fp32", **place, **options)
            results.append(place.get("output", printed))
        assert launched["attention_forward"] and not [kernel for kernel in launched if kernel.startswith("cpu::")]
        return results

    return run


@pytest.fixture
def help_topics(tmp_path):
    """Documents of two sentences or more, with a line for each."""
    documents = [text.replace(". ", ".\n") for text in paragraphs() if ". " in text][:60]
    (tmp_path / "held_out.txt").write_text("\n\n".join(documents[:2]))
    (tmp_path / "topics.txt").write_text("\n\n".join(documents[2:]))
    return {"data": tmp_path / "topics.txt", "eval_data": tmp_path / "held_out.txt"}


def assert_same_losses(on_cpu, on_card, names):
    for name in names:
        (steps, expected), (card_steps, losses) = (zip(*metrics(run, name), strict=True) for run in (on_cpu, on_card))
        assert card_steps == steps
        assert losses == pytest.approx(expected, abs=1e-4, rel=0), name


def assert_same_answers(on_cpu, on_card, lines):
    """Two runs' lines of JSON are equal, but for the last digits of their numbers."""
    expected = [
        json.loads(line, parse_float=lambda text: pytest.approx(float(text), abs=1e-4)) for line in on_cpu.splitlines()
    ]
    assert [json.loads(line) for line in on_card.splitlines()] == expected
    assert len(expected) == lines


@pytest.mark.short
@pytest.mark.parametrize("objective", ["mlm", "mlm+nsp", "mlm+sbo"])
def test_train_replays_a_graph_and_has_the_cpus_losses(objective, offline, on_both, help_topics, launched):
    sizes = {"steps": 4, "batch_tokens": 96, "max_length": 32, "log_every": 1}
    options = {"model": offline(SMALL_MODEL), "objective": objective, "dropout": 0, "lr": 3e-4, **sizes, **help_topics}
    graph = torch.cuda.CUDAGraph
    with patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        on_cpu, on_card = on_both("train", output="run", **options)
    assert replay.call_count == 3
    assert set(launched) >= BACKWARD | {"sample", "pack", "bias_activation", "cross_entropy"}
    others = [f"eval_{term}_loss" for term in objective.split("+")[1:]]
    assert_same_losses(on_cpu, on_card, ["loss", "eval_loss", *others])
    (_, before), (_, after) = metrics(on_card, "eval_loss")
    assert abs(after - before) > 0.01  # So the replays did change the weights.


@pytest.mark.parametrize(("task", "data"), [("classify", "reviews.csv"), ("tag", "entities.conll")])
def test_finetune_and_then_predict_and_evaluate(task, data, offline, on_both, launched, tmp_path):
    (tmp_path / data).write_text((EXAMPLES / data).read_text().replace("he ", "hose ").replace("he\t", "hose\t"))
    files = {"data": EXAMPLES / data, "eval_data": tmp_path / data}
    options = {"model": offline(SMALL_MODEL), "task": task, "steps": 4, "batch_size": 4, "dropout": 0, "log_every": 1}
    on_cpu, on_card = on_both("finetune", output="run", **options, **files)
    assert set(launched) >= BACKWARD
    assert_same_losses(on_cpu, on_card, ["loss", "eval_loss"])
    assert weights(on_card).keys() == weights(on_cpu).keys()

    assert_same_answers(*on_both("evaluate", model=on_card, data=files["data"], json=True), lines=1)
    assert_same_answers(*on_both("predict", model=on_card, input=EXAMPLES / "bank.txt"), lines=12)


@pytest.mark.short
def test_embed(offline, on_both):
    files = on_both("embed", model=offline(SMALL_MODEL), input=EXAMPLES / "bank.txt", output="vectors.npy")
    expected, vectors = map(np.load, files)
    assert vectors.shape == (12, 128)
    np.testing.assert_allclose(vectors, expected, atol=1e-5)


def test_rerank(offline, on_both):
    options = {"model": offline("cross-encoder/ms-marco-MiniLM-L6-v2"), "input": EXAMPLES / "bank.txt"}
    assert_same_answers(*on_both("rerank", query="where can I borrow money?", **options), lines=12)


@pytest.mark.short
def test_fill(offline, on_both):
    printed = on_both("fill", "The [MASK] flows into the sea.", model=offline(SMALL_MODEL), json=True)
    assert_same_answers(*printed, lines=1)


@pytest.mark.parametrize("objective", ["mlm", "rtd"])
def test_a_new_model_on_a_mix_is_graphed_and_lengthened_with_the_cpus_losses(on_both, tmp_path, objective, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    data = [corpora.corpus(tmp_path / f"{seed}.txt", 12, seed) for seed in (0, 1)]
    options = {"from_scratch": True, "size": "tiny", "vocab_size": 280, "config": "num_hidden_layers=2"}
    options |= {"data": data, "data_weights": "2,1", "objective": objective, "optimizer": "muon", "lr": 1e-3}
    options |= {"batch_tokens": 96, "max_length": 32, "log_every": 1, "decay": 1, "gradient_checkpointing": True}
    on_both("train", output="run", steps=4, **options)
    runs = on_both("train", output="run", steps=6, resume=True, **options)
    for name in ("loss", "grad_norm", "eval_loss"):
        assert dict(metrics(runs[1], name)) == pytest.approx(dict(metrics(runs[0], name)), rel=1e-4), name
    assert len(replays) == 3 + 2
