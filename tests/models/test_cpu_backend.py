"""Whole models on the CPU kernels: that they are the path, what they repeat, and where they can be called from."""

import copy
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed.utils
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import mlmfast
from mlmfast.kernels import cpu_products, memory, processor
from mlmfast.kernels.cpu_backend import calls
from mlmfast.models.compat.arguments import request_of
from mlmfast.models.engine import planning
from mlmfast.models.engine.planning import prepare
from tests.helpers.heads import labelled
from tests.helpers.support import (
    DEVICE,
    FAMILIES,
    VOCAB,
    assert_same_gradients,
    assert_same_output,
    assert_same_step,
    assert_within_tolerance,
    dropout_rates,
    gradients,
    loss_after_backward,
    on_threads,
    output_of,
    ragged_batch,
    shares_in_low_precision,
    tiny_config,
    tiny_stock,
    use_libraries_for_products,
    with_ours,
    without,
)

pytestmark = [pytest.mark.host, pytest.mark.skipif(DEVICE.type != "cpu", reason="the suite's models are on a card")]
each_family = pytest.mark.parametrize("family", FAMILIES)


def with_dropout(family):
    kind = getattr(transformers, f"{family}ForMaskedLM")
    return with_ours(tiny_stock(kind, **dropout_rates(tiny_config(kind), 0.2)))[1]


def some_batch(lengths=(41, 5, 1, 12)):
    return without(ragged_batch(lengths), "token_type_ids")


def seeded_step(model, batch, seed=1):
    torch.manual_seed(seed)
    return [loss_after_backward(model, batch), *gradients(model).values()]


class Op(NamedTuple):
    name: str
    shape: tuple[int, ...] | None  # of its result
    dtype: torch.dtype | None


class OpLog(TorchDispatchMode):
    """Each of torch's ops that runs, but for views."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op.is_view:
            facts = (result.shape, result.dtype) if torch.is_tensor(result) else (None, None)
            self.ops.append(Op(op.overloadpacket.__name__, *facts))
        return result


@each_family
def test_by_default_a_step_runs_our_kernels_and_none_of_torchs_for_the_same_work(family, launched):
    model = with_dropout(family)
    with OpLog() as log:
        loss_after_backward(model, some_batch())
    expected = {"embeddings", "add_rows", "attention", "attention_backward", "residual_norm", "norm_backward"}
    expected |= {"bias_activation", "bias_activation_backward", "copy_rows", "column_sum", "cross_entropy"}
    expected |= {"program", "product"}
    if family in ("ModernBert", "NomicBert", "EuroBert", "Gte", "Esmc"):
        expected |= {"rotate", "gated_activation", "gated_activation_backward"}
    if family in ("Esm", "JinaEmbeddingsV3"):
        expected |= {"rotate"}
    if family in ("Esm", "Esmc"):
        expected -= {"embeddings"}
    if family == "EuroBert":
        expected -= {"embeddings", "bias_activation", "bias_activation_backward", "column_sum"}
    assert {name.removeprefix("cpu::") for name in launched if name.startswith("cpu::")} == expected
    torchs = [op for op in log.ops if re.search("gelu|silu|norm|softmax|bernoulli|attention|embedding", op.name)]
    if family == "DebertaV2":  # Its small table of distances goes through stock's norm and dropout.
        torchs = [op for op in torchs if op.shape not in (None, (16, 48))]
    if family == "Esm":  # A pre-norm layer's last dropout has no kernel. No published checkpoint has one.
        torchs = [op for op in torchs if op.name != "bernoulli_"]
    assert not torchs


def test_the_public_ops_run_our_kernels_by_default(launched):
    q, boundaries = torch.randn(9, 2, 8), torch.tensor([0, 9])
    mlmfast.ops.attention(q, q, q, boundaries, boundaries, 9, 9)
    mlmfast.ops.masked_linear_cross_entropy(q[:, 0], torch.randn(5, 8), torch.ones(9).long())
    assert launched["cpu::attention"] == launched["cpu::cross_entropy"] == 1


@each_family
@pytest.mark.slow
def test_with_dropout_a_step_matches_the_triton_backends(family, monkeypatch):
    on_cpu, batch = with_dropout(family), some_batch()
    interpreted = copy.deepcopy(on_cpu)
    loss, *_ = seeded_step(on_cpu, batch)
    monkeypatch.setenv("MLMFAST_BACKEND", "triton")
    assert_same_output(loss, seeded_step(interpreted, batch)[0])
    assert_same_gradients(on_cpu, interpreted)


@pytest.mark.parametrize("family", ["Bert", "ModernBert", "DebertaV2", "MPNet", "EuroBert"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_step_repeats_bit_for_bit(family, dtype):
    model, batch = with_dropout(family), some_batch([60] * 20)

    def step(seed):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            return on_threads(2, lambda: seeded_step(model, batch, seed))

    first, again, other = step(1), step(1), step(2)
    assert all(map(torch.equal, first, again))
    assert first[0] != other[0]


def test_several_python_threads_train_at_once():
    models, batch = [with_ours(tiny_stock())[1] for _ in range(4)], some_batch([60] * 20)

    def steps(model):
        torch.set_num_threads(2)
        return [[loss_after_backward(model, batch), *gradients(model).values()] for _ in range(5)]

    expected = on_threads(2, lambda: [steps(model)[0] for model in models])
    with ThreadPoolExecutor(4) as pool:
        found = on_threads(2, lambda: list(pool.map(steps, models)))
    for repeats, wanted in zip(found, expected, strict=True):
        assert all(all(map(torch.equal, results, wanted)) for results in repeats)


def test_a_forked_data_loader_worker_runs_a_model_after_its_parent_has_used_its_threads():
    model, batch = with_ours(tiny_stock())[1].eval(), some_batch([60] * 20)

    def losses():
        expected = model(**batch).loss.detach()
        options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 120}
        (found,) = torch.utils.data.DataLoader([0], collate_fn=lambda _: model(**batch).loss.detach(), **options)
        return found, expected

    assert_same_output(*on_threads(2, losses))


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="threads are counted through /proc")
def test_the_kernels_run_on_torchs_own_threads():
    """A kernel starts the thread that torch's next op then finds, so there is one pool and not two."""
    script = """
import os, torch
from mlmfast.kernels import cpu_backend
torch.set_num_threads(3)
values = torch.empty(2000, 500)
for call in (lambda: None, lambda: cpu_backend.bias_activation(values, bias=None, function="gelu"), values.sin):
    call()
    print(len(os.listdir("/proc/self/task")))
"""
    assert calls.torchs_openmp()
    before, after_ours, after_torchs = map(int, output_of("-c", script).split())
    assert before + 2 == after_ours == after_torchs


