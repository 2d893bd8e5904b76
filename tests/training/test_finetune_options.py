"""`finetune` on data in memory, with several labels, class weights, early stopping and adapters."""

import csv
import json
import signal
import subprocess
import sys
import tracemalloc
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import transformers
from sklearn import metrics as sklearn_metrics

import mlmfast
from mlmfast.errors import UsageError
from mlmfast.training import finetuning
from tests.helpers import corpora
from tests.helpers.corpora import command, metrics, weights
from tests.helpers.examples import FAST, ROWS, lines_file, phrases, rows_file
from tests.helpers.runs import DROPOUT, KILLER, assert_same_run
from tests.helpers.sentence_models import sentence_checkpoint
from tests.helpers.support import fast_path_only

pytestmark = pytest.mark.host


@pytest.fixture
def model(tmp_path):
    return corpora.checkpoint(tmp_path / "model", **DROPOUT)


def test_six_forms_of_one_data_set_give_the_same_weights_and_answers(model, tmp_path):
    pandas, datasets = pytest.importorskip("pandas"), pytest.importorskip("datasets")
    rows = [*ROWS[:5], {"text": None, "label": "no"}, {"text": "ba", "label": None}, *ROWS[5:]]
    rows = [{"key": f"r{index}"} | row for index, row in enumerate(rows)]
    frame = pandas.DataFrame(rows)
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.json").write_text(json.dumps(rows))
    lines_file(tmp_path / "a.jsonl", rows)
    shuffled = datasets.Dataset.from_list(rows[::-1]).select(range(len(rows))[::-1])  # It keeps a table of indices.
    forms, results = [*sorted(tmp_path.glob("a.*")), rows, frame, shuffled], []
    for index, data in enumerate(forms):
        tuned, trained = tmp_path / f"tuned{index}", tmp_path / f"trained{index}"
        mlmfast.finetune(model, data, tuned, task="classify", steps=2)
        mlmfast.train(model, data, trained, steps=2, batch_size=8)
        tensors = [tensor.numpy().tobytes() for folder in (tuned, trained) for tensor in weights(folder).values()]
        results.append((tensors, mlmfast.predict(tuned, data, id_column="key")))
    assert all(result == results[0] for result in results[1:]) and len(results) == 7
    assert [answer["id"] for answer in results[0][1]] == [row["key"] for row in rows]
    with pytest.raises(UsageError, match="--data has other content"):
        mlmfast.finetune(model, shuffled.select(range(9)), tuned, task="classify", steps=2, resume=True)
    with pytest.raises(UsageError, match="data: it holds the splits train, test; give one of them"):
        mlmfast.train(model, shuffled.train_test_split(), tmp_path / "never")


def test_an_empty_row_keeps_its_place_in_every_output(tmp_path, capsys, caplog):
    model = corpora.checkpoint(tmp_path / "model", transformers.BertForSequenceClassification)
    source = rows_file(tmp_path / "a.csv", [("id", "text"), (7, "ba"), ("", ""), (8, ""), (9, "be"), ("", "")])
    answers = mlmfast.predict(model, source, id_column="id")
    assert [(answer["id"], answer["text"]) for answer in answers] == [("7", "ba"), ("", ""), ("8", ""), ("9", "be")]
    assert "a.csv:3: the text is missing, as in 2 row(s) in all" in caplog.text
    command(capsys, "embed", model=model, input=source, output=tmp_path / "a.npy")
    assert len(np.load(tmp_path / "a.npy")) == 4


