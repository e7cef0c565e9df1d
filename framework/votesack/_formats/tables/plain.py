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
    def __init__(self, content: bytes, ends: Ints, first_number: int) -> None:
        """`ends` is rows × columns: where each cell's separator or line end is."""
        self.row_numbers = range(first_number, first_number + len(ends))
        self._content, self._ends = content, ends
        self._starts = np.append(0, ends.ravel()[:-1] + 1).reshape(ends.shape)

    @classmethod
    def of(
        cls, lines: Sequence[str], separator: str, header: Header, first_number: int
    ) -> "PlainBlock | None":
        """None unless every line is a whole row that needs no second look."""
        text, width = "".join(lines), len(header.titles)
        if not text.isascii() or '"' in text or not all(header.titles):
            return None
        # A row that repeats the header would start like it.
        if f"\n{header.titles[0]}" in f"\n{text}".replace("\n ", "\n") and all(
            title in text for title in header.titles
        ):
            return None
        if any(not line.strip(f"{separator} \t\n") for line in lines):
            return None
        content = text.encode() + bytes(_WORD)
        characters = np.frombuffer(content, dtype=np.uint8)
        ends = np.flatnonzero((characters == ord(separator)) | (characters == ord("\n")))
        if len(ends) != len(lines) * width or not (characters[ends[width - 1 :: width]] == ord("\n")).all():
            return None
        return cls(content, ends.reshape(-1, width), first_number)

    def codes(self, places: Sequence[int], coder: LabelCodes) -> Ints:
        columns = slice(None) if list(places) == list(range(self._ends.shape[1])) else list(places)
        starts = self._starts[:, columns].ravel()
        lengths = self._ends[:, columns].ravel() - starts
        if lengths.max() > _WORD:
            cells = chain.from_iterable(zip(*map(self.cells, places), strict=True))
            codes = np.fromiter(map(coder.__getitem__, cells), dtype=np.int32)
        else:
            # A cell's bytes, read as one number, stand for its text.
            words = np.ndarray((len(self._content) - _WORD + 1,), "<u8", self._content, strides=(1,))
            codes = _coded(words[starts] & _MASKS[lengths], coder)
        return np.ascontiguousarray(codes.reshape(-1, len(places)).T, dtype=coder.dtype)

    def cells(self, place: int) -> Sequence[str]:
        spans = zip(self._starts[:, place].tolist(), self._ends[:, place].tolist(), strict=True)
        return [self._text[start:end] for start, end in spans]

    @cached_property
    def _text(self) -> str:
        return self._content.decode()


def _coded(keys: NDArray[np.uint64], coder: LabelCodes) -> Ints:
    """Labels are numbered in the order in which they appear. The first cells nearly always show them all."""

    def known(among: NDArray[np.uint64]) -> tuple[NDArray[np.uint64], Ints]:
        distinct, first = np.unique(among, return_index=True)
        codes = np.empty(len(distinct), dtype=np.int32)
        for place in np.argsort(first).tolist():
            codes[place] = coder[int(distinct[place]).to_bytes(_WORD, "little").rstrip(b"\0").decode()]
        return distinct, codes

    distinct, codes = known(keys[:4096])
    if keys.max() < 2**16:
        table = np.full(2**16, -2, dtype=np.int32)
        table[distinct] = codes
        if (found := table.take(keys.view(np.int64))).min() > -2:
            return found
    distinct, codes = known(keys)
    return codes[np.searchsorted(distinct, keys)]