@pytest.mark.parametrize("labels", ["few", "many"])
def test_the_tied_tables_gradient_is_one_tensor_with_no_fill_and_no_sum_of_tables(labels):
    stock, ours = with_ours(tiny_stock())
    batch = some_batch((41, 5) if labels == "few" else [60] * 8)
    assert ((batch["labels"] != -100).sum() <= 48) == (labels == "few")
    with OpLog() as log:
        loss_after_backward(ours, batch)
    writers = [op.name for op in log.ops if op.shape == (VOCAB, 48)]
    assert [name for name in writers if "empty" not in name] == (["mm"] if labels == "few" else ["mm", "mul"])
    assert_same_step(stock, ours, batch)


def test_the_tied_tables_gradient_when_the_loss_is_unused_and_when_it_is_used_twice():
    (stock, ours), batch = with_ours(tiny_stock()), some_batch((9, 9))
    for model in (stock, ours):
        output = model(**batch, output_hidden_states=True)
        output.hidden_states[-1].sin().sum().backward(retain_graph=True)
        output.loss.backward(retain_graph=True)
        output.loss.backward()
    assert_same_gradients(ours, stock)


@pytest.mark.parametrize("autocast", [False, True])
def test_weights_are_copied_only_to_be_cast(autocast, monkeypatch):
    use_libraries_for_products(monkeypatch)
    model = with_ours(tiny_stock())[1]
    with OpLog() as log, torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        model(**some_batch())
    assert any(op.shape == (3 * 48, 48) for op in log.ops) == autocast


@pytest.mark.parametrize(
    ("name", "capability", "expected"),
    [
        ("AMD EPYC", "AVX2", True),
        ("AMD EPYC", "AVX512", True),
        ("AMD", "DEFAULT", False),
        ("Intel", "AVX2", False),
    ],
)
def test_who_multiplies_in_fp32_on_each_kind_of_processor(monkeypatch, launched, name, capability, expected):
    monkeypatch.setattr(processor, "processor_name", lambda: name)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    monkeypatch.setattr(cpu_products, "FP32_IS_OURS", cpu_products._is_faster_than_mkl())
    for rows in (12, 512):  # The first is too small to repay the copies.
        cpu_products.product(torch.zeros(rows, 768), torch.zeros(768, 768), None, torch.float32)
    assert launched["cpu::product"] == expected


@pytest.fixture(params=["ours", "oneDNN", "widened"])
def bf16_products(request, monkeypatch):
    """Each kind of processor, on any. The products that this one lacks are emulated."""
    monkeypatch.setattr(processor, "has_bf16_products", lambda: request.param != "widened")
    monkeypatch.setattr(cpu_products, "bf16_is_ours", lambda: request.param == "ours")
    use_libraries_for_products(monkeypatch)
    return request.param


