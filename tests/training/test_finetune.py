"""`finetune`, `predict`, and `evaluate` of a task model."""

import csv
import json

import pytest
import torch
import transformers

import mlmfast
from mlmfast.errors import UsageError
from mlmfast.inference.scores import entity_scores
from mlmfast.labels.labelled import read_labelled
from mlmfast.settings import LabelOptions, Task
from mlmfast.text.tags import entities
from tests.helpers import corpora
from tests.helpers.corpora import STEMS, command
from tests.helpers.examples import FAST, phrases, rows_file, tagged_file
from tests.helpers.sentence_models import sentence_checkpoint
from tests.helpers.support import ROOT, downloading, fast_path_only

DATA = ROOT.parent / "shared" / "data"


@pytest.fixture
def model(tmp_path):
    return corpora.checkpoint(tmp_path / "model")


@pytest.mark.parametrize("batching", [{}, {"batch_size": None, "batch_tokens": 80}], ids=["by_size", "by_tokens"])
def test_a_classifier_learns_and_is_a_plain_checkpoint_with_its_labels(model, tmp_path, capsys, batching):
    rows = [(" ".join(own), "yes" if own[0][0] == "b" else "no") for own in phrases()]
    data, out = rows_file(tmp_path / "a.csv", [("text", "label"), *rows]), tmp_path / "out"
    training = [{"text": f"{text} ,", "label": label} for text, label in rows]
    with fast_path_only():
        scores = mlmfast.finetune(model, training, out, task="classify", eval_data=data, **FAST | batching)
    assert scores["accuracy"] > 0.95 and scores["classes"]["yes"]["support"] == sum("yes" in own for own in rows)
    again = json.loads(command(capsys, "evaluate", model=out, data=data, json=True, precision="fp32"))
    assert again | {"step": scores["step"]} == scores
    expected = transformers.pipeline("text-classification", str(out))([text for text, _ in rows[:9]])
    answers = mlmfast.predict(out, data, precision="fp32")[:9]
    assert [own["label"] for own in answers] == [own["label"] for own in expected]
    assert [own["score"] for own in answers] == pytest.approx([own["score"] for own in expected], abs=1e-5)


def test_regression_on_pairs_reads_both_texts_and_keeps_the_pooling_files(tmp_path):
    model, out = sentence_checkpoint(tmp_path / "model", pooling_mode_cls_token=True), tmp_path / "out"
    rows = [(" ".join(a), " ".join(b), len(b) / 2) for a, b in zip(phrases(), phrases()[::-1], strict=True)]
    data = rows_file(tmp_path / "a.csv", rows)
    training = rows_file(tmp_path / "b.csv", [(f"{first} ,", f"{second} ,", score) for first, second, score in rows])
    assert mlmfast.finetune(model, training, out, task="regress", eval_data=data, **FAST)["spearman"] > 0.9
    batch = transformers.AutoTokenizer.from_pretrained(out)(*rows[0][:2], return_tensors="pt")
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(out)(**batch).logits.item()
    answer = mlmfast.predict(out, data, precision="fp32")[0]
    assert answer == {
        "text": rows[0][0],
        "pair": rows[0][1],
        "score": pytest.approx(expected, abs=1e-4),
        "truncated": False,
    }
    (tmp_path / "single.txt").write_text("ba be")
    with pytest.raises(UsageError, match=r"single.txt:1: the model is trained on pairs.*--pair-column"):
        mlmfast.predict(out, tmp_path / "single.txt")
    for name in ("modules.json", "1/config.json", "sentence_bert_config.json"):
        assert (out / name).read_bytes() == (tmp_path / "model" / name).read_bytes()


