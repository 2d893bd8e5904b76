"""Files as people save them."""

import bz2
import gzip
import json
import lzma
import sys

import pyarrow as pa
import pytest

from mlmfast.corpus.passages import read_passages
from mlmfast.errors import UsageError
from mlmfast.labels.labelled import read_labelled
from mlmfast.readers import files
from mlmfast.readers.inputs import list_inputs
from mlmfast.readers.records import read_records
from mlmfast.settings import LabelOptions, TableOptions, Task
from tests.helpers.tables import ROWS, as_parquet, table, written

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    zstd = pytest.importorskip("backports.zstd")

pytestmark = pytest.mark.host


def read(path, task=Task.CLASSIFY, **options):
    return read_labelled([path], LabelOptions(**options), task).records


SAME = {
    "clean.csv": table(),
    "bom.csv": "\ufeff" + table(),
    "crlf.csv": table().replace("\n", "\r\n"),
    "cr.csv": table().replace("\n", "\r"),
    "blank_rows.csv": "\n" + table([ROWS[0], (), ("", ""), *ROWS[1:], ()]),
    "semicolons.csv": table(delimiter=";"),
    "hinted.csv": "sep=|\n" + table(delimiter="|"),
    "tabs.csv": table(delimiter="\t"),
    "commas.tsv": table(),
    "quoted.tsv": table(delimiter="\t"),
    "CAPITALS.CSV": table(header=(" Text", "LABEL ")),
    "no_header.csv": table(header=None),
    "indexed.csv": table([(index, *own[::-1]) for index, own in enumerate(ROWS)], ("", "label", "text")),
    "zipped.csv.gz": gzip.compress(table().encode(), mtime=0),
    "zipped.csv.bz2": bz2.compress(table().encode()),
    "zipped.csv.xz": lzma.compress(table().encode()),
    "two_frames.csv.zst": zstd.compress(table(ROWS[:2]).encode()) + zstd.compress(table(ROWS[2:], None).encode()),
    "double_return.csv": table().replace("pos\n", "pos\r\r\n").replace("label\n", "label\r\r\n"),
    "typed.csv": "label, text\n" + "".join(f'{b}, "{a.replace(chr(34), chr(34) * 2)}"\n' for a, b in ROWS),
    "title.csv": "Reviews, as of March\n\n" + table(),
    "padded_title.csv": "Reviews,\n,\n" + table(),
    "title_and_semicolons.csv": "Reviews\nExported on Monday\n" + table(delimiter=";"),
    "joined.csv": table(ROWS[:2]) + "\ufeff" + table(ROWS[2:]),
    "array.json": json.dumps([{"text": a, "label": b} for a, b in ROWS], indent=2),
    "dated.parquet": as_parquet(
        when=pa.array([2**62] * 4, pa.timestamp("us")), text=[a for a, _ in ROWS], label=[b for _, b in ROWS]
    ),
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(json.dumps({"id": 1, "Text": a, "label": b}) for a, b in ROWS),
    "columns.parquet": as_parquet(text=[own[0] for own in ROWS], label=[own[1] for own in ROWS]),
}


@pytest.mark.parametrize("name", SAME)
def test_every_form_of_a_table_reads_alike(tmp_path, name):
    path = written(tmp_path, name, SAME[name])
    assert [(own.text, own.label) for own in read(path)] == ROWS
    passages = [own[:2] for own in read_passages(path, TableOptions())]
    assert passages == [(line, not index) for text, _ in ROWS for index, line in enumerate(text.split("\n"))]


