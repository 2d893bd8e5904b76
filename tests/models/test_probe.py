"""transformers' own code is judged by what it computes. An edit stands in for another release."""

import inspect
import sys
import textwrap
import threading

import pytest
import torch
import transformers
from transformers.models.bert import modeling_bert as bert
from transformers.models.deberta_v2 import modeling_deberta_v2 as deberta
from transformers.models.esm import modeling_esm as esm
from transformers.models.modernbert import modeling_modernbert as modernbert

import mlmfast
from mlmfast.models.compat import probe
from tests.helpers import corpora
from tests.helpers.heads import KINDS, labelled
from tests.helpers.patches import assert_stocks_step_with_one_warning
from tests.helpers.support import DEVICE, assert_same_output, assert_same_step, ragged_batch, tiny_stock, with_ours

pytestmark = pytest.mark.host


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Edits a class's `forward` as a release would: it is written in a file, and has its module's globals."""

    def edit(kind, old, new):
        source = textwrap.dedent(inspect.getsource(kind.forward))
        assert source.count(old) == 1
        path, names = tmp_path / f"{kind.__name__}.py", {}
        path.write_text(f"class {kind.__name__}:\n{textwrap.indent(source.replace(old, new), '    ')}")
        exec(compile(path.read_text(), path, "exec"), vars(sys.modules[kind.__module__]), names)
        monkeypatch.setattr(kind, "forward", names[kind.__name__].forward)

    return edit


def test_every_head_of_the_installed_release_passes():
    assert {probe.probe_obstacle(with_ours(tiny_stock(kind))[1], True) for kind in KINDS} == {None}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("hidden_states + input_tensor", "torch.add(input_tensor, hidden_states).contiguous()"),
        ("self.dense(hidden_states)", "hidden_states @ self.dense.weight.T + self.dense.bias"),
        ("return hidden_states", "result = hidden_states\n    logger.debug('done')\n    return result"),
    ],
    ids=["order", "product", "names"],
)
def test_a_harmless_edit_keeps_the_packed_path(release, old, new):
    (stock, ours), batch = with_ours(tiny_stock()), ragged_batch()
    ours(**batch)
    release(bert.BertOutput, old, new)
    assert_same_step(stock, ours, batch)


EDITS = {
    "a sum": (bert.BertForMaskedLM, bert.BertOutput, "+ input_tensor", "+ 1.001 * input_tensor", "differs"),
    "GELU's other formula": (
        bert.BertForMaskedLM,
        bert.BertIntermediate,
        "self.intermediate_act_fn(hidden_states)",
        "nn.functional.gelu(hidden_states, approximate='tanh')",
        "differs",
    ),
    "a gradient alone": (
        bert.BertForMaskedLM,
        bert.BertOutput,
        "+ input_tensor",
        "+ input_tensor.detach()",
        "gradient",
    ),
    "a new dropout": (
        esm.EsmForMaskedLM,
        esm.EsmEmbeddings,
        "return embeddings",
        "return self.dropout(embeddings)",
        "dropout",
    ),
    "a pooler": (bert.BertForSequenceClassification, bert.BertPooler, "[:, 0]", "[:, -1]", "differs"),
    "a window": (
        modernbert.ModernBertForMaskedLM,
        modernbert.ModernBertEncoderLayer,
        "attention_mask=attention_mask",
        "attention_mask=attention_mask[:, :, 12:13] | attention_mask",
        "differs",
    ),
    "padding alone": (
        deberta.DebertaV2ForMaskedLM,
        deberta.DebertaV2Embeddings,
        "embeddings * mask",
        "embeddings * (mask >= 0)",
        "differs",
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_the_arithmetic_runs_stocks_code_until_it_is_undone(release, edit, monkeypatch):
    kind, edited, old, new, reason = EDITS[edit]
    (stock, ours), batch = with_ours(tiny_stock(kind)), labelled(kind, ragged_batch())
    ours(**batch)
    release(edited, old, new)
    assert_stocks_step_with_one_warning(stock, ours, batch, f"{transformers.__version__} does not compute what")
    assert reason in probe.probe_obstacle(ours, True)
    monkeypatch.undo()
    assert_same_step(stock, ours, batch)


def test_a_release_that_renames_an_attribute_runs_stocks_code(release):
    release(bert.BertIntermediate, "self.intermediate_act_fn", "self.activation")
    stock = tiny_stock()
    for layer in stock.bert.encoder.layer:
        layer.intermediate.activation = layer.intermediate._modules.pop("intermediate_act_fn")
    assert_stocks_step_with_one_warning(*with_ours(stock), ragged_batch(), "not laid out as mlmfast knows")


def test_an_encoder_runs_stocks_code_under_such_a_release(release, tmp_path):
    model = corpora.checkpoint(tmp_path / "model")
    release(bert.BertOutput, "+ input_tensor", "+ 2 * input_tensor")
    batch = corpora.tokenizer()("ba be bi", return_tensors="pt")
    with pytest.warns(UserWarning, match="slower, because transformers .* does not compute what"):
        found = mlmfast.Encoder.from_pretrained(model).embed("ba be bi")
    assert_same_output(torch.from_numpy(found), transformers.AutoModel.from_pretrained(model)(**batch)[0].mean(1))


def test_it_runs_once_for_a_set_of_switches_and_leaves_no_trace(monkeypatch):
    with_ours(tiny_stock())[1](**ragged_batch())  # This notices that an earlier test's edit is undone.
    trials, difference = [], probe._difference
    monkeypatch.setattr(probe, "_answers", {})
    monkeypatch.setattr(probe, "_difference", lambda *args: trials.append(args) or difference(*args))
    models = [tiny_stock(), tiny_stock(hidden_size=24, num_hidden_layers=5), tiny_stock(hidden_act="relu")]
    batch, state = ragged_batch(), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(DEVICE.type, torch.bfloat16), torch.device("meta"):
        assert [probe.probe_obstacle(mlmfast.optimize(model), True) for model in models] == [None] * 3
    models[0](**batch)
    assert len(trials) == 2 and torch.equal(torch.get_rng_state(), state)


def test_a_config_may_hold_anything():
    stock, ours = with_ours(tiny_stock())
    ours.config.update({"class_weights": torch.ones(2, requires_grad=True) * 2, "lock": threading.Lock()})
    assert_same_step(stock, ours, ragged_batch())
