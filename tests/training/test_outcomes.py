"""How a run ends: regression in the user's units, a failure where the model is useless, and sizes past their limits."""

import json
import random

import numpy as np
import pytest
import transformers

import mlmfast
from mlmfast.errors import UsageError
from tests.helpers import corpora
from tests.helpers.corpora import STEMS, command, metrics
from tests.helpers.examples import FAST, phrases
from tests.helpers.runs import assert_same_run, at_step

ROWS = [{"text": " ".join(words), "label": "yes" if words[0][0] == "b" else "no"} for words in phrases(48)]


@pytest.fixture
def model(tmp_path):
    return corpora.checkpoint(tmp_path / "model")


def rated(least, step):
    return [{"text": " ".join(words), "score": least + step * len(words)} for words in phrases()]


def errors(folder, rows):
    """Of plain transformers."""
    batch = corpora.tokenizer()([row["text"] for row in rows], padding=True, return_tensors="pt")
    answers = transformers.AutoModelForSequenceClassification.from_pretrained(folder)(**batch).logits[:, 0]
    return answers.detach().double().numpy() - [row["score"] for row in rows]


@pytest.mark.parametrize(("least", "step"), [(80, 4), (-3e9, 1e8), (0, 1e-9)])
def test_regression_on_any_scale_is_saved_and_scored_in_the_users_units(model, tmp_path, least, step):
    rows, held_out, out = rated(least, step), corpora.unseen(rated(least, step)), tmp_path / "out"
    scores = mlmfast.finetune(model, rows, out, task="regress", eval_data=held_out, **FAST)
    assert np.abs(errors(out, rows)).mean() < step / 2
    assert scores["loss"] == pytest.approx(np.mean(errors(out, held_out) ** 2), rel=1e-3)
    assert 0.1 * step**2 < metrics(out)[0][1] < 10 * step**2


@pytest.mark.host
def test_a_trained_head_goes_on_from_its_answers_or_moves_to_the_new_scale(model, tmp_path):
    rows, first = rated(80, 4), tmp_path / "first"
    mlmfast.finetune(model, rows, first, task="regress", **FAST)
    for name, data in (("same", rows), ("other", rated(1e6, 1e4))):
        mlmfast.finetune(first, data, tmp_path / name, task="regress", steps=1, lr=1e-9, precision="fp32")
    np.testing.assert_allclose(errors(tmp_path / "same", rows), errors(first, rows), atol=1e-3)
    assert np.abs(errors(tmp_path / "other", data)).mean() < 1e4 / 2


@pytest.mark.host
def test_saving_a_regression_does_not_disturb_it_and_it_resumes(model, tmp_path, monkeypatch):
    options = {"task": "regress", "steps": 6, "log_every": 1, "lr": 1e-3}
    mlmfast.finetune(model, rated(80, 4), tmp_path / "whole", **options)
    at_step(monkeypatch, 5, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        mlmfast.finetune(model, rated(80, 4), tmp_path / "out", save_every=2, **options)
    assert np.abs(errors(tmp_path / "out", rated(80, 4))).mean() < 20
    mlmfast.finetune(model, rated(80, 4), tmp_path / "out", resume=True, **options)
    assert_same_run(tmp_path / "out", tmp_path / "whole")


def coin_flips():
    rng = random.Random(0)
    return [{"text": " ".join(rng.choices(STEMS, k=5)), "label": "ab"[rng.random() < 0.1]} for _ in range(1600)]


@pytest.mark.host
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": 1e12, "steps": 1}, "the loss is nan after step 1, so the run has diverged. .* holds no model"),
        ({"lr": 1e6, "steps": 20, "save_every": 1}, "so the run has diverged. .* holds no model"),
        ({"lr": 10, "steps": 1}, "the loss has risen from .* holds no model"),
        ({"lr": 1e-9, "steps": 100, "batch_size": 2}, "no better than one answer for all"),
        ({"lr": 0}, "would be saved untrained"),
        ({"lr": 1e-12, "patience": 2, "eval_data": corpora.unseen(ROWS)}, "no evaluation bettered the accuracy"),
        ({"lr": 0.2, "steps": 40, "batch_size": 8}, "exactly the same numbers, .* holds no model"),
        (
            {"data": coin_flips(), "steps": 100, "save_every": 60, "batch_size": 8, "lr": 1e-3},
            "one answer for all, .* only the checkpoint of step 60",
        ),
    ],
)
def test_a_useless_model_is_a_failure_that_says_what_the_folder_holds(model, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        mlmfast.finetune(model, output=tmp_path / "out", task="classify", **{"data": ROWS[:16]} | options)
    assert (tmp_path / "out/config.json").exists() == ("step 60" in message)
    assert not (tmp_path / "out/run.json").exists() or "results" not in json.loads(
        (tmp_path / "out/run.json").read_text()
    )


def test_a_masked_model_that_diverges_in_its_last_step_is_not_saved(model, tmp_path):
    with pytest.raises(UsageError, match="so the run has diverged"):
        mlmfast.train(model, corpora.corpus(tmp_path / "a.txt", 3), tmp_path / "out", steps=1, lr=10)
    assert not (tmp_path / "out/config.json").exists()


@pytest.mark.host
@pytest.mark.parametrize("option", ["vocab_size", "batch_size", "batch_tokens", "max_length", "steps", "epochs"])
def test_a_size_with_too_many_zeros_is_refused_before_anything_is_read(option, capsys):
    given = {"model": "absent", "data": "absent", "output": "absent", option: 10**10}
    assert f"--{option.replace('_', '-')} is 1" in command(capsys, "train", code=2, **given)


@pytest.mark.host
def test_a_batch_larger_than_the_data_is_one_micro_batch(model, tmp_path, caplog):
    with caplog.at_level("INFO", "mlmfast"):
        mlmfast.finetune(model, ROWS, tmp_path / "out", task="classify", steps=1, batch_size=10**6)
    assert "× 1 micro-batch(es)" in caplog.text
