"""Examples that have a time. Neighbours in time tend to be alike, so periods are the independent units.

Where accuracy has a trend, a figure is also forecast for the next quarter of the span, along a straight line.
"""

from collections.abc import Iterator
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from votesack.data.examples import Votes
from votesack.data.pool import Pool
from votesack.data.types import Floats, Ints

# Enough to estimate a variance from, and few enough that neighbouring periods have little in common.
_PERIODS = 20
FEWEST_PERIODS = 4
"""Fewer tell neither a trend nor how much a figure varies with time."""
_RISK_OF_A_FALSE_TREND = 0.05
# The middle of the next quarter, in spans from the middle of the examples.
_HORIZON = 0.625

FORECAST_INFLATION = 1 + 12 * _HORIZON**2
"""The variance of a line's value out there, over the variance of the mean."""


def periods_of(time: Floats, groups: Ints | None) -> Ints:
    """Each example's period, numbered in time order. Equal times stay together, and so do groups."""
    if groups is not None:
        starts = np.full(groups.max() + 1, np.inf)
        np.minimum.at(starts, groups, time)
        time = starts[groups]
    earlier = np.searchsorted(np.sort(time), time)
    return np.unique(earlier * _PERIODS // len(time), return_inverse=True)[1]


def has_too_few_periods(pool: Pool) -> bool:
    time = pool.sampling.time
    return time is not None and bool(periods_of(time, pool.groups).max() + 1 < FEWEST_PERIODS)


def forecast_shift(influences: Floats) -> float:
    """How far from its mean a figure is heading.

    `influences` are what each period, in time order, adds to the figure's deviation from its mean.
    """
    return _HORIZON * _slope(influences)[0]


def has_trend(influences: Floats) -> bool:
    from scipy.special import stdtrit

    if (count := len(influences)) < FEWEST_PERIODS:
        return False
    slope, standard_error = _slope(influences)
    return bool(abs(slope) > stdtrit(count - 2, 1 - _RISK_OF_A_FALSE_TREND / 2) * standard_error + 1e-12)


def members_trend(pool: Pool) -> float:
    """Where the members' mean accuracy is heading; 0 if that may be noise.

    All members on all rows show a trend long before one ensemble's few mistakes do.
    """
    if pool.sampling.time is None:
        return 0.0
    pool = pool.verified()
    time = pool.sampling.time
    if pool.replies is None or time is None:
        return 0.0
    hits = sum(map(pool.hits, range(len(pool)))) / len(pool)
    influences = np.bincount(periods_of(time, pool.groups), hits - np.mean(hits)) / pool.examples
    return forecast_shift(influences) if has_trend(influences) else 0.0


def _slope(influences: Floats) -> tuple[float, float]:
    """The least-squares change over the whole span, and its standard error."""
    if (count := len(influences)) < FEWEST_PERIODS:
        return 0.0, 0.0
    deviations = count * influences
    position = (np.arange(count) + 0.5) / count - 0.5
    slope = deviations @ position / (position @ position)
    residuals = deviations - deviations.mean() - slope * position
    return float(slope), float(np.sqrt(residuals @ residuals / (count - 2) / (position @ position)))


# MERGED Whether the examples that have a truth can stand for all of them (the field's *verification bias*).
#
# People label the rows that look doubtful. So the known rows are compared with all rows, on traits that need
# no truth. If they differ, each counts for 1 / P(known | uncertainty), with that chance fitted by isotonic
# regression. If they differ even then, or leave out the surest rows, nothing can stand on them.

# The chance of taking a random sample for a chosen one.
_RISK = 0.01
# The normal approximation needs this many known rows on each side of a yes-or-no trait.
_FEWEST_EXPECTED = 5
# More traits would only dilute the test.
_MOST_LABELS, _MOST_MEMBERS = 10, 20
# The largest share of the surest rows that may go without a truth, and be judged by their neighbours.
_MOST_UNCOVERED = 0.1
# By Kish's count. With fewer, an interval says next to nothing, and the weights could not be checked.
_FEWEST_EFFECTIVE = 15

NOT_TYPICAL = "The examples that have a truth are not typical of the rest"
REMEDY = "It takes at least 20 truths on rows drawn at random; every second row of `label_next` is one."


def verification_weights(
    known: NDArray[np.bool_], uncertainty: Floats, guesses: Ints, votes: Votes | None, groups: Ints | None
) -> Floats | None:
    """None if the known rows look like a random sample. Else what each row counts for: all 0 if none will do.

    `uncertainty` and `guesses`, the likeliest labels, must owe nothing to the truths.
    """
    if known.all() or not known.any():
        return None
    traits = list(_traits(uncertainty, guesses, votes, int(known.sum())))
    if _are_balanced(known / known.mean(), traits, groups):
        return None
    weights = _inverse_propensities(known, uncertainty)
    is_enough = weights.any() and weights.sum() ** 2 / (weights @ weights) >= _FEWEST_EFFECTIVE
    return weights if is_enough and _are_balanced(weights, traits, groups) else np.zeros(len(known))


def verification_note(weights: Floats) -> str:
    if weights.any():
        return f"{NOT_TYPICAL}, so each counts for the rows that it stands for."
    return f"{NOT_TYPICAL}, so the accuracy on new examples cannot be told from them. {REMEDY}"


def _traits(uncertainty: Floats, guesses: Ints, votes: Votes | None, known: int) -> Iterator[Floats]:
    rank = _ranks(uncertainty)
    yield rank
    # This one stands out for a handful of rows from the very top.
    yield -np.log1p(-rank)
    commonest = np.argsort(-np.bincount(guesses + 1), kind="stable")[:_MOST_LABELS] - 1
    marks = [guesses == label for label in commonest]
    for member in range(min(len(votes.codes), _MOST_MEMBERS)) if votes else ():
        assert votes is not None
        answers = votes.answers(member)
        marks.append(answers.values == guesses)
        if answers.confidence is not None or answers.probabilities is not None:
            confidence = answers.own_probability() if answers.confidence is None else answers.confidence
            yield _ranks(np.nan_to_num(confidence, nan=-np.inf))
    for mark in marks:
        if known * min(mark.mean(), 1 - mark.mean()) >= _FEWEST_EXPECTED:
            yield mark.astype(float)


def _ranks(values: Floats) -> Floats:
    """As shares, strictly between 0 and 1. Ties get their middle."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - counts / 2)[places] / len(values))


def _are_balanced(weights: Floats, traits: list[Floats], groups: Ints | None) -> bool:
    """Whether each trait's weighted sum is its plain sum, within the noise of drawing rows or groups."""
    excess = weights - 1
    limit = NormalDist().inv_cdf(1 - _RISK / (2 * len(traits)))
    for trait in traits:
        deviations = trait - trait.mean()
        variance = deviations.var() * (excess @ excess)
        if groups is not None:
            group_means = np.bincount(groups, deviations)[groups] / np.bincount(groups)[groups]
            variance = max(variance, group_means.var() * np.sum(np.bincount(groups, excess) ** 2))
        if abs(excess @ deviations) > limit * np.sqrt(variance) + 1e-9:
            return False
    return True


def _inverse_propensities(known: NDArray[np.bool_], uncertainty: Floats) -> Floats:
    """By row, summing to their number; all 0 if too many of the surest rows have no truth among them."""
    from scipy.optimize import isotonic_regression

    _, level, sizes = np.unique(uncertainty, return_inverse=True, return_counts=True)
    propensity = isotonic_regression(np.bincount(level, known) / sizes, weights=sizes).x[level]
    if np.mean(propensity == 0) > _MOST_UNCOVERED:
        return np.zeros(len(known))
    surest = propensity <= propensity[known].min()
    propensity[surest] = known[surest].mean()
    return np.asarray(known / propensity)
