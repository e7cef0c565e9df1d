"""An input column's cells as text or as numbers, and which featurizer suits them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import filterfalse, islice
from typing import Any

import numpy as np

from votesack._data import limits
from votesack._data.inputs import InputColumn, Takes
from votesack._data.labels import label_of
from votesack._data.numbers import parse_number
from votesack._data.text import ID_TITLE, fold, to_text
from votesack._formats.numeric_cells import NotNumericError, numbers_in
from votesack._plugin import defaults
from votesack._plugin.errors import VotesackError, quoted

_BRACKETED = re.compile(r"\s*[\[({]([^\[\]]*)[\])}]\s*")
_BETWEEN_NUMBERS = re.compile(r"[\s,;]+")
# A longer value is prose, even where it recurs.
_LONGEST_CATEGORY = 60
# A column with so many numbers is one of numbers, with a few mistakes.
_NEARLY_ALL = 0.9
_CELLS_TO_JUDGE = 9


def column_of(cells: Sequence[Any], takes: Takes, where: str, row_numbers: Sequence[int]) -> InputColumn:
    if takes == "text":
        column = np.empty(len(cells), dtype=object)
        column[:] = [label_of(to_text(cell)).replace("\r\n", "\n") for cell in cells]
        return column
    if all(map(_is_blank, cells)):
        return np.full((len(cells), 1), np.nan)
    try:
        numbers = _vectors(cells, row_numbers) if _are_vectors(cells) else _single_numbers(cells, row_numbers)
    except NotNumericError as error:
        raise VotesackError(f"{where}: {error}; mend it, or give the input another `kind`") from None
    limits.VECTOR_WIDTH.check(numbers.shape[1], where)
    if (endless := np.isinf(numbers).any(axis=1)).any():
        raise VotesackError(f"{where}: row {row_numbers[int(endless.argmax())]} has an infinite number")
    return numbers


def guessed_kind(title: str, cells: Sequence[Any]) -> str:
    """Ids are taken for categories, since their digits and prefixes tell nothing about new examples."""
    if ID_TITLE.fullmatch(fold(title)):
        return defaults.FEATURIZER_FOR_CATEGORIES
    if _are_vectors(cells):
        return defaults.FEATURIZER_FOR_VECTORS
    with suppress(NotNumericError):
        _single_numbers(cells, range(len(cells)))
        return defaults.FEATURIZER_FOR_NUMBERS
    texts = [text for cell in cells if (text := to_text(cell).strip())]
    if sum(parse_number(text) is not None for text in texts) >= _NEARLY_ALL * len(texts):
        # Reading them names the cell that is none.
        return defaults.FEATURIZER_FOR_NUMBERS
    distinct = set(map(str.casefold, texts))
    recur = 2 * len(distinct) <= len(texts) and np.median(list(map(len, distinct))) <= _LONGEST_CATEGORY
    are_codes = all(
        text.isascii() and " " not in text and len(text) <= _LONGEST_CATEGORY for text in distinct
    )
    return defaults.FEATURIZER_FOR_CATEGORIES if recur or are_codes else defaults.FEATURIZER_FOR_TEXT


def _single_numbers(cells: Sequence[Any], row_numbers: Sequence[int]) -> InputColumn:
    texts = list(map(to_text, cells))
    return numbers_in(texts, row_numbers, {"true": 1, "false": 0})[0][:, np.newaxis]


def _are_vectors(cells: Sequence[Any]) -> bool:
    """Going by most of the first cells that are not blank, since a prompt may look like one."""
    first = list(islice(filterfalse(_is_blank, cells), _CELLS_TO_JUDGE))
    return 2 * sum(_is_cut_short(cell) or _vector(cell) is not None for cell in first) > len(first)


def _is_cut_short(cell: Any) -> bool:
    """As numpy prints a long array."""
    return isinstance(cell, str) and "..." in cell and _vector(cell.replace("...", "0")) is not None


def _vectors(cells: Sequence[Any], row_numbers: Sequence[int]) -> InputColumn:
    """In single precision, which is what embeddings come in."""
    vectors = None
    for place, cell in enumerate(cells):
        if _is_blank(cell):
            continue
        if (vector := _vector(cell)) is None:
            if _is_cut_short(cell):
                raise NotNumericError(
                    f"the vector in row {row_numbers[place]} was cut short, as numpy prints long ones"
                )
            raise NotNumericError(f"{quoted(cell)} in row {row_numbers[place]} is not a list of numbers")
        if vectors is None:
            vectors = np.full((len(cells), len(vector)), np.nan, dtype=np.float32)
        if len(vector) != vectors.shape[1]:
            raise NotNumericError(
                f"row {row_numbers[place]} has {len(vector)} numbers, but others have {vectors.shape[1]}"
            )
        vectors[place] = vector
    assert vectors is not None
    return vectors


def _is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.strip() in ("", "[]")
    return not len(cell) if _is_sequence(cell) else not to_text(cell)


def _is_sequence(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0 or hasattr(cell, "to_list")


def _vector(cell: Any) -> InputColumn | None:
    if isinstance(cell, str) and (found := _BRACKETED.fullmatch(cell)):
        cell = _BETWEEN_NUMBERS.split(found[1].strip())
    if not _is_sequence(cell):
        return None
    try:
        with np.errstate(over="ignore"):
            vector = np.asarray(cell, dtype=np.float32).squeeze()
    except (TypeError, ValueError):
        return None
    return np.atleast_1d(vector) if vector.ndim <= 1 else None
