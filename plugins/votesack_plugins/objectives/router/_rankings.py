"""The best router among any set of members within a mean cost, and the search for the best set.

    score = 1 − the mean forecast skill of those that it serves + a small penalty for each further member

Forecasts are shrunk already, so a set is not chosen for its luck on the recorded scores.
"""

import copy
import math
from collections.abc import Callable, Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from votesack import plugin
from votesack.plugin import Floats, Ints, Members
from votesack_plugins._memo import memoised
from votesack_plugins.forecasts._prices import price_within
from votesack_plugins.forecasts._routers import Routers
from votesack_plugins.forecasts._scores import StandardScores
from votesack_plugins.objectives._mean_budget import limit_for, too_dear, too_low
from votesack_plugins.objectives.cascade._examples import Examples
from votesack_plugins.rules._forecast import Foreseen
from votesack_plugins.rules._ranking import ask_in_turn

# In standard errors of a mean score: what each further member must earn.
_MEMBER_PENALTY = 0.03
# Dropping members one by one takes time in their cube.
_MOST_CANDIDATES = 32
# Sets are scored by falling bound, which is seldom loose. Without lots it can be, and so many then get a try.
_MOST_SCORED = 24
_MOSTLY_SPENT = 0.85
# Each takes up to 25 bytes for an example.
_MEMBERS_CACHED = 64

_Merit = Callable[[frozenset[int]], float]


class _Routed(NamedTuple):
    price: float
    skill: float
    cost: float
    """The higher of what was foretold and what was recorded."""


class _Columns(NamedTuple):
    """By example, for one member."""

    skill: Floats
    worth: Floats
    """The skill where it answers. The forecast also counts the calls that failed."""
    forecast_cost: Floats
    recorded_cost: Floats
    answers: NDArray[np.bool_]


