"""The commands, run as a user runs them."""

import json
from collections import Counter
from itertools import product

import pytest
import torch
from typer.testing import CliRunner

from mlmfast.cli import app
from mlmfast.kernels.cpu_backend.calls import usable_instruction_sets
from tests.helpers.support import DEVICE, SMALL_MODEL, output_of, run_python

pytestmark = pytest.mark.slow


def test_check_proves_every_kernel_in_every_precision():
    report = json.loads(output_of("-m", "mlmfast", "check", "--json"))
    assert report["environment"]["Triton kernels"] == ("compiled" if DEVICE.type == "cuda" else "interpreted")
    assert {check["precision"] for check in report["checks"]} == {"integer", "fp32", "bf16", "fp16", "int8"}
    assert report["environment"]["instruction set"] == usable_instruction_sets()[-1]
    assert Counter(check["backend"] for check in report["checks"]) == {"native": 2, "cpu": 65, "triton": 60}
    assert all(check["passed"] for check in report["checks"])


@pytest.mark.host
def test_check_fails_when_a_kernel_is_wrong_or_raises(monkeypatch):
    from mlmfast.kernels import cpu_backend, triton_backend
    from mlmfast.selfcheck.proofs import Prover

    right, right_gather = triton_backend.bias_activation, cpu_backend.gather_rows
    monkeypatch.setattr(cpu_backend, "gather_rows", lambda *args, **kwargs: right_gather(*args, **kwargs).roll(1, 0))
    monkeypatch.setattr(triton_backend, "bias_activation", lambda *args, **kwargs: right(*args, **kwargs) * 1.03)
    monkeypatch.setattr(Prover, "attention", lambda *args, **kwargs: 1 / 0)
    result = CliRunner().invoke(app, ["check"])
    failed = {(line[:24].strip(), line[24:].split()[0]) for line in result.stdout.splitlines() if "FAILED" in line}
    assert result.exit_code == 1
    variants = ["dropout", "window", "shared keys", "relative bias", "disentangled"]
    raising = product(["attention", *(f"attention, {variant}" for variant in variants)], ["cpu", "triton"])
    assert failed == {("bias and GELU", "triton"), ("gather", "cpu"), *raising}
    assert "ZeroDivisionError" in result.stdout


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("cpu" if DEVICE.type == "cpu" else "torch", ["--steps=12", "--batch-size=8"]),
        pytest.param("triton", ["--steps=4", "--batch-size=8", "--max-length=24"], marks=pytest.mark.gpu),
    ],
)
def test_a_short_demo_lowers_the_held_out_loss(small_checkpoint, backend, options):
    options = [*options, "--precision=fp32"] if DEVICE.type == "cpu" else options
    report = json.loads(output_of("-m", "mlmfast", "demo", "--json", *options, MLMFAST_BACKEND=backend))
    assert (report["model"], report["backend"]) == (SMALL_MODEL, backend)
    assert report["held_out_loss"]["after"] < report["held_out_loss"]["before"]
    assert report["fills"][0]["before"] == "eyebrow"


@pytest.mark.host
def test_without_the_download_the_demo_says_so_and_trains_from_scratch(tmp_path):
    options = ["--steps=10", "--batch-size=8", "--precision=fp32"]
    result = run_python("-m", "mlmfast", "demo", *options, HF_HOME=str(tmp_path), HF_HUB_OFFLINE="1")
    assert result.returncode == 0, result.stderr
    assert f"Could not download {SMALL_MODEL}" in result.stderr
    assert "step 10/10" in result.stderr
    before, _, after = next(line for line in result.stdout.splitlines() if line.startswith("held-out")).split()[-3:]
    assert float(after) < float(before)
    assert "nearly all vocabulary head" in result.stdout


@pytest.mark.host
@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["check", "--device=cuda:99"], {}, "--device cuda:99 cannot be used"),
        (["demo", "--max-length=513"], {"HF_HUB_OFFLINE": "1"}, "--max-length is 513, outside 3 to 512"),
        (["demo", "--device=cpu"], {"MLMFAST_BACKEND": "triton"}, "set TRITON_INTERPRET=1"),
        (["demo", "--device=cpu"], {"MLMFAST_CPU": "sse"}, "MLMFAST_CPU is 'sse', but must be"),
    ],
)
def test_a_mistake_gets_one_line_and_no_traceback(arguments, variables, message):
    result = run_python("-m", "mlmfast", *arguments, **variables)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


@pytest.mark.host
def test_the_demos_ratio_comes_from_steps_taken_in_turns(monkeypatch):
    from mlmfast.cli import demo_run

    order, rates = [], {True: iter([1, 10, 40, 90]), False: iter([100, 5, 10, 90])}

    def steps(demo, model):
        for rate in rates[hasattr(model, "_stock_class")]:
            order.append(rate)
            yield 0.0, rate

    monkeypatch.setattr(demo_run.Demo, "_steps", steps)
    sizes = {"steps": 4, "batch_size": 1, "max_length": 8}
    demo = demo_run.Demo(*demo_run.untrained(), device=torch.device("cpu"), dtype=torch.float32, **sizes)
    assert demo.speeds() == (40, 10, 2)
    assert order == [1, 100, 10, 5, 40, 10, 90, 90]
