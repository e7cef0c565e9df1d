"""A classifier's answers on rows that it was not trained on, and what they cost."""

import copy
import timeit
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import sklearn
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
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
from sklearn.utils.validation import _check_method_params, has_fit_parameter

from votesack.data.answer import Answers
from votesack.data.examples import Inputs
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, listed
from votesack.policy.batches import Metered
from votesack.policy.service import Service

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


# MERGED Which of `fit`'s keywords go to which member, with scikit-learn's metadata routing or without it.

OWN_KEYWORDS = ("sample_weight", "groups")


def router_of(owner: Any, unfitted: Mapping[str, Any]) -> Any:
    """The owner takes `OWN_KEYWORDS` for the selection, and each member what it has requested."""
    router = MetadataRouter(owner=type(owner).__name__).add_self_request(owner)
    fit_to_fit = MethodMapping().add(caller="fit", callee="fit")
    return router.add(
        **{_route(name): member for name, member in unfitted.items()}, method_mapping=fit_to_fit
    )


def metadata_by_member(
    owner: Any, unfitted: Mapping[str, Any], keywords: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    if sklearn.get_config()["enable_metadata_routing"]:
        routed = process_routing(owner, "fit", **keywords)
        metadata = {name: dict(routed[_route(name)]["fit"]) for name in unfitted}
        if keywords.get("sample_weight") is not None and not any(metadata.values()):
            _warn_of_unweighted(unfitted, "takes no weights")
        return metadata
    if others := [keyword for keyword in keywords if keyword not in OWN_KEYWORDS]:
        raise TypeError(
            f"fit() takes sample_weight and groups, not {listed(others)}; other keywords need "
            "sklearn.set_config(enable_metadata_routing=True)"
        )
    if (weights := keywords.get("sample_weight")) is None:
        return {name: {} for name in unfitted}
    _warn_of_unweighted(unfitted, "takes no weights without metadata routing")
    taken_as = {name: weight_keyword(member) for name, member in unfitted.items()}
    return {name: {keyword: weights} if keyword else {} for name, keyword in taken_as.items()}


def _warn_of_unweighted(unfitted: Mapping[str, Any], reason: str) -> None:
    if names := [name for name, member in unfitted.items() if weight_keyword(member) is None]:
        warnings.warn(
            f"sample_weight counts in the selection, but not in training {listed(names)}, whose fit {reason}",
            stacklevel=4,
        )


def _route(name: str) -> str:
    """A member's bare name could clash with an argument of the router."""
    return f"member {name}"


# MERGED Fitted classifiers as the members that a policy asks.


class Classifiers(Metered):
    """Runs each member only on the rows that the policy asks it about."""

    def __init__(
        self,
        service: Service,
        members: Mapping[str, Any],
        classes: NDArray[Any],
        texts: Sequence[str],
        features: Any,
        examples: int,
        inputs: Inputs | None,
        *,
        metered: bool,
    ) -> None:
        super().__init__(
            service.policy, service.screens, examples, service.coder(), metered=metered, inputs=inputs
        )
        self._members, self._classes, self._features = members, classes, features
        self._codes = np.array([self.coder[text] for text in texts])

    def _answers(self, name: str, rows: Ints) -> Answers:
        member = self._members[name]
        wanted = self.policy.reads_details and hasattr(member, "predict_proba")
        features = self._features if len(rows) == self.examples else rows_of(self._features, rows)
        table = answers_of(member, features, self._classes, probabilities=wanted)
        return Answers(
            self._codes[table[:, 0].astype(int)], None, table[:, 1:] if wanted else None, self._codes.tolist()
        )
