"""A small table, held whole. Columns become numbers on demand, with errors that give row and column."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from votesack._data.column import Column
from votesack._data.numbers import Number, decimal_marks, parse_number, settled
from votesack._data.text import clean, fold, words
from votesack._data.types import Floats
from votesack._plugin.errors import VotesackError, quoted, suggestion

_UNUSUAL = re.compile(r"[^0-9.eE+\n-]")
_MAYBE_GROUPED = re.compile(r"(?m)^[+-]?[1-9]\d{0,2}\.\d{3}$")


class Header:
    """Finds columns by title, in any letter case and, failing that, with any gaps between the words."""

    def __init__(self, source: str, titles: Sequence[str], separator: str = "") -> None:
        self.source, self.separator = source, separator
        self.index: set[int] = set()
        """The places of columns that were a data frame's index."""
        self.titles = [clean(title) for title in titles]
        self._places: dict[str, list[int]] = {}
        for place, title in enumerate(self.titles):
            self._places.setdefault(fold(title), []).append(place)

    def has(self, name: str) -> bool:
        return bool(self._like(name))

    def place(self, name: str, what: str = "column") -> int:
        places = self._like(name)
        if not places:
            hint = suggestion(name, filter(None, self.titles)).replace("choose from", "the columns are")
            raise VotesackError(f"{self.source}: there is no {what} {quoted(name)}; {hint}")
        return places[0] if len(places) == 1 else self._exact(name, places)

    def places(self, names: Sequence[str], what: str = "column") -> list[int]:
        """A column of its own for each name."""
        owners: dict[int, str] = {}
        for name in names:
            if (place := self.place(name, what)) in owners:
                raise VotesackError(
                    f"{self.source}: the column {quoted(self.titles[place])} would serve both "
                    f"{quoted(owners[place])} and {quoted(name)}; rename one of them"
                )
            owners[place] = name
        return list(owners)

    def _like(self, name: str) -> list[int]:
        if places := self._places.get(fold(name)):
            return places
        return self._by_words.get(spaced, []) if " " in (spaced := words(name)) else []

    @cached_property
    def _by_words(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for place, title in enumerate(self.titles):
            places.setdefault(words(title), []).append(place)
        return places

    def _exact(self, name: str, places: list[int]) -> int:
        exact = [place for place in places if self.titles[place] == name]
        if len(exact) != 1:
            raise VotesackError(
                f"{self.source}: the column {quoted(name)} appears twice, "
                f"as columns {places[0] + 1} and {places[1] + 1}"
            )
        return exact[0]


def _plain_numbers(cells: Sequence[str]) -> Floats | None:
    """The quick way, for a column that could be read no other way: none of it looks like 1.200."""
    text = "\n".join(cells)
    if _UNUSUAL.search(text) or _MAYBE_GROUPED.search(text):
        return None
    try:
        return np.array([cell or "nan" for cell in cells], dtype=float)
    except ValueError:
        return None


@dataclass(eq=False)
class Sheet:
    columns: Header
    cells: list[Sequence[str]]
    """Column by column."""
    row_numbers: Sequence[int]
    """Each row's number as its author sees it."""
    _parsed: dict[int, list[Number | None]] = field(default_factory=dict)
    _nested: Mapping[int, Sequence[Any]] = field(default_factory=dict)
    """The cells as they are, for the columns that have lists or objects."""

    @property
    def source(self) -> str:
        return self.columns.source

    @property
    def header(self) -> list[str]:
        return self.columns.titles

    def has(self, name: str) -> bool:
        return self.columns.has(name)

    def text(self, name: str) -> list[str]:
        return list(map(clean, self.cells[self.columns.place(name)]))

    def values(self, name: str) -> Sequence[Any]:
        """As `text`, unless the column has lists or objects: then its cells as they are."""
        return self._nested.get(self.columns.place(name)) or self.text(name)

    def mistake(self, name: str, row: int, problem: str) -> VotesackError:
        place = self.columns.place(name)
        cell = clean(self.cells[place][row])
        subject = quoted(cell) if cell else "the cell"
        where = f"{self.source}, row {self.row_numbers[row]}, column {quoted(self.header[place])}"
        return VotesackError(f"{where}: {subject} {problem}")

    def refuse(self, name: str, wrong: Sequence[bool] | NDArray[np.bool_], problem: str) -> None:
        if np.any(wrong):
            raise self.mistake(name, int(np.argmax(wrong)), problem)

    def numbers(self, name: str, *, blanks: bool = False) -> Floats:
        """The column's values. With `blanks`, an empty cell is NaN instead of a mistake."""
        values, units = self._values(name, blanks)
        unit = next(filter(None, units), "")
        if unit == "%":
            self.refuse(name, [sign == "%" for sign in units], "is a percentage; write a plain number")
        self.refuse(
            name, [sign not in ("", unit) for sign in units], f"is not in {unit}, as an earlier row is"
        )
        return values

    def fractions(self, name: str) -> Floats:
        """Shares from 0 to 1. A cell with % is a percentage, as are all if the whole column is over 1."""
        values, units = self._values(name, blanks=False)
        self.refuse(name, [unit not in ("", "%") for unit in units], "is not a fraction or a percentage")
        self.refuse(name, (values < 0) | (values > 100), "is out of range: use 0 to 1, or 0% to 100%")
        percent = np.array(units) == "%" if units else np.zeros(len(values), dtype=bool)
        if (values[~percent] > 1).all():
            percent[:] = True
        self.refuse(
            name,
            ~percent & (values > 1),
            "is out of range: other rows are fractions, from 0 to 1 (write percentages with %)",
        )
        # Through decimal text, so that 81.1% is the very same float as 0.811.
        values[percent] = [float(f"{value / 100:.15g}") for value in values[percent]]
        return values

    def _values(self, name: str, blanks: bool) -> tuple[Floats, list[str]]:
        place = self.columns.place(name)
        cells = self.cells[place]
        if (typed := cells.numbers() if isinstance(cells, Column) else _plain_numbers(cells)) is not None:
            self.refuse(name, np.isinf(typed), "is not a number")
            self.refuse(name, np.isnan(typed) & (not blanks), "is empty; it needs a number")
            return typed, []
        numbers = self._numbers(place)
        marks = decimal_marks(numbers)
        values = np.full(len(numbers), np.nan)
        for row, number in enumerate(numbers):
            if number is None:
                if clean(self.cells[place][row]):
                    raise self.mistake(name, row, "is not a number")
                if not blanks:
                    raise self.mistake(name, row, "is empty; it needs a number")
                continue
            value = settled(number, marks or self._marks) if number.doubt else number.value
            if value is None:
                readings = f"{number.value:g} or {number.value * 1000:.0f}"
                raise self.mistake(name, row, f"is ambiguous: it could be {readings}; do not group digits")
            values[row] = value
        return values, [number.unit if number else "" for number in numbers]

    def _numbers(self, place: int) -> list[Number | None]:
        if place not in self._parsed:
            self._parsed[place] = [parse_number(cell.strip()) for cell in self.cells[place]]
        return self._parsed[place]

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that the wholly numeric columns prove."""
        columns = (self._numbers(place) for place, title in enumerate(self.header) if fold(title) != "name")
        marks = decimal_marks(number for column in columns if all(column) for number in column)
        # Semicolons come from places that group digits with a point, so 1.200 must not pass by default.
        return marks or ({",", "."} if self.columns.separator == ";" else set())
