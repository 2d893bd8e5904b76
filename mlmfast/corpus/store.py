"""The token store: a corpus tokenised once, and then mapped into memory. docs/formats.md describes its files."""

import hashlib
import json
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from mlmfast.corpus.cache import FACTS, LOCK, cache_folder, delete_store, empty_store, make_private
from mlmfast.corpus.passages import Passage, read_passages
from mlmfast.corpus.starts import Start, tokenised
from mlmfast.errors import UsageError
from mlmfast.readers.doubts import reads_as_before
from mlmfast.readers.inputs import Input, changed, check_unchanged, file_format, stamps_of, text_fingerprint
from mlmfast.readers.unknown import check_mostly_known
from mlmfast.settings import Format, TableOptions
from mlmfast.signals import unwinding_on_signals
from mlmfast.text.tokens import Framer
from mlmfast.writing import whole_file

FORMAT_VERSION = 2
_BATCH_CHARACTERS = 2**19
_BLOCK = 2**20  # of bytes or tokens that are checked at once
_PRIVATE = 0o700
_ARRAYS = ("tokens", "starts", "documents", "counts")
_log = logging.getLogger("mlmfast")


class Damaged(Exception):
    """Its argument is the file."""


def mapped(path: Path, dtype: str) -> np.ndarray:
    """As a plain array, whose slices cost less than a memmap's."""
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.zeros(0, dtype)


