"""Forward selection with exchanges. It asks for few scores, so it suits objectives that fit a model.

Each step guesses the error of every move, and scores only those that look best. A scorer that offers
`Screening` makes the guesses; with any other, they are exact scores.
"""

from collections.abc import Iterator, Sequence
from operator import le, sub
from typing import Annotated, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import Field

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.selectors.greedy import Shortlist, budget_share, ranked

# MERGED What all the steps of one search share.

MOST_CANDIDATES = 240
"""Each one costs a pass over the examples at every step, and a larger pool's best are nearly always in."""
LARGE = 24
"""Past this size one member makes little difference, and moving one at a time would take all the time."""
# A free member counts as this part of the dearest one's price, so that gains can be divided by it.
_NEXT_TO_NOTHING = 1e-9


class Steps:
    def __init__(self, search: plugin.Search, width: int) -> None:
        self.search = search
        self.width = width
        self.screening = search.scorer.offered(plugin.Screening)
        shortlist = Shortlist(search, MOST_CANDIDATES).draw()
        share = budget_share(search)
        self.candidates = shortlist[np.lexsort((search.pool.name_rank[shortlist], share[shortlist]))]
        """Cheapest first, so that of two with the same guess, the cheaper is tried."""
        self.price: Floats = np.maximum(share, _NEXT_TO_NOTHING * (share[self.candidates].max() or 1))
        """By member: its share of the budget, or without one its cost. Always above 0."""

    def best_members(self) -> list[int]:
        assert self.search.best is not None
        return list(self.search.best.members)

    def outsiders(self, members: list[int]) -> Ints:
        inside = set(members)
        return self.candidates[[candidate not in inside for candidate in self.candidates.tolist()]]

    def guesses_with(self, members: list[int], joiners: Ints) -> Floats:
        """The error with each one of the joiners."""
        if self.screening:
            return self.screening.guesses_with(members, joiners)
        return self.search.consider_each(members, joiners)

    def guesses_without(self, members: list[int]) -> Floats:
        """The error without each one of the members, of which there are two or more."""
        # Guesses are for a base plus one, so the rest is split into its first member and the others.
        return np.array(
            [self.guesses_with(rest[1:], np.array(rest[:1]))[0] for rest in without_each(members)]
        )

    def filled(self, members: list[int], joiners: list[int]) -> list[int]:
        """The members, and then each joiner in turn that still fits."""
        budget = self.search.budget
        members = list(members)
        room = budget.room(members).tolist()
        for joiner, costs in zip(joiners, budget.costs[joiners].tolist(), strict=True):
            if len(members) < budget.max_size and all(map(le, costs, room)):
                members.append(joiner)
                room = list(map(sub, room, costs))
        return members


def without_each(members: list[int]) -> list[list[int]]:
    return [members[:place] + members[place + 1 :] for place in range(len(members))]


# MERGED Exchanges on the best ensemble: one member for several outsiders, or several members for one.
#
# A move's error is guessed as if the members' gains and losses added up. Only the few best are scored.

# For each unit of `width`: the moves that are scored, and the outsiders that are tried in each kind of move.
_MOVES_SCORED, _OUTSIDERS_TRIED = 2, 4


class _Move(NamedTuple):
    guess: float
    members: tuple[int, ...]


def exchanged(steps: Steps) -> bool:
    """Whether a round of exchanges found a better ensemble."""
    search = steps.search
    before = search.best
    members = steps.best_members()
    outsiders = steps.outsiders(members)
    if before is None or not outsiders.size or not 2 <= len(members) <= LARGE:
        return False
    added = steps.guesses_with(members, outsiders)
    # Members × outsiders: the error with the one in place of the other.
    swapped = np.array([steps.guesses_with(rest, outsiders) for rest in without_each(members)])
    moves = [
        *_one_leaves(steps, members, outsiders, swapped),
        *_one_joins(steps, members, outsiders, added, swapped),
    ]
    promising = dict.fromkeys(
        move.members for move in sorted(moves, key=lambda move: move.guess) if move.guess < before.error
    )
    for ensemble in list(promising)[: _MOVES_SCORED * steps.width]:
        if search.best is before:
            search.consider(ensemble)
    return search.best is not before


