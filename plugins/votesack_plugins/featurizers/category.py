"""One feature for each value that recurs."""

from collections import Counter
from functools import cached_property
from hashlib import blake2b
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from votesack import plugin

# A value that is seen less often tells next to nothing, and may name a person.
_FEWEST_EXAMPLES = 3
_MOST_VALUES = 2_000


class Category(plugin.Featurizer):
    """One-hot, in any letter case. A blank, a rare or an unseen value has no feature."""

    kind: Literal["category"] = "category"
    hashes: list[str] = Field(default=[], repr=False)
    """Learned: of the values, the commonest first."""

    survives_fork: ClassVar[bool] = True

    def fit(self, column: plugin.InputColumn) -> Self:
        counts = Counter(value.casefold() for value in column.tolist() if value)
        ranked = sorted(
            (-count, _hashed(value)) for value, count in counts.items() if count >= _FEWEST_EXAMPLES
        )
        return type(self)(hashes=[own for _, own in ranked[:_MOST_VALUES]])

    def transform(self, column: plugin.InputColumn) -> plugin.SparseFeatures:
        values = column.tolist()
        place_of = {value: self._places.get(_hashed(value.casefold()), -1) for value in set(values)}
        places = np.array([place_of[value] for value in values], dtype=np.intp)
        rows = np.flatnonzero(places >= 0)
        return plugin.SparseFeatures(rows, places[rows], np.ones(len(rows)), (len(values), len(self.hashes)))

    @cached_property
    def _places(self) -> dict[str, int]:
        return {own: place for place, own in enumerate(self.hashes)}


def _hashed(value: str) -> str:
    return blake2b(value.encode(errors="replace"), digest_size=6).hexdigest()
