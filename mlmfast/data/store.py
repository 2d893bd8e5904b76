"""The token store: a corpus tokenised once, and then mapped into memory. docs/formats.md describes its files."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from mlmfast.data.corpus import Passage, read_passages
from mlmfast.data.files import format_of, whole_file
from mlmfast.data.tokens import Framer
from mlmfast.errors import UsageError
from mlmfast.settings import TableOptions

FORMAT_VERSION = 1
_BATCH_CHARACTERS = 2**19
_SENTENCE_END = re.compile(r"""[.!?…]["'”’)\]]*\s+(?=[^\s.!?,;:)\]])|[。！？][”’」』）]*(?=[^”’」』）])""")
# Thai, Lao, Burmese, Khmer, Chinese and Japanese, in which a tokenizer may take a whole line for one word
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")
_log = logging.getLogger("mlmfast")


class Start(IntEnum):
    """The largest unit that begins at a token."""

    NOTHING = 0
    WORD = 1
    SENTENCE = 2
    DOCUMENT = 3


def mapped(path: Path, dtype: str) -> np.ndarray:
    """As a plain array, whose slices cost less than a memmap's."""
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.zeros(0, dtype)


class TokenStore:
    def __init__(self, folder: Path) -> None:
        self.folder, facts = folder, json.loads((folder / "store.json").read_text())
        if facts["format_version"] != FORMAT_VERSION:
            raise UsageError(f"{folder}: its format is version {facts['format_version']}; upgrade mlmfast")
        sizes = {"tokens": 4 * facts["tokens"], "starts": facts["tokens"], "documents": 8 * facts["documents"] + 8}
        for name, size in (sizes | {"counts": 8 * facts["vocab_size"]}).items():
            if not (path := folder / f"{name}.bin").exists() or path.stat().st_size != size:
                raise UsageError(f"{path}: the token store is damaged; delete its folder, and it will be made again")
        self.tokens, self.starts = mapped(folder / "tokens.bin", "<i4"), mapped(folder / "starts.bin", "u1")
        self.documents, self.counts = mapped(folder / "documents.bin", "<i8"), np.fromfile(folder / "counts.bin", "<i8")


