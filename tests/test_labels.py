"""Labels as people write them: missing ones, numbers, lists, and the names that a dataset declares."""

import json

import pytest

from mlmfast.data.classes import CLASS_LIMIT, class_names, in_order_of_head
from mlmfast.data.inputs import list_inputs
from mlmfast.data.labelled import Labelled, read_labelled
from mlmfast.data.records import Record
from mlmfast.errors import UsageError
from mlmfast.settings import LabelOptions, Task
from tests.test_readers import table, written

pytestmark = pytest.mark.host
NAN = float("nan")


def read(data, task="classify", known=(), **options):
    return read_labelled(list_inputs(data, "data"), LabelOptions(**options), Task(task), known)


def labels_of(data, task="classify", **options):
    return [record.label for record in read(data, task, **options).records]


def rows(labels):
    return [{"text": f"a text {index}", "label": label} for index, label in enumerate(labels)]


def classes_of(data, task="classify", **options):
    return class_names(read(data, task, **options), Task(task), options.get("keep_label", ()))


@pytest.mark.parametrize("spelling", [None, NAN, "", " ", "nan", "NaN", "null", "NULL", "None", "NA", "N/A", "#N/A"])
@pytest.mark.parametrize(("task", "good"), [("classify", ["x", "y"]), ("regress", [1.5, 2.0])])
def test_a_missing_label_or_text_is_counted_and_skipped(spelling, task, good, caplog):
    data = [*rows([*good, spelling, *good, spelling]), {"text": spelling, "label": good[0]}, {"label": good[0]}]
    assert labels_of(data, task) == good * 2
    assert "data[2]: the label is missing, or is one to skip; 2 such row(s) skipped" in caplog.text
    assert "data[6]: the text is missing; 2 such row(s) skipped" in caplog.text


def test_none_is_a_class_where_it_is_frequent_known_or_kept(caplog):
    rare, frequent = rows(["joy", "fear"] * 4 + ["None"]), rows(["joy", "fear", "None"] * 3)
    assert "None" not in labels_of(rare) and "if 'None' is a class, give --keep-label None" in caplog.text
    assert labels_of(rare, keep_label="None")[-1] == labels_of(rare, known=["joy", "None"])[-1] == "None"
    assert "None" in labels_of(frequent) and "3 rows have the label 'None', so it is a class" in caplog.text
    assert "None" not in labels_of(frequent, skip_label="None") + labels_of(frequent, known=["joy", "fear"])


@pytest.mark.parametrize(("mark", "others"), [(-1, [0, 1, 2]), (-1.0, [0, 1]), ("-", ["x", "y"]), ("?", ["x", "y"])])
def test_a_mark_of_no_label_is_counted_and_can_be_left_out(mark, others, caplog):
    data, name = rows([*others, mark, mark]), "-1" if mark == -1 else mark
    assert classes_of(data, skip_label=mark) == list(map(str, others)) and "stands for" not in caplog.text
    assert name in classes_of(data, keep_label=[name]) and "stands for" not in caplog.text
    assert name in classes_of(data)
    assert f"data[{len(others)}]: 2 row(s) have the label '{name}'" in caplog.text
    assert f"--skip-label={name} leaves them out" in caplog.text


def test_minus_one_beside_one_alone_is_a_class(caplog):
    assert classes_of(rows([1, -1])) == ["-1", "1"] and not caplog.text


@pytest.mark.parametrize(
    ("separator", "cells", "expected"),
    [
        ("\t", ["0,5", "-1,25", "3"], [0.5, -1.25, 3]),
        (",", ["0,5", "1,250"], [0.5, 1.25]),
        (";", ["1,250", "3"], [1.25, 3]),
        (";", ["1.250,5", "2.100", "75,5", "1.000.000"], [1250.5, 2100, 75.5, 1e6]),
        (",", ["1,250.5", "2,100", "0.125"], [1250.5, 2100, 0.125]),
        (",", ["1.250", "980"], [1.25, 980]),
        (";", ["1.250", "0.5", "3"], [1.25, 0.5, 3]),
        (";", ["1 250,5", "−2", "1'000", "1,5e2"], [1250.5, -2, 1000, 150]),
        (";", ["1.250", "980", "75,5"], '"1.250" could be 1250 or 1.25'),
        (";", ["1.250", "980"], '"1.250" could be'),
        ("\t", ["1,250", "980"], '"1,250" could be'),
        (",", ["1", "inf"], "'inf' is not a number"),
        (",", ["1", "1,2,3"], "'1,2,3' is not a number"),
    ],
)
def test_numbers_in_any_notation_or_a_refusal(tmp_path, separator, cells, expected):
    path = written(tmp_path, "a.csv", table([("a b", cell) for cell in cells], ("text", "score"), delimiter=separator))
    if isinstance(expected, list):
        assert labels_of(path, "regress") == expected
    else:
        with pytest.raises(UsageError, match=rf"a.csv:\d: the label {expected}"):
            labels_of(path, "regress")


