"""The package's layering, its build, and its tools."""

import ast
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from mlmfast.kernels import native
from mlmfast.kernels.triton_backend import launch
from tests.helpers.support import ROOT, WITH_OUR_TOOLS, output_of

pytestmark = pytest.mark.host
LAYERS = [
    *("aliases", "errors", "signals", "writing", "option_values", "settings", "checks"),
    *("reference", "recording", "kernels", "devices", "graphs", "ops", "sampling", "models"),
    *("text", "readers", "labels", "corpus", "inference", "serving", "training", "selfcheck", "cli", "__main__"),
]


def test_imports_point_only_to_earlier_layers():
    edges = set()
    for path in set((ROOT / "mlmfast").rglob("*.py")) - {ROOT / "mlmfast/__init__.py"}:
        own = Path(path.relative_to(ROOT).parts[1]).stem
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names)
                edges |= {(own, name[1]) for name in names if name[0] == "mlmfast" and len(name) > 1}
    edges.discard(("cli", "__version__"))
    assert ("models", "ops") in edges
    assert not {edge for edge in edges if LAYERS.index(edge[1]) > LAYERS.index(edge[0])}
    assert not edges & {(layer, "reference") for layer in ("kernels", "ops", "models")}  # It is their oracle.


def test_the_engine_imports_nothing_that_looks_like_transformers_or_owns_a_model():
    for folder, later in (("engine", ("compat", "owned")), ("compat", ("owned",))):
        for path in (ROOT / "mlmfast/models" / folder).glob("*.py"):
            assert not [name for name in later if f"mlmfast.models.{name}" in path.read_text()], path


def test_ops_and_the_sampler_need_neither_transformers_nor_triton():
    script = """
import sys
sys.modules.update(transformers=None, triton=None)
import mlmfast
assert "torch" not in sys.modules
import torch
masked = mlmfast.MaskSampler(10, 1, [0])(torch.tensor([[4, 5, 6]]), step=0)
print(round(mlmfast.ops.masked_linear_cross_entropy(torch.ones(1, 3, 2), torch.ones(10, 2), masked.labels).item(), 3))
"""
    assert output_of("-c", script) == "2.303\n"


def test_every_table_has_the_same_entries():
    entries = [list(launch.table(path.stem)) for path in launch.TABLES.glob("*.json")]
    assert entries == [list(launch.table("sm_90"))] * 4


def test_the_native_module_loads_without_torch_so_an_upgrade_cannot_break_it():
    script = "import mlmfast.kernels._native; print('libtorch' in open('/proc/self/maps').read())"
    assert output_of("-c", script) == "False\n"


def test_with_nvcc_the_module_holds_code_for_each_kind_of_card_and_ptx():
    if shutil.which("nvcc") is None:
        pytest.skip("nvcc is not on PATH")
    import triton

    command = [triton.knobs.nvidia.cuobjdump.path, "--list-elf", "--list-ptx", native.module().__file__]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert native.module().with_cuda
    known = subprocess.check_output(["nvcc", "--list-gpu-code"], text=True).split()
    cards = [card for card in ("sm_80", "sm_90", "sm_100", "sm_120") if card in known]
    assert all(f"{card}.cubin" in listing for card in cards) and f"{cards[-1]}.ptx" in listing


@pytest.mark.slow
def test_a_wheel_built_without_nvcc_works_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "reports", "*.so", "*.egg-info"))
    build = [
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "-w",
        tmp_path,
        source,
    ]
    subprocess.run(build, check=True, env=os.environ | {"MLMFAST_CUDA": "OFF", "PATH": WITH_OUR_TOOLS})
    zipfile.ZipFile(next(tmp_path.glob("mlmfast-*.whl"))).extractall(site)
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {"mlmfast"}
    for data in ("kernels/triton_backend/tables/sm_90.json", "py.typed"):
        assert (site / "mlmfast" / data).exists()
    script = """
import mlmfast, torch
from mlmfast.kernels import native
print(mlmfast.MaskSampler(99, 1, [0])(torch.arange(99), step=3).input_ids.tolist())
print(native.module().with_cuda, native.module().__file__)
"""
    masks, build_facts = subprocess.check_output([sys.executable, "-c", script], cwd=site, text=True).splitlines()
    assert masks == output_of("-c", script).splitlines()[0]
    assert build_facts.startswith(f"False {site}")


def test_the_gpu_report_goes_on_after_a_stage_fails_or_hangs(tmp_path, monkeypatch):
    from benchmarks import gpu_report

    scripts = {"tests": "raise SystemExit(1)", "step": "import time; time.sleep(600)", "profile": "print('table')"}
    monkeypatch.setattr(gpu_report, "commands", lambda stage, *_: [[sys.executable, "-c", scripts[stage]]])
    monkeypatch.setattr(gpu_report, "_environment", lambda *_: os.environ)
    monkeypatch.setattr(gpu_report, "STAGE_SECONDS", 5)
    monkeypatch.setattr(sys, "argv", ["gpu_report", f"--output={tmp_path}", *scripts])
    with pytest.raises(SystemExit, match="True"):
        gpu_report.main()
    results = [stage["result"] for stage in json.loads((tmp_path / "summary.json").read_text()).values()]
    assert results[:2] == ["failed", "failed: out of time"]
    assert not results[2].startswith("failed")
    assert (tmp_path / "profile.log").read_text() == "table\n"
