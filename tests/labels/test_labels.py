"""Labels as people write them: missing ones, numbers, lists, and the names that a dataset declares."""

import json
import re

import pytest

from mlmfast.errors import UsageError
from mlmfast.labels.classes import CLASS_LIMIT, class_names, in_order_of_head
from mlmfast.labels.labelled import Labelled
from mlmfast.readers.records import Record
from mlmfast.settings import Task
from tests.helpers.tables import classes_of, labels_of, table, written

pytestmark = pytest.mark.host
NAN = float("nan")


def rows(labels):
    return [{"text": f"a text {index}", "label": label} for index, label in enumerate(labels)]


@pytest.mark.parametrize("spelling", [None, NAN, "", " ", "nan", "NaN", "null", "NULL", "#N/A"])
@pytest.mark.parametrize(("task", "good"), [("classify", ["x", "y"]), ("regress", [1.5, 2.0])])
def test_a_missing_label_or_text_is_counted_and_skipped(spelling, task, good, caplog):
    data = [*rows([*good, spelling, *good, spelling]), {"text": spelling, "label": good[0]}, {"label": good[0]}]
    assert labels_of(data, task) == good * 2
    assert "data[2]: the label is missing, or is one to skip; 2 such row(s) skipped" in caplog.text
    assert "data[6]: the text is missing; 2 such row(s) skipped" in caplog.text


@pytest.mark.parametrize("name", ["None", "NA", "N/A"])
@pytest.mark.parametrize("task", ["classify", "multilabel"])
def test_a_label_that_may_be_a_class_or_missing_is_asked_about(name, task):
    data, as_read = rows(["joy", "fear"] * 4 + [name]), name if task == "classify" else [name]
    for known in ((), ["joy", "fear"]):
        with pytest.raises(UsageError, match=rf"data\[8]: the label '{name}' .* --keep-label={name} .* --skip-label="):
            labels_of(data, task, known=known)
    assert labels_of(data, task, keep_label=name)[-1] == labels_of(data, task, known=["joy", name])[-1] == as_read
    assert len(labels_of(data, task, skip_label=name)) == 8


@pytest.mark.parametrize(("labels", "task"), [([1, "None", 2], "classify"), (["a", "a|N/A"], "multilabel")])
def test_so_is_none_among_numbers_and_such_a_label_among_others(labels, task):
    with pytest.raises(UsageError, match=r"data\[1]: the label .* may be a class"):
        labels_of(rows(labels), task)


def test_among_numbers_na_is_missing():
    assert labels_of(rows([0, "NA", 1])) == ["0", "1"] and labels_of(rows([0.5, "None", 1]), "regress") == [0.5, 1]


@pytest.mark.parametrize(
    ("mark", "others", "task"),
    [
        *((mark, [0, 1, 2], "classify") for mark in (-1, -100, -999)),
        *((mark, ["x", "y"], "classify") for mark in ("-", "?", "--", "unlabeled")),
        (-1, [0.5, 4.5], "regress"),
    ],
)
def test_a_mark_of_no_label_is_asked_about(mark, others, task):
    data, read_as = rows([*others, mark, mark]), labels_of if task == "regress" else classes_of
    with pytest.raises(UsageError, match=rf"data\[{len(others)}]: .* --keep-label={re.escape(str(mark))} .* --skip"):
        read_as(data, task)
    assert list(map(str, read_as(data, task, skip_label=mark))) == list(map(str, others))
    assert mark in read_as(data, task, keep_label=mark) or str(mark) in read_as(data, task, keep_label=mark)


def test_a_last_row_of_totals_is_asked_about():
    with pytest.raises(UsageError, match=r"data\[4]: 10.5 is the sum of the labels above it"):
        labels_of(rows([1, 2, 3, 4.5, 10.5]), "regress")
    assert labels_of(rows([1, 2, 3, 4.5, 10.5]), "regress", skip_label=10.5) == [1, 2, 3, 4.5]
    assert labels_of(rows([-1, 1, 2]), "regress", rename_label="-1=0") == [0, 1, 2]
    assert len(labels_of(rows([0, 0, 0, 1, 1]), "regress")) == 5


