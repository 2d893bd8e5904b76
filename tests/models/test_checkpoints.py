"""Loading gives the checkpoint's own model, head and settings, or refuses it by name."""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from huggingface_hub.errors import StrictDataclassFieldValidationError
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import mlmfast
from mlmfast import Encoder
from mlmfast.errors import UsageError
from mlmfast.models.loading import checkpoints, weights
from mlmfast.training.step import TrainingStep
from tests.helpers import corpora
from tests.helpers.corpora import command, edit
from tests.helpers.heads import KINDS
from tests.helpers.support import needs_gte, tiny_config, tiny_stock

pytestmark = pytest.mark.host
TEXTS = ["ba be bi .", "ka", "ko ku , la"]
ROWS = [{"text": text, "label": label} for text in TEXTS for label in "ab"]


def with_weights(model, *names):
    path = Path(model, "model.safetensors")
    save_file(load_file(path) | {name: torch.ones(3, 4) for name in names}, path, {"format": "pt"})
    return model


def assert_refused_everywhere(model, folder, message):
    for use in (
        lambda: Encoder.from_pretrained(model),
        lambda: mlmfast.train(model, corpora.corpus(folder / "corpus.txt"), folder / "out", steps=1),
        lambda: mlmfast.finetune(model, ROWS, folder / "out", task="classify", steps=1),
    ):
        with pytest.raises(UsageError, match=message):
            use()
    assert not list(folder.glob("out/*.safetensors"))


@pytest.mark.parametrize(
    ("name", "meaning"),
    [
        ("bert.encoder.layer.0.attention.self.distance_embedding.weight", "holds relative positions"),
        ("bert.encoder.layer.2.output.dense.weight", "belongs to a layer"),
        ("linear.weight", "is a projection of each token, as ColBERT has"),
        ("mlp.dense.weight", "belongs to code of its own"),
    ],
)
def test_a_weight_that_would_go_unread(tmp_path, name, meaning):
    model = with_weights(corpora.checkpoint(tmp_path / "model"), name)
    assert_refused_everywhere(model, tmp_path, f"its weight {name} {meaning}")


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("Bert", ["bert.embeddings.position_ids", "cls.seq_relationship.weight", "qa_outputs.weight"]),
        ("DebertaV2", ["deberta.embeddings.position_embeddings.weight", "mask_predictions.dense.weight"]),
        ("Esm", ["esm.embeddings.position_embeddings.weight"]),
    ],
)
def test_what_published_checkpoints_leave_unread_is_allowed(tmp_path, family, names):
    model = corpora.checkpoint(tmp_path, getattr(transformers, f"{family}ForMaskedLM"))
    expected = Encoder.from_pretrained(model).embed(TEXTS)
    assert np.array_equal(Encoder.from_pretrained(with_weights(model, *names)).embed(TEXTS), expected)


def test_every_head_of_every_family_is_known_by_its_weights():
    for kind in (kind for kind in KINDS if "For" in kind.__name__):
        with torch.device("meta"):
            names = {key.partition(".")[0] for key in kind(tiny_config(kind)).state_dict()}
        assert names <= {kind.base_model_prefix, *weights.PRE_TRAINING_HEADS, *weights.TASK_HEADS}


def test_a_classifier_with_one_more_layer_gives_no_answers(tmp_path):
    model = corpora.checkpoint(tmp_path, transformers.BertForSequenceClassification)
    with pytest.raises(UsageError, match=r"its weight pre_classifier.weight belongs to code of its own"):
        mlmfast.predict(with_weights(model, "pre_classifier.weight"), ROWS)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("Bert", {"position_embedding_type": "relative_key"}, "its position_embedding_type is 'relative_key'"),
        ("Roberta", {"position_embedding_type": "rotary"}, "its position_embedding_type is 'rotary'"),
        ("NomicBert", {"rotary_scaling_factor": 2}, "its rotary_scaling_factor is 2, which only the checkpoint's own"),
        ("NomicBert", {"rotary_emb_base": 10_000}, "its rotary_emb_base is 10000"),
        ("NomicBert", {"prenorm": True}, "its prenorm is True"),
        pytest.param("Gte", {"logn_attention_scale": True}, "its logn_attention_scale is True", marks=needs_gte),
        ("Bert", {"attn_implementation": "someone/kernel"}, "someone/kernel, which is code from the hub"),
    ],
    ids=str,
)
def test_a_setting_that_would_go_unread(tmp_path, family, changes, message):
    model = corpora.checkpoint(tmp_path / "model", getattr(transformers, f"{family}ForMaskedLM"))
    edit(Path(model, "config.json"), **changes)
    assert_refused_everywhere(model, tmp_path, message)