def test_quotes_in_a_tsv_that_does_not_quote_are_text(tmp_path):
    rows = [('"Open only', "1"), ('"whole"', "0"), ('closed only"', "1")]
    path = written(tmp_path, "a.tsv", "sentence\tlabel\n" + "".join(f"{a}\t{b}\t\n" for a, b in rows))
    assert [(own.text, own.label) for own in read(path)] == rows


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("A cat,A dog,4.5\nA man,A boy,1\n", {}),
        ("A cat,A dog,4.5,\nA man,A boy,1,\n", {}),
        ("Pairs,,\n,,\nA cat,A dog,4.5\nA man,A boy,1\n", {}),
        ("A cat;A dog;4,5\nA man;A boy;1,0\n", {}),
        ("score,sentence2,sentence1\n4.5,A dog,A cat\n1,A boy,A man\n", {}),
        ("x,y,z,w\n9,A dog,A cat,4.5\n8,A boy,A man,1\n", {"text_column": "Z", "pair_column": 2, "label_column": "w"}),
    ],
)
def test_pairs_with_numbers(tmp_path, content, options):
    records = read(written(tmp_path, "a.csv", content), Task.REGRESS, **options)
    assert [(own.text, own.pair, own.label) for own in records] == [("A cat", "A dog", 4.5), ("A man", "A boy", 1.0)]


CONLLU_ROW = "{}\t{}\t_\t{}" + "\t_" * 6 + "\n"
TAGGED = {
    "tabs.conll": '#tag\tO\n"\tB-X\n\t\n#\tO\n',
    "spaces.txt": '-DOCSTART- -X- O O\n\n#tag NN B-NP O\n" NN I-NP B-X\n\n# NN O O',
    "header.tsv": 'Word\tTag\r\n#tag\tO\r\n"\tB-X\r\n\r\n\r\n#\tO\r\n',
    "named.conll": 'sent word tag\ns0 #tag O\ns0 " B-X\n\ns1 # O\n',
    "ids.tsv": 'id\ttokens\ttags\n1\t#tag "\tO B-X\n2\t#\tO\n',
    "numbered.iob2": '# text = a\n1\t#tag\tO\t-\t-\n2\t"\tB-X\t-\t-\n\n# sent_id = 2\n1\t#\tO\t-\t-\n',
    "ranges.conllu": "# newdoc\n"
    + "".join(
        CONLLU_ROW.format(*own) for own in [("1-2", "x", "_"), (1, "#tag", "O"), (2, '"', "B-X"), (2.1, "y", "O")]
    )
    + "\n"
    + CONLLU_ROW.format(1, "#", "O"),
    "lists.jsonl": '{"tokens": ["#tag", "\\""], "ner_tags": ["O", "B-X"]}\n{"tokens": ["#"], "ner_tags": ["O"]}',
    "text_lists.csv": "tokens,tags\n\"['#tag', '\"\"']\",\"['O' 'B-X']\"\n['#'],['O']\n",
    "comments.conll": '# sentence1\n#tag O\n" B-X\n\n#id 2\n# source: a b c\n# O\n',
    "double_return.conll": '#tag\tO\r\r\n"\tB-X\r\r\n\r\r\n#\tO\r\r\n',
    "plus.conllup": '# global.columns = ID LEMMA FORM UPOS NER\n1\tx\t#tag\tX\tO\n2\ty\t"\tX\tB-X\n\n1\tz\t#\tX\tO\n',
    "nested.tsv": '#\tsource\t[2020]\n1\t#tag\tO\tO\n2\t"\tB-X\tO\n\n1\t#\tO\tO\n',
    "joined.tsv": 'word\ttag\n#tag\tO\n"\tB-X\n\nword\ttag\n#\tO\n',
    "form_first.conllup": '# global.columns = FORM ID NER\nx\t1-2\t_\n#tag\t1\tO\n"\t2\tB-X\ny\t2.1\t_\n\n#\t1\tO\n',
    "both.jsonl": '{"text": "#tag\\"", "tokens": ["#tag", "\\""], "tags": ["O", "B-X"]}\n'
    '{"text": "#", "tokens": ["#"], "tags": ["O"]}',
    "cells.csv": 'text,tags\n"#tag """,O B-X\n#,O\n',
}


@pytest.mark.parametrize("name", TAGGED)
def test_every_form_of_tagged_text_reads_alike(tmp_path, name):
    records = read(written(tmp_path, name, TAGGED[name]), Task.TAG)
    assert [(own.words, own.label) for own in records] == [(["#tag", '"'], ["O", "B-X"]), (["#"], ["O"])]