def _checksum(path: Path) -> int:
    """By reading, since a mapped file's pages would count as this process's memory."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            checksum = zlib.crc32(block, checksum)
    return checksum


class TokenStore:
    """Opening one reads it through, and raises Damaged unless it is as it was written."""

    def __init__(self, folder: Path) -> None:
        self.folder, paths = folder, {name: folder / f"{name}.bin" for name in _ARRAYS}
        try:
            facts = json.loads((folder / FACTS).read_bytes())
            tokens, documents, vocab_size = (int(facts[name]) for name in ("tokens", "documents", "vocab_size"))
            checksums = None if facts["format_version"] == 1 else {name: facts["crc32"][name] for name in _ARRAYS}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Damaged(folder / FACTS) from error
        sizes = {"tokens": 4 * tokens, "starts": tokens, "documents": 8 * (documents + 1), "counts": 8 * vocab_size}
        for name, path in paths.items():
            is_whole = path.is_file() and path.stat().st_size == sizes[name]
            if not is_whole or (checksums is not None and _checksum(path) != checksums[name]):
                raise Damaged(path)
        self.tokens, self.starts = mapped(paths["tokens"], "<i4"), mapped(paths["starts"], "u1")
        self.documents, self.counts = mapped(paths["documents"], "<i8"), np.fromfile(paths["counts"], "<i8")
        if checksums is None:
            self._check_agreement()

    def _check_agreement(self) -> None:
        """Version 1 has no checksums, but its files bear each other out."""
        counts, found = np.zeros_like(self.counts), 0
        for base in range(0, len(self.tokens), _BLOCK):
            ids = self.tokens[base : base + _BLOCK]
            if ids.min() < 0 or ids.max() >= len(counts):
                raise Damaged(self.folder / "tokens.bin")
            counts += np.bincount(ids, minlength=len(counts))
            firsts = base + np.flatnonzero(self.starts[base : base + _BLOCK] >= Start.DOCUMENT)
            if not np.array_equal(firsts, self.documents[found : found + len(firsts)]):
                raise Damaged(self.folder / "starts.bin")
            found += len(firsts)
        if self.documents[found:].tolist() != [len(self.tokens)]:
            raise Damaged(self.folder / "documents.bin")
        if not np.array_equal(counts, self.counts):
            raise Damaged(self.folder / "tokens.bin")


def open_store(inputs: Sequence[Input], options: TableOptions, framer: Framer, fingerprint: str) -> TokenStore:
    """Makes the store, unless this text is already stored with this tokenizer. Other processes wait for it."""
    make_private()
    has_other_formats = any(file_format(given, options) is not Format.FASTA for given in inputs)
    of_proteins = has_other_formats and framer.reads_residues and not reads_as_before()
    rules = hashlib.sha256(f"{framer.fingerprint} residues".encode()).hexdigest()[:16] if of_proteins else None
    first_version, folder = (cache_folder() / f"v{own}-{fingerprint}-{rules or framer.fingerprint}" for own in (1, 2))
    if store := _reused(folder) or _reused(first_version):
        for given in inputs:  # An earlier release may have made it of a file that it should have asked about.
            next(read_passages(given, options), None)
    else:
        store = _made(folder, partial(_write, folder, inputs, options, of_proteins, framer, fingerprint))
    if (unknown_id := framer.tokenizer.unk_token_id) is not None:
        check_mostly_known(inputs[0], store.counts[unknown_id] / len(store.tokens))
    return store


def _made(folder: Path, write: Callable[[], None]) -> TokenStore:
    folder.parent.mkdir(_PRIVATE, parents=True, exist_ok=True)
    folder.mkdir(_PRIVATE, exist_ok=True)
    with unwinding_on_signals(), FileLock(folder / LOCK, mode=_PRIVATE & 0o666):
        if store := _reused(folder, reports_damage=False):  # Another process has made it meanwhile.
            return store
        try:
            empty_store(folder)
            write()
        except BaseException:
            delete_store(folder)
            raise
        return TokenStore(folder)


def _reused(folder: Path, reports_damage: bool = True) -> TokenStore | None:
    if not (folder / FACTS).exists():
        return None
    try:
        store = TokenStore(folder)
    except Damaged as damage:
        if reports_damage:
            _log.warning("%s is damaged, so the token store is made again", damage)
        return None
    _log.info("Reusing the token store in %s", folder)
    return store


def _write(
    folder: Path, inputs: Sequence[Input], options: TableOptions, of_proteins: bool, framer: Framer, fingerprint: str
) -> None:
    """store.json comes last, so a store without it is one that was interrupted."""
    source, stamps = f"{inputs[0]}{' and the other files' * (len(inputs) > 1)}", stamps_of(inputs)
    passages = (passage for given in inputs for passage in read_passages(given, options, of_proteins))
    tokens, documents = _write_arrays(folder, passages, framer)
    # The stamps show a change while the text was tokenised, and the fingerprint one since it was first taken.
    if text_fingerprint(inputs, options) != fingerprint:
        raise changed(source.replace(" and the other files", " or another file"))
    check_unchanged(stamps)
    if not tokens:
        raise UsageError(f"{source}: the corpus holds no text")
    facts = {
        "format_version": FORMAT_VERSION,
        "tokens": tokens,
        "documents": documents,
        "vocab_size": framer.vocab_size,
        "source": source,
        "crc32": {name: _checksum(folder / f"{name}.bin") for name in _ARRAYS},
    }
    with whole_file(folder / FACTS, "w", is_private=True) as file:
        json.dump(facts, file)
    _log.info("Stored %s tokens of %s documents in %s", f"{tokens:,}", f"{documents:,}", folder)


def _write_arrays(folder: Path, passages: Iterable[Passage], framer: Framer) -> tuple[int, int]:
    """Returns the numbers of tokens and of documents."""
    counts, total, documents = np.zeros(framer.vocab_size, "<i8"), 0, 0
    with (
        whole_file(folder / "documents.bin", is_private=True) as document_file,
        whole_file(folder / "starts.bin", is_private=True) as start_file,
        whole_file(folder / "tokens.bin", is_private=True) as token_file,
    ):
        for ids, starts in _blocks(passages, framer):
            firsts = total + np.flatnonzero(starts == Start.DOCUMENT).astype("<i8")
            for file, array in ((token_file, ids), (start_file, starts), (document_file, firsts)):
                file.write(array.data)
            counts += np.bincount(ids, minlength=len(counts))
            total, documents = total + len(ids), documents + len(firsts)
            _log.info("%s tokens", f"{total:,}", extra={"activity": "Tokenising"})
        document_file.write(np.array(total, "<i8").tobytes())
    with whole_file(folder / "counts.bin", is_private=True) as file:
        file.write(counts.tobytes())
    return total, documents


def _blocks(passages: Iterable[Passage], framer: Framer) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The ids and the starts of a batch of passages at a time."""
    document_is_due = False  # A document's first line may give no token.
    for batch in _batches(passages):
        all_ids, all_starts = [], []
        for passage, (ids, starts) in zip(batch, tokenised(batch, framer), strict=True):
            document_is_due |= passage.starts_document
            if len(ids):
                starts[0], document_is_due = Start.DOCUMENT if document_is_due else Start.SENTENCE, False
                all_ids.append(ids)
                all_starts.append(starts)
        if all_ids:
            yield np.concatenate(all_ids, dtype="<i4"), np.concatenate(all_starts)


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
