"""Entities given by their characters, and words in every script."""

import pytest
import transformers

from mlmfast.errors import UsageError
from mlmfast.text.tokens import Framer
from mlmfast.text.words import found_words
from tests.helpers.support import SMALL_MODEL, downloading
from tests.helpers.tables import read, table, written

pytestmark = pytest.mark.host
TEXT, SPANS = "Mira Day left Oslo.", [(0, 8, "PER"), (14, 18, "LOC")]
WORDS, TAGS = ["Mira", "Day", "left", "Oslo", "."], ["B-PER", "I-PER", "O", "B-LOC", "O"]


def tagged(rows, **options):
    return [(record.words, record.label) for record in read(rows, "tag", **options).records]


def objects(start, end, label, **more):
    return [{start: first, end: last, label: name} | more for first, last, name in SPANS]


FORMS = {
    "doccano": {"id": 1, "text": TEXT, "label": list(map(list, SPANS)), "Comments": []},
    "doccano's relations": {"text": TEXT, "entities": objects("start_offset", "end_offset", "label"), "relations": []},
    "Prodigy": {
        "text": TEXT,
        "tokens": [{"text": "Mira"}],
        "spans": objects("start", "end", "label"),
        "answer": "accept",
    },
    "Label Studio": {
        "text": TEXT,
        "label": [{"start": a, "end": b, "text": TEXT[a:b], "labels": [c]} for a, b, c in SPANS],
    },
    "spaCy": (TEXT, {"entities": SPANS}),
    "a pipeline": {"text": TEXT, "entities": objects("start", "end", "entity_group", score=0.5)},
    "a pipeline's words": {
        "text": TEXT,
        "entities": [
            {"start": a, "end": b, "entity": c}
            for a, b, c in [(0, 4, "B-PER"), (5, 8, "I-PER"), (9, 13, "O"), (14, 18, "B-LOC")]
        ],
    },
    "a cell": {"text": TEXT, "entities": str(SPANS)},
    "loosely selected": {"text": TEXT, "label": [[13, 18, "LOC"], [0, 9, "PER"], [0, 8, "PER"]]},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_tools_spans_give_the_same_tags(form):
    assert tagged([FORMS[form]]) == [(WORDS, TAGS)]


def test_spans_take_the_scheme_of_the_model_and_rejected_rows_are_left_out():
    row = FORMS["Prodigy"]
    for known in ("B-PER E-PER O S-LOC O", "PER PER O LOC O", "I_PER I_PER O I_LOC O"):
        assert tagged([row], known=known.split()) == [(WORDS, known.split())]
    rows = [row | {"answer": "reject"}, row, {"text": "No one.", "answer": "accept"}]
    assert tagged(rows) == [(WORDS, TAGS), (["No", "one", "."], ["O"] * 3)]


def test_where_there_are_no_spaces_each_character_can_bear_a_tag():
    assert tagged([{"text": "去北京ok", "label": [[1, 3, "LOC"]]}]) == [
        (["去", "北", "京", "ok"], ["O", "B-LOC", "I-LOC", "O"])
    ]
    assert tagged([{"text": "去北京", "tags": ["O", "B-LOC", "I-LOC"]}]) == [(list("去北京"), ["O", "B-LOC", "I-LOC"])]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_a_table_without_spaces_is_no_file_of_a_word_on_each_line(tmp_path, name):
    def saved(*rows):
        return written(tmp_path, name, table(rows, ("sequence", "labels"), delimiter=",\t"[name == "a.tsv"]))

    assert tagged(saved(("MKT", "CHH"), ("AYI", "HHC"))) == [(list("MKT"), list("CHH")), (list("AYI"), list("HHC"))]
    with pytest.raises(UsageError, match=r":4: 3 words have 2 tags"):
        tagged(saved(("MKT", "CHH"), ("AYI", "HHC"), ("KQR", "HC")))
    with pytest.raises(UsageError, match="a line end in a cell may count as one character or two"):
        tagged(saved(("去\r\n北京了 a", '[[3, 5, "LOC"]]')))


def test_predicts_own_entities_begin_and_end_with_words(tmp_path):
    def saved(*entities):
        rows = [(1, "can't e-mail"[start:end], label, start, end, 1, "can't e-mail") for start, end, label in entities]
        return written(tmp_path, "a.csv", table(rows, ("row", "text", "label", "start", "end", "score", "context")))

    assert tagged(saved((0, 2, "AUX"), (2, 5, "PART"), (6, 12, "VERB"))) == [
        (["ca", "n't", "e-mail"], ["AUX", "PART", "VERB"])
    ]
    assert tagged(saved((0, 2, "A")))[0][0][:2] == ["ca", "n"]


def test_an_entity_inside_a_word_is_asked_about():
    rows = [{"text": "서울에 가", "label": [[0, 2, "LOC"]]}]
    with pytest.raises(
        UsageError, match=r"'서울' is only a part of '서울에'; give --split words .* --split characters"
    ):
        tagged(rows)
    assert tagged(rows, split="words") == [(["서울에", "가"], ["B-LOC", "O"])]
    assert tagged(rows, split="characters") == [(list("서울에가"), ["B-LOC", "I-LOC", "O", "O"])]


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([[0, 8, "PER"], [5, 8, "DAY"]], r"'Mira Day' \(PER\) and 'Day' \(DAY\) overlap"),
        ([[14, 99, "LOC"]], "from 14 to 99 covers no words of its 19 characters"),
        ([[-5, -1, "LOC"]], "covers no words"),
        ([[0, 4]], "must have a start, an end and one label"),
        ([{"start": 9, "end": 13, "label": "LOC", "text": "Oslo"}], "but characters 9 to 13 are 'left'"),
    ],
)
def test_a_bad_span_is_named_with_its_row(spans, message):
    with pytest.raises(UsageError, match=rf"data\[1]: .*{message}"):
        tagged([{"text": TEXT, "label": []}, {"text": TEXT, "label": spans}])


@pytest.mark.parametrize("name", [SMALL_MODEL, "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"])
def test_a_word_keeps_its_marks_and_a_line_without_spaces_is_not_one_word(name):
    with downloading(name):
        framer = Framer(transformers.AutoTokenizer.from_pretrained(name), 64)

    def words(text):
        return [text[start:end] for start, end in found_words(text, *framer.encode([text])).spans]

    for text in ("Rene\u0301 le\u0300ve", "मैं किताब में हूँ", "தமிழ் மொழி", "كَتَبَ الوَلَدُ", "می\u200cروم خانه"):
        assert words(text) == text.split()
    for text in ("私はねこがすきです", "我们明天去北京"):
        assert "".join(words(text)) == text and len(words(text)) > 2
