"""Fits the weights of softmax(Σ_j w_j · evidence_j) by Newton's method, under a Gaussian prior.

Feature 0 is a bias, and the others are members. Evidence is already on the scale of log odds, so weights of
1 are naive Bayes. The prior lets the members' common level move freely, which undoes the double counting of
correlated members, but holds each member near that level until the data say otherwise.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from votesack import Floats, Ints

Singles = NDArray[np.float32]

_MEMBER_SPREAD = 0.2
# Newton's method needs the curvature only roughly, and it is the dear part.
_CELLS_FOR_CURVATURE = 12_000


@cache
def prior_precision(members: int) -> Floats:
    covariance = np.eye(members + 1) * _MEMBER_SPREAD**2
    covariance[1:, 1:] += 1
    covariance[0, 0] = 1
    return np.asarray(np.linalg.inv(covariance))


@dataclass(frozen=True)
class Design:
    """Each example has some slots, one of which is the truth."""

    features: Singles
    """Features × slots × examples."""
    truth: Ints
    offsets: Singles | None = None
    """Added to the scores; very negative where a slot does not exist."""
    constant: float = 0.0
    """The part of the loss that no weight changes."""

    def loss(self, weights: Floats) -> tuple[float, Singles]:
        """The negative log likelihood, and the slots × examples probabilities."""
        scores = np.tensordot(weights.astype(np.float32), self.features, 1)
        if self.offsets is not None:
            scores += self.offsets
        scores -= scores.max(axis=0)
        of_truth = scores[self.truth, np.arange(len(self.truth))]
        chances = np.exp(scores, out=scores)
        totals = chances.sum(axis=0)
        chances /= totals
        return float((np.log(totals) - of_truth).sum(dtype=float)) + self.constant, chances


@dataclass(frozen=True)
class Fit:
    value: float
    """The penalised negative log likelihood."""
    weights: Floats


def gradient(features: Singles, chances: Singles, truth: Ints) -> Floats:
    residuals = chances.copy()
    residuals[truth, np.arange(len(truth))] -= 1
    return np.asarray(features.reshape(len(features), -1) @ residuals.ravel(), dtype=float)


def whitened(features: Singles, chances: Singles) -> Singles:
    """Rows whose inner products are the loss's second derivatives, estimated on the first examples."""
    rows = min(chances.shape[1], max(500, _CELLS_FOR_CURVATURE // len(chances)))
    features, sample = features[:, :, :rows], chances[:, :rows]
    centred = features - np.einsum("jkr,kr->jr", features, sample)[:, np.newaxis]
    centred *= np.sqrt(sample * (chances.shape[1] / rows))
    return np.asarray(centred.reshape(len(features), -1))


def fit(design: Design) -> Fit:
    members = len(design.features) - 1
    precision = prior_precision(members)

    def penalised(weights: Floats) -> tuple[float, Singles]:
        loss, chances = design.loss(weights)
        return loss + float(weights @ precision @ weights) / 2, chances

    weights = np.append(0.5, np.full(members, max(members, 1) ** -0.6))
    value, chances = penalised(weights)
    for _ in range(40):
        slope = gradient(design.features, chances, design.truth) + precision @ weights
        rows = whitened(design.features, chances)
        step = np.linalg.solve(rows @ rows.T + precision, slope)
        if (gain := slope @ step / 2) < 0.02:
            return Fit(value - gain, weights - step)
        for length in 0.4 ** np.arange(8):
            trial, trial_chances = penalised(weights - length * step)
            if trial < value:
                break
        else:
            break
        weights, value, chances = weights - length * step, trial, trial_chances
    return Fit(value, weights)
