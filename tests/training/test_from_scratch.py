"""New models: their sizes, configs, tokenizers, first weights and recipes, and a later stage."""

import json
import unicodedata

import pytest
import torch
import transformers

import mlmfast
from mlmfast.cli.demo_run import paragraphs
from mlmfast.errors import UsageError
from mlmfast.models.loading.config_changes import changed_config
from mlmfast.settings import Optimizer, Size
from mlmfast.training import recipes
from mlmfast.training.new_models import config_of_size, untrained_model
from mlmfast.training.step import TrainingStep
from tests.helpers import corpora
from tests.helpers.corpora import command, metrics
from tests.helpers.support import fast_path_only, tiny_config

PORTUGUESE = "A ação do João é rápida.\nO avô e a avó têm pão, maçãs e açúcar.\n\n"
UNSEEN = [
    "Ação É",
    unicodedata.normalize("NFD", "avô"),
    "  two  spaces\tand\na line ",
    "می\u200cخواهم",
    "ﬁ ² 東京 🙂",
    "a , b .",
]


@pytest.fixture
def new(options):
    return options | {"model": None, "lr": None, "from_scratch": True, "size": "tiny", "steps": 2}


def recorded(folder):
    return json.loads((folder / "run.json").read_text())


def test_a_size_and_a_folder_of_text_are_enough(tmp_path, capsys):
    (tmp_path / "text").mkdir()
    for number, text in enumerate(paragraphs()[:12]):
        (tmp_path / f"text/{number}.txt").write_text(text)
    with fast_path_only():
        command(capsys, "train", from_scratch=True, size="tiny", data=tmp_path / "text", output=tmp_path / "out")
    fill = transformers.pipeline("fill-mask", str(tmp_path / "out"), device="cpu")
    assert type(fill.model) is transformers.ModernBertForMaskedLM and len(fill("The [MASK] statement")) == 5
    config, tokenizer = fill.model.config, fill.tokenizer
    assert (config.hidden_size, config.vocab_size, config.max_position_embeddings) == (128, len(tokenizer), 512)
    assert (config.pad_token_id, config.cls_token_id) == (tokenizer.pad_token_id, tokenizer.cls_token_id)
    assert tokenizer("the [MASK] of").input_ids == tokenizer("the[MASK] of").input_ids
    identity = recorded(tmp_path / "out")["identity"]
    assert [identity[f"--{name}"] for name in ("optimizer", "schedule", "betas")] == ["muon", "wsd", [0.9, 0.98]]


@pytest.mark.host
@pytest.mark.parametrize(("size", "millions"), [("tiny", 1), ("small", 8), ("base", 150), ("large", 396)])
def test_the_sizes(size, millions):
    with torch.device("meta"):
        model = transformers.ModernBertForMaskedLM(config_of_size(Size(size), 512))
    assert round(model.num_parameters() / 1e6) == millions


@pytest.mark.host
@pytest.mark.parametrize("from_a_size", [True, False])
def test_a_new_tokenizer_loses_nothing_even_beside_an_uncased_model(new, options, tmp_path, from_a_size):
    (tmp_path / "a.txt").write_text(PORTUGUESE * 30)
    mlmfast.train(**new | ({} if from_a_size else {"size": None, "model": options["model"]}), vocab_size=300)
    tokenizer = transformers.AutoTokenizer.from_pretrained(new["output"])
    for text in [PORTUGUESE, *UNSEEN]:
        assert tokenizer.decode(tokenizer(text).input_ids, skip_special_tokens=True) == text


@pytest.mark.host
def test_the_models_own_rules_can_be_asked_for(options, tmp_path):
    (tmp_path / "a.txt").write_text(PORTUGUESE * 30)
    mlmfast.train(**options, from_scratch=True, vocab_size=100, tokenizer_rules="model")
    assert transformers.AutoTokenizer.from_pretrained(options["output"]).tokenize("O João") == ["o", "joao"]


@pytest.mark.host
def test_a_new_tokenizer_is_for_one_kind_of_data(new, tmp_path):
    proteins, ids = corpora.fasta(tmp_path / "a.fasta", corpora.proteins()), tmp_path / "ids.jsonl"
    ids.write_text('{"input_ids": [1, 4]}')
    for data in ([proteins, new["data"]], [ids, new["data"]], [new["data"], ids]):
        with pytest.raises(UsageError, match="one new tokenizer cannot be for both"):
            mlmfast.train(**new | {"data": data})


