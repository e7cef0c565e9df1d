"""What a member's confidence says about its being right.

Only the confidences' order is used, so any rising transform of them gives the same answer. They are binned
by rank, and the log odds of being right are a smooth curve over the ranks, with a level and a tilt for each
label. Ridge penalties keep all of it flat until the examples show otherwise.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import votesack
from votesack import Floats, Ints

_BINS = 48
_KNOTS = 7
# Standard deviations of the priors, in log odds.
_SLOPE, _BEND, _LABEL_LEVEL, _LABEL_TILT = 2.0, 0.5, 1.5, 0.7
# In nats: what the confidences must explain before they count at all, beyond paying for their own terms.
_LEAST_GAIN = 1.0


@dataclass(frozen=True)
class Sureness:
    edges: Floats
    shifts: Floats
    """Labels × bins: the log odds of being right, less those for that label on the whole."""
    by_probability: bool

    def of(self, answers: votesack.Answers, slots: Ints) -> Floats:
        """The shift of each answer, whose label has this row; 0 without a confidence or a row."""
        sure = _confidence(answers, self.by_probability)
        known = ~np.isnan(sure) & (slots >= 0)
        return np.asarray(self.shifts[slots, np.searchsorted(self.edges, sure, "right")] * known)


def _confidence(answers: votesack.Answers, by_probability: bool) -> Floats:
    sure = answers.own_probability() if by_probability else answers.confidence
    assert sure is not None
    return sure


def fit_sureness(
    answers: votesack.Answers, slots: Ints, labels: int, right: NDArray[np.bool_], weights: Floats | None
) -> Sureness | None:
    """None where the member has no confidences, or they tell nothing. A slot of −1 is an abstention."""
    by_probability = answers.confidence is None
    sure = _confidence(answers, by_probability)
    rows = np.flatnonzero(~np.isnan(sure) & (slots >= 0))
    ordered = np.sort(sure[rows])
    if not rows.size or ordered[0] == ordered[-1]:
        return None
    edges = _edges(ordered)
    bins, counted = len(edges) + 1, np.ones(len(rows)) if weights is None else weights[rows]
    cells = slots[rows] * np.intp(bins) + np.searchsorted(edges, sure[rows], "right")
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
    logits, evidence = _binomial_fit(features, spread, hits, seen)
    if evidence < _binomial_fit(level, spread[: len(level)], hits, seen)[1] + _LEAST_GAIN:
        return None
    logits, counts = logits.reshape(labels, bins), seen.reshape(labels, bins) + shares
    usual = (counts / (1 + np.exp(-logits))).sum(axis=1, keepdims=True) / counts.sum(axis=1, keepdims=True)
    return Sureness(edges, logits - np.log(usual / (1 - usual)), by_probability)


def _edges(ordered: Floats) -> Floats:
    """Just below the first value of each bin, and just above a value that fills one: ties stay together."""
    places = np.arange(1, _BINS) * len(ordered) // _BINS
    starts = np.union1d(
        np.searchsorted(ordered, ordered[places]), np.searchsorted(ordered, ordered[places - 1], "right")
    )
    starts = starts[(starts > 0) & (starts < len(ordered))]
    below, above = ordered.clip(-1e300, 1e300)[starts - 1], ordered.clip(-1e300, 1e300)[starts]
    # The slack lets a value through that was rounded on its way, as to a float32.
    return np.asarray(above - np.minimum(1e-6 * np.abs(above), (above - below) / 2))


def _binomial_fit(features: Floats, spread: Floats, hits: Floats, seen: Floats) -> tuple[Floats, float]:
    """Each cell's log odds, and Laplace's approximation to the log evidence."""
    scaled, terms = features * spread[:, np.newaxis], np.zeros(len(features))

    def loss(terms: Floats) -> float:
        logits = terms @ scaled
        return float(seen @ np.logaddexp(0, logits) - hits @ logits + terms @ terms / 2)

    value = loss(terms)
    for _ in range(50):
        chances = 0.5 + np.tanh(terms @ scaled / 2) / 2
        curvature = (scaled * (seen * chances * (1 - chances))) @ scaled.T + np.eye(len(terms))
        slope = scaled @ (seen * chances - hits) + terms
        step = np.linalg.solve(curvature, slope)
        if slope @ step < 1e-3:
            break
        while (trial := loss(terms - step)) > value:
            step /= 2
        terms, value = terms - step, trial
    return (terms @ scaled).clip(-15, 15), -value - float(np.linalg.slogdet(curvature)[1]) / 2
