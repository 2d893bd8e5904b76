"""Compiles the kernels for real cards and reads the result. The interpreter lets through much that this catches."""

import json
import re
from unittest.mock import MagicMock

import pytest
import torch

from benchmarks.machine_code import SHARED_MEMORY_LIMITS, absent_card
from mlmfast.kernels.triton_backend import launch
from tests.helpers.support import EVERY_KERNEL, output_of

pytestmark = [pytest.mark.host, pytest.mark.slow]
UP_TO_HOPPER = ("sm_80", "sm_86", "sm_90")
FP32_OR_DISTANCES = "/(narrow|wide|fp32)/(bias|tables)$|/fp32$"


def compiled(module, architecture, *options):
    """Whatever else a test asks of them, no kernel may have its products serialised."""
    kernels = json.loads(output_of("-m", module, "--architecture", architecture, "--json", *options))
    assert not [kernel for kernel in kernels if kernel["is_serialised"]]
    return kernels


@pytest.mark.parametrize(
    ("architecture", "model"), [*((name, "base") for name in UP_TO_HOPPER), ("sm_90", "modernbert")]
)
def test_every_launch_of_a_full_size_step(architecture, model):
    kernels = compiled("benchmarks.machine_code", architecture, "--model", model)
    own = {"rotary", "gated_activation", "gated_activation_backward"} if model == "modernbert" else set()
    assert {kernel["name"] for kernel in kernels} == own | EVERY_KERNEL - {"sample", "pack"}
    for kernel in kernels:
        assert kernel["shared_bytes"] <= SHARED_MEMORY_LIMITS[architecture], kernel
        assert kernel["widest_load"] == 128, kernel
        if kernel["name"] not in ("column_sum", "add_carries"):  # These two store only a row of sums.
            assert kernel["widest_store"] == 128, kernel
        if kernel["name"].startswith("attention"):
            assert kernel["matrix_instruction"] == ("HGMMA" if architecture == "sm_90" else "HMMA"), kernel
        if architecture == "sm_90":
            assert kernel["spilled_bytes"] == 0, kernel


@pytest.mark.parametrize("architecture", ["sm_86", "sm_90"])
def test_attention_in_fp32_with_distances_or_with_shared_keys_uses_tensor_cores_and_never_spills(architecture):
    """Wide heads in fp32 are compiled for the card with the least shared memory."""
    entries = FP32_OR_DISTANCES + ("|/fp32_wide$" if architecture == "sm_86" else "")
    kernels = compiled("benchmarks.machine_code", architecture, "--entries", entries)
    shared_keys = "key_gradient/(wide|to_1024/.*)$"
    kernels += compiled("benchmarks.machine_code", architecture, "--entries", shared_keys, "--sharing", "3")
    assert len(kernels) == 4 * 2 * 3 + 3 + 3 * (2 if architecture == "sm_86" else 1)
    for kernel in kernels:
        assert kernel["matrix_instruction"] in ("HGMMA", "HMMA"), kernel
        assert kernel["spilled_bytes"] == 0 and kernel["shared_bytes"] <= SHARED_MEMORY_LIMITS[architecture], kernel


def test_nor_do_those_entries_spill_where_sm_80_has_settings_of_its_own():
    """The two cards have the same registers and instructions, and sm_80 has more shared memory."""
    table, on_sm_86 = launch.table("sm_80"), launch.table("sm_86")
    own = [entry for entry in table if re.search(FP32_OR_DISTANCES, entry) and table[entry] != on_sm_86[entry]]
    kernels = compiled("benchmarks.machine_code", "sm_80", "--entries", f"^({'|'.join(own)})$")
    assert len(kernels) == len(own) > 0
    for kernel in kernels:
        assert kernel["spilled_bytes"] == 0 and kernel["shared_bytes"] <= SHARED_MEMORY_LIMITS["sm_80"], kernel