def test_a_family_that_transformers_has_taken_in_keeps_its_old_keys(tmp_path):
    model = corpora.checkpoint(tmp_path, transformers.NomicBertForMaskedLM)
    expected = Encoder.from_pretrained(model).embed(TEXTS)
    old = {"rotary_emb_base": 1000, "rotary_emb_fraction": 1.0, "rotary_scaling_factor": None, "prenorm": False}
    edit(tmp_path / "config.json", auto_map={"AutoModel": "own.NomicBertModel"}, activation_function="swiglu", **old)
    assert np.array_equal(Encoder.from_pretrained(model).embed(TEXTS), expected)


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}),
        ("config.json", {"auto_map": {"AutoConfig": "own.Config"}, "model_type": "unheard-of"}),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}),
    ],
    ids=["model", "family", "tokenizer"],
)
def test_a_checkpoints_code_is_neither_run_nor_offered(tmp_path, monkeypatch, file, changes):
    model = Path(corpora.checkpoint(tmp_path / "model"))
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit(model / file, **changes)
    monkeypatch.setattr("builtins.input", lambda prompt: pytest.fail("it asked"))
    assert_refused_everywhere(model, tmp_path, f"the auto_map of its {file} names code of its own")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("is_published", [False, True])
def test_a_mistyped_key_under_from_scratch(tmp_path, is_published):
    sizes = {"model_type": "bert", "hidden_size": 16, "num_attention_heads": 1, "intermediate_size": 16}
    sizes |= {"architectures": ["BertForMaskedLM"], "pooler_fc_size": 7, "of_old": 1} if is_published else {}
    options = {"from_scratch": True, "vocab_size": 90, "steps": 1, "data": corpora.corpus(tmp_path / "corpus.txt")}
    (config := tmp_path / "model/config.json").parent.mkdir()
    config.write_text(json.dumps(sizes | {"num_layers": 1}))
    with pytest.raises(UsageError, match="sets num_layers, which bert never reads; write num_hidden_layers"):
        mlmfast.train(config.parent, output=tmp_path / "out", **options)
    config.write_text(json.dumps(sizes | {"num_hidden_layers": 1}))
    assert mlmfast.train(config.parent, output=tmp_path / "out", **options)["step"] == 1


def test_a_setfit_head_is_named_and_its_encoder_still_embeds(tmp_path):
    stock = SentenceTransformer(corpora.checkpoint(tmp_path / "source", transformers.BertModel))
    stock.save(model := str(tmp_path / "model"), create_model_card=False)
    Path(model, "model_head.pkl").write_bytes(b"")
    encoder = Encoder.from_pretrained(model)
    np.testing.assert_allclose(encoder.embed(TEXTS), stock.encode(TEXTS), atol=2e-5)
    for use in (
        lambda: encoder.predict(TEXTS),
        lambda: mlmfast.predict(model, ROWS),
        lambda: mlmfast.finetune(model, ROWS, tmp_path / "out", task="classify"),
    ):
        with pytest.raises(UsageError, match=r"its head is SetFit's model_head.pkl"):
            use()


@pytest.mark.parametrize("head", ["Sequence", "Token"])
@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert"])
@pytest.mark.parametrize("architectures", [["BertForOwnClassification"], None])
def test_a_head_that_was_saved_under_another_name(tmp_path, family, head, architectures):
    model = corpora.checkpoint(tmp_path, getattr(transformers, f"{family}For{head}Classification"), num_labels=3)
    expected = Encoder.from_pretrained(model).predict(TEXTS)
    edit(tmp_path / "config.json", architectures=architectures)
    assert Encoder.from_pretrained(model).predict(TEXTS) == expected


