"""What the simulated providers share: wrong votes arrive one by one, and the largest group is watched.

One run serves every n and k, since k right votes face the first n − k wrong ones. It also makes each table
non-decreasing by construction: one more right vote faces a subset of the same wrong ones.
"""

from abc import abstractmethod
from collections.abc import Iterator
from functools import lru_cache
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from votesack import plugin
from votesack.plugin import Floats, Ints

MOST_TRIALS = 10_000_000
Trials = Annotated[int, Field(ge=1, le=MOST_TRIALS)]

_TRIALS_PER_STREAM = 1000


class Simulation(plugin.Provider):
    trials: Trials
    seed: Annotated[int, Field(ge=0)] = 0

    @abstractmethod
    def _groups(self, rng: np.random.Generator, votes: int, trials: int) -> Iterator[tuple[Ints, Ints]]:
        """Batches of trials × votes arrays: the largest group's size after each vote, and how many have it.

        The first votes must not depend on how many follow.
        """

    def table(self, n: int) -> Floats:
        return np.asarray(self._credit(n)[0])

    def miss(self, n: int) -> Floats:
        return np.asarray(self._credit(n)[1])

    def standard_error(self, n: int) -> Floats:
        won, _, squares = self._credit(n)
        return np.asarray(np.sqrt(np.maximum(0, squares - won**2) / self.trials))

    def _credit(self, n: int) -> Floats:
        """For each k, the means of the share won, the share lost, and the square of the share won."""
        sizes, shares, squares = self._tallies(max(16, 1 << (n - 1).bit_length()))
        credit = np.zeros((3, n + 1))
        credit[1, 0] = self.trials
        for k in range(1, n + 1):
            smaller, larger = sizes[n - k, :k].sum(), sizes[n - k, k + 1 :].sum()
            tied, won = sizes[n - k, k], shares[n - k, k]
            credit[:, k] = smaller + won, larger + (tied - won), smaller + squares[n - k, k]
        return credit / self.trials

    @lru_cache(maxsize=32)  # noqa: B019  Providers are small, frozen values.
    def _tallies(self: Self, votes: int) -> Floats:
        """By wrong votes and largest group: the trials, and the sums of a tie's share and its square."""
        tallies = np.zeros((3, votes + 1, votes + 1))
        tallies[0, 0, 0] = self.trials
        for start in range(0, self.trials, _TRIALS_PER_STREAM):
            rng = np.random.default_rng([self.seed, start])
            for sizes, counts in self._groups(rng, votes, min(_TRIALS_PER_STREAM, self.trials - start)):
                cells = (np.arange(1, votes + 1) * (votes + 1) + sizes).ravel()
                share = 1 / (counts.ravel() + 1)
                for power, tally in enumerate(tallies):
                    np.add.at(tally.reshape(-1), cells, share**power)
                plugin.checkpoint()
        return tallies
