"""The suite runs on a card where there is one. Otherwise the CPU kernels run, and Triton's in its interpreter."""

import os
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from tests.emulator import EMULATED_CARD

pytest_plugins = ["tests.emulator.plugin"] if EMULATED_CARD else []
pytest.register_assert_rewrite("tests.helpers")
if not torch.cuda.is_available():  # Before anything imports Triton, as transformers' models do.
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=12,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
)
settings.load_profile("seeded")


def pytest_make_parametrize_id(val, argname):
    """A file's bytes stay out of a test's id. They may hold a time, and every worker must collect the same ids."""
    return argname if isinstance(val, bytes) else None


def asks_for_triton(item):
    return hasattr(item, "callspec") and "triton" in item.callspec.id.split("-")


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    """Triton's kernels are interpreted without a card, and compiled on one."""
    for item in filter(asks_for_triton, items):
        item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA card")
    if asks_for_triton(item) and item.get_closest_marker("short") and not torch.cuda.is_available():
        pytest.skip("`make test-emulated-short` runs it compiled, so the interpreter does not")
    torch.manual_seed(0)


@pytest.fixture(params=["baseline", "avx2", "avx512"])
def instruction_set(request, monkeypatch):
    from tests.helpers.support import use_instruction_set

    use_instruction_set(request.param, monkeypatch)


@pytest.fixture(params=["torch", "triton"] if torch.cuda.is_available() else ["cpu", "torch", "triton"])
def backend(request, monkeypatch):
    monkeypatch.setenv("MLMFAST_BACKEND", request.param)
    return request.param


@pytest.fixture
def triton_backend(monkeypatch):
    monkeypatch.setenv("MLMFAST_BACKEND", "triton")


@pytest.fixture
def launched(monkeypatch):
    """Counts the Triton kernels, native jobs and CPU kernels that run, by name. The last begin with "cpu::"."""
    from mlmfast.kernels import native
    from mlmfast.kernels.cpu_backend import calls
    from mlmfast.kernels.triton_backend import launch
    from tests.helpers.support import is_probing

    counts, run_kernel, run_job, run_on_cpu = Counter(), launch.run, native.run, calls.call

    run_binary, replay = launch.BoundKernel.__call__, calls.replay

    def counting_kernel(kernel, *args):
        counts[kernel.fn.__name__.removesuffix("_kernel")] += launch.INTERPRETED
        return run_kernel(kernel, *args)

    def counting_binary(kernel, programs, *args):
        counts[kernel.name.removesuffix("_kernel")] += programs > 0
        return run_binary(kernel, programs, *args)

    def counting_program(program, given, kernels):
        counts.update(["cpu::program", *(f"cpu::{kernel}" for kernel in kernels)])
        return replay(program, given, kernels)

    def counting_job(job, *args, **kwargs):
        if not is_probing():
            counts[job] += 1
        return run_job(job, *args, **kwargs)

    def counting_cpu_kernel(kernel, arguments):
        counts[f"cpu::{kernel}"] += 1
        return run_on_cpu(kernel, arguments)

    monkeypatch.setattr(calls, "call", counting_cpu_kernel)
    monkeypatch.setattr(calls, "replay", counting_program)
    monkeypatch.setattr(launch.BoundKernel, "__call__", counting_binary)
    monkeypatch.setattr(launch, "run", counting_kernel)
    monkeypatch.setattr(native, "run", counting_job)
    return counts


@pytest.fixture(scope="session")
def small_checkpoint():
    """The stock model and its tokenizer. Tests copy the model before they use it."""
    from tests.helpers.support import SMALL_MODEL, load_pretrained

    return load_pretrained(SMALL_MODEL)


@pytest.fixture(autouse=True)
def token_stores(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MLMFAST_CACHE", str(tmp_path_factory.getbasetemp() / "stores"))


@pytest.fixture(autouse=True)
def auto_is_fp32_on_every_cpu(monkeypatch):
    """The kernels still see the real processor. So does a subprocess, which needs `--precision` where that matters."""
    monkeypatch.setattr("mlmfast.devices.has_bf16_products", lambda: False)
