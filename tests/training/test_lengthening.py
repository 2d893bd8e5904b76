"""`--resume` with more steps."""

import json
import shutil

import pytest
import torch

import mlmfast
from mlmfast.errors import UsageError
from tests.helpers.corpora import metrics, weights
from tests.helpers.runs import assert_same_run, at_step, stopped_at
from tests.helpers.support import ROOT

STABLE = "stable_state.safetensors"


@pytest.fixture
def wsd(options):
    return options | {"schedule": "wsd", "warmup": 3, "log_every": 3, "eval_every": 7, "steps": 20}


def files_of(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"schedule": "constant", "keep_best": True},
        {"model": None, "from_scratch": True, "size": "tiny", "lr": None},
    ],
    ids=["wsd", "constant", "from scratch"],
)
def test_20_steps_lengthened_to_40_are_a_run_of_40(wsd, tmp_path, monkeypatch, changes):
    wsd |= changes
    whole = mlmfast.train(**wsd | {"steps": 40, "output": tmp_path / "whole"})
    assert mlmfast.train(**wsd)["step"] <= 20
    at_step(monkeypatch, 16, lambda: pytest.fail("a step from before the decay was taken again"))
    assert mlmfast.train(**wsd | {"steps": 40}, resume=True) == whole
    assert_same_run(wsd["output"], tmp_path / "whole")
    assert metrics(wsd["output"], "grad_norm") == metrics(tmp_path / "whole", "grad_norm")


@pytest.mark.host
@pytest.mark.parametrize("stop", [3, 14, 17, 20], ids=["no save", "stable", "at the decay", "in the decay"])
def test_an_unfinished_run_is_lengthened_and_keeps_its_warm_up(wsd, tmp_path, monkeypatch, stop):
    wsd |= {"warmup": 0.25, "save_every": 6}
    mlmfast.train(**wsd | {"steps": 30, "warmup": 5, "output": tmp_path / "whole"})
    stopped_at(monkeypatch, stop, mlmfast.train, **wsd)
    stopped_at(monkeypatch, 18, mlmfast.train, **wsd | {"steps": 24}, resume=True)
    mlmfast.train(**wsd | {"steps": 24}, resume=True)
    mlmfast.train(**wsd | {"steps": 30}, resume=True)
    assert_same_run(wsd["output"], tmp_path / "whole")


@pytest.mark.host
def test_an_unfinished_run_can_be_made_shorter_and_then_longer_again(wsd, tmp_path, monkeypatch):
    wsd["save_every"] = 8
    mlmfast.train(**wsd | {"steps": 25, "output": tmp_path / "whole"})
    stopped_at(monkeypatch, 18, mlmfast.train, **wsd | {"steps": 400_000, "eval_every": 7})
    with pytest.raises(UsageError, match="needs a state of step 8 or before"):
        mlmfast.train(**wsd | {"steps": 10}, resume=True)
    assert mlmfast.train(**wsd, resume=True)["step"] == 20
    mlmfast.train(**wsd | {"steps": 25}, resume=True)
    assert_same_run(wsd["output"], tmp_path / "whole")


@pytest.mark.host
def test_more_epochs_lengthen_a_finetuning_run(options, tmp_path):
    rows = [{"text": f"{first} {second} .", "label": first} for first in ("ba", "ko") for second in ("da", "fe", "mi")]
    given = {"model": options["model"], "data": rows, "task": "classify", "schedule": "wsd", "warmup": 1, "lr": 5e-3}
    mlmfast.finetune(**given, output=tmp_path / "whole", epochs=30)
    mlmfast.finetune(**given, output=tmp_path / "out", epochs=20)
    assert mlmfast.finetune(**given, output=tmp_path / "out", epochs=30, resume=True) == {"step": 30}
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "whole"), atol=0, rtol=0)


@pytest.mark.host
def test_what_cannot_be_lengthened_is_refused_and_left_as_it_is(wsd, tmp_path, monkeypatch):
    def refusal(**changes):
        before = files_of(wsd["output"])
        with pytest.raises(UsageError) as caught:
            mlmfast.train(**wsd | {"resume": True} | changes)
        assert files_of(wsd["output"]) == before
        return str(caught.value)

    mlmfast.train(**wsd)
    assert "holds a finished run of 20 steps, which 19 would not lengthen" in refusal(steps=19)
    assert "--steps was 20 and is now 30; choose another folder" in refusal(steps=30, resume=False)
    assert "--steps was 20 and is now not given; resume with the same" in refusal(steps=None)
    with monkeypatch.context() as patch:
        patch.setattr("accelerate.tracking.TensorBoardTracker.start", lambda self: 1 / 0)
        assert "--report-to tensorboard could not start" in refusal(steps=30, report_to="tensorboard")
    assert "--lr was 0.001 and is now 0.5" in refusal(steps=30, lr=0.5)
    (stable := wsd["output"] / STABLE).write_bytes(stable.read_bytes()[:-8] + bytes(range(8)))
    assert f"{STABLE}: the training state is damaged" in refusal(steps=30)
    stable.unlink()
    assert f"{STABLE} is missing, so the run cannot be lengthened" in refusal(steps=30)

    wsd["output"] = tmp_path / "decaying"
    stopped_at(monkeypatch, 19, mlmfast.train, **wsd, save_every=6)
    (wsd["output"] / STABLE).unlink()
    assert "needs a state of step 16 or before to take that length, but its earliest is of step 18" in refusal(steps=30)

    wsd |= {"output": tmp_path / "linear", "schedule": None}
    mlmfast.train(**wsd)
    assert "only a wsd or constant run can be lengthened, and it is linear" in refusal(steps=30)
    assert not (wsd["output"] / STABLE).exists()


@pytest.mark.host
def test_a_run_from_scratch_by_a_release_keeps_that_releases_defaults(tmp_path, monkeypatch):
    """The released run, as it would have been stored with `--from-scratch` and without `--lr`."""
    released = ROOT / "tests/released"
    for folder in ("inputs", "5793739"):
        shutil.copytree(released / folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    run = json.loads((tmp_path / "pairs/run.json").read_text())
    run["identity"]["--from-scratch"] = True
    (tmp_path / "pairs/run.json").write_text(json.dumps(run))
    given = json.loads((tmp_path / "runs.json").read_text())["pairs"] | {"lr": None, "from_scratch": True}
    mlmfast.train(**given, output="pairs", resume=True)
    expected = json.loads((tmp_path / "expected.json").read_text())["pairs"]["loss"]
    assert [own for _, own in metrics("pairs")] == pytest.approx(expected, rel=1e-5, abs=1e-5)
