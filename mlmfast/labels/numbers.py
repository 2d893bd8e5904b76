"""A column of numbers. Whether its commas and points mark decimals or thousands is settled for the whole column."""

import re
from collections.abc import Sequence
from typing import Any

from mlmfast.errors import UsageError
from mlmfast.readers.values import as_number

_SPACED_GROUPS = re.compile(r"[-+]?\d{1,3}(?:['’ \u00a0\u202f]\d{3})+(?:[.,]\d+)?")
_COMMA_GROUPS = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
_POINT_GROUPS = re.compile(r"[-+]?[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?")
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def read_numbers(cells: Sequence[tuple[str, Any]], is_split_at_semicolons: bool) -> list[float]:
    """From each cell's place and value. Spreadsheets split at semicolons where the comma marks decimals."""
    notation = _Notation({_tidy(value) for _, value in cells if isinstance(value, str)}, is_split_at_semicolons)
    numbers = []
    for place, value in cells:
        number = as_number(notation.plain(place, _tidy(value)) if isinstance(value, str) else value)
        if number is None:
            raise UsageError(f"{place}: the label {value!r} is not a number; choose --label-column, or --task classify")
        numbers.append(number)
    return numbers


def _tidy(text: str) -> str:
    text = text.strip().replace("−", "-")
    return re.sub(r"[^-+\d.,]", "", text) if _SPACED_GROUPS.fullmatch(text) else text


class _Notation:
    """Only a number such as 1.250 or 1,250 can be read in two ways. The others may show which is meant."""

    def __init__(self, texts: set[str], is_split_at_semicolons: bool) -> None:
        clear = [text for text in texts if not _EITHER_WAY.fullmatch(text)]
        groups_by_points = any(map(_POINT_GROUPS.fullmatch, clear))
        groups_by_commas = any(map(_COMMA_GROUPS.fullmatch, clear))
        has_commas = groups_by_points or any("," in text and not _COMMA_GROUPS.fullmatch(text) for text in clear)
        has_points = groups_by_commas or any("." in text and not _POINT_GROUPS.fullmatch(text) for text in clear)
        if is_split_at_semicolons and not has_points:
            # Points on all of its numbers are decimals. On some, beside whole numbers or commas, they may not be.
            has_commas = has_commas or any("." not in text for text in texts)
        # What each mark stands for in such a number, where that is certain
        self._meanings: dict[str, str] = {}
        if not has_commas:
            self._meanings["."] = "."
            if has_points:
                self._meanings[","] = ""
        elif not groups_by_commas:
            self._meanings[","] = "."
            if groups_by_points and not has_points:
                self._meanings["."] = ""

    def plain(self, place: str, text: str) -> str:
        """As Python writes it."""
        if _EITHER_WAY.fullmatch(text):
            mark = text[-4]
            if mark not in self._meanings:
                grouped, decimal = text.replace(mark, ""), float(text.replace(",", "."))
                raise UsageError(
                    f'{place}: the label "{text}" could be {grouped} or {decimal}; '
                    "write the column's numbers with decimal points and no marks between thousands"
                )
            return text.replace(mark, self._meanings[mark])
        if _COMMA_GROUPS.fullmatch(text):
            return text.replace(",", "")
        return (text.replace(".", "") if _POINT_GROUPS.fullmatch(text) else text).replace(",", ".")
