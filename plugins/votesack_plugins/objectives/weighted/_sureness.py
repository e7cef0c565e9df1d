"""What a member's confidence says about its being right.

Only the confidences' order is used, so any rising transform of them gives the same answer. They are binned
by rank, and the log odds of being right are a smooth curve over the ranks, with a level and a tilt for each
label. Ridge penalties keep all of it flat until the examples show otherwise.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from votesack import plugin
from votesack.plugin import Floats, Ints

_BINS = 48
_KNOTS = 7
# Standard deviations of the priors, in log odds.
_SLOPE, _BEND, _LABEL_LEVEL, _LABEL_TILT = 2.0, 0.5, 1.5, 0.7
# In nats: what the confidences must explain before they count at all, beyond paying for their own terms.
_LEAST_GAIN = 1.0
# In nats: the gain below which the last step of a fit is taken unchecked.
_SETTLED = 0.1


@dataclass(frozen=True)
class Sureness:
    edges: Floats
    shifts: Floats
    """Labels × bins: the log odds of being right, less those for that label on the whole."""
    by_probability: bool
    by_example: Floats
    """The shift of each answer that it was fitted on; 0 for an abstention, or without a confidence."""


def fit_sureness(
    answers: plugin.Answers, slots: Ints, labels: int, right: NDArray[np.bool_], weights: Floats | None
) -> Sureness | None:
    """None where the member has no confidences, or they tell nothing. A slot of −1 is an abstention."""
    by_probability = answers.confidence is None
    sure = answers.own_probability() if answers.confidence is None else answers.confidence
    rows = np.flatnonzero(~np.isnan(sure) & (slots >= 0))
    rows = rows[np.argsort(sure[rows])]
    ordered = sure[rows]
    if not rows.size or ordered[0] == ordered[-1]:
        return None
    edges = _edges(ordered)
    bins, counted = len(edges) + 1, np.ones(len(rows)) if weights is None else weights[rows]
    cells = slots[rows] * np.intp(bins) + np.searchsorted(edges, ordered, "right")
    seen, hits = (
        np.bincount(cells, part, labels * bins).astype(float) for part in (counted, counted * right[rows])
    )
    shares = seen.reshape(labels, bins).sum(axis=0) / seen.sum()
    ranks = np.tile(np.cumsum(shares) - shares / 2, labels)

    own = np.repeat(np.eye(labels), bins, axis=1)[: labels if 1 < labels <= 32 else 0]
    level = np.vstack([np.ones(len(ranks)), own])
    knots = np.arange(1, _KNOTS)[:, np.newaxis] / _KNOTS
    # Hinges that open outward from the middle, where most members turn very sure or very unsure.
    bends = np.maximum((ranks - knots) * np.where(knots < 0.5, -1, 1), 0) * _KNOTS
    features = np.vstack([level, 2 * ranks - 1, bends, own * (2 * ranks - 1)])
    spread = np.array(
        [5, *[_LABEL_LEVEL] * len(own), _SLOPE, *[_BEND] * len(bends), *[_LABEL_TILT] * len(own)]
    )
    # Without a curve, all the bins of a label are alike.
    all_hits, all_seen = (part.reshape(labels, bins).sum(axis=1) for part in (hits, seen))
    flat, flat_evidence = _binomial_fit(
        level[:, ::bins], spread[: len(level)], all_hits, all_seen, np.zeros(len(level))
    )
    terms, evidence = _binomial_fit(
        features, spread, hits, seen, np.append(flat, np.zeros(len(features) - len(flat)))
    )
    if evidence < flat_evidence + _LEAST_GAIN:
        return None
    logits = (terms * spread @ features).clip(-15, 15).reshape(labels, bins)
    counts = seen.reshape(labels, bins) + shares
    usual = (counts / (1 + np.exp(-logits))).sum(axis=1, keepdims=True) / counts.sum(axis=1, keepdims=True)
    shifts, by_example = logits - np.log(usual / (1 - usual)), np.zeros(len(slots))
    by_example[rows] = shifts.take(cells)
    return Sureness(edges, shifts, by_probability, by_example)


def _edges(ordered: Floats) -> Floats:
    """Just below the first value of each bin, and just above a value that fills one: ties stay together."""
    places = np.arange(1, _BINS) * len(ordered) // _BINS
    starts = np.union1d(
        np.searchsorted(ordered, ordered[places]), np.searchsorted(ordered, ordered[places - 1], "right")
    )
    starts = starts[(starts > 0) & (starts < len(ordered))]
    below, above = ordered[[starts - 1, starts]].clip(-1e300, 1e300)
    # The slack lets a value through that was rounded on its way, as to a float32.
    return np.asarray(above - np.minimum(1e-6 * np.abs(above), (above - below) / 2))


def _binomial_fit(
    features: Floats, spread: Floats, hits: Floats, seen: Floats, terms: Floats
) -> tuple[Floats, float]:
    """From these terms, in units of `spread`: the best ones, and Laplace's approximation to the log
    evidence."""
    scaled, prior = features * spread[:, np.newaxis], np.eye(len(terms))

    def loss(terms: Floats) -> tuple[float, Floats]:
        logits = terms @ scaled
        normalisers = np.logaddexp(0, logits)
        return float(seen @ normalisers - hits @ logits + terms @ terms / 2), np.exp(logits - normalisers)

    value, chances = loss(terms)
    for _ in range(50):
        expected = seen * chances
        curvature = (scaled * (expected * (1 - chances))) @ scaled.T + prior
        slope = scaled @ (expected - hits) + terms
        step = np.linalg.solve(curvature, slope)
        if (gain := float(slope @ step) / 2) < _SETTLED:
            terms, value = terms - step, value - gain
            break
        while (trial := loss(terms - step))[0] > value:
            step /= 2
        terms, (value, chances) = terms - step, trial
    return terms, -value - float(np.linalg.slogdet(curvature)[1]) / 2
