"""Buffers, modules and tensors that stock takes, and that the kernels would read differently."""

import pytest
import torch
import transformers
from torch import nn

from mlmfast import ops
from tests.helpers.patches import assert_stocks_step_with_one_warning
from tests.helpers.support import (
    DEVICE,
    assert_same_gradients,
    assert_same_output,
    assert_same_step,
    fast_path_only,
    integers,
    ragged_batch,
    tiny_stock,
    with_ours,
    without,
)


@pytest.mark.parametrize("name", ["position_ids", "token_type_ids"])
def test_an_edited_buffer_is_read(name):
    (stock, ours), batch = with_ours(tiny_stock()), without(ragged_batch(), "token_type_ids")
    assert_same_step(stock, ours, batch)
    for model in (stock, ours):
        getattr(model.bert.embeddings, name)[0, 3] = 1
    assert_stocks_step_with_one_warning(stock, ours, batch, f"the buffer {name} of its embeddings was edited")


class Around(nn.Module):
    def __init__(self, inner, change):
        super().__init__()
        self.inner, self.change = inner, change

    def forward(self, values):
        return self.change(self.inner(values))


@pytest.mark.parametrize(
    "path", ["bert.encoder.layer.0.output.dense", "bert.embeddings.word_embeddings", "cls.predictions.transform.dense"]
)
@pytest.mark.parametrize(
    "change",
    [lambda own: own + own.mean(-2, keepdim=True), lambda own: own + own[:, :1, :]],
    ids=["mixes rows", "needs a batch"],
)
def test_a_module_of_the_users_own_that_mixes_positions_gets_stocks_shapes(path, change):
    stock, batch = tiny_stock(), ragged_batch()
    stock.set_submodule(path, Around(stock.get_submodule(path), torch.tanh))
    assert_same_step(*with_ours(stock), batch)
    stock.get_submodule(path).change = change
    assert_stocks_step_with_one_warning(*with_ours(stock), batch, "its Around does not treat each position alone")


class Smoothing(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size = nn.Parameter(torch.full((), size, device=DEVICE))

    def forward(self, values):
        return values + self.size * values.roll(1, -2)


@pytest.mark.parametrize("size", [0.0, 1.0], ids=["as an adapter starts", "trained"])
def test_an_activation_of_the_users_own_that_mixes_positions(size):
    stock = tiny_stock()
    stock.bert.encoder.layer[0].intermediate.intermediate_act_fn = Smoothing(size)
    assert_stocks_step_with_one_warning(*with_ours(stock), ragged_batch(), "its Smoothing does not treat each position")


def lazily_negated(tensor):
    """The same values, whose memory holds their negatives."""
    return torch._neg_view(-tensor.detach())


@pytest.mark.parametrize("family", ["Bert", "Esm", "EuroBert"])
def test_lazily_negated_weights_and_inputs(backend, family):
    stock, ours = with_ours(tiny_stock(getattr(transformers, f"{family}ForMaskedLM"), num_hidden_layers=1))
    for module in ours.modules():
        for name, parameter in module.named_parameters(recurse=False):
            module._parameters[name] = nn.Parameter(lazily_negated(parameter))
    batch = ragged_batch((6, 3))
    negated = {name: lazily_negated(own) for name, own in batch.items()}
    with fast_path_only():
        assert_same_output(ours(**negated).loss, stock(**batch).loss)
        embeds = stock.get_input_embeddings()(batch["input_ids"])
        assert_same_output(ours(inputs_embeds=lazily_negated(embeds))[0], stock(inputs_embeds=embeds)[0])


@pytest.mark.host
def test_a_sparse_weight():
    (stock, ours), batch = with_ours(tiny_stock().cpu()), {name: own.cpu() for name, own in ragged_batch().items()}
    for dense in (ours.bert.encoder.layer[0].attention.self.key, ours.bert.encoder.layer[1].output.dense):
        dense.weight = nn.Parameter(dense.weight.detach().to_sparse(), requires_grad=False)
    with fast_path_only():
        assert_same_output(ours(**batch).loss, stock(**batch).loss)


@pytest.mark.parametrize(
    "gradient",
    [lazily_negated, lambda own: torch._efficientzerotensor(own.shape, device=own.device)],
    ids=["negated", "without memory"],
)
def test_gradients_that_are_not_plain_memory(backend, gradient):
    stock, ours = with_ours(tiny_stock(transformers.BertModel, num_hidden_layers=1))
    ids, upstream = ragged_batch((5, 5))["input_ids"], gradient(torch.randn(2, 5, 48, device=DEVICE))
    for model, given in ((ours, upstream), (stock, upstream.clone())):
        output = model(ids)
        torch.autograd.backward([output[0]], [given], retain_graph=True)
        output[1].sum().backward()
    assert_same_gradients(ours, stock)


def test_the_public_ops_read_lazily_negated_tensors():
    q, boundaries, labels = torch.randn(6, 2, 8, device=DEVICE), integers([0, 6]), integers([1, 0, 1, 1, 0, 0])

    def results(tensor):
        attended = ops.attention(q, tensor, tensor, boundaries, boundaries, 6, 6)
        return attended, ops.masked_linear_cross_entropy(q[:, 0], tensor[0], labels, tensor[1, :, 0])

    for found, expected in zip(results(lazily_negated(q)), results(q), strict=True):
        assert_same_output(found, expected)