SETS = [["sea"], ["sea", "sky"], [], ["food", "sky"]]
SPELLED_SETS = {
    "lists": SETS,
    "another order": [["sea", "sea"], ("sky", "sea"), [], {"sky", "food"}],
    "python": list(map(str, SETS)),
    "json": list(map(json.dumps, SETS)),
    "numpy": ["['sea']", "['sea' 'sky']", "[]", "['food' 'sky']"],
    "unquoted": ["[sea]", "[sea, sky]", "[]", "[food, sky]"],
    "pandas": ["sea", "sea|sky", NAN, "food|sky"],
    "mixed": ["sea", "sea, sky", "", "food|sky"],
    **{repr(mark): [mark.join(labels) for labels in SETS] for mark in ("|", ";", ",", ", ", " ")},
}


@pytest.mark.parametrize("name", SPELLED_SETS)
def test_every_spelling_of_several_labels_reads_alike(name):
    assert labels_of(rows(SPELLED_SETS[name]), "multilabel") == SETS


def test_columns_and_lists_of_flags():
    flags = [{name: int(name in labels) for name in ("sky", "sea", "food")} for labels in SETS]
    data = [{"id": index, "text": f"a text {index}"} | row for index, row in enumerate(flags)]
    assert labels_of(data, "multilabel") == SETS and classes_of(data, "multilabel") == ["food", "sea", "sky"]
    assert labels_of(data, "multilabel", label_column="sea, food") == [["sea"], ["sea"], [], ["food"]]
    assert labels_of([*data, data[0] | {"sea": None}], "multilabel") == SETS
    assert labels_of(rows([list(row.values()) for row in flags]), "multilabel") == [["1"], ["0", "1"], [], ["0", "2"]]
    assert labels_of(rows([[0, 1], [1, 0]]), "multilabel") == [["0", "1"]] * 2
    with pytest.raises(UsageError, match=r"data\[4]: the label 'sea' is 2, but must be 0 or 1"):
        labels_of([*data, data[0] | {"sea": 2}], "multilabel")
    assert labels_of(data, "multilabel", label_column="sky") == [[], ["sky"], [], ["sky"]]


def test_a_name_with_a_space_or_a_comma_stays_whole():
    assert labels_of(rows(["science fiction", "drama"]), "multilabel") == [["science fiction"], ["drama"]]
    assert labels_of(rows(["Arts, crafts|Sport", "Sport"]), "multilabel") == [["Arts, crafts", "Sport"], ["Sport"]]
    assert labels_of(rows(["Arts, crafts"]), "multilabel", known=["Arts, crafts"]) == [["Arts, crafts"]]


@pytest.mark.parametrize("name", ["lists", "python", "json", "numpy", "unquoted"])
def test_classify_refuses_lists_and_names_the_task_for_them(name):
    with pytest.raises(UsageError, match="the label is a list; choose --task multilabel"):
        labels_of(rows(SPELLED_SETS[name]))


def test_classify_points_out_joined_labels(caplog):
    assert len(set(labels_of(rows(["Arts, crafts", "Sport", "Toys, games"])))) == 3 and not caplog.text
    labels_of(rows(["sea", "sky", "sea|sky"]))
    assert "data[2]: each of sea|sky is one class; if they are several labels, choose --task multilabel" in caplog.text


@pytest.mark.parametrize("stored", [False, True], ids=["in_memory", "parquet"])
def test_class_names_survive_in_their_order(tmp_path, stored):
    datasets = pytest.importorskip("datasets")

    def dataset(label_feature, labels, text=("a b", "c d", "e f")):
        data = datasets.Dataset.from_dict({"text": list(text), "verdict": labels}).cast_column("verdict", label_feature)
        if stored:
            data.to_parquet(tmp_path / "a.parquet")
        return tmp_path / "a.parquet" if stored else data

    names = datasets.ClassLabel(names=["yes", "None", "no", "unused"])
    data = dataset(names, [2, -1, 1])
    assert labels_of(data) == ["no", "None"] and classes_of(data) == names.names
    assert labels_of(data, known=["LABEL_0", "LABEL_1", "LABEL_2"]) == ["2", "1"]
    assert labels_of(data, "regress") == [2, 1]
    assert labels_of(dataset(datasets.Sequence(names), [[0, 2], [], [1]]), "multilabel") == [
        ["no", "yes"],
        [],
        ["None"],
    ]
    tags = datasets.Sequence(datasets.ClassLabel(names=["O", "B-X"]))
    assert labels_of(dataset(tags, [[0, 1], [1, 0], [0, 0]]), "tag") == [["O", "B-X"], ["B-X", "O"], ["O", "O"]]


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        (["good", "bad", "flat"], ["good", "bad", "flat"]),
        (["GOOD", "Bad", "FLAT"], ["good", "bad", "flat"]),
        (["GOOD", "neutral", "BAD"], ["good", "flat", "bad"]),
        (["LABEL_0", "LABEL_1", "LABEL_2"], ["bad", "flat", "good"]),
        (["good", "bad"], ["bad", "flat", "good"]),
    ],
)
def test_a_head_keeps_the_places_of_the_classes_that_it_knows(head, expected):
    assert in_order_of_head(["bad", "flat", "good"], head) == expected


def test_too_many_classes_are_refused():
    records = [Record("a:1", "text", label=f"c{index // 2}") for index in range(2 * CLASS_LIMIT + 2)]
    assert len(class_names(Labelled(records[2:], None), Task.CLASSIFY, ())) == CLASS_LIMIT
    with pytest.raises(UsageError, match="100,001 labels are past the limit of 100,000"):
        class_names(Labelled(records, None), Task.CLASSIFY, ())