def test_weights_that_fit_two_heads_need_a_word_from_the_config(tmp_path):
    model = corpora.checkpoint(tmp_path, transformers.ModernBertForTokenClassification)
    edit(tmp_path / "config.json", architectures=["Own"])
    with pytest.raises(UsageError, match="do not tell a head for texts from one for tokens"):
        Encoder.from_pretrained(model)
    edit(tmp_path / "config.json", id2label={0: "O", 1: "B-X"})
    assert "entities" in Encoder.from_pretrained(model).predict("ba")[0]

    model = corpora.checkpoint(tmp_path, transformers.RobertaForTokenClassification)  # as one Linear on the first token
    edit(tmp_path / "config.json", architectures=["Own"], problem_type="single_label_classification")
    with pytest.raises(UsageError, match="do not tell a head for texts from one for tokens"):
        Encoder.from_pretrained(model)


@pytest.mark.parametrize("names", [(0, 1), ("same", "same")], ids=str)
def test_whatever_the_labels_are_called(tmp_path, capsys, names):
    labels = {"id2label": dict(enumerate(names)), "label2id": {name: at for at, name in enumerate(names)}}
    try:
        model = corpora.checkpoint(tmp_path / "model", transformers.BertForSequenceClassification, **labels)
    except StrictDataclassFieldValidationError:
        pytest.skip("this release of transformers refuses labels that are numbers")
    expected = transformers.pipeline("text-classification", model)(TEXTS)
    for answer, wanted in zip(mlmfast.predict(model, ROWS[::2], precision="fp32"), expected, strict=True):
        assert (answer["label"], answer["score"]) == (str(wanted["label"]), pytest.approx(wanted["score"], abs=1e-5))

    tagger = corpora.checkpoint(tmp_path / "tagger", transformers.BertForTokenClassification, **labels)
    rows = [{"tokens": ["ba", "be"], "tags": [1, 0]}] * 2
    assert set(mlmfast.predict(tagger, rows)[0]["tags"]) <= set(map(str, names))
    assert mlmfast.finetune(tagger, rows, tmp_path / "out", task="tag", steps=1)["step"] == 1


@pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|tie_word_embeddings)")
@pytest.mark.parametrize("way", ["whole table", "a copy", "new rows alone"])
def test_an_adapter_with_added_tokens(tmp_path, way):
    base, tokenizer = corpora.checkpoint(tmp_path / "base", transformers.BertModel), corpora.tokenizer()
    tokenizer.add_tokens(["<new>"])
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    stock.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    options = {"a copy": {"modules_to_save": ["word_embeddings"]}, "new rows alone": {"trainable_token_indices": [49]}}
    stock = peft.get_peft_model(stock, peft.LoraConfig(task_type="SEQ_CLS", **options.get(way, {}))).eval()
    for parameter in (own for own in stock.parameters() if own.requires_grad):
        parameter.data += 0.2 * torch.randn_like(parameter)
    stock.save_pretrained(tmp_path / "adapter", save_embedding_layers=way == "whole table")
    tokenizer.save_pretrained(tmp_path / "adapter")
    expected = stock(**tokenizer("ba <new> be", return_tensors="pt")).logits.softmax(1).max().item()
    assert Encoder.from_pretrained(tmp_path / "adapter").predict("ba <new> be")[0]["score"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("names", "relevant"),
    [(("LABEL_0", "LABEL_1"), 1), (("no", "yes"), 1), (("relevant", "Not relevant"), 0), (("Match", "mismatch"), 0)],
    ids=str,
)
def test_a_reranker_with_two_outputs_scores_its_relevant_class(tmp_path, names, relevant):
    model = corpora.checkpoint(tmp_path, transformers.BertForSequenceClassification, id2label=dict(enumerate(names)))
    expected = CrossEncoder(model).predict([("ba", text) for text in TEXTS], apply_softmax=True)[:, relevant]
    ranked = Encoder.from_pretrained(model).rerank("ba", TEXTS)
    assert [own.index for own in ranked] == np.argsort(-expected).tolist()
    assert [own.score for own in ranked] == pytest.approx(sorted(expected, reverse=True), abs=1e-5)


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_a_reranker_whose_head_is_pooling_and_dense_modules(tmp_path, capsys, pooling):
    encoder = modules.Transformer(corpora.checkpoint(tmp_path / "source", transformers.ModernBertModel))
    score = modules.Dense(16, 1, activation_function=None, module_output_name="scores")
    stock = CrossEncoder(
        modules=[encoder, modules.Pooling(48, pooling), modules.Dense(48, 16), modules.LayerNorm(16), score]
    )
    stock.save(model := str(tmp_path / "model"), create_model_card=False)
    expected = sorted(stock.predict([("ba", text) for text in TEXTS]), reverse=True)
    assert [own.score for own in Encoder.from_pretrained(model).rerank("ba", TEXTS)] == pytest.approx(
        expected, abs=1e-5
    )
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    lines = command(capsys, "rerank", model=model, query="ba", input=tmp_path / "texts.txt", precision="fp32")
    assert [json.loads(line)["score"] for line in lines.splitlines()] == pytest.approx(expected, abs=1e-5)


