"""Cells and titles as text, with one spelling for what looks the same."""

import re
import unicodedata
from typing import Any

import numpy as np

_SUMMARY = re.compile(r"(grand |sub)?totals?([ :(].*)?|(sum|averages?) ?(\(.*\))?:?")
_INVISIBLE = "\ufeff\u200b"


def to_text(value: Any) -> str:
    """A cell of a frame or a workbook as a text file would hold it. A missing value is empty."""
    if isinstance(value, str):
        return value
    if isinstance(value, float | np.floating):
        return "" if value != value else str(value).removesuffix(".0")
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return ""
    return str(value)


def clean(cell: str) -> str:
    """Trimmed, and with one spelling for what looks the same: accented letters and no-break spaces."""
    text = cell.strip()
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", text.strip(_INVISIBLE).strip().replace("\xa0", " "))


def fold(title: str) -> str:
    """The form in which headers are compared."""
    return " ".join(clean(title).casefold().split())


def is_summary(cell: str) -> bool:
    """Whether a row with this name most likely sums up the others."""
    return bool(_SUMMARY.fullmatch(fold(cell)))
