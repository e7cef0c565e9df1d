"""Forward selection with exchanges. It asks for few scores, so it suits objectives that fit a model.

Each step guesses the error of every move, and scores only those that look best. A scorer that offers
`Screening` makes the guesses; with any other, they are exact scores.
"""

from collections.abc import Iterator, Sequence
from operator import itemgetter, le, sub
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.selectors.greedy import Shortlist, ranked, without

# Each candidate costs a pass over the examples at every step, and a larger pool's best are nearly always in.
_MOST_CANDIDATES = 240
# Past this size one member makes little difference, and moving one at a time would take all the time.
_LARGE = 24
# A free member counts as this part of the highest price, so that gains can be divided by it.
_NEXT_TO_NOTHING = 1e-9
# Gains are divided by the price to this power. With 1, cheap members join early and later ones make them
# needless, which lost 0.05 points on generated pools.
_PRICE_POWER = 0.7
# Beside so many members, gains tell who is worth a further look. Of many candidates, so many then stay by
# gain, and so many by gain for their price. Among 300 members that saves a tenth of the time.
_TELLING_SIZE, _KEPT = 2, 40
# Where so many members all fit the budget, dropping a few takes far fewer steps than adding most.
# Fewer are quick to add, and more would make the first fit too slow.
_PRUNED_SIZES = range(7, 65)
# In pruning, members may stand in for each other, so at most this share of them leaves at once.
_MOST_LEAVING = 1 / 3
# Harms that agree to this many decimals of the error are equal, since guesses have their rounding.
_DECIMALS = 5
# Growing passes through cheap ensembles, and the result points one out if it does about as well. To make up
# for those, the members that are worth most are scored at these shares of the price.
_CHEAPER_SHARES = (0.25, 0.5)
# For each unit of `width`: the exchanges that are scored, and the outsiders that are tried in each kind.
_MOVES_SCORED, _OUTSIDERS_TRIED = 2, 4

_Guess = tuple[float, tuple[int, ...]]
"""A guessed error, and its ensemble."""


class Stepwise(plugin.Selector):
    """Adds members by gain and by gain for their cost, or drops them from all; then exchanges members."""

    kind: Literal["stepwise"] = "stepwise"
    width: Annotated[int, Field(ge=1)] = 2
    """How many of the candidates that look best are scored at each step."""

    survives_fork: ClassVar[bool] = True

    def run(self, search: plugin.Search) -> plugin.Stop:
        search.consider(search.best_single.members)
        steps = _StepwiseSearch(search, self.width)
        everyone = search.budget.affordable
        all_fit = search.budget.fits(everyone)
        if all_fit and steps.screening and len(everyone) in _PRUNED_SIZES:
            steps.prune()
            steps.grow(steps.best_members(), per_price=False)
        else:
            steps.grow([], per_price=False)
        if not all_fit and np.ptp(steps.price[everyone]) > 0:
            steps.grow([], per_price=True)
        if not all_fit and len(alone := steps.best_members()) == 1:
            # It may leave no room for others, who together would do better.
            steps.grow([], per_price=True, barred=alone)
        while steps.exchange():
            steps.grow(steps.best_members(), per_price=True)
        return plugin.Stop("stalled")


