"""What a cell holds: nothing, a number, a list, or something like a label."""

import ast
import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

# As pandas, R, databases and spreadsheets write a value that is not there
MISSING_SPELLINGS = frozenset(
    {
        *("nan", "NaN", "NAN", "-nan", "-NaN", "null", "Null", "NULL", "None", "NA", "N/A", "n/a", "<NA>", "\\N"),
        *("#N/A", "#NA", "#VALUE!", "#REF!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"),
    }
)
_FLAGS: dict[float | str, bool] = {0: False, "false": False, 1: True, "true": True}
_NUMERAL = re.compile(r"[-+−]?[\d.,'’ \u00a0\u202f]*\d")
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_QUOTED_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_NUMBER_ITEM = r"-?\d++(?:\.\d*+)?+|True|False"
_ITEM = re.compile(f"{_QUOTED_ITEM}|{_NUMBER_ITEM}")
_ITEMS = re.compile(rf"\s*+(?:(?:{_QUOTED_ITEM}|{_NUMBER_ITEM})(?:\s*+,\s*+|\s++|$))*+")


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_missing(value: Any) -> bool:
    return is_blank(value) or (isinstance(value, str) and value.strip() in MISSING_SPELLINGS)


def as_number(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def as_flag(value: Any) -> bool | None:
    text = str(value).strip().lower()
    number = as_number(text.removesuffix(",0"))
    return _FLAGS.get(text if number is None else number)


def as_list(value: Any) -> list[Any] | None:
    """A list, or one written as text in JSON, by Python, or by NumPy, which puts no commas between the items."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else None
    text = value.strip()
    if not is_bracketed(text):
        return None
    if text.startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    inside = text[1:-1]
    if not _ITEMS.fullmatch(inside) or (text.startswith("(") and inside and "," not in inside):
        return None
    with suppress(SyntaxError, ValueError):
        return [ast.literal_eval(item) for item in _ITEM.findall(inside)]
    return None


def is_bracketed(text: str) -> bool:
    return len(text) > 1 and _CLOSERS.get(text[0]) == text[-1]


def are_numbers(values: Sequence[Any]) -> bool:
    """In any notation. Missing values do not count."""
    texts = [str(value).strip() for value in values if not is_missing(value)]
    return bool(texts) and all(as_number(text) is not None or _NUMERAL.fullmatch(text) for text in texts)


def are_short(texts: Sequence[str]) -> bool:
    return all(len(text.split(maxsplit=3)) <= 3 for text in texts)


def are_labels(values: Sequence[Any]) -> bool:
    """Numbers, or a few short values that recur."""
    texts = [str(value).strip() for value in values]
    return are_numbers(values) or (are_short(texts) and 2 * len(set(texts)) <= len(texts))


def are_flags(values: Sequence[Any]) -> bool:
    """Most of them. A slip is then reported with its line, and does not lose the whole column."""
    present = [value for value in values if not is_missing(value)]
    return 2 * sum(as_flag(value) is not None for value in present) > len(present)
