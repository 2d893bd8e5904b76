"""In training, the logits are computed when they are first read, as they were in the call."""

import copy
import gc
import pickle
import weakref

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate.utils import convert_to_fp32
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers.heads import kinds, labelled
from tests.helpers.support import (
    DEVICE,
    assert_same_gradients,
    assert_same_output,
    packed_form,
    ragged_batch,
    tiny_stock,
    with_ours,
)

pytestmark = pytest.mark.filterwarnings("error:mlmfast")
FULL = (9, 9, 9)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return 2 * values

    @staticmethod
    def backward(ctx, upstream):
        return 2 * upstream


def under_inference_mode(output):
    with torch.inference_mode():
        output.logits.argmax(-1)
    return output.logits


def in_place_after_a_copy(output):
    before = output.logits.clone()
    output.logits.mul_(3)
    return before + output.logits


READERS = {
    "attribute": lambda output: output.logits,
    "key": lambda output: output["logits"],
    "get": lambda output: output.get("logits"),
    "index": lambda output: output[1],
    "values": lambda output: list(output.values())[1],
    "dict": lambda output: {**output}["logits"],
    "in a list": lambda output: torch.cat([output.logits, output.logits]),
    "accelerate's copy": lambda output: convert_to_fp32(output).logits,
    "a Function": lambda output: Doubled.apply(output.logits),
    "first for a metric": under_inference_mode,
    "in place": in_place_after_a_copy,
}


@pytest.mark.parametrize("reader", READERS)
def test_however_they_are_read_they_and_their_gradients_are_stocks(reader):
    (stock, ours), batch, found = with_ours(tiny_stock()), ragged_batch(FULL), []
    for model in (ours, stock):
        output = model(**batch, output_hidden_states=reader == "values")
        loss = output.loss
        found.append(READERS[reader](output))
        (loss + found[-1].sin().mean()).backward()
    assert_same_output(*found)
    assert_same_gradients(ours, stock)


def test_they_leave_torch_as_plain_values():
    stock, ours = with_ours(tiny_stock())
    batch = ragged_batch(FULL)
    ways = (lambda own: torch.tensor(own.tolist()), lambda own: pickle.loads(pickle.dumps(own)), torch.Tensor.detach)
    for way in ways:
        found = way(ours(**batch, return_dict=False)[1])
        assert type(found) is torch.Tensor
        assert_same_output(found.to(DEVICE), stock(**batch).logits)


@pytest.mark.parametrize("precision", [None, torch.bfloat16], ids=["fp32", "autocast"])
def test_a_loop_that_reads_only_the_loss_pays_nothing(precision, monkeypatch):
    monkeypatch.setenv("MLMFAST_BACKEND", "torch")
    ours, batch, counts = with_ours(tiny_stock())[1], ragged_batch(), []
    for options in ({"return_logits": False}, {}, {"return_logits": True}):
        with FlopCounterMode(display=False) as counter:
            with torch.autocast(DEVICE.type, precision, enabled=precision is not None):
                output = convert_to_fp32(ours(**batch, **options))
            assert output.logits is None or (output.logits.shape, output.logits.dtype) == ((4, 19, 97), torch.float32)
            output["loss"].backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] < counts[2]


def test_nothing_is_left_behind_once_the_output_is_dropped():
    ours = with_ours(tiny_stock())[1]
    gc.disable()
    try:
        output = ours(**ragged_batch())
        loss, recipe = output.loss + output.logits.sum(), weakref.ref(output.logits._value)
        loss.backward()
        del output
        assert recipe() is None
    finally:
        gc.enable()


@kinds("MaskedLM", "ertForPreTraining")
def test_after_the_optimisers_step_they_are_still_the_calls(kind):
    (stock, ours), batch = with_ours(tiny_stock(kind)), labelled(kind, ragged_batch(FULL))
    output = ours(**batch)
    output.loss.backward()
    for parameter in ours.parameters():
        parameter.data.neg_()  # This leaves no trace, as a fused optimiser does not.
    assert_same_output(output[1], stock(**batch)[1])


def test_another_calls_step_does_not_change_them():
    (stock, ours), batch = with_ours(tiny_stock()), ragged_batch(FULL)
    ours.bert(batch["input_ids"])[0].sin().sum().backward()
    output = ours(**batch)
    torch.optim.AdamW(ours.parameters(), 0.5, fused=True).step()
    assert_same_output(output.logits, stock(**batch).logits)


def test_a_weight_that_changed_without_a_backward_pass_is_an_error():
    ours = with_ours(tiny_stock())[1]
    output = ours(**ragged_batch())
    ours.load_state_dict(tiny_stock().state_dict())
    with pytest.raises(RuntimeError, match=r"a weight has changed since.*return_logits=True"):
        output.logits.sum()


