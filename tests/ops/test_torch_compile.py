"""torch.compile over the ops and the model, without a graph break."""

import copy

import pytest
import torch
import transformers

from mlmfast import MaskSampler, ops
from tests.helpers.heads import labelled
from tests.helpers.support import (
    DEVICE,
    MASK_ID,
    VOCAB,
    assert_same_gradients,
    assert_same_output,
    assert_same_step,
    integers,
    packed_form,
    ragged_batch,
    tiny_stock,
    with_ours,
    without,
)

# Inductor cannot run its own kernels in Triton's interpreter, and on the CPU it would only add a C++ build.
pytestmark = [pytest.mark.filterwarnings("error:mlmfast"), pytest.mark.slow]
COMPILER = "inductor" if DEVICE.type == "cuda" else "aot_eager"


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def assert_compiles_to_the_same(function, *inputs):
    results = []
    for version in (torch.compile(function, fullgraph=True, backend=COMPILER), function):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        output = version(*leaves)
        results.append([output, *torch.autograd.grad(output.sin().sum(), leaves)])
    for compiled, eager in zip(*results, strict=True):
        assert_same_output(compiled, eager)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_loss(backend, reduction):
    labels = integers([[3, -100, 7], [-100, -100, 1]], torch.int64)
    assert_compiles_to_the_same(
        lambda x, w, b: ops.masked_linear_cross_entropy(x, w, labels, b, reduction=reduction, max_labels=4),
        *(torch.randn(shape, device=DEVICE) for shape in [(2, 3, 8), (11, 8), (11,)]),
    )


def test_attention(backend):
    cu_seqlens, used = integers([0, 9, 30]), integers([9, 15])
    assert_compiles_to_the_same(
        lambda q, k, v: ops.attention(q, k, v, cu_seqlens, cu_seqlens, 21, 21, window=4, seqused_k=used),
        *torch.randn(3, 32, 2, 16, device=DEVICE),
    )


@pytest.mark.parametrize(
    "family",
    ["Bert", "ModernBert", pytest.param("DebertaV2", marks=pytest.mark.short), "MPNet", "Esm", "EuroBert", "Esmc"],
)
def test_sampling_and_the_model_on_packed_input_are_one_graph_for_any_boundaries(backend, family):
    if backend != "cpu" and DEVICE.type == "cpu" and family not in ("Bert", "ModernBert", "DebertaV2"):
        pytest.skip("the same graph compiles with the CPU kernels")
    layers = 1 if family == "DebertaV2" and backend != "cpu" else 2
    eager = with_ours(tiny_stock(getattr(transformers, f"{family}ForMaskedLM"), num_hidden_layers=layers))[1]
    compiled, sampler = copy.deepcopy(eager), MaskSampler(VOCAB, MASK_ID, [0])

    def loss(model, ids, cu_seqlens, step):
        masked = sampler(ids, cu_seqlens=cu_seqlens, step=step)
        packing = {"cu_seq_lens_q": cu_seqlens, "max_length_q": 40, "max_labels": masked.max_labels}
        return model(masked.input_ids, labels=masked.labels, **packing).loss

    compiled_loss = torch.compile(loss, fullgraph=True, backend=COMPILER)
    for step, boundaries in enumerate([[0, 30, 45, 64], [0, 5, 45, 50]]):
        batch = (torch.randint(2, VOCAB, (1, 64), device=DEVICE), integers(boundaries), integers(step))
        expected = loss(eager, *batch)
        with torch._dynamo.config.patch(error_on_recompile=True):
            found = compiled_loss(compiled, *batch)
        (expected + found).backward()
        assert_same_output(found, expected)
        assert_same_gradients(compiled, eager)


def test_without_a_mask_or_a_bound_on_lengths_it_is_still_one_graph():
    (stock, ours), batch = with_ours(tiny_stock(num_hidden_layers=1)), without(ragged_batch((9, 9)), "attention_mask")
    ours.compile(fullgraph=True, backend=COMPILER)
    assert_same_step(stock, ours, batch, batch | {"max_labels": 18})


def test_a_layer_that_adapters_cut_is_one_graph():
    class Adapter(torch.nn.Linear):
        pass

    stock, batch = tiny_stock(num_hidden_layers=1), ragged_batch()
    attention = stock.bert.encoder.layer[0].attention.self
    attention.query.__class__ = attention.value.__class__ = Adapter
    stock, ours = with_ours(stock)
    ours.compile(fullgraph=True, backend=COMPILER)
    assert_same_step(stock, ours, batch, packed_form(batch) | {"max_labels": 37})


@pytest.mark.parametrize("family", ["Roberta", "DebertaV2"])
def test_a_classifier_on_packed_input_is_one_graph(family):
    stock, ours = with_ours(tiny_stock(getattr(transformers, f"{family}ForSequenceClassification")))
    batch = ragged_batch() | {"labels": integers([0, 1, 1, 0], torch.int64)}
    stock.config.problem_type = ours.config.problem_type = "single_label_classification"
    ours.compile(fullgraph=True, backend=COMPILER)
    assert_same_step(stock, ours, batch, packed_form(batch, ["labels"]))


def test_dropout_and_autocast_in_one_graph(backend):
    model = with_ours(tiny_stock(num_hidden_layers=1, hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1))[1]
    compiled, losses = torch.compile(model, fullgraph=True, backend=COMPILER), []
    ids = torch.randint(2, VOCAB, (1, 40), device=DEVICE)
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = compiled(ids, labels=ids, cu_seq_lens_q=integers([0, 15, 40]), max_length_q=25, max_labels=40).loss
        loss.backward()
        losses.append(loss.item())
    assert losses[0] == losses[1] != losses[2]
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_padded_input_of_changing_shapes():
    stock, ours = with_ours(tiny_stock(num_hidden_layers=1))
    ours.compile(backend=COMPILER)
    for lengths in [(19, 5, 1, 12), (7, 23), (30, 2, 9)]:
        assert_same_step(stock, ours, ragged_batch(lengths))


@pytest.mark.parametrize("kind", [transformers.DebertaV2ForMultipleChoice, transformers.EsmForMaskedLM])
def test_other_families_across_the_graph_break_of_padded_input(kind):
    stock, ours = with_ours(tiny_stock(kind, num_hidden_layers=1))
    ours.compile(backend=COMPILER)
    for lengths in [(19, 5, 1, 12), (37, 23)]:
        assert_same_step(stock, ours, labelled(kind, ragged_batch(lengths)))


def test_the_stock_path_warns_while_compiling_too():
    ours, batch = with_ours(tiny_stock(is_decoder=True))[1], ragged_batch()
    with pytest.warns(UserWarning, match="used as a decoder"):
        torch.compile(ours, backend="eager")(**batch, use_cache=False)
