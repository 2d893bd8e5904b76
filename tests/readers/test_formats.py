"""Which format a file is read as, and which of its columns and rows: the clean file's result, or a question."""

import datetime
import gzip
import json
import pickle
import zipfile

import pyarrow as pa
import pytest
from pyarrow import parquet

from mlmfast.corpus.passages import read_passages
from mlmfast.errors import UsageError
from mlmfast.readers.inputs import list_inputs, text_fingerprint
from mlmfast.readers.records import read_records
from mlmfast.settings import PredictSettings, TableOptions
from tests.helpers.tables import ROWS, as_parquet, labels_of, read, table, written

pytestmark = pytest.mark.host


def texts(data, **options):
    settings = TableOptions(**options)
    return [record.text for record in read_records(list_inputs(data, "input", settings), settings, None)]


def labelled(data, **options):
    return [(record.text, record.label) for record in read(data, **options).records]


def workbook(path, **sheets):
    book = pytest.importorskip("openpyxl").Workbook()
    pytest.importorskip("python_calamine")
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


@pytest.mark.parametrize("name", ["a.xlsx", "a.csv", "a"])
@pytest.mark.parametrize("above", [[], [["Reviews"], []]], ids=["plain", "title"])
def test_a_workbook_is_its_csv_file_under_any_name(tmp_path, name, above):
    rows = [[None, *row] for row in [*above, ("text", "label"), *ROWS[:2], (), *ROWS[2:]]]
    workbook(tmp_path / name, empty=[], notes=[["Exported today"]], reviews=rows)
    assert labelled(tmp_path / name) == ROWS
    assert texts(tmp_path / name) == [ROWS[0][0], ROWS[1][0], "", ROWS[2][0], ROWS[3][0]]


def test_a_workbooks_numbers_dates_merged_cells_and_sheets(tmp_path):
    path, day = tmp_path / "a.xlsx", datetime.datetime(2020, 1, 2, 3, 4)
    rows = [("when", "text", "label"), (day, "a b", 12345678901), (day, 1.25, None), (day, "c d", 0.5)]
    book = workbook(path, notes=[["text", "label"]], Train=rows)
    book["Train"].merge_cells("C2:C3")
    book.save(path)
    with pytest.raises(UsageError, match="any of the sheets 'notes', 'Train'; give --sheet"):
        labelled(path)
    expected = [("a b", "12345678901"), ("1.25", "12345678901"), ("c d", "0.5")]
    assert labelled(path, sheet="train") == labelled(path, sheet=2) == expected
    assert len({text_fingerprint([path], TableOptions(sheet=sheet)) for sheet in ("1", "2")}) == 2
    book["notes"].sheet_state = "hidden"
    book["Train"]["C4"] = "pos"
    book.save(path)
    with pytest.raises(UsageError, match=r"a\.xlsx:4: the label 'pos' is not a number"):
        labels_of(path, "regress")
    book["Train"]["XFD1048576"] = "far away"
    book.save(path)
    with pytest.raises(UsageError, match=r"could not be read as a workbook .*limit"):
        labelled(path)


def test_a_parquet_folder_is_one_table_with_its_partitions(tmp_path):
    columns = {"text": [f"a text {n}" for n in range(6)], "verdict": ["a b", "c/d"] * 3}
    parquet.write_to_dataset(pa.table(columns), tmp_path, partition_cols=["verdict"])
    for name in ("_SUCCESS", "_common_metadata", ".part-0.crc", "_old/part.parquet"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        written(tmp_path, name, as_parquet(text=["stale"]))
    part = next(tmp_path.glob("verdict=a*/*"))
    part.rename(part.with_name("000000_0"))  # as Hive names them
    assert sorted(labelled(tmp_path)) == list(zip(*columns.values(), strict=True))
    written(part.parent, "more.parquet", as_parquet(body=["a text elsewhere"]))
    with pytest.raises(UsageError, match=r"lacks the column '(text|body)'; give such files one by one"):
        labelled(tmp_path)


def test_a_label_in_the_name_of_a_csv_files_folder_is_not_passed_over(tmp_path):
    (tmp_path / "label=pos").mkdir()
    written(tmp_path / "label=pos", "a.csv", "text,year\na b,2020\nc d,2021\n")
    with pytest.raises(UsageError, match="in the name of the folder label=pos; give --label-column"):
        labelled(tmp_path)


OBJECTS = [{"text": text, "label": label} for text, label in ROWS]
DISGUISED = {
    "jsonl": "".join(f"{json.dumps(row)}\n" for row in OBJECTS),
    "jsonl array": json.dumps(OBJECTS, indent=1),
    "csv": table(),
    "csv without a header": "a b,x\nc d,y\ne f,x\ng h,y\n",
    "tsv": "a b\tc\nd e\tf\ng h\ti\n",
    "conll": "a O\nb B-X\n\nc O\n",
    "conllu": "".join(f"{n}\ta" + "\t_" * 8 + "\n" for n in (1, 2)),
    "fasta": ">a\nMKT\n",
}


@pytest.mark.parametrize("kind", DISGUISED)
def test_another_format_that_is_named_as_text_is_asked_about(tmp_path, kind):
    path, format = written(tmp_path, "a.txt", DISGUISED[kind]), kind.split()[0]
    for reader in (texts, lambda path: list(read_passages(path, TableOptions()))):
        with pytest.raises(UsageError, match=f"it looks like {format}, .* give --format {format} or --format text"):
            reader(path)
    assert texts(path, format="text") == DISGUISED[kind].splitlines()


@pytest.mark.parametrize(
    "content",
    ["Well, yes\nWell, no\nWell, so\nWell, then\n", "> You wrote\nsome words\n", "{a}\n[1] b\n", "PAR1 is a gene\n"],
)
def test_prose_is_taken_for_no_other_format(tmp_path, content):
    assert texts(written(tmp_path, "a.txt", content)) == content.splitlines()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"%PDF-1.7\n\xe2", "is a PDF document"),
        ("a.csv", gzip.compress(b"text\na", mtime=0), r"is compressed; add \.gz"),
        ("a.data", pickle.dumps(ROWS), "is a pickle"),
        ("a.db", b"SQLite format 3\0", "is an SQLite database"),
        ("a.html", b"<p>a</p>", "is HTML or XML"),
        ("a.txt", b"<!DOCTYPE html>\n", "looks like HTML or XML"),
        ("a.xls", b"text\tlabel\n", "is named as a workbook, but is none"),
        ("a.csv", b">a\nMKT\n", "looks like fasta"),
        ("a.docx", None, "is a word processor's document"),
        ("a.txt", None, "is a zip archive"),
        ("a.json", b'[{"data": {"text": "a"}, "annotations": []}]', "Label Studio's full export"),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, name, content, message):
    if content is None:
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("word/document.xml", "")
    with pytest.raises(UsageError, match=message):
        texts(tmp_path / name if content is None else written(tmp_path, name, content))


