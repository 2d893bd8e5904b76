"""What earlier releases stored opens, and resumes to the losses that they went on to.

`released/` has a folder for each release, written by that commit from `released/inputs`: its token stores, six runs
that were stopped after their save at step 3, and the losses of the same runs left to end. The data is made up, and is
of the kinds that a new run would now be asked about, or would split or scale otherwise.
"""

import json
import shutil
from pathlib import Path

import pytest

import mlmfast
from mlmfast.corpus import store as stores
from mlmfast.errors import UsageError
from tests.helpers.corpora import metrics
from tests.helpers.runs import at_step

pytestmark = pytest.mark.host
RELEASED = Path(__file__).parents[1] / "released"
RUNS = json.loads((RELEASED / "inputs/runs.json").read_text())


@pytest.fixture(params=["898084e", "5793739"])
def expected(request, token_stores, tmp_path, monkeypatch):
    for folder in ("inputs", request.param):
        shutil.copytree(RELEASED / folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLMFAST_CACHE", "cache")
    return json.loads(Path("expected.json").read_text())


def run(name, **options):
    return (mlmfast.finetune if "task" in RUNS[name] else mlmfast.train)(**RUNS[name] | {"output": name} | options)


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_resumes_to_the_same_losses_even_if_it_stops_again(name, expected, monkeypatch):
    stored = list(Path("cache").iterdir())
    at_step(monkeypatch, 8, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(name, resume=True)
    assert json.loads(Path(name, "run.json").read_text())["format_version"] == 4
    results = run(name, resume=True)
    for kind in ("loss", "eval_loss"):
        assert [own for _, own in metrics(name, kind)] == pytest.approx(expected[name][kind], rel=1e-5, abs=1e-5)
    assert sorted(results) == expected[name]["scores"] and run(name, resume=True) == results
    assert list(Path("cache").iterdir()) == stored


def test_a_new_run_uses_the_old_store_and_todays_rules(expected):
    (store,) = Path("cache").iterdir()
    run("masked", output="new", keep_best=False)
    assert list(Path("cache").iterdir()) == [store]
    with pytest.raises(UsageError, match="'question' holds text"):
        run("classes", output="other")
    for name in ("tokens", "starts", "documents", "counts"):
        content = (store / f"{name}.bin").read_bytes()
        (store / f"{name}.bin").write_bytes(bytes(len(content) // 2) + content[len(content) // 2 :])
        with pytest.raises(stores.Damaged):
            stores.TokenStore(store)
        (store / f"{name}.bin").write_bytes(content)


def test_a_tagger_splits_and_answers_as_it_did(expected):
    (answer,) = mlmfast.predict("tags", [{"text": expected["answer"]["text"]}])
    assert {name: answer[name] for name in expected["answer"]} == expected["answer"]
