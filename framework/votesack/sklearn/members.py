"""Classifiers as members: their answers on unseen rows, what those cost, and the keywords for their `fit`."""

import timeit
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import sklearn
from numpy.typing import NDArray
from sklearn.base import clone
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, RandomizedSearchCV, StratifiedKFold
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
from sklearn.utils.metaestimators import _safe_split
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import _check_method_params, has_fit_parameter

from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, listed

OWN_KEYWORDS = ("sample_weight", "groups")
_TIMINGS = 5


def folds_of(labels: NDArray[Any], folds: int, seed: int, groups: Any = None) -> list[tuple[Ints, Ints]]:
    """Each fold's rows to train and to test on: by group, or else stratified unless a class is too rare."""
    if groups is not None:
        splitter = GroupKFold(min(folds, len(np.unique(groups))), shuffle=True, random_state=seed)
        return list(splitter.split(labels, labels, groups))
    stratified = np.unique(labels, return_counts=True)[1].min() >= folds
    splitter = StratifiedKFold if stratified else KFold
    return list(splitter(min(folds, len(labels)), shuffle=True, random_state=seed).split(labels, labels))


def answers_of(estimator: Any, features: Any, classes: NDArray[Any], *, probabilities: bool) -> Floats:
    """A row for each example: the place of its prediction in `classes`, then a probability for each class."""
    place_of = {label: place for place, label in enumerate(classes.tolist())}
    predictions = np.ravel(estimator.predict(features)).tolist()
    try:
        places = [place_of[label] for label in predictions]
    except KeyError as error:
        name = type(estimator).__name__
        raise VotesackError(f"{name} predicted {error}, which is no known class") from None
    table = np.zeros((len(places), 1 + len(classes) * probabilities))
    table[:, 0] = places
    if probabilities:
        known = np.asarray(getattr(estimator, "classes_", classes)).tolist()
        table[:, [1 + place_of[label] for label in known]] = estimator.predict_proba(features)
    return table


def out_of_fold(
    estimator: Any,
    features: Any,
    labels: NDArray[Any],
    classes: NDArray[Any],
    folds: list[tuple[Ints, Ints]],
    probabilities: bool,
    metadata: Mapping[str, Any] | None = None,
) -> Floats:
    """As `answers_of`. `metadata` holds the keywords for the estimator's `fit` on all rows."""

    def answers_on(train: Ints, test: Ints) -> Floats:
        seen, truth = _safe_split(estimator, features, labels, train)
        if len(np.unique(truth)) == 1:
            # Most classifiers refuse a single class, and all would have to answer with it.
            fitted = DummyClassifier().fit(seen, truth)
        else:
            fitted = clone(estimator).fit(seen, truth, **_check_method_params(labels, metadata or {}, train))
        new, _ = _safe_split(estimator, features, None, test, train)
        return answers_of(fitted, new, classes, probabilities=probabilities)

    # Unlike `cross_val_predict`, this gets the labels and the probabilities from one fit.
    tables = Parallel()(delayed(answers_on)(*fold) for fold in folds)
    return np.vstack(tables)[np.argsort(np.concatenate([test for _, test in folds]))]


def milliseconds_per_batch(estimator: Any, features: Any, examples: int, batch_size: int) -> float:
    """The time to predict one batch: the least of a few timings, since noise only ever adds."""
    batch = _safe_indexing(features, np.arange(batch_size) % examples)
    seconds = min(timeit.repeat(lambda: estimator.predict(batch), number=1, repeat=_TIMINGS))
    return float(f"{1000 * seconds:.3g}")


def router_of(owner: Any, unfitted: Mapping[str, Any]) -> Any:
    """The owner takes `OWN_KEYWORDS` for the selection, and each member what it has requested."""
    router = MetadataRouter(owner=type(owner).__name__).add_self_request(owner)
    fit_to_fit = MethodMapping().add(caller="fit", callee="fit")
    members = {_route(name): member for name, member in unfitted.items()}
    return router.add(**members, method_mapping=fit_to_fit)


def metadata_by_member(
    owner: Any, unfitted: Mapping[str, Any], keywords: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """Which of `fit`'s keywords go to which member, with scikit-learn's metadata routing or without it."""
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
    taken_as = {name: _weight_keyword(member) for name, member in unfitted.items()}
    return {name: {keyword: weights} if keyword else {} for name, keyword in taken_as.items()}


def _warn_of_unweighted(unfitted: Mapping[str, Any], reason: str) -> None:
    if names := [name for name, member in unfitted.items() if _weight_keyword(member) is None]:
        warnings.warn(
            f"sample_weight counts in the selection, but not in training {listed(names)}, whose fit {reason}",
            stacklevel=4,
        )


def _route(name: str) -> str:
    """A member's name in the router, where its bare name could clash with an argument."""
    return f"member {name}"


def _weight_keyword(estimator: Any) -> str | None:
    """The keyword under which its `fit` takes weights when metadata is not routed; None if it takes none."""
    if isinstance(estimator, Pipeline):
        name, last = estimator.steps[-1]
        keyword = _weight_keyword(last)
        return keyword and f"{name}__{keyword}"
    if isinstance(estimator, GridSearchCV | RandomizedSearchCV):
        return _weight_keyword(estimator.estimator)
    if isinstance(estimator, VotingClassifier | StackingClassifier):
        parts = [part for _, part in estimator.estimators if part != "drop"]
        return "sample_weight" if all(_weight_keyword(part) == "sample_weight" for part in parts) else None
    takes_weights = hasattr(estimator, "fit") and has_fit_parameter(estimator, "sample_weight")
    return "sample_weight" if takes_weights else None
