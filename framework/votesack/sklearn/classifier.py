"""The whole job as one scikit-learn estimator."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import check_cv
from sklearn.utils import _safe_indexing, check_random_state, column_or_1d, get_tags, indexable
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    _num_samples,
    assert_all_finite,
    check_array,
    check_is_fitted,
    validate_data,
)

from votesack import defaults
from votesack.data import limits
from votesack.data.answer import Answers, label_of
from votesack.data.text import to_text, words
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, listed, quoted, suggestion
from votesack.io.inputs import read_inputs
from votesack.io.layout import MULTI_LABEL, REGRESSION
from votesack.options import OPTIONS, MetricSpec, ObjectiveSpec, SelectorSpec
from votesack.policy.service import Metered
from votesack.selection.result import Result
from votesack.selection.select import select
from votesack.settings import renamed, renaming
from votesack.sklearn import members as training

_ALL_FEATURES = "features"
_CV = 5
_BATCH_SIZE = 256
# On fewer rows, a good member is often right on all by chance.
_ROWS_THAT_SHOW_A_LEAK = 20
# What the estimator calls the options of `select`.
_OWN_NAMES = {"metric": "scoring", "weights": "sample_weight", "groups": "groups", "seed": "random_state"}


@dataclass(eq=False, repr=False)
class BudgetedVotingClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Chooses the most accurate vote within a budget, and runs each member only on rows still undecided.

    Args:
        estimators: (name, classifier) pairs; "drop" in place of a classifier leaves it out. An unfitted one
            is judged on out-of-fold predictions and then trained on all rows. A fitted one is used as it is,
            so `fit` must get rows that it has not seen. `clone`, as in a grid search, unfits it unless it is
            wrapped in `FrozenEstimator`.
        budget: A limit on the chosen members' total cost.
        costs: By name, or in the order of `estimators`. Without them, a member's cost is the milliseconds
            that it takes to predict `batch_size` rows.
        cv: The number of folds for unfitted members, or a scikit-learn splitter that tests each row once.
        scoring: A metric, as for `votesack.select`; scikit-learn's `neg_log_loss` is understood too.
        require: Limits such as "recall >= 0.9". `predict` then has the threshold that meets them.
        evidence: With "labels", the members' `predict_proba` is not used.
        inputs: With True, the features decide how much each member's vote counts and, under a `mean_budget`,
            who is asked. A list takes only those columns, by name or position, as for `votesack.select`.

    The other arguments are those of `votesack.select`. After `fit`, `result_` is its result, `members_`
    names the chosen members, `estimators_` maps those names to fitted classifiers, and `costs_` has every
    member's cost.
    """

    # Requested by default, so that only the members need a request, as in VotingClassifier.
    __metadata_request__fit: ClassVar[dict[str, bool]] = dict.fromkeys(training.OWN_KEYWORDS, True)

    estimators: Sequence[tuple[str, Any]]
    budget: float | None = None
    _: KW_ONLY
    costs: Mapping[str, float] | Sequence[float] | None = None
    batch_size: int = _BATCH_SIZE
    cv: Any = _CV
    max_members: int | None = None
    objective: ObjectiveSpec = defaults.OBJECTIVE_WITH_VOTES
    selector: SelectorSpec = defaults.SELECTOR
    estimate: bool | None = None
    time_limit: float = 10.0
    random_state: int | np.random.RandomState | None = 0
    scoring: MetricSpec = defaults.METRIC
    evidence: Literal["all", "labels"] = "all"
    mean_budget: float | None = None
    inputs: bool | str | Sequence[Any] | None = None
    require: str | Sequence[str] | None = None

    def fit(self, X: Any, y: Any, **fit_params: Any) -> Self:
        """`sample_weight` weighs the selection and the members' training, and no fold splits `groups`.

        With metadata routing enabled, each unfitted member gets just the keywords that it has requested.
        """
        members = self._checked_members()
        metadata = training.metadata_by_member(self, self._unfitted(), fit_params)
        requests = self._get_metadata_request().fit.requests
        requested = {name: fit_params.get(name) for name in requests if requests[name] is not False}
        weights, groups = map(requested.get, training.OWN_KEYWORDS)
        features = self._features(X, y, reset=True)
        with _naming_other_targets(y):
            labels = column_or_1d(y, warn=True)
            assert_all_finite(labels, input_name="y")
            check_classification_targets(labels)
        indexable(features, labels, weights, groups)
        weights = None if weights is None else np.asarray(weights, dtype=float)
        if len(labels) < 2:
            raise VotesackError(f"choosing members needs at least two rows, but n_samples={len(labels)}")
        seed = int(check_random_state(self.random_state).randint(2**31))
        given = {name: member for name, member in members.items() if name not in metadata}
        fitted = {
            name: given[name] if name in given else clone(member).fit(features, labels, **metadata[name])
            for name, member in members.items()
        }
        known = [getattr(member, "classes_", labels) for member in given.values()]
        self.classes_ = classes = np.unique(np.concatenate([labels, *known]))
        self._texts = _texts_of(classes)
        texts, truth = np.array(self._texts), np.searchsorted(classes, labels)
        self._commonest = int(np.bincount(truth, weights).argmax())

        folds = self._folds(features, labels, groups, seed) if len(given) < len(members) else []
        # Members' names cannot hold two underscores, so these titles are free.
        votes = {"truth": texts[truth], "__weights": weights, "__groups": groups}
        votes = {title: np.asarray(column) for title, column in votes.items() if column is not None}
        for name, member in members.items():
            soft = self.evidence != "labels" and hasattr(fitted[name], "predict_proba")
            if name in given:
                table = training.answers_of(member, features, classes, probabilities=soft)
                _warn_if_seen(name, table[:, 0], truth)
            else:
                table = training.out_of_fold(member, features, labels, classes, folds, soft, metadata[name])
            votes[name] = texts[table[:, 0].astype(int)]
            votes |= {f"{name}_p_{text}": column for text, column in zip(texts, table[:, 1:].T, strict=False)}

        self._inputs = _inputs_for(self.inputs, features, taken=votes)
        votes |= _input_columns(self._inputs, features)
        self.costs_ = self._costs(fitted, features, len(labels))
        self.result_ = self._selected(votes, seed)
        self.result_.notes.extend(self._unused(has_unfitted=bool(metadata)))
        self.members_ = self.result_.members
        self.estimators_ = {name: fitted[name] for name in self.members_}
        return self

    def _selected(self, votes: dict[str, Any], seed: int) -> Result:
        """The selection, with its refusals and notes in the estimator's terms."""
        options = {name: value for name, value in self.get_params(deep=False).items() if name in OPTIONS}
        options |= {name: f"__{name}" for name in ("weights", "groups") if f"__{name}" in votes}
        options["inputs"] = [{**source.options, "column": title} for title, source in self._inputs.items()]
        metric = self.scoring.removeprefix("neg_") if isinstance(self.scoring, str) else self.scoring
        members = {"name": list(self.costs_), "cost": list(self.costs_.values())}
        with renaming(_OWN_NAMES):
            result = select(members, votes=votes, metric=metric, seed=seed, **options)
        return result.model_copy(update={"notes": [renamed(note, _OWN_NAMES) for note in result.notes]})

    def _unused(self, *, has_unfitted: bool) -> Iterator[str]:
        if not has_unfitted and not (isinstance(self.cv, Integral) and self.cv == _CV):
            yield "`cv` has no effect, since every member is fitted already."
        if self.batch_size != _BATCH_SIZE and not self._times_members:
            yield "`batch_size` has no effect: members are timed only for a budget, and without `costs`."

    @property
    def _times_members(self) -> bool:
        """Whether costs are timed. Without a budget, timings would only add noise among equal members."""
        return self.costs is None and (self.budget is not None or self.mean_budget is not None)

    def predict(self, X: Any) -> NDArray[Any]:
        """Where the vote gives no decision, the commonest class."""
        features = self._features(X)
        places: dict[object, int] = {text: place for place, text in enumerate(self._texts)}
        decisions = self.result_.ensemble.service.run(_Classifiers(self, features, metered=True)).labels()
        return np.asarray(self.classes_[[places.get(decision, self._commonest) for decision in decisions]])

    def predict_proba(self, X: Any) -> Floats:
        """Calibrated probabilities, with a column for each of `classes_`."""
        features = self._features(X)
        service = self.result_.ensemble.service
        known = service.probabilities(partial(_Classifiers, self, features))
        chances = np.zeros((len(known), len(self._texts)))
        chances[:, [self._texts.index(label) for label in service.labels]] = known
        return chances

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """With `deep`, also each member under its name, and its parameters as `name__parameter`."""
        params: dict[str, Any] = super().get_params(deep=deep)
        for name, member in self._pairs() if deep else []:
            theirs = {} if _is_dropped(member) else member.get_params()
            params |= {name: member} | {f"{name}__{key}": value for key, value in theirs.items()}
        return params

    def set_params(self, **params: Any) -> Self:
        self.estimators = params.pop("estimators", self.estimators)
        if any(name in params for name, _ in self._pairs()):
            self.estimators = [(name, params.pop(name, member)) for name, member in self._pairs()]
        super().set_params(**params)
        return self

    def get_metadata_routing(self) -> Any:
        """For scikit-learn's metadata routing."""
        return training.router_of(self, self._unfitted())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        theirs = [get_tags(member).input_tags for _, member in self._pairs() if not _is_dropped(member)]
        tags.input_tags.sparse = all(member_tags.sparse for member_tags in theirs)
        tags.input_tags.allow_nan = all(member_tags.allow_nan for member_tags in theirs)
        return tags

    def _pairs(self) -> list[tuple[str, Any]]:
        """The well-formed pairs among `estimators`, which may be anything until `fit` validates them."""
        given = self.estimators if isinstance(self.estimators, list | tuple) else []
        pairs = (pair for pair in given if isinstance(pair, tuple | list) and len(pair) == 2)
        return [
            (name, member) for name, member in pairs if _is_dropped(member) or hasattr(member, "get_params")
        ]

    def _unfitted(self) -> dict[str, Any]:
        return {
            name: member for name, member in self._pairs() if not (_is_dropped(member) or _is_fitted(member))
        }

    def _checked_members(self) -> dict[str, Any]:
        members = {name: member for name, member in self._pairs() if not _is_dropped(member)}
        if not members or len(dict(self._pairs())) < len(self.estimators):
            raise VotesackError(
                "estimators: should be a list of (name, classifier) pairs with distinct names, not "
                "all dropped"
            )
        # `get_params` lists each member beside the estimator's own parameters.
        reserved = {"truth", *super().get_params(deep=False)}
        bad = [name for name in members if not isinstance(name, str) or name != name.strip() or "__" in name]
        if bad := bad or [name for name in members if name in reserved]:
            raise VotesackError(f"estimators: cannot use the name {listed(bad)}")
        if not isinstance(self.batch_size, Integral) or self.batch_size < 1:
            raise VotesackError("batch_size: should be a whole number, 1 or more")
        return members

    def _folds(self, features: Any, labels: NDArray[Any], groups: Any, seed: int) -> list[tuple[Ints, Ints]]:
        try:
            splitter = check_cv(self.cv, labels, classifier=True)
        except ValueError as error:
            raise VotesackError(f"cv: {error}") from None
        if self.cv is None or isinstance(self.cv, Integral):
            return training.folds_of(labels, splitter.get_n_splits(), seed, groups)
        folds = list(splitter.split(features, labels, groups))
        if sorted(row for _, test in folds for row in test) != list(range(len(labels))):
            raise VotesackError("cv: its folds must test each row exactly once")
        return folds

    def _features(self, X: Any, y: Any = "no_validation", *, reset: bool = False) -> Any:
        """`X` for the members: as it is, so that they may take text or frames. Only arrays are checked."""
        if not reset:
            check_is_fitted(self, "result_")
        (features,) = indexable(X)
        if not hasattr(features, "shape") and hasattr(features, "__array__"):
            features = np.asarray(features)
        # What a pipeline, a wrapper or a third party's estimator accepts is its own affair.
        plain = [get_tags(member).input_tags for _, member in self._pairs() if _is_plain(member)]
        tabular = [tags for tags in plain if tags.two_d_array and not tags.one_d_array]
        is_numeric = isinstance(features, np.ndarray) and features.dtype.kind in "fiuc"
        if tabular and is_numeric and features.ndim <= 2:
            # Checked here, or early exit would decide whether a member sees the NaN.
            check_array(features, ensure_all_finite=not all(tags.allow_nan for tags in tabular))
        shaped = tabular or len(getattr(features, "shape", ())) > 1
        validate_data(self, features if shaped else None, y, reset=reset, skip_check_array=True)
        return features

    def _costs(self, fitted: dict[str, Any], features: Any, examples: int) -> dict[str, float]:
        if self._times_members:
            return {
                name: training.milliseconds_per_batch(member, features, examples, self.batch_size)
                for name, member in fitted.items()
            }
        if self.costs is None:
            return dict.fromkeys(fitted, 1.0)
        given: Any = self.costs if isinstance(self.costs, Sized) else ()
        names = [name for name, _ in self._pairs()]
        # A pandas Series names its members by its index, unless that only counts the rows.
        if hasattr(given, "items") and list(given.keys()) != list(range(len(given))):
            costs = dict(given.items())
            if unknown := [name for name in costs if name not in names]:
                raise VotesackError(
                    f"costs: unknown member {quoted(unknown[0])}; {suggestion(str(unknown[0]), names)}"
                )
        else:
            values = given.values() if isinstance(given, Mapping) else given
            costs = dict(zip(names if len(given) == len(names) else fitted, values, strict=False))
        if len(costs) != len(given) or not costs.keys() >= fitted.keys():
            raise VotesackError(f"costs: there must be one for each of {listed(fitted)}")
        return {name: costs[name] for name in fitted}


