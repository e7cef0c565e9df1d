"""Iterated local search: descend to a local optimum, kick the best ensemble, and descend again."""

import math
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.selectors.greedy import Shortlist, best_prefix, budget_share, own_merit, without

_MOST_CANDIDATES = 2000
_MOST_LEAVERS = 64
# For chains of two and of three swaps: how many promising swaps are combined.
_CHAINS = ((2, 160), (3, 32))
_CHAINS_TRIED = 3
_SIZES_DESCENDED = 2
_SIZES_WITHOUT_GAIN = 12

Move = tuple[float, list[int]]
"""An error, and the ensemble that has it."""


class LocalSearch(plugin.Selector):
    """An anytime search for any objective, with add, drop, swap and two-for-one moves, and restarts."""

    kind: Literal["local-search"] = "local-search"
    patience: Annotated[int, Field(ge=0)] = 60
    """Stop after this many restarts in a row without a better ensemble."""

    def run(self, search: plugin.Search) -> plugin.Stop:
        for _ in self.steps(search):
            pass
        return plugin.Stop("stalled")

    def steps(self, search: plugin.Search) -> Iterator[float]:
        """The search, pausing after each move. It yields −∞, like a proof that knows no bound."""
        search.consider(search.best_single.members)
        moves = _Moves(search)

        def descend(members: list[int] | None) -> Iterator[float]:
            while members:
                yield -math.inf
                members = moves.improved(members)

        for start in _starts(search):
            yield from descend(start)
        stale = 0
        while stale < self.patience:
            before = search.best
            yield from descend(moves.kicked(moves.best_members()))
            stale = stale + 1 if search.best is before else 0


class _Swaps(NamedTuple):
    """Swaps of one member for one outsider, affordable or not."""

    leaving: Ints
    joining: Ints
    errors: Floats
    losses: Floats
    """The change in error, on a log scale where possible, since there swaps add up best."""
    extra_costs: Floats

    def applied(self, members: list[int], which: list[int]) -> list[int]:
        return [*without(members, *self.leaving[which].tolist()), *self.joining[which].tolist()]

    def fitting(self, room: Floats) -> Ints:
        return np.flatnonzero((self.extra_costs <= room).all(axis=1))