def text_fingerprint(files: list[Path], options: TableOptions) -> str:
    """Of the bytes and of how they are read. Names and dates do not count."""
    digest = hashlib.sha256(repr((options.header, options.text_column)).encode())
    for path in files:
        with path.open("rb") as file:
            digest.update(format_of(path, options.format).encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


def open_store(files: list[Path], options: TableOptions, framer: Framer, fingerprint: str) -> TokenStore:
    """Makes the store, unless this text was already stored with this tokenizer. Other processes wait for it."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mlmfast"
    folder = Path(os.environ.get("MLMFAST_CACHE") or default) / f"v{FORMAT_VERSION}-{fingerprint}-{framer.fingerprint}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if (folder / "store.json").exists():
            _log.info("Reusing the token store in %s", folder)
        else:
            _write(folder, files, options, framer)
    return TokenStore(folder)


def _write(folder: Path, files: list[Path], options: TableOptions, framer: Framer) -> None:
    """store.json comes last, so a store without it is one that was interrupted."""
    for leftover in folder.glob(".*.partial"):
        leftover.unlink()
    counts, total, documents, pending = np.zeros(framer.vocab_size, "<i8"), 0, 0, False
    with (
        whole_file(folder / "tokens.bin") as token_file,
        whole_file(folder / "starts.bin") as start_file,
        whole_file(folder / "documents.bin") as document_file,
    ):
        for batch in _batches(passage for path in files for passage in read_passages(path, options)):
            pieces = []
            for passage, (ids, starts) in zip(batch, _tokenised(batch, framer), strict=True):
                pending |= passage.starts_document  # A document's first line may give no token.
                if len(ids):
                    starts[0], pending = Start.DOCUMENT if pending else Start.SENTENCE, False
                    pieces.append((ids, starts))
            if pieces:
                ids, starts = (np.concatenate(own) for own in zip(*pieces, strict=True))
                firsts = total + np.flatnonzero(starts == Start.DOCUMENT).astype("<i8")
                for file, array in ((token_file, ids), (start_file, starts), (document_file, firsts)):
                    file.write(array.tobytes())
                counts += np.bincount(ids, minlength=len(counts))
                total, documents = total + len(ids), documents + len(firsts)
            _log.info("%s tokens", f"{total:,}", extra={"activity": "Tokenising"})
        if not total:
            raise UsageError(f"{files[0]}{' and the other files' * (len(files) > 1)}: the corpus holds no text")
        document_file.write(np.array(total, "<i8").tobytes())
    with whole_file(folder / "counts.bin") as file:
        file.write(counts.tobytes())
    facts = {"format_version": FORMAT_VERSION, "tokens": total, "documents": documents, "vocab_size": len(counts)}
    with whole_file(folder / "store.json", "w") as file:
        json.dump(facts, file)
    _log.info("Stored %s tokens of %s documents in %s", f"{total:,}", f"{documents:,}", folder)


def _batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch, size = [], 0
    for passage in passages:
        batch.append(passage)
        size += len(passage.content) + 64  # What a passage costs beside its characters
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _tokenised(batch: list[Passage], framer: Framer) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each passage's ids and starts. A line inside a document follows a space, which byte-level BPE keeps."""
    texts = [" " * (not passage.starts_document) + passage.text_for(framer.backend) for passage in batch]
    encodings = [None] * len(texts) if framer.backend is None else framer.encode(texts)
    for passage, text, encoding in zip(batch, texts, encodings, strict=True):
        if isinstance(passage.content, list):
            yield _given_ids(passage.content, passage.place, framer)
            continue
        if encoding is None:
            yield _without_offsets(text, framer)
            continue
        if passage.is_protein:  # It has no words, so each token counts as one.
            yield np.array(encoding.ids, "<i4"), np.full(len(encoding), Start.WORD, "u1")
            continue
        starts = (np.diff(np.array(encoding.word_ids, np.int32), prepend=-1) != 0).astype("u1")
        if _UNSPACED.search(text):  # The bytes of one character share its offsets, and stay together.
            offsets = [start for start, _ in encoding.offsets]
            is_unspaced = np.array([bool(_UNSPACED.match(text, start)) for start in offsets], bool)
            starts |= is_unspaced & (np.diff(offsets, prepend=-1) > 0)
        if ends := _sentence_ends(text):
            firsts = np.searchsorted([end for _, end in encoding.offsets], ends, side="right")
            firsts = firsts[firsts < len(starts)]
            starts[firsts[starts[firsts] > 0]] = Start.SENTENCE
        yield np.array(encoding.ids, "<i4"), starts


def _sentence_ends(text: str) -> list[int]:
    lower_only = text.islower()
    return [found.end() for found in _SENTENCE_END.finditer(text) if lower_only or not text[found.end()].islower()]


def _without_offsets(text: str, framer: Framer) -> tuple[np.ndarray, np.ndarray]:
    """Each sentence is tokenised alone, and words follow the marks in the vocabulary."""
    sentences = framer.ids([text[start:end] for start, end in pairwise([0, *_sentence_ends(text), len(text)])])
    ids = np.concatenate(sentences).astype("<i4")
    starts = (~framer.continuations[ids]).astype("u1")
    firsts = np.cumsum([0, *map(len, sentences)])
    starts[firsts[firsts < len(ids)]] = Start.SENTENCE
    return ids, starts


def _given_ids(ids: list[int], place: tuple[Any, int], framer: Framer) -> tuple[np.ndarray, np.ndarray]:
    if bad := [own for own in ids if not 0 <= own < framer.vocab_size]:
        raise UsageError(f"{place[0]}:{place[1]}: token id {bad[0]} is outside 0 to {framer.vocab_size - 1}")
    bare = framer.unframed(np.array(ids, "<i4"))
    return bare, (~framer.continuations[bare]).astype("u1")
