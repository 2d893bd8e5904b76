"""What the commands write: answers that can be read again, ids, permissions, side files, and what stays private."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import transformers

import mlmfast
from mlmfast.errors import UsageError
from mlmfast.writing import whole_file
from tests.helpers import corpora
from tests.helpers.corpora import command
from tests.helpers.examples import rows_file
from tests.helpers.tables import read

pytestmark = pytest.mark.host
TEXTS = [
    "ba be , bi .",
    "=ba be bi bo",
    "'@da de di do",
    'ka "ke",ki\nko,ku\nla,le',
    None,
    "mu ma\r\nme mi",
    "na ne ni no",
]
HEADS = {
    "classify": {"id2label": dict(enumerate(["None", "-1", "=A1", "a|b"]))},
    "multilabel": {"id2label": dict(enumerate(["None", "+", "sea sky"])), "problem_type": "multi_label_classification"},
    "multilabel with marks": {
        "id2label": dict(enumerate(["a|b", "c, d"])),
        "problem_type": "multi_label_classification",
    },
    "regress": {"num_labels": 1},
    "tag": {"id2label": dict(enumerate(["O", "B-A", "I-A", "B-Z", "I-Z"]))},
    "tag each word": {"id2label": dict(enumerate(["NOUN", "VERB"]))},
}


def head_for(folder, name):
    kind = transformers.BertForTokenClassification if "tag" in name else transformers.BertForSequenceClassification
    model = kind.from_pretrained(corpora.checkpoint(folder, kind, initializer_range=0.3, **HEADS[name]))
    logits = model(**corpora.tokenizer()(corpora.STEMS[:12], return_tensors="pt")).logits
    model.classifier.bias.data -= logits.flatten(0, -2).mean(0)  # so that its answers vary
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("ending", ["jsonl", "csv", "tsv"])
@pytest.mark.parametrize("name", HEADS)
def test_each_output_of_predict_can_be_evaluated_and_trained_on(name, ending, tmp_path, capsys):
    model, task, output = head_for(tmp_path / "model", name), name.split()[0], tmp_path / f"answers.{ending}"
    rows = [{"key": f"k{at}", "text": text} for at, text in enumerate(TEXTS + corpora.WORDS[:12])]
    if task == "regress":
        rows = [row | {"text_pair": "bo bu"} for row in rows]
    mlmfast.predict(model, rows, output, id_column="key")
    scores = json.loads(command(capsys, "evaluate", model=model, data=output, json=True))
    assert scores[{"regress": "pearson", "tag": "f1"}.get(task, "accuracy")] == pytest.approx(1)
    records = read(output, task).records
    assert ["".join(own.text.split()) for own in records[:5]] == ["".join(text.split()) for text in TEXTS[:6] if text]
    assert len(records) == len(rows) - 1 and (records[0].pair is not None) == (task == "regress")
    mlmfast.finetune(model, output, tmp_path / "out", task=task, steps=1)
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").takes_pairs == (task == "regress")


def test_an_answer_whose_entities_alone_were_corrected_is_asked_about():
    row = {"text": "ba be", "words": ["ba", "be"], "tags": ["B-A", "O"]}
    row["entities"] = [{"text": "be", "label": "A", "start": 3, "end": 5}]
    with pytest.raises(UsageError, match="its tags and its entities differ; give --label-column"):
        read([row], "tag")
    assert read([row], "tag", label_column="entities").records[0].label == ["O", "B-A"]


@pytest.mark.filterwarnings("ignore:mlmfast. . of . texts were cut")
def test_an_answer_says_whether_its_text_was_cut_and_a_missing_text_has_none(tmp_path, capsys):
    rows = [{"text": text} for text in ("ba " * 62, "ba " * 63, "NULL", "")]
    answers = mlmfast.predict(head_for(tmp_path / "a", "multilabel"), rows)
    assert [answer["truncated"] for answer in answers] == [False, True, False, False]
    assert [[own[name] is None for name in ("label", "labels", "score")] for own in answers[1:3]] == [
        [False] * 3,
        [True] * 3,
    ]
    scorer, data = (
        head_for(tmp_path / "b", "regress"),
        rows_file(tmp_path / "a.csv", [["text"], [""], ["be"], ["ba " * 63]]),
    )
    ranked = [json.loads(line) for line in command(capsys, "rerank", model=scorer, input=data, query="bi").splitlines()]
    assert (ranked[-1]["index"], ranked[-1]["score"]) == (0, None)
    assert {own["index"]: own["truncated"] for own in ranked} == {0: False, 1: False, 2: True}
    assert mlmfast.Encoder.from_pretrained(scorer).rerank("bi", "ba " * 63)[0].truncated


def test_a_texts_score_covers_all_of_it(tmp_path):
    encoder = mlmfast.Encoder.from_pretrained(corpora.checkpoint(tmp_path / "model"), max_length=10)
    short, long, other_end = encoder.score(["ba " * 8, "ba " * 80, "ba " * 79 + "be"])
    assert long == pytest.approx(10 * short, rel=0.1) and long != other_end


@pytest.fixture
def embed(tmp_path, capsys):
    model = corpora.checkpoint(tmp_path / "model")
    data = rows_file(tmp_path / "a.csv", [("key", "text"), ("007", "ba"), ("k", "be"), ("-1", "bi bo")])
    return lambda name="v.npy", **options: command(
        capsys, "embed", model=model, output=tmp_path / name, **{"input": data} | options
    )


def test_an_id_is_never_changed(embed, tmp_path):
    from pyarrow import parquet

    data = rows_file(tmp_path / "b.csv", [("key", "text"), ("k", "ba"), ("-wtIM", "be"), ("@jo", "bi")])
    assert "b.csv:3: a spreadsheet would run the id '-wtIM'" in embed(input=data, id_column="key", code=2)
    embed("v.parquet", input=data, id_column="key")
    assert parquet.read_table(tmp_path / "v.parquet")["id"].to_pylist() == ["k", "-wtIM", "@jo"]
    with pytest.raises(UsageError, match=r"give an --output that ends in \.jsonl"):
        mlmfast.predict(head_for(tmp_path / "head", "regress"), data, tmp_path / "out.tsv", id_column="key")


def test_side_files_go_with_their_output_and_no_other_file_is_replaced(embed, tmp_path):
    def names():
        return sorted(path.name for path in tmp_path.glob("v.*"))

    both = {"id_column": "key", "dimensions": 2}
    for _ in range(2):
        embed(**both)
    assert names() == ["v.ids.csv", "v.npy", "v.origin.json", "v.pca.npz"]
    assert "v.pca.npz is not from the present v.parquet" in embed("v.parquet", dimensions=2, code=2)
    embed(projection=tmp_path / "v.pca.npz")
    assert names() == ["v.npy", "v.origin.json", "v.pca.npz"]
    embed()
    assert names() == ["v.npy", "v.origin.json"]
    for name in ("v.ids.csv", "v.pca.npz"):
        (tmp_path / name).write_text("my notes\n")
        assert f"{name} is not from the present v.npy" in embed(**both, code=2)
        embed()
        assert (tmp_path / name).read_text() == "my notes\n"
        (tmp_path / name).unlink()


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_file_keeps_its_permissions_from_the_first_byte(tmp_path, mode):
    (path := tmp_path / "a").touch()
    path.chmod(mode)
    with whole_file(path) as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == mode
    assert path.stat().st_mode & 0o777 == mode


WRITER = """
import os, pathlib, sys
from mlmfast.writing import whole_file
with whole_file(pathlib.Path("a")), whole_file(pathlib.Path("b")):
    os.kill(os.getpid(), int(sys.argv[1]))
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_leaves_no_partial_file_or_the_next_run_removes_it(tmp_path, number):
    reset = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)  # noqa: E731
    assert (
        subprocess.run([sys.executable, "-c", WRITER, str(int(number))], cwd=tmp_path, preexec_fn=reset).returncode
        == -number
    )
    assert len(list(tmp_path.iterdir())) == (2 if number == signal.SIGKILL else 0)
    with whole_file(tmp_path / "a"):
        for path in tmp_path.iterdir():
            os.utime(path, (0, time.time() - 9))
        with whole_file(tmp_path / "a"), whole_file(tmp_path / "b"):  # The first writer's own file is left to it.
            pass
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


