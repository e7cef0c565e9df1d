"""Turns cells into small integer codes as they stream by. Held as text, a large table would not fit."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain, islice

import numpy as np

from votesack._data.text import clean
from votesack._data.types import Ints

ABSTAIN = -1

_WHOLE_FLOAT = re.compile(r"(-?(?:0|[1-9]\d*))\.0+")
_CELLS_AT_ONCE = 500_000


def label_of(cell: str) -> str:
    """Labels are trimmed text, but 1.0 is 1: that is how a data frame saves integers beside blanks."""
    text = clean(cell)
    whole = _WHOLE_FLOAT.fullmatch(text)
    return whole[1] if whole else text


class LabelCodes(dict[str, int]):
    """Maps a cell to its label's code. Labels are numbered as they first appear."""

    def __init__(self, known: Iterable[str] = ()) -> None:
        self.labels = list(known)
        super().__init__({label: code for code, label in enumerate(self.labels)})
        self[""] = ABSTAIN

    def __missing__(self, cell: str) -> int:
        label = label_of(cell)
        if label not in self:
            self[label] = len(self.labels)
            self.labels.append(label)
        self[cell] = self[label]
        return self[cell]

    @property
    def dtype(self) -> np.dtype[np.signedinteger]:
        """One byte for a closed label set. Only two widths, since each width compiles its own kernels."""
        return np.dtype(np.int8 if len(self.labels) <= 127 else np.int32)

    def encode(self, rows: Iterable[Sequence[str]], width: int) -> Ints:
        """A columns × rows array of codes."""
        stream = iter(rows)
        batches = [np.empty((width, 0), dtype=np.int8)]
        while True:
            cells = chain.from_iterable(islice(stream, max(1, _CELLS_AT_ONCE // width)))
            codes = np.fromiter(map(self.__getitem__, cells), dtype=np.int32)
            if not codes.size:
                return np.ascontiguousarray(np.concatenate(batches, axis=1))
            batches.append(np.ascontiguousarray(codes.reshape(-1, width).T, dtype=self.dtype))
