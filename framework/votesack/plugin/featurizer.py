"""The featurizer interface: which numbers describe this input column?"""

from abc import abstractmethod
from typing import ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from votesack.data.examples import InputColumn, Takes
from votesack.data.types import Floats, Ints
from votesack.plugin.registry import Component


class SparseFeatures(NamedTuple):
    """An examples × features matrix, as its entries that are not 0, by rising row."""

    rows: Ints
    columns: Ints
    values: Floats
    shape: tuple[int, int]


Features: TypeAlias = Floats | SparseFeatures


class Featurizer(Component):
    """Turns an input column into features. What it learns goes into its fields, which are saved.

    Its features feed a ridge regression without an intercept. So they should have about the same scale, and
    be all 0 for a blank, which then counts as the average.
    """

    role: ClassVar[str] = "featurizer"

    takes: ClassVar[Takes] = "text"
    """How the column's cells are read."""

    @abstractmethod
    def fit(self, column: InputColumn) -> Self:
        """A copy that holds what it learned from these examples. It must keep none of their text."""

    @abstractmethod
    def transform(self, column: InputColumn) -> Features:
        """A row for each example, which depends on that example alone. Serving calls it with one."""


def dense_columns(features: Features, columns: Ints) -> Floats:
    """Examples × these columns."""
    if not isinstance(features, SparseFeatures):
        return features[:, columns]
    places = np.full(features.shape[1], -1)
    places[columns] = np.arange(len(columns))
    kept = places[features.columns] >= 0
    dense = np.zeros((features.shape[0], len(columns)))
    dense[features.rows[kept], places[features.columns[kept]]] = features.values[kept]
    return dense
