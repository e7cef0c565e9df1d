"""The quick way through a large text table whose lines hold nothing but short, unquoted cells."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from votesack._data.labels import LabelCodes
from votesack._data.sheet import Header
from votesack._data.types import Ints
from votesack._formats.tables.table import Block

_WORD = 8
_MASKS = np.array([(1 << 8 * length) - 1 for length in range(_WORD + 1)], dtype=np.uint64)


class PlainBlock(Block):
    def __init__(self, content: bytes, is_end: NDArray[np.bool_], rows: int, first_number: int) -> None:
        """`is_end` marks each cell's separator or line end."""
        self.row_numbers = range(first_number, first_number + rows)
        self._content, self._is_end = content, is_end

    @cached_property
    def _ends(self) -> Ints:
        return np.flatnonzero(self._is_end).reshape(len(self.row_numbers), -1)

    @cached_property
    def _starts(self) -> Ints:
        return np.append(0, self._ends.ravel()[:-1] + 1).reshape(self._ends.shape)

    @classmethod
    def of(
        cls, lines: Sequence[str], separator: str, header: Header, first_number: int
    ) -> "PlainBlock | None":
        """None unless every line is a whole row that needs no second look."""
        text, width = "".join(lines), len(header.titles)
        if not text.isascii() or '"' in text or not all(header.titles):
            return None
        # A row that repeats the header would start like it.
        if any(line.lstrip(" ").startswith(header.titles[0]) for line in lines) and all(
            title in text for title in header.titles
        ):
            return None
        if any(not line.lstrip(f"{separator} \t\n") for line in lines):
            return None
        if any(line.count(separator) != width - 1 for line in lines):
            return None
        content = text.encode() + bytes(_WORD)
        characters = np.frombuffer(content, dtype=np.uint8)
        return cls(
            content, (characters == ord(separator)) | (characters == ord("\n")), len(lines), first_number
        )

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
                # A cell's bytes, read as one number, stand for its text.
                words = np.ndarray((len(self._content) - _WORD + 1,), "<u8", self._content, strides=(1,))
                codes = _coded(words[starts] & _MASKS[lengths], coder)
        return np.ascontiguousarray(codes.reshape(-1, len(places)).T, dtype=coder.dtype)

    def _pairs(self) -> NDArray[np.uint16] | None:
        """Rows × columns, if no cell has more than two characters: those as a number, with no need to find
        them."""
        inside, characters = ~self._is_end[:-_WORD], np.frombuffer(self._content, dtype=np.uint8)[:-_WORD]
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

    @cached_property
    def _text(self) -> str:
        return self._content.decode()


def _coded(keys: NDArray[np.unsignedinteger], coder: LabelCodes) -> Ints:
    """Labels are numbered in the order in which they appear. The first cells nearly always show them all."""

    def known(among: NDArray[np.unsignedinteger]) -> tuple[NDArray[np.unsignedinteger], Ints]:
        distinct, first = np.unique(among, return_index=True)
        codes = np.empty(len(distinct), dtype=np.int32)
        for place in np.argsort(first).tolist():
            codes[place] = coder[int(distinct[place]).to_bytes(_WORD, "little").strip(b"\0").decode()]
        return distinct, codes

    distinct, codes = known(keys[:2048])
    if (highest := int(keys.max())) < 2**16:
        table = np.full(highest + 1, -2, dtype=np.int32)
        table[distinct] = codes
        if (found := table.take(keys.astype(np.intp))).min() > -2:
            return found
    distinct, codes = known(keys)
    return codes[np.searchsorted(distinct, keys)]
