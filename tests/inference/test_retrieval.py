"""Reranking, answers for texts in memory, ids, Parquet, saved projections, and revisions."""

import csv
import json
import shutil
import threading
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers
from pyarrow import parquet
from sentence_transformers import CrossEncoder, SentenceTransformer

import mlmfast
from mlmfast import Encoder
from mlmfast.errors import UsageError
from mlmfast.inference.batching import one_ahead
from mlmfast.inference.projection import PrincipalComponents
from mlmfast.models.loading import source
from tests.helpers import corpora
from tests.helpers.corpora import command
from tests.helpers.support import FAMILIES, ROOT, SMALL_MODEL, downloading

QUERY, TEXTS = "ba be", ["bo bu .", "", "ka , kets", "bo bu .", "du " * 9, "mi"]
IDS = ["007", "-3", "A=1", "b,c", "é", "x"]
SENTENCES = (ROOT / "docs/examples/bank.txt").read_text().splitlines()


def classifier(folder, family="Bert", **config):
    return corpora.checkpoint(folder, getattr(transformers, f"{family}ForSequenceClassification"), **config)


def downloaded(name, **options):
    with downloading(name):
        transformers.AutoConfig.from_pretrained(name)
    return Encoder.from_pretrained(name, **options)


def assert_same_ranking(ours, model, query, texts, **options):
    expected = CrossEncoder(model).rank(query, texts, return_documents=True, **options)
    assert [found.text for found in ours] == [row["text"] for row in expected]
    assert [found.text for found in ours] == [texts[found.index] for found in ours]
    assert [found.score for found in ours] == pytest.approx([row["score"] for row in expected], abs=2e-5)


