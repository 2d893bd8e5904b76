"""Every function that asks what kind of device it has, and a test that takes its branch on the emulated card."""

import ast
import re

import pytest

from tests.helpers.support import ROOT

pytestmark = pytest.mark.host

TAKEN_BY = {
    "devices/test_card_commands.py::test_train_replays_a_graph_and_has_the_cpus_losses": [
        "text/batches.py:to_device",
        "devices.py:inference_tokens",
        "devices.py:resolve_device",
        "devices.py:seed_generators",
        "kernels/memory.py:empty",
        "kernels/native.py:_runs_on_card",
        "kernels/native.py:run",
        "kernels/packing.py:_pack",
        "kernels/products.py:add_product_",
        "kernels/products.py:product",
        "kernels/sampling.py:sample",
        "kernels/triton_backend/launch.py:architecture",
        "models/engine/traits.py:traits_of",
        "ops/programs/bound.py:bound_program",
        "ops/programs/replays.py:_record",
        "recording/slots.py:is_cpu",
        "recording/slots.py:is_cuda",
        "ops/backend.py:_usual_backend",
        "ops/backend.py:backend_name",
        "ops/backend.py:describe_backend",
        "ops/backend.py:load_backend",
        "ops/triton_support.py:triton_obstacle",
        "training/loop.py:__init__",
        "training/step.py:may_capture",
        "training/objectives.py:label_bound",
        "training/optimizer.py:_for_groups",
        "training/optimizer.py:make_optimizer",
        "training/ranks.py:joined",
    ],
    "kernels/test_triton_support.py::test_a_card_newer_than_tritons_assembler_gets_the_torch_backend_and_the_reason": [
        "ops/triton_support.py:_assembler_obstacle",
    ],
    "devices/test_card_commands.py::test_embed": [
        "kernels/segments.py:segment_sums",
        "models/owned/graphed.py:can_replay_graphs",
        "models/owned/preparation.py:_layout_obstacle",
    ],
    "devices/test_card_defaults.py::test_by_default_a_run_takes_the_card_in_bf16_and_replays_a_graph": [
        "devices.py:best_device",
        "devices.py:is_recent_card",
        "devices.py:multiplies_in_bf16",
        "kernels/memory.py:cast",
        "models/engine/batch.py:stream_dtype",
        "models/engine/stack.py:stock_dtype",
    ],
    "devices/test_card_defaults.py::test_a_run_from_before_precisions_were_recorded_goes_on_in_bf16": [
        "training/run.py:_agreed_precision"
    ],
    "devices/test_card_defaults.py::test_by_default_the_commands_embed_in_bf16": ["devices.py:dtype_of"],
    "devices/test_card_defaults.py::test_a_mask_and_labels_may_stay_on_the_host": [
        "models/engine/request_checks.py:checked_mask"
    ],
    "devices/test_card_defaults.py::test_without_our_kernels_a_run_is_in_fp32_and_has_the_cpus_losses": [
        "kernels/native.py:is_ampere_or_newer",
        "kernels/torch_backend/length_groups.py:groups_of",
        "kernels/torch_backend/packed_attention.py:pads",
    ],
    "devices/test_card_defaults.py::test_without_our_kernels_autocast_errs_like_stock": [
        "kernels/products.py:_writes_fp32"
    ],
    "devices/test_card_defaults.py::test_without_our_kernels_packed_input_needs_no_bound_on_its_lengths": [
        "models/engine/planning.py:_packs_on_a_copy"
    ],
    "training/test_muon.py::test_muon_is_replayed_inside_the_graph_and_follows_the_rate": [
        "training/muon.py:_batches_of_one_shape"
    ],
    "devices/test_card.py::test_a_model_runs_where_its_tensors_are": ["kernels/triton_backend/launch.py:launch"],
    "devices/test_card.py::test_a_build_without_nvcc_gives_the_same_results_and_says_so": [
        "kernels/native.py:_run_on_host_copies"
    ],
    "devices/test_card.py::test_a_call_that_reads_nothing_back_reports_bad_input_by_an_assertion": [
        "kernels/native.py:checked_boundaries",
        "ops/packed_attention.py:_require",
    ],
    "devices/test_card.py::test_each_family_takes_a_step_in_bf16_through_our_kernels": [
        "models/engine/batch.py:distances"
    ],
    "kernels/test_attention_memory.py::test_a_cuda_graph_of_it_is_replayed_on_other_lengths": [
        "kernels/torch_backend/packed_attention.py:_is_captured"
    ],
    "models/test_drop_in.py::test_gradient_checkpointing_replays_the_same_dropout": [
        "kernels/torch_backend/dropout.py:factors",
        "kernels/torch_backend/dropout.py:replacing_default_generator",
    ],
    "models/test_late_logits.py::test_a_cuda_graph_has_them_only_if_they_were_read_in_it": [
        "models/compat/later.py:is_capturing"
    ],
    "models/test_alterations.py::test_an_edited_buffer_is_read": ["models/compat/alterations.py:_is_as_made"],
    "models/test_hub_kernels.py::test_loading_onto_a_card_fetches_nothing": [
        "models/loading/hub_kernels.py:_leaves_the_cpu"
    ],
    "cli/test_cli.py::test_check_proves_every_kernel_in_every_precision": [
        "cli/check.py:check",
        "selfcheck/check.py:_native_places",
        "selfcheck/check.py:environment",
    ],
}
# They guard the CPU's own kernels, or ask about the processor, and no card's tensor reaches them.
FOR_THE_CPU_ALONE = {
    "kernels/cpu_backend/adamw.py:_address",
    "kernels/cpu_backend/calls.py:_described",
    "kernels/cpu_products.py:_is_faster_than_mkl",
    "kernels/cpu_products.py:rounds_right_factor",
    "kernels/processor.py:has_bf16_products",
    "ops/programs/source.py:allocator_on",
}
_ATTRIBUTES = {"is_cuda", "is_cpu"}
_QUESTIONS = re.compile(r"is_available|get_device_capability|is_ampere_or_newer|is_recent_card|asserts_on")


def asks_about_the_device(node):
    match node:
        case ast.Attribute(attr=name):
            return name in _ATTRIBUTES
        case ast.Compare(comparators=[other]):
            names = {own.value for own in ast.walk(other) if isinstance(own, ast.Constant)}
            return bool(names & {"cpu", "cuda", "mps"})
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return bool(_QUESTIONS.fullmatch(name))
    return False


def _functions_that_ask(node, function):
    for child in ast.iter_child_nodes(node):
        if asks_about_the_device(child):
            yield function or "<module>"
        yield from _functions_that_ask(child, function or (child.name if isinstance(child, ast.FunctionDef) else None))


def branching_functions():
    """Such as "training/loop.py:__init__"."""
    package = ROOT / "mlmfast"
    return {
        f"{path.relative_to(package)}:{function}"
        for path in package.rglob("*.py")
        for function in _functions_that_ask(ast.parse(path.read_text()), None)
    }


def test_every_branch_on_the_device_has_a_test():
    assert branching_functions() == FOR_THE_CPU_ALONE.union(*TAKEN_BY.values())


@pytest.mark.parametrize("test", TAKEN_BY)
def test_that_test_exists(test):
    file, name = test.split("::")
    assert f"\ndef {name}(" in (ROOT / "tests" / file).read_text()
