"""A column of a frame, a mapping or a workbook. It keeps its type, and becomes text only value by value."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from votesack._data.text import clean, one_value, to_text
from votesack._data.types import Floats, Ints


class Column(Sequence[str]):
    """Either numbers, or distinct values with each row's place among them. It reads as a sequence of text."""

    def __init__(self, present: NDArray[np.bool_], values: NDArray[Any], distinct: list[Any] | None) -> None:
        self.present, self._values, self._distinct = present, values, distinct

    @classmethod
    def of(cls, cells: Any) -> "Column":
        """From pandas, polars, pyarrow, numpy or any sequence.

        Raises TypeError for a cell that is no value.
        """
        missing, values = _split(cells)
        if isinstance(values, np.ndarray) and values.dtype.kind in "iufb":
            full = values
            if missing.any():
                full = np.zeros(len(missing), dtype=values.dtype)
                full[~missing] = values
            return cls(~missing & (full == full), full, None)
        items = (
            values.tolist() if isinstance(values, np.ndarray) and values.dtype.kind != "M" else list(values)
        )
        types = set(map(type, items))
        if not types <= {str, int, float, bool, type(None)}:
            items, types = list(map(one_value, items)), {object}
        # True, 1 and 1.0 are one key to a dict.
        keys = items if types <= {str, type(None)} else list(zip(map(type, items), items, strict=True))
        # A key gets the next place when first looked up, so one pass does. Place 0 is for missing cells.
        places: dict[Any, int] = defaultdict(count(1).__next__)
        filled = np.fromiter(map(places.__getitem__, keys), dtype=np.uint32, count=len(keys))
        distinct = [None, *(places if keys is items else (item for _, item in places))]
        index = np.zeros(len(missing), dtype=np.min_scalar_type(len(distinct)))
        index[~missing] = filled
        return cls(np.array([bool(to_text(value).strip()) for value in distinct])[index], index, distinct)

    def take(self, rows: Ints | NDArray[np.bool_]) -> "Column":
        return Column(self.present[rows], self._values[rows], self._distinct)

    def factorized(self) -> tuple[list[Any], Ints, Ints]:
        """The values that occur, the row where each first does, and each row's place among them, or −1."""
        rows = np.flatnonzero(self.present)
        found, first, inverse = np.unique(self._values[rows], return_index=True, return_inverse=True)
        places = np.full(len(self), -1, dtype=np.int32)
        places[rows] = inverse
        values = (
            list(found) if self._distinct is None else [self._distinct[place] for place in found.tolist()]
        )
        return values, rows[first], places

    def numbers(self, *, exact: bool = True) -> Floats | None:
        """With NaN for a blank; None unless every cell is a typed number."""
        if self._distinct is not None:
            values = [value if to_text(value).strip() else math.nan for value in self._distinct]
            if not all(
                type(value) is float or (type(value) is int and abs(value) < 1e300) for value in values
            ):
                return None
            return np.array(values, dtype=float).take(self._values)
        if self._values.dtype.kind == "b":
            return None
        # Through its shortest text, or a float32 of 0.1 would widen to 0.10000000149.
        narrow = exact and self._values.dtype.kind == "f" and self._values.itemsize < 8
        wide = (self._values.astype(str) if narrow else self._values).astype(float)
        return np.asarray(np.where(self.present, wide, np.nan))

    def has_text(self, text: str) -> NDArray[np.bool_]:
        if self._distinct is None:
            return ~self.present & (not text)
        return np.array([clean(to_text(value)) == text for value in self._distinct]).take(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[str]:
        values, _, places = self.factorized()
        return map([*map(to_text, values), ""].__getitem__, places.tolist())

    def __getitem__(self, row: Any) -> Any:
        return next(iter(self.take(np.array([row]))))


def _split(cells: Any) -> tuple[NDArray[np.bool_], Any]:
    """Which cells the library holds to be missing, and the others, so that integers stay integers."""
    if isinstance(cells, np.ma.MaskedArray):
        return np.ma.getmaskarray(cells), cells.compressed()
    if hasattr(cells, "isna"):
        missing = np.asarray(cells.isna())
        values = (kept := cells[~missing] if missing.any() else cells).to_numpy()
        return missing, kept.tolist() if values.dtype.kind in "mM" else values
    if hasattr(cells, "is_null"):
        kept = cells.drop_nulls() if hasattr(cells, "drop_nulls") else cells.drop_null()
        values = np.asarray(kept)
        if values.dtype.kind not in "iufb" or values.ndim != 1:
            values = kept.to_list() if hasattr(kept, "to_list") else kept.to_pylist()
        return np.asarray(cells.is_null(), dtype=bool), values
    return np.zeros(len(cells), dtype=bool), cells
