"""Headers, columns, and small tables that are held whole. Errors give the row and the column."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from votesack.data.text import (
    Spellings,
    WrittenNumber,
    clean,
    decimal_marks,
    fold,
    one_value,
    parse_number,
    settled,
    to_text,
)
from votesack.data.types import Floats, Ints
from votesack.errors import Limit, VotesackError, quoted, suggestion

HEADER_WITHIN = 100
"""A header is looked for in so many lines, since a title may stand above it."""
_UNUSUAL = re.compile(r"[^0-9.eE+\n-]")
_MAYBE_GROUPED = re.compile(r"(?m)^[+-]?[1-9]\d{0,2}\.\d{3}$")
# How programs spell a blank, or an infinite number.
_SPELT = dict.fromkeys(["", "na", "n/a", "nan", "null", "none", "#n/a", "-"], math.nan) | {
    sign + word: float(sign + word) for sign in ("", "+", "-") for word in ("inf", "infinity")
}


class EveryTitle(Container[str]):
    def __contains__(self, title: object) -> bool:
        return True


@dataclass(frozen=True)
class Expected:
    """What a reader is after in a table."""

    what: str
    """Names the table in messages when it has no file name."""
    titles: Collection[str]
    """Folded titles. The header is the early row that has the most of them."""
    limit: Limit
    counts_cells: bool = True
    whole: Container[str] = ()
    """The titles, as `words`, of the columns whose cells may be lists or objects."""

    def matches(self, row: Sequence[str]) -> int:
        return len({title for title in map(fold, set(row)) if title in self.titles})

    def most_rows(self, width: int) -> int:
        return self.limit.most // (max(width, 1) if self.counts_cells else 1)

    def check(self, rows: int, width: int, source: str) -> None:
        self.limit.check(rows * (width if self.counts_cells else 1), source)


class Header:
    """Finds columns by title, in any letter case and, failing that, with any gaps between the words."""

    def __init__(self, source: str, titles: Sequence[str], separator: str = "") -> None:
        self.source = source
        self.separator = separator
        self.index: set[int] = set()
        """The places of columns that were a data frame's index."""
        self.titles = [clean(title) for title in titles]
        self._spellings = Spellings(self.titles)

    def has(self, name: str) -> bool:
        return bool(self._spellings.places(name))

    def find(self, name: str) -> int | None:
        """The column's place, or None if there is no such column."""
        places = self._spellings.places(name)
        if len(places) > 1:
            both = f"columns {places[0] + 1} and {places[1] + 1}"
            raise self.mistake(f"the column {quoted(name)} appears twice, as {both}")
        return places[0] if places else None

    def mistake(self, problem: str, row_number: int | None = None) -> VotesackError:
        """An error that names the table, and perhaps a row."""
        row = "" if row_number is None else f", row {row_number}"
        return VotesackError(f"{self.source}{row}: {problem}")

    def note(self, place: int, remark: str) -> str:
        """A note that names the table and a column."""
        return f"{self.source}: the column {quoted(self.titles[place])} {remark}"

    def where(self, place: int) -> str:
        """The table and the column, as the start of an error."""
        return f"{self.source}, column {quoted(self.titles[place])}"

    def place(self, name: str, what: str = "column") -> int:
        if (place := self.find(name)) is None:
            hint = suggestion(name, filter(None, self.titles)).replace("choose from", "the columns are")
            raise self.mistake(f"there is no {what} {quoted(name)}; {hint}")
        return place

    def places(self, names: Sequence[str], what: str = "column") -> list[int]:
        """A column of its own for each name."""
        owners: dict[int, str] = {}
        for name in names:
            if (place := self.place(name, what)) in owners:
                both = f"{quoted(owners[place])} and {quoted(name)}"
                raise VotesackError(self.note(place, f"would serve both {both}; rename one of them"))
            owners[place] = name
        return list(owners)