def test_labels_that_unicode_calls_equal_are_one_class_and_one_may_be_renamed():
    assert classes_of(rows(["caf\u00e9", "cafe\u0301", "tea"])) == ["caf\u00e9", "tea"]
    assert labels_of(rows(["caf\u00e9", "tea"]), skip_label="cafe\u0301") == ["tea"]
    assert classes_of(rows(["good", "Good", "None"]), rename_label=["Good=good", "None=flat"]) == ["flat", "good"]


def test_two_of_a_rows_labels_that_get_one_name_count_once():
    assert labels_of(rows([["a", "b", "c"]]), "multilabel", rename_label="a=b") == [["b", "c"]]


def test_a_list_of_one_label_is_that_label():
    assert labels_of(rows([["x"], "['y']", [], ["x"]])) == ["x", "y", "x"]


def test_minus_one_beside_one_alone_is_a_class(caplog):
    assert classes_of(rows([1, -1])) == ["-1", "1"] and classes_of(rows([0, -1, -2])) == ["-2", "-1", "0"]
    assert labels_of(rows([-1, 0, 1]), "regress") == [-1, 0, 1] and not caplog.text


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
    **{repr(mark): [mark.join(labels) for labels in SETS] for mark in ("|", ";", ",", ", ")},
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
    assert labels_of(rows([[0, 1], [1, 0]]), "multilabel") == [["1"], ["0"]]
    assert labels_of(rows([[0, 1], [1], [0, 1]]), "multilabel") == [["0", "1"], ["1"], ["0", "1"]]
    with pytest.raises(UsageError, match=r"data\[2]: the list has 2 items, but most rows have 3"):
        labels_of(rows([[0, 1, 1], [1, 0, 0], [0, 1]]), "multilabel")
    with pytest.raises(UsageError, match=r"data\[4]: the label 'sea' is 2, but must be 0 or 1"):
        labels_of([*data, data[0] | {"sea": 2}], "multilabel")
    assert labels_of(data, "multilabel", label_column="sky") == [[], ["sky"], [], ["sky"]]


def test_spaces_part_labels_only_where_each_also_stands_alone_or_the_option_says_so():
    spaced = rows([" ".join(labels) for labels in SETS])
    with pytest.raises(UsageError, match=r"data\[1]: 'sea sky' may be one label or several; give --label-separator"):
        labels_of(spaced, "multilabel")
    assert labels_of(spaced, "multilabel", label_separator=" ") == SETS
    assert labels_of(spaced, "multilabel", label_separator="|")[1] == ["sea sky"]
    assert labels_of(rows(["sea", "sky", "sea sky"]), "multilabel")[2] == ["sea", "sky"]
    assert labels_of(spaced, "multilabel", label_separator=" ", skip_label="") == [own for own in SETS if own]


def test_a_name_with_a_space_or_a_comma_stays_whole():
    assert labels_of(rows(["science fiction", "drama"]), "multilabel") == [["science fiction"], ["drama"]]
    assert labels_of(rows(["Arts, crafts|Sport", "Sport"]), "multilabel") == [["Arts, crafts", "Sport"], ["Sport"]]
    assert labels_of(rows(["Arts, crafts"]), "multilabel", known=["Arts, crafts"]) == [["Arts, crafts"]]


@pytest.mark.parametrize("name", ["lists", "python", "json", "numpy", "unquoted"])
def test_classify_refuses_lists_and_names_the_task_for_them(name):
    with pytest.raises(UsageError, match="the label is a list; choose --task multilabel"):
        labels_of(rows(SPELLED_SETS[name]))


def test_classify_asks_about_joined_labels():
    assert len(classes_of(rows(["Arts, crafts", "Sport", "Toys, games"]))) == 3
    with pytest.raises(
        UsageError, match=r"data\[2]: 'sea\|sky' may be one class or several labels; choose --task multi"
    ):
        classes_of(rows(["sea", "sky", "sea|sky"]))
    assert len(classes_of(rows(["sea", "sky", "sea|sky"]), keep_label="sea|sky")) == 3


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
    assert labels_of(data, known=["pos", "flat", "neg"]) == ["no", "None"]  # which that model then refuses
    assert labels_of(data, known=["pos", "flat", "neg"], rename_label=["no=neg", "None=flat"]) == ["neg", "flat"]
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
    assert len(class_names(Labelled(records[2:], None), Task.CLASSIFY)) == CLASS_LIMIT
    with pytest.raises(UsageError, match="100,001 labels are past the limit of 100,000"):
        class_names(Labelled(records, None), Task.CLASSIFY)