@pytest.mark.parametrize(
    ("name", "content", "starts"),
    [
        ("a.txt", "\ufeffone\r\ntwo\r\n \r\n\r\nthree", [True, False, True]),
        ("a.raw", " \n = A = \n \n one\n \n = = B = = \n \n = C = \n", [True, False, False, True]),
        ("a.conll", "a O\n\nb O\n\n-DOCSTART- O\n\nc O\n", [True, False, True]),
    ],
)
def test_where_documents_start(tmp_path, name, content, starts):
    assert [own.starts_document for own in read_passages(written(tmp_path, name, content), TableOptions())] == starts


def test_a_decimal_comma_is_no_separator_and_a_quoted_empty_text_is_a_row(tmp_path):
    records = read(written(tmp_path, "a.csv", "a b;2,7\nc d;-1,5\n"), Task.REGRESS)
    assert [(own.text, own.label) for own in records] == [("a b", 2.7), ("c d", -1.5)]
    records = read_records([written(tmp_path, "b.csv", 'text\na\n""\n\nb\n')], TableOptions(), None)
    assert [own.text for own in records] == ["a", "", "", "b"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "shift_jis"])
@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.conll.gz"])
def test_another_encoding_is_refused_until_it_is_named(tmp_path, encoding, name):
    word = "猫" if encoding == "shift_jis" else "café"
    content = {"a.csv": f"text,label\n{word},O\n", "a.json": f'[{{"text": "{word}", "label": "O"}}]'}
    data = content.get(name, f"{word} O\n").encode(encoding)
    path = written(tmp_path, name, gzip.compress(data) if name.endswith(".gz") else data)
    with pytest.raises(UsageError, match=r":\d: byte 0x.. is not UTF-8 text; .* --encoding"):
        read(path, Task.TAG)
    assert [record.text for record in read(path, Task.TAG, encoding=encoding)] == [word]


def test_a_first_word_that_is_a_columns_name_is_a_word(tmp_path):
    content = "1\tWord\tclass\tNOUN" + "\t_" * 6 + "\n" + CONLLU_ROW.format(2, "ends", "VERB")
    (record,) = read(written(tmp_path, "a.conllu", content), Task.TAG)
    assert (record.words, record.label) == (["Word", "ends"], ["NOUN", "VERB"])


def test_each_line_of_a_text_file_is_a_text_blank_ones_too(tmp_path):
    records = read_records([written(tmp_path, "a.txt", "a, b\r\n\r\nc\u2028d\n")], TableOptions(), None)
    assert [own.text for own in records] == ["a, b", "", "c\u2028d"]


