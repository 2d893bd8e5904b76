"""A card that could run our kernels, on a machine where Triton cannot: the torch backend runs, and says why."""

import json
import logging
import subprocess
import sys
import sysconfig
import warnings
from types import SimpleNamespace

import pytest
import torch
import triton
from typer.testing import CliRunner

import mlmfast
from mlmfast import devices
from mlmfast.cli import app
from mlmfast.errors import UsageError
from mlmfast.kernels import native
from mlmfast.ops import backend, triton_support
from mlmfast.selfcheck import check
from mlmfast.settings import Precision
from tests.helpers import corpora
from tests.helpers.support import assert_same_step, ragged_batch, tiny_stock, with_ours

CARD = torch.device("cuda", 0)


def forget():
    for cached in (triton_support.triton_obstacle, backend._warn_once, native.is_ampere_or_newer):
        cached.cache_clear()


@pytest.fixture
def afresh(monkeypatch):
    monkeypatch.delenv("MLMFAST_BACKEND", raising=False)
    forget()
    yield
    forget()


@pytest.fixture
def machine(afresh, monkeypatch, tmp_path):
    """An A100 with all that Triton needs. The folder holds its compiler and its headers."""
    (tmp_path / "gcc").touch(0o755)
    (tmp_path / "Python.h").touch()
    for name in ("CC", "CPATH", "C_INCLUDE_PATH", "TRITON_INTERPRET"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(get_current_device=int)))
    return tmp_path


def only_clang(folder, patches):
    (folder / "gcc").rename(folder / "clang")


def compiler_named_by_cc(folder, patches):
    patches.setenv("CC", str((folder / "gcc").rename(folder / "other-cc")))


def headers_on_the_compilers_path(folder, patches):
    patches.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(folder / "absent")})
    patches.setenv("CPATH", str(folder))


def builder_of_the_programs_own(folder, patches):
    no_compiler(folder, patches)
    patches.setattr(triton.knobs.build, "impl", print)


def interpreter_without_a_compiler(folder, patches):
    no_compiler(folder, patches)
    patches.setenv("TRITON_INTERPRET", "1")


def no_compiler(folder, patches):
    (folder / "gcc").unlink()


def wrong_cc(folder, patches):
    patches.setenv("CC", "icx")


def no_headers(folder, patches):
    (folder / "Python.h").unlink()


def no_triton(folder, patches):
    patches.setitem(sys.modules, "triton", None)


def failing_compiler(folder, patches):
    def fail():
        raise subprocess.CalledProcessError(1, ["gcc", "driver.c"])

    patches.setattr(triton.runtime.driver.active, "get_current_device", fail)


def failing_build(folder, patches):
    def fail():
        raise PermissionError("the cache is read-only\nand more")

    patches.setattr(triton.runtime.driver.active, "get_current_device", fail)


@pytest.mark.parametrize(
    "change",
    [
        only_clang,
        compiler_named_by_cc,
        headers_on_the_compilers_path,
        builder_of_the_programs_own,
        interpreter_without_a_compiler,
    ],
)
def test_whatever_triton_can_build_with_is_enough(change, machine, monkeypatch):
    change(machine, monkeypatch)
    with warnings.catch_warnings(action="error"):
        assert backend.backend_name(CARD, torch.float32) == "triton"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (no_compiler, "Triton needs a C compiler, and there is none"),
        (wrong_cc, "Triton needs a C compiler, and CC is 'icx'"),
        (no_headers, "Triton needs Python.h"),
        (no_triton, "Triton is not installed"),
        (failing_compiler, "Triton could not build its launcher .gcc ended with status 1.$"),
        (failing_build, "Triton could not build its launcher .PermissionError: the cache is read-only.$"),
    ],
)
def test_otherwise_one_line_gives_the_reason(change, reason, machine, monkeypatch):
    change(machine, monkeypatch)
    with pytest.warns(UserWarning, match=f"^mlmfast: cuda:0 runs the slower torch backend, because {reason}") as caught:
        assert backend.select_backend(CARD, torch.bfloat16).NAME == "torch"
        assert backend.describe_backend(CARD, torch.float32) == "the torch backend"
    assert len(caught) == 1
    assert devices.training_dtype(Precision.AUTO, CARD) == torch.bfloat16  # The card has it under either backend.

    monkeypatch.setenv("MLMFAST_BACKEND", "triton")
    with pytest.raises(UsageError, match=f"^MLMFAST_BACKEND is 'triton', which cannot be used because {reason}"):
        backend.select_backend(CARD, torch.bfloat16)


def test_a_user_who_chose_the_torch_backend_is_not_warned(machine, monkeypatch):
    no_compiler(machine, monkeypatch)
    monkeypatch.setenv("MLMFAST_BACKEND", "torch")
    with warnings.catch_warnings(action="error"):
        assert backend.backend_name(CARD, torch.float32) == "torch"


@pytest.fixture
def slim_image(afresh, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "absent"))


@pytest.mark.gpu
def test_on_a_slim_image_a_model_gives_stocks_results(slim_image, launched):
    with pytest.warns(UserWarning, match="torch backend, because Triton needs a C compiler"):
        backend.select_backend(CARD, torch.float32)
    assert_same_step(*with_ours(tiny_stock()), ragged_batch())
    assert set(launched) == {"pack"}


@pytest.mark.gpu
def test_on_a_slim_image_train_runs_without_a_graph_and_gives_the_cpus_loss(slim_image, tmp_path, caplog):
    model, data = corpora.checkpoint(tmp_path / "model"), corpora.corpus(tmp_path / "a.txt", 8)
    options = {
        "steps": 3,
        "batch_tokens": 130,
        "dropout": 0.0,
        "precision": "fp32",
        "eval_data": corpora.other_corpus(tmp_path),
    }
    with caplog.at_level(logging.INFO, "mlmfast"), pytest.warns(UserWarning, match="Triton needs a C compiler"):
        on_card = mlmfast.train(model, data, tmp_path / "card", device="cuda", **options)
    assert "without a CUDA graph, because the torch backend" in caplog.text
    assert "with the torch backend" in caplog.text
    on_cpu = mlmfast.train(model, data, tmp_path / "cpu", device="cpu", **options)
    assert on_card["loss"] == pytest.approx(on_cpu["loss"], abs=1e-4)


@pytest.mark.gpu
def test_on_a_slim_image_check_says_why_it_leaves_tritons_kernels_out(slim_image, monkeypatch):
    proved = set()
    monkeypatch.setattr(check, "_prove_kernels", lambda prover, precision: proved.add(prover.kernels.NAME) or ())
    with pytest.warns(UserWarning, match="Triton needs a C compiler"):
        result = CliRunner().invoke(app, ["check", "--json"])
    facts = json.loads(result.stdout)["environment"]
    assert (result.exit_code, facts["backend"], proved) == (0, "torch", {"cpu"})
    assert facts["Triton kernels"].startswith("not checked, because Triton needs a C compiler")


def test_a_card_newer_than_tritons_assembler_gets_the_torch_backend_and_the_reason(machine, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (10, 0))
    assert backend.backend_name(CARD, torch.float32) == "triton"
    forget()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (19, 0))
    with pytest.warns(UserWarning, match="slower torch backend, because the ptxas of Triton .* does not know sm_190"):
        assert backend.backend_name(CARD, torch.float32) == "torch"