class _Classifiers(Metered):
    """A batch that runs each fitted member only on the rows that the policy asks it about."""

    def __init__(self, model: BudgetedVotingClassifier, features: Any, *, metered: bool) -> None:
        service = model.result_.ensemble.service
        examples, inputs = _num_samples(features), None
        if featurizers := service.policy.input_featurizers:
            inputs = read_inputs(_input_columns(model._inputs, features), featurizers, examples)
        super().__init__(service, examples, service.coder(), metered=metered, inputs=inputs)
        self._model, self._features = model, features
        self._codes = np.array([self.coder[text] for text in model._texts])

    def _answers(self, name: str, rows: Ints) -> Answers:
        member = self._model.estimators_[name]
        soft = self.service.policy.reads_details and hasattr(member, "predict_proba")
        features = self._features if len(rows) == self.examples else _safe_indexing(self._features, rows)
        table = training.answers_of(member, features, self._model.classes_, probabilities=soft)
        codes = self._codes[table[:, 0].astype(int)]
        return Answers(codes, None, table[:, 1:] if soft else None, self._codes.tolist())


@contextmanager
def _naming_other_targets(y: Any) -> Iterator[None]:
    """Adds the way that works to scikit-learn's own refusal, whose words its checks look for."""
    try:
        yield
    except ValueError as error:
        if not (is_regression := "continuous" in str(error)) and len(getattr(y, "shape", ())) < 2:
            raise
        way = REGRESSION if is_regression else MULTI_LABEL
        raise VotesackError(f"{error} {way}. `votesack.select` takes such a table") from None