@pytest.fixture
def table(tmp_path):
    with (tmp_path / "documents.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("key", "text"), *zip(IDS, TEXTS, strict=True)])
    return tmp_path / "documents.csv"


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_rerank_equals_a_real_cross_encoder():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "where can I borrow money?"
    assert_same_ranking(downloaded(name).rerank(query, SENTENCES, top_k=9), name, query, SENTENCES, top_k=9)


def test_e5_with_its_prompts_equals_sentence_transformers():
    encoder, reference = downloaded(name := "intfloat/e5-small-v2"), SentenceTransformer(name)
    for prompt in ("query: ", "passage: "):
        expected = reference.encode(SENTENCES, prompt=prompt)
        np.testing.assert_allclose(encoder.embed(SENTENCES, prompt=prompt), expected, atol=1e-5)


@pytest.mark.host
@pytest.mark.parametrize(("dtype", "least"), [(torch.bfloat16, 0.9995), (torch.int8, 0.99)], ids=["bf16", "int8"])
def test_a_real_models_vectors_in_fewer_bits(dtype, least):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    exact, rounded = (downloaded(name, device="cpu", dtype=kind).embed(SENTENCES) for kind in (None, dtype))
    assert least < (exact * rounded).sum(1).min() < 1 - 1e-6


@pytest.mark.host
def test_a_real_model_with_outliers_keeps_its_vectors_apart_from_their_mean_in_int8():
    name = "albert/albert-base-v2"
    exact, rounded = (downloaded(name, device="cpu", dtype=kind).embed(SENTENCES[:8]) for kind in (None, torch.int8))
    assert np.linalg.norm(rounded - exact) < 0.15 * np.linalg.norm(exact - exact.mean(0))


@pytest.mark.parametrize("family", FAMILIES)
def test_rerank_with_a_plain_classifier_gives_a_sigmoid(tmp_path, family):
    model, texts = classifier(tmp_path, family, num_labels=1), [text for text in TEXTS if text]
    assert_same_ranking(Encoder.from_pretrained(model).rerank(QUERY, texts), model, QUERY, texts)


@pytest.mark.host
@pytest.mark.filterwarnings("ignore:mlmfast. . of . texts")
def test_a_cross_encoders_saved_settings_hold_until_finetune_trains_its_head(tmp_path):
    options = {"activation_fn": torch.nn.Tanh(), "prompts": {"q": "ku "}, "default_prompt_name": "q", "max_length": 12}
    CrossEncoder(classifier(tmp_path / "plain", num_labels=1), **options).save(model := str(tmp_path / "saved"))
    encoder, pairs = Encoder.from_pretrained(model), [(QUERY, text) for text in TEXTS if text]
    assert_same_ranking(encoder.rerank(QUERY, TEXTS[2:]), model, QUERY, TEXTS[2:])
    rows = [{"text": text, "text_pair": pair, "label": len(pair)} for text, pair in pairs]
    (data := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert mlmfast.predict(model, data, precision="fp32") == encoder.predict(pairs)
    expected = CrossEncoder(model).predict(pairs)
    assert [answer["score"] for answer in encoder.predict(pairs)] == pytest.approx(expected, abs=2e-5)

    mlmfast.finetune(model, data, tuned := tmp_path / "tuned", task="regress", steps=1)
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(tuned)
    logit = stock(**corpora.tokenizer()(*pairs[0], return_tensors="pt")).logits.item()
    assert not (tuned / "modules.json").exists()
    assert Encoder.from_pretrained(tuned).rerank(*pairs[0])[0].score == pytest.approx(logit, abs=2e-5)
    for name in ("modules.json", "config_sentence_transformers.json"):  # as the first release left them
        shutil.copy(f"{model}/{name}", tuned)
    with pytest.warns(UserWarning, match="its settings as a cross-encoder are not used"):
        assert mlmfast.predict(tuned, data, precision="fp32")[0]["score"] == pytest.approx(logit, abs=2e-5)


@pytest.mark.host
def test_logits_settle_the_order_where_a_sigmoid_is_1(tmp_path):
    texts, model = ["ka , kets", "mi", "du du", "bo bu ."], classifier(tmp_path, num_labels=1)
    order = [found.index for found in Encoder.from_pretrained(model).rerank(QUERY, texts)]
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(model)
    stock.classifier.bias.data += 50
    stock.save_pretrained(model)
    ranked = Encoder.from_pretrained(model).rerank(QUERY, [texts[index] for index in reversed(order)])
    assert [(found.index, found.score) for found in ranked] == [(3, 1), (2, 1), (1, 1), (0, 1)]


@pytest.mark.host
def test_labels_with_a_gap_stop_only_what_needs_them(tmp_path):
    encoder = Encoder.from_pretrained(classifier(tmp_path, id2label={1: "a", 2: "b"}))
    assert encoder.embed("ba").shape == (1, 48)
    with pytest.raises(UsageError, match="its id2label must number the labels from 0"):
        encoder.predict("ba")


@pytest.mark.host
def test_a_text_may_be_its_own_id(tmp_path):
    (table := tmp_path / "a.csv").write_text("text,topic\nba be,ku\n")
    (answer,) = mlmfast.predict(classifier(tmp_path / "model"), table, id_column="text")
    assert answer["id"] == answer["text"] == "ba be"
    table.write_text("key\nk1\nk2\n")
    with pytest.raises(UsageError, match="found no text column"):
        mlmfast.predict(tmp_path / "model", table, id_column="key")


@pytest.mark.host
@pytest.mark.parametrize("key", ["sbert_ce_default_activation_function", "sentence_transformers"])
def test_an_activation_in_the_config_is_followed_or_refused(tmp_path, key):
    def with_activation(name):
        value = {"activation_fn": name} if key == "sentence_transformers" else name
        return classifier(tmp_path / name, num_labels=1, **{key: value})

    model = with_activation("torch.nn.modules.linear.Identity")
    assert_same_ranking(Encoder.from_pretrained(model).rerank(QUERY, TEXTS[2:]), model, QUERY, TEXTS[2:])
    with pytest.raises(UsageError, match=r"cannot give its scores, because its activation is mine\.Squash"):
        Encoder.from_pretrained(with_activation("mine.Squash")).rerank(QUERY, TEXTS)


def test_the_rerank_command(tmp_path, table, capsys):
    model = classifier(tmp_path / "model", num_labels=1)
    expected = Encoder.from_pretrained(model).rerank(QUERY, TEXTS)
    assert sorted(found.index for found in expected) == list(range(6))
    options = {"model": model, "query": QUERY, "input": table, "id_column": "key", "precision": "fp32"}
    printed = [json.loads(line) for line in command(capsys, "rerank", **options, top_k=4).splitlines()]
    assert printed == [{"id": IDS[found.index], **vars(found)} for found in expected if found.text][:4]
    command(capsys, "rerank", **options, output=tmp_path / "ranked.csv")
    assert {row["id"] for row in rows_of(tmp_path / "ranked.csv")} == {"007", "-3", "A=1", "b,c", "é", "x"}
    assert "is an input file" in command(capsys, "rerank", **options, output=table, code=2)


@pytest.mark.host
@pytest.mark.parametrize("kind", ["Sequence", "Token"])
def test_an_encoder_predicts_what_the_command_does(tmp_path, table, kind):
    model = corpora.checkpoint(tmp_path / "model", getattr(transformers, f"BertFor{kind}Classification"), num_labels=3)
    answers, encoder = mlmfast.predict(model, table, id_column="key", precision="fp32"), Encoder.from_pretrained(model)
    assert [answer.pop("id") for answer in answers] == IDS
    assert encoder.predict(iter(TEXTS)) == answers and encoder.predict([]) == []
    assert encoder.embed(TEXTS).shape == (6, 48)
    mlmfast.predict(model, table, tmp_path / "answers.csv", id_column="key")
    assert rows_of(tmp_path / "answers.csv")[0]["id"] == "007"
    with pytest.raises(UsageError, match="it must give one score or two classes for a pair"):
        encoder.rerank(QUERY, TEXTS)
    with pytest.raises(UsageError, match="text 1"):
        encoder.predict(["ba", ("ba", "be")])


@pytest.mark.host
def test_several_regression_outputs_are_numbers_by_name(tmp_path, table, capsys):
    model = classifier(tmp_path / "model", id2label={0: "warmth", 1: "urgency"}, problem_type="regression")
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(model)
    warmth, urgency = stock(**corpora.tokenizer()(TEXTS[0], return_tensors="pt")).logits[0].tolist()
    expected = {"text": TEXTS[0], "scores": pytest.approx({"warmth": warmth, "urgency": urgency}, abs=2e-5)}
    assert Encoder.from_pretrained(model).predict(TEXTS[0]) == [expected | {"truncated": False}]
    mlmfast.predict(model, table, tmp_path / "answers.csv")
    assert list(rows_of(tmp_path / "answers.csv")[0]) == ["text", "score(warmth)", "score(urgency)", "truncated"]
    assert "evaluate cannot score" in command(capsys, "evaluate", model=model, data=table, code=2)


@pytest.mark.host
def test_ids_stay_with_their_vectors_in_each_format(tmp_path, table, capsys, monkeypatch):
    monkeypatch.setattr("mlmfast.inference.batching._STRETCH_CHARACTERS", 12)
    monkeypatch.setattr("mlmfast.inference.embedding._BLOCK_ROWS", 4)
    model = corpora.checkpoint(tmp_path / "model")
    expected = Encoder.from_pretrained(model).embed(TEXTS, prompt="ku ", truncate_dim=7)
    options = {"model": model, "input": table, "prompt": "ku ", "truncate_dim": 7, "precision": "fp32"}
    for more in ({}, {"plot": tmp_path / "a.png"}):
        command(capsys, "embed", **options, **more, id_column="key", output=tmp_path / "a.parquet")
        assert parquet.read_table(tmp_path / "a.parquet").to_pydict() == {"id": IDS, "vector": expected.tolist()}
    command(capsys, "embed", **options, output=tmp_path / "a.parquet")
    assert parquet.read_table(tmp_path / "a.parquet").column_names == ["vector"]
    command(capsys, "embed", **options, id_column=1, output=tmp_path / "a.npy")
    assert np.array_equal(np.load(tmp_path / "a.npy"), expected)
    assert [row["id"] for row in rows_of(tmp_path / "a.ids.csv")] == IDS

    before = {path: path.read_bytes() for path in tmp_path.glob("*a.*")}
    table.write_text("key,text\n1,ba\n,be\n")
    failing = {"output": tmp_path / "a.npy", "code": 2}
    assert "documents.csv:3: the id is empty" in command(capsys, "embed", **options, id_column="key", **failing)
    assert "'name' matches no column" in command(capsys, "embed", **options, id_column="name", **failing)
    assert before == {path: path.read_bytes() for path in tmp_path.glob("*a.*")}


@pytest.mark.host
def test_a_saved_projection_puts_queries_in_the_documents_space(tmp_path, table, capsys):
    options = {"model": corpora.checkpoint(tmp_path / "model"), "precision": "fp32"}
    command(capsys, "embed", **options, input=table, output=tmp_path / "all.npy", dimensions=3)
    (queries := tmp_path / "queries.txt").write_text(TEXTS[2])
    saved = tmp_path / "all.pca.npz"
    options |= {"input": queries, "output": tmp_path / "queries.npy"}
    command(capsys, "embed", **options, projection=saved)
    np.testing.assert_allclose(np.load(options["output"]), np.load(tmp_path / "all.npy")[2:3], atol=1e-5)

    assert "vectors of 48 numbers, but these have 9" in command(
        capsys, "embed", **options, projection=saved, truncate_dim=9, code=2
    )
    assert "not a projection" in command(capsys, "embed", **options, projection=tmp_path / "all.npy", code=2)
    assert "is an input file" in command(capsys, "embed", **options | {"output": saved}, projection=saved, code=2)
    np.savez(saved, format_version=2)
    assert "version 2; upgrade" in command(capsys, "embed", **options, projection=saved, code=2)


@pytest.mark.host
def test_the_next_stretch_is_framed_while_the_caller_has_this_one():
    second_is_framed, readers = threading.Event(), set()

    def stretches():
        for text in "abc":
            readers.add(threading.current_thread())
            yield [text]

    def frame(stretch):
        if stretch == ["b"]:
            second_is_framed.set()
        return stretch[0].upper()

    framed = one_ahead(frame, stretches())
    assert next(framed) == "A" and second_is_framed.wait(60)
    assert list(framed) == ["B", "C"] and readers == {threading.current_thread()}


@pytest.mark.host
def test_the_revision_and_the_token_reach_every_request(tmp_path, table, capsys, monkeypatch):
    """A made-up name on the hub is answered from a folder."""
    folder, requests = classifier(tmp_path / "model", num_labels=1), []

    def from_the_folder(load):
        def answer(name, *args, revision=None, token=None, **options):
            if name == "some/model":
                requests.append((revision, token))
            return load(folder if name == "some/model" else name, *args, **options)

        return answer

    def download(name, file):
        if not Path(name, file).exists():
            raise source.HfHubHTTPError("no such file", response=Mock(status_code=404))
        return str(Path(name, file))

    monkeypatch.setattr(source.hub, "hf_hub_download", from_the_folder(download))
    for kind in ("AutoConfig", "AutoTokenizer", "AutoModelForSequenceClassification", "AutoModelForMaskedLM"):
        loader = getattr(transformers, kind)
        monkeypatch.setattr(loader, "from_pretrained", from_the_folder(loader.from_pretrained))
    Encoder.from_pretrained("some/model", revision="v2", token="secret")
    assert len(requests) >= 4 and set(requests) == {("v2", "secret")}

    (labelled := tmp_path / "labelled.csv").write_text("text,label\nba,1\nbe,2\n")
    for name, options in {
        "embed": {"input": table, "output": tmp_path / "a.npy"},
        "rerank": {"input": table, "query": QUERY},
        "predict": {"input": table},
        "evaluate": {"data": labelled},
        "finetune": {"data": labelled, "task": "regress", "steps": 1, "output": tmp_path / "tuned"},
        "train": {"data": corpora.corpus(tmp_path / "a.txt"), "steps": 1, "output": tmp_path / "trained"},
    }.items():
        requests.clear()
        command(capsys, name, model="some/model", revision="v2", **options)
        assert set(requests) == {("v2", None)}, name
    assert "a folder has no revisions" in command(capsys, "fill", "[MASK]", model=folder, revision="v2", code=2)


@pytest.mark.host
def test_a_revision_of_a_real_model():
    assert downloaded(SMALL_MODEL, revision="main").fill("The [MASK] flows into the sea.")[0][0].token == "river"


@pytest.mark.host
def test_the_components_are_those_of_scikit_learn():
    vectors = (np.random.default_rng(0).normal(size=(50, 9)) * np.arange(1, 10) + 3).astype(np.float32)
    expected = pytest.importorskip("sklearn.decomposition").PCA(4, svd_solver="full").fit_transform(vectors)
    np.testing.assert_allclose(PrincipalComponents.fit(vectors, 4, "")(vectors), expected, atol=1e-4)
