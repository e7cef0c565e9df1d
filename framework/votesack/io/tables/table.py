"""Any table, from a file or a frame, as a header and a stream of blocks of rows."""

import os
from abc import ABC, abstractmethod
from array import array
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from operator import itemgetter
from pathlib import Path
from typing import Any, Protocol, TextIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from votesack.data import limits
from votesack.data.examples import ABSTAIN, LabelCodes
from votesack.data.sheet import Column, Header, Sheet
from votesack.data.text import clean, fold, words
from votesack.data.types import Ints
from votesack.errors import VotesackError, quoted
from votesack.io.files import open_bytes

HEADER_WITHIN = 100
# Files that were joined repeat their header. Without one of these titles, the row might be real answers.
_KEYS = ("truth", "truth_x", "task", "cost", "accuracy", "prompt")


class Frame(Protocol):
    """A pandas or polars data frame."""

    @property
    def columns(self) -> Any: ...


TableSource: TypeAlias = str | os.PathLike[str] | Frame | Mapping[str, Any]


@dataclass(frozen=True)
class Expected:
    """What the reader is after."""

    what: str
    """Names the table in messages when it has no file name."""
    titles: Collection[str]
    """Folded titles. The header is the early row that has the most of them."""
    limit: limits.Limit
    counts_cells: bool = True
    whole: Container[str] = ()
    """The titles, as `words`, of the columns whose cells may be lists or objects."""

    def matches(self, row: Sequence[str]) -> int:
        return len({title for title in map(fold, set(row)) if title in self.titles})

    def most_rows(self, width: int) -> int:
        return self.limit.most // (max(width, 1) if self.counts_cells else 1)

    def check(self, rows: int, width: int, source: str) -> None:
        self.limit.check(rows * (width if self.counts_cells else 1), source)


class Block(ABC):
    """Some rows of a table."""

    row_numbers: Sequence[int]
    """As the table's author sees them."""

    @abstractmethod
    def codes(self, places: Sequence[int], coder: LabelCodes) -> Ints:
        """These columns as labels: a columns × rows array. New labels are numbered row by row."""

    @abstractmethod
    def cells(self, place: int) -> Sequence[str]: ...

    def values(self, place: int) -> Sequence[Any]:
        """The cells as the table holds them, which in a frame may be anything."""
        return self.cells(place)


class Table(ABC):
    header: Header

    @abstractmethod
    def blocks(self, *, keep_empty: bool = False) -> Iterator[Block]:
        """Without empty rows and repeats of the header. `keep_empty` keeps rows that have all their cells."""

    def sheet(self, *, keep_empty: bool = False) -> Sheet:
        columns: list[list[str]] = [[] for _ in self.header.titles]
        row_numbers = array("q")
        # Cells tend to repeat, and then share one string.
        shared = dict[str, str]().setdefault
        for block in self.blocks(keep_empty=keep_empty):
            row_numbers.extend(block.row_numbers)
            for place, column in enumerate(columns):
                cells = block.cells(place)
                column += map(shared, cells, cells)
        if not row_numbers and not keep_empty:
            raise VotesackError(f"{self.header.source}: there are no rows below the header")
        return Sheet(self.header, list(columns), row_numbers.tolist())

    @property
    def _key(self) -> int | None:
        return next((place for place, title in enumerate(self.header.titles) if fold(title) in _KEYS), None)


# MERGED A table that streams by as rows of text.

Row: TypeAlias = tuple[int, Sequence[str]]
"""A row's number as its author sees it, and its cells."""

_CELLS_AT_ONCE = 200_000
# Cells may be long replies, which most readers only look at.
_CHARACTERS_AT_ONCE = 4_000_000


class _RowBlock(Block):
    def __init__(self, rows: list[Row]) -> None:
        self.row_numbers, self._rows = zip(*rows, strict=True)

    def codes(self, places: Sequence[int], coder: LabelCodes) -> Ints:
        picked = map(itemgetter(*places), self._rows)
        cells = chain.from_iterable(picked) if len(places) > 1 else picked
        codes = np.fromiter(map(coder.__getitem__, cells), dtype=np.int32)
        return np.ascontiguousarray(codes.reshape(-1, len(places)).T, dtype=coder.dtype)

    def cells(self, place: int) -> Sequence[str]:
        return list(map(itemgetter(place), self._rows))


class RowTable(Table):
    def __init__(self, header: Header, rows: Iterable[Row]) -> None:
        self.header, self._raw_rows = header, rows

    def blocks(self, *, keep_empty: bool = False) -> Iterator[Block]:
        most_rows = max(1, _CELLS_AT_ONCE // len(self.header.titles))
        block, characters = [], 0
        for row in self._rows(keep_empty):
            block.append(row)
            characters += len("".join(row[1]))
            if len(block) == most_rows or characters > _CHARACTERS_AT_ONCE:
                yield _RowBlock(block)
                block, characters = [], 0
        if block:
            yield _RowBlock(block)

    def _rows(self, keep_empty: bool) -> Iterator[Row]:
        """As wide as the header."""
        titles, key = self.header.titles, self._key
        width = len(titles)
        named = max((place + 1 for place, title in enumerate(titles) if title), default=0)
        for number, cells in self._raw_rows:
            whole = len(cells) == width
            if key is not None and whole and titles[key] in cells[key] and list(map(clean, cells)) == titles:
                continue
            if not any(map(str.strip, cells)):
                if keep_empty and (len(cells) >= named or named == 1):
                    yield number, [""] * width
            elif whole and named == width:
                yield number, cells
            elif len(cells) < named or any(map(str.strip, cells[named:] if len(cells) > width else ())):
                hint = "; is a separator inside a cell without quotes?" if len(cells) > width else ""
                raise VotesackError(
                    f"{self.header.source}, row {number}: it has {len(cells)} cells but the header has "
                    f"{named} (it starts with {quoted(cells[0])}){hint}"
                )
            else:
                yield number, [*cells, *[""] * width][:width]


# MERGED A table that comes column by column, with its types.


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


# MERGED The lines of a text file, within the limits.


def lines_of(stream: TextIO, name: str, *, refuses_nul: bool = True) -> Iterator[str]:
    while line := stream.readline(limits.LINE_LENGTH.most + 1):
        limits.LINE_LENGTH.check(len(line), name)
        if refuses_nul and "\0" in line:
            raise VotesackError(
                f"{name}: it holds NUL bytes, so it is not UTF-8 text; save it as CSV in UTF-8"
            )
        yield line if line[-1] == "\n" else line + "\n"


def refuse_oversize(path: Path, size: int, name: str, expected: Expected, width: int) -> None:
    """Counting line ends is far quicker than parsing, and is needed only if the file could be too long."""
    if size < (expected.most_rows(width) + HEADER_WITHIN) * width:
        return
    ends = 0
    with open_bytes(path) as stream:
        while chunk := stream.read(2**22):
            ends += chunk.count(b"\n")
            expected.check(ends - HEADER_WITHIN, width, name)