def test_a_tagger_keeps_labels_aligned_and_covers_long_texts(model, tmp_path, capsys):
    data, out = tagged_file(tmp_path / "a.conll", phrases()), tmp_path / "out"
    scores = json.loads(command(capsys, "finetune", model=model, data=data, output=out, task="tag", json=True, **FAST))
    assert scores["f1"] == scores["accuracy"] == 1
    answer, record = mlmfast.predict(out, data)[0], read_labelled([data], LabelOptions(), Task.TAG).records[0]
    assert (answer["words"], answer["tags"]) == (record.words, record.label) and "\u200b" in record.words

    text = "  ".join(word for own in phrases(30) for word in own).upper()
    (tmp_path / "long.txt").write_text(f"{text}\n\nda")
    printed = command(capsys, "predict", model=out, input=tmp_path / "long.txt", max_length=8)
    long, blank, _ = map(json.loads, printed.splitlines())
    assert long["words"] == text.split() and blank["entities"] == []
    tagged = [(4 * at, 4 * at + 2) for at, tag in enumerate(long["tags"]) if tag != "O"]
    assert [(own["start"], own["end"]) for own in long["entities"]] == tagged != []
    stock = transformers.pipeline("token-classification", str(out), ignore_labels=[])
    for start in range(3, 60, 3):  # Windows of 6 start every 3 words, and each answers for its middle.
        window = stock(" ".join(long["words"][start : start + 6]))
        assert long["tags"][start + 1 : start + 4] == [own["entity"] for own in window[1:4]]
    command(capsys, "predict", model=out, input=tmp_path / "long.txt", output=tmp_path / "long.csv", max_length=8)
    rows = list(csv.DictReader((tmp_path / "long.csv").open()))
    expected = [("1", own["text"]) for own in long["entities"]]
    assert [(own["row"], own["text"]) for own in rows] == [*expected, ("2", ""), ("3", "")]


def test_entities_are_the_pipelines(tmp_path):
    name, text = "dslim/bert-base-NER", "Wolfgang Kierkegaard flew from São Paulo to the United Nations, in Geneva."
    with downloading(name):
        expected = transformers.pipeline("token-classification", name, aggregation_strategy="first")(text)
    (tmp_path / "a.txt").write_text(text)
    found = mlmfast.predict(name, tmp_path / "a.txt", precision="fp32")[0]["entities"]
    assert [(own["label"], own["start"], own["end"]) for own in found] == [
        (own["entity_group"], own["start"], own["end"]) for own in expected
    ]
    assert [own["score"] for own in found] == pytest.approx([own["score"] for own in expected], abs=1e-4)
    assert len(found) == 4


@pytest.mark.host
def test_entities_are_scored_whole():
    tags = ["I-A", "I-A", "B-A", "I-B", "O", "S-A", "B-A", "E-A", "I-A"]
    assert entities(tags) == [(0, 2, "A"), (2, 3, "A"), (3, 4, "B"), (5, 6, "A"), (6, 8, "A"), (8, 9, "A")]
    truth, guesses = [["B-A", "I-A", "O", "B-B"], ["B-A", "B-B"]], [["B-A", "O", "O", "B-B"], ["B-B", "O"]]
    scores = entity_scores(truth, guesses)
    assert [scores[own] for own in ("precision", "recall", "f1", "accuracy")] == pytest.approx(
        [1 / 3, 1 / 4, 2 / 7, 1 / 2]
    )
    assert scores["classes"]["B"] == {"precision": 0.5, "recall": 0.5, "f1": 0.5, "support": 2}
    assert entity_scores([["O"]], [["O"]])["f1"] == 0


@pytest.mark.host
def test_a_table_of_answers_is_inert_and_written_whole_or_not_at_all(tmp_path):
    labels = {"id2label": {0: "-1", 1: "=A1"}}
    model = corpora.checkpoint(tmp_path / "model", transformers.BertForSequenceClassification, **labels)
    texts, out = ["=1+1", "+x", "-2", "@a", " =b", 'plain, "x"', "ba " * 99], tmp_path / "out.csv"
    source = rows_file(tmp_path / "a.csv", [["text"], *([own] for own in texts)])
    with pytest.warns(UserWarning, match="1 of 7 texts were cut to 64 tokens"):
        assert mlmfast.predict(model, source, out) is None
    rows, before = list(csv.DictReader(out.open())), out.read_bytes()
    assert [own["text"] for own in rows] == [f"'{own}" for own in texts[:5]] + texts[5:]
    assert {own["label"] for own in rows} <= {"-1", "'=A1"}
    assert float(rows[0]["p(-1)"]) + float(rows[0]["p(=A1)"]) == pytest.approx(1)
    rows_file(source, [["text"], *[["ba"]] * 2000, ["too", "many"]])
    for output, message in ((out, "a.csv:2002: the row has 2 columns"), (source, "is an input file")):
        with pytest.raises(UsageError, match=message):
            mlmfast.predict(model, source, output)
    assert out.read_bytes() == before and {path.name for path in tmp_path.iterdir()} == {"model", "a.csv", "out.csv"}