def test_a_trained_length_is_the_default_afterwards(tmp_path):
    model = corpora.checkpoint(tmp_path / "model", transformers.DebertaV2ForMaskedLM, max_position_embeddings=16)
    mlmfast.train(model, corpora.corpus(tmp_path / "corpus.txt"), tmp_path / "adapted", max_length=40, steps=1)
    mlmfast.finetune(tmp_path / "adapted", ROWS, tmp_path / "tuned", task="classify", steps=1)
    mlmfast.finetune(model, ROWS, tmp_path / "longer", task="classify", max_length=50, steps=1)
    lengths = [
        Encoder.from_pretrained(tmp_path / name)._framer.max_length for name in ("model", "adapted", "tuned", "longer")
    ]
    assert lengths == [16, 40, 40, 50]


@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification", "MaskedLM"])
def test_a_result_that_is_not_finite_is_an_error(tmp_path, capsys, head):
    stock = tiny_stock(getattr(transformers, f"BertFor{head}"), vocab_size=len(corpora.VOCABULARY))
    stock.bert.encoder.layer[0].intermediate.dense.weight.data *= 3000  # Finite in fp32, and too large for fp16.
    stock.bert.encoder.layer[0].output.dense.weight.data *= 300
    stock.save_pretrained(model := corpora.checkpoint(tmp_path / "model"))
    texts = corpora.corpus(tmp_path / "texts.txt")
    uses = [("embed", [], {"input": texts, "output": tmp_path / "a.npy"})]
    if head == "MaskedLM":
        uses += [("fill", ["ba [MASK]"], {"json": True}), ("evaluate", [], {"data": texts, "json": True})]
    else:
        uses += [("predict", [], {"input": texts})]
    for name, words, options in uses:
        assert "result is not finite" in command(capsys, name, *words, model=model, precision="fp16", **options, code=2)
    assert not (tmp_path / "a.npy").exists()
    assert np.isfinite(Encoder.from_pretrained(model).embed(TEXTS)).all()


def test_what_was_trained_before_a_checkpoint_was_refused_still_resumes_and_loads(tmp_path, monkeypatch):
    model = with_weights(corpora.checkpoint(tmp_path / "model"), "linear.weight")
    edit(Path(model, "config.json"), position_embedding_type="relative_key")
    options = {"task": "classify", "steps": 4, "save_every": 2, "max_length": 9, "eval_data": corpora.unseen(ROWS)}
    update = TrainingStep._update

    def dying(step):
        if step.number == 3:
            raise ZeroDivisionError
        update(step)

    with monkeypatch.context() as unchecked:
        for name in ("check_config", "check_all_are_read"):
            unchecked.setattr(checkpoints, name, lambda *args, **kwargs: None)
        expected = mlmfast.finetune(model, ROWS, tmp_path / "whole", **options)
        unchecked.setattr(TrainingStep, "_update", dying)
        with pytest.raises(ZeroDivisionError):
            mlmfast.finetune(model, ROWS, tmp_path / "out", **options)
    assert mlmfast.finetune(model, ROWS, tmp_path / "out", resume=True, **options) == expected
    assert mlmfast.predict(tmp_path / "out", ROWS) == mlmfast.predict(tmp_path / "whole", ROWS)
