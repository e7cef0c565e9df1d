"""The voting paper on its own: a p(n,k) table, and Theorem 4.1 on members with Beta accuracies."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from votesack import defaults
from votesack.config import Config, Record, as_user_error
from votesack.data.pool import Pool
from votesack.data.types import Floats
from votesack.errors import VotesackError
from votesack.io.pool import pool_from, read_pool
from votesack.io.table import TableSource
from votesack.plugin.provider import Provider
from votesack.settings import DataSettings

ProviderSpec = str | Mapping[str, Any] | Provider
_Shape = Annotated[float, Field(ge=1e-12, le=1e15)]


class _TableRequest(Config):
    n: Annotated[int, Field(ge=1)]
    provider: Provider


def pnk(
    n: int,
    provider: ProviderSpec = defaults.PROVIDER,
    *,
    members: TableSource | Pool | None = None,
    votes: TableSource | None = None,
    truth: TableSource | None = None,
    missing: Literal["abstain", "unasked"] | None = None,
) -> Floats:
    """p(n,k) for k = 0..n: the chance of a right decision when k of n members are right.

    `members`, `votes`, `truth` and `missing` are for a provider that learns from recorded votes.

    >>> pnk(3, {"kind": "closed-form", "classes": 3}).round(3).tolist()
    [0.0, 0.167, 1.0, 1.0]
    """
    with as_user_error():
        request = _TableRequest.model_validate({"n": n, "provider": provider})
        reading = DataSettings.model_validate({"missing": missing}).reading
    has_tables = members is not None or votes is not None
    # A provider learns from answers side by side.
    pool = pool_from(members, votes, truth, reading, may_be_sparse=False) if has_tables else None
    return request.provider.bind(pool).table(request.n).copy()


class Theory(Record):
    """How the accuracy q of a random ensemble is distributed."""

    n: int
    a: float
    b: float
    """The members' accuracies follow Beta(a, b), whose mean is μ."""
    mean: float
    """E[q], which is eq. 5."""
    mean_error: float
    """E[1 − q], computed directly."""
    variance: float
    """Var[q], exactly."""
    limit: float | None = None
    """F(μ), to which the mean tends as n grows (eq. 6); None if the provider has no F."""
    variance_bound: float | None = None
    """F(μ)(1 − F(μ)), the paper's eq. 7. It is the variance of one decision, so far above that of q."""
    accuracy: float | None = None
    chance: float | None = None
    """The chance that q is above `accuracy`, if one was given."""

    @classmethod
    def from_miss(cls, miss: Floats, a: float, b: float) -> "Theory":
        """The moments for the table 1 − p(n,k).

        Draw two examples for the same random members. A member is right on both with chance μ² + σ², so its
        two outcomes have the correlation r = 1/(a + b + 1), and Var[q] is the covariance of the two misses.
        """
        n, mu, r = len(miss) - 1, a / (a + b), 1 / (a + b + 1)
        counts = _binomials(n, mu)[n]
        mean_error = float(counts @ miss)
        centred = miss - mean_error
        stay_right, turn_right = _binomials(n, mu + r * (1 - mu)), _binomials(n, mu * (1 - r))
        second = [np.convolve(stay_right[k], turn_right[n - k]) @ centred for k in range(n + 1)]
        variance = max(0.0, float(counts @ (centred * second)))
        return cls(n=n, a=a, b=b, mean=1 - mean_error, mean_error=mean_error, variance=variance)

    def chance_to_beat(self, accuracy: float) -> float:
        """The chance that q is above `accuracy`, under the Beta law with q's exact mean and variance."""
        return self.chance_of_error_below(1 - accuracy)

    def chance_of_error_below(self, error: float) -> float:
        """As `chance_to_beat`, for errors too small to be written as an accuracy."""
        from scipy.special import betainc

        spread = self.mean_error * self.mean
        if not 0 < self.variance < spread:
            return float(self.mean_error < error)
        weight = spread / self.variance - 1
        return float(betainc(self.mean_error * weight, self.mean * weight, min(max(error, 0), 1)))


def _binomials(n: int, chance: float) -> list[Floats]:
    """The binomial distributions of 0..n trials."""
    rows = [np.ones(1)]
    for _ in range(n):
        rows.append(np.convolve(rows[-1], [1 - chance, chance]))
    return rows


def fit_beta(accuracies: Floats) -> tuple[float, float]:
    """The Beta law (a, b) with the accuracies' mean and variance. Accuracies of 0 and 1 are fine."""
    mean = min(max(float(np.mean(accuracies)), 1e-6), 1 - 1e-6)
    variance = float(np.var(accuracies))
    weight = mean * (1 - mean) / variance - 1 if variance else math.inf
    weight = min(max(weight, 1e-6), 1e12)
    return mean * weight, (1 - mean) * weight


class _TheoremRequest(_TableRequest):
    a: _Shape | None
    b: _Shape | None
    accuracy: Annotated[float, Field(ge=0, le=1)] | None

    @model_validator(mode="after")
    def _has_both_shapes(self) -> Self:
        if (self.a is None) != (self.b is None):
            raise ValueError("give both a and b, or neither")
        return self


def theory(
    n: int,
    provider: ProviderSpec = defaults.PROVIDER_IN_THEORY,
    *,
    a: float | None = None,
    b: float | None = None,
    members: TableSource | Pool | None = None,
    votes: TableSource | None = None,
    truth: TableSource | None = None,
    missing: Literal["abstain", "unasked"] | None = None,
    accuracy: float | None = None,
) -> Theory:
    """Theorem 4.1 for ensembles of n members, with the exact variance beside the paper's bound.

    Args:
        provider: Where p(n,k) comes from. The default is the paper's arcsine law.
        a, b: The Beta law of the members' accuracies. Without them it is fitted to `members`.
        accuracy: Also report the chance that a random ensemble is more accurate than this.

    >>> round(theory(9, a=17, b=5).mean, 6)
    0.70453
    """
    with as_user_error():
        given = {"n": n, "provider": provider, "a": a, "b": b, "accuracy": accuracy}
        request = _TheoremRequest.model_validate(given)
    pool = None if members is None and votes is None else read_pool(members, votes, truth, missing=missing)
    if request.a and request.b:
        a, b = request.a, request.b
    elif pool is not None:
        a, b = fit_beta(pool.accuracy)
    else:
        raise VotesackError("give the Beta law's a and b, or a members table to fit it to")
    moments = Theory.from_miss(request.provider.bind(pool).miss(request.n), a, b)
    limit = request.provider.limit(a / (a + b))
    return moments.model_copy(
        update={
            "limit": limit,
            "variance_bound": None if limit is None else limit * (1 - limit),
            "accuracy": request.accuracy,
            "chance": None if request.accuracy is None else moments.chance_to_beat(request.accuracy),
        }
    )