class _StepwiseSearch(Shortlist):
    """The three kinds of step: grow, prune and exchange. The search keeps the best ensemble on the way."""

    def __init__(self, search: plugin.Search, width: int) -> None:
        super().__init__(search, _MOST_CANDIDATES)
        self.width = width
        self.screening = search.scorer.offered(plugin.Screening)
        # Cheapest first, so that of two with the same guess, the cheaper is tried.
        order = np.lexsort((search.pool.name_rank[self.candidates], self.price[self.candidates]))
        self.candidates = self.candidates[order]
        self.price = np.maximum(self.price, _NEXT_TO_NOTHING * (self.price[self.candidates].max() or 1))

    def grow(self, members: list[int], *, per_price: bool, barred: Sequence[int] = ()) -> None:
        """Forward selection: add the member that gains most, or most for its price, while one helps."""
        power = _PRICE_POWER if per_price else 0
        error = self.search.consider(members) if members else None
        while (joiners := self.budget.additions(members, self.outsiders([*members, *barred]))).size:
            if error is not None and len(members) >= _LARGE:
                self._grow_in_batches(members, error, power)
                return
            guesses = self.guesses_with(members, joiners)
            prices = self.price[joiners] ** power
            if self.screening and error is not None and len(members) == _TELLING_SIZE:
                self._narrow(joiners, error - guesses)
            # No members have no score, so the first one's gain is over the worst single member.
            before = guesses.max() if error is None else error
            guessed_rates = (before - guesses) / prices

            errors: dict[int, float] = {}
            best, best_rate = 0, -np.inf
            for place in _best_first(guessed_rates)[: self.width].tolist():
                # A score is expensive, and worth asking for only if its guess would win.
                if guessed_rates[place] > best_rate:
                    errors[place] = self.search.consider([*members, joiners[place]])
                    if (rate := (before - errors[place]) / prices[place]) > best_rate:
                        best, best_rate = place, rate
            if error is not None and best_rate <= 0:
                return
            members = [*members, int(joiners[best])]
            error = errors[best]

    def _narrow(self, joiners: Ints, gains: Floats) -> None:
        """Drop the joiners that gain little. Candidates that could not join were not judged, and stay."""
        if len(joiners) > 3 * _KEPT:
            best = [joiners[_best_first(key)[:_KEPT]] for key in (gains, gains / self.price[joiners])]
            self.candidates = self.candidates[~np.isin(self.candidates, np.setdiff1d(joiners, best))]

    def _grow_in_batches(self, members: list[int], error: float, power: float) -> None:
        """Add the members that look best, up to half as many again at once, and fewer when that fails."""
        everyone = ranked(self.search, "ratio" if power else "accuracy")
        batch = len(members) // 2
        while (joiners := self.budget.additions(members, everyone[~np.isin(everyone, members)])).size:
            joiners = joiners[: max(_MOST_CANDIDATES, 2 * len(members))]
            rates = (error - self.guesses_with(members, joiners)) / self.price[joiners] ** power
            promising = joiners[_best_first(rates)[: max(1, np.count_nonzero(rates > 0))]]
            while True:
                larger = self.filled(members, promising[:batch].tolist())
                if (larger_error := self.search.consider(larger)) < error:
                    break
                if not (batch := (len(larger) - len(members)) // 2):
                    return
            members = larger
            error = larger_error
            batch = min(2 * batch, len(members) // 2)

    def prune(self) -> None:
        """Backward elimination: start from everyone, and drop those who are not missed."""
        members = self.candidates.tolist()
        error = self.search.consider(members)
        while len(members) > 2:
            # By member: how much the error would rise without it.
            harms = self.guesses_without(members, self.candidates[:0])[:, 0] - error
            # Of two that stand in for each other, the more expensive leaves first.
            order = np.lexsort((-self.price[members], (harms / (abs(error) or 1)).round(_DECIMALS)))
            least_missed = [members[place] for place in order]
            leavers = min(int(np.count_nonzero(harms < 0)), int(_MOST_LEAVING * len(members)))
            while leavers and (smaller_error := self.search.consider(least_missed[leavers:])) >= error:
                leavers //= 2
            if not leavers:
                self._consider_cheaper_parts(members, harms)
                return
            members = sorted(least_missed[leavers:])
            error = smaller_error

    def _consider_cheaper_parts(self, members: list[int], harms: Floats) -> None:
        by_worth = [members[place] for place in _best_first(harms / self.price[members])]
        spent = np.cumsum(self.price[by_worth])
        for share in _CHEAPER_SHARES:
            if size := np.count_nonzero(spent <= share * spent[-1]):
                self.search.consider(by_worth[:size])

    def exchange(self) -> bool:
        """Try one member for several outsiders, and several for one. Return whether the best has improved.

        A move's error is guessed as if the members' gains and losses added up. Only the few best are scored.
        """
        before = self.search.best
        members = self.best_members()
        outsiders = self.outsiders(members)
        if before is None or not outsiders.size or not 2 <= len(members) <= _LARGE:
            return False
        added = self.guesses_with(members, outsiders)
        guesses = self.guesses_without(members, outsiders)
        moves = [
            *self._one_leaves(members, outsiders, guesses),
            *self._one_joins(members, outsiders, added, swapped=guesses[:, 1:]),
        ]
        moves.sort(key=itemgetter(0))
        promising = dict.fromkeys(ensemble for guess, ensemble in moves if guess < before.error)
        for ensemble in list(promising)[: _MOVES_SCORED * self.width]:
            if self.search.best is before:
                self.search.consider(ensemble)
        return self.search.best is not before

    def _one_leaves(self, members: list[int], outsiders: Ints, guesses: Floats) -> Iterator[_Guess]:
        """The moves in which one member leaves, and the outsiders that gain most fill its room."""
        for leaver, error, swapped in zip(members, guesses[:, 0], guesses[:, 1:], strict=True):
            rest = without(members, leaver)
            gains = dict(zip(outsiders.tolist(), (error - swapped).tolist(), strict=True))
            fitting = self.budget.additions(rest, outsiders[swapped < error]).tolist()
            best_first = sorted(fitting, key=gains.__getitem__, reverse=True)
            larger = self.filled(rest, best_first[: _OUTSIDERS_TRIED * self.width])
            yield error - sum(gains[joiner] for joiner in larger[len(rest) :]), tuple(sorted(larger))

    def _one_joins(
        self, members: list[int], outsiders: Ints, added: Floats, swapped: Floats
    ) -> Iterator[_Guess]:
        """The moves in which one outsider joins, and the members missed least for their price make room."""
        for place in _best_first(-added)[: _OUTSIDERS_TRIED * self.width]:
            harms = swapped[:, place] - added[place]
            most_missed = [members[other] for other in _best_first(harms / self.price[members])]
            kept = self.filled([int(outsiders[place])], most_missed)
            lost = harms[[member not in kept for member in members]].sum()
            yield added[place] + lost, tuple(sorted(kept))

    def guesses_with(self, members: list[int], joiners: Ints) -> Floats:
        """The error with each one of the joiners."""
        if self.screening:
            return self.screening.guesses_with(members, joiners)
        return self.search.consider_each(members, joiners)

    def guesses_without(self, members: list[int], joiners: Ints) -> Floats:
        """Members × (1 + joiners): the error without each member, and with each joiner in its place."""
        pruning = self.search.scorer.offered(plugin.Pruning)
        if pruning and (guesses := pruning.guesses_without(members, joiners)) is not None:
            return guesses
        rests = [without(members, leaver) for leaver in members]
        swapped = [self.guesses_with(rest, joiners) for rest in rests]
        # Guesses are for a base plus one, so the rest is split into its first member and the others.
        return np.hstack([[self.guesses_with(rest[1:], np.array(rest[:1])) for rest in rests], swapped])

    def filled(self, members: list[int], joiners: list[int]) -> list[int]:
        """The members, and then each joiner in turn that still fits."""
        members = list(members)
        room = self.budget.room(members).tolist()
        for joiner, costs in zip(joiners, self.budget.costs[joiners].tolist(), strict=True):
            if len(members) < self.budget.max_size and all(map(le, costs, room)):
                members.append(joiner)
                room = list(map(sub, room, costs))
        return members


def _best_first(merits: Floats) -> Ints:
    """Places by falling merit. Equals keep their order."""
    return np.argsort(-merits, kind="stable")
