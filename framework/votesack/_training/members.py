"""A classifier's answers on rows that it was not trained on, and what they cost."""

import timeit
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, clone
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold, cross_val_predict
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, get_tags
from sklearn.utils.validation import has_fit_parameter

from votesack._data.types import Floats, Ints
from votesack._plugin.errors import VotesackError

_TIMINGS = 5


def rows_of(features: Any, rows: Ints) -> Any:
    return _safe_indexing(features, rows)


def folds_of(labels: NDArray[Any], folds: int, seed: int, groups: Any = None) -> list[tuple[Ints, Ints]]:
    """Stratified, unless a class is too rare for that."""
    if groups is not None:
        splitter = GroupKFold(min(folds, len(np.unique(groups))), shuffle=True, random_state=seed)
        return list(splitter.split(labels, labels, groups))
    stratified = np.unique(labels, return_counts=True)[1].min() >= folds
    splitter = StratifiedKFold if stratified else KFold
    return list(splitter(min(folds, len(labels)), shuffle=True, random_state=seed).split(labels, labels))


def answers_of(estimator: Any, features: Any, classes: NDArray[Any], *, probabilities: bool) -> Floats:
    """A row for each example: the place of its prediction in `classes`, then a probability for each class."""
    place_of = {label: place for place, label in enumerate(classes.tolist())}
    try:
        table = np.array(
            [place_of[label] for label in np.ravel(estimator.predict(features)).tolist()], dtype=float
        )
    except KeyError as error:
        raise VotesackError(
            f"{type(estimator).__name__} predicted {error}, which is no known class"
        ) from None
    if not probabilities:
        return table[:, np.newaxis]
    given = estimator.predict_proba(features)
    chances = np.zeros((len(table), len(classes)))
    chances[
        :, [place_of[label] for label in np.asarray(getattr(estimator, "classes_", classes)).tolist()]
    ] = given
    return np.column_stack([table, chances])


def fitted_on(estimator: Any, features: Any, labels: NDArray[Any], weights: Floats | None) -> Any:
    """A fresh copy. The weights go to it, or to a pipeline's last step, if that takes any."""
    fresh, prefix, last = clone(estimator), "", estimator
    while isinstance(last, Pipeline):
        prefix, last = f"{prefix}{last.steps[-1][0]}__", last.steps[-1][1]
    takes = weights is not None and has_fit_parameter(last, "sample_weight")
    return fresh.fit(features, labels, **({f"{prefix}sample_weight": weights} if takes else {}))


class _ByCode(BaseEstimator):  # type: ignore[misc]
    """A member for `cross_val_predict`, which then gives its labels and its probabilities in one pass."""

    def __init__(self, estimator: Any, classes: NDArray[Any], probabilities: bool) -> None:
        self.estimator, self.classes, self.probabilities = estimator, classes, probabilities

    def fit(self, X: Any, y: Floats) -> Self:
        """`y` holds each row's class, as its place, and its weight."""
        labels, weights = self.classes[y[:, 0].astype(int)], y[:, 1]
        # Most classifiers refuse a single class, and all would have to answer with it.
        learner = DummyClassifier() if len(np.unique(labels)) == 1 else self.estimator
        self.fitted_ = fitted_on(learner, X, labels, None if (weights == 1).all() else weights)
        return self

    def predict(self, X: Any) -> Floats:
        return answers_of(self.fitted_, X, self.classes, probabilities=self.probabilities)

    def __sklearn_tags__(self) -> Any:
        return get_tags(self.estimator)


def out_of_fold(
    estimator: Any,
    features: Any,
    labels: NDArray[Any],
    classes: NDArray[Any],
    folds: list[tuple[Ints, Ints]],
    *,
    probabilities: bool,
    weights: Floats | None = None,
) -> Floats:
    """As `answers_of`."""
    targets = np.column_stack(
        [np.searchsorted(classes, labels), np.ones(len(labels)) if weights is None else weights]
    )
    return np.asarray(
        cross_val_predict(_ByCode(estimator, classes, probabilities), features, targets, cv=folds)
    )


def milliseconds_per_batch(estimator: Any, features: Any, examples: int, batch_size: int) -> float:
    """The least of a few timings, since noise only ever adds."""
    batch = rows_of(features, np.arange(batch_size) % examples)
    return float(
        f"{1000 * min(timeit.repeat(lambda: estimator.predict(batch), number=1, repeat=_TIMINGS)):.3g}"
    )