PRIVATE = ["jo.roe@example.org", "000-12-3456", "Tr0ub4dor&3", "O'Roe", "Roe.", "!#$%&*", "J.X.Q.", "4111111111111111"]


def saved_text(folder):
    return "".join(path.read_text() for path in folder.glob("*.json*"))


def test_a_taggers_folder_holds_no_word_of_its_data(tmp_path):
    rows = [{"tokens": f"{'ba be ' * 9}3 - 4 . @ & ' ! bi".split(), "tags": ["O"] * 27}] * 20
    rows += [{"tokens": ["ba", word, "be"], "tags": ["O", "B-A", "O"]} for word in PRIVATE] * 3
    mlmfast.finetune(corpora.checkpoint(tmp_path / "model"), rows, tmp_path / "out", task="tag", steps=1)
    assert "word_rules.json" in os.listdir(tmp_path / "out")
    assert not [word for word in PRIVATE if word in saved_text(tmp_path / "out")]


def test_a_new_vocabulary_can_spell_addresses_and_long_numbers_but_does_not_hold_them(tmp_path):
    (tmp_path / "a.txt").write_text("ba be 4111111111111111 and joroe@example.org in 2020 .\n" * 50)
    options = {"from_scratch": True, "vocab_size": 300, "steps": 1}
    mlmfast.train(corpora.checkpoint(tmp_path / "model"), tmp_path / "a.txt", tmp_path / "out", **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert [word for word in ("41111", "joroe", "example", "2020") if word in str(tokenizer.get_vocab())] == ["2020"]
    assert not np.isin(tokenizer("4111111111111111 joroe@example.org").input_ids, tokenizer.unk_token_id).any()
