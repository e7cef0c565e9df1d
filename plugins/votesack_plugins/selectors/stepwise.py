"""Forward selection with exchanges. It asks for few scores, so it suits objectives that fit a model."""

import math
from operator import le, sub
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.selectors._members import Shortlist, budget_share, ranked

_MOST_CANDIDATES = 240
# Past this size one member makes little difference, and moving one at a time would take all the time.
_LARGE = 24
# Once the first few members are in, only so many of the candidates that then look best stay on the list.
_SETTLED, _KEPT_CANDIDATES = 2, 40
# Gains overlap, so a second joiner is credited with this share of what it would add alone.
_OVERLAP = 0.6
# Gain per cost to this power. Plain gain per cost buys cheap members early, whom later ones make needless.
_THRIFT = 0.7
_PRUNED_SIZES = range(7, 65)


class Stepwise(plugin.Selector):
    """Adds members by gain and by gain for their cost, or drops them from all; then exchanges members."""

    kind: Literal["stepwise"] = "stepwise"
    width: Annotated[int, Field(ge=1)] = 2
    """How many of the candidates that look best are scored at each step."""

    survives_fork: ClassVar[bool] = True

    def run(self, search: plugin.Search) -> plugin.Stop:
        search.consider(search.best_single.members)
        steps = _Steps(search, self.width)
        if steps.all_can_join:
            steps.pruned()
        else:
            steps.grown([], per_cost=False)
        if steps.prices_matter:
            steps.grown([], per_cost=True)
        while steps.exchanged():
            pass
        return plugin.Stop("stalled")


