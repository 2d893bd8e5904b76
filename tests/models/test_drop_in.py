"""An optimised BERT among the things that people do to models: copies, hooks, adapters, tracing and threads."""

import copy
import inspect
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn

import mlmfast
from tests.helpers.support import (
    DEVICE,
    assert_same_gradients,
    assert_same_output,
    assert_same_step,
    fast_path_only,
    loss_after_backward,
    ragged_batch,
    tiny_stock,
    with_ours,
)


def test_optimize_changes_only_the_instance_and_twice_is_harmless(launched):
    model, batch = tiny_stock(), ragged_batch()
    before = list(model.named_parameters()), list(model.state_dict()), repr(model)
    assert mlmfast.optimize(mlmfast.optimize(nn.Sequential(model)))[0] is model
    assert (list(model.named_parameters()), list(model.state_dict()), repr(model)) == before
    assert isinstance(model, transformers.BertForMaskedLM)
    stock_arguments = list(inspect.signature(transformers.BertForMaskedLM.forward).parameters)[1:-1]
    assert list(inspect.signature(model.forward).parameters)[: len(stock_arguments)] == stock_arguments
    assert transformers.utils.find_labels(type(model)) == ["labels"]  # Or Trainer would evaluate no loss.
    tiny_stock()(**batch)
    assert not launched
    model(**batch)
    assert launched["pack"] == 1


def test_optimize_warns_when_it_cannot_help():
    with pytest.warns(UserWarning, match="no supported encoder in Linear"):
        mlmfast.optimize(nn.Linear(2, 2))
    model = tiny_stock()
    model.forward = model.forward
    with pytest.warns(UserWarning, match="`forward` attribute of its own"):
        mlmfast.optimize(model)


def test_pickled_and_deep_copied_models_stay_fast(backend, launched):
    (stock, ours), stream = with_ours(tiny_stock()), io.BytesIO()
    torch.save(ours, stream)
    for twin in (torch.load(io.BytesIO(stream.getvalue()), weights_only=False), copy.deepcopy(ours)):
        assert_same_step(stock, twin, ragged_batch())
    assert launched["pack"] == 2


def test_weights_changed_behind_autograds_back_are_seen(backend):
    (stock, ours), batch = with_ours(tiny_stock()), ragged_batch()
    ours(**batch)
    for model in (stock, ours):
        for parameter in model.parameters():
            parameter.data.mul_(0.9)
        torch.manual_seed(0)
        model.resize_token_embeddings(120, mean_resizing=False)
    batch["input_ids"][0, 0] = batch["labels"][0, 1] = 119
    assert_same_step(stock, ours, batch)


@pytest.mark.parametrize("frozen", ["embeddings", "layer.0", "key", "bias", "weight", "bert"])
def test_frozen_parameters_get_no_gradient(backend, frozen, launched):
    stock = tiny_stock()
    for name, parameter in stock.named_parameters():
        parameter.requires_grad_(frozen not in name)
    assert_same_step(*with_ours(stock), ragged_batch())
    assert bool(launched["sum_runs"]) == (backend == "triton" and frozen in ("layer.0", "key", "bias"))


def test_a_second_backward_pass_doubles_the_gradients(backend):
    (stock, ours), batch = with_ours(tiny_stock()), ragged_batch()
    loss = ours(**batch).loss
    loss.backward(retain_graph=True)
    loss.backward()
    (2 * stock(**batch).loss).backward()
    assert_same_gradients(ours, stock)


def test_a_subclass_keeps_its_own_forward_over_the_fast_encoder(backend, launched):
    class Doubled(transformers.BertForMaskedLM):
        def forward(self, **batch):
            output = super().forward(**batch)
            output.loss = 2 * output.loss
            return output

    assert_same_step(*with_ours(tiny_stock(Doubled)), ragged_batch())
    assert launched["pack"] == 1


def test_a_data_parallel_replica_uses_its_own_parameters(backend, launched):
    """Built as `torch.nn.parallel.replicate` builds one, which itself needs cards."""
    stock, ours, batch = tiny_stock(), with_ours(tiny_stock())[1], ragged_batch()
    replicas = {module: module._replicate_for_data_parallel() for module in ours.modules()}
    for module, other in zip(ours.modules(), stock.modules(), strict=True):
        replicas[module]._modules = {name: replicas.get(child) for name, child in module._modules.items()}
        for name, parameter in other._parameters.items():
            setattr(replicas[module], name, parameter.detach().clone())
    with fast_path_only():
        assert_same_output(replicas[ours](**batch).loss, stock(**batch).loss)
    assert launched["pack"] == 1