def _one_leaves(steps: Steps, members: list[int], outsiders: Ints, swapped: Floats) -> Iterator[_Move]:
    """The outsiders that gain most fill its room."""
    for rest, error, guesses in zip(
        without_each(members), steps.guesses_without(members), swapped, strict=True
    ):
        gains = dict(zip(outsiders.tolist(), (error - guesses).tolist(), strict=True))
        fitting = steps.search.budget.additions(rest, outsiders[guesses < error]).tolist()
        best_first = sorted(fitting, key=gains.__getitem__, reverse=True)
        larger = steps.filled(rest, best_first[: _OUTSIDERS_TRIED * steps.width])
        yield _Move(error - sum(gains[joiner] for joiner in larger[len(rest) :]), tuple(sorted(larger)))


def _one_joins(
    steps: Steps, members: list[int], outsiders: Ints, added: Floats, swapped: Floats
) -> Iterator[_Move]:
    """The members that are missed least for their price make room for it."""
    for place in np.argsort(added, kind="stable")[: _OUTSIDERS_TRIED * steps.width]:
        harms = swapped[:, place] - added[place]
        most_missed = [members[other] for other in np.argsort(-harms / steps.price[members], kind="stable")]
        kept = steps.filled([int(outsiders[place])], most_missed)
        lost = harms[[member not in kept for member in members]].sum()
        yield _Move(added[place] + lost, tuple(sorted(kept)))


# MERGED Forward selection: add the member that gains most, or most for its price, while one helps.

# Gains are divided by the price to this power. With 1, cheap members join early and later ones make them
# needless, which lost 0.05 points on generated pools.
_PRICE_POWER = 0.7
# Beside so many members, gains tell who is worth a further look. Of many candidates, so many then stay by
# gain, and so many by gain for their price. Among 300 members that saves a tenth of the time.
_TELLING_SIZE, _KEPT = 2, 40


def grow(steps: Steps, members: list[int], *, per_price: bool, barred: Sequence[int] = ()) -> None:
    """The search keeps the best ensemble on the way."""
    search = steps.search
    power = _PRICE_POWER if per_price else 0
    error = search.consider(members) if members else None
    while (joiners := search.budget.additions(members, steps.outsiders([*members, *barred]))).size:
        if error is not None and len(members) >= LARGE:
            _grow_in_batches(steps, members, error, per_price=per_price)
            return
        guesses = steps.guesses_with(members, joiners)
        prices = steps.price[joiners] ** power
        if steps.screening and error is not None and len(members) == _TELLING_SIZE:
            _narrow(steps, joiners, error - guesses)
        # No members have no score, so the first one's gain is over the worst single member.
        before = guesses.max() if error is None else error
        guessed_rates = (before - guesses) / prices

        errors: dict[int, float] = {}
        best, best_rate = 0, -np.inf
        for place in np.argsort(-guessed_rates, kind="stable")[: steps.width].tolist():
            # A score is dear, and worth asking for only if its guess would win.
            if guessed_rates[place] > best_rate:
                errors[place] = search.consider([*members, joiners[place]])
                if (rate := (before - errors[place]) / prices[place]) > best_rate:
                    best, best_rate = place, rate
        if error is not None and best_rate <= 0:
            return
        members = [*members, int(joiners[best])]
        error = errors[best]


def _narrow(steps: Steps, joiners: Ints, gains: Floats) -> None:
    """Candidates that could not join here were not judged, and stay."""
    if len(joiners) > 3 * _KEPT:
        best = [
            joiners[np.argsort(-key, kind="stable")[:_KEPT]] for key in (gains, gains / steps.price[joiners])
        ]
        steps.candidates = steps.candidates[~np.isin(steps.candidates, np.setdiff1d(joiners, best))]


