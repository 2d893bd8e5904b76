"""Chunk schemes, and words at prediction that are those of training."""

import json
import random

import pytest

import mlmfast
from mlmfast.errors import UsageError
from mlmfast.labels.classes import class_names
from mlmfast.labels.labelled import Labelled
from mlmfast.readers.records import Record
from mlmfast.settings import Task
from mlmfast.text.tags import entities, marks_entities
from mlmfast.text.word_rules import WordRules
from tests.helpers import corpora
from tests.helpers.tables import classes_of, written

pytestmark = pytest.mark.host
SCHEMES = {
    "IOB2": "B-A I-A I-A B-A O B-Z",
    "IOB1": "I-A I-A I-A B-A O I-Z",
    "IOE2": "I-A I-A E-A E-A O E-Z",
    "IOE1": "I-A I-A E-A I-A O I-Z",
    "BIOES": "B-A I-A E-A S-A O S-Z",
    "BILOU": "B-A I-A L-A U-A O U-Z",
    "BMES": "B-A M-A E-A S-A O S-Z",
    "underscores": "B_A I_A I_A B_A O B_Z",
    "suffixes": "A-B A-I A-I A-B O Z-B",
    "lower case": "b-A i-A i-A b-A o b-Z",
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_spells_the_same_entities(scheme):
    tags = SCHEMES[scheme].split()
    assert marks_entities(set(tags)) and entities(tags) == [(0, 3, "A"), (3, 4, "A"), (5, 6, "Z")]


def test_tags_without_a_type_or_without_a_role():
    assert marks_entities("BIO") and entities(["B", "I", "B", "O"]) == [(0, 2, "entity"), (2, 3, "entity")]
    assert marks_entities(["O", "PER", "LOC"])
    assert entities(["PER", "PER", "LOC", "O"]) == [(0, 2, "PER"), (2, 3, "LOC")]
    for others in (["NOUN", "VERB"], ["N", "O", "V", "E"], ["0", "1", "2"], ["S", "M", "L"], ["NOUN", "VERB", "X"]):
        assert not marks_entities(others)


def test_labels_that_only_pad_a_tag_set_change_nothing():
    padded = ["[PAD]", "O", "B-A", "I-A", "X", "[CLS]", "[SEP]", "<pad>"]
    assert marks_entities(padded) and entities(["B-A", "X", "[SEP]", "B-A"]) == [(0, 1, "A"), (3, 4, "A")]
    records = [Record("a:1", "a b", words=["a", "b"], label=["O", "B-A"])]
    assert class_names(Labelled(records, padded), Task.TAG) == padded


@pytest.mark.parametrize(
    ("usual", "slip", "message"),
    [
        ("B-A O", "0", "is not the letter O"),
        ("B-A O", "A", "marks no chunk"),
        ("B-A O", "X", "marks no chunk"),
        ("B-A O", "_", "may mark a row that has none"),
        ("PER LOC ORG O", "B-PER", "decides whether entities or words are scored"),
        ("PER LOC O", "P", "decides whether"),
        ("NOUN VERB", "O", "decides whether"),
    ],
)
def test_no_single_row_changes_the_kind_of_score(tmp_path, usual, slip, message):
    sentence = "".join(f"a {tag}\n" for tag in usual.split())
    path = written(tmp_path, "a.conll", f"b {slip}\n\n" + "\n".join([sentence] * 30))
    with pytest.raises(UsageError, match=rf"a.conll:1: the (tag|label) '{slip}' .*{message}.* give --"):
        classes_of(path, "tag")
    assert set(classes_of(path, "tag", skip_label=slip)) == set(usual.split())
    assert set(classes_of(path, "tag", rename_label=f"{slip}={usual.split()[0]}")) == set(usual.split())
    assert slip in classes_of(path, "tag", keep_label=slip)


def test_entities_tags_that_are_numbers_need_names():
    data = [{"tokens": ["a", "b"], "ner_tags": [0, 3]}]
    with pytest.raises(UsageError, match=r"the tags are numbers, .* --rename-label 0=O .* --keep-label 0"):
        classes_of(data, "tag")
    assert classes_of(data, "tag", rename_label=["0=O", "3=B-A"]) == ["O", "B-A"]
    assert classes_of(data, "tag", keep_label=0) == classes_of([{"tokens": ["a", "b"], "tags": [0, 3]}], "tag")


TREEBANK = [
    "Mr. Hale does n't own the U.S. firm 's well-known brand , he said .",
    "It cost $ 1,250.50 ( or 3:1 ) in 12 , 14 or 16 days ... Write to a.b@c.org .",
    "Jo 's long-term plan is the firm .",
]


@pytest.mark.parametrize(
    ("training", "text", "words"),
    [
        (TREEBANK, "Mr. Poe didn't sell Ann's far-off firm.", "Mr. Poe did n't sell Ann 's far-off firm ."),
        (TREEBANK, "(U.S.) paid $3,400.10, at 9:30...", "( U.S. ) paid $ 3,400.10 , at 9:30 ..."),
        (TREEBANK, "Ann’s mail: x.y@z.de.", "Ann ’s mail : x.y@z.de ."),
        (["a well - known man , hi"], "far-off,  old", "far - off , old"),
        (["hi @sam #fun :) ok !"], "@lee likes #rain! :)", "@lee likes #rain ! :)"),
        (["Paris, and Rome."], "Oslo, or Bern.", "Oslo, or Bern."),
        (["北 京 很 大"], "上海ok。", "上 海 ok 。"),
        (["ดี มี ok"], "ที่นี่ ok", "ที่ นี่ ok"),
        ([" ".join("서울에서부산까지" * 4)], "부산에 ok", "부 산 에 o k"),
        (["a b"], "हिन्दी भाषा 👍🏽👍", "हिन्दी भाषा 👍🏽 👍"),
    ],
)
def test_plain_text_is_split_as_the_training_data_was(training, text, words, tmp_path):
    WordRules.learn([sentence.split() for sentence in training]).save(tmp_path)
    rules = WordRules.from_json(json.loads((tmp_path / "word_rules.json").read_text()), "a model")
    assert rules.can_split(text) and [text[start:end] for start, end in rules.spans(text)] == words.split()


def test_unspaced_words_are_left_to_the_tokenizer_and_a_bad_file_is_named():
    assert not WordRules.learn([["北京", "很", "大"]]).can_split("上海")
    with pytest.raises(UsageError, match=r"m: its word_rules\.json is of version 3"):
        WordRules.from_json({"format_version": 3}, "m")
    with pytest.raises(UsageError, match=r"m: its word_rules\.json is damaged"):
        WordRules.from_json({"format_version": 1, "joints": [["x", ".", "y"]], "literals": [], "by_character": 0}, "m")


def test_a_tagger_answers_alike_for_its_own_file_for_a_table_and_for_plain_text(tmp_path):
    """The amounts have punctuation inside them, the tags have no type, and the file is named .txt."""
    rng, stems = random.Random(0), corpora.STEMS
    amounts = [f"{rng.choice(stems[:5])}.{rng.choice(stems[5:10])}" for _ in range(60)]
    sentences = [[*rng.choices(stems[10:], k=2), amount, ",", rng.choice(stems[10:]), "."] for amount in amounts]
    lines = ("".join(f"{word} {'B' if len(word) > 2 else 'O'}\n" for word in words) for words in sentences)
    data, out = written(tmp_path, "a.txt", "\n".join(lines)), tmp_path / "out"
    options = {"task": "tag", "lr": 5e-3, "epochs": 8, "batch_size": 8}
    assert mlmfast.finetune(corpora.checkpoint(tmp_path / "model"), data, out, **options)["precision"] == 1

    texts = [" ".join(words).replace(" ,", ",").replace(" .", ".") for words in sentences]
    from_file, from_text = mlmfast.predict(out, data), mlmfast.predict(out, [{"text": text} for text in texts])
    assert from_file == mlmfast.predict(out, [{"tokens": " ".join(words)} for words in sentences])
    assert from_text == mlmfast.Encoder.from_pretrained(out, device="cpu").predict(texts)
    assert [answer["words"] for answer in from_text] == [answer["words"] for answer in from_file] == sentences
    assert [answer["entities"] for answer in from_text] == [answer["entities"] for answer in from_file]
    assert [[found["text"] for found in answer["entities"]] for answer in from_text] == [[own] for own in amounts]
    assert len(mlmfast.predict(out, written(tmp_path, "plain.txt", "ba be\nbi bo\n"))) == 2
