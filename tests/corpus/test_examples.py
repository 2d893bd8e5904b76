"""From a corpus to batches: the token store, chunks, sentence pairs and their order."""

import json
import zlib
from itertools import pairwise

import numpy as np
import pytest
import transformers
from scipy import stats

from mlmfast.corpus import splitting
from mlmfast.corpus import store as stores
from mlmfast.corpus.chunks import lone_documents
from mlmfast.errors import UsageError
from mlmfast.text.batches import Batches
from mlmfast.text.order import Cursor, Epochs, Shuffle
from mlmfast.text.subsets import Subset
from mlmfast.text.tokens import Framer
from tests.helpers import corpora
from tests.helpers.support import SMALL_MODEL, downloading
from tests.helpers.token_stores import TOKENIZER, store_of, texts_of

pytestmark = pytest.mark.host


def test_format_version_2(tmp_path, monkeypatch):
    """The bytes that docs/formats.md describes. A document's first line may give no token."""
    monkeypatch.setattr(stores, "_BATCH_CHARACTERS", 1)
    store, _ = store_of(tmp_path, "Bats be. Bi. bo\nbu\n\n\u200b\nda\n")
    facts = json.loads((store.folder / "store.json").read_text())
    checksums = {path.stem: zlib.crc32(path.read_bytes()) for path in store.folder.glob("*.bin")}
    counts = {"tokens": 9, "documents": 2, "vocab_size": 49}
    assert facts == {"format_version": 2, "source": str(tmp_path / "a.txt"), "crc32": checksums} | counts
    assert np.fromfile(store.folder / "tokens.bin", "<i4").tolist() == [9, 7, 10, 5, 11, 5, 12, 13, 14]
    assert list((store.folder / "starts.bin").read_bytes()) == [3, 0, 1, 1, 2, 1, 1, 2, 3]
    assert np.fromfile(store.folder / "documents.bin", "<i8").tolist() == [0, 8, 9]
    assert np.fromfile(store.folder / "counts.bin", "<i8").tolist() == np.bincount(store.tokens, minlength=49).tolist()


