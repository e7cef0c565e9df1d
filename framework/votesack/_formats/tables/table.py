"""Any table, from a file or a frame, as a header and a stream of rows of text."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from votesack._data import limits
from votesack._data.sheet import Header, Sheet
from votesack._data.text import clean, fold
from votesack._plugin.errors import VotesackError, quoted

Row: TypeAlias = tuple[int, Sequence[str]]
"""A row's number as its author sees it, and its cells."""

HEADER_WITHIN = 100
_KEYS = ("truth", "truth_x", "task", "cost", "accuracy")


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

    def matches(self, row: Sequence[str]) -> int:
        return len({title for title in map(fold, row) if title in self.titles})

    def most_rows(self, width: int) -> int:
        return self.limit.most // (max(width, 1) if self.counts_cells else 1)

    def check(self, rows: int, width: int, source: str) -> None:
        self.limit.check(rows * (width if self.counts_cells else 1), source)


@dataclass(frozen=True)
class Table:
    header: Header
    raw_rows: Iterable[Row]

    def rows(self, *, keep_empty: bool = False) -> Iterator[Row]:
        """Rows as wide as the header. `keep_empty` keeps those whose cells are all there, but empty."""
        titles = self.header.titles
        width = len(titles)
        named = max((place + 1 for place, title in enumerate(titles) if title), default=0)
        # Files that were joined repeat their header. Without such a key, the row might be real answers.
        key = next((place for place, title in enumerate(titles) if fold(title) in _KEYS), width)
        for number, cells in self.raw_rows:
            if key < width == len(cells) and titles[key] in cells[key] and list(map(clean, cells)) == titles:
                continue
            if not any(map(str.strip, cells)):
                if keep_empty and (len(cells) >= named or named == 1):
                    yield number, [""] * width
            elif len(cells) == named == width:
                yield number, cells
            elif len(cells) < named or any(map(str.strip, cells[named:] if len(cells) > width else ())):
                hint = "; is a separator inside a cell without quotes?" if len(cells) > width else ""
                raise VotesackError(
                    f"{self.header.source}, row {number}: it has {len(cells)} cells but the header has "
                    f"{named} (it starts with {quoted(cells[0])}){hint}"
                )
            else:
                yield number, [*cells, *[""] * width][:width]

    def sheet(self, *, keep_empty: bool = False) -> Sheet:
        rows = list(self.rows(keep_empty=keep_empty))
        if not rows and not keep_empty:
            raise VotesackError(f"{self.header.source}: there are no rows below the header")
        columns: list[Sequence[str]] = list(zip(*(cells for _, cells in rows), strict=True))
        return Sheet(self.header, columns or [() for _ in self.header.titles], [number for number, _ in rows])
