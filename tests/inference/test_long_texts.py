"""Texts past the limit: in windows, refused, or as passages. And what a vector file says of its origin."""

import csv
import json
import warnings

import numpy as np
import pytest
import torch
import transformers
from pyarrow import parquet

from mlmfast import Encoder
from mlmfast.cli.demo_run import paragraphs
from mlmfast.errors import UsageError
from tests.helpers import corpora
from tests.helpers.corpora import command
from tests.helpers.sentence_models import sentence_checkpoint
from tests.helpers.support import SMALL_MODEL, downloading

WORDS = corpora.STEMS[:20]
LONG = " ".join(WORDS)


def windows_of(room, starts):
    return [" ".join(WORDS[start : start + room]) for start in starts]


def task_encoder(folder, max_length, **changes):
    name = corpora.checkpoint(folder, transformers.BertForSequenceClassification, **changes)
    return Encoder.from_pretrained(name, max_length=max_length)


def test_a_vector_is_the_mean_of_the_windows_and_each_has_the_prompt(tmp_path):
    name = sentence_checkpoint(
        tmp_path / "model", ("Transformer", "Pooling", "Normalize"), pooling_mode_mean_tokens=True
    )
    encoder = Encoder.from_pretrained(name, max_length=13)
    with warnings.catch_warnings(action="error"):
        short, long = encoder.embed(["ba be", LONG], long_texts="windows")
    mean = np.array([7, 5, 8]) @ encoder.embed(windows_of(10, [0, 5, 10]), normalize=False)
    np.testing.assert_allclose(long, mean / np.linalg.norm(mean), atol=1e-5)
    np.testing.assert_allclose(short, encoder.embed("ba be")[0], atol=1e-5)


def test_a_document_ranks_by_its_best_window(tmp_path):
    encoder = task_encoder(tmp_path, 15, num_labels=1)
    found = {own.index: own for own in encoder.rerank("ko ku", ["ba", LONG], long_texts="windows")}
    assert found[1].score == pytest.approx(encoder.rerank("ko ku", windows_of(10, [0, 5, 10]))[0].score)
    assert not found[1].truncated and found[0].score == pytest.approx(encoder.rerank("ko ku", ["ba"])[0].score)
    with pytest.warns(UserWarning, match="1 of 1 texts were cut"):
        assert encoder.rerank(" ".join(WORDS[:9]), [LONG], long_texts="windows")[0].truncated  # The query is.


@pytest.mark.parametrize("problem_type", ["single_label_classification", "multi_label_classification"])
def test_classes_are_means_over_the_windows_and_a_label_may_be_in_any(tmp_path, problem_type):
    encoder = task_encoder(tmp_path, 12, num_labels=3, problem_type=problem_type)
    (answer,) = encoder.predict([LONG], long_texts="windows")
    each = torch.tensor([list(own["probabilities"].values()) for own in encoder.predict(windows_of(10, [0, 5, 10]))])
    expected = each.amax(0) if "multi" in problem_type else (torch.tensor([7, 5, 8]) / 20 @ each.log()).softmax(0)
    assert list(answer["probabilities"].values()) == pytest.approx(expected.tolist(), abs=1e-5)
    assert answer["text"] == LONG and not answer["truncated"]


@pytest.mark.host
@pytest.mark.parametrize("name", ["embed", "predict", "rerank"])
def test_a_long_text_can_be_refused_by_its_place(tmp_path, capsys, name):
    model = corpora.checkpoint(tmp_path / "model", transformers.BertForSequenceClassification, num_labels=1)
    (tmp_path / "a.txt").write_text(f"ba\n{LONG}\n")
    given = {"model": model, "input": tmp_path / "a.txt", "output": tmp_path / "out.jsonl", "max_length": 12}
    given |= {"query": "ko"} if name == "rerank" else {}
    assert "a.txt:2: it is longer than the limit of 12" in command(capsys, name, code=2, **given, long_texts="refuse")
    assert not given["output"].exists()
    command(capsys, name, **given, long_texts="windows")