@dataclass(eq=False)
class Sheet:
    """A table that is held whole. Its columns become numbers on demand."""

    columns: Header
    cells: list[Sequence[str]]
    """Column by column."""
    row_numbers: Sequence[int]
    """Each row's number as its author sees it."""
    nested: Mapping[int, Sequence[Any]] = field(default_factory=dict)
    """The cells as they are, for the columns that have lists or objects."""

    @property
    def source(self) -> str:
        return self.columns.source

    @property
    def header(self) -> list[str]:
        return self.columns.titles

    def has(self, name: str) -> bool:
        return self.columns.has(name)

    def take(self, rows: Sequence[int]) -> "Sheet":
        cells: list[Sequence[str]] = [[texts[row] for row in rows] for texts in map(list, self.cells)]
        return Sheet(self.columns, cells, [self.row_numbers[row] for row in rows])

    def text(self, name: str) -> list[str]:
        return list(map(clean, self.cells[self.columns.place(name)]))

    def values(self, name: str) -> Sequence[Any]:
        """As `text`, unless the column has lists or objects: then its cells as they are."""
        return self.nested.get(self.columns.place(name)) or self.text(name)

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
        self.refuse(name, [own not in ("", unit) for own in units], f"is not in {unit}, as an earlier row is")
        return values

    def fractions(self, name: str) -> Floats:
        """Shares from 0 to 1. A cell with % is a percentage, as are all if the whole column is over 1."""
        values, units = self._values(name, blanks=False)
        self.refuse(name, [unit not in ("", "%") for unit in units], "is not a fraction or a percentage")
        self.refuse(name, (values < 0) | (values > 100), "is out of range: use 0 to 1, or 0% to 100%")
        percent = np.array(units) == "%" if units else np.zeros(len(values), dtype=bool)
        if (values[~percent] > 1).all():
            percent[:] = True
        problem = "is out of range: other rows are fractions, from 0 to 1 (write percentages with %)"
        self.refuse(name, ~percent & (values > 1), problem)
        # Through decimal text, so that 81.1% is the very same float as 0.811.
        values[percent] = [float(f"{value / 100:.15g}") for value in values[percent]]
        return values

    def _values(self, name: str, blanks: bool) -> tuple[Floats, list[str]]:
        """The numbers, and each one's unit if any may have one."""
        cells = self.cells[self.columns.place(name)]
        if (typed := cells.numbers() if isinstance(cells, Column) else _plain_numbers(cells)) is not None:
            self.refuse(name, np.isinf(typed), "is not a number")
            self.refuse(name, np.isnan(typed) & (not blanks), "is empty; it needs a number")
            return typed, []
        numbers = _parsed(cells)
        marks = decimal_marks(numbers)
        values = np.full(len(numbers), np.nan)
        for row, number in enumerate(numbers):
            if number is None:
                if clean(cells[row]):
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

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that the wholly numeric columns prove."""
        columns = (
            _parsed(self.cells[place]) for place, title in enumerate(self.header) if fold(title) != "name"
        )
        marks = decimal_marks(number for column in columns if all(column) for number in column)
        # Semicolons come from places that group digits with a point, so 1.200 must not pass by default.
        return marks or ({",", "."} if self.columns.separator == ";" else set())


def _parsed(cells: Sequence[str]) -> list[WrittenNumber | None]:
    return [parse_number(cell.strip()) for cell in cells]


def _plain_numbers(cells: Sequence[str]) -> Floats | None:
    """The quick way, for a column that could be read no other way: none of it looks like 1.200."""
    text = "\n".join(cells)
    if _UNUSUAL.search(text) or _MAYBE_GROUPED.search(text):
        return None
    try:
        return np.array([cell or "nan" for cell in cells], dtype=float)
    except ValueError:
        return None


class NotNumericError(Exception):
    """A cell is not a number. The message names the first such cell, and its row."""


def numbers_in(
    cells: Sequence[str], row_numbers: Sequence[int], words: Mapping[str, float] = MappingProxyType({})
) -> tuple[Floats, int | None]:
    """Figures that a program wrote, with NaN for any blank; and the first row with a #N/A.

    That may be a spreadsheet's lookup that failed. `words`, in lower case, stand for numbers too.
    """
    if isinstance(cells, Column) and (typed := cells.numbers(exact=False)) is not None:
        return typed, None
    with suppress(ValueError):
        return np.array([cell or "nan" for cell in cells], dtype=float), None
    texts = list(map(clean, cells))
    spelt = {**_SPELT, **words}
    parsed = {text: parse_number(text) for text in set(texts)}
    marks = decimal_marks(parsed.values())
    values = {}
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


class Column(Sequence[str]):
    """A column of a frame, a mapping or a workbook. It keeps its type, and reads as a sequence of text.

    It holds either numbers, or the distinct values with each row's place among them.
    """

    def __init__(self, present: NDArray[np.bool_], values: NDArray[Any], distinct: list[Any] | None) -> None:
        self.present = present
        self._values = values
        self._distinct = distinct

    @classmethod
    def of(cls, cells: Any) -> "Column":
        """From pandas, polars, pyarrow, numpy or any sequence. A cell that is no value raises TypeError."""
        missing, values = _split(cells)
        if isinstance(values, np.ndarray) and values.dtype.kind in "iufb":
            full = values
            if missing.any():
                full = np.zeros(len(missing), dtype=values.dtype)
                full[~missing] = values
            return cls(~missing & (full == full), full, None)
        is_array = isinstance(values, np.ndarray) and values.dtype.kind != "M"
        items = values.tolist() if is_array else list(values)
        types = set(map(type, items))
        if not types <= {str, int, float, bool, type(None)}:
            items, types = list(map(one_value, items)), {object}
        # True, 1 and 1.0 are one key to a dict.
        keys = items if types <= {str, type(None)} else list(zip(map(type, items), items, strict=True))
        # A key gets the next place when first looked up, so one pass does. Place 0 is for missing cells.
        places: dict[Any, int] = defaultdict(count(1).__next__)
        filled = np.fromiter(map(places.__getitem__, keys), dtype=np.uint32, count=len(keys))
        distinct = [None, *(places if keys is items else (item for _, item in places))]
        index = np.zeros(len(missing), dtype=np.min_scalar_type(len(distinct)))
        index[~missing] = filled
        return cls(np.array([bool(to_text(value).strip()) for value in distinct])[index], index, distinct)

    def take(self, rows: Ints | NDArray[np.bool_]) -> "Column":
        return Column(self.present[rows], self._values[rows], self._distinct)

    def factorized(self) -> tuple[list[Any], Ints, Ints]:
        """The values that occur, the row where each first does, and each row's place among them, or −1."""
        rows = np.flatnonzero(self.present)
        found, first, inverse = np.unique(self._values[rows], return_index=True, return_inverse=True)
        places = np.full(len(self), -1, dtype=np.int32)
        places[rows] = inverse
        values = list(found if self._distinct is None else map(self._distinct.__getitem__, found.tolist()))
        return values, rows[first], places

    def numbers(self, *, exact: bool = True) -> Floats | None:
        """With NaN for a blank; None unless every cell is a typed number."""
        if self._distinct is not None:
            values = [value if to_text(value).strip() else math.nan for value in self._distinct]
            if not all(type(own) is float or (type(own) is int and abs(own) < 1e300) for own in values):
                return None
            return np.array(values, dtype=float).take(self._values)
        if self._values.dtype.kind == "b":
            return None
        # Through its shortest text, or a float32 of 0.1 would widen to 0.10000000149.
        narrow = exact and self._values.dtype.kind == "f" and self._values.itemsize < 8
        wide = (self._values.astype(str) if narrow else self._values).astype(float)
        return np.asarray(np.where(self.present, wide, np.nan))

    def has_text(self, text: str) -> NDArray[np.bool_]:
        if self._distinct is None:
            return ~self.present & (not text)
        return np.array([clean(to_text(value)) == text for value in self._distinct]).take(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[str]:
        values, _, places = self.factorized()
        return map([*map(to_text, values), ""].__getitem__, places.tolist())

    def __getitem__(self, row: Any) -> Any:
        return next(iter(self.take(np.array([row]))))


def _split(cells: Any) -> tuple[NDArray[np.bool_], Any]:
    """Which cells the library holds to be missing, and the others, so that integers stay integers."""
    if isinstance(cells, np.ma.MaskedArray):
        return np.ma.getmaskarray(cells), cells.compressed()
    if hasattr(cells, "isna"):
        missing = np.asarray(cells.isna())
        values = (kept := cells[~missing] if missing.any() else cells).to_numpy()
        return missing, kept.tolist() if values.dtype.kind in "mM" else values
    if hasattr(cells, "is_null"):
        kept = cells.drop_nulls() if hasattr(cells, "drop_nulls") else cells.drop_null()
        values = np.asarray(kept)
        if values.dtype.kind not in "iufb" or values.ndim != 1:
            values = kept.to_list() if hasattr(kept, "to_list") else kept.to_pylist()
        return np.asarray(cells.is_null(), dtype=bool), values
    return np.zeros(len(cells), dtype=bool), cells
