"""Sources mixed by weight, and where a run's numbers go."""

import json
import random
import sys
import tracemalloc
from itertools import islice

import numpy as np
import pytest
from accelerate import tracking

import mlmfast
from mlmfast.text.order import Mix
from mlmfast.text.tokens import Example
from tests.helpers import corpora
from tests.helpers.corpora import command, metrics

pytestmark = pytest.mark.host


class Made:
    """Examples that hold their own number, of lengths up to `longest`."""

    def __init__(self, count, longest):
        self.count, self.longest = count, longest

    def __len__(self):
        return self.count

    def example(self, index, draw):
        return Example(np.full(1 + index * 7919 % self.longest, index))


@pytest.fixture
def mixed(options, tmp_path):
    (tmp_path / "b.txt").write_text("\n\n".join(" ".join(own[0].split()[::-1]) for own in corpora.documents(400, 5)))
    return options | {"data": [options["data"], str(tmp_path / "b.txt")], "data_weights": "3,1"}


def test_the_shares_are_of_tokens_and_the_memory_does_not_grow_with_the_sources():
    tracemalloc.start()
    mix = Mix([Made(10**12, 500), Made(10**9, 12), Made(30, 100)], [0.6, 0.3, 0.1], seed=0)
    cursor = mix.start.after(islice(mix.following(mix.start), 5000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.divide(cursor.tokens, sum(cursor.tokens)) == pytest.approx([0.6, 0.3, 0.1], rel=0.01)
    assert peak < 200_000


def test_each_source_has_epochs_of_its_own_and_a_cursor_is_all_the_state():
    def taken(mix, cursor, count):
        return [(own.source, own.input_ids[0]) for own in islice(mix.following(cursor), count)]

    mix, again = (Mix([Made(10, 9), Made(1000, 9)], [1, 1], seed=3) for _ in range(2))
    everything = taken(mix, mix.start, 80)
    small = [number for source, number in everything if source == 0]
    assert sorted(small[:10]) == sorted(small[10:20]) == list(range(10)) and small[:10] != small[10:20]
    assert taken(again, mix.start.after(islice(mix.following(mix.start), 33)), 47) == everything[33:]


def test_a_run_takes_its_shares_and_scores_each_source(mixed, capsys):
    scores = json.loads(command(capsys, "train", **mixed | {"steps": 40}, json=True))
    first, second = (metrics(mixed["output"], f"source_{number}_tokens")[-1][1] for number in (1, 2))
    assert first / (first + second) == pytest.approx(0.75, rel=0.01)
    assert scores["loss"] == pytest.approx(0.75 * scores["source_1_loss"] + 0.25 * scores["source_2_loss"])
    for number, data in enumerate(mixed["data"], 1):
        alone = mixed | {"data": data, "data_weights": None, "output": mixed["output"].with_name(str(number))}
        mlmfast.train(**alone | {"steps": 1})
        assert metrics(alone["output"], "eval_loss")[0] == metrics(mixed["output"], f"eval_source_{number}_loss")[0]


def test_text_that_another_source_trains_on_is_not_scored(mixed, held_out, tmp_path, caplog):
    small, large = tmp_path / "small.txt", tmp_path / "large.txt"
    texts = [" ".join(random.Random(seed).choices(corpora.STEMS, k=25)) for seed in range(40)]
    small.write_text("\n\n".join(texts))
    large.write_text(
        "\n\n".join([*(f"{text} {end}" for text in texts for end in ".,"), (tmp_path / "b.txt").read_text()])
    )
    scores = mlmfast.train(**mixed | {"data": [small, large]}, eval_data=held_out)
    assert "source_2_loss" in scores and "source_1_loss" not in scores
    assert "Source 1 has too little text of its own" in caplog.text


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ("1", "--data-weights has 1 weight(s) for 2 --data; give one for each"),
        ("1,0", "--data-weights is 1,0, but each must be a number above 0"),
        ("1,nan", "each must be a number above 0"),
        ("70%,30%", "--data-weights is '70%,30%', but must be numbers with commas between"),
    ],
)
def test_a_wrong_weight_gets_one_line(mixed, capsys, weights, message):
    assert message in command(capsys, "train", code=2, **mixed | {"data_weights": weights})
    assert not mixed["output"].exists()


def test_other_weights_are_another_run(mixed, capsys):
    mlmfast.train(**mixed)
    refusal = command(capsys, "train", code=2, **mixed | {"data_weights": "1,1"}, resume=True)
    assert "--data-weights was [3.0, 1.0] and is now [1.0, 1.0]" in refusal


def test_a_tracker_gets_the_settings_and_every_number_and_no_text(options, monkeypatch, caplog):
    seen = {"records": []}

    class Noting(tracking.GeneralTracker):
        name, requires_logging_directory, tracker = "noting", False, None

        def __init__(self, run_name):
            seen["name"] = run_name

        def store_init_configuration(self, values):
            seen["settings"] = values

        def log(self, values, step):
            seen["records"].append({"step": step} | values)
            if step == 4:
                raise ConnectionError("the server is away")

        def finish(self):
            seen["is_finished"] = True
            raise ConnectionError("the server is away")

    monkeypatch.setitem(tracking.LOGGER_TYPE_TO_CLASS, "noting", Noting)
    rows = [{"text": "\n".join(own)} for own in corpora.documents()]
    mlmfast.train(**options | {"data": rows}, report_to="noting,tensorboard")
    assert seen["records"] == list(map(json.loads, (options["output"] / "metrics.jsonl").read_text().splitlines()))
    assert (seen["name"], seen["settings"]["lr"], seen["is_finished"]) == ("out", 1e-3, True)
    assert rows[0]["text"][:8] not in str(seen) and "did not take the metrics of step 4" in caplog.text
    assert list(options["output"].glob("trackers/out/*tfevents*"))


def test_a_tracker_that_is_unknown_or_not_installed_gets_one_line(options, capsys, monkeypatch):
    assert "--report-to is 'wand', but must be one of" in command(capsys, "train", code=2, **options, report_to="wand")
    monkeypatch.setattr(tracking, "get_available_trackers", list)
    assert "needs the wandb package" in command(capsys, "train", code=2, **options, report_to="wandb")
    monkeypatch.setitem(sys.modules, "accelerate", None)
    assert "needs the accelerate package" in command(capsys, "train", code=2, **options, report_to="wandb")
