"""A script changes `transformers` to `mlmfast` in its import lines, and nothing else."""

import abc
import importlib
import pickle
import re
import runpy

import pytest
import torch
import transformers

import mlmfast
from mlmfast.models.engine.plain import is_fast
from tests.helpers import corpora
from tests.helpers.support import (
    DEVICE,
    ROOT,
    SMALL_MODEL,
    assert_same_output,
    assert_same_step,
    downloading,
    fast_path_only,
    output_of,
    ragged_batch,
    tiny_config,
    tiny_stock,
    with_ours,
)


@pytest.mark.parametrize("name", ["masked_lm", "classification"])
def test_a_trainer_script_with_only_its_imports_changed(name, tmp_path, monkeypatch, launched):
    with downloading(SMALL_MODEL):
        transformers.AutoModel.from_pretrained(SMALL_MODEL)
    script = ROOT / "tests/scripts" / f"{name}.py"
    changed, count = re.subn(r"^from transformers\b", "from mlmfast", script.read_text(), flags=re.MULTILINE)
    (tmp_path / "changed.py").write_text(changed)
    monkeypatch.chdir(tmp_path)

    def losses_of(path):
        history = runpy.run_path(str(path))["trainer"].state.log_history
        return torch.tensor([line[key] for line in history for key in ("loss", "eval_loss") if key in line])

    with monkeypatch.context() as for_stock:
        for_stock.setenv("USE_HUB_KERNELS", "0")  # On a card it would download some.
        expected = losses_of(script)
    assert count == 2 and len(expected) == 4 + 1 and not launched
    with fast_path_only():
        assert_same_output(losses_of(tmp_path / "changed.py"), expected)
    assert launched["pack"] == 4 + 2


@pytest.mark.parametrize(
    "name",
    ["AutoTokenizer", "AutoConfig", "BertConfig", "Trainer", "set_seed", "PreTrainedModel", "BertPreTrainedModel"],
)
def test_what_makes_no_model_is_transformers_own(name):
    assert getattr(mlmfast, name) is getattr(transformers, name) and name in dir(mlmfast)


def test_each_way_to_make_a_model_gives_a_fast_one_of_stocks_class(tmp_path):
    from mlmfast.models.auto import AutoModel
    from mlmfast.models.bert.modeling_bert import BertModel

    from mlmfast import BertForMaskedLM, pipeline

    folder = corpora.checkpoint(tmp_path)
    models = [BertForMaskedLM(tiny_config()), BertForMaskedLM.from_pretrained(folder), BertModel(tiny_config())]
    models += [AutoModel.from_pretrained(folder), pipeline("fill-mask", folder, device="cpu").model]
    for model in models:
        assert is_fast(pickle.loads(pickle.dumps(model)))
        assert isinstance(model, getattr(transformers, type(model).__name__))
    assert isinstance(tiny_stock(), BertForMaskedLM) and isinstance(models[0], BertForMaskedLM)
    assert not isinstance(models[0], BertModel) and not is_fast(tiny_stock())


def test_a_users_own_classes_get_the_fast_encoder(tmp_path, launched):
    class Doubled(mlmfast.BertForMaskedLM, abc.ABC):
        def forward(self, **batch):
            return transformers.modeling_outputs.MaskedLMOutput(loss=2 * super().forward(**batch).loss)

    class Scorer(mlmfast.BertPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.bert = mlmfast.BertModel(config)
            self.post_init()

    stock, batch = tiny_stock().eval(), ragged_batch()
    stock.save_pretrained(tmp_path)
    doubled = Doubled.from_pretrained(tmp_path).to(DEVICE)
    assert isinstance(doubled, Doubled) and not isinstance(stock, Doubled)
    with fast_path_only():
        assert_same_output(doubled(**batch).loss, 2 * stock(**batch).loss)
        Scorer.from_pretrained(tmp_path).to(DEVICE).bert(batch["input_ids"])
    assert launched["pack"] == 2


def test_a_patch_through_our_names_reaches_transformers(monkeypatch):
    from mlmfast.models.bert import modeling_bert

    monkeypatch.setattr(modeling_bert, "eager_attention_forward", len)
    monkeypatch.setattr(mlmfast.BertForMaskedLM, "get_output_embeddings", len)
    assert transformers.models.bert.modeling_bert.eager_attention_forward is len
    assert transformers.BertForMaskedLM.get_output_embeddings is len
    monkeypatch.undo()
    assert "get_output_embeddings" in vars(transformers.BertForMaskedLM)
    assert_same_step(*with_ours(tiny_stock(attn_implementation="eager")), ragged_batch())


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("modeling_outputs", "MaskedLMOutput"),
        ("trainer_utils", "get_last_checkpoint"),
        ("utils", "logging"),
        ("utils.versions", "require_version"),
        ("data.data_collator", "DataCollatorMixin"),
        ("data", "DataCollatorWithPadding"),
        ("models", "bert"),
    ],
)
def test_modules_under_transformers(module, name):
    ours, theirs = (importlib.import_module(f"{package}.{module}") for package in ("mlmfast", "transformers"))
    found = getattr(__import__(ours.__name__, fromlist=[name]), name)
    assert found is getattr(theirs, name) or found.__name__ == f"mlmfast.{module}.{name}"


@pytest.mark.host
def test_modules_are_reached_as_attributes_with_no_import_of_their_own():
    script = """
import mlmfast as transformers
transformers.logging.set_verbosity_error()
print(transformers.models.roberta.modeling_roberta.RobertaLMHead.__module__, end=" ")
print(transformers.data.default_data_collator.__name__)
"""
    assert output_of("-c", script) == "transformers.models.roberta.modeling_roberta default_data_collator\n"


def test_a_name_that_neither_has():
    with pytest.raises(ImportError, match="cannot import name 'AutoTokeniser' from 'mlmfast'"):
        from mlmfast import AutoTokeniser  # noqa: F401
    with pytest.raises(ModuleNotFoundError, match=r"mlmfast\.modelling_outputs"):
        importlib.import_module("mlmfast.modelling_outputs")


@pytest.mark.host
def test_names_load_when_they_are_asked_for():
    script = "import sys, mlmfast; print('transformers' in sys.modules, 'torch' in sys.modules)"
    assert output_of("-c", script) == "False False\n"
    assert output_of("-m", "mlmfast", "--version") == f"mlmfast {mlmfast.__version__}\n"