@pytest.mark.parametrize("watch", [lambda own: own.register_hook(lambda grad: 2 * grad), lambda own: own.retain_grad()])
def test_the_losss_gradient_passes_through_them_only_if_they_are_computed_at_once(watch):
    (stock, ours), batch = with_ours(tiny_stock()), ragged_batch()
    for output in (stock(**batch), ours(**batch, return_logits=True)):
        watch(output.logits)
        output.loss.backward()
    assert_same_gradients(ours, stock)
    output = ours(**batch)
    watch(output.logits.clone())
    with pytest.raises(RuntimeError, match="would miss its gradient; give return_logits=True"):
        output.loss.backward()


def test_a_function_is_not_given_logits_whose_change_in_place_it_would_skip():
    logits = with_ours(tiny_stock())[1](**ragged_batch()).logits
    Doubled.apply(logits.mul_(3))
    with pytest.raises(RuntimeError, match="changed in place"):
        Doubled.apply(logits)


def test_under_dropout_they_give_the_loss_even_in_evaluation_mode(backend):
    ours, batch = with_ours(tiny_stock(hidden_dropout_prob=0.3, attention_probs_dropout_prob=0.3))[1], ragged_batch()
    found = []
    for is_read_in_training in (True, False):
        torch.manual_seed(1)
        output = ours.train()(**batch)
        ours.train(is_read_in_training)
        found.append(output.logits.flatten(0, 1))
    assert_same_output(F.cross_entropy(found[1], batch["labels"].flatten()), output.loss)
    assert torch.equal(*found)


def test_they_keep_the_adapter_that_the_call_had():
    config = peft.LoraConfig(target_modules=["query", "dense"], init_lora_weights=False)
    (stock, ours), batch = with_ours(peft.get_peft_model(tiny_stock(), config)), ragged_batch(FULL)
    for model in (ours, stock):
        output = model(**batch)
        with model.disable_adapter():
            loss = F.mse_loss(output.logits, model(batch["input_ids"]).logits.detach())
        loss.backward()
    assert_same_gradients(ours, stock)


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing_and_with_the_graph_retained(reentrant):
    (stock, ours), batch = with_ours(tiny_stock(transformers.DebertaV2ForMaskedLM)), ragged_batch(FULL)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in (ours, stock):
        output = model(**batch)
        output.loss.backward(retain_graph=True)
        output.logits.sin().mean().backward()
    assert_same_gradients(ours, stock)


def test_modernberts_sparse_prediction_has_a_row_for_each_label():
    stock, ours = with_ours(tiny_stock(transformers.ModernBertForMaskedLM, sparse_prediction=True))
    batch = ragged_batch()
    assert_same_output(ours(**batch).logits, stock(**batch).logits)


def test_they_can_be_declined():
    (stock, ours), batch = with_ours(tiny_stock().eval()), ragged_batch()
    loss, logits, states = ours(**batch, return_logits=False, return_dict=False, output_hidden_states=True)
    assert logits is None and len(states) == 3
    assert_same_output(loss, stock(**batch).loss)


@pytest.mark.host
@pytest.mark.parametrize("whole", [True, False], ids=["one graph", "padded"])
@pytest.mark.slow
def test_a_compiled_model_gives_them_too(whole):
    torch.compiler.reset()
    (stock, ours), batch = with_ours(tiny_stock(num_hidden_layers=1)), ragged_batch(FULL)
    ours.compile(fullgraph=whole, backend="aot_eager")
    logits = ours(**packed_form(batch) | {"max_labels": 27} if whole else batch).logits
    assert whole or not logits._value.is_computed
    found = [own.flatten(0, 1) for own in (logits, stock(**batch).logits)]
    for own in found:
        own.sin().mean().backward()
    assert_same_output(*found)
    assert_same_gradients(ours, stock)


@pytest.mark.gpu
@pytest.mark.short
def test_a_cuda_graph_has_them_only_if_they_were_read_in_it():
    ours, batch = with_ours(tiny_stock(num_hidden_layers=1))[1], packed_form(ragged_batch(FULL)) | {"max_labels": 27}
    expected, graph = copy.deepcopy(ours)(**batch).logits + 0, torch.cuda.CUDAGraph()
    ours(**batch)
    with torch.cuda.graph(graph):
        read, unread = ours(**batch).logits + 0, ours(**batch).logits
    graph.replay()
    assert_same_output(read, expected)
    with pytest.raises(RuntimeError, match="the CUDA graph lacks them"):
        unread.sum()
