"""Logistic regression under a Gaussian prior.

hits[i] ~ Binomial(trials[i], sigmoid(offsets[i] + Σ_j coefficient[j] · features[j, i]))
coefficient[j] ~ Normal(0, prior_sd[j]²)
"""

from dataclasses import dataclass

import numpy as np

from votesack._statistics.newton import Expansion, Floats, minimise

# In nats. The last step is still taken, so far less than this is left.
_TOLERANCE = 0.05


@dataclass(frozen=True)
class LogisticRegression:
    """A binomial logistic regression, with a Gaussian prior around 0 on each coefficient."""

    features: Floats
    """Coefficients × observations."""
    prior_sd: Floats
    hits: Floats
    trials: Floats
    """Both may be weighted counts."""
    offsets: Floats | float = 0.0

    def fit(self, start: Floats | None = None) -> Floats:
        """The most probable coefficients."""
        return minimise(
            self._expansion, np.zeros(len(self.features)) if start is None else start, _TOLERANCE
        )[0]

    def log_marginal_likelihood(self, fitted: Floats) -> float:
        """Laplace's approximation. It compares models of any size, since each coefficient pays its way."""
        best = self._expansion(fitted)
        return float(-best.value - np.linalg.slogdet(best.hessian())[1] / 2 - np.log(self.prior_sd).sum())

    def _expansion(self, coefficients: Floats) -> Expansion:
        precision = self.prior_sd**-2.0
        logits = self.offsets + coefficients @ self.features
        normalisers = np.logaddexp(0, logits)
        chances = np.exp(logits - normalisers)
        expected = self.trials * chances
        return Expansion(
            value=float(self.trials @ normalisers - self.hits @ logits + precision @ coefficients**2 / 2),
            gradient=lambda: self.features @ (expected - self.hits) + precision * coefficients,
            hessian=lambda: (
                (self.features * (expected * (1 - chances))) @ self.features.T + np.diag(precision)
            ),
        )
