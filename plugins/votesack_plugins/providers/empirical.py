"""p(n,k) counted from recorded votes."""

from functools import cache, partial
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

import votesack
from votesack import plugin
from votesack.plugin import Floats


class Empirical(plugin.Provider):
    """How often plurality is right on the pool's votes when k of n random members are."""

    kind: Literal["empirical"] = "empirical"
    subsets: Annotated[int, Field(ge=1, le=100_000)] = 100
    """Random ensembles counted for each n. Past the pool's size, they are drawn with replacement."""
    seed: Annotated[int, Field(ge=0)] = 0

    def table(self, n: int) -> Floats:
        raise votesack.VotesackError("the provider 'empirical' needs a members table and its votes")

    def rule(self) -> plugin.Rule:
        return plugin.Vote()

    def bind(self, pool: votesack.Pool | None) -> plugin.Tables:
        if pool is None:
            return super().bind(pool)
        pool.require(["votes"], "the provider 'empirical'")
        if pool.weights is not None:
            raise plugin.DeclinedError("the provider 'empirical' declines: it cannot honour `weights`")
        miss = cache(partial(self._counted_miss, pool))
        return plugin.Tables(self, lambda n: 1 - miss(n), miss)

    def _counted_miss(self, pool: votesack.Pool, n: int) -> Floats:
        with plugin.off_the_clock():
            from scipy.optimize import isotonic_regression

        from votesack_plugins.providers.kernels import count_misses

        assert pool.votes is not None
        rng = np.random.default_rng([self.seed, n])
        # Drawn by name, so that the order of the table's rows changes nothing.
        by_name = np.argsort(pool.name_rank)
        seen, lost = np.zeros((2, n + 1))
        tally = np.zeros(len(pool.votes.labels) + 1, dtype=np.intp)
        for _ in range(self.subsets):
            members = rng.choice(by_name, n, replace=n > len(pool))
            count_misses(pool.votes.codes, pool.votes.truth, members, tally, seen, lost)
            plugin.checkpoint()

        # Two facts need no data: with nobody right the vote is lost, and a majority always wins.
        right = np.arange(n + 1)
        seen[0], lost[0] = max(seen[0], 1), max(seen[0], 1)
        seen[2 * right > n] += 1
        known = np.flatnonzero(seen)
        fitted = isotonic_regression(lost[known] / seen[known], weights=seen[known], increasing=False).x
        return np.asarray(np.interp(right, known, fitted))
