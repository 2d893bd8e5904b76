"""On the emulated card the benchmarks take a card's paths at the smallest sizes. Their times mean nothing there."""

from typing import TypeVar

from tests.emulator import EMULATED_CARD

IS_REHEARSAL = EMULATED_CARD is not None
Size = TypeVar("Size")


def sized(usual: Size, rehearsed: Size) -> Size:
    return rehearsed if IS_REHEARSAL else usual
