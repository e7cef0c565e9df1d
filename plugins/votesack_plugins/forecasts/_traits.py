"""The members' scores and costs as a few principal components, which are called traits.

The first is mostly an example's difficulty, and the others are specialities.
"""

from typing import NamedTuple

import numpy as np

import votesack
from votesack.plugin import Floats
from votesack_plugins.evidence._softmax import Floats32
from votesack_plugins.forecasts._sample import Sample

_SKILL_TRAITS, _COST_TRAITS = 24, 4
# A trait of 0.1 is a cost of twice the mean. At usual prices that matters about as much as 0.1 of skill.
_COST_SCALE = 0.1
# A few huge bills would otherwise be all that is fitted.
_COST_QUANTILE = 0.99


class Traits(NamedTuple):
    values: Floats32
    """Examples × traits."""
    skill: Floats
    cost: Floats
    """Both are members × traits."""


def traits_of(pool: votesack.Pool, sample: Sample, scores: Floats, *, with_costs: bool) -> Traits:
    """From members × examples centred scores."""
    costs = _relative_costs(pool, sample) if with_costs else np.zeros_like(scores)
    by_skill = _components(scores, sample.counts, _SKILL_TRAITS)
    by_cost = _components(costs, sample.counts, _COST_TRAITS)
    return Traits(
        np.hstack([scores.T @ by_skill, _COST_SCALE * costs.T @ by_cost]).astype(np.float32),
        np.hstack([by_skill, np.zeros_like(by_cost)]),
        np.hstack([np.zeros_like(by_skill), by_cost / _COST_SCALE]),
    )


def _components(centred: Floats, counts: Floats, most: int) -> Floats:
    """Members × components, by falling variance."""
    variances, directions = np.linalg.eigh((centred * counts) @ centred.T)
    return np.asarray(directions[:, variances > 1e-9 * variances[-1]][:, ::-1][:, :most])


def _relative_costs(pool: votesack.Pool, sample: Sample) -> Floats:
    """Members × examples: each call's cost over its member's mean, less 1."""
    relative = np.zeros((len(pool), len(sample.rows)))
    for member in range(len(pool)):
        if (recorded := pool.call_costs(member)) is not None and np.ptp(bills := recorded[sample.rows]):
            capped = np.minimum(bills, np.quantile(bills, _COST_QUANTILE))
            if mean := np.average(capped, weights=sample.counts):
                relative[member] = capped / mean - 1
    return relative