@pytest.mark.parametrize(
    ("model", "particular"),
    [("deberta-v3", "attention_distance_gradient"), ("esm2", "rotary"), ("eurobert", "gated_activation_backward")],
)
def test_a_step_of_the_other_kinds_of_layer_never_spills(model, particular):
    kernels = compiled("benchmarks.machine_code", "sm_90", "--model", model)
    assert particular in {kernel["name"] for kernel in kernels}
    assert not [kernel for kernel in kernels if kernel["spilled_bytes"]]


def test_blackwell_multiplies_outside_tensor_memory_and_never_spills():
    kernels = compiled("benchmarks.machine_code", "sm_100", "--entries", "/to_1024/dropout$")
    assert [(kernel["matrix_instruction"], kernel["spilled_bytes"]) for kernel in kernels] == [("HMMA", 0)] * 3


@pytest.mark.parametrize(
    ("capability", "table", "options"),
    [
        (80, "sm_80", {}),
        (89, "sm_86", {}),
        (90, "sm_90", {}),
        (100, "sm_100", {"arch": "sm80"}),
        (103, "sm_100", {"arch": "sm80"}),
        (110, "sm_100", {"arch": "sm80"}),
        (120, "sm_86", {"arch": "sm80"}),
    ],
)
def test_each_card_gets_its_table_and_no_instructions_newer_than_sm_90s(capability, table, options, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: divmod(capability, 10))
    assert launch.architecture.__wrapped__(torch.device("cuda", 0)) == table

    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(launch, "_bound_kernels", {})
    kernel = MagicMock(arg_names=["values"])
    kernel.fn.__name__ = "kernel"
    with absent_card(capability):
        launch.run(kernel, 1, (torch.empty(1),), {})
    assert kernel.run.call_args.kwargs == {"grid": (1,), "warmup": True} | options


def test_other_dtypes_options_and_odd_sizes_fit_the_smallest_card():
    kernels = compiled("tests.unusual_launches", "sm_86")
    assert len(kernels) > 30
    assert all(kernel["shared_bytes"] <= SHARED_MEMORY_LIMITS["sm_86"] for kernel in kernels)


def test_dropout_adds_at_most_three_quarters_to_attentions_forward_pass():
    plain, dropout = json.loads(output_of("-c", "import tests.unusual_launches as u; u.print_cost_of_dropout()"))
    for count in ("instructions", "loop_instructions"):
        assert plain[count] < dropout[count] <= 1.75 * plain[count]


def test_a_remembered_launch_is_the_one_that_triton_itself_makes():
    launches, binaries = json.loads(output_of("-c", "import tests.unusual_launches as u; u.compare_launches()"))
    assert launches > 2 * binaries > 10


def test_the_tuner_writes_the_fastest_candidate_that_passes_the_sweep(tmp_path):
    script = f"""
import pathlib, torch
from benchmarks.tune import tune
from mlmfast.kernels.triton_backend import launch

def timer(call, device):
    call()
    settings = launch.settings("table_gradients", device)
    return 1000 * abs(settings["CHUNK"] - 64) + abs(settings["COLUMNS"] - 64)

sweeps = {{
    "all pass": lambda card, entry, settings: True,
    "the fastest fails": lambda card, entry, settings: settings["COLUMNS"] != 64,
    "none passes": lambda card, entry, settings: False,
}}
for name, sweep in sweeps.items():
    tune(torch.device("meta"), "table_gradients", pathlib.Path({str(tmp_path)!r}, name), timer, sweep)
"""
    assert "table_gradients: 0.0 us" in output_of("-c", script)
    for name, columns in {"all pass": 64, "the fastest fails": 128}.items():
        tuned = {"table_gradients": {"CHUNK": 64, "COLUMNS": columns, "num_warps": 4}}
        assert json.loads((tmp_path / name).read_text()) == launch.table("sm_90") | tuned
    assert not (tmp_path / "none passes").exists()
