"""The mix of an input's values, as counts that hold none of them. `drift` tests whether they have moved."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from votesack._data.examples import random_rows
from votesack._data.inputs import InputColumn
from votesack._data.types import Ints
from votesack._interfaces.featurizer import Features, Featurizer, SparseFeatures, dense_columns
from votesack._plugin.errors import VotesackError
from votesack._serve.parts import Mix

# More would only dilute the tests.
_MOST_INDICATORS = 48
# Enough to see a share move by two points.
_MOST_ROWS = 10_000
# One row in so many chooses the features. It is not counted, since the commonest there are so by luck too.
_CHOOSING = 5
# A featurizer drops rare values. One that is seen so often in those rows is kept whatever the others hold.
_FEWEST_CHOOSING = 4
_LONGEST_NAMED = 40


class Indicator(NamedTuple):
    """How often it held, as counts of so many examples: then, and now."""

    before: tuple[int, int]
    now: tuple[int, int]
    phrase: str


def mix_of(featurizer: Featurizer, column: InputColumn, independent: float) -> Mix:
    """`independent` is what an example counts for."""
    column = column[random_rows(len(column), _MOST_ROWS)]
    choosing = random_rows(len(column), -(-len(column) // _CHOOSING))
    counts = _nonzero_counts(featurizer.transform(column[choosing]))
    most = min(_MOST_INDICATORS, np.count_nonzero(counts >= _FEWEST_CHOOSING))
    commonest = np.argsort(-counts, kind="stable")[:most]
    features = dense_columns(featurizer.transform(np.delete(column, choosing, axis=0)), commonest)
    return Mix(
        examples=round(independent * len(features)),
        blank=round(independent * np.count_nonzero(~features.any(axis=1))),
        features=commonest.tolist(),
        above=np.rint(independent * (features > 0).sum(axis=0)).astype(int).tolist(),
    )


def indicators_of(
    mix: Mix, featurizer: Featurizer, column: InputColumn, independent: float
) -> list[Indicator]:
    column = column[random_rows(len(column), _MOST_ROWS)]
    transformed = featurizer.transform(column)
    if max(mix.features, default=-1) >= transformed.shape[1]:
        raise VotesackError("what was expected of an input is about features that its featurizer lacks")
    features = dense_columns(transformed, np.array(mix.features, dtype=np.intp))

    def indicator(before: int, holds: NDArray[np.bool_], otherwise: str) -> Indicator:
        now = round(independent * np.count_nonzero(holds)), round(independent * len(column))
        values = set(column[holds].tolist()) if column.ndim == 1 else set()
        is_named = len(values) == 1 and 0 < len(value := values.pop()) <= _LONGEST_NAMED
        return Indicator((before, mix.examples), now, f"the share of {value!r}" if is_named else otherwise)

    return [
        indicator(
            mix.blank, np.count_nonzero(features, axis=1) == 0, "the share of blank, rare or unseen values"
        ),
        *(
            indicator(before, holds, "the share with one of its common features")
            for before, holds in zip(mix.above, features.T > 0, strict=True)
        ),
    ]


def _nonzero_counts(features: Features) -> Ints:
    """By feature."""
    if isinstance(features, SparseFeatures):
        return np.bincount(features.columns, minlength=features.shape[1])
    return np.asarray(np.count_nonzero(features, axis=0))
