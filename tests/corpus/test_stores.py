"""Token stores and runs that are damaged, changed under us, or were written by the first release."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import transformers

import mlmfast
from mlmfast import writing
from mlmfast.corpus import splitting
from mlmfast.corpus import store as stores
from mlmfast.errors import UsageError
from mlmfast.text import pieces
from mlmfast.text.tokens import Framer
from mlmfast.training import finetuning
from tests.helpers import corpora
from tests.helpers.corpora import command, metrics
from tests.helpers.examples import ROWS, lines_file
from tests.helpers.runs import at_step
from tests.helpers.support import SMALL_MODEL, downloading
from tests.helpers.token_stores import OPTIONS, TOKENIZER, store_of

pytestmark = pytest.mark.host
TEXT = "\n\n".join(map("\n".join, corpora.documents()))


@pytest.fixture(autouse=True)
def cache(token_stores, tmp_path, monkeypatch):
    monkeypatch.setenv("MLMFAST_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def damage(path, kind):
    """In a new file, since the old one may be mapped."""
    content, middle = path.read_bytes(), path.stat().st_size // 2
    path.unlink()
    if kind != "deleted":
        zeroed = content[:middle] + bytes(len(content[middle : middle + 64])) + content[middle + 64 :]
        path.write_bytes(content[:middle] if kind == "cut" else zeroed)


@pytest.mark.parametrize("kind", ["cut", "zeroed", "deleted"])
def test_each_damaged_file_of_a_store_is_named_and_made_again(tmp_path, caplog, kind):
    def contents():
        store, framer = store_of(tmp_path, TEXT)
        splitting.whole(store, framer, pairs=False)
        return {path: path.read_bytes() for path in store.folder.glob("*.*")}

    whole = contents()
    assert len(whole) == 6
    for path in whole:
        damage(path, kind)
        assert contents() == whole
        assert f"{path} is damaged" in caplog.text or kind == "deleted"


@pytest.mark.parametrize("moment", ["after hashing", "and undone"])
def test_a_corpus_that_is_edited_meanwhile_is_not_stored(tmp_path, cache, monkeypatch, moment):
    (path := tmp_path / "a.txt").write_text("ba be")
    fingerprint, write = stores.text_fingerprint([path], OPTIONS), stores._write_arrays

    def on_other_text(*arguments):
        path.write_text("bi bo bu")
        counts = write(*arguments)
        path.write_text("ba be")
        os.utime(path, ns=(0, 0))
        return counts

    with monkeypatch.context() as patch, pytest.raises(UsageError, match=r"a\.txt changed while it was being read"):
        if moment == "after hashing":
            path.write_text("bi bo")
        else:
            patch.setattr(stores, "_write_arrays", on_other_text)
        stores.open_store([path], OPTIONS, Framer(TOKENIZER, 24), fingerprint)
    assert not list(cache.iterdir())
    assert store_of(tmp_path, "ba be")[0].tokens.tolist() == [9, 10]


def test_labelled_data_that_is_edited_meanwhile_starts_no_run(tmp_path, monkeypatch):
    data, read = lines_file(tmp_path / "a.jsonl", ROWS), finetuning.read_labelled
    monkeypatch.setattr(finetuning, "read_labelled", lambda *a, **k: (lines_file(data, ROWS[1:]), read(*a, **k))[1])
    with pytest.raises(UsageError, match=r"a\.jsonl changed while it was being read"):
        mlmfast.finetune(corpora.checkpoint(tmp_path / "model"), data, tmp_path / "out", task="classify")
    assert not (tmp_path / "out").exists()


def test_a_full_disk_is_named_and_leaves_nothing(tmp_path, cache, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(writing.os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left on device: '.*tokens\.bin'"):
        store_of(tmp_path, TEXT)
    assert not list(cache.iterdir())


def test_stores_are_listed_and_cleared_and_nothing_else_is(tmp_path, cache, capsys):
    first, second = (store_of(tmp_path, text)[0].folder for text in ("ba be", "bi bo bu"))
    (second / "store.json").write_text("{")
    (cache / "v2-notes").mkdir()
    (cache / "v2-notes/tokens.bin").touch()
    listed = {Path(store["folder"]): store for store in json.loads(command(capsys, "stores", json=True))}
    assert {folder: store["tokens"] for folder, store in listed.items()} == {first: 2, second: None}
    assert listed[first]["size"] == sum(path.stat().st_size for path in first.iterdir())
    assert f"2 tokens  {first.name}  {tmp_path / 'a.txt'}" in command(capsys, "stores")
    with stores.FileLock(second / "lock"):  # as while it is made
        command(capsys, "stores", clear=True)
    assert {path.name for path in cache.iterdir()} == {second.name, "v2-notes"}
    command(capsys, "stores", clear=True)
    assert list(cache.rglob("*")) == [cache / "v2-notes", cache / "v2-notes/tokens.bin"]


@pytest.mark.parametrize("name", [SMALL_MODEL, "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"])
def test_a_long_line_reaches_the_tokenizer_in_pieces_and_gives_the_same_store(tmp_path, cache, monkeypatch, name):
    with downloading(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = "It rained,  and “Zoë” left.\tThen 12.5% of it didn't. 猫が好き。 Why?  " * 40 + "End."
    whole, framer = store_of(tmp_path, text, tokenizer=tokenizer)
    shutil.rmtree(cache)
    for module in ("pieces", "tokens"):
        monkeypatch.setattr(f"mlmfast.text.{module}.PIECE_CHARACTERS", 37)
    assert len(list(pieces.pieces_of(text))) > 60
    in_pieces, _ = store_of(tmp_path, text, tokenizer=tokenizer)
    assert (in_pieces.tokens.tolist(), in_pieces.starts.tolist()) == (whole.tokens.tolist(), whole.starts.tolist())
    assert framer.ids(["a", text, ""])[1].tolist() == whole.tokens.tolist()
    assert [len(piece) for _, piece in pieces.pieces_of("x" * 80)] == [37, 37, 6]


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    """The options of a run that stopped after its save at step 3."""
    given = {"model": corpora.checkpoint(tmp_path / "model"), "data": corpora.corpus(tmp_path / "a.txt")}
    options = given | {"output": tmp_path / "out", "steps": 6, "batch_size": 4, "log_every": 1, "save_every": 3}
    at_step(monkeypatch, 5, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        mlmfast.train(**options)
    return options | {"resume": True}


def test_each_damaged_file_of_a_run_gets_one_line_that_names_it(stopped, capsys):
    out = stopped["output"]
    for name in ("training_state.safetensors", "metrics.jsonl", "run.json"):
        whole = (out / name).read_bytes()
        for kind in ("zeroed", "cut"):
            damage(out / name, kind)
            before = {path: path.read_bytes() for path in out.iterdir()}
            assert name in command(capsys, "train", **stopped, code=2)
            assert before == {path: path.read_bytes() for path in out.iterdir()}
            (out / name).write_bytes(whole)
    assert "--patience was not given and is now 2" in command(capsys, "train", **stopped, patience=2, code=2)
    for name in ("metrics.jsonl", "model.safetensors"):  # The state has all that is needed.
        (out / name).unlink()
    assert mlmfast.train(**stopped)["step"] == 6 and [step for step, _ in metrics(out)] == [4, 5, 6]
    for kind, cause in (("cut", "damaged"), ("deleted", "missing")):
        damage(out / "model.safetensors", kind)
        assert f"model.safetensors is {cause}" in command(capsys, "train", **stopped, code=2)


@pytest.mark.parametrize("is_named", [False, True], ids=["default", "named"])
def test_the_cache_is_private_also_where_it_exists_already(tmp_path, monkeypatch, is_named):
    def open_to_others():
        return [path for path in [root, *root.rglob("*")] if path.stat().st_mode & 0o077]

    root = tmp_path / ("cache" if is_named else "mlmfast")
    if not is_named:
        monkeypatch.delenv("MLMFAST_CACHE")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    splitting.whole(*store_of(tmp_path, TEXT), pairs=False)
    assert not open_to_others()
    for path in [root, *root.rglob("*.*"), *root.iterdir()]:
        path.chmod(0o755)
    store_of(tmp_path, "ba be")
    assert not open_to_others()
    (root / "notes").touch()
    root.chmod(0o755)
    store_of(tmp_path, "ba be")
    assert (root in open_to_others()) == is_named  # A folder that serves others too is not ours to close.