@pytest.mark.parametrize("row", ["{},a", "{}, a", "{};a", "{},", "{}"])
def test_two_stray_quotes_are_asked_about(tmp_path, row):
    cells = ["a b", '"Best film', "c d", "e f", 'a screen of 27"', "g h"]
    header = row.format("text").replace(",", ",b") if row == "{}," else row.format("text")
    path = written(tmp_path, "a.csv", "\n".join([header, *map(row.format, cells)]))
    with pytest.raises(UsageError, match=r"a\.csv:3: the quotes here and on line 6 .* --quoting or --no-quoting"):
        texts(path)
    assert texts(path, quoting=False) == cells and len(texts(path, quoting=True)) == 3


def test_prose_on_several_lines_is_one_cell(tmp_path):
    letters = ["Dear Jo,\nYes, please,\nthanks", "Well, no."]
    assert texts(written(tmp_path, "a.csv", table([(text, "x") for text in letters]))) == letters
    assert texts(written(tmp_path, "b.csv", table([(text,) for text in letters], ["text"]))) == letters
    prices = ["It cost $1,200.\nNever again", "Well, no."]
    assert texts(written(tmp_path, "c.csv", table([(text, "x") for text in prices]))) == prices


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("question", "Why{}?"),
        ("notes", "where is number {}"),
        ("b", "这是第{}个问题吗请问"),
        ("b", "MKTAYIAKQRQISFVK{}"),
    ],
)
def test_a_second_text_is_read_or_asked_about(name, other):
    rows = [{name: other.format("ABCD"[n]), "sentence": f"it is {n}", "label": n % 2} for n in range(4)]
    for reader in (texts, labelled):
        with pytest.raises(UsageError, match=f"'{name}' holds text beside 'sentence', .* give --text-column"):
            reader(rows)
    assert read(rows, text_column=name, pair_column="sentence").records[0].pair == texts(rows, text_column=2)[0]


@pytest.mark.parametrize("values", [["cheap flights"] * 300, [["a b", "c d"]] * 300, [""] * 299 + ["late"]])
def test_a_column_that_is_named_as_text_is_asked_about_whatever_it_holds(values):
    with pytest.raises(UsageError, match="'query' holds text beside 'text'"):
        labelled([{"query": value, "text": f"it is {n}", "label": n % 2} for n, value in enumerate(values)])


def test_a_row_that_its_annotator_rejected_is_asked_about():
    with pytest.raises(UsageError, match=r"data\[1]: its answer is 'reject'"):
        labelled([{"text": "a b", "label": "A", "answer": verdict} for verdict in ("accept", "reject")])


def test_an_id_that_is_a_fraction_keeps_its_spelling(tmp_path):
    options = PredictSettings(model="", input="", id_column="key")
    path = written(tmp_path, "a.jsonl", '{"key": 1.10, "text": "a"}\n{"key": 1e5, "text": "b"}')
    assert [record.id for record in read_records([path], options, None)] == ["1.10", "1e5"]


def test_ids_names_dates_and_copies_beside_the_text_are_no_second_text():
    def row(n):
        others = {"url": f"https://a.org/{n}", "author": f"Jo {'ABCD'[n]}rr", "when": f"Mon Jan {n} 10:00:00 PDT 2009"}
        return {"text": f"it is {n}", "copy": f"it is {n}", "label": n % 2, "topic": "the arts"} | others

    assert len(labelled(list(map(row, range(4))))) == 4


def test_without_a_header_an_id_is_no_second_text(tmp_path):
    path = written(tmp_path, "a.tsv", "".join(f"it is {n}\t{n % 2}\tq{n}z\n" for n in range(4)))
    with pytest.raises(UsageError, match="may be a pair of texts, or one of them no text at all; give --text-column"):
        labelled(path)
    assert read(path, text_column=1).records[0].pair is None


def test_a_text_under_a_key_that_comes_late_is_asked_about():
    with pytest.raises(UsageError, match=r"input\[200]: 'sentence' may hold text"):
        texts([{"text": "a"}] * 200 + [{"sentence": "b"}])
