"""The quick way through lines without quotes: a short cell's bytes, read as one number, stand for its text.

`csv` would read the same. But selecting among 1,000 members on 100,000 rows then takes four times as long,
and twice as long with `numpy.loadtxt`; polars is no quicker than that.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from votesack._data.labels import LabelCodes
from votesack._data.sheet import Header
from votesack._data.types import Ints
from votesack._formats.tables.table import Block

# The bytes in the largest number; and by a cell's length, the mask that keeps just its own.
_WORD = 8
_MASKS = np.array([(1 << 8 * length) - 1 for length in range(_WORD + 1)], dtype=np.uint64)
# So many cells nearly always show all the labels.
_FIRST_CELLS = 2048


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
        self._text = "".join(lines)
        # Padded, so that a whole word can be read at the last cell.
        self._content = self._text.encode() + bytes(_WORD)
        characters = np.frombuffer(self._content, dtype=np.uint8)
        self._is_end = (characters == ord(separator)) | (characters == ord("\n"))

    @cached_property
    def _ends(self) -> Ints:
        """Rows × columns, as is `_starts`."""
        return np.flatnonzero(self._is_end).reshape(len(self.row_numbers), -1)

    @cached_property
    def _starts(self) -> Ints:
        return np.append(0, self._ends.ravel()[:-1] + 1).reshape(self._ends.shape)

    def codes(self, places: Sequence[int], coder: LabelCodes) -> Ints:
        columns = np.array(places)
        if (pairs := self._pairs()) is not None:
            codes = _coded(pairs.take(columns, axis=1).ravel(), coder)
        else:
            starts = self._starts.take(columns, axis=1).ravel()
            lengths = self._ends.take(columns, axis=1).ravel() - starts
            if lengths.max() > _WORD:
                cells = chain.from_iterable(zip(*map(self.cells, places), strict=True))
                codes = np.fromiter(map(coder.__getitem__, cells), dtype=np.int32)
            else:
                words = np.ndarray((len(self._content) - _WORD + 1,), "<u8", self._content, strides=(1,))
                codes = _coded(words[starts] & _MASKS[lengths], coder)
        return np.ascontiguousarray(codes.reshape(-1, len(places)).T, dtype=coder.dtype)

    def _pairs(self) -> NDArray[np.uint16] | None:
        """Rows × columns: each cell as a number, if none has over two characters. Over twice as quick."""
        inside = ~self._is_end[:-_WORD]
        characters = np.frombuffer(self._content, dtype=np.uint8)[:-_WORD]
        if (inside[2:] & inside[1:-1] & inside[:-2]).any():
            return None
        if inside[0] and (inside[1:] != inside[:-1]).all():
            return characters[::2].astype(np.uint16).reshape(len(self.row_numbers), -1)
        characters = characters * inside
        # At each place, the two characters before it, as far as they are of the same cell.
        pairs = np.zeros(len(inside), dtype=np.uint16)
        pairs[1:] = characters[:-1]
        pairs <<= 8
        pairs[2:] |= characters[:-2] * inside[1:-1]
        return pairs.compress(self._is_end[:-_WORD]).reshape(len(self.row_numbers), -1)

    def cells(self, place: int) -> Sequence[str]:
        spans = zip(self._starts[:, place].tolist(), self._ends[:, place].tolist(), strict=True)
        return [self._text[start:end] for start, end in spans]


def _coded(keys: NDArray[np.unsignedinteger], coder: LabelCodes) -> Ints:
    """Labels are numbered in the order in which they appear."""

    def known(among: NDArray[np.unsignedinteger]) -> tuple[NDArray[np.unsignedinteger], Ints]:
        distinct, first = np.unique(among, return_index=True)
        codes = np.empty(len(distinct), dtype=np.int32)
        for place in np.argsort(first).tolist():
            codes[place] = coder[int(distinct[place]).to_bytes(_WORD, "little").strip(b"\0").decode()]
        return distinct, codes

    distinct, codes = known(keys[:_FIRST_CELLS])
    if (highest := int(keys.max())) < 2**16:
        table = np.full(highest + 1, -2, dtype=np.int32)
        table[distinct] = codes
        if (found := table.take(keys.astype(np.intp))).min() > -2:
            return found
    distinct, codes = known(keys)
    return codes[np.searchsorted(distinct, keys)]
