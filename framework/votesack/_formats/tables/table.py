"""Any table, from a file or a frame, as a header and a stream of blocks of rows."""

import os
from abc import ABC, abstractmethod
from array import array
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from votesack._data import limits
from votesack._data.labels import LabelCodes
from votesack._data.sheet import Header, Sheet
from votesack._data.text import fold
from votesack._data.types import Ints
from votesack._plugin.errors import VotesackError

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
