"""Lines without quotes, parsed by `numpy.loadtxt`.

`csv` would read the same, but makes a Python string of each cell. With that, selecting among 1,000 members on
100,000 rows takes three times as long.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from votesack._data.labels import LabelCodes
from votesack._data.sheet import Header
from votesack._data.types import Ints
from votesack._formats.tables.table import Block


def are_plain(lines: Sequence[str], header: Header) -> bool:
    """Whether each line is a whole row in ASCII, and none is quoted, empty or a repeat of the header."""
    text = "".join(lines)
    separator = header.separator
    titles = header.titles
    if not text.isascii() or '"' in text or not all(titles):
        return False
    if any(line.lstrip(" ").startswith(titles[0]) for line in lines) and all(
        title in text for title in titles
    ):
        return False
    return all(
        line.count(separator) == len(titles) - 1 and line.lstrip(f"{separator} \t\n") for line in lines
    )


class PlainBlock(Block):
    def __init__(self, lines: Sequence[str], separator: str, first_number: int) -> None:
        self.row_numbers = range(first_number, first_number + len(lines))
        self._lines = lines
        self._separator = separator

    def codes(self, places: Sequence[int], coder: LabelCodes) -> Ints:
        # Cut to four bytes, a cell can be read as an integer. One of up to two characters is then below 2¹⁶.
        cells = self._parse("S4", places).ravel()
        if cells.view("<u4").max() < 2**16:
            codes = _short_codes(cells, coder)
        else:
            codes = np.fromiter(
                map(coder.__getitem__, self._cells[:, places].ravel().tolist()), dtype=np.int32
            )
        return np.ascontiguousarray(codes.reshape(-1, len(places)).T, dtype=coder.dtype)

    def cells(self, place: int) -> Sequence[str]:
        return list(self._cells[:, place])

    @cached_property
    def _cells(self) -> NDArray[np.object_]:
        return self._parse(object)

    def _parse(self, dtype: DTypeLike, places: Sequence[int] | None = None) -> NDArray[Any]:
        """Rows × columns."""
        return np.loadtxt(
            self._lines, dtype, comments=None, delimiter=self._separator, usecols=places, ndmin=2
        )


def _short_codes(cells: NDArray[np.bytes_], coder: LabelCodes) -> Ints:
    """Through a lookup table, so that `coder` sees only the first cell of each kind, in their order."""
    keys = cells.view("<u4").astype(np.intp)
    first_places = np.full(keys.max() + 1, len(keys))
    np.minimum.at(first_places, keys, np.arange(len(keys)))
    codes = np.empty(len(first_places), dtype=np.int32)
    for place in np.sort(first_places[first_places < len(keys)]):
        codes[keys[place]] = coder[cells.item(place).decode()]
    return codes[keys]