def _warn_if_seen(name: str, answers: Floats, truth: Ints) -> None:
    if len(truth) >= _ROWS_THAT_SHOW_A_LEAK and np.array_equal(answers, truth):
        warnings.warn(
            f"the fitted member {name!r} is right on all {len(truth)} rows, so it has probably seen "
            f"them; give it unfitted, or fit the ensemble on other rows",
            stacklevel=3,
        )


def _texts_of(classes: NDArray[Any]) -> list[str]:
    """The labels as a votes table holds them; or their places, if that would merge or blank any."""
    texts = [label_of(to_text(label)) for label in classes.tolist()]
    return texts if len(set(texts) - {""}) == len(texts) else list(map(str, range(len(texts))))


def _is_dropped(member: Any) -> bool:
    return isinstance(member, str) and member == "drop"


def _is_plain(member: Any) -> bool:
    """Whether it is one of scikit-learn's own, with no other estimator inside."""
    ours = type(member).__module__.startswith("sklearn.") and type(member).__name__ != "DummyClassifier"
    return ours and not any(hasattr(value, "fit") for value in member.get_params().values())


def _is_fitted(estimator: Any) -> bool:
    try:
        check_is_fitted(estimator)
    except NotFittedError:
        return False
    return True


class _Source(NamedTuple):
    """Where among the features one of the ensemble's inputs comes from."""

    places: int | list[int] | None
    """A column; several, which make a vector; or None where each row is one value, such as a text."""
    options: Mapping[str, Any]


