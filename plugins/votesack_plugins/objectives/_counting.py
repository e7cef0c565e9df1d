"""The scorer for objectives that work from accuracies: error = Σ_k (1 − p(n,k)) · P(exactly k are right)."""

from collections.abc import Iterator

import numpy as np

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints, Members
from votesack_plugins._small import Allowance
from votesack_plugins.objectives._notes import INDEPENDENCE

# Stands for every error that is too small for a float, so that none is mistaken for an exact zero.
_UNDERFLOW = 1e-300
_LARGEST_BOUNDED = 64


class CountingScorer(plugin.Scorer):
    """Members that err independently. A subclass may mix several scenarios."""

    note = INDEPENDENCE
    capabilities = (plugin.BatchScoring, plugin.Bounding, plugin.Counting, plugin.Enumerating)

    def __init__(self, pool: votesack.Pool, provider: plugin.Provider) -> None:
        super().__init__(pool)
        self.max_size = provider.max_size
        self._tables = provider.bind(pool)
        self._small = Allowance(pool)
        self._rule = provider.rule()
        if self._rule is None:
            self.mismatch = (
                f"The provider {provider.kind!r} names no rule for its table, so plurality is served."
            )
        self._independent = np.ones(1), 1.0 - pool.accuracy[np.newaxis]

    def rule(self, members: Members) -> plugin.Rule:
        return self._rule or plugin.Vote()

    def miss(self, size: int) -> Floats:
        return self._tables.miss(size)

    def scenarios(self, size: int) -> tuple[Floats, Floats]:
        return self._independent

    def error(self, members: Members) -> float:
        # A fixed order makes the rounding independent of the pool's order.
        ordered = np.asarray(members, dtype=np.intp)
        ordered = ordered[np.argsort(self.pool.accuracy[ordered])]
        return float(self.errors_with(ordered[:-1], ordered[-1:])[0])

    def errors_with(self, base: Members, candidates: Ints) -> Floats:

        chosen = np.asarray(base, dtype=np.intp)
        miss = self.miss(len(chosen) + 1)
        errors = np.zeros(len(candidates))
        weights, wrong = self.scenarios(len(chosen) + 1)
        if self._small.spend():
            tail = np.tile(miss, (len(weights), 1))
            for fails in wrong[:, chosen].T[:, :, np.newaxis]:
                tail = fails * tail[:, :-1] + (1 - fails) * tail[:, 1:]
            fails = wrong[:, candidates]
            errors = np.minimum(weights @ (fails * tail[:, :1] + (1 - fails) * tail[:, 1:]), 1)
            least = float(errors.min(initial=1))
        else:
            from votesack_plugins.objectives._counting_kernel import errors_with

            least = errors_with(
                miss, weights, wrong, chosen, np.asarray(candidates, np.intp), miss.copy(), errors
            )
        if least < _UNDERFLOW:
            certain = self.pool.accuracy == 1
            surely_right = certain[chosen].sum() + certain[candidates]
            errors[(errors < _UNDERFLOW) & (miss[surely_right] > 0)] = _UNDERFLOW
        return errors

    def score_all(self, search: plugin.Search) -> Iterator[float] | None:
        if len(self.scenarios(1)[0]) > 1:
            return None
        from votesack_plugins.objectives._counting_walk import walk_all

        return walk_all(search, self)

    def bound(self, chosen: Members, candidates: Ints, seats: int) -> float:
        """At every size, nothing beats the most accurate candidates."""
        if len(chosen) + seats > _LARGEST_BOUNDED:
            return 0.0
        strongest = candidates[np.argsort(-self.pool.accuracy[candidates])[:seats]]
        return min(self.error([*chosen, *strongest[: last + 1]]) for last in range(len(strongest)))