def _grow_in_batches(steps: Steps, members: list[int], error: float, *, per_price: bool) -> None:
    """Add the members that look best, up to half as many again at once, and fewer when that fails."""
    search = steps.search
    everyone = ranked(search, "ratio" if per_price else "accuracy")
    power = _PRICE_POWER if per_price else 0
    batch = len(members) // 2
    while (joiners := search.budget.additions(members, everyone[~np.isin(everyone, members)])).size:
        joiners = joiners[: max(MOST_CANDIDATES, 2 * len(members))]
        rates = (error - steps.guesses_with(members, joiners)) / steps.price[joiners] ** power
        promising = joiners[np.argsort(-rates, kind="stable")[: max(1, np.count_nonzero(rates > 0))]]
        while True:
            larger = steps.filled(members, promising[:batch].tolist())
            if (larger_error := search.consider(larger)) < error:
                break
            if not (batch := (len(larger) - len(members)) // 2):
                return
        members = larger
        error = larger_error
        batch = min(2 * batch, len(members) // 2)


# MERGED Backward elimination: start from everyone, and drop those who are not missed.

# Members may stand in for each other, so at most this share of them leaves at once.
_MOST_LEAVING = 1 / 3
# Harms that agree to this many decimals of the error are equal, since guesses have their rounding.
_DECIMALS = 5
# Growing passes through cheap ensembles, and the result points one out if it does about as well. To make up
# for those, the members that are worth most are scored at these shares of the price.
_CHEAPER_SHARES = (0.25, 0.5)


def prune(steps: Steps) -> None:
    members = steps.candidates.tolist()
    error = steps.search.consider(members)
    while len(members) > 2:
        # By member: how much the error would rise without it.
        harms = steps.guesses_without(members) - error
        # Of two that stand in for each other, the dearer leaves first.
        order = np.lexsort((-steps.price[members], (harms / (abs(error) or 1)).round(_DECIMALS)))
        least_missed = [members[place] for place in order]
        leavers = min(int(np.count_nonzero(harms < 0)), int(_MOST_LEAVING * len(members)))
        while leavers and (smaller_error := steps.search.consider(least_missed[leavers:])) >= error:
            leavers //= 2
        if not leavers:
            _consider_cheaper_parts(steps, members, harms)
            return
        members = sorted(least_missed[leavers:])
        error = smaller_error


def _consider_cheaper_parts(steps: Steps, members: list[int], harms: Floats) -> None:
    by_worth = [members[place] for place in np.argsort(-harms / steps.price[members], kind="stable")]
    spent = np.cumsum(steps.price[by_worth])
    for share in _CHEAPER_SHARES:
        if size := np.count_nonzero(spent <= share * spent[-1]):
            steps.search.consider(by_worth[:size])


# Where so many members all fit the budget, dropping a few takes far fewer steps than adding most.
# Fewer are quick to add, and more would make the first fit too slow.
_PRUNED_SIZES = range(7, 65)


class Stepwise(plugin.Selector):
    """Adds members by gain and by gain for their cost, or drops them from all; then exchanges members."""

    kind: Literal["stepwise"] = "stepwise"
    width: Annotated[int, Field(ge=1)] = 2
    """How many of the candidates that look best are scored at each step."""

    survives_fork: ClassVar[bool] = True

    def run(self, search: plugin.Search) -> plugin.Stop:
        search.consider(search.best_single.members)
        steps = Steps(search, self.width)
        everyone = search.budget.affordable
        all_fit = search.budget.fits(everyone)
        if all_fit and steps.screening and len(everyone) in _PRUNED_SIZES:
            prune(steps)
            grow(steps, steps.best_members(), per_price=False)
        else:
            grow(steps, [], per_price=False)
        if not all_fit and np.ptp(steps.price[everyone]) > 0:
            grow(steps, [], per_price=True)
        if not all_fit and len(alone := steps.best_members()) == 1:
            # It may leave no room for others, who together would do better.
            grow(steps, [], per_price=True, barred=alone)
        while exchanged(steps):
            grow(steps, steps.best_members(), per_price=True)
        return plugin.Stop("stalled")
