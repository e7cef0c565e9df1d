"""A column of figures that programs wrote, in which a blank has many spellings."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import MappingProxyType

import numpy as np

from votesack._data.column import Column
from votesack._data.numbers import decimal_marks, parse_number, settled
from votesack._data.text import clean
from votesack._data.types import Floats
from votesack._plugin.errors import quoted

_SPELT = dict.fromkeys(["", "na", "n/a", "nan", "null", "none", "#n/a", "-"], math.nan) | {
    sign + word: float(sign + word) for sign in ("", "+", "-") for word in ("inf", "infinity")
}


class NotNumericError(Exception):
    """Its message names the first such cell, and its row."""


def numbers_in(
    cells: Sequence[str], row_numbers: Sequence[int], words: Mapping[str, float] = MappingProxyType({})
) -> tuple[Floats, int | None]:
    """With NaN for a blank; and the first row with a spreadsheet's #N/A, which may be a lookup that failed.

    `words`, in lower case, stand for numbers too.
    """
    if isinstance(cells, Column) and (typed := cells.numbers(exact=False)) is not None:
        return typed, None
    with suppress(ValueError):
        return np.array([cell or "nan" for cell in cells], dtype=float), None
    texts, spelt = list(map(clean, cells)), {**_SPELT, **words}
    parsed = {text: parse_number(text) for text in set(texts)}
    marks, values = decimal_marks(parsed.values()), {}
    for text, number in parsed.items():
        if text.lower() in spelt:
            values[text] = spelt[text.lower()]
        elif number and (value := settled(number, marks)) is not None:
            values[text] = value / 100 if number.unit == "%" else value
    for number_of_row, text in zip(row_numbers, texts, strict=True):
        if text not in values:
            raise NotNumericError(f"{quoted(text)} in row {number_of_row} is not a plain number")
    failed_row = row_numbers[texts.index("#N/A")] if "#N/A" in values else None
    return np.array([values[text] for text in texts]), failed_row
