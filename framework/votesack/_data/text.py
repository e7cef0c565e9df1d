"""Cells and titles as text, with one spelling for what looks the same."""

import re
import unicodedata
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from numbers import Number
from typing import Any
from uuid import UUID

import numpy as np

from votesack._plugin.errors import quoted

_SUMMARY = re.compile(r"(grand |sub)?totals?([ :(].*)?|(sum|averages?) ?(\(.*\))?:?")
_MISSING = ("NAType", "NaTType", "MaskedConstant")
_PLAIN = (str, int, float, type(None), np.bool_, np.datetime64, Number, Enum, date, time, timedelta, UUID)
_MOST_WRAPPERS = 5
_INVISIBLE = "\ufeff\u200b"
GAP = r"[\s_\u2010-\u2015-]"
"""What people put between words: a space, an underscore, a hyphen or a dash."""
ID_TITLE = re.compile(r"(.+[ _-])?(id|uuid)|task|key|row|index")
"""A folded title of a column that names the examples."""
_INNER_GAPS = re.compile(rf"(?<=.)(?<!{GAP}){GAP}++(?=.)")


def to_text(value: Any) -> str:
    """A typed value as a text file would hold it. A missing value is empty."""
    if isinstance(value, str):
        return value
    if type(value) is int:
        return str(value)
    if isinstance(value, float | np.floating | Decimal):
        # Rounding gives −0.0, which is 0.
        return "" if value != value else str(value if value else abs(value)).removesuffix(".0")
    if value is None or type(value).__name__ in _MISSING:
        return ""
    return "" if isinstance(value, np.datetime64 | np.timedelta64) and np.isnat(value) else str(value)


def one_value(value: Any) -> Any:
    """The plain value itself, or the only one that it holds. Raises TypeError for anything else."""
    for _ in range(_MOST_WRAPPERS):
        if isinstance(value, _PLAIN) or type(value).__name__ in _MISSING:
            return value
        if hasattr(value, "as_py"):
            value = value.as_py()
        elif isinstance(value, list | tuple) and len(value) == 1:
            value = value[0]
        elif hasattr(value, "__array__") and (array := np.asanyarray(value)).size == 1:
            value = array.ravel()[0]
        else:
            break
    raise TypeError(f"{quoted(value)} is no label")


def clean(cell: str) -> str:
    """Trimmed, and with one spelling for what looks the same: accented letters and no-break spaces."""
    text = cell.strip()
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", text.strip(_INVISIBLE).strip().replace("\xa0", " "))


def fold(title: str) -> str:
    """The form in which headers are compared."""
    return " ".join(clean(title).casefold().split())


def words(title: str) -> str:
    """Folded, with a space for each gap between words. A sign at either end stays, so −1 is not 1."""
    return _INNER_GAPS.sub(" ", fold(title))


def is_summary(cell: str) -> bool:
    """Whether a row with this name most likely sums up the others."""
    return bool(_SUMMARY.fullmatch(fold(cell)))