@pytest.mark.host
def test_trained_layers_are_not_dropped_by_a_config(options, tmp_path):
    mlmfast.train(**options | {"steps": 1})
    with pytest.raises(UsageError, match="--config changes the number of layers"):
        mlmfast.train(options["output"], options["data"], tmp_path / "next", config={"num_hidden_layers": 1})


@pytest.mark.host
def test_a_later_stage_reaches_the_generator_too(new, tmp_path):
    mlmfast.train(**new, objective="rtd")
    later = {"objective": "rtd", "steps": 1, "max_length": 64, "config": {"global_rope_theta": 5000}}
    mlmfast.train(new["output"], new["data"], tmp_path / "next", **later)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "next/generator")
    assert (config.max_position_embeddings, config.rope_parameters["full_attention"]["rope_theta"]) == (64, 5000)


@pytest.mark.host
def test_a_new_modernberts_heads_attend_to_their_neighbours():
    config = changed_config(config_of_size(Size.SMALL, 64), {"num_hidden_layers": 3})
    stock = transformers.ModernBertForMaskedLM._from_config(config, attn_implementation="eager")
    stock.load_state_dict(untrained_model("new", transformers.AutoModelForMaskedLM, config).state_dict())
    for weights in stock(torch.randint(5, 16_000, (4, 48)), output_attentions=True).attentions:
        by_distance = torch.stack([weights.diagonal(distance, 2, 3).mean((0, 2)) for distance in range(-8, 9)], 1)
        assert (by_distance.argmax(1) - 8).tolist() == [1, -1, 2, -2] and by_distance.amax(1).min() > 0.3


@pytest.mark.host
def test_the_recipe_follows_the_width_and_the_norms_and_yields_to_options(new, options, tmp_path):
    def recipe(name, **changes):
        mlmfast.train(**new | {"output": tmp_path / name} | changes)
        return recipes.Recipe.from_options(recorded(tmp_path / name)["identity"])

    assert recipe("first") == recipes.from_scratch(128, True, 160, None)
    assert recipe("wide", config={"hidden_size": 256}).lr < recipe("again").lr
    assert recipe("last", size=None, model=options["model"]).lr < recipe("once more").lr
    given = {"lr": 1e-4, "optimizer": "muon", "betas": (0.5, 0.6), "schedule": "cosine", "warmup": 1}
    assert recipe("given", **given) == recipes.Recipe(**given)
    assert recipes.from_scratch(768, True, 512, None).optimizer is Optimizer.ADAMW


@pytest.mark.host
@pytest.mark.parametrize(("warmup", "steps"), [(None, 3), (0.2, 6)])
def test_only_the_default_warm_up_has_a_limit(new, monkeypatch, warmup, steps):
    monkeypatch.setattr(recipes, "MOST_WARMUP_FROM_SCRATCH", 3)
    mlmfast.train(**new | {"steps": 30, "log_every": 1}, warmup=warmup, config={"num_hidden_layers": 1})
    rates = [rate for _, rate in metrics(new["output"], "lr")]
    assert rates.index(max(rates)) + 1 == steps