def test_a_multilabel_model_learns_and_gives_the_pipelines_probabilities(model, tmp_path, capsys):
    sets = [sorted({word[0] for word in words} - {"f"}) for words in phrases()]
    rows = [(" ".join(words), "|".join(labels)) for words, labels in zip(phrases(), sets, strict=True)]
    data, out = rows_file(tmp_path / "a.csv", [("text", "labels"), *rows]), tmp_path / "out"
    training = corpora.unseen([{"text": text, "labels": labels} for text, labels in rows])
    with fast_path_only():
        scores = mlmfast.finetune(
            model, training, out, task="multilabel", eval_data=data, dropout=0, **FAST | {"epochs": 12}
        )
    answers = mlmfast.predict(out, data)
    pipeline = transformers.pipeline("text-classification", str(out), top_k=None)
    for answer, expected in zip(answers, pipeline([text for text, _ in rows[:20]]), strict=False):
        assert answer["probabilities"] == pytest.approx({own["label"]: own["score"] for own in expected}, abs=1e-5)
        assert answer["labels"] == sorted(own["label"] for own in expected if own["score"] > 0.5)
    assert scores["micro_f1"] > 0.9 and [] in [answer["labels"] for answer in answers]

    wrong = [{"text": text, "b": "b" in labels, "d": index % 3 == 0} for index, (text, labels) in enumerate(rows)]
    found = json.loads(command(capsys, "evaluate", model=out, data=lines_file(tmp_path / "b.jsonl", wrong), json=True))
    truth = [[row["b"], row["d"]] for row in wrong]
    probabilities = np.array([list(answer["probabilities"].values()) for answer in answers])
    expected = {
        f"{way}_f1": sklearn_metrics.f1_score(truth, probabilities > 0.5, average=way) for way in ("micro", "macro")
    }
    expected["accuracy"] = sklearn_metrics.accuracy_score(truth, probabilities > 0.5)
    expected["loss"] = sklearn_metrics.log_loss(np.ravel(truth), probabilities.ravel())
    assert {name: found[name] for name in expected} == pytest.approx(expected) and expected["micro_f1"] < 0.9
    mlmfast.predict(out, data, tmp_path / "out.csv")
    assert [row["labels"] for row in csv.DictReader((tmp_path / "out.csv").open())] == [
        "|".join(answer["labels"]) for answer in answers
    ]


@pytest.mark.parametrize(
    ("task", "labels", "expected"),
    [("classify", ["x", "x", "x", "y"], [4 / 6, 2]), ("multilabel", [["x"], ["x", "y"], ["x"], []], [1 / 3, 3])],
)
def test_balanced_weights_reach_the_loss(model, tmp_path, monkeypatch, task, labels, expected):
    seen, loss = [], finetuning.TaskLoss
    monkeypatch.setattr(finetuning, "TaskLoss", lambda *args: (seen.append(args[-1]), loss(*args))[1])
    rows = [{"text": "ba", "label": label} for label in labels]
    mlmfast.finetune(model, rows, tmp_path / "out", task=task, steps=1, class_weights="balanced")
    assert seen[0].tolist() == pytest.approx(expected)


def test_keep_best_evaluates_often_and_goes_by_the_metric_that_is_named(model, tmp_path):
    # Three wrong labels make the held-out loss rise as the model grows sure, while its accuracy does not fall.
    held_out = corpora.unseen([*ROWS, *({"text": "ba", "label": "no"},) * 3])
    options = {"task": "classify", "eval_data": held_out, "batch_size": 16, "lr": 5e-3}
    by_loss = mlmfast.finetune(model, ROWS, tmp_path / "a", epochs=30, best_metric="loss", **options)
    losses = metrics(tmp_path / "a", "eval_loss")
    assert [step for step, _ in losses] == list(range(0, 91, 3))
    assert (by_loss["step"], by_loss["loss"]) == min(losses, key=lambda pair: pair[1])
    by_default = mlmfast.finetune(model, ROWS, tmp_path / "b", epochs=30, keep_best=True, **options)
    assert by_default["step"] == max(metrics(tmp_path / "b", "eval_accuracy"), key=lambda pair: pair[1])[0]
    assert by_default["step"] != by_loss["step"]
    with pytest.raises(UsageError, match="--best-metric is 'spearman', but must here be one of accuracy, f1, loss"):
        mlmfast.finetune(model, ROWS, tmp_path / "c", best_metric="spearman", **options)
    with pytest.raises(UsageError, match="--class-weights needs classes"):
        mlmfast.finetune(model, ROWS, tmp_path / "c", task="regress", class_weights="balanced")
    assert not (tmp_path / "c").exists()


