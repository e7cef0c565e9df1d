"""Numbers as people write them: either decimal mark, grouped digits, and a percent or currency sign."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

_PLAIN = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?")
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+(?:[eE][+-]?\d+)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?P<gap>[,. '’])\d{3}(?:(?P=gap)\d{3})*(?:(?!(?P=gap))([.,])\d+)?")
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_UNITS = "%$€£¥"
_LONGEST = 400


class Number(NamedTuple):
    value: float
    unit: str
    mark: str
    """The decimal mark that this spelling proves, if any."""
    doubt: str
    """The mark in a number such as 1,234, which could also group thousands. `value` reads it as decimal."""


def parse_number(cell: str) -> Number | None:
    """None unless the cell holds one finite number."""
    text = cell if cell.isascii() else unicodedata.normalize("NFKC", cell).replace("−", "-")
    if not text or len(text) > _LONGEST:
        return None
    unit = text[-1] if text[-1] in _UNITS else text[0] if text[0] in _UNITS else ""
    text = text.replace(unit, "", 1).strip() if unit else text
    if found := _EITHER_WAY.fullmatch(text):
        return Number(float(text.replace(",", ".")), unit, "", found[1])
    if _PLAIN.fullmatch(text):
        mark = "." if "." in text else ""
    elif _DECIMAL_COMMA.fullmatch(text):
        mark = ","
    elif found := _GROUPED.fullmatch(text):
        mark = found[2] or {",": ".", ".": ","}.get(found["gap"], "")
        text = text.replace(found["gap"], "")
    else:
        return None
    value = float(text.replace(",", "."))
    return Number(value, unit, mark, "") if math.isfinite(value) else None


def decimal_marks(numbers: Iterable[Number | None]) -> set[str]:
    return {number.mark for number in numbers if number and number.mark}


def settled(number: Number, marks: set[str]) -> float | None:
    """The value, given the decimal marks that the numbers around it prove; None if it stays ambiguous."""
    if not number.doubt or marks == {number.doubt} or (number.doubt == "." and not marks):
        return number.value
    if number.doubt == "," and marks == {"."}:
        return float(round(number.value * 1000))
    return None