@pytest.mark.host
def test_the_shares_of_the_masking_can_be_set(options, held_out, capsys, monkeypatch):
    seen, take = [], TrainingStep.__call__

    def noting(step, parts):
        inputs, _ = step.loss.prepare(parts[0], 0)
        seen.extend(inputs["texts"].input_ids[inputs["reads"].labels != -100].tolist())
        return take(step, parts)

    monkeypatch.setattr(TrainingStep, "__call__", noting)
    masking = {"mask_rate": 0.3, "mask_shares": "100,0,0", "max_length": 32}
    (options["output"].parent / "a.txt").write_text("nu no ni ne na .\n" * 60)
    ended = mlmfast.train(**options | masking, eval_data=held_out)
    assert set(seen) == {corpora.tokenizer().mask_token_id}
    scores = command(capsys, "evaluate", model=options["output"], data=held_out, json=True, **masking)
    assert json.loads(scores)["loss"] == pytest.approx(ended["loss"])


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        (transformers.ModernBertForMaskedLM, "global_rope_theta"),
        (transformers.ModernBertForMaskedLM, "rope_parameters.sliding_attention.rope_theta"),
        (transformers.EuroBertForMaskedLM, "rope_theta"),
        (transformers.NomicBertForMaskedLM, "rope_theta"),
        (transformers.EsmForMaskedLM, "rope_theta"),
    ],
)
@pytest.mark.host
def test_a_later_stage_is_longer_with_another_rotary_base_and_its_config_says_so(options, tmp_path, kind, key):
    options |= {"model": corpora.checkpoint(tmp_path / "first", kind), "steps": 1, "max_length": 128}
    mlmfast.train(**options, config=[f"{key}=50"])
    mlmfast.train(**options | {"output": tmp_path / "plain"})
    assert metrics(options["output"]) != metrics(tmp_path / "plain")
    saved = transformers.AutoModelForMaskedLM.from_pretrained(options["output"])
    assert saved.config.max_position_embeddings == 128 and '"rope_theta": 50' in saved.config.to_json_string()
    from_config = dict(transformers.AutoModelForMaskedLM.from_config(saved.config).named_buffers())
    torch.testing.assert_close(dict(saved.named_buffers()), from_config)


@pytest.mark.host
def test_what_a_config_derives_follows_a_change():
    config = changed_config(config_of_size(Size.TINY, 64), {"num_hidden_layers": 5, "global_attn_every_n_layers": 2})
    assert [kind == "full_attention" for kind in config.layer_types] == [True, False, True, False, True]
    assert changed_config(tiny_config(transformers.DistilBertForMaskedLM), {"num_hidden_layers": 5}).n_layers == 5
    config = changed_config(transformers.EuroBertConfig(), {"num_attention_heads": 6})
    assert (config.head_dim, config.num_key_value_heads) == (128, 6)


@pytest.mark.host
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": "num_hiden_layers=2"}, "which is no setting of modernbert; write num_hidden_layers"),
        ({"config": "rope_theta=5"}, "write global_rope_theta or local_rope_theta"),
        ({"config": "hidden_size"}, "--config is 'hidden_size', but must be KEY=VALUE"),
        ({"config": "hidden_size=wide"}, "--config sets hidden_size to 'wide', but it must be a number"),
        ({"config": "num_hidden_layers=0"}, "but it must be above 0"),
        ({"config": "hidden_size=64.5"}, "--config does not give a valid modernbert"),
        ({"config": "num_attention_heads=3"}, "is not a multiple of the number of attention heads"),
        ({"config": "vocab_size=500"}, "give --vocab-size"),
        ({"config": "pad_token_id=7"}, "--config sets pad_token_id, which the new tokenizer decides"),
        ({"config": "hidden_size=66"}, "--size tiny: its config gives heads of size 33"),
        ({"config": "attention_dropout=2"}, "but it must be from 0 to below 1"),
        ({"config": "return_dict=false"}, "which is no setting of modernbert"),
        ({"config": ["rope_parameters=null", "global_rope_theta=5"]}, "which is no setting of modernbert"),
        ({"size": "huge"}, "'huge' is not one of 'tiny', 'small', 'base', 'large'"),
        ({"size": None}, "give --model, or for a new one --from-scratch and a --size: tiny, small, base, large"),
        ({"from_scratch": None}, "--size makes a new model, which needs --from-scratch"),
        ({"model": "any"}, "give --model or --size, not both"),
        ({"tokenizer_rules": "model"}, "needs a --model to take them from"),
        ({"betas": "0.9,1"}, "--betas is 0.9,1, but must be two numbers from 0 to below 1"),
        ({"mask_shares": "80,10"}, "--mask-shares is 80,10, but must be the three shares"),
        ({"schedule": "linear", "decay": 0.5}, "--decay is for --schedule wsd"),
        ({"generator": "any"}, "--generator is for --objective rtd"),
    ],
)
def test_a_wrong_key_or_size_gets_one_line(new, capsys, changes, message):
    assert message in command(capsys, "train", code=2, **new | changes)
    assert not new["output"].exists()