class _Moves(Shortlist):
    """The neighbourhoods of an ensemble. All of them are built from batches of "base plus one" scores."""

    def __init__(self, search: plugin.Search) -> None:
        super().__init__(search, _MOST_CANDIDATES)
        self._rng = search.rng
        self._explored: set[frozenset[int]] = set()

    def improved(self, members: list[int]) -> list[int] | None:
        """A better affordable neighbour; None at a local optimum, or on a path that was walked before."""
        if frozenset(members) in self._explored:
            return None
        self._explored.add(frozenset(members))
        error = self.search.consider(members)
        swaps = self._swaps(members, error)
        for neighbours in (self._simple, self._chained, self._uneven):
            best_error, best = min(neighbours(members, swaps), default=(error, members))
            if best_error < error - abs(error) * 1e-12:
                return best
        return None

    def kicked(self, members: list[int]) -> list[int]:
        """A random affordable ensemble nearby. Sizes also change by two, since a majority likes them odd."""
        self.resample()
        size = np.clip(len(members) + self._rng.choice([-2, -1, 0, 1, 2, 2, -4, 4]), 1, self.budget.max_size)
        staying = max(0, min(len(members), size) - self._rng.integers(0, 4))
        members = [int(member) for member in self._rng.permutation(members)[:staying]]
        outsiders = self.outsiders(members)
        # A newcomer that costs far more than a seat's share would take many swaps to undo.
        modest = outsiders[self.price[outsiders] <= 3 * np.mean(self.price[members or outsiders])]
        outsiders = modest if len(modest) > size - staying and self._rng.random() < 0.7 else outsiders
        members += self._rng.permutation(outsiders)[: size - staying].tolist()
        while not self.budget.fits(members):
            members = self._cheapened(members)
        return members

    def _simple(self, members: list[int], swaps: _Swaps) -> Iterator[Move]:
        """Add, drop or swap one."""
        yield from self._best_addition(members)
        if len(members) > 1:
            for leaver in self._leavers(members):
                rest = without(members, leaver)
                yield self.search.consider(rest), rest
        affordable = swaps.fitting(self.budget.room(members))
        if affordable.size:
            best = affordable[swaps.errors[affordable].argmin()]
            yield float(swaps.errors[best]), swaps.applied(members, [best])

    def _chained(self, members: list[int], swaps: _Swaps) -> Iterator[Move]:
        """Several swaps at once, where one saves what another spends. Their losses are taken to add up."""
        extra = self.price[swaps.joining] - self.price[swaps.leaving]
        upgrades, savings = (extra > 0) & (swaps.losses < 0), extra < 0
        if not upgrades.any() or not savings.any():
            return
        # The going rate: what a unit of budget gains at best, and what saving one loses at least.
        with np.errstate(over="ignore"):
            gain = (swaps.losses[upgrades] / -extra[upgrades]).max()
            loss = (swaps.losses[savings] / -extra[savings]).min()
            net = swaps.losses + min((gain + max(loss, 0)) / 2, 1e100) * extra
        room = self.budget.room(members)
        for length, most in _CHAINS:
            picks = np.argpartition(net, most)[:most] if len(net) > most else np.arange(len(net))
            chains = _disjoint_chains(swaps.leaving[picks], swaps.joining[picks], length)
            losses = swaps.losses[picks][chains].sum(axis=1)
            chains, losses = chains[losses < 0], losses[losses < 0]
            fitting = (swaps.extra_costs[picks][chains].sum(axis=1) <= room).all(axis=1)
            for chain in chains[fitting][np.argsort(losses[fitting])[:_CHAINS_TRIED]]:
                changed = swaps.applied(members, picks[chain].tolist())
                yield self.search.consider(changed), changed

    def _uneven(self, members: list[int], swaps: _Swaps) -> Iterator[Move]:
        """Two for one, one for two, and two more; a few of each."""
        for _ in range(min(len(members) - 1, 6)):
            yield from self._best_addition(without(members, *self._rng.choice(members, 2, replace=False)))
        cheaper = swaps.fitting(self.budget.room(members))
        for swap in cheaper[np.argsort(swaps.errors[cheaper])[:3]]:
            yield from self._best_addition(swaps.applied(members, [swap]))
        for _, larger in self._best_addition(members):
            yield from self._best_addition(larger)

    def _cheapened(self, members: list[int]) -> list[int]:
        """Swaps that lose least for what they save of the overspending; with none left, a drop."""
        swaps = self._swaps(members, self.search.consider(members))
        scale = 1 / np.maximum(self.budget.ceilings, 1e-300)
        unused, changed = np.ones(len(swaps.errors), dtype=bool), members
        while not self.budget.fits(changed):
            debt = -self.budget.room(changed)
            saved = (np.maximum(debt, 0) - np.maximum(debt + swaps.extra_costs, 0)) @ scale
            useful = np.flatnonzero(unused & (saved > 1e-12))
            if not useful.size:
                break
            best = useful[(swaps.losses[useful] / saved[useful]).argmin()]
            changed = swaps.applied(changed, [best])
            unused &= (swaps.leaving != swaps.leaving[best]) & (swaps.joining != swaps.joining[best])
        return without(members, max(members, key=self.price.__getitem__)) if changed is members else changed

    def _swaps(self, members: list[int], error: float) -> _Swaps:
        leavers, outsiders = self._leavers(members), self.outsiders(members)
        rows = [self.search.consider_each(without(members, leaver), outsiders) for leaver in leavers]
        errors = np.concatenate(rows)
        positive = error > 0 and (errors > 0).all()
        losses = np.log(errors) - np.log(error) if positive else errors - error
        leaving, joining = np.repeat(leavers, len(outsiders)), np.tile(outsiders, len(leavers))
        costs = self.budget.costs
        extra_costs = costs[outsiders] - costs[leavers, np.newaxis]
        return _Swaps(leaving, joining, errors, losses, extra_costs.reshape(len(errors), costs.shape[1]))

    def _best_addition(self, base: list[int]) -> Iterator[Move]:
        joiners = self.budget.additions(base, self.outsiders(base))
        if joiners.size:
            errors = self.search.consider_each(base, joiners)
            yield float(errors.min()), [*base, int(joiners[errors.argmin()])]

    def _leavers(self, members: list[int]) -> list[int]:
        if len(members) <= _MOST_LEAVERS:
            return members
        return [int(member) for member in self._rng.choice(members, _MOST_LEAVERS, replace=False)]


def _disjoint_chains(leaving: Ints, joining: Ints, length: int) -> Ints:
    """Every set of two or three swaps that share no member."""
    apart = np.triu((leaving[:, np.newaxis] != leaving) & (joining[:, np.newaxis] != joining))
    return np.argwhere(apart if length == 2 else apart[:, :, np.newaxis] & apart[:, np.newaxis] & apart)


def _starts(search: plugin.Search) -> list[list[int]]:
    """The best few of a knapsack's answers by size, since moves change size slowly; and the greedy one."""
    merit = own_merit(search)
    # For a majority, the log of the error is close to a sum of the members' log odds.
    values = np.log((merit + 1e-3) / (1 - merit + 1e-3)) if search.pool.has_accuracy else merit
    price = budget_share(search)[search.budget.affordable]
    scored: list[tuple[float, list[int]]] = []
    size = 1
    while size <= search.budget.max_size:
        if members := _most_valuable(search.budget, values, price, size):
            scored.append((search.consider(members), members))
            if len(scored) - scored.index(min(scored)) > _SIZES_WITHOUT_GAIN:
                break
        # Steps stay odd, so that both parities are tried.
        size += size // 16 * 2 + 1
    return [*(members for _, members in sorted(scored)[:_SIZES_DESCENDED]), best_prefix(search, "gain", 2)]


def _most_valuable(budget: plugin.Budget, values: Floats, price: Floats, size: int) -> list[int]:
    """The best by value less a rate times price, at the lowest rate that makes them affordable."""

    def best_at(log_rate: float) -> Ints:
        return np.asarray(budget.affordable[np.argpartition(2**log_rate * price - values, size - 1)[:size]])

    low, high = -20.0, 40.0
    if not budget.fits(best_at(high)):
        return []
    for _ in range(14):
        middle = (low + high) / 2
        low, high = (low, middle) if budget.fits(best_at(middle)) else (middle, high)
    return [int(member) for member in best_at(high)]
