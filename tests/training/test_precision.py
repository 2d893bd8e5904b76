"""What `--precision auto` chooses on a CPU, and that a run keeps its choice."""

import json

import pytest
import torch

import mlmfast
from mlmfast import devices
from mlmfast.errors import UsageError
from mlmfast.kernels import processor
from mlmfast.settings import Precision, TrainSettings
from mlmfast.training.recipes import ADAPTING
from mlmfast.training.run import opened
from mlmfast.training.step import TrainingStep
from tests.helpers import corpora
from tests.helpers.runs import assert_same_run, at_step
from tests.helpers.support import output_of

pytestmark = pytest.mark.host
either_processor = pytest.mark.parametrize(("has_bf16", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])

# As release 898084e wrote it for the `options` below, but for the model's path.
RUN_VERSION_1 = """{"format_version": 1, "identity": {
"the command": "train", "--format": null, "--header": null, "--text-column": null, "--pair-column": null,
"--label-column": null, "--model": "MODEL", "--precision": "auto", "--max-length": 32,
"--data": "155d6475c7b28a7cc991f1ad861e9e18", "--eval-data": null, "--steps": 4, "--epochs": null,
"--batch-tokens": 160, "--batch-size": null, "--lr": 0.001, "--warmup": 0.1, "--weight-decay": 0.01, "--clip": 1.0,
"--schedule": "linear", "--dropout": null, "--seed": 0, "--eval-every": null, "--keep-best": false,
"--objective": "mlm", "--masking": null, "--mask-rate": 0.15, "--from-scratch": false, "--vocab-size": null}}"""


@pytest.fixture
def options(tmp_path):
    given = {"model": corpora.checkpoint(tmp_path / "model"), "data": corpora.corpus(tmp_path / "a.txt")}
    sizes = {"steps": 4, "batch_tokens": 160, "max_length": 32, "log_every": 1, "save_every": 2}
    return given | sizes | {"output": tmp_path / "out", "lr": 1e-3, "device": "cpu"}


@pytest.fixture
def step_dtypes(monkeypatch):
    dtypes, take = [], TrainingStep.__call__
    monkeypatch.setattr(TrainingStep, "__call__", lambda step, parts: dtypes.append(step.dtype) or take(step, parts))
    return dtypes


def pretend(monkeypatch, has_bf16):
    monkeypatch.setattr(devices, "has_bf16_products", lambda: has_bf16)


