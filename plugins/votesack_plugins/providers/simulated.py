"""p(n,k) by sampling: simulated votes, the voting paper's first way to get it, or random recorded ones."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.providers.closed_form import Classes

Trials = Annotated[int, Field(ge=1, le=10_000_000)]
_Length = Annotated[float, Field(ge=1e-50, le=1e50)]

_TRIALS_PER_STREAM = 1000


class Simulation(plugin.Provider):
    """Wrong votes arrive one by one, and the largest group among them is watched.

    One run serves every n and k, since k right votes face the first n − k wrong ones. It also makes each
    table non-decreasing by construction: one more right vote faces a subset of the same wrong ones.
    """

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


class Simulated(Simulation):
    """Plurality with ties split, simulated. Unlike the closed form, wrong classes may be unequally likely."""

    kind: Literal["simulated"] = "simulated"
    classes: Classes
    """All classes, the right one included."""
    trials: Trials = 100_000
    wrong_chances: tuple[Annotated[float, Field(ge=0, le=1e100)], ...] | None = None
    """How likely a wrong vote picks each of the classes − 1 wrong classes, in any scale. Equal by default."""

    @model_validator(mode="after")
    def _has_a_chance_for_each_wrong_class(self) -> Self:
        chances = self.wrong_chances
        if chances is not None and (len(chances) != self.classes - 1 or not any(chances)):
            raise ValueError(
                f"wrong_chances needs {self.classes - 1} numbers, one per wrong class, not all 0"
            )
        return self

    def rule(self) -> plugin.Rule:
        return plugin.Vote()

    def _groups(self, rng: np.random.Generator, votes: int, trials: int) -> Iterator[tuple[Ints, Ints]]:
        from votesack_plugins.providers.kernels import leading_labels

        if self.wrong_chances is None:
            labels = (rng.random((votes, trials)) * (self.classes - 1)).astype(np.intp)
        else:
            chances = np.divide(self.wrong_chances, sum(self.wrong_chances))
            labels = rng.choice(self.classes - 1, (votes, trials), p=chances)
        sizes, counts = np.empty((2, trials, votes), dtype=np.intp)
        leading_labels(labels, np.zeros(self.classes, dtype=np.intp), sizes, counts)
        yield sizes, counts


class SimulatedSpatial(Simulation):
    """The k right votes form one group, and the others fall uniformly in a rectangle, apart from it.

    Wrong votes that fit one closed disc, placed anywhere, vote together. The largest group wins, and ties
    among distinct groups are split.
    """

    kind: Literal["spatial"] = "spatial"
    diameter: _Length
    width: _Length = 1.0
    height: _Length = 1.0
    trials: Trials = 20_000

    # A trial can take n³ steps.
    max_size: ClassVar[int] = 256

    def rule(self) -> plugin.Rule:
        return plugin.Disc(diameter=self.diameter)

    def _groups(self, rng: np.random.Generator, votes: int, trials: int) -> Iterator[tuple[Ints, Ints]]:
        from votesack_plugins.providers.kernels import growing_groups

        in_radii = np.array([self.width, self.height]) / (self.diameter / 2)
        points = (rng.random((votes, trials, 2)) * in_radii).transpose(1, 0, 2).copy()
        tags = np.random.default_rng(0).integers(2**63, size=votes)
        step = max(1, 100_000_000 // votes**3)
        for start in range(0, trials, step):
            batch = points[start : start + step]
            sizes, counts = np.zeros((2, len(batch), votes), dtype=np.intp)
            growing_groups(batch, tags, sizes, counts)
            yield sizes, counts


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