def _inputs_for(wanted: Any, features: Any, taken: Collection[str]) -> dict[str, _Source]:
    """Each input's source, by its title in the votes table, whose other titles are `taken`."""
    if wanted is None or wanted is False:
        return {}
    is_all = wanted is True or (isinstance(wanted, str) and wanted == _ALL_FEATURES)
    sources = _all_of(_table(features)) if is_all else _named(wanted, _table(features))
    used = set(map(words, taken))
    return {f"{title} (input)" if words(title) in used else title: sources[title] for title in sources}


def _input_columns(sources: dict[str, _Source], features: Any) -> dict[str, Any]:
    table = _table(features) if sources else None
    return {title: list(_cells(table, source.places)) for title, source in sources.items()}


def _table(features: Any) -> Any:
    if sparse.issparse(features):
        return features.tocsr()
    if hasattr(features, "columns"):
        return features
    table = np.asarray(features, dtype=None if hasattr(features, "dtype") else object)
    return table.reshape(len(table), -1) if table.ndim > 2 else table


def _all_of(table: Any) -> dict[str, _Source]:
    """All features as inputs. The numbers make one vector, and any other column is an input of its own."""
    if len(table.shape) == 1:
        return {_ALL_FEATURES: _Source(None, {})}
    places = range(table.shape[1])
    numeric = [place for place in places if sparse.issparse(table) or _is_numeric(_cells(table, place))]
    what = "inputs (reduce the features first, or give the texts themselves)"
    limits.VECTOR_WIDTH.check(len(numeric), what)
    others = dict(_source(table, place, {}) for place in sorted({*places} - {*numeric}))
    title = "numeric features" if _ALL_FEATURES in others else _ALL_FEATURES
    return ({title: _Source(numeric, {"kind": defaults.FEATURIZER_FOR_VECTORS})} if numeric else {}) | others


