"""Examples that have a time. Neighbours in time tend to be alike, so periods are the independent units."""

import numpy as np

from votesack._data.types import Floats, Ints

# Enough to estimate a variance from, and few enough that neighbouring periods have little in common.
_PERIODS = 20
_RISK_OF_A_FALSE_TREND = 0.1


def periods_of(time: Floats, groups: Ints | None) -> Ints:
    """Each example's period, numbered in time order. Equal times stay together, and so do groups."""
    if groups is not None:
        starts = np.full(groups.max() + 1, np.inf)
        np.minimum.at(starts, groups, time)
        time = starts[groups]
    earlier = np.searchsorted(np.sort(time), time)
    return np.unique(earlier * _PERIODS // len(time), return_inverse=True)[1]


def trend(influences: Floats) -> float:
    """How far beyond its mean a figure is heading in the next quarter of the span; 0 if that may be noise.

    `influences` are what each period, in time order, adds to the figure's deviation from its mean.
    """
    from scipy.special import stdtrit

    count = len(influences)
    if count < 4:
        return 0.0
    deviations = count * influences
    position = (np.arange(count) + 0.5) / count - 0.5
    slope = deviations @ position / (position @ position)
    residuals = deviations - deviations.mean() - slope * position
    noise = np.sqrt(residuals @ residuals / (count - 2) / (position @ position))
    is_real = abs(slope) > stdtrit(count - 2, 1 - _RISK_OF_A_FALSE_TREND / 2) * noise
    # The span ends at 0.5, so this is the middle of the quarter after it.
    return float(0.625 * slope) if is_real else 0.0
