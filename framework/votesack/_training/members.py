"""A classifier's answers on rows that it was not trained on, and what they cost."""

import timeit
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import clone
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.utils import _safe_indexing

from votesack._data.types import Ints

_TIMINGS = 5


def rows_of(features: Any, rows: Ints) -> Any:
    return _safe_indexing(features, rows)


def folds_of(labels: NDArray[Any], folds: int, seed: int) -> list[tuple[Ints, Ints]]:
    """Stratified, unless a class is too rare for that."""
    stratified = np.unique(labels, return_counts=True)[1].min() >= folds
    splitter = StratifiedKFold if stratified else KFold
    return list(splitter(min(folds, len(labels)), shuffle=True, random_state=seed).split(labels, labels))


def out_of_fold(
    estimator: Any, features: Any, labels: NDArray[Any], folds: list[tuple[Ints, Ints]]
) -> NDArray[Any]:
    answers = np.empty(len(labels), dtype=object)
    for train, test in folds:
        if len(np.unique(labels[train])) == 1:
            # Most classifiers refuse a single class, and all would have to answer with it.
            answers[test] = labels[train[0]]
        else:
            answers[test] = (
                clone(estimator).fit(rows_of(features, train), labels[train]).predict(rows_of(features, test))
            )
    return answers


def milliseconds_per_batch(estimator: Any, features: Any, examples: int, batch_size: int) -> float:
    """The least of a few timings, since noise only ever adds."""
    batch = rows_of(features, np.arange(batch_size) % examples)
    return float(
        f"{1000 * min(timeit.repeat(lambda: estimator.predict(batch), number=1, repeat=_TIMINGS)):.3g}"
    )
