"""Built-in featurizers. They need numpy alone, since they run when an ensemble is served."""

from collections import Counter
from functools import cached_property
from hashlib import blake2b
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

import votesack
from votesack import plugin
from votesack.plugin import Floats
from votesack_plugins.featurizers.text import Text

# MERGED One feature for each value that recurs.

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


# MERGED Numbers and vectors, standardised. A few numbers also get bends, since skill is seldom linear in them.

# Of a number's piecewise-linear curve, by how many numbers there are: more would only fit noise.
_KNOTS_BY_WIDTH = ((1, 7), (16, 5), (64, 3))
# In standard deviations. A wild value at serving must not outweigh all the others.
_FURTHEST = 5.0
_DIGITS = 7


class Vector(plugin.Featurizer):
    """A list of numbers, such as an embedding. Up to 64 of them each get a curve, and more a line."""

    kind: Literal["vector"] = "vector"
    knots: list[list[float]] = Field(default=[], repr=False)
    """Learned, for curves: each number's quantiles."""
    means: list[float] = Field(default=[], repr=False)
    spreads: list[Annotated[float, Field(gt=0)]] = Field(default=[], repr=False)
    """Learned: of each feature."""

    takes: ClassVar[Literal["text", "numbers"]] = "numbers"
    survives_fork: ClassVar[bool] = True

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        if len(self.means) != len(self.spreads) or (
            self.knots and sum(map(len, self.knots)) != len(self.means)
        ):
            raise ValueError("each feature needs a mean and a spread, and in a curve a knot")
        if not all(own and own == sorted(own) for own in self.knots):
            raise ValueError("knots must ascend")
        return self

    def fit(self, column: plugin.InputColumn) -> Self:
        count = next((knots for width, knots in _KNOTS_BY_WIDTH if column.shape[1] <= width), 0)
        knots = [_knots(own[~np.isnan(own)], count) for own in column.T] if count else []
        raw = _hats(column, knots) if knots else column
        given = np.maximum((~np.isnan(raw)).sum(axis=0), 1)
        means = np.nansum(raw, axis=0, dtype=float) / given
        spreads = np.sqrt(np.nansum(np.square(raw - means.astype(raw.dtype)), axis=0, dtype=float) / given)
        # A feature that never varied has nothing to tell, whatever it is later.
        spreads = np.where(spreads > 1e-6 * np.abs(means), spreads, 1e30)
        return type(self)(knots=knots, means=_rounded(means), spreads=_rounded(spreads))

    def transform(self, column: plugin.InputColumn) -> Floats:
        width = len(self.knots or self.means)
        if column.shape[1] != width:
            if np.isnan(column).all():
                return np.zeros((len(column), len(self.means)))
            raise votesack.VotesackError(f"it has {column.shape[1]} numbers, but was learned with {width}")
        features = (_hats(column, self.knots) if self.knots else column) - np.array(self.means)
        features /= self.spreads
        features[np.isnan(features)] = 0
        return np.asarray(features.clip(-_FURTHEST, _FURTHEST, out=features))


class Number(Vector):
    """One number. It gets a curve through its quantiles, which is level beyond them."""

    kind: Literal["number"] = "number"  # type: ignore[assignment]


def _knots(values: Floats, count: int) -> list[float]:
    levels = np.linspace(0.01, 0.99, count)
    return list(np.unique(np.quantile(values, levels, method="nearest")).tolist()) if values.size else [0.0]


def _hats(column: plugin.InputColumn, knots: list[list[float]]) -> Floats:
    """Examples × knots. Each rises from 0 to 1 at its knot, and falls again until the next."""
    places = np.column_stack(
        [np.interp(values, own, range(len(own))) for values, own in zip(column.T, knots, strict=True)]
    )
    # With one knot, `interp` gives a number for NaN too.
    places[np.isnan(column)] = np.nan
    sizes = list(map(len, knots))
    own_places = np.array([place for size in sizes for place in range(size)])
    return np.asarray(np.maximum(1 - np.abs(np.repeat(places, sizes, axis=1) - own_places), 0))


def _rounded(figures: Floats) -> list[float]:
    return [float(f"{figure:.{_DIGITS}g}") for figure in figures.tolist()]


__all__ = ["Category", "Number", "Text", "Vector"]

COMPONENTS: list[type] = [Category, Number, Vector, Text]
