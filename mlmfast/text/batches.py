"""Choosing each step's examples, and packing them. A step's examples do not depend on how many ranks share it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from mlmfast.graphs import rounded_length, rounded_rows
from mlmfast.text.order import Cursor, Examples, Order
from mlmfast.text.tokens import Example, LabelSet, Matched

PackedExamples = dict[str, Tensor]
Item = TypeVar("Item")
_COUNTED_EXAMPLES = 200_000
_SAMPLED_EXAMPLES = 2000


class Shape(NamedTuple):
    tokens: int
    slots: int  # for sequences
    longest: int  # a bound on their lengths


def pack(examples: Sequence[Example], numbers: Sequence[int], shape: Shape | None = None) -> PackedExamples:
    """In a given shape, the spare tokens follow the last, and spare slots are empty. `longest` stays on the host."""
    lengths = [len(own.input_ids) for own in examples]
    total = sum(lengths)
    tokens, slots, longest = shape or Shape(max(total, 1), len(examples), max(*lengths, 1))

    def filled(
        values: Sequence[float] | np.ndarray, size: int, filler: int, dtype: type, as_row: bool = False
    ) -> Tensor:
        array: np.ndarray = np.asarray(values, dtype)
        if len(array) < size:
            array = np.concatenate([array, np.full(size - len(array), filler, dtype)])
        return torch.from_numpy(array[None] if as_row else array)

    packed = {
        "cu_seqlens": filled([0, *accumulate(lengths)], slots + 1, total, np.int32),
        "example_ids": filled(numbers, slots, 0, np.int64),
        "longest": torch.from_numpy(np.array(longest)),
    }
    for name, filler in (("input_ids", 0), ("token_type_ids", 0), ("word_ids", -1), ("tags", -100)):
        if getattr(examples[0], name) is not None:
            joined = np.concatenate([getattr(own, name) for own in examples])
            packed[name] = filled(joined, tokens, filler, np.int64, as_row=True)
    labels: list[Any] = [example.label for example in examples]
    if isinstance(labels[0], LabelSet):
        packed["label"] = torch.zeros(slots, labels[0].width, dtype=torch.bool, device="cpu")
        for slot, label in enumerate(labels):
            packed["label"][slot, label.ids] = True
    elif isinstance(labels[0], Matched):
        count = len(labels[0].keys)
        inner = [length * (whole > 0) for label, whole in zip(labels, lengths, strict=True) for length in label.lengths]
        packed["text_boundaries"] = filled([0, *accumulate(inner)], slots * count + 1, total, np.int32)
        packed["keys"] = filled([key for label in labels for key in label.keys], slots * count, 0, np.int64).view(
            slots, count
        )
        packed["label"] = filled([label.score for label in labels], slots, 0, np.float32)
    elif labels[0] is not None:
        packed["label"] = filled(labels, slots, -100, np.float32 if isinstance(labels[0], float) else np.int64)
    return packed


def _emptied(example: Example) -> Example:
    fields: list[Any] = [own[:0] if isinstance(own, np.ndarray) else own for own in example]
    return Example(*fields)


def to_device(packed: PackedExamples, device: torch.device) -> PackedExamples:
    """A copy from pinned memory does not wait for the work that is queued on the card."""
    if device.type == "cpu":
        return packed

    def moved(tensor: Tensor) -> Tensor:
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)

    return {name: tensor if name == "longest" else moved(tensor) for name, tensor in packed.items()}


def by_tokens(items: Iterable[Item], length: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """Runs of at most `limit` tokens, or of one item."""
    run: list[Item] = []
    total = 0
    for item in items:
        if run and total + length(item) > limit:
            yield run
            run, total = [], 0
        run.append(item)
        total += length(item)
    if run:
        yield run


def in_order(examples: Examples, limit: int, draw: str) -> Iterator[PackedExamples]:
    """Every example once, for evaluation."""
    numbered = ((index, examples.example(index, draw)) for index in range(len(examples)))
    for run in by_tokens(numbered, lambda own: len(own[1].input_ids), limit):
        yield pack([own for _, own in run], [index for index, _ in run])


class Batches:
    """A step takes `size` examples, or else as many as fit in `tokens`. With one source, it ends with the epoch."""

    def __init__(self, order: Order, max_length: int, tokens: int | None, size: int | None) -> None:
        self.order, self._max_length, self.by_size = order, max_length, size is not None
        self.epoch_size = sum(order.sizes)  # in examples
        lengths = [len(own.input_ids) for own in self.first(_SAMPLED_EXAMPLES)]
        self._mean_length = sum(lengths) / len(lengths)
        self._tokens = size * max_length if size else tokens or max_length
        # Fixed shapes need a bound on the sequences too. It is far enough above the mean to end hardly any step.
        usual = self._tokens / self._mean_length
        self._most = size or round(usual + 6 * usual**0.5) + 2

    def first(self, count: int) -> Iterator[Example]:
        return islice(self.order.following(self.order.start), count)

    def take(self, cursor: Cursor) -> list[Example]:
        examples = islice(self.order.following(cursor), self._most)
        return next(by_tokens(examples, lambda own: len(own.input_ids), self._tokens))

    def steps_in(self, epochs: float) -> int:
        """Exact for a fixed `size` and for up to 200,000 examples in all; beyond that, estimated from as many."""
        if self.by_size:
            return max(1, round(epochs * -(-self.epoch_size // self._most)))
        wanted, cursor, steps = epochs * self.epoch_size, self.order.start, 0
        while sum(cursor.examples) < min(wanted, _COUNTED_EXAMPLES):
            cursor, steps = cursor.after(self.take(cursor)), steps + 1
        return max(steps, round(steps * wanted / sum(cursor.examples)))

    def accumulation(self, ranks: int, limit: int) -> int:
        """How many micro-batches of about `limit` tokens each rank needs."""
        return -(-(round(self._most * self._mean_length) if self.by_size else self._tokens) // (ranks * limit))

    def parts(self, examples: list[Example], count: int, own: range, fixed: bool) -> list[PackedExamples]:
        """These of a step's `count` micro-batches. With `fixed` they have one shape, which is one of a few.

        Examples are dealt in order of length, so no part exceeds an even share by more than one sequence.
        """
        order = sorted(range(len(examples)), key=lambda index: -len(examples[index].input_ids))
        dealt = [order[part::count] for part in own]
        hands = [[examples[at] for at in hand] or [_emptied(examples[0])] for hand in dealt]
        shape = self._fixed_shape(hands, count) if fixed else None
        return [pack(hand, numbers, shape) for hand, numbers in zip(hands, dealt, strict=True)]

    def _fixed_shape(self, hands: list[list[Example]], count: int) -> Shape:
        slots = -(-self._most // count)
        if not self.by_size:
            tokens = self._tokens if count == 1 else -(-(self._tokens // count + self._max_length) // 64) * 64
            return Shape(tokens, slots, self._max_length)
        lengths = [[len(example.input_ids) for example in hand] for hand in hands]
        longest = min(rounded_length(max(map(max, lengths))), self._max_length)
        return Shape(rounded_rows(max(map(sum, lengths))), slots, longest)
