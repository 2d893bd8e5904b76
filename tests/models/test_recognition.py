"""The packed path skips no code that is patched. Under a patch, stock's runs, with one warning."""

import sys

import pytest
import torch
import transformers
from torch import nn
from transformers.loss import loss_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.bert import modeling_bert as bert
from transformers.models.modernbert import modeling_modernbert as modernbert

import mlmfast
from mlmfast.models.compat import recognition
from mlmfast.models.compat.stock_path import modules_in_encoder
from tests.helpers.heads import labelled
from tests.helpers.patches import assert_stocks_step_with_one_warning, halved
from tests.helpers.support import FAMILIES, assert_same_step, ragged_batch, tiny_stock, with_ours

pytestmark = pytest.mark.host


@pytest.mark.parametrize("family", FAMILIES)
def test_a_patch_on_any_class_in_an_encoder_is_noticed_until_it_is_undone(family, monkeypatch):
    kind = getattr(transformers, f"{family}ForMaskedLM")
    stock, batch = tiny_stock(kind), labelled(kind, ragged_batch())
    classes = {type(module) for module in modules_in_encoder(stock.base_model)} - {nn.ModuleList}
    for patched in sorted(classes, key=str):
        stock, ours = with_ours(stock)
        ours(**batch)
        with monkeypatch.context() as patches:
            patches.setattr(patched, "forward", halved(patched.forward))
            assert_stocks_step_with_one_warning(stock, ours, batch, "forward is patched")
    assert len(classes) > 6
    assert_same_step(stock, ours, batch)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("kind", "owner", "name"),
    [
        (bert.BertForMaskedLM, bert.BertIntermediate, "forward"),
        (bert.BertForMaskedLM, bert.BertLayer, "feed_forward_chunk"),
        (bert.BertForMaskedLM, bert.BertLayer, "__call__"),
        (bert.BertForMaskedLM, bert.BertModel, "forward"),
        (bert.BertForMaskedLM, bert.BertForMaskedLM, "forward"),
        (bert.BertForMaskedLM, bert.BertPredictionHeadTransform, "forward"),
        (bert.BertForMaskedLM, bert, "eager_attention_forward"),
        (bert.BertForMaskedLM, bert, "apply_chunking_to_forward"),
        (bert.BertForMaskedLM, nn.CrossEntropyLoss, "forward"),
        (bert.BertForMaskedLM, nn.functional, "layer_norm"),
        (bert.BertForTokenClassification, bert.BertForTokenClassification, "forward"),
        (bert.BertForSequenceClassification, bert.BertSelfOutput, "forward"),
        (modernbert.ModernBertForMaskedLM, modernbert, "apply_rotary_pos_emb"),
        (modernbert.ModernBertForMaskedLM, loss_utils, "fixed_cross_entropy"),
    ],
    ids=lambda value: getattr(value, "__name__", value).rpartition(".")[2],
)
def test_a_patch_on_whatever_a_forward_calls(kind, owner, name, when, monkeypatch):
    stock, batch = tiny_stock(kind, attn_implementation="eager"), labelled(kind, ragged_batch())
    if when == "before":
        monkeypatch.setattr(owner, name, halved(getattr(owner, name)))
    stock, ours = with_ours(stock)
    if when == "after":
        ours(**batch)
        monkeypatch.setattr(owner, name, halved(getattr(owner, name)))
    assert_stocks_step_with_one_warning(stock, ours, batch, f"{name} is patched")


@pytest.mark.parametrize("where", ["instance", "its class"])
@pytest.mark.parametrize(
    ("path", "name"),
    [("encoder.layer.1", "feed_forward_chunk"), ("encoder.layer.0.intermediate", "forward"), ("encoder", "forward")],
)
def test_a_patch_through_an_instance(path, name, where, monkeypatch):
    models = with_ours(tiny_stock())
    modules = [model.bert.get_submodule(path) for model in models]
    owners = modules if where == "instance" else {type(module) for module in modules}
    for owner, function in [(owner, getattr(owner, name)) for owner in owners]:
        monkeypatch.setattr(owner, name, halved(function))
    assert_stocks_step_with_one_warning(*models, ragged_batch(), "transformers' own forward pass")


def test_another_function_in_an_activation_is_called():
    stock = tiny_stock()
    stock.bert.encoder.layer[0].intermediate.intermediate_act_fn.act = torch.tanh
    assert_same_step(*with_ours(stock), ragged_batch())


def test_another_attention_under_a_known_name(monkeypatch):
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", halved(ALL_ATTENTION_FUNCTIONS["sdpa"]))
    assert_stocks_step_with_one_warning(*with_ours(tiny_stock()), ragged_batch(), "the attention 'sdpa'")


def test_a_release_without_a_class_that_a_family_names_runs_as_before(monkeypatch):
    stock, batch = tiny_stock(transformers.EuroBertForMaskedLM), ragged_batch()
    monkeypatch.delitem(sys.modules, "mlmfast.models.families.eurobert", raising=False)
    monkeypatch.delattr(sys.modules[type(stock).__module__], "EuroBertMLP")
    mlmfast.models.swap._fast_class.cache_clear()
    with pytest.warns(UserWarning, match="has other classes than mlmfast knows.*EuroBertMLP.*runs as before"):
        stock, ours = with_ours(stock)
    assert torch.equal(ours(**batch).logits, stock(**batch).logits)


def test_code_is_read_once_and_not_at_each_call(monkeypatch):
    ours, batch = with_ours(tiny_stock())[1], ragged_batch()
    ours(**batch)
    monkeypatch.setattr(recognition, "Inspection", None)
    assert ours(**batch).loss > 0