class _Steps:
    def __init__(self, search: plugin.Search, width: int) -> None:
        self._search, self._budget, self._width = search, search.budget, width
        self._screens = search.scorer.offered(plugin.Screening) is not None
        self._candidates = Shortlist(search, _MOST_CANDIDATES).draw()
        price = budget_share(search)
        self._price = np.maximum(price, 1e-9 * max(price[self._candidates].max(), 1e-9))
        everyone = search.budget.affordable
        self.prices_matter = np.ptp(price[everyone]) > 0 and not search.budget.fits(everyone)
        self.all_can_join = self._screens and len(everyone) in _PRUNED_SIZES and search.budget.fits(everyone)

    def pruned(self) -> None:
        """Start from everyone and drop those who are not missed: far fewer steps, when most of them help."""
        members = self._candidates.tolist()
        error = self._search.consider(members)
        while len(members) > 2:
            losses, prices = self._without_each(members) - error, self._price[members]
            # Of two that stand in for each other, the dearer leaves first.
            order = [
                members[place] for place in np.lexsort((-prices, (losses / (abs(error) + 1e-300)).round(5)))
            ]
            leavers = min(int(np.count_nonzero(losses < 0)), len(members) // 3)
            while leavers and (smaller := self._search.consider(order[leavers:])) >= error:
                leavers //= 2
            if not leavers:
                self._cheaper_parts([members[place] for place in np.argsort(-losses / prices, kind="stable")])
                break
            members, error = sorted(order[leavers:]), smaller
        self.grown(self._best(), per_cost=False)

    def _cheaper_parts(self, by_worth: list[int]) -> None:
        """Growing passes through cheap ensembles, one of which may do as well. This makes up for those."""
        spent = np.cumsum(self._price[by_worth])
        for share in (0.25, 0.5):
            if size := np.count_nonzero(spent <= share * spent[-1]):
                self._search.consider(by_worth[:size])

    def _without_each(self, members: list[int]) -> Floats:
        return np.array([self._guesses(rest[1:], np.array(rest[:1]))[0] for rest in _rests(members)])

    def grown(self, members: list[int], *, per_cost: bool, barred: int | None = None) -> None:
        """Add members while one helps. The search keeps the best ensemble on the way."""
        error = self._search.consider(members) if members else math.nan
        while (joiners := self._budget.additions(members, self._outsiders([*members, barred]))).size:
            if len(members) >= _LARGE:
                self._grown_in_batches(members, per_cost=per_cost)
                return
            guesses = self._guesses(members, joiners)
            price = self._price[joiners] ** (_THRIFT if per_cost else 0)
            # The first member's gain is over the worst single one, since nobody has no score.
            start = error if members else guesses.max() + 1e-9
            hopefuls = np.argsort((guesses - start) / price, kind="stable")[: self._width]
            errors: dict[int, float] = {}
            for place in hopefuls.tolist():
                # A dear score is worth asking for only if its guess would win.
                rates = ((found - start) / price[other] for other, found in errors.items())
                if not (self._screens and errors) or (guesses[place] - start) / price[place] < min(rates):
                    errors[place] = self._search.consider([*members, joiners[place]])
            best = min(errors, key=lambda place: (errors[place] - start) / price[place])
            if members and errors[best] >= error:
                return
            if self._screens and len(members) == _SETTLED and len(self._candidates) > 3 * _KEPT_CANDIDATES:
                self._narrow(members, joiners, guesses - error)
            members, error = [*members, int(joiners[best])], errors[best]

    def _narrow(self, members: list[int], joiners: Ints, changes: Floats) -> None:
        best = [
            joiners[np.argsort(key, kind="stable")[:_KEPT_CANDIDATES]]
            for key in (changes, changes / self._price[joiners])
        ]
        unjudged = np.setdiff1d(self._candidates, joiners)
        strongest = ranked(self._search, "accuracy")
        self._candidates = np.unique(
            [*members, *best[0], *best[1], *strongest[np.isin(strongest, unjudged)][:_KEPT_CANDIDATES]]
        )

    def exchanged(self) -> bool:
        """One round of exchanges on the best ensemble. Returns whether any helped."""
        before = self._search.best
        if len(self._best()) > _LARGE:
            return False
        if self._screens and len(self._best()) > 2:
            return self._exchanged_by_guesses()
        for leaver in self._best():
            if leaver in (members := self._best()):
                self.grown([member for member in members if member != leaver], per_cost=False, barred=leaver)
        members = self._best()
        if (outsiders := self._outsiders([*members])).size:
            for place in np.argsort(self._guesses(members, outsiders), kind="stable")[: self._width]:
                self.grown(self._room_made_for(int(outsiders[place]), members), per_cost=True)
        return self._search.best is not before

    def _exchanged_by_guesses(self) -> bool:
        """Guess what each exchange would bring, and try only the few that promise a gain."""
        before, members = self._search.best, self._best()
        outsiders = self._outsiders([*members])
        if before is None or not outsiders.size:
            return False
        added = self._guesses(members, outsiders)
        rests = _rests(members)
        swapped = np.array([self._guesses(rest, outsiders) for rest in rests])
        moves, place_of = [], {member: place for place, member in enumerate(outsiders.tolist())}
        for rest, alone, guesses in zip(rests, self._without_each(members), swapped, strict=True):
            fitting = self._budget.additions(rest, outsiders[guesses < alone])
            changes = guesses[[place_of[member] for member in fitting.tolist()]] - alone
            for key in (changes, changes / self._price[fitting]):
                larger = self._filled(rest, fitting[np.argsort(key, kind="stable")[:8]].tolist())
                gains = sorted(guesses[place_of[member]] - alone for member in larger[len(rest) :])
                total = sum(gain * _OVERLAP ** min(place, 2) for place, gain in enumerate(gains))
                moves.append((alone + total, sorted(larger)))
        for place in np.argsort(added, kind="stable")[: 4 * self._width]:
            losses = swapped[:, place] - added[place]
            order = np.argsort(-losses / self._price[members], kind="stable")
            kept = self._filled([int(outsiders[place])], [members[other] for other in order])
            moves.append(
                (added[place] + losses[[member not in kept for member in members]].sum(), sorted(kept))
            )
        best_guess = {tuple(move): guess for guess, move in sorted(moves, reverse=True)}
        for move in sorted(best_guess, key=best_guess.__getitem__)[: 2 * self._width]:
            if best_guess[move] < before.error + abs(before.error) * 2e-3 and self._search.best is before:
                self._search.consider(move)
        if self._search.best is not before:
            self.grown(self._best(), per_cost=True)
        return self._search.best is not before

    def _grown_in_batches(self, members: list[int], *, per_cost: bool) -> None:
        """Add the members that look best, many at once, and fewer when that fails."""
        error, most = self._search.consider(members), len(members) // 2
        everyone = ranked(self._search, "ratio" if per_cost else "accuracy")
        while (joiners := self._budget.additions(members, everyone[~np.isin(everyone, members)])).size:
            joiners = joiners[: max(_MOST_CANDIDATES, 2 * len(members))]
            losses = (self._guesses(members, joiners) - error) / (self._price[joiners] if per_cost else 1)
            hopefuls = joiners[np.argsort(losses, kind="stable")[: max(1, np.count_nonzero(losses < 0))]]
            while True:
                larger = self._filled(members, hopefuls[:most].tolist())
                if (larger_error := self._search.consider(larger)) < error:
                    break
                if not (most := (len(larger) - len(members)) // 2):
                    return
            members, error, most = larger, larger_error, min(2 * most, len(larger) // 2)

    def _filled(self, members: list[int], joiners: list[int]) -> list[int]:
        members, room = list(members), self._budget.room(members).tolist()
        for joiner, costs in zip(joiners, self._budget.costs[joiners].tolist(), strict=True):
            if len(members) < self._budget.max_size and all(map(le, costs, room)):
                members.append(joiner)
                room = list(map(sub, room, costs))
        return members

    def _room_made_for(self, joiner: int, members: list[int]) -> list[int]:
        """The joiner, and the members that are missed most for their price, as far as they fit."""
        if self._budget.fits([*members, joiner]):
            return [*members, joiner]
        error = self._search.consider([*members, joiner])
        without = [
            self._search.consider([*(member for member in members if member != left), joiner])
            for left in members
        ]
        order = np.argsort((error - np.array(without)) / self._price[members], kind="stable")
        return self._filled([joiner], [members[place] for place in order])

    def _guesses(self, members: list[int], candidates: Ints) -> Floats:
        if screening := self._search.scorer.offered(plugin.Screening):
            return screening.guesses_with(members, candidates)
        return self._search.consider_each(members, candidates)

    def _outsiders(self, members: list[int | None]) -> Ints:
        inside = set(members)
        return self._candidates[[member not in inside for member in self._candidates.tolist()]]

    def _best(self) -> list[int]:
        assert self._search.best is not None
        return list(self._search.best.members)


def _rests(members: list[int]) -> list[list[int]]:
    return [members[:place] + members[place + 1 :] for place in range(len(members))]
