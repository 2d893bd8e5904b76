"""Running a model over many texts: a stretch of them at a time, in batches by tokens, with results in input order."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import numpy as np
import torch

from mlmfast.checks import check_integer
from mlmfast.devices import inference_tokens
from mlmfast.errors import NotFinite, UsageError
from mlmfast.readers.files import SURROGATE
from mlmfast.readers.records import Record
from mlmfast.text.batches import PackedExamples, by_tokens, pack, to_device
from mlmfast.text.tokens import Example

Item = TypeVar("Item", str, Record)
Result = TypeVar("Result")
Texts = str | Iterable[str]
_STRETCH_CHARACTERS = 2**20


def checked_text(text: str, name: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string, not {type(text).__name__}")
    if bad := SURROGATE.search(text):
        raise UsageError(f"{name} holds {bad.group()!r}, which is not a character; give it as UTF-8")
    return text


def checked_texts(texts: Texts) -> Iterator[str]:
    """One string counts as a list of one."""
    for index, text in enumerate([texts] if isinstance(texts, str) else texts):
        yield checked_text(text, f"text {index}")


def numbered_records(texts: Texts) -> Iterator[Record]:
    return (Record(f"text {index}", text) for index, text in enumerate(checked_texts(texts)))


def stretches(items: Iterable[Item], most: int = 4096) -> Iterator[list[Item]]:
    """Runs of at most this many texts, and of fewer where they are long."""

    def weight(item: Item) -> int:
        characters = len(item) if isinstance(item, str) else len(item.text) + len(item.pair or "")
        return max(characters, _STRETCH_CHARACTERS // most)

    return by_tokens(items, weight, _STRETCH_CHARACTERS)


def one_ahead(frame: Callable[[list[Item]], Result], batches: Iterator[list[Item]]) -> Iterator[Result]:
    """Each stretch, framed. While the caller computes on one, another thread frames the next.

    Only the caller's thread reads the input, which may be a database's cursor. A single stretch starts no thread.
    """
    ready = list(map(frame, islice(batches, 1)))
    for batch in batches:
        with ThreadPoolExecutor(1) as pool:
            following = pool.submit(frame, batch)
            yield ready.pop()
        ready.append(following.result())
    yield from ready


@torch.inference_mode()
def each_result(
    examples: Sequence[Example],
    limit: int | None,
    device: torch.device,
    run: Callable[[PackedExamples], Sequence[np.ndarray]],
) -> list[np.ndarray]:
    """`run` gives a result for each sequence of a batch. Equal lengths go together, for the CPU's attention."""
    if limit is None:
        limit = inference_tokens(device)
    check_integer("batch_tokens", limit, least=1)
    order = sorted(range(len(examples)), key=lambda index: -len(examples[index].input_ids))
    results: dict[int, np.ndarray] = {}
    for batch in by_tokens(order, lambda index: len(examples[index].input_ids), limit):
        packed = to_device(pack([examples[index] for index in batch], batch), device)
        found = run(packed)
        check_finite(found if isinstance(found, np.ndarray) else np.concatenate(found))
        results.update(zip(batch, found, strict=True))
    return [results[index] for index in range(len(examples))]


def check_finite(results: np.ndarray) -> None:
    if not np.isfinite(results).all():
        raise NotFinite(
            "the model's result is not finite: its numbers overflow in this precision, or its weights are damaged; "
            "if the precision is fp16, choose bf16 or fp32"
        )