@each_family
def test_bf16_autocast_is_within_the_rule_and_multiplies_in_bf16_only_where_the_processor_does(
    family, bf16_products, launched
):
    stock, ours = with_ours(tiny_stock(getattr(transformers, f"{family}ForMaskedLM")))
    batch = some_batch([41, 33, 20, 7])
    assert_within_tolerance(shares_in_low_precision(stock, ours, batch, torch.bfloat16))
    with OpLog() as log, torch.autocast("cpu", torch.bfloat16):
        ours.base_model(**without(batch, "labels"))[0].sum().backward()
    # transformers 5.17 makes its rotary angles with a batched product in fp32. No product of ours is batched.
    dtypes = {op.dtype for op in log.ops if "mm" in op.name and "bmm" not in op.name}
    assert dtypes == {"ours": set(), "oneDNN": {torch.bfloat16}, "widened": {torch.float32}}[bf16_products]
    assert bool(launched["cpu::bf16_product"]) is (bf16_products == "ours")


@pytest.mark.parametrize(
    ("has_bf16", "has_amx", "widest", "expected"),
    [
        (True, False, "avx512", True),
        (True, True, "avx512", False),
        (True, False, "avx2", False),
        (False, False, "avx512", False),
    ],
)
def test_bf16_products_are_ours_only_with_avx512s_instruction_alone(monkeypatch, has_bf16, has_amx, widest, expected):
    monkeypatch.setattr(processor, "has_bf16_products", lambda: has_bf16)
    monkeypatch.setattr(processor, "has_bf16_matrix_unit", lambda: has_amx)
    monkeypatch.setattr(cpu_products, "instruction_set", lambda: widest)
    assert cpu_products.bf16_is_ours() is expected


def test_where_onednn_multiplies_changing_batches_bring_few_row_counts(bf16_products):
    counts = {rows: cpu_products.usual_row_count(rows, torch.bfloat16) for rows in range(1, 5000)}
    assert all(rows <= usual <= rows * 33 / 32 for rows, usual in counts.items())
    assert len({counts[rows] for rows in range(1025, 2049)}) == (32 if bf16_products == "oneDNN" else 1024)
    assert cpu_products.usual_row_count(1025, torch.float32) == 1025


def power_of_two_above(count, dtype):
    return 2 ** count.bit_length()


@pytest.mark.parametrize(
    "kind",
    [
        transformers.BertForMaskedLM,
        transformers.BertForTokenClassification,
        transformers.RobertaForSequenceClassification,
        transformers.ModernBertForMaskedLM,
    ],
    ids=lambda kind: kind.__name__,
)
def test_spare_rows_and_slots_change_no_result(kind, monkeypatch):
    monkeypatch.setattr(planning, "usual_row_count", power_of_two_above)
    (stock, ours), batch = with_ours(tiny_stock(kind)), some_batch((19, 5, 12))
    batch = labelled(kind, batch)
    assert len(prepare(ours.base_model, request_of(ours, batch)).packed.packed_ids) == 64
    assert_same_step(stock, ours, batch)


def test_a_table_that_counts_its_ids_gets_no_spare_rows(monkeypatch):
    monkeypatch.setattr(planning, "usual_row_count", power_of_two_above)
    stock = tiny_stock()
    stock.bert.embeddings.token_type_embeddings.scale_grad_by_freq = True
    assert_same_step(*with_ours(stock), ragged_batch((11, 11, 11)))


def test_what_fsdp_finds_in_a_layers_arguments_holds_no_parameter():
    """It casts and hooks every tensor with a gradient that it finds there."""
    model, found = with_ours(tiny_stock())[1].bert, []
    batch = prepare(model, request_of(model, some_batch()))
    model.embeddings(packed_batch=batch)
    torch.distributed.utils._apply_to_tensors(found.append, batch)
    assert batch.word_table is not None and found
    assert not any(tensor.requires_grad for tensor in found)


def test_float64_embeddings_are_read_in_the_models_dtype():
    model, embeds = with_ours(tiny_stock())[1], torch.randn(2, 5, 48)
    assert torch.equal(model(inputs_embeds=embeds.double()).logits, model(inputs_embeds=embeds).logits)


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages")
def test_a_large_buffer_asks_for_huge_pages():
    buffer = memory.empty(torch.empty(0), (2**24,))
    address = buffer.data_ptr()
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    (flags,) = (flags.split() for start, end, flags in mappings if int(start, 16) <= address < int(end, 16))
    assert "hg" in flags