def test_a_store_is_reused_until_the_text_or_the_tokenizer_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("MLMFAST_CACHE", str(tmp_path / "cache"))
    written, write = [], stores._write
    monkeypatch.setattr(stores, "_write", lambda *args: (written.append(1), write(*args)))
    store, _ = store_of(tmp_path, "ba be")
    assert store_of(tmp_path, "ba be", 9, "renamed.txt")[0].folder == store.folder and len(written) == 1
    store_of(tmp_path, "ba bi")
    (larger := corpora.tokenizer()).add_tokens(["new"])
    store_of(tmp_path, "ba be", tokenizer=larger)
    assert len(written) == 3
    (store.folder / "store.json").unlink()  # as after a kill while it was made
    assert store_of(tmp_path, "ba be")[0].tokens.tolist() == [9, 10]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n\n", "a.txt: the corpus holds no text"),
        ("a.csv", "", "a.csv: the corpus holds no text"),
        ("a.jsonl", '{"input_ids": [9]}\n{"input_ids": [49]}', "a.jsonl:2: token id 49 is outside 0 to 48"),
    ],
)
def test_a_bad_corpus_leaves_no_store(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setenv("MLMFAST_CACHE", str(tmp_path / "cache"))
    with pytest.raises(UsageError, match=message):
        store_of(tmp_path, content, name=name)
    assert not list((tmp_path / "cache").iterdir())


def test_chunks_end_between_words_and_a_last_short_one_is_kept_and_framed(tmp_path):
    chunks = splitting.whole(*store_of(tmp_path, "ba be bitsry bo bu\n\nda", 6), pairs=False)
    assert texts_of(chunks) == ["[CLS] ba be [SEP]", "[CLS] bi ##ts ##ry bo [SEP]", "[CLS] bu [SEP]", "[CLS] da [SEP]"]
    assert chunks.example(1, "").word_ids.tolist() == [-1, 1, 1, 1, 2, -1]


def test_in_a_script_without_spaces_each_token_is_a_word(tmp_path):
    pieces = [*corpora.VOCABULARY, "ね", "##こ"]
    tokenizer = transformers.BertTokenizer({token: index for index, token in enumerate(pieces)})
    assert store_of(tmp_path, "ねここ bats", tokenizer=tokenizer)[0].starts.tolist() == [3, 1, 1, 1, 0]


def test_ready_made_ids_are_framed_once(tmp_path):
    store, framer = store_of(tmp_path, '{"input_ids": [2, 9, 7, 3, 0]}\n{"input_ids": [10]}', name="a.jsonl")
    assert texts_of(splitting.whole(store, framer, False)) == ["[CLS] ba ##ts [SEP]", "[CLS] be [SEP]"]
    assert store.starts.tolist() == [3, 0, 3]


@pytest.mark.parametrize("name", [SMALL_MODEL, "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"])
def test_framing_is_the_tokenizers_own(name):
    with downloading(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    framer = Framer(tokenizer, 12)
    for texts in (["a b"], ["a " * 30], ["a b", "c"], ["a " * 30, "b"], ["a " * 9, "b " * 30], ["a " * 30, "b " * 9]):
        example, expected = framer.frame(*framer.ids(texts)), tokenizer(*texts, truncation=True, max_length=12)
        assert example.input_ids.tolist() == expected.input_ids
        types = [0] * len(example.input_ids) if example.token_type_ids is None else example.token_type_ids.tolist()
        assert types == expected.get("token_type_ids", [0] * len(types))


def test_pairs_are_balanced_whole_sentences_that_follow_or_come_from_elsewhere(tmp_path):
    """Each sentence spells its document and its place, so a pair can be traced."""
    stems = corpora.STEMS
    lines = ([f"{stems[own]} {stems[at]}{' ,' * (at % 3)} ." for at in range(30)] for own in range(20))
    pairs = splitting.whole(*store_of(tmp_path, "\n\n".join(map("\n".join, lines)), 43), pairs=True)
    labels, lengths = [], []
    for example in (pairs.example(at, f"epoch {epoch}") for epoch in range(40) for at in range(len(pairs))):
        tokens = TOKENIZER.convert_ids_to_tokens(example.input_ids.tolist())
        middle = tokens.index("[SEP]")
        assert (tokens[0], tokens[-1]) == ("[CLS]", "[SEP]") and len(tokens) <= 43
        assert example.token_type_ids.tolist() == [0] * (middle + 1) + [1] * (len(tokens) - middle - 1)
        labels.append(example.label)
        lengths.append(len(tokens))
        if len(tokens) < 43:  # Nothing was cut.
            sides = [" ".join(own).split(".") for own in (tokens[1:middle], tokens[middle + 1 : -1])]
            assert sides[0].pop() == sides[1].pop() == ""
            first, second = ([tuple(map(stems.index, own.split()[:2])) for own in side] for side in sides)
            for run in [first, second] if example.label else [first + second]:
                assert all(after == (before[0], before[1] + 1) for before, after in pairwise(run))
            assert (first[0][0] != second[0][0]) == example.label
    labels, lengths = np.array(labels), np.array(lengths)
    assert stats.binomtest(labels.sum(), len(labels)).pvalue > 1e-4
    assert abs(lengths[labels == 0].mean() - lengths[labels == 1].mean()) < 1
    from_full_chunks = lengths.reshape(40, -1)[:, np.diff(pairs.table)[:, 0] > 35]
    assert 0.03 < (from_full_chunks < 28).mean() < 0.1  # One in ten aims at a random length, and half fall below this.


def test_two_long_sentences_fit_as_a_pair_and_lone_ones_are_counted(tmp_path):
    text = f"{'ba ' * 50}\n{'be ' * 4}\n\n{'bi ' * 50}\n{'bo ' * 50}\n\nbu"
    pairs = splitting.whole(*store_of(tmp_path, text, 16), pairs=True)
    examples = [pairs.example(0, str(draw)) for draw in range(20)]
    assert {len(own.input_ids) for own in examples} == {16}
    assert {int(own.token_type_ids.sum()) for own in examples if own.label == 0} == {5}
    assert lone_documents(pairs.store, pairs.framer) == 1
    with pytest.raises(UsageError, match="needs two documents"):
        splitting.whole(*store_of(tmp_path, "ba .\nbe .\nbi ."), pairs=True)


@pytest.mark.parametrize("total", [1, 19, 20, 41, 59, 100_003])
def test_held_out_and_training_items_partition_the_data(total):
    kept, held = ([own.item(at) for at in range(own.size)] for own in Subset.split(total))
    assert sorted(kept + held) == list(range(total))
    assert total < 1000 or len({own % Subset.split(total)[0].stride for own in held}) == Subset.split(total)[0].stride
    assert len(held) == total // 20 if total < 1000 else 1900 < len(held) <= 2000


def test_a_shuffle_is_a_permutation_that_favours_no_place():
    assert all(sorted(map(Shuffle(size, "a"), range(size))) == list(range(size)) for size in (1, 2, 17, 1000))
    counts = np.zeros((11, 11))
    for draw in range(3000):
        counts[range(11), list(map(Shuffle(11, str(draw)), range(11)))] += 1
    assert stats.chisquare(counts.flatten(), ddof=20).pvalue > 1e-4


@pytest.mark.parametrize("count", [1, 3, 40])
def test_an_epoch_takes_each_example_once_in_parts_of_one_shape(tmp_path, count):
    corpora.corpus(tmp_path / "a.txt")
    chunks = splitting.whole(*store_of(tmp_path, (tmp_path / "a.txt").read_text()), pairs=False)
    batches, cursor, seen, shapes, steps = Batches(Epochs(chunks, 0), 24, 200, None), Cursor(), [], set(), 0
    while cursor.examples[0] < len(chunks):
        examples = batches.take(cursor)
        cursor, steps = cursor.after(examples), steps + 1
        assert sum(len(own.input_ids) for own in examples) <= 200
        for part in batches.parts(examples, count, range(count), fixed=True):
            shapes.add(tuple(own.shape for own in part.values()))
            seen += [part["input_ids"][0, a:b].tolist() for a, b in pairwise(part["cu_seqlens"]) if a < b]
    assert sorted(seen) == sorted(chunks.example(at, "").input_ids.tolist() for at in range(len(chunks)))
    assert len(shapes) == 1 and steps == batches.steps_in(1)
    second, first = ([len(own.input_ids) for own in batches.take(start)] for start in (cursor, Cursor()))
    assert second != first


@pytest.mark.parametrize("count", [1, 3])
def test_batches_of_a_size_are_rounded_to_few_shapes_and_lose_nothing(tmp_path, count):
    corpora.corpus(tmp_path / "a.txt", count=200)
    chunks = splitting.whole(*store_of(tmp_path, (tmp_path / "a.txt").read_text()), pairs=False)
    batches, cursor, seen, shapes = Batches(Epochs(chunks, 0), 24, None, 12), Cursor(), [], set()
    while cursor.examples[0] < len(chunks):
        examples = batches.take(cursor)
        cursor = cursor.after(examples)
        parts = batches.parts(examples, count, range(count), fixed=True)
        shapes.add(tuple((part["input_ids"].shape, part["cu_seqlens"].shape, int(part["longest"])) for part in parts))
        for part in parts:
            assert part["cu_seqlens"].diff().max() <= part["longest"] <= 24
            seen += [part["input_ids"][0, a:b].tolist() for a, b in pairwise(part["cu_seqlens"]) if a < b]
    assert sorted(seen) == sorted(chunks.example(at, "").input_ids.tolist() for at in range(len(chunks)))
    assert len(shapes) <= 4
