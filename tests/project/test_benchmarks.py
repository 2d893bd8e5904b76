"""The benchmarks' own machinery: what they measure, report and compare with."""

import json
import sys
import time
from types import SimpleNamespace

import pytest
import torch

from benchmarks import profile_step, report
from benchmarks.comparison import Contender, Setup, compare
from benchmarks.footprint import footprint
from benchmarks.steps import RaggedSteps
from mlmfast.kernels.processor import processor_name
from tests.helpers.support import run_python

pytestmark = [pytest.mark.host, pytest.mark.slow]
MEGABYTE = 10**6
SETUP = Setup(torch.device("cpu"), torch.float32, "narrow", batch=8, length=128, rounds=1, peers="")


@pytest.mark.parametrize(("limit", "code"), [("1e-9", 0), ("1e9", 1)])
def test_a_benchmark_writes_its_report_and_honours_fail_under(tmp_path, limit, code):
    sizes = ["--model=tiny", "--batch=2", "--length=16", "--rounds=2"]
    options = [*sizes, "--peers=transformers", f"--report={tmp_path}/r", f"--fail-under={limit}"]
    result = run_python("-m", "pytest", "benchmarks/test_step.py::test_forward_and_backward[full]", *options)
    assert result.returncode == code, result.stdout
    assert {path.name for path in tmp_path.iterdir()} == {"r.json", "r.md", "r.png"}
    assert processor_name() in result.stdout
    (case,) = json.loads((tmp_path / "r.json").read_text())["cases"]
    assert {name: len(row["seconds"]) for name, row in case["contenders"].items()} == {"mlmfast": 2, report.STOCK: 2}
    if not torch.cuda.is_available():
        assert all(0 < row["products_share"] < 1 for row in case["contenders"].values())


def test_peak_memory_is_each_contenders_own():
    def build(weight_megabytes, scratch_megabytes):
        weight = torch.nn.Parameter(torch.zeros(weight_megabytes * MEGABYTE // 4))

        def run():
            torch.empty(scratch_megabytes * MEGABYTE, dtype=torch.uint8)  # beside the last run's gradient
            weight.grad = None
            weight.sum().backward()

        return Contender(run, lambda: [torch.ones(MEGABYTE)])

    benchmark = SimpleNamespace(extra_info={}, pedantic=lambda target, setup, rounds: (setup(), target()))
    contenders = {"scratch": lambda: build(8, 20), "gradient": lambda: build(4, 1)}
    compare(benchmark, SETUP, "title", contenders, tokens=1)
    peaks = {name: round(row["peak_bytes"] / MEGABYTE) for name, row in benchmark.extra_info["contenders"].items()}
    assert peaks == {"scratch": 8 + 8 + 20, "gradient": 4 + 4 + 1}


def test_memory_that_a_run_leaves_to_the_garbage_collector_counts():
    def run():
        cycle = [torch.empty(MEGABYTE, dtype=torch.uint8)]
        cycle.append(cycle)

    assert footprint(run).extra_bytes == MEGABYTE


def test_the_products_share_counts_products_once_and_nothing_else():
    square, seconds = torch.randn(512, 512), {}

    def run():
        start = time.perf_counter()
        torch.nn.functional.linear(square, square)
        seconds["product"] = time.perf_counter() - start
        square.sort()

    measured = footprint(run)
    assert 0 < measured.products_share <= seconds["product"] / measured.seconds
    assert footprint(square.sort).products_share is None


def test_ragged_batches_have_a_new_token_count_at_every_step_and_the_same_in_every_run():
    steps = RaggedSteps(SETUP)
    masks = [steps.batch(step)[1] for step in range(400)]
    counts = [int(mask.sum()) for mask in masks]
    assert len(set(counts)) == len(counts)
    assert {first + second for first, second in zip(counts[::2], counts[1::2], strict=True)} == {steps.tokens}
    assert all(mask[:, -1].any() for mask in masks)

    model, seen = steps.weights, []
    model.register_forward_pre_hook(lambda _, __, inputs: seen.append(inputs["attention_mask"]), with_kwargs=True)
    steps.padded(model).run()
    assert [int(mask.sum()) for mask in seen] == counts[:2]


def test_results_are_merged_and_compared_by_processor_and_precision(tmp_path, monkeypatch, capsys):
    def printed(action, processor, ratios):
        cases = [
            {"title": title, "contenders": {report.STOCK: {"ratio": {"median": ratio}}}}
            for title, ratio in ratios.items()
        ]
        results = {"machine": {"device": "cpu", "processor": processor}, "cases": cases}
        (tmp_path / "run.json").write_text(json.dumps(results))
        monkeypatch.setattr(sys, "argv", ["report", str(tmp_path / "run.json"), action])
        report.main()
        return capsys.readouterr().out.splitlines()[1:]

    monkeypatch.setattr(report, "COMMITTED", tmp_path / "results")
    zen_3, zen_5 = "AMD EPYC (family 25, model 1)", "AMD EPYC (family 26, model 2)"
    printed("--merge", zen_3, {"A, float32": 9.0, "B, float32": 3.0})
    printed("--merge", zen_3, {"A, float32": 1.23656789})
    assert "1.237}" in (tmp_path / "results/amd-epyc-family-25-model-1.json").read_text()
    none = "none for this kind of processor and precision"
    assert printed("--beside-committed", zen_3, {"A, float32": 2.0, "B, float32": 2.0, "A, bfloat16": 2.0}) == [
        "A, float32: 2.00x stock; committed: 1.24x",
        "B, float32: 2.00x stock; committed: 3.00x",
        f"A, bfloat16: 2.00x stock; committed: {none}",
    ]
    assert printed("--beside-committed", zen_5, {"A, float32": 2.0}) == [f"A, float32: 2.00x stock; committed: {none}"]


def test_times_from_the_emulated_card_are_never_merged(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "COMMITTED", tmp_path / "results")
    with pytest.raises(SystemExit, match="emulated card"):
        report.merge({"device": report.EMULATED_NAME, "processor": "any"}, [])
    assert not (tmp_path / "results").exists()


def test_the_profile_groups_a_cpus_ops(monkeypatch, capsys):
    monkeypatch.setattr(profile_step, "resolve_device", lambda name: torch.device("cpu"))
    monkeypatch.setattr(sys, "argv", ["profile_step", "--model=narrow", "--batch=2", "--length=16", "--steps=1"])
    profile_step.main()
    rows = {line.split(" | ")[0].removeprefix("| ") for line in capsys.readouterr().out.splitlines()}
    assert {"matrix products", "copies and casts", "fills", "the optimiser"} <= rows
    kernel = SimpleNamespace(key="mlmfast::cpu::bias_activation")
    assert profile_step._row_name(kernel, profile_step._CPU_GROUPS) == "`mlmfast::cpu::bias_activation`"
