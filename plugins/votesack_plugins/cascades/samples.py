"""Learning from members that may be asked again, each of whose samples stands as a member of the pool.

Samples are exchangeable, so a state is how many of each member's have been drawn. Two things keep a learner
from taking one column's luck for skill: it is fitted to several random orders of each example's samples, and
all samples of a member share one score table and one weight.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints

# Examples × orders. More no longer move a plan.
_ROWS, _MOST_ORDERS = 4000, 10


class SampledFit(plugin.Fit):
    """Another fit, on shuffled samples. The core then finds its figures on the samples as they were given."""

    def __init__(
        self, pool: votesack.Pool, goal: plugin.Goal, fit: Callable[[votesack.Pool], plugin.Fit]
    ) -> None:
        super().__init__(pool, goal)
        self._inner = inner = fit(_shuffled(pool, np.random.default_rng(goal.seed)))
        self.max_size = inner.max_size
        self.note = (inner.note or "").replace(plugin.measured_on(inner.pool), plugin.measured_on(pool))

    def policy(self, budget: plugin.Budget) -> plugin.Learned | None:
        # One sample's mean bill depends a little on the order, and the cheapest must stay affordable.
        least = self._inner.pool.mean_cost[budget.whole.affordable].min()
        learned = self._inner.policy(budget.with_mean(max(budget.mean, budget.with_mean(least).mean_ceiling)))
        return learned and replace(learned, value=None, mean_cost=None)

    def lone_rule(self, member: int) -> plugin.Rule:
        return self._inner.lone_rule(member)

    def lone_losses(self, members: Ints) -> Floats:
        return self._inner.lone_losses(members)


def _shuffled(pool: votesack.Pool, rng: np.random.Generator) -> votesack.Pool:
    """Each example several times, with its samples in another order. Its copies are one group."""
    rows = np.tile(np.arange(pool.examples), np.clip(_ROWS // pool.examples, 1, _MOST_ORDERS))
    copies = pool.take(rows)
    if len(rows) > pool.examples and pool.groups is None:
        copies = replace(copies, sampling=replace(copies.sampling, groups=rows))
    # Sorting keeps each member's samples together, since the draws are below 1.
    draws = np.array(pool.first_sample)[:, np.newaxis] + rng.random((len(pool), len(rows)))
    return copies.rearranged(np.argsort(draws, axis=0))


def by_member(pool: votesack.Pool, samples: Collection[int]) -> list[list[int]]:
    """These positions, with a list for each member in the order of its first mention."""
    lists: dict[int, list[int]] = {}
    for sample in samples:
        lists.setdefault(pool.first_sample[sample] if pool.first_sample else sample, []).append(sample)
    return list(map(sorted, lists.values()))


def with_samples(
    pool: votesack.Pool, budget: plugin.Budget, members: frozenset[int], most_states: int
) -> frozenset[int]:
    """The members with further samples, dealt out in turn from the cheapest, while the limits allow them."""
    drawn = by_member(pool, sorted(members, key=lambda member: (pool.cost[member], member)))
    growing = list(drawn)
    while growing:
        samples = growing.pop(0)
        if samples[-1] + 1 in pool.samples_of(samples[0]):
            states = math.prod(len(own) + 1 + (own is samples) for own in drawn)
            grown = members | {samples[-1] + 1}
            if states <= most_states and budget.allows(sorted(grown)):
                samples.append(samples[-1] + 1)
                members = grown
                growing.append(samples)
    return members