def stop_after_two_steps(options, monkeypatch):
    at_step(monkeypatch, 3, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        mlmfast.train(**options)


@pytest.mark.parametrize("torch_reports", [True, False])
@pytest.mark.parametrize(
    ("field", "flags", "expected"),
    [
        ("flags", "avx2 avx512_bf16", True),
        ("flags", "amx_bf16", True),
        ("Features", "asimd bf16", True),
        ("flags", "avx2 avx512_f avx512_bw avx512_vl avx512_dq", False),
    ],
)
def test_only_the_processors_own_bf16_counts(tmp_path, monkeypatch, torch_reports, field, flags, expected):
    monkeypatch.setattr(processor, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    if torch_reports:
        capabilities = {"avx512_bf16": False} | dict.fromkeys(flags.split(), True)
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities, raising=False)
    else:
        monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
        (tmp_path / "cpuinfo").write_text(f"{field}\t: {flags}\n")
    assert processor.has_bf16_products.__wrapped__() is expected
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    assert processor.has_bf16_products.__wrapped__() is False


def test_the_processors_name_tells_generations_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(processor, "_CPU_INFO", tmp_path / "cpuinfo")
    (tmp_path / "cpuinfo").write_text("processor\t: 0\ncpu family\t: 26\nmodel\t\t: 2\nmodel name\t: AMD EPYC\n\n")
    assert processor.processor_name.__wrapped__() == "AMD EPYC (family 26, model 2)"


@either_processor
def test_only_training_under_auto_follows_the_processor(options, monkeypatch, has_bf16, dtype):
    pretend(monkeypatch, has_bf16)
    assert devices.training_dtype(Precision.AUTO, torch.device("cpu")) == dtype
    assert devices.dtype_of(Precision.AUTO, torch.device("cpu")) == torch.float32
    for command, asked, expected in [("finetune", "auto", dtype), ("train", "fp32", torch.float32)]:
        with opened(TrainSettings(**options, precision=asked), command) as run:
            assert run.dtype == expected


@either_processor
def test_the_demo_follows_the_processor(monkeypatch, capsys, has_bf16, dtype):
    def refuse(*model_and_tokenizer, dtype, **settings):
        raise ValueError(str(dtype))

    pretend(monkeypatch, has_bf16)
    monkeypatch.setattr("mlmfast.cli.demo_run.pretrained", tuple)
    monkeypatch.setattr("mlmfast.cli.demo_run.Demo", refuse)
    assert str(dtype) in corpora.command(capsys, "demo", device="cpu", code=2)


@either_processor
def test_a_run_resumed_elsewhere_keeps_its_precision(options, tmp_path, monkeypatch, step_dtypes, has_bf16, dtype):
    pretend(monkeypatch, has_bf16)
    mlmfast.train(**options | {"output": tmp_path / "whole"})
    stop_after_two_steps(options, monkeypatch)
    pretend(monkeypatch, not has_bf16)
    mlmfast.train(**options, resume=True)
    assert step_dtypes == [dtype] * 8
    assert_same_run(options["output"], tmp_path / "whole")


def test_a_version_1_run_stays_in_fp32_and_a_newer_version_is_refused(options, tmp_path, monkeypatch, step_dtypes):
    path, version_1 = options["output"] / "run.json", json.loads(RUN_VERSION_1.replace("MODEL", options["model"]))
    with monkeypatch.context() as patch:
        patch.setattr("mlmfast.training.run.began_under", lambda folder: 1)  # so that they split as it did
        results = mlmfast.train(**options | {"output": tmp_path / "whole"})
        stop_after_two_steps(options, monkeypatch)
    path.write_text(json.dumps(version_1))
    pretend(monkeypatch, has_bf16=True)
    with pytest.raises(UsageError, match="--seed was 0 and is now 1"):
        mlmfast.train(**options, seed=1, resume=True)
    assert mlmfast.train(**options, resume=True) == results
    assert step_dtypes == [torch.float32] * 8
    assert_same_run(options["output"], tmp_path / "whole")
    newer_options = ("--revision", "--encoding", "--best-metric", "--patience", "--sheet", "--quoting", "--gaps")
    newer_options += ("--data-weights", "--generator", "--mask-shares", "--size", "--config", "--tokenizer-rules")
    recipe = {"--optimizer": "adamw", "--betas": [0.9, 0.999], "--decay": 0.2}
    added = {"identity": version_1["identity"] | dict.fromkeys(newer_options) | recipe, "results": results}
    added |= {"precision": "fp32", "warmup_steps": 1, "format_version": 4, "began_under": 1}
    assert json.loads(path.read_text()) == version_1 | added

    path.write_text(json.dumps(version_1 | {"results": {"step": 4, "loss": 1.5}}))
    assert mlmfast.train(**options, resume=True) == {"step": 4, "loss": 1.5}
    path.write_text(json.dumps(version_1 | {"format_version": 5}))
    with pytest.raises(UsageError, match="its format is version 5"):
        mlmfast.train(**options, resume=True)


def test_a_run_that_began_meanwhile_in_another_precision_is_refused(options, monkeypatch):
    with opened(TrainSettings(**options, resume=True), "train") as late:
        pretend(monkeypatch, has_bf16=True)
        with opened(TrainSettings(**options), "train") as early:
            early.folder.take()
            early.folder.begin(ADAPTING.under(TrainSettings(**options)), 1)
        with pytest.raises(UsageError, match="has begun meanwhile in bf16"):
            late.folder.take()


EACH_RANK = """
import sys
import torch.distributed as dist
from mlmfast import devices
from mlmfast.settings import TrainSettings
from mlmfast.training.recipes import ADAPTING
from mlmfast.training.run import opened
dist.init_process_group("gloo")
for ranks_with_bf16 in ([0], [1], [0, 1]):
    devices.has_bf16_products = lambda: dist.get_rank() in ranks_with_bf16
    with opened(TrainSettings(model="any", data=sys.argv[1], output=sys.argv[2], device="cpu"), "train") as run:
        sys.stdout.write(f"{ranks_with_bf16} {run.dtype}\\n")
dist.destroy_process_group()
"""


def test_ranks_take_bf16_only_if_all_of_them_have_it(options, tmp_path):
    (tmp_path / "rank.py").write_text(EACH_RANK)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    printed = output_of(*launcher, tmp_path / "rank.py", options["data"], options["output"])
    choices = [line for line in printed.splitlines() if "torch." in line]
    assert sorted(choices) == sorted(2 * ["[0] torch.float32", "[1] torch.float32", "[0, 1] torch.bfloat16"])