def test_a_run_with_patience_that_is_killed_ends_as_the_unbroken_one(model, tmp_path, monkeypatch):
    data, held_out = lines_file(tmp_path / "a.jsonl", ROWS), lines_file(tmp_path / "b.jsonl", corpora.unseen(ROWS))
    options = {"model": model, "data": data, "eval_data": held_out, "task": "classify", "precision": "fp32", "lr": 3e-3}
    options |= {"steps": 200, "batch_size": 16, "eval_every": 2, "patience": 6, "log_every": 7}
    whole = mlmfast.finetune(**options, output=tmp_path / "whole")
    last = metrics(tmp_path / "whole", "eval_loss")[-1][0]
    assert 0 < whole["step"] == last - 6 * 2 and metrics(tmp_path / "whole")[-1][0] == last

    # The last whole save is two evaluations after the best one, so some of the patience is already spent.
    dying = KILLER.replace("len(states) == 2", f"len(states) == {(whole['step'] + 4) // 2 + 1}")
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    arguments = corpora.arguments("finetune", **options, output=tmp_path / "out", save_every=2)
    assert subprocess.run([sys.executable, "-c", dying, *arguments]).returncode == -signal.SIGKILL
    assert mlmfast.finetune(**options, output=tmp_path / "out", resume=True) == whole
    assert_same_run(tmp_path / "out", tmp_path / "whole")


def test_a_trained_head_keeps_its_order_and_the_trained_length_is_the_default(tmp_path):
    names = {"id2label": {0: "YES", 1: "NO"}}
    model, out = (
        corpora.checkpoint(tmp_path / "model", transformers.BertForSequenceClassification, **names),
        tmp_path / "out",
    )
    with pytest.warns(UserWarning, match="cut to 5 tokens"):
        mlmfast.finetune(model, ROWS, out, task="classify", steps=1, max_length=5)
    assert transformers.AutoConfig.from_pretrained(out).id2label == {0: "yes", 1: "no"}
    with pytest.warns(UserWarning, match="cut to 5 tokens"):
        assert mlmfast.predict(out, ROWS) == mlmfast.predict(out, ROWS, max_length=5)
    assert mlmfast.predict(out, ROWS, max_length=9) != mlmfast.predict(out, ROWS, max_length=5)


def test_regress_on_an_embedder_says_what_it_makes(model, tmp_path, caplog):
    rows = [{"sentence1": "ba", "sentence2": "be", "score": score} for score in (0.5, 1.0)]
    mlmfast.finetune(model, rows, tmp_path / "a", task="regress", steps=1)
    assert "cross-encoder" not in caplog.text
    embedder = sentence_checkpoint(tmp_path / "embedder", pooling_mode_cls_token=True)
    mlmfast.finetune(embedder, rows, tmp_path / "b", task="regress", steps=1)
    assert "makes a cross-encoder" in caplog.text and "give --task embed" in caplog.text


def lora(base, folder, kind, task_type, **options):
    """Returns the stock model with the adapter on it."""
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(task_type=task_type, target_modules=["query", "value"], init_lora_weights=False)
    adapted = peft.get_peft_model(kind.from_pretrained(base, **options), settings).eval()
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize("is_beside_weights", [False, True])
def test_every_command_takes_a_folder_with_an_adapter(model, tmp_path, capsys, is_beside_weights):
    folder = model if is_beside_weights else tmp_path / "adapter"
    adapted = lora(model, folder, transformers.AutoModelForMaskedLM, None)
    batch = corpora.tokenizer()("ba [MASK] bi", return_tensors="pt")
    output = adapted(**batch, output_hidden_states=True)
    encoder = mlmfast.Encoder.from_pretrained(folder, device="cpu")
    np.testing.assert_allclose(encoder.embed("ba [MASK] bi"), output.hidden_states[-1].mean(1).detach(), atol=1e-4)
    assert encoder.fill("ba [MASK] bi")[0][0].score == pytest.approx(output.logits[0, 2].softmax(0).max().item(), 1e-3)

    merged = adapted.merge_and_unload().state_dict()
    mlmfast.train(folder, ROWS, tmp_path / "still", steps=1, lr=0)
    mlmfast.finetune(folder, ROWS, tmp_path / "tuned", task="classify", steps=1, lr=1e-3)
    for name in ("bert.encoder.layer.0.attention.self.query.weight", "bert.encoder.layer.0.output.dense.weight"):
        torch.testing.assert_close(weights(tmp_path / "still")[name], merged[name])
        assert 0 < (weights(tmp_path / "tuned")[name] - merged[name]).abs().max() < 2e-3
    assert len(mlmfast.predict(tmp_path / "tuned", ROWS)) == len(ROWS)
    assert "loss" in command(capsys, "evaluate", model=folder, data=lines_file(tmp_path / "a.jsonl", ROWS))
    assert "it has no head for classes" in command(capsys, "predict", model=folder, input=tmp_path / "a.jsonl", code=2)


