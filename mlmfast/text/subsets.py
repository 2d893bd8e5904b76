"""Holding out one item in twenty."""

from typing import NamedTuple

from mlmfast.errors import UsageError

ONE_IN, MOST_HELD_OUT = 20, 2000
_GOLDEN_RATIO = 0.6180339887498949


class Subset(NamedTuple):
    """Some of `total` items, in constant memory: one of each `stride` is held out, and the rest are for training."""

    total: int
    stride: int = 0  # 0 holds nothing out
    held_out: bool = False

    @classmethod
    def split(cls, total: int) -> tuple["Subset", "Subset"]:
        """One in twenty, and at most 2,000. Of fewer than twenty, none."""
        stride = max(ONE_IN, -(-total // MOST_HELD_OUT))
        return cls(total, stride), cls(total, stride, held_out=True)

    @property
    def size(self) -> int:
        held = self.total // self.stride if self.stride else 0
        return held if self.held_out else self.total - held

    def item(self, index: int) -> int:
        """In rising order. The held-out place moves from block to block, or it could fall in step with the labels."""
        if not self.stride:
            return index
        block, place = (index, None) if self.held_out else divmod(index, self.stride - 1)
        if block >= self.total // self.stride:
            return index + self.total // self.stride
        held = int((block + 1) * _GOLDEN_RATIO % 1 * self.stride)
        return block * self.stride + (held if place is None else place + (place >= held))


def nothing_new(place: object) -> UsageError:
    return UsageError(
        f"{place}: all the text of --eval-data is in --data too, so none is held out; give other text, or leave out "
        "--eval-data, and score the training data afterwards with `mlmfast evaluate`"
    )
