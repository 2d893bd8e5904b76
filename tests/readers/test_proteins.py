"""FASTA files as people save them, ESM's tokenizer, and the commands on both."""

import csv
import gzip
import json
import random

import numpy as np
import pytest
import transformers

import mlmfast
from mlmfast.corpus import splitting
from mlmfast.corpus.store import open_store, text_fingerprint
from mlmfast.errors import UsageError
from mlmfast.readers import fasta
from mlmfast.readers.records import read_records
from mlmfast.settings import TableOptions
from mlmfast.text.tokens import Framer
from tests.helpers import corpora
from tests.helpers.corpora import command
from tests.helpers.support import tiny_stock

pytestmark = pytest.mark.host
CLEAN = ">sp|P1|A_B\nMKTAYIAKQR\n>007\nGSHM\n"
SAME = {
    "clean.fasta": CLEAN,
    "wrapped.fa": ">sp|P1|A_B\nMKTA\nYIAK\nQR\n>007\nGSHM",
    "crlf.faa": CLEAN.replace("\n", "\r\n"),
    "cr.FASTA": CLEAN.replace("\n", "\r"),
    "bom.fa": "\ufeff" + CLEAN,
    "blank_lines.fa": "\n" + CLEAN.replace("\n", "\n \n"),
    "comments.fa": "; made today\n>sp|P1|A_B\n;note\nMKTAY\n; more\nIAKQR\n>007\nGSHM\n;end\n",
    "lower_case.fa": ">sp|P1|A_B\nmktayIAKqr\n>007\ngshm\n",
    "stops.faa": ">sp|P1|A_B\nMKTAY\nIAKQR*\n>007\nGSHM\n*\n\n",
    "descriptions.fa": ">sp|P1|A_B Kinase; α > β OS=Homo\nMKTAYIAKQR\n> 007\tagent\nGSHM\n",
    "blocks.fa": " >sp|P1|A_B\n  MKTAY IAKQR \n>007\n\tGS\u00a0HM\n",
    "packed.fasta.gz": CLEAN,
}
FAULTS = {
    "Exported today\n" + CLEAN: "1: text comes before the first header",
    ">a\n\n>b\nMK\n": "1: the record 'a' has no residues",
    ">a\nMK\n>b\n*\n": "3: the record 'b' has no residues",
    ">a\nMK\n> \nMK\n": "3: the header has no id",
    ">a\nMK\nMK*\nMK\n": "3: in the record 'a', a stop (*) comes before the end",
    ">a\nMK>b\nMK\n": "2: in the record 'a', '>' is inside a line",
    ">a\n1 MK\n": "2: in the record 'a', '1' is not a residue",
    ">a\nMKß\n": "2: in the record 'a', 'ß' is not a residue",
    ">a\nMK\n>b\n" + "MKTAY\n" * 5: "3: the record is past the limit of 20 characters",
}


def records_of(*paths, **options):
    return [(own.id, own.text) for own in read_records(list(paths), TableOptions(**options), None)]


@pytest.fixture
def model(tmp_path):
    return corpora.esm_checkpoint(tmp_path / "model")


@pytest.mark.parametrize("name", SAME)
def test_a_file_as_people_save_it_gives_the_clean_files_records(name, tmp_path, caplog):
    content = SAME[name].encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert records_of(tmp_path / name) == [("sp|P1|A_B", "MKTAYIAKQR"), ("007", "GSHM")]
    assert not caplog.text


@pytest.mark.parametrize("content", FAULTS)
def test_a_fault_is_named_with_its_line(content, tmp_path, monkeypatch):
    monkeypatch.setattr(fasta, "RECORD_LIMIT", 20)
    (tmp_path / "a.fa").write_text(content, encoding="utf-8")
    with pytest.raises(UsageError) as error:
        records_of(tmp_path / "a.fa")
    assert str(error.value).startswith(f"{tmp_path / 'a.fa'}:{FAULTS[content]}")


