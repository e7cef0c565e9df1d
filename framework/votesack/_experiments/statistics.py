"""Means, intervals and paired tests for a study."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np
from scipy import stats

_DECIMALS = 12
"""Values that agree this far differ only by rounding, and are a tie."""


@dataclass(frozen=True)
class Mean:
    value: float
    spread: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None
    """Two-sided, against a mean of zero."""


def mean_of(values: Sequence[float], overlap: float | None) -> Mean:
    """With Student's 95% interval, from the variance s² (1/n + overlap) of Nadeau and Bengio.

    Args:
        overlap: 0 for independent values. For random splits of one table, the rows tested on per row
            selected on. None if all were scored on the same rows, whose luck their spread cannot show.
    """
    mean, count = fmean(values), len(values)
    spread = stdev(values) if count > 1 else None
    # A few equal counts are luck, and no proof of certainty.
    if overlap is None or spread is None or not round(spread, _DECIMALS):
        return Mean(mean, spread)
    error = spread * math.sqrt(1 / count + overlap)
    margin = error * float(stats.t.ppf(0.975, count - 1))
    return Mean(
        mean, spread, mean - margin, mean + margin, 2 * float(stats.t.sf(abs(mean) / error, count - 1))
    )


def signed_rank_p(differences: Sequence[float]) -> float | None:
    """Wilcoxon's two-sided test, with ties dropped."""
    untied = [rounded for difference in differences if (rounded := round(difference, _DECIMALS))]
    return float(stats.wilcoxon(untied).pvalue) if len(untied) > 1 else None


def tally(gains: Sequence[float]) -> tuple[int, int, int]:
    """Wins, ties and losses."""
    signs = np.sign(np.round(gains, _DECIMALS)).tolist()
    return signs.count(1), signs.count(0), signs.count(-1)


def ranks(merits: Sequence[float]) -> list[float]:
    """The highest gets 1, and ties share their ranks."""
    return [float(rank) for rank in stats.rankdata(-np.round(merits, _DECIMALS))]
