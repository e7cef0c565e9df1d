"""Members that fail together, because some examples are hard for all of them.

Each example has a standard normal ease z, and member i is right on it with the chance
Φ((Φ⁻¹(p_i) + √ρ·z) / √(1 − ρ)). Given z, members err independently.
"""

import math
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

import votesack
from votesack import plugin
from votesack.plugin import Floats
from votesack_plugins.objectives._counting import CountingScorer
from votesack_plugins.objectives.independent import WithProvider

_HIGHEST_CORRELATION = 0.999


class Correlated(WithProvider):
    """The predicted error when examples differ in difficulty. Without a provider, the vote is a majority."""

    kind: Literal["correlated"] = "correlated"
    correlation: Annotated[float, Field(ge=0, le=_HIGHEST_CORRELATION)] | None = None
    """ρ, the correlation of the members' latent scores. Without it, it is fitted to the votes."""

    needs: ClassVar[tuple[str, ...]] = ("accuracy",)
    honours: ClassVar[tuple[str, ...]] = ("weights", "quorum")

    def bind(self, pool: votesack.Pool) -> plugin.Scorer:
        if self.correlation is None and pool.votes is None:
            raise votesack.VotesackError(
                "objective: give `objective.correlation` (0.5 is a fair guess), or `votes` to fit it to"
            )
        correlation = _fitted_correlation(pool) if self.correlation is None else self.correlation
        return _CorrelatedScorer(pool, self._provider(), correlation)


class _CorrelatedScorer(CountingScorer):
    def __init__(self, pool: votesack.Pool, provider: plugin.Provider, correlation: float) -> None:
        super().__init__(pool, provider)
        self.details = {"correlation": correlation}
        self.note = (
            f"The accuracy is a prediction that assumes a shared difficulty with correlation "
            f"{correlation:.3g}, and otherwise independent errors."
        )
        self._correlation = correlation
        self._scenarios: dict[int, tuple[Floats, Floats]] = {}

    def scenarios(self, size: int) -> tuple[Floats, Floats]:
        if self._correlation == 0:
            return super().scenarios(size)
        largest = 4 ** max(1, math.ceil(math.log2(size) / 2))
        if largest not in self._scenarios:
            self._scenarios[largest] = _quadrature(self.pool.accuracy, self._correlation, largest)
        return self._scenarios[largest]


def _quadrature(accuracy: Floats, correlation: float, size: int) -> tuple[Floats, Floats]:
    """Weights and chances of a wrong vote that integrate over z to 1e-12, for up to `size` members.

    The trapezoid rule converges exponentially here, once its step is finer than the range of z over which
    the vote turns. That range narrows as ρ and the size grow, which is why no fixed set of nodes will do.
    """
    with plugin.off_the_clock():
        from scipy.special import ndtr, ndtri

    step = 0.7 / math.sqrt(1 + size * correlation / (1 - correlation) / 1.5)
    ease = np.arange(-10, 8, step)
    weights = np.exp(-(ease**2) / 2)
    scores = (ndtri(accuracy) + math.sqrt(correlation) * ease[:, np.newaxis]) / math.sqrt(1 - correlation)
    return weights / weights.sum(), ndtr(-scores)


def _fitted_correlation(pool: votesack.Pool) -> float:
    """The ρ at which the model has as many pairs of members right together as the votes have."""
    with plugin.off_the_clock():
        from scipy.optimize import brentq

    assert pool.votes is not None
    right = np.zeros(pool.examples)
    for answers in pool.votes.codes:
        right += answers == pool.votes.truth
    observed = np.average(right * (right - 1), weights=pool.weights)

    def surplus(correlation: float) -> float:
        weights, wrong = _quadrature(pool.accuracy, correlation, 4)
        return float(weights @ ((1 - wrong).sum(axis=1) ** 2 - ((1 - wrong) ** 2).sum(axis=1)) - observed)

    if surplus(0) >= -1e-9:
        return 0.0
    if surplus(_HIGHEST_CORRELATION) <= 0:
        return _HIGHEST_CORRELATION
    # Rounded, so that the order of the sums cannot show in the result.
    return round(float(brentq(surplus, 0, _HIGHEST_CORRELATION)), 6)