def test_gaps_and_fasta_under_another_name_are_asked_about(tmp_path):
    (tmp_path / "a.fa").write_text(">a\nMK\n>b\nM-K\n>c\nM.K\n")
    with pytest.raises(UsageError, match=r"a\.fa:3: 'b' holds '-', .* --gaps .* --no-gaps"):
        records_of(tmp_path / "a.fa")
    assert records_of(tmp_path / "a.fa", gaps=True) == [("a", "MK"), ("b", "M-K"), ("c", "M.K")]
    assert records_of(tmp_path / "a.fa", gaps=False) == [("a", "MK"), ("b", "MK"), ("c", "MK")]
    (tmp_path / "a.txt").write_text(f">a\n{corpora.RESIDUES}\n")
    with pytest.raises(UsageError, match="give --format fasta or --format text"):
        records_of(tmp_path / "a.txt")
    assert records_of(tmp_path / "a.txt", format="fasta") == [("a", corpora.RESIDUES)]
    assert len(records_of(tmp_path / "a.txt", format="text")) == 2
    with pytest.raises(UsageError, match=r"a\.txt: it has no ids"):
        records_of(tmp_path / "a.fa", tmp_path / "a.txt")


def test_esms_tokenizer_gives_its_own_ids_for_any_text(tmp_path):
    tokenizer, rng = corpora.esm_tokenizer(tmp_path), random.Random(0)
    tokenizer.add_tokens(["[pS]"])
    pieces = [*corpora.ESM_VOCABULARY, "[pS]", *"JJjka*1<>é  \t\n\x1c\x85\u00a0\u200b", "<nul", "mask>"]
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 30))) for _ in range(400)]
    framer = Framer(tokenizer, 200)
    ids = framer.ids(texts)
    assert [framer.frame(own).input_ids.tolist() for own in ids] == tokenizer(texts).input_ids
    assert framer.frame(*ids[:2]).input_ids.tolist() == tokenizer(*texts[:2]).input_ids


@pytest.mark.parametrize("kind", ["esm", "wordpiece", "bpe"])
def test_each_record_is_its_own_example_and_each_token_a_word(kind, tmp_path):
    records, options = {"a": "MKT", "b": "GS", "long": corpora.RESIDUES * 6}, TableOptions()
    files, tokens = [tmp_path / "a.fa"], ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *corpora.RESIDUES]
    corpora.fasta(files[0], records)
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = {
        "esm": lambda: corpora.esm_tokenizer(tmp_path),
        "wordpiece": lambda: transformers.BertTokenizer(vocabulary, do_lower_case=False),
        "bpe": lambda: transformers.RobertaTokenizer(vocabulary, [], cls_token="[CLS]", sep_token="[SEP]"),
    }[kind]()
    framer = Framer(tokenizer, 102)
    chunks = splitting.whole(open_store(files, options, framer, text_fingerprint(files, options)), framer, False)
    examples = [chunks.example(index, "") for index in range(len(chunks))]
    found = ["".join(tokenizer.convert_ids_to_tokens(own.input_ids[1:-1].tolist())) for own in examples]
    assert found == ["MKT", "GS", corpora.RESIDUES * 5, corpora.RESIDUES]
    assert examples[0].word_ids.tolist() == [-1, 1, 2, 3, -1]


def test_train_and_evaluate_read_fasta_as_they_read_a_protein_in_each_document(model, tmp_path, capsys):
    (tmp_path / "a.txt").write_text("\n\n".join(corpora.proteins().values()))
    results = []
    for data in (corpora.fasta(tmp_path / "a.fasta", corpora.proteins()), tmp_path / "a.txt"):
        output = tmp_path / f"out{len(results)}"
        mlmfast.train(model, data, output, steps=2, batch_tokens=128, masking="span")
        results.append(json.loads(command(capsys, "evaluate", model=output, data=data, json=True)))
    assert results[0] == results[1]


@pytest.mark.parametrize("options", [{}, {"dimensions": 2}])
def test_embed_writes_each_records_id_beside_its_vector(model, tmp_path, capsys, options):
    records = {"007": "MKT", "-1": "GSHM" * 20, 'a,"b"': "AYIAKQR", "ação": "W"}
    given = {"model": model, "input": corpora.fasta(tmp_path / "a.fa", records), "output": tmp_path / "v.1.npy"}
    with pytest.warns(UserWarning, match="1 of 4 texts were cut to 64 tokens"):
        expected = mlmfast.Encoder.from_pretrained(model).embed(records.values())
    command(capsys, "embed", **given, **options, precision="fp32")
    vectors, table = np.load(given["output"]), tmp_path / "v.1.ids.csv"
    assert vectors.shape == (4, 2) if options else np.array_equal(vectors, expected)
    written = table.read_text(encoding="utf-8")
    assert list(csv.reader(written.splitlines())) == [["id"], ["007"], ["-1"], ['a,"b"'], ["ação"]]

    corpora.fasta(tmp_path / "a.fa", corpora.proteins(50) | {"last": "M*K"})
    assert "a stop (*)" in command(capsys, "embed", code=2, **given, **options)
    assert table.read_text(encoding="utf-8") == written and np.array_equal(np.load(given["output"]), vectors)
    (tmp_path / "a.txt").write_text("MKT\n")
    command(capsys, "embed", **given | {"input": tmp_path / "a.txt"})
    assert sorted(path.name for path in tmp_path.glob("v.*")) == ["v.1.npy", "v.1.origin.json"]