def test_a_folder_gives_its_data_files_in_order(tmp_path):
    def listed(folder, **options):
        return list_inputs(folder, "data", TableOptions(**options))

    for name in ("b.txt", "a/z.jsonl.gz", ".git/c.txt", "LICENSE.txt", "README.md", "._b.txt", "_SUCCESS", "logo.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert listed(tmp_path) == [tmp_path / "a/z.jsonl.gz", tmp_path / "b.txt"]
    (tmp_path / "a/up").symlink_to(tmp_path)
    assert [own.name for own in listed(tmp_path / "a")] == ["b.txt", "z.jsonl.gz"]
    (tmp_path / "notes").touch()
    with pytest.raises(UsageError, match=r"1 file.* may be data or not: notes; .* --files"):
        listed(tmp_path)
    assert listed(tmp_path, files="n*") == [tmp_path / "notes"]


BAD = [
    ("a.csv", b"text,label\nok,1\ncaf\xe9,0\n", {}, r"a.csv:3: byte 0xe9 is not UTF-8"),
    ("a.csv", "text,label\n".encode("utf-16"), {}, r"a.csv:1: byte 0xff is not UTF-8"),
    ("a.csv", "text,label\n" + "x" * 300 + ",1\n", {}, r"a.csv:2: the line is past the limit of 200 characters"),
    ("a.csv", 'text,label\n"a\nb",1\nc,d,0\n', {}, r"a.csv:4: the row has 3 columns, but the first has 2"),
    ("a.csv", 'text,label\na,1\n"b,0\nc,1\n', {}, r"a.csv:3: unexpected end of data"),
    ("a.csv", "text,label\n", {}, r"a.csv: holds no labelled text"),
    ("a.csv", "text,label\na,\n", {}, r"holds no labelled text"),
    ("a.csv", table(), {"encoding": "utf9"}, r"--encoding is 'utf9'"),
    ("a.csv.zst", zstd.compress(table().encode())[:-9], {}, r"a.csv.zst: the zstd data is damaged"),
    ("a.csv.xz", table(), {}, r"a.csv.xz: the xz data is damaged"),
    ("a.zip", "", {}, r"a.zip: is an archive"),
    ("a.json", '[{"text": "a", "label": 1},\n{"text": ]', {}, r"a.json:2: not one JSON object"),
    ("a.json", '[{"text": "a", "label": 1}, 7]', {}, r"a.json\[1]: not an object"),
    ("a.conll", "a B-X O\nb O B-Y\n", {"task": Task.TAG}, r"could be in any of columns 2, 3"),
    ("a.csv", table(), {"text_column": "body"}, r"a.csv:1: --text-column 'body' matches no column; .* 'text', 'label'"),
    ("a.csv", "a b c d,N/A\ne f,1\n", {}, r"a.csv:1: the first row may be names or data"),
    ("a.csv", "a b,c d\ne f,g h\n", {}, r"a.csv:1: .* give --header or --no-header"),
    ("a.csv", "title,body,label\na b,c d,1\n", {}, r"the text could be any of 'title', 'body'; give --text-column"),
    ("a.csv", "text,stars,useful\na b,1,0\n", {}, r"the label could be any of 'stars', 'useful'; give --label-column"),
    ("a.csv", "text\na b\n", {}, r"a.csv:1: found no label column"),
    ("a.csv", table(), {"task": Task.REGRESS}, r"a.csv:2: the label 'pos' is not a number; .* --task classify"),
    ("a.csv.gz", gzip.compress(table().encode(), mtime=0)[:-9], {}, r"a.csv.gz: the gzip data is damaged"),
    ("a.jsonl", '{"text": "a", "label": 1}\n{"text": \n', {}, r"a.jsonl:2: not one JSON object"),
    ("a.jsonl", '{"text": "\\ud83d", "label": 1}', {}, r"a.jsonl:1: .* is not a character"),
    ("a.jsonl", '{"text": {}, "label": 1}', {}, r"a.jsonl:1: the text is a dict"),
    ("a.parquet", "text,label\n", {}, r"a.parquet: .*Parquet"),
    ("a.csv", "text,2020\na b,1\n", {}, r"a.csv:1: the first row may be names"),
    ("a.tsv", 'text\n"a\nb"\n', {"format": "tsv"}, r"a.tsv:2: the quote may be text or span lines"),
    ("a.csv", "words,tags\na,O\nb,B-X\n", {"task": Task.TAG}, r"each row has one word"),
    ("a.csv", "words,tags\n['a' 'b'],['O']\n", {"task": Task.TAG}, r"a.csv:2: 2 words have 1 tags"),
    ("a.xlsx", "", {}, r"a.xlsx: it could not be read as a workbook"),
    ("a.dat", "", {}, r"a.dat: .* give --format"),
    ("a.csv", "a b\nc d,1\ne f,0\n", {}, r"a.csv:1: this may be a title, or a row that lacks a column"),
    ("a.csv", "text,n\n" + "".join(f"a b,{n}\n" for n in range(9)), {}, r"'n' may be the label, or only the rows'"),
    ("a.conll", "a\tO\nb\n", {"task": Task.TAG}, r"a.conll:2: the row has 1 columns"),
    ("a.conll", "a NN x\nb VB y\n", {"task": Task.TAG}, r"a.conll:1: .* any of columns 2, 3; give --label-column"),
    ("a.conll", "a O\n", {}, r"suits --task tag"),
]


@pytest.mark.parametrize(("name", "content", "options", "message"), BAD, ids=[own[3] for own in BAD])
def test_a_bad_file_gets_one_line_with_its_place_and_cause(tmp_path, monkeypatch, name, content, options, message):
    monkeypatch.setattr(files, "RECORD_LIMIT", 200)
    with pytest.raises(UsageError, match=message) as error:
        read(written(tmp_path, name, content), **options)
    assert "\n" not in str(error.value)
