"""Sizes that differ from one replay to the next, such as the number of rows, and all that follows from them."""

from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

# An int, or while recording a Count. Launchers are typed for the first, and take both.
Size: TypeAlias = Any


class Count:
    """It equals no number, and raises if it is ordered or tested, so a recording always takes the general case."""

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else Derived("+", self, other)

    def __sub__(self, other: int) -> Size:
        return self + -other

    def __mul__(self, other: Size) -> Size:
        if other == 0:
            return 0
        return self if other == 1 else Derived("*", self, other)

    def __floordiv__(self, other: int) -> Size:
        return self if other == 1 else Derived("//", self, other)

    def __bool__(self) -> NoReturn:
        raise TypeError("a recorded program cannot branch on a count")

    __radd__ = __add__
    __rmul__ = __mul__


@dataclass(frozen=True)
class Given(Count):
    place: int  # among the counts of a replay


@dataclass(frozen=True)
class Derived(Count):
    operator: str
    left: Size
    right: Size


def smaller(first: Size, second: Size) -> Size:
    if isinstance(first, Count) or isinstance(second, Count):
        return first if first == second else Derived("min", first, second)
    return min(first, second)


def larger(first: Size, second: Size) -> Size:
    if isinstance(first, Count) or isinstance(second, Count):
        return first if first == second else Derived("max", first, second)
    return max(first, second)


def ceil_div(numerator: Size, denominator: int) -> Size:
    return (numerator + (denominator - 1)) // denominator
