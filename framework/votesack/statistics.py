"""The fits that everything shares: Newton's method, logistic regression and the beta-binomial prior.

They are numpy alone, since scipy takes longer to import than a small selection does to run.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]

# Convex fits settle in a handful of steps. These only end one that rounding keeps from settling.
_MOST_STEPS = 80
_STEP_LENGTHS = 0.4 ** np.arange(16)
# In nats, for a logistic regression. The last step is still taken, so far less than this is left.
_TOLERANCE = 0.05
# Its exponential is still a finite float.
_MOST_LOG_ODDS = 700
# From members that differ widely to members that are much alike. The likelihood is flat between them.
_PSEUDO_COUNTS = (2, 4, 8, 16, 32, 64)


class Expansion(NamedTuple):
    """A function at one point. The derivatives are expensive, so they are computed only when called."""

    value: float
    gradient: Callable[[], Floats]
    hessian: Callable[[], Floats]


def minimise(
    function: Callable[[Floats], Expansion], start: Floats, tolerance: float
) -> tuple[Floats, float]:
    """The point at which a convex function is least, and its value there, by Newton's method.

        step = Hessian⁻¹ · gradient,     predicted gain = gradient · step / 2

    The first step that would gain at most `tolerance` is the last. Its gain is predicted, and not checked.
    For a sum of independent problems, `start` may have a row for each, with a stack of Hessians to match.
    """
    point = start
    here = function(point)
    hessian = None
    for _ in range(_MOST_STEPS):
        gradient = here.gradient()
        # For the last step, the Hessian of the one before is good enough.
        if hessian is not None:
            step, gains = _newton_step(hessian, gradient)
        if hessian is None or max(gains) > tolerance:
            step, gains = _newton_step(hessian := here.hessian(), gradient)
        if max(gains) <= tolerance:
            return point - step, here.value - sum(gains)
        for length in _STEP_LENGTHS:
            if (trial := function(point - length * step)).value < here.value:
                break
        else:
            break
        point = point - length * step
        here = trial
    return point, here.value


def _newton_step(hessian: Floats, gradient: Floats) -> tuple[Floats, list[float]]:
    """The step, and each problem's predicted gain."""
    step: Any = np.linalg.solve(hessian, gradient[..., np.newaxis])[..., 0]
    return step, (np.vecdot(gradient, step) / 2).ravel().tolist()


@dataclass(frozen=True)
class LogisticRegression:
    """A binomial logistic regression, with a Gaussian prior around 0 on each coefficient.

    hits[i] ~ Binomial(trials[i], sigmoid(offsets[i] + Σ_j coefficient[j] · features[j, i]))
    """

    features: Floats
    """Coefficients × observations."""
    prior_sd: Floats
    hits: Floats
    trials: Floats
    """Hits and trials may be weighted counts."""
    offsets: Floats | float = 0.0

    def fit(self, start: Floats | None = None) -> Floats:
        """The most probable coefficients."""
        start = np.zeros(len(self.features)) if start is None else start
        return minimise(self._expansion, start, _TOLERANCE)[0]

    def log_marginal_likelihood(self, fitted: Floats) -> float:
        """Laplace's approximation. It compares models of any size, since each coefficient pays its way."""
        best = self._expansion(fitted)
        return float(-best.value - np.linalg.slogdet(best.hessian())[1] / 2 - np.log(self.prior_sd).sum())

    def _expansion(self, coefficients: Floats) -> Expansion:
        precision = self.prior_sd**-2.0
        logits = self.offsets + coefficients @ self.features
        odds = np.exp(np.minimum(logits, _MOST_LOG_ODDS))
        # This is logaddexp(0, logits), which numpy computes several times more slowly.
        normalisers = np.maximum(np.log1p(odds), logits)
        misses = 1 / (1 + odds)
        expected = self.trials * (odds * misses)
        prior_gradient = precision * coefficients

        def hessian() -> Floats:
            whitened = self.features * np.sqrt(expected * misses)
            return np.asarray(whitened @ whitened.T + np.diag(precision))

        value = self.trials @ normalisers - self.hits @ logits + prior_gradient @ coefficients / 2
        return Expansion(
            float(value), lambda: self.features @ (expected - self.hits) + prior_gradient, hessian
        )


def accuracy_prior(right: Floats, answered: Floats) -> tuple[float, float]:
    """The mean and the pseudo-count of the beta prior that best explains the members' records.

    right[m] ~ Binomial(answered[m], accuracy[m])
    accuracy[m] ~ Beta(pseudo_count · mean, pseudo_count · (1 − mean))
    """

    def mean_for(pseudo_count: float) -> float:
        # However many answers a member gave, it tells no more of the mean than the pseudo-count allows.
        share = pseudo_count / (answered + pseudo_count)
        return float((share @ right + 0.5) / (share @ answered + 1))

    def log_likelihood(pseudo_count: float) -> float:
        a = pseudo_count * mean_for(pseudo_count)
        b = pseudo_count - a
        posteriors = map(_log_beta, (right + a).tolist(), (answered - right + b).tolist())
        return sum(posteriors) - len(right) * _log_beta(a, b)

    best = max(_PSEUDO_COUNTS, key=log_likelihood)
    return mean_for(best), best


def _log_beta(a: float, b: float) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
