"""transformers downloads kernels for a model that is on a card. None is fetched for a model of ours."""

import copy
import pickle
from functools import partial

import peft
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from transformers.integrations import hub_kernels

import mlmfast
from mlmfast.cli import demo_run as demo
from mlmfast.models.engine.submodules import ACTIVATIONS, activation_name
from tests.helpers import corpora
from tests.helpers.support import DEVICE, FAMILIES, assert_same_step, fast_path_only, ragged_batch, tiny_stock, without

FETCHES_BY_DEFAULT = transformers.utils.is_kernels_available() and hasattr(
    transformers.PreTrainedModel, "reset_kernels"
)
fetching = pytest.mark.skipif(not FETCHES_BY_DEFAULT, reason="this release of transformers fetches nothing by default")


class Downloaded(torch.nn.Module):
    def forward(self, values, *others, **options):
        raise AssertionError("a kernel from the hub ran")


class Hub:
    """A local mock of the download. Without a card, transformers is told of one once `use_card` has been called."""

    def __init__(self, patches):
        self.fetched, self._patches = [], patches
        if FETCHES_BY_DEFAULT:
            patches.setattr("kernels._internals.layer.layer._get_layer_memoize", self._fetch)

    def _fetch(self, repository, kind):
        self.fetched.append(kind.kernel_layer_name)
        return Downloaded

    def use_card(self):
        if FETCHES_BY_DEFAULT and DEVICE.type == "cpu":
            self._patches.setattr(hub_kernels, "get_device_type", lambda device: "cuda")
            self._patches.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))

    def change_modes_on_card(self, model):
        self.use_card()
        return model.to(DEVICE).train().eval().train()


@pytest.fixture
def hub(monkeypatch):
    return Hub(monkeypatch)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return corpora.checkpoint(tmp_path_factory.mktemp("bert"))


def assert_our_activations_run(model):
    activations = [module for module in model.modules() if type(module) in ACTIVATIONS]
    assert activations and all(map(activation_name, activations))


@fetching
@pytest.mark.parametrize("family", FAMILIES)
def test_optimize_takes_out_the_kernels_that_a_model_was_given(family, hub):
    stock = tiny_stock(getattr(transformers, f"{family}ForMaskedLM"))
    kernelized = copy.deepcopy(stock)
    hub.use_card()
    kernelized.set_use_kernels(True)
    assert hub.fetched
    hub.fetched.clear()
    ours = hub.change_modes_on_card(mlmfast.optimize(copy.deepcopy(kernelized)))
    batch = without(ragged_batch(), "token_type_ids")
    assert_same_step(stock, ours, batch)
    with pytest.warns(UserWarning, match="own forward pass"):  # Stock's code calls the functions that we skip.
        ours.set_attn_implementation("eager")
        ours(**batch, output_attentions=True)
    assert not hub.fetched
    with pytest.raises(AssertionError, match="a kernel from the hub ran"):  # The stock model has kept its own.
        kernelized(**batch)


class Subclass(mlmfast.BertForMaskedLM):
    pass


