"""A table that streams by as rows of text."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import itemgetter
from typing import TypeAlias

import numpy as np

from votesack._data.labels import LabelCodes
from votesack._data.sheet import Header
from votesack._data.text import clean
from votesack._data.types import Ints
from votesack._formats.tables.table import Block, Table
from votesack._plugin.errors import VotesackError, quoted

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
