"""The mix of an input's values, as counts that hold none of them. `drift` tests whether they have moved."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from votesack._data.examples import random_rows
from votesack._data.inputs import InputColumn
from votesack._data.types import Floats
from votesack._interfaces.featurizer import Features, Featurizer, SparseFeatures, dense_columns
from votesack._serve.parts import Mix

# More would only dilute the tests.
_MOST_TRAITS = 48
# Enough to see a share move by two points.
_MOST_ROWS = 10_000
# One row in so many chooses the traits. It is not counted, since the commonest there are so by luck too.
_CHOOSING = 5
_LONGEST_NAMED = 40


class Trait(NamedTuple):
    """How often the examples had it, as counts of so many: then, and now."""

    before: tuple[int, int]
    now: tuple[int, int]
    phrase: str


def mix_of(featurizer: Featurizer, column: InputColumn, independent: float) -> Mix:
    """`independent` is what an example counts for."""
    column = column[random_rows(len(column), _MOST_ROWS)]
    choosing = random_rows(len(column), -(-len(column) // _CHOOSING))
    trial = featurizer.transform(column[choosing])
    commonest = np.argsort(-_nonzero(trial, axis=0), kind="stable")[:_MOST_TRAITS]
    if len(commonest) == trial.shape[1]:
        choosing = choosing[:0]
    counted = featurizer.transform(np.delete(column, choosing, axis=0))
    features = dense_columns(counted, commonest)
    return Mix(
        examples=round(independent * len(features)),
        blank=round(independent * np.count_nonzero(_nonzero(counted, axis=1) == 0)),
        features=commonest.tolist(),
        above=np.rint(independent * (features > 0).sum(axis=0)).astype(int).tolist(),
    )


def traits_of(mix: Mix, featurizer: Featurizer, column: InputColumn, independent: float) -> list[Trait]:
    column = column[random_rows(len(column), _MOST_ROWS)]
    features = featurizer.transform(column)

    def trait(before: int, has_it: NDArray[np.bool_], otherwise: str) -> Trait:
        now = round(independent * np.count_nonzero(has_it)), round(independent * len(column))
        values = set(column[has_it].tolist()) if column.ndim == 1 else set()
        is_named = len(values) == 1 and 0 < len(value := values.pop()) <= _LONGEST_NAMED
        return Trait((before, mix.examples), now, f"the share of {value!r}" if is_named else otherwise)

    known = [place for place, feature in enumerate(mix.features) if feature < features.shape[1]]
    above = dense_columns(features, np.array(mix.features, dtype=np.intp)[known]) > 0
    return [
        trait(mix.blank, _nonzero(features, axis=1) == 0, "the share of blank or unseen values"),
        *(
            trait(mix.above[place], has_it, "the share with one of its traits")
            for place, has_it in zip(known, above.T, strict=True)
        ),
    ]


def _nonzero(features: Features, axis: int) -> Floats:
    if isinstance(features, SparseFeatures):
        kept = features.columns if axis == 0 else features.rows
        return np.bincount(kept, minlength=features.shape[1 - axis]).astype(float)
    return np.asarray(np.count_nonzero(features, axis=axis), dtype=float)
