"""Examples that have a time. Neighbours in time tend to be alike, so periods are the independent units.

Where accuracy has a trend, a figure is also forecast for the next quarter of the span, along a straight line.
"""

import numpy as np

from votesack._data.pool import Pool
from votesack._data.types import Floats, Ints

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
    time = pool._sampling.time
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
    if pool._sampling.time is None:
        return 0.0
    pool = pool._verified()
    time = pool._sampling.time
    if pool._replies is None or time is None:
        return 0.0
    hits = sum(map(pool._hits, range(len(pool)))) / len(pool)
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