def _named(wanted: Any, table: Any) -> dict[str, _Source]:
    is_one = isinstance(wanted, str | Mapping) or not isinstance(wanted, Iterable)
    width = table.shape[1] if len(table.shape) > 1 else 0
    titles = list(getattr(table, "columns", ()))
    sources = []
    for spec in [wanted] if is_one else wanted:
        options = dict(spec) if isinstance(spec, Mapping) else {"column": spec}
        column: Any = options.pop("column", None)
        if isinstance(column, Integral) and not isinstance(column, bool) and 0 <= int(column) < width:
            place = int(column)
        elif isinstance(column, str) and column in titles:
            place = titles.index(column)
        else:
            hint = suggestion(str(column), list(map(str, titles))) if titles else "give True, or positions"
            raise VotesackError(f"inputs: the features have no column {quoted(column)}; {hint}")
        sources.append(_source(table, place, options))
    return dict(sources)


def _source(table: Any, place: int, options: Mapping[str, Any]) -> tuple[str, _Source]:
    """The title and the source of one column as an input."""
    if not options and _is_categorical(_cells(table, place)):
        options = {"kind": defaults.FEATURIZER_FOR_CATEGORIES}
    title = list(table.columns)[place] if hasattr(table, "columns") else None
    return title if isinstance(title, str) and title.strip() else f"feature {place}", _Source(place, options)


def _cells(table: Any, places: int | list[int] | None) -> Any:
    if places is None:
        return table
    if sparse.issparse(table) and isinstance(places, list):
        return table.astype(np.float32).toarray()
    if sparse.issparse(table):
        return table[:, [places]].toarray().ravel()
    if isinstance(places, list):
        return np.column_stack([np.asarray(_cells(table, place), dtype=np.float32) for place in places])
    return table.iloc[:, places] if hasattr(table, "iloc") else table[:, places]


def _is_categorical(column: Any) -> bool:
    return str(column.dtype).casefold().startswith(("categor", "enum"))


def _is_numeric(column: Any) -> bool:
    values = np.asarray(column)
    if _is_categorical(column) or values.ndim > 1:
        return False
    if values.dtype == object:
        return all(isinstance(value, Real) for value in values)
    return values.dtype.kind in "fiub"
