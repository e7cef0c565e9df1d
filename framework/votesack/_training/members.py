"""A classifier's answers on rows that it was not trained on, and what they cost."""

import copy
import timeit
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, clone
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    RandomizedSearchCV,
    StratifiedKFold,
    cross_val_predict,
)
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, get_tags
from sklearn.utils.validation import _check_method_params, has_fit_parameter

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


def weight_keyword(estimator: Any) -> str | None:
    """The keyword under which its `fit` takes weights when metadata is not routed; None if it takes none."""
    if isinstance(estimator, Pipeline):
        name, last = estimator.steps[-1]
        keyword = weight_keyword(last)
        return keyword and f"{name}__{keyword}"
    if isinstance(estimator, GridSearchCV | RandomizedSearchCV):
        return weight_keyword(estimator.estimator)
    if isinstance(estimator, VotingClassifier | StackingClassifier):
        parts = [part for _, part in estimator.estimators if part != "drop"]
        return "sample_weight" if all(weight_keyword(part) == "sample_weight" for part in parts) else None
    return (
        "sample_weight"
        if hasattr(estimator, "fit") and has_fit_parameter(estimator, "sample_weight")
        else None
    )


class _FoldMember(BaseEstimator):  # type: ignore[misc]
    """A member for `cross_val_predict`, which then gives its labels and its probabilities in one pass.

    Its targets are the rows' numbers, by which it finds their labels and their metadata.
    """

    def __init__(
        self, estimator: Any, labels: Any, classes: Any, metadata: Mapping[str, Any], probabilities: bool
    ) -> None:
        self.estimator = estimator
        self.labels = labels
        self.classes = classes
        self.metadata = metadata
        self.probabilities = probabilities

    def fit(self, X: Any, y: Ints) -> Self:
        labels = self.labels[y]
        if len(np.unique(labels)) == 1:
            # Most classifiers refuse a single class, and all would have to answer with it.
            self.fitted_ = DummyClassifier().fit(X, labels)
        else:
            metadata = _check_method_params(self.labels, self.metadata, indices=y)
            self.fitted_ = clone(self.estimator).fit(X, labels, **metadata)
        return self

    def predict(self, X: Any) -> Floats:
        return answers_of(self.fitted_, X, self.classes, probabilities=self.probabilities)

    def __sklearn_clone__(self) -> Self:
        """Folds only read the labels and the metadata, so they can share them."""
        return copy.copy(self)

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
    metadata: Mapping[str, Any] | None = None,
) -> Floats:
    """As `answers_of`. `metadata` holds the keywords for the estimator's `fit` on all rows."""
    member = _FoldMember(estimator, labels, classes, metadata or {}, probabilities)
    return np.asarray(cross_val_predict(member, features, np.arange(len(labels)), cv=folds))


def milliseconds_per_batch(estimator: Any, features: Any, examples: int, batch_size: int) -> float:
    """The least of a few timings, since noise only ever adds."""
    batch = rows_of(features, np.arange(batch_size) % examples)
    return float(
        f"{1000 * min(timeit.repeat(lambda: estimator.predict(batch), number=1, repeat=_TIMINGS)):.3g}"
    )