@pytest.mark.host
def test_a_folders_evaluation_file_is_not_trained_on(model, tmp_path):
    (folder := tmp_path / "data").mkdir()
    for name, numbers in (("train.csv", range(6)), ("dev.csv", range(6, 8))):
        rows_file(folder / name, [("text", "label"), *((f"ba {STEMS[at]}", at % 2) for at in numbers)])
    options = {"task": "classify", "eval_data": folder / "dev.csv", "steps": 1, "batch_size": 3}
    mlmfast.finetune(model, folder, tmp_path / "out", **options)
    assert corpora.metrics(tmp_path / "out", "epoch") == [(1, 0.5)]


@pytest.mark.host
def test_mistakes_get_one_line_and_leave_no_output(model, tmp_path, capsys):
    def refusal(rows, **options):
        data = rows_file(tmp_path / "a.csv", [("text", "label"), *rows])
        return command(
            capsys, "finetune", model=model, data=data, output=tmp_path / "out", task="classify", code=2, **options
        )

    good, other = (
        [("ba", "x"), ("be", "y")],
        rows_file(tmp_path / "b.csv", [("text", "label"), ("bo", "x"), ("bu", "z")]),
    )
    assert "b.csv:3: the label 'z' was not seen in training, which had x, y" in refusal(good, eval_data=other)
    assert "a.csv:2: the label 'x' looks like 'X.' (" in refusal([*good, ("bi", "X.")])
    assert "every label is 'x'" in refusal(good[:1])
    assert "suits --task regress" in refusal([("ba", at / 7) for at in range(30)])
    assert "--keep-best needs something to evaluate on" in refusal(good, keep_best=True)
    assert "`mlmfast finetune` gives it one" in command(capsys, "predict", model=model, input=other, code=2)
    bare = corpora.checkpoint(tmp_path / "bare", transformers.BertModel)
    assert "no head to evaluate" in command(capsys, "evaluate", model=bare, data=other, code=2)
    assert not (tmp_path / "out").exists()


def test_a_head_of_another_size_is_replaced_and_the_kernels_run(tmp_path, triton_backend, launched):
    model = corpora.checkpoint(tmp_path / "model", transformers.ModernBertForSequenceClassification, num_labels=5)
    data = rows_file(tmp_path / "a.csv", [("text", "label"), ("ba", 10), ("be", 9.0), ("bi", 9)])
    mlmfast.finetune(model, data, tmp_path / "out", task="classify", steps=1)
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").id2label == {0: "9", 1: "10"}
    assert corpora.weights(tmp_path / "out")["classifier.bias"].shape == torch.Size([2])
    assert launched["attention_key_gradient"] == 3


@pytest.mark.host
@pytest.mark.parametrize(
    ("name", "task", "rows", "labels"),
    [
        ("sst2/dev.tsv", "classify", 872, 2),
        ("nli/train.tsv", "classify", 8330, 3),
        ("stsb/stsb-en-dev.csv", "regress", 1500, None),
        ("wnut17/emerging.dev.conll", "tag", 1009, 13),
        ("wnut17/wnut17train.conll", "tag", 3394, 13),
        ("bosque/pt_bosque-ud-dev.conllu", "tag", 1172, 16),
        ("bosque/pt_bosque-ud-dev.iob2", "tag", 1172, 7),
    ],
)
def test_public_corpora_read_unedited(name, task, rows, labels):
    if not (DATA / name).exists():
        pytest.skip(f"the public corpus {name} is not beside the checkout")
    records = read_labelled([DATA / name], LabelOptions(), Task(task)).records
    assert len(records) == rows and (records[0].pair is not None) == name.startswith(("nli", "stsb"))
    assert labels in (None, len({tag for own in records for tag in (own.label if task == "tag" else [own.label])}))