def test_a_wordpiece_model_reads_residues_apart_and_predict_keeps_the_ids(tmp_path, capsys):
    tokens, name = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *corpora.RESIDUES], tmp_path / "model"
    tiny_stock(transformers.BertForSequenceClassification).save_pretrained(name)
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.BertTokenizer(vocabulary, do_lower_case=False).save_pretrained(name)
    data = corpora.fasta(tmp_path / "a.fa", {"a": "MKT"})
    command(capsys, "embed", model=name, input=data, output=tmp_path / "a.npy", precision="fp32")
    assert np.array_equal(np.load(tmp_path / "a.npy"), mlmfast.Encoder.from_pretrained(name).embed("M K T"))
    (tmp_path / "a.txt").write_text("M K T\n")
    assert mlmfast.predict(name, data) == [{"id": "a"} | mlmfast.predict(name, tmp_path / "a.txt")[0]]
    assert "a.fa: FASTA holds no labels" in command(capsys, "evaluate", code=2, model=name, data=data)


def word_piece_checkpoint(folder):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *corpora.RESIDUES]
    tiny_stock(transformers.BertForMaskedLM).save_pretrained(folder)
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.BertTokenizer(vocabulary, do_lower_case=False).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("make", [corpora.esm_checkpoint, word_piece_checkpoint])
def test_a_tables_proteins_are_read_as_fastas_are(make, tmp_path, capsys):
    model, records = make(tmp_path / "model"), corpora.proteins()
    data = corpora.fasta(tmp_path / "a.fa", records)
    rows = [{"sequence": f"{own.lower()}*", "label": own[0] < "K"} for own in records.values()]
    (table := tmp_path / "a.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    mlmfast.finetune(model, table, tmp_path / "tuned", task="classify", steps=1)
    results = []
    for given in (data, table):
        command(capsys, "embed", model=model, input=given, output=tmp_path / "a.npy")
        scores = [answer["score"] for answer in mlmfast.predict(tmp_path / "tuned", given)]
        results.append(
            (np.load(tmp_path / "a.npy").tolist(), scores, command(capsys, "evaluate", model=model, data=given))
        )
    assert results[0] == results[1] and len(set(results[0][1])) > 20


@pytest.mark.parametrize("make", [corpora.esm_checkpoint, word_piece_checkpoint])
def test_a_tagger_gives_each_residue_a_tag(make, tmp_path):
    model, records = make(tmp_path / "model"), corpora.proteins(6)
    rows = [{"sequence": own, "tags": "".join("HC"[residue < "K"] for residue in own)} for own in records.values()]
    mlmfast.finetune(model, rows, tmp_path / "out", task="tag", steps=1)
    for given in (corpora.fasta(tmp_path / "a.fa", records), rows):
        assert [answer["words"] for answer in mlmfast.predict(tmp_path / "out", given)] == list(
            map(list, records.values())
        )


def test_data_that_is_mostly_unknown_tokens_is_refused(tmp_path, capsys):
    model = corpora.checkpoint(tmp_path / "model", transformers.BertForSequenceClassification)
    rows = [{"text": own, "label": index % 2} for index, own in enumerate(corpora.proteins().values())]
    (data := tmp_path / "a.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    for name, options in {
        "train": {"data": data, "output": tmp_path / "out"},
        "finetune": {"data": data, "output": tmp_path / "out", "task": "classify"},
        "evaluate": {"data": data},
        "predict": {"input": data},
        "embed": {"input": data, "output": tmp_path / "a.npy"},
    }.items():
        assert "100% of the tokens are unknown to the model" in command(capsys, name, model=model, code=2, **options)
    assert len(mlmfast.predict(model, [{"text": "ba be 😀 😀 😀"}] * 5)) == 5
    with pytest.raises(UsageError, match="of the tokens are unknown"):  # Here the first rows do not show it.
        mlmfast.predict(model, [{"text": "ba"}] * 1000 + rows * 100)
