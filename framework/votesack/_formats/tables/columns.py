"""A table that comes column by column, with its types."""

from collections.abc import Container, Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from votesack._data.column import Column
from votesack._data.labels import ABSTAIN, LabelCodes
from votesack._data.sheet import Header, Sheet
from votesack._data.text import words
from votesack._data.types import Ints
from votesack._formats.tables.table import Block, Table
from votesack._plugin.errors import VotesackError, quoted


class _ColumnBlock(Block):
    def __init__(self, table: "ColumnTable", kept: NDArray[np.bool_]) -> None:
        self._table, self._kept = table, kept
        self.row_numbers = table.row_numbers[kept].tolist()

    def codes(self, places: Sequence[int], coder: LabelCodes) -> Ints:
        before, indexes, found, positions = len(coder.labels), [], list[Any](), []
        for turn, place in enumerate(places):
            self._table.require_labels(place)
            values, first_rows, index = self.cells(place).factorized()
            indexes.append((index.astype(np.int8) if len(values) < 128 else index, len(found), len(values)))
            found += values
            positions.append(first_rows * len(places) + turn)
        row_by_row = np.argsort(np.concatenate(positions))
        is_text = np.array([isinstance(value, str) for value in found], dtype=bool)[row_by_row]
        # Text goes first, so that a typed value finds the label that spells it.
        codes = np.empty(len(found), dtype=np.int32)
        for entries, code_of in (
            (row_by_row[is_text], coder.__getitem__),
            (row_by_row[~is_text], coder.of_value),
        ):
            codes[entries] = list(map(code_of, map(found.__getitem__, entries.tolist())))
        codes = coder.renumbered(
            [code for code in dict.fromkeys(codes[row_by_row].tolist()) if code >= before]
        )[codes]
        return np.array(
            [
                np.append(codes[start : start + count], ABSTAIN).astype(coder.dtype)[index]
                for index, start, count in indexes
            ]
        )

    def cells(self, place: int) -> Column:
        column = self._table.lenient(place)
        return column if len(self.row_numbers) == len(column) else column.take(self._kept)

    def values(self, place: int) -> Sequence[Any]:
        return list(compress(values_of(self._table.given[place]), self._kept.tolist()))


def values_of(cells: Any) -> Any:
    """Something to iterate over, from pandas, polars, pyarrow, numpy or any sequence."""
    if hasattr(cells, "iloc"):
        return cells.array
    if hasattr(cells, "to_pylist"):
        return cells.to_pylist()
    # Python's lists would take ten times the memory of the vectors in an array.
    return cells.to_numpy() if hasattr(cells, "to_numpy") and cells.dtype.is_nested() else cells


class ColumnTable(Table):
    def __init__(
        self,
        header: Header,
        columns: Sequence[Any],
        first_row: int = 1,
        row_numbers: Sequence[int] = (),
        whole: Container[str] = (),
    ) -> None:
        """`whole` is as in `Expected`."""
        self.header, self.given, self._whole = header, columns, whole
        self.row_numbers = np.array(row_numbers) if row_numbers else np.arange(len(columns[0])) + first_row
        self._columns: dict[int, Column] = {}

        self._faults: dict[int, str] = {}

    def lenient(self, place: int) -> Column:
        """A column that nobody reads as labels may hold anything, such as lists or the models themselves."""
        if place not in self._columns:
            try:
                self._columns[place] = Column.of(self.given[place])
            except TypeError as error:
                self._columns[place] = Column.of([str(cell) for cell in self.given[place]])
                self._faults[place] = str(error)
        return self._columns[place]

    def require_labels(self, place: int) -> None:
        self.lenient(place)
        if fault := self._faults.get(place):
            raise VotesackError(f"{self.header.source}, column {quoted(self.header.titles[place])}: {fault}")

    def sheet(self, *, keep_empty: bool = False) -> Sheet:
        """Its columns keep their types."""
        for block in self.blocks(keep_empty=keep_empty):
            columns = [block.cells(place) for place in range(len(self.given))]
            rows = np.searchsorted(self.row_numbers, block.row_numbers).tolist() if self._faults else []
            nested = {place: list(map(self._plain(place).__getitem__, rows)) for place in self._faults}
            return Sheet(self.header, columns, block.row_numbers, _nested=nested)
        return super().sheet(keep_empty=keep_empty)

    def _plain(self, place: int) -> Sequence[Any]:
        """With Python's own lists and dicts, if the column is wanted whole."""
        cells, is_wanted = self.given[place], words(self.header.titles[place]) in self._whole
        plain: Sequence[Any] = (
            cells.to_list() if is_wanted and hasattr(cells, "to_list") else values_of(cells)
        )
        return plain

    def blocks(self, *, keep_empty: bool = False) -> Iterator[Block]:
        filled = np.full(len(self.given[0]), keep_empty)
        # Vectors are slow to spell out, and another column has mostly settled it by then.
        for place in sorted(
            range(len(self.given)), key=lambda own: words(self.header.titles[own]) in self._whole
        ):
            if filled.all():
                break
            filled |= self.lenient(place).present
        if (key := self._key) is not None:
            repeats = self.lenient(key).has_text(self.header.titles[key])
            for place, title in enumerate(self.header.titles if repeats.any() else ()):
                repeats &= self.lenient(place).has_text(title)
            filled &= ~repeats
        if filled.any():
            yield _ColumnBlock(self, filled)
