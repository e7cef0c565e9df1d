"""What a member's confidence says about its being right.

    logit P(right) = level + curve(rank) + label_level[the label given] + label_slope[the label given] · rank

Only the confidence's rank is used, so any rising transform gives the same answer. The curve is piecewise
linear. Gaussian priors keep it straight, and the labels alike, until the examples show otherwise.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from votesack import plugin
from votesack.plugin import Floats, Ints

# Confidences are binned by rank, which makes the fit quick and the saved rule small. A bin is 2% of them.
_BINS = 48
# The curve has this many straight pieces.
_PIECES = 7
# The priors' standard deviations, in log odds. Members' levels and slopes vary widely; their bends do not.
_LEVEL_SD, _SLOPE_SD, _BEND_SD = 5.0, 2.0, 0.5
# A label strays from its member by about a third of that.
_LABEL_LEVEL_SD, _LABEL_SLOPE_SD = 1.5, 0.7
# In nats of marginal likelihood: what the curve must gain, or the confidences are taken for noise.
_LEAST_GAIN = 1.0
# Keeps a chance from rounding to 0 or 1.
_MOST_LOG_ODDS = 15


@dataclass(frozen=True)
class ConfidenceCurve:
    edges: Floats
    """They cut the confidences into bins."""
    shifts: Floats
    """Labels given × bins: the log odds of being right, less those for that label on the whole."""
    by_example: Floats
    """The shift of each recorded answer; 0 for an abstention, or without a confidence."""
    by_probability: bool
    """Whether the answer's own probability stands for its confidence."""


def fit_confidence(
    answers: plugin.Answers, given: Ints, labels: int, right: NDArray[Any], weights: Floats | None
) -> ConfidenceCurve | None:
    """None if there are no confidences, or they tell nothing. `given` is below `labels`, or else −1.

    `right` may also be a share, from 0 to 1.
    """
    confidence = answers.own_probability() if answers.confidence is None else answers.confidence
    rows = np.flatnonzero(~np.isnan(confidence) & (given >= 0))
    rows = rows[np.argsort(confidence[rows])]
    ordered = confidence[rows]
    if not rows.size or ordered[0] == ordered[-1]:
        return None
    edges = _edges(ordered)
    bins = len(edges) + 1
    cells = given[rows] * np.intp(bins) + np.searchsorted(edges, ordered, "right")
    counts = np.ones(len(rows)) if weights is None else weights[rows]
    trials = np.bincount(cells, counts, labels * bins).reshape(labels, bins).astype(float)
    hits = np.bincount(cells, counts * right[rows], labels * bins).reshape(labels, bins).astype(float)
    if (shifts := _shifts(hits, trials)) is None:
        return None
    by_example = np.zeros(len(given))
    by_example[rows] = shifts.take(cells)
    return ConfidenceCurve(edges, shifts, by_example, by_probability=answers.confidence is None)


def _shifts(hits: Floats, trials: Floats) -> Floats | None:
    """All are labels × bins. None if a flat curve explains the hits as well."""
    labels, bins = trials.shape
    bin_shares = trials.sum(axis=0) / trials.sum()
    ranks = np.cumsum(bin_shares) - bin_shares / 2

    # Terms × labels. Many labels get no terms of their own, which would make the fit slow.
    by_label = np.eye(labels) if 1 < labels <= plugin.FEW_LABELS else np.empty((0, labels))
    levels = np.vstack([np.ones(labels), by_label])
    level_sds = np.array([_LEVEL_SD] + [_LABEL_LEVEL_SD] * len(by_label))
    flat = plugin.LogisticRegression(levels, level_sds, hits.sum(axis=1), trials.sum(axis=1))
    flat_fit = flat.fit()

    # Terms × (labels · bins).
    slopes = np.kron(levels, 2 * ranks - 1)
    knots = np.arange(1, _PIECES)[:, np.newaxis] / _PIECES
    # Hinges that open outward from the middle, where most members turn very sure or very unsure.
    bends = np.tile(np.maximum((ranks - knots) * np.where(knots < 0.5, -1, 1), 0) * _PIECES, labels)
    features = np.vstack([np.repeat(levels, bins, axis=1), slopes, bends])
    curve_sds = [_SLOPE_SD] + [_LABEL_SLOPE_SD] * len(by_label) + [_BEND_SD] * len(bends)
    curved = plugin.LogisticRegression(
        features, np.append(level_sds, curve_sds), hits.ravel(), trials.ravel()
    )
    curved_fit = curved.fit(start=np.append(flat_fit, np.zeros(len(curve_sds))))
    if curved.log_marginal_likelihood(curved_fit) < flat.log_marginal_likelihood(flat_fit) + _LEAST_GAIN:
        return None

    log_odds = (curved_fit @ features).clip(-_MOST_LOG_ODDS, _MOST_LOG_ODDS).reshape(labels, bins)
    # One pseudo-count, spread over the bins, stands in for a label that was never given.
    usual = np.average(1 / (1 + np.exp(-log_odds)), axis=1, weights=trials + bin_shares, keepdims=True)
    return np.asarray(log_odds - np.log(usual / (1 - usual)))


def _edges(ordered: Floats) -> Floats:
    """Just below the first value of each bin, and just above a value that fills one: ties stay together."""
    places = np.arange(1, _BINS) * len(ordered) // _BINS
    starts = np.union1d(
        np.searchsorted(ordered, ordered[places]), np.searchsorted(ordered, ordered[places - 1], "right")
    )
    starts = starts[(starts > 0) & (starts < len(ordered))]
    # A saved rule cannot hold infinity.
    below, above = ordered[[starts - 1, starts]].clip(-1e300, 1e300)
    # The slack lets a value through that was rounded on its way, as to a float32.
    return np.asarray(above - np.minimum(1e-6 * np.abs(above), (above - below) / 2))
