"""A smaller sample that compares ensembles as well as the whole one does.

    P(an example is kept) = (the share of members that get it wrong / HARD)²,  between LEAST_CHANCE and 1

One that is kept counts for 1 / P, so sums have no bias. Nearly all of an ensemble's loss comes from the hard
examples, so this is about as exact with half the rows. Weights that are to be served use the whole sample.
"""

import math

import numpy as np

from votesack import plugin
from votesack.plugin import Ints
from votesack_plugins.evidence._records import Sample
from votesack_plugins.evidence._softmax import systematic_draws

# Fewer rows are quick to fit as they are.
_LEAST_ROWS = 1500
# Fewer members cannot tell which examples are easy, and more would only take longer.
_LEAST_JUDGES, _MOST_JUDGES = 10, 60
# An example that this share of the members gets wrong can go either way in a vote, so it is always kept.
_HARD = 0.5
# No example counts for more than one over this, which bounds the noise from an easy one that goes wrong.
_LEAST_CHANCE = 0.15


def thinned(sample: Sample, votes: plugin.Votes, best_first: Ints) -> Sample:
    """`best_first` are all the members."""
    if len(sample.rows) <= _LEAST_ROWS or len(best_first) < _LEAST_JUDGES:
        return sample
    judges = best_first[:: math.ceil(len(best_first) / _MOST_JUDGES)]
    is_wrong = (
        np.array([votes.codes[judge].take(sample.rows) for judge in judges]) != votes.truth[sample.rows]
    )
    # The best member's mistakes are what an ensemble has to mend, so all of those are kept.
    chances = np.maximum((is_wrong.mean(axis=0) / _HARD) ** 2, is_wrong[0]).clip(_LEAST_CHANCE, 1)
    # In order of hardness, so that each degree of it keeps its share.
    order = np.argsort(chances, kind="stable")
    kept = np.sort(order[systematic_draws(chances[order]) > 0])
    weights = np.ones(len(votes.truth)) if sample.weights is None else sample.weights.copy()
    weights[sample.rows] /= chances
    return Sample(sample.rows[kept], weights)
