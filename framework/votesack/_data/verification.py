"""Whether the examples that have a truth can stand for all of them (the field's *verification bias*).

People label the rows that look doubtful. So the known rows are compared with all rows, on traits that need
no truth. If they differ, each counts for 1 / P(known | uncertainty), with that chance fitted by isotonic
regression. If they differ even then, or leave out the surest rows, nothing can stand on them.
"""

from collections.abc import Iterator
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from votesack._data.examples import Votes
from votesack._data.types import Floats, Ints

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
