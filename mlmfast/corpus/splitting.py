"""A corpus's examples to train on and to evaluate on, with no text on both sides."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np

from mlmfast.corpus.chunks import Chunks, Pairs, chunk_table, has_two_documents
from mlmfast.corpus.copies import Watched, blocks_of, on_disk, run_length
from mlmfast.corpus.store import TokenStore
from mlmfast.errors import UsageError
from mlmfast.readers.doubts import reads_as_before
from mlmfast.text.subsets import MOST_HELD_OUT, ONE_IN, Subset, nothing_new
from mlmfast.text.tokens import Framer

_log = logging.getLogger("mlmfast")


def whole(store: TokenStore, framer: Framer, pairs: bool) -> Chunks:
    return _examples(store, framer, pairs, chunk_table(store, framer, pairs))


def split(store: TokenStore, framer: Framer, pairs: bool) -> tuple[Chunks, Chunks | None]:
    """One in twenty of the different sequences is held out, unless other text repeats it."""
    table = chunk_table(store, framer, pairs)
    if reads_as_before():
        return _split_by_place(store, framer, pairs, table)
    candidates = _candidates(store, table)
    held_rows = _without_copies(store, candidates, _rows_without(store, table, _hashes(store, candidates)))
    kept_rows = _rows_without(store, table, _hashes(store, held_rows))
    if not len(held_rows) or (pairs and not all(has_two_documents(store, rows) for rows in (kept_rows, held_rows))):
        return _examples(store, framer, pairs, table), None
    _log.info("Holding out %s of %s examples for evaluation.", f"{len(held_rows):,}", f"{len(table):,}")
    return _examples(store, framer, pairs, kept_rows), _examples(store, framer, pairs, held_rows)


def _split_by_place(store: TokenStore, framer: Framer, pairs: bool, table: np.ndarray) -> tuple[Chunks, Chunks | None]:
    """As runs of versions 1 and 2 are split."""
    parts = Subset.split(len(table))
    kept, held = (
        Pairs(store, framer, table, own, parts[0]) if pairs else Chunks(store, framer, table, own) for own in parts
    )
    return kept, held if len(held) else None


def apart_from(training: Sequence[Chunks], store: TokenStore, pairs: bool, name: object) -> Chunks:
    """The examples of the evaluation text, which messages call `name`, that training does not repeat."""
    framer = training[0].framer
    everything = whole(store, framer, pairs)
    if reads_as_before():
        return everything
    rows = _rows_not_in(training, everything)
    if not len(rows):
        raise nothing_new(name)
    if len(rows) < len(everything):
        message = "%s: %s of its %s sequences repeat the training text, so they are not scored"
        _log.warning(message, name, f"{len(everything) - len(rows):,}", f"{len(everything):,}")
    return _examples(store, framer, pairs, rows)


def apart_from_others(held_out: Chunks, others: Sequence[Chunks], pairs: bool) -> Chunks | None:
    """What is held out of one source of a mix, less what the other sources train on."""
    rows = _rows_not_in(others, held_out)
    is_enough = has_two_documents(held_out.store, rows) if pairs else len(rows) > 0
    return _examples(held_out.store, held_out.framer, pairs, rows) if is_enough else None


def _rows_not_in(training: Sequence[Chunks], examples: Chunks) -> np.ndarray:
    watched = Watched(examples.store, examples.table, max(run_length(own.store) for own in training))
    for own in training:
        watched.see(own.store, own.table)
    return _table(examples.store, (block.rows[~are_copies] for block, are_copies in watched.copies()))


def _examples(store: TokenStore, framer: Framer, pairs: bool, table: np.ndarray) -> Chunks:
    everything = Subset(len(table))
    if not pairs:
        return Chunks(store, framer, table, everything)
    if not has_two_documents(store, table):
        raise UsageError(
            "next-sentence prediction needs two documents of two sentences or more; "
            "in a text file, put a blank line between documents"
        )
    return Pairs(store, framer, table, everything, everything)


def _table(store: TokenStore, blocks: Iterable[np.ndarray]) -> np.ndarray:
    return on_disk(blocks, np.int64, store.folder).reshape(-1, 2)


def _hashes(store: TokenStore, rows: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.uint64), *(block.hashes() for block in blocks_of(store, rows))])


def _rows_without(store: TokenStore, table: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    return _table(store, (block.rows[~np.isin(block.hashes(), hashes)] for block in blocks_of(store, table)))


def _candidates(store: TokenStore, table: np.ndarray) -> np.ndarray:
    """The sequences with the least hashes, each once, in the corpus's order."""
    least, rows = np.zeros(0, np.uint64), table[:0]
    for block in blocks_of(store, table):
        least, firsts = np.unique(np.concatenate([least, block.hashes()]), return_index=True)
        least, rows = (
            least[: ONE_IN * MOST_HELD_OUT],
            np.concatenate([rows, block.rows])[firsts[: ONE_IN * MOST_HELD_OUT]],
        )
    chosen = rows[: len(rows) // ONE_IN]
    return chosen[chosen[:, 0].argsort()]


def _without_copies(store: TokenStore, candidates: np.ndarray, training: np.ndarray) -> np.ndarray:
    """A candidate that is a copy goes back into training, where it may make a copy of another."""
    if not len(candidates):
        return candidates
    watched, are_copies, unseen = (
        Watched(store, candidates, run_length(store)),
        np.zeros(len(candidates), bool),
        training,
    )
    while len(unseen):
        watched.see(store, unseen)
        before, are_copies = are_copies, np.concatenate([flags for _, flags in watched.copies()])
        unseen = candidates[are_copies & ~before]
    return candidates[~are_copies]