class Rankings:
    def __init__(self, examples: Examples, foreseen: Foreseen, scores: StandardScores) -> None:
        """`foreseen` is for all the pool's examples, on which the budget must hold."""
        self.examples = examples
        pool = self._pool = examples.pool
        self._foreseen = foreseen
        self._lowest = scores.lowest
        self._shares = np.ones(pool.examples) if pool.weights is None else pool.weights
        self._shares = self._shares / self._shares.sum()
        self._routers = Routers(pool, foreseen.take(examples.rows), examples.counts)
        self._penalty = _MEMBER_PENALTY * 0.5 / math.sqrt(examples.counts.sum())
        self._budget = math.inf
        self._columns = memoised(self._columns_of, _MEMBERS_CACHED)
        self._routed: dict[frozenset[int], _Routed | None] = {}
        self._candidates: list[int] = []
        self._is_crowded = False
        """Whether the candidates do not fit the hard limits together, once `explore` has run."""

    def under(self, mean_budget: float) -> "Rankings":
        limited = copy.copy(self)
        limited._budget = limit_for(mean_budget)
        limited._routed = {}
        return limited

    def error(self, members: Members) -> float:
        if (routed := self._router(members)) is None:
            return too_dear(self._pool, members)
        return 1 - routed.skill + self._penalty * (len(members) - 1)

    def price(self, members: Members) -> float:
        if (routed := self._router(members)) is None:
            raise too_low("router")
        return routed.price

    def explore(self, search: plugin.Search) -> None:
        budget, single = search.budget, search.best_single.members
        used = self._routers.most_used(budget.affordable)[:_MOST_CANDIDATES]
        candidates = self._candidates = list(dict.fromkeys([*single, *used]))

        self._is_crowded = not budget.fits(candidates)

        def merit(members: frozenset[int]) -> float:
            return self._routers.bound({*budget.required, *members}, self._budget) - self._penalty * len(
                members
            )

        pairs = [frozenset(pair) for pair in combinations(candidates, 2) if budget.fits(pair)]
        starts = [frozenset(single), *sorted(pairs, key=merit, reverse=True)[:1]]
        grown = (members for start in starts for members in _adding(start, candidates, budget, merit))
        sets = dict.fromkeys([*_dropping(candidates, merit), *grown, *pairs])
        allowed = sorted(
            (members for members in sets if budget.fits(sorted(members))), key=merit, reverse=True
        )
        best_merit = -math.inf
        for members in allowed[:_MOST_SCORED]:
            if merit(members) <= best_merit + self._penalty:
                break
            best_merit = max(best_merit, 1 - search.consider(sorted(members)) - self._penalty)
        chosen = (search.best or search.best_single).members
        if not np.any([self._columns(member).answers for member in chosen], axis=0).all():
            # A forecast has no use for a member that only stands in for missing answers.
            others = [
                member for member in self.examples.best_first(budget.affordable) if member not in chosen
            ]
            search.consider_each(
                chosen, budget.additions(chosen, np.array(others, dtype=np.intp))[:_MOST_CANDIDATES]
            )

    def remarks(self, members: Members) -> list[str]:
        routed = self._router(members)
        if routed is None:
            return []
        everyone = {*members, *self._candidates}
        is_enough = self._routers.bound(everyone, self._budget) - routed.skill < self._penalty * len(everyone)
        if self._is_crowded and self.examples.is_informed and not is_enough:
            return [
                "More members would be worth routing to, but the limits do not allow them together. Those "
                "are on all the members, since a missing answer is passed on. To limit each call alone, "
                "`exclude` the dear ones."
            ]
        if not routed.cost < _MOSTLY_SPENT * self._budget < math.inf:
            return []
        if is_enough:
            reason = "No dearer member, of those that it may use, is foretold to do better."
        else:
            reason = (
                "Spending comes in steps, since examples that look alike go to the same member. "
                "`inputs` that tell them apart, or confidences, would let it spend more."
            )
        return [f"It spends {routed.cost / self._budget:.0%} of the `mean_budget`. {reason}"]

    def _router(self, members: Members) -> _Routed | None:
        key = frozenset(map(int, members))
        if key not in self._routed:
            by_member = [self._columns(member) for member in self.examples.best_first(key)]
            columns = _Columns(*map(np.array, zip(*by_member, strict=True)))
            dearest = float(columns.forecast_cost.max())
            price = price_within(self._budget, lambda price: self._at(price, columns).cost, dearest)
            self._routed[key] = None if price is None else self._at(price, columns)
        return self._routed[key]

    def _at(self, price: float, columns: _Columns) -> _Routed:
        """Each of the columns is members × examples here."""
        earned, forecast_bill, recorded_bill = np.zeros((3, len(self._shares)))

        def ask(rows: Ints, chosen: Ints) -> NDArray[np.bool_]:
            earned[rows] = columns.worth[chosen, rows]
            forecast_bill[rows] += columns.forecast_cost[chosen, rows]
            recorded_bill[rows] += columns.recorded_cost[chosen, rows]
            return columns.answers[chosen, rows]

        ask_in_turn(columns.skill - price * columns.forecast_cost, ask)
        # A lone member has no choice, and costs just its mean.
        bills = [recorded_bill] if len(columns.skill) == 1 else [recorded_bill, forecast_bill]
        return _Routed(price, float(self._shares @ earned), max(float(self._shares @ bill) for bill in bills))

    def _columns_of(self, member: int) -> _Columns:
        pool, name = self._pool, self._pool.names[member]
        recorded = pool.call_costs(member)
        skill, answers = self._foreseen.skill(name), pool.answers(member).values >= 0
        return _Columns(
            skill,
            np.where(
                answers, self._lowest + (skill - self._lowest) / max(answers.mean(), 1e-9), self._lowest
            ),
            self._foreseen.cost(name),
            np.full(pool.examples, pool.cost[member]) if recorded is None else recorded,
            answers,
        )


def _dropping(candidates: list[int], merit: _Merit) -> Iterator[frozenset[int]]:
    """From all of them down to one, each time without the member that is missed least."""
    members = frozenset(candidates)
    yield members
    while len(members) > 1:
        members = max((members - {member} for member in sorted(members)), key=merit)
        yield members


def _adding(
    members: frozenset[int], candidates: list[int], budget: plugin.Budget, merit: _Merit
) -> Iterator[frozenset[int]]:
    """Under a tight hard budget, dropping may end among members that are cheap but poor."""
    while joiners := [
        joiner for joiner in candidates if joiner not in members and budget.fits([*members, joiner])
    ]:
        members = max((members | {joiner} for joiner in joiners), key=merit)
        yield members
