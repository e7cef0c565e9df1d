"""A classifier's answers on rows that it was not trained on, and what they cost."""

import timeit
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, clone
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_predict
from sklearn.utils import _safe_indexing, get_tags

from votesack._data.types import Ints

_TIMINGS = 5


def rows_of(features: Any, rows: Ints) -> Any:
    return _safe_indexing(features, rows)


def folds_of(labels: NDArray[Any], folds: int, seed: int) -> list[tuple[Ints, Ints]]:
    """Stratified, unless a class is too rare for that."""
    stratified = np.unique(labels, return_counts=True)[1].min() >= folds
    splitter = StratifiedKFold if stratified else KFold
    return list(splitter(min(folds, len(labels)), shuffle=True, random_state=seed).split(labels, labels))


class _ByCode(BaseEstimator):  # type: ignore[misc]
    """A member for `cross_val_predict`, which gets the true labels although the folds pass their codes."""

    def __init__(self, estimator: Any, classes: NDArray[Any]) -> None:
        self.estimator, self.classes = estimator, classes

    def fit(self, X: Any, y: Ints) -> Self:
        # Most classifiers refuse a single class, and all would have to answer with it.
        learner = DummyClassifier() if len(np.unique(y)) == 1 else clone(self.estimator)
        self.fitted_ = learner.fit(X, self.classes[y])
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        return np.asarray(self.fitted_.predict(X), dtype=object).ravel()

    def __sklearn_tags__(self) -> Any:
        return get_tags(self.estimator)


def out_of_fold(
    estimator: Any, features: Any, labels: NDArray[Any], folds: list[tuple[Ints, Ints]]
) -> NDArray[Any]:
    classes, codes = np.unique(labels, return_inverse=True)
    return np.asarray(cross_val_predict(_ByCode(estimator, classes), features, codes, cv=folds))


def milliseconds_per_batch(estimator: Any, features: Any, examples: int, batch_size: int) -> float:
    """The least of a few timings, since noise only ever adds."""
    batch = rows_of(features, np.arange(batch_size) % examples)
    return float(
        f"{1000 * min(timeit.repeat(lambda: estimator.predict(batch), number=1, repeat=_TIMINGS)):.3g}"
    )