class Adapter(nn.Module):
    """Like LoRA, it shows the wrapped weight, which alone would give a wrong result."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.gain = inner, nn.Parameter(torch.tensor(1.5, device=DEVICE))

    weight = property(lambda self: self.inner.weight)
    bias = property(lambda self: self.inner.bias)

    def forward(self, values):
        return self.inner(values) * self.gain


@pytest.mark.parametrize(
    "path",
    [
        "cls.predictions.decoder",
        "cls.predictions.transform.dense",
        "bert.encoder.layer.0.attention.self.value",
        "bert.encoder.layer.1.attention.self.query",
        "bert.embeddings.word_embeddings",
    ],
)
def test_a_replaced_submodule_is_called(backend, path, launched):
    stock, ours = with_ours(tiny_stock())
    for model in (stock, ours):
        model.set_submodule(path, Adapter(model.get_submodule(path)))
    assert_same_step(stock, ours, ragged_batch())
    assert launched["attention_forward"] == (2 if backend == "triton" else 0)


@pytest.mark.parametrize(
    "path", ["bert", "bert.embeddings", "bert.encoder.layer.1", "bert.encoder.layer.0.output.dense", "cls"]
)
def test_a_users_hook_sees_stocks_shapes_and_removing_it_restores_the_fast_path(path):
    (stock, ours), batch, shapes = with_ours(tiny_stock()), ragged_batch(), []
    hook = ours.get_submodule(path).register_forward_hook(lambda _, args, output: shapes.append(output[0].shape))
    with pytest.warns(UserWarning, match="transformers' own forward pass, because .*hook"):
        assert_same_output(ours(**batch).loss, stock(**batch).loss)
    assert [shape[-2] for shape in shapes] == [19]
    hook.remove()
    assert_same_step(stock, ours, batch)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_replays_the_same_dropout(backend, reentrant, launched):
    plain = with_ours(tiny_stock(hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1))[1]
    checkpointed, batch = copy.deepcopy(plain), ragged_batch()
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in (plain, checkpointed):
        torch.manual_seed(1)
        with fast_path_only():
            loss_after_backward(model, batch)
    assert_same_gradients(checkpointed, plain)
    assert launched["attention_forward"] == (2 + 4 if backend == "triton" else 0)


def test_output_capture_leaves_the_fused_layer_in_use(triton_backend, launched):
    ours, batch = with_ours(tiny_stock())[1], ragged_batch()
    loss_after_backward(ours, batch)
    before = launched.copy()
    ours(**batch, output_hidden_states=True)
    launched.clear()
    loss_after_backward(ours, batch)
    assert launched == before


transformers.AttentionInterface.register("values_only", lambda _, q, k, v, *args, **kwargs: (v.transpose(1, 2), None))


def prefix_cache(batch):
    cache = transformers.DynamicCache()
    for layer in range(2):
        cache.update(*torch.ones(2, 4, 3, 5, 16, device=DEVICE), layer)
    return {"past_key_values": cache, "attention_mask": nn.functional.pad(batch["attention_mask"], (5, 0), value=1)}


@pytest.mark.parametrize(
    ("changes", "extra", "reason"),
    [
        ({"attn_implementation": "eager"}, lambda batch: {"output_attentions": True}, "output_attentions"),
        ({}, lambda batch: {"attention_mask": torch.ones(4, 1, 19, 19, device=DEVICE).tril().bool()}, "attention_mask"),
        ({"is_decoder": True}, lambda batch: {}, "decoder"),
        ({}, prefix_cache, "cache"),
        ({"attn_implementation": "values_only"}, lambda batch: {}, "values_only"),
        ({}, lambda batch: {"attention_mask": None, "position_ids": batch["input_ids"] % 64}, "position_ids jump"),
    ],
)
def test_other_calls_run_stocks_code_and_warn_once(changes, extra, reason):
    (stock, ours), batch = with_ours(tiny_stock(**changes)), ragged_batch()
    with pytest.warns(UserWarning, match=f"transformers' own forward pass, because .*{reason}"):
        output = ours(**batch | extra(batch))
    assert torch.equal(output.logits, stock(**batch | extra(batch)).logits)
    with fast_path_only():
        ours(**batch | extra(batch))


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(ids, mask).logits


def export(module, example):
    sizes = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    return torch.export.export(module, example, dynamic_shapes=(sizes, sizes)).module()


def vmap(module, example):
    return lambda ids, mask: torch.func.vmap(lambda own: module(own, mask))(ids[None])[0]


@pytest.mark.host
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("transform", [torch.jit.trace, export, vmap])
def test_tracing_bakes_in_no_batchs_packing(transform):
    example, other = (
        (batch["input_ids"], batch["attention_mask"]) for batch in (ragged_batch(), ragged_batch((3, 11, 7)))
    )
    expected, output = (transform(Logits(model.eval()), example)(*other) for model in with_ours(tiny_stock()))
    assert torch.equal(output, expected)


def test_training_after_a_first_call_under_inference_mode(backend):
    (stock, ours), batch = with_ours(tiny_stock()), ragged_batch()
    with torch.inference_mode():
        assert_same_output(ours(**batch).loss, stock(**batch).loss)
    assert_same_step(stock, ours, batch)


def test_inference_from_several_threads(backend):
    ours = with_ours(tiny_stock().eval())[1]
    batches = [ragged_batch((length, 3)) for length in (5, 20, 9, 33)]
    infer = torch.no_grad()(lambda batch: ours(**batch, output_hidden_states=True).logits)
    expected = list(map(infer, batches))
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(infer, batches), expected))