@pytest.mark.host
def test_an_unknown_way_is_refused(tmp_path):
    with pytest.raises(UsageError, match="long_texts is 'split', but must be one of cut, windows, refuse"):
        Encoder.from_pretrained(corpora.checkpoint(tmp_path)).embed("ba", long_texts="split")


@pytest.mark.host
@pytest.mark.parametrize("model", [SMALL_MODEL, "byte-level"])
def test_a_folders_passages_cover_its_documents_and_know_where_they_are(tmp_path, capsys, model):
    documents = {"a.txt": "\n\n".join(paragraphs()[:6]), "b.md": "Olá, 東京。" * 40 + "x" * 90, "c.txt": " \n"}
    (folder := tmp_path / "documents").mkdir()
    for name, text in documents.items():
        (folder / name).write_text(text, "utf-8-sig", newline="\r\n")
    if model == "byte-level":
        model = str(tmp_path / "model")
        command(capsys, "train", from_scratch=True, size="tiny", vocab_size=400, data=folder, output=model, steps=1)
    with downloading(model):
        encoder = Encoder.from_pretrained(model)
    for ending in ("parquet", "npy"):
        command(
            capsys, "embed", model=model, input=folder, output=tmp_path / f"out.{ending}", chunk_tokens=40, prompt="a: "
        )

    table = parquet.read_table(tmp_path / "out.parquet")
    rows, tokenizer = table.to_pylist(), encoder._framer.tokenizer
    for name, text in documents.items():
        own = [row for row in rows if row["id"] == str(folder / name)]
        assert own and all(text[row["start"] : row["end"]] == row["text"] for row in own)
        assert "".join("".join(row["text"] for row in own).split()) == "".join(text.split())
    assert max(len(tokenizer.tokenize(row["text"])) for row in rows) <= 42
    vectors = encoder.embed([row["text"] for row in rows], prompt="a: ")
    np.testing.assert_allclose([row["vector"] for row in rows], vectors, atol=1e-4)
    with open(tmp_path / "out.ids.csv", encoding="utf-8") as file:
        assert list(csv.DictReader(file)) == [{name: str(row[name]) for name in ("id", "start", "end")} for row in rows]

    origin = json.loads((tmp_path / "out.origin.json").read_text())
    assert origin == json.loads(table.schema.metadata[b"mlmfast"])
    assert (origin["format_version"], origin["model"], origin["prompt"]) == (1, model, "a: ")
    assert len(origin["revision"] or "") == (40 if model == SMALL_MODEL else 0)


@pytest.mark.host
def test_a_passage_ends_with_a_paragraph_or_else_a_sentence_and_a_row_is_a_document(tmp_path, capsys):
    text = "ba be bi bo bu\n\nda de. di do du fa fe. fi fo fu ga ge gi go gu ka ke"
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "ko"}) + "\n" + json.dumps({"text": text}))
    given = {
        "model": corpora.checkpoint(tmp_path / "model"),
        "input": tmp_path / "a.jsonl",
        "output": tmp_path / "a.parquet",
    }
    command(capsys, "embed", **given, chunk_tokens=9)
    rows = parquet.read_table(given["output"]).to_pydict()
    assert rows["text"] == ["ko", "ba be bi bo bu", "da de. di do du fa fe.", "fi fo fu ga ge gi go gu ka", "ke"]
    assert rows["id"] == [f"{given['input']}#{number}" for number in (1, 2, 2, 2, 2)]
    assert "but the model has room for 62" in command(capsys, "embed", code=2, **given, chunk_tokens=63)


@pytest.mark.host
def test_a_file_that_only_has_the_origins_name_is_kept(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("ba")
    (tmp_path / "out.origin.json").write_text('{"mine": 1}')
    given = {
        "model": corpora.checkpoint(tmp_path / "model"),
        "input": tmp_path / "a.txt",
        "output": tmp_path / "out.npy",
    }
    assert "out.origin.json is not from the present out.npy" in command(capsys, "embed", code=2, **given)
