"""No text is both trained on and scored."""

import random
import tracemalloc

import pytest

import mlmfast
from mlmfast.corpus import copies, splitting
from mlmfast.errors import UsageError
from mlmfast.labels import held_out
from mlmfast.readers.records import Record
from mlmfast.text.tokens import Framer
from tests.helpers import corpora
from tests.helpers.corpora import STEMS
from tests.helpers.token_stores import store_of, texts_of

pytestmark = pytest.mark.host
FRAMER = Framer(corpora.tokenizer(), 24)


def lines(count, words=6, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(STEMS, k=words)) for _ in range(count)]


def split(rows):
    return held_out.split(rows, FRAMER)


def records(texts, pairs=None):
    return [Record(f"a:{at + 1}", text, pairs and pairs[at]) for at, text in enumerate(texts)]


def test_copies_stay_on_one_side_whatever_their_case_spacing_or_unicode_form():
    texts = [f"caf\u00e9 {line}" for line in lines(200)]
    spellings = [str, str.upper, lambda text: f" {text}  ", lambda text: text.replace("\u00e9", "e\u0301")]
    kept, held = split(records([spell(text) for spell in spellings for text in texts]))
    numbers = [{(int(own.place[2:]) - 1) % 200 for own in side} for side in (kept, held)]
    assert len(held) == 40 and len(numbers[1]) == 10 and numbers[0].isdisjoint(numbers[1])


@pytest.mark.parametrize(("words", "endings"), [(6, ["", ".", "!", " ..."]), (22, [" ba", " be", " bi", " bo"])])
def test_so_do_texts_that_differ_only_in_punctuation_or_past_the_cut(words, endings):
    kept, held = split(records([text + ending for ending in endings for text in lines(200, words)]))
    assert len(held) == 40 and {own.text[:17] for own in held}.isdisjoint(own.text[:17] for own in kept)


def test_rows_without_copies_are_split_by_place_and_a_common_text_is_trained_on():
    rows = records(lines(100))
    assert split(rows) == held_out.split_by_place(rows)
    for count in range(20, 40):
        assert "ba" not in [own.text for own in split(records([*lines(count - 20), *["ba"] * 99, *lines(30, 5)]))[1]]


def test_pairs_that_share_a_text_stay_together_unless_a_template_links_them_all():
    premises, hypotheses = lines(100) * 3, lines(300, seed=1)
    kept, held = split(records([*premises, *hypotheses], [*hypotheses, *premises]))
    assert len(held) == 30 and {own.text for own in held}.isdisjoint(own.text for own in kept)
    kept, held = split(records(premises, ["ba", "be", "bi"] * 100))
    assert len(held) == 15 and {own.text for own in held}.isdisjoint(own.text for own in kept)


def test_given_rows_that_are_trained_on_are_not_scored(tmp_path, caplog):
    model = corpora.checkpoint(tmp_path / "model")
    rows = [{"text": text, "label": at % 2} for at, text in enumerate(lines(12))]
    given = [rows[0] | {"text": rows[0]["text"].upper()}, *rows[7:]]
    scores = mlmfast.finetune(model, rows[:9], tmp_path / "a", task="classify", eval_data=given, steps=1)
    assert sum(own["support"] for own in scores["classes"].values()) == 3 and "3 of 6 held-out row(s)" in caplog.text
    with pytest.raises(UsageError, match="all the text of --eval-data is in --data too"):
        mlmfast.finetune(model, rows, tmp_path / "b", task="classify", eval_data=rows)
    pairs = records(["ba", "be", "bi"], ["be", "ba", "be"])
    assert held_out.without_copies(pairs, pairs[:1], FRAMER) == pairs[2:]


@pytest.mark.parametrize("block", [2**18, 50])
def test_a_corpus_of_repeated_documents_holds_out_one_in_twenty_of_the_different_ones(tmp_path, monkeypatch, block):
    monkeypatch.setattr(copies, "_BLOCK_TOKENS", block)
    kept, held = map(texts_of, splitting.split(*store_of(tmp_path, "\n\n".join(lines(200) * 3)), pairs=False))
    assert (len(kept), len(set(held)), len(held)) == (570, 10, 10) and set(kept).isdisjoint(held)


def test_a_passage_that_recurs_at_another_place_is_not_held_out(tmp_path):
    shared, own = lines(100, 60), lines(100, 130, seed=1)
    starts, ends = lines(100, 70, seed=2), lines(100, 70, seed=3)
    quoting = [f"{start} {passage}" for start, passage in zip(starts, shared, strict=True)]
    quoting += [f"{passage} {end}" for passage, end in zip(shared, ends, strict=True)]
    _, held = splitting.split(*store_of(tmp_path, "\n\n".join([*quoting, *own]), 140), pairs=False)
    assert held and set(texts_of(held)) <= {f"[CLS] {text} [SEP]" for text in own}


def test_lines_that_recur_in_another_order_leave_nothing_to_hold_out(tmp_path):
    shuffled = random.Random(0).sample(lines(100, 20) * 8, 800)
    kept, held = splitting.split(*store_of(tmp_path, "\n".join(shuffled), 102), pairs=False)
    assert held is None and len(kept) == 160


def test_held_out_pairs_take_no_second_text_from_training(tmp_path):
    documents = map("\n".join, zip(lines(100), lines(100, seed=1), strict=True))
    kept, held = splitting.split(*store_of(tmp_path, "\n\n".join(documents)), pairs=True)

    def sentences(examples):
        found = (examples.example(at, str(draw)).input_ids for at in range(len(examples)) for draw in range(9))
        return {part.tobytes() for ids in found for part in (ids[1:7], ids[8:14])}

    assert len(sentences(held)) == 10 and sentences(held).isdisjoint(sentences(kept))


def test_given_text_that_is_trained_on_is_not_scored(tmp_path, caplog):
    training = splitting.whole(*store_of(tmp_path, "\n\n".join(lines(50))), pairs=False)
    store, _ = store_of(tmp_path, "\n\n".join(lines(53)[45:]))
    held = splitting.apart_from([training], store, False, "b.txt")
    assert texts_of(held) == [f"[CLS] {text} [SEP]" for text in lines(53)[50:]] and "5 of its 8" in caplog.text
    data = corpora.corpus(tmp_path / "a.txt")
    with pytest.raises(UsageError, match="all the text of --eval-data is in --data too"):
        mlmfast.train(corpora.checkpoint(tmp_path / "model"), data, tmp_path / "out", eval_data=data)


def test_memory_does_not_grow_with_either_side(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "_BLOCK_TOKENS", 2**12)
    monkeypatch.setattr(copies, "_FILTER_BITS", 16)
    peaks = []
    for count in (200, 2000):
        (store, framer), (other, _) = (store_of(tmp_path, "\n\n".join(lines(count, 100, own)), 102) for own in (0, 1))
        training = splitting.whole(store, framer, pairs=False)
        tracemalloc.start()
        try:
            assert len(splitting.apart_from([training], other, False, "b")) == count
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[1] - peaks[0] < 200_000  # The larger one's hashes alone are 1.4 MB.