def test_an_adapter_brings_its_own_classifier_and_a_lost_base_is_named(tmp_path):
    base, folder = corpora.checkpoint(tmp_path / "model", transformers.BertModel), tmp_path / "adapter"
    adapted = lora(base, folder, transformers.AutoModelForSequenceClassification, "SEQ_CLS", num_labels=3)
    expected = adapted(**corpora.tokenizer()("ba be", return_tensors="pt")).logits[0].softmax(0).tolist()
    (answer,) = mlmfast.predict(folder, [{"text": "ba be"}])
    assert list(answer["probabilities"].values()) == pytest.approx(expected, abs=1e-5)
    corpora.checkpoint(tmp_path / "model", transformers.BertModel, num_hidden_layers=1)
    with pytest.raises(UsageError, match="its adapter does not fit"):
        mlmfast.predict(folder, ROWS)
    (tmp_path / "model").rename(tmp_path / "moved")
    with pytest.raises(UsageError, match=r"its adapter's base model, .*model, is not to be found"):
        mlmfast.predict(folder, ROWS)


def test_terminal_codes_in_labels_and_texts_stay_text(model, tmp_path, capsys):
    rows = [
        (f"ba be bi bo \x1b[2J\x9b{index}", label) for index, label in enumerate(["\x1b[31mred", "b\x07ell\u202e"] * 2)
    ]
    data, out = rows_file(tmp_path / "a.csv", [("text", "label"), *rows]), tmp_path / "out"
    held_out = rows_file(tmp_path / "b.csv", [("text", "label"), *(("bu", label) for _, label in rows)])
    runs = [
        corpora.arguments("finetune", model=model, data=data, eval_data=held_out, output=out, task="classify", steps=1),
        corpora.arguments("predict", model=out, input=data),
        corpora.arguments("embed", model=model, input=data, output=tmp_path / "a.npy", plot=tmp_path / "a.svg"),
        corpora.arguments("predict", model=out, input=tmp_path / "\x1b[2J.csv"),
    ]
    printed = [corpora.outcome(capsys, arguments) for arguments in runs]
    assert [code for code, *_ in printed] == [0, 0, 0, 2] and r"\x1b[31mred" in printed[0][1]
    assert not set("\x1b\x07\x9b\u202e") & set("".join(text for _, *texts in printed for text in texts))
    assert [json.loads(line)["text"] for line in printed[1][1].splitlines()] == [text for text, _ in rows]
    assert ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")


def test_memory_does_not_grow_with_rows_times_classes(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("mlmfast.inference.task_model._LOGITS_AT_ONCE", 2**16)
    names = {"id2label": {index: f"c{index}" for index in range(2000)}}
    model = corpora.checkpoint(tmp_path / "model", transformers.BertForSequenceClassification, **names)
    data = lines_file(tmp_path / "a.jsonl", [{"text": "ba", "label": f"c{index}"} for index in range(2000)])
    first = command(capsys, "evaluate", model=model, data=data, json=True)
    tracemalloc.start()
    try:
        assert command(capsys, "evaluate", model=model, data=data, json=True) == first
        assert tracemalloc.get_traced_memory()[1] < 8e6  # All the logits are 32 MB.
    finally:
        tracemalloc.stop()
    assert json.loads(first)["accuracy"] == 1 / 2000