class Around(transformers.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.bert = mlmfast.BertModel(config)
        self.post_init()


def loaded(folder):
    return mlmfast.AutoModelForMaskedLM.from_pretrained(folder)


WAYS = {
    "Auto class": loaded,
    "model class": mlmfast.BertForMaskedLM.from_pretrained,
    "subclass": Subclass.from_pretrained,
    "optimize": lambda folder: mlmfast.optimize(transformers.AutoModel.from_pretrained(folder)),
    "a model around ours": lambda folder: mlmfast.optimize(Around.from_pretrained(folder)),
    "from_config": lambda folder: mlmfast.AutoModel.from_config(transformers.AutoConfig.from_pretrained(folder)),
    "PEFT": lambda folder: peft.get_peft_model(loaded(folder), peft.LoraConfig()),
    "optimize of PEFT": lambda folder: mlmfast.optimize(
        peft.get_peft_model(transformers.AutoModel.from_pretrained(folder), peft.LoraConfig())
    ),
    "sentence-transformers": lambda folder: mlmfast.optimize(SentenceTransformer(folder, device="cpu")),
    "pipeline": lambda folder: mlmfast.pipeline("fill-mask", folder, device="cpu").model,
    "copy": lambda folder: copy.deepcopy(loaded(folder)),
    "pickle": lambda folder: pickle.loads(pickle.dumps(loaded(folder))),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_change_of_mode_fetches_nothing(way, bert, hub):
    assert_our_activations_run(hub.change_modes_on_card(WAYS[way](bert)))
    assert not hub.fetched


@pytest.mark.parametrize(
    "load",
    [
        mlmfast.AutoModelForMaskedLM.from_pretrained,
        partial(mlmfast.AutoModel.from_pretrained, use_kernels=True),
        mlmfast.BertForMaskedLM.from_pretrained,
        Subclass.from_pretrained,
        lambda folder, **options: mlmfast.pipeline("fill-mask", folder, **options).model,
    ],
    ids=["Auto class", "use_kernels", "model class", "subclass", "pipeline"],
)
def test_loading_onto_a_card_fetches_nothing(load, bert, hub):
    hub.use_card()
    assert_our_activations_run(load(bert, device_map=str(DEVICE)))
    assert not hub.fetched


def test_loading_an_adapter_onto_a_card_fetches_nothing(bert, hub, tmp_path):
    peft.get_peft_model(loaded(bert), peft.LoraConfig()).save_pretrained(tmp_path)
    hub.use_card()
    assert_our_activations_run(mlmfast.AutoModelForMaskedLM.from_pretrained(tmp_path, device_map=str(DEVICE)))
    assert mlmfast.Encoder.from_pretrained(tmp_path).embed("ba").shape[-1] == 48
    assert not hub.fetched


def test_the_commands_fetch_nothing(bert, hub, tmp_path, monkeypatch):
    hub.use_card()
    text, rows = corpora.corpus(tmp_path / "a.txt", 3), [{"text": "ba", "label": "a"}, {"text": "be", "label": "b"}]
    mlmfast.train(
        bert, text, tmp_path / "trained", eval_data=corpora.other_corpus(tmp_path, 2), steps=1, batch_tokens=64
    )
    mlmfast.finetune(bert, rows, tmp_path / "tuned", task="classify", eval_data=corpora.unseen(rows), steps=1)
    assert len(mlmfast.predict(tmp_path / "tuned", rows)) == 2
    monkeypatch.setattr(demo, "MODEL", bert)
    hub.change_modes_on_card(demo.pretrained()[0])
    assert not hub.fetched


@fetching
def test_stock_models_and_other_families_keep_their_kernels(bert, hub, tmp_path):
    loaded(bert)
    hub.change_modes_on_card(transformers.AutoModel.from_pretrained(bert))
    assert set(hub.fetched) == {"GeLU"}
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": 9}
    transformers.GPT2Model(transformers.GPT2Config(**sizes)).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="no supported encoder"):
        assert mlmfast.AutoModel.from_pretrained(tmp_path, device_map=str(DEVICE)).use_kernels
    assert "NewGELU" in hub.fetched


def test_a_users_own_activation_stays(bert):
    model = transformers.AutoModel.from_pretrained(bert)
    activation = model.encoder.layer[0].intermediate.intermediate_act_fn
    activation.forward = torch.tanh
    mlmfast.optimize(model).train()
    assert activation.forward is torch.tanh


@fetching
def test_a_kernel_behind_accelerates_hook_is_taken_out(bert, hub):
    from accelerate.hooks import ModelHook, add_hook_to_module

    model = transformers.AutoModel.from_pretrained(bert)
    activation = add_hook_to_module(model.encoder.layer[0].intermediate.intermediate_act_fn, ModelHook())
    mlmfast.optimize(hub.change_modes_on_card(model))
    assert hub.fetched and activation(torch.zeros(1)) == 0


@fetching
def test_kernels_that_come_in_later_run_with_a_warning(bert, hub, monkeypatch):
    monkeypatch.setattr(Downloaded, "forward", lambda self, values: torch.nn.functional.gelu(values))
    model, ids = hub.change_modes_on_card(Around.from_pretrained(bert)), torch.tensor([[2, 9, 3]], device=DEVICE)
    with pytest.warns(UserWarning, match="GELUActivation runs a kernel from the hub in place of ours"):
        model.bert(ids)
    mlmfast.optimize(model)
    with fast_path_only():
        copy.deepcopy(model).bert(ids)


@fetching
def test_a_users_kernel_config_is_left_alone(hub):
    model = tiny_stock()
    hub.use_card()
    model.set_use_kernels(True, transformers.KernelConfig({"GeLU": {"cuda": "somebody/activation:Gelu"}}))
    assert mlmfast.optimize(model).use_kernels
    assert activation_name(model.bert.encoder.layer[0].intermediate.intermediate_act_fn) is None
