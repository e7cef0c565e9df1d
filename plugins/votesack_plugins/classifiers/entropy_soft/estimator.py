"""Entropy "2"-soft classification (Popkov and others) as a scikit-learn estimator."""

import math
import warnings
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_expit, logit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from threadpoolctl import threadpool_limits

from votesack import VotesackError
from votesack.plugin import Floats
from votesack_plugins.classifiers.entropy_soft import DEFAULT_THRESHOLD, EntropyOptions, Interval
from votesack_plugins.classifiers.entropy_soft.model import Array, RuleModel, require_feasible
from votesack_plugins.classifiers.entropy_soft.solvers import Density, solve

_ROWS_AT_ONCE = 1000


@dataclass(eq=False, repr=False, kw_only=True)
class EntropySoftClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Entropy "2"-soft classification: random linear rules from the density of most entropy.

    The parameters are described on `EntropyOptions` and in docs/reference/entropy.md. More than two classes
    are fitted pair by pair; the attributes below are then lists, in the order of `itertools.combinations`.

    Attributes:
        multipliers_: θ for each training row, with the sign of the paper's eq. 9.
        entropy_: The entropy of the parameters' density, in nats.
        rules_: A row per sampled rule: its weights, slope and threshold, on the standardised features.
        noise_densities_: The rows' noise, with `width`, `rates`, `mean`, `variance` and `pdf`.
        diagnostics_: `solver`, `residual`, `r_hat`, `effective_sample_size` and `converged`.

    >>> model = EntropySoftClassifier(random_state=0).fit([[0], [1], [5]], ["low", "low", "high"])
    >>> model.predict([[-1], [6]]).tolist()
    ['low', 'high']
    """

    bounds: ArrayLike | None = None
    slope: float | Interval = 1.0
    threshold: float | Interval = DEFAULT_THRESHOLD
    noise: float | None = None
    standardize: bool = True
    probability: str = "calibrated"
    delta: float = 0.5
    balanced: bool = False
    solver: str = "auto"
    n_rules: int = 4095
    random_state: int | np.random.RandomState | None = None

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Learn from class labels of any type."""
        features, labels = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(labels)
        classes, codes = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(
                "This classifier needs samples of at least 2 classes, but the data has one class."
            )
        pairs = [(np.isin(codes, pair), pair[1]) for pair in combinations(range(len(classes)), 2)]
        return self._fit(classes, [(features[rows], 1.0 * (codes[rows] == second)) for rows, second in pairs])

    def fit_soft(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Learn from real-valued targets. `classes_` is then [0, 1], and 1 is the paper's first class."""
        features, targets = validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        return self._fit(np.array([0, 1]), [(features, targets.astype(float))])

    def predict_proba(self, X: ArrayLike) -> Floats:
        """Each class's probability, in the order of `classes_`."""
        check_is_fitted(self, "classes_")
        features = validate_data(self, X, reset=False, dtype=np.float64)
        second = [pair.probability(features) for pair in self._pairs]
        if len(second) > 1:
            return _coupled(second, len(self.classes_))
        return np.column_stack([1 - second[0], second[0]])

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """With two classes, the second where its probability is at least `delta`; else the most probable."""
        chances = self.predict_proba(X)
        codes = chances[:, 1] >= _checked(self.delta) if len(self.classes_) == 2 else chances.argmax(axis=1)
        return np.asarray(self.classes_[codes.astype(int)])

    def predict_or_abstain(self, X: ArrayLike, delta: float | None = None) -> NDArray[np.object_]:
        """The most probable class, or None where no class reaches δ: the paper's unclassified objects."""
        chances = self.predict_proba(X)
        decisions = np.array(self.classes_[chances.argmax(axis=1)], dtype=object)
        decisions[chances.max(axis=1) < _checked(self.delta if delta is None else delta)] = None
        return decisions

    def density(self, rules: ArrayLike, classes: tuple[Any, Any] | None = None) -> Floats:
        """The fitted density P(a) = exp(−θ·s(a)) / Z at each rule, over the parameters that are random.

        It is 0 outside the box, and so wherever a fixed parameter has another value than its own.

        Args:
            rules: A row per rule, as in `rules_`: the weights, the slope and the threshold.
            classes: The two classes whose model is meant. Needed where there are more than two.

        >>> model = EntropySoftClassifier(bounds=(-2, 2), threshold=0).fit([[0], [1]], ["no", "yes"])
        >>> rising, falling, outside = model.density([[1, 1, 0], [-1, 1, 0], [3, 1, 0]])
        >>> bool(rising > falling > outside == 0)
        True
        """
        return np.exp(self.log_density(rules, classes))

    def log_density(self, rules: ArrayLike, classes: tuple[Any, Any] | None = None) -> Floats:
        """The logarithm of `density`, which stays in a float's range with hundreds of features."""
        check_is_fitted(self, "classes_")
        checked = check_array(rules, dtype=np.float64, input_name="rules")
        if checked.shape[1] != self.n_features_in_ + 2:
            raise VotesackError(
                f"rules: a row needs {self.n_features_in_ + 2} numbers (the weights, the slope and the "
                f"threshold), but has {checked.shape[1]}"
            )
        return self._pair_of(classes).log_density(checked)

    def _pair_of(self, classes: tuple[Any, Any] | None) -> "_Pair":
        known = self.classes_.tolist()
        wanted = set(known if classes is None else np.ravel(classes).tolist())
        for labels, pair in zip(combinations(known, 2), self._pairs, strict=True):
            if set(labels) == wanted:
                return pair
        raise VotesackError(f"classes: each pair of classes has its own density, so name two of {known}")

    def _fit(self, classes: NDArray[Any], tables: list[tuple[Floats, Floats]]) -> Self:
        given = {name: value for name, value in self.get_params().items() if name != "random_state"}
        options = EntropyOptions(**{name: np.asarray(value).tolist() for name, value in given.items()})
        rng = np.random.default_rng(check_random_state(self.random_state).randint(2**31))
        self._pairs: list[_Pair] = [_Pair(options, features, targets, rng) for features, targets in tables]
        densities = [pair.density for pair in self._pairs]
        self.classes_ = classes
        self.multipliers_ = _one_or_all([density.multipliers for density in densities])
        self.entropy_ = _one_or_all([density.entropy for density in densities])
        self.rules_ = _one_or_all([density.rules for density in densities])
        self.noise_densities_ = _one_or_all([pair.noise for pair in self._pairs])
        self.diagnostics_ = _one_or_all([density.diagnostics for density in densities])
        if failed := [density.diagnostics for density in densities if not density.diagnostics.converged]:
            warnings.warn(
                f"The fit did not converge: {failed[0]}. It needs settled multipliers, a residual of at most "
                "0.05, an R-hat of at most 1.1 and an effective sample of 400. A larger noise usually helps.",
                ConvergenceWarning,
                stacklevel=3,
            )
        return self


class _Pair:
    """One fitted two-class model: its scaling, its density of rules, and their calibration."""

    def __init__(
        self, options: EntropyOptions, features: Floats, targets: Floats, rng: np.random.Generator
    ) -> None:
        centre, scale = np.zeros(features.shape[1]), np.ones(features.shape[1])
        if options.standardize:
            centre, spread = features.mean(axis=0), features.std(axis=0)
            # A constant column says nothing, so its random weight must not blur later predictions.
            scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-12 * np.abs(centre))
        model = _model(options, (features - centre) * scale, targets)
        # Small matrix products lose more to threads' start-up than they gain.
        with threadpool_limits(1 if features.size < 100_000 else None, "blas"):
            require_feasible(model)
            self.density = solve(model, options.solver, options.n_rules, rng)
            calibrated = options.probability == "calibrated"
            self._temperature = _temperature(model, self.density, rng) if calibrated else None
        self.noise = model.noise(self.density.multipliers)
        self._centre, self._scale = centre, scale
        self._model = replace(model)  # Without the solvers' cached copies of the features.

    def probability(self, features: Floats) -> Floats:
        """The chance of the class whose target is 1."""
        rules = self.density.rules
        parts = np.array_split((features - self._centre) * self._scale, -(-len(features) // _ROWS_AT_ONCE))
        share = np.concatenate([(_margins(rules, part) >= 0).mean(axis=0) for part in parts])
        if self._temperature is None:
            return share
        return np.asarray(expit(self._temperature * _log_odds(share, len(rules))))

    def log_density(self, rules: Floats) -> Floats:
        """−θ·s(a) − ln Z in the box, and −∞ outside it."""
        logs = np.full(len(rules), -np.inf)
        inside = np.flatnonzero(self._model.contains(rules))
        for start in range(0, len(inside), _ROWS_AT_ONCE):
            part = inside[start : start + _ROWS_AT_ONCE]
            logs[part] = -expit(_margins(rules[part], self._model.features)) @ self.density.multipliers
        return np.asarray(logs - self.density.log_z)


def _model(options: EntropyOptions, features: Floats, targets: Floats) -> RuleModel:
    rows, width = features.shape
    bounds = np.array(options.bounds) if options.bounds else np.outer(_reach(features, targets), (-1, 1))
    if bounds.ndim == 2 and len(bounds) != width:
        raise VotesackError(f"bounds: there are {len(bounds)} intervals for {width} features")
    intervals = [np.broadcast_to(ends, 2) for ends in (options.slope, options.threshold)]
    low, high = np.vstack([np.broadcast_to(bounds, (width, 2)), *intervals]).T
    first = targets >= 0.5
    weights = np.ones(rows)
    if options.balanced and 0 < first.sum() < rows:
        weights = rows / 2 / np.where(first, first.sum(), rows - first.sum())
    noise = max(1.0, (rows / 400) ** 0.25) if options.noise is None else options.noise
    return RuleModel(features, targets, low, high, noise, weights)


def _reach(features: Floats, targets: Floats) -> Floats:
    """The weights' half-widths by default. In an even box, a feature with all the signal would drown."""
    width = max(1, int(features.any(axis=0).sum()))
    centred, aims = features - features.mean(axis=0), targets - targets.mean()
    explained = (aims @ centred) ** 2 / ((centred**2).sum(axis=0) * (aims @ aims) + 1e-300)
    beyond_chance = (explained - 2 * math.log(10 * width) / len(targets)).clip(0)
    share = beyond_chance / (beyond_chance.sum() + 0.25)
    return np.asarray(2 * math.sqrt(3) * np.maximum(share, width**-0.5))


def _margins(rules: Array, features: Floats) -> Floats:
    """A rules × rows array of the sigmoid's argument."""
    return np.asarray(rules[:, -2:-1] * (rules[:, :-2] @ features.T - rules[:, -1:]))


def _log_odds(share: Floats, rules: int) -> Floats:
    return np.asarray(logit((share * rules + 0.5) / (rules + 1)))


def _temperature(model: RuleModel, density: Density, rng: np.random.Generator) -> float:
    """The T for which sigm(T · logit share) best predicts each row from the density without that row.

    Leaving row i out is approximated by undoing its factor exp(−θ_i·s_i) with importance weights.
    """
    rules, multipliers = density.rules, density.multipliers
    rows = rng.permutation(len(multipliers))[:_ROWS_AT_ONCE]
    margins = _margins(rules, model.features[rows]).astype(np.float32)
    logs = (multipliers[rows] / 2).astype(np.float32) * np.tanh(margins / 2)
    weights = np.exp(logs - logs.max(axis=0))
    shares = ((weights * (margins >= 0)).sum(axis=0) / weights.sum(axis=0)).astype(float).clip(0, 1)
    agreement = _log_odds(shares, len(rules)) * np.where(model.targets[rows] >= 0.5, 1, -1)

    def loss(log_temperature: float) -> float:
        # The prior keeps T finite when every row is predicted correctly.
        fit = model.row_weights[rows] @ log_expit(math.exp(log_temperature) * agreement)
        return float(log_temperature**2 / 2 - fit)

    return math.exp(minimize_scalar(loss, bounds=(-4, 3), method="bounded").x)


def _one_or_all(by_pair: list[Any]) -> Any:
    return by_pair[0] if len(by_pair) == 1 else by_pair


def _checked(delta: float) -> float:
    """`delta`, if it is valid. It can be changed after the fit, so each use checks it."""
    return EntropyOptions(delta=np.asarray(delta).tolist()).delta


def _coupled(second: list[Floats], classes: int) -> Floats:
    """The p that minimises Σ (r_ji·p_i − r_ij·p_j)², where r_ij is the chance that i beats j."""
    beats = np.zeros((len(second[0]), classes, classes))
    for (first, other), chance in zip(combinations(range(classes), 2), second, strict=True):
        beats[:, other, first] = chance.clip(1e-7, 1 - 1e-7)
        beats[:, first, other] = 1 - beats[:, other, first]
    form = np.eye(classes) * (beats**2).sum(axis=1, keepdims=True) - beats * beats.transpose(0, 2, 1)
    # Adding 1 everywhere changes the form by a constant where p sums to 1, and makes it invertible.
    chances = np.linalg.solve(form + 1, np.ones((len(beats), classes, 1)))[..., 0].clip(0)
    return np.asarray(chances / chances.sum(axis=1, keepdims=True))
