"""Scores a set of members by their best router or, if confidences tell anything, their best cascade."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints, Members
from votesack_plugins.cascades.examples import Examples, ScoredExamples
from votesack_plugins.cascades.policy import ask_in_turn
from votesack_plugins.cascades.rules import Router
from votesack_plugins.cascades.search import (
    MOST_MEMBERS,
    Cascades,
    limit_for,
    of_the_affordable,
    too_dear,
    too_low,
)
from votesack_plugins.forecasts.fit import Routers, StandardScores, fit_forecast, price_within
from votesack_plugins.forecasts.forecast import Foreseen
from votesack_plugins.objectives.independent import measured_on
from votesack_plugins.shortcuts import memoised
from votesack_plugins.voting.learned import ascending, one_thread

# MERGED The best router among any set of members within a mean cost, and the search for the best set.
#
#     score = 1 − the mean forecast skill of those that it serves + a small penalty for each further member
#
# Forecasts are shrunk already, so a set is not chosen for its luck on the recorded scores.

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


# Bounds the memory of a frontier.
_RULES_CACHED = 256


class _Served(NamedTuple):
    """A rule's means on the pool's examples."""

    standard_score: float
    mean_score: float
    value: float


class RouterScorer(plugin.Scorer):
    basis = "measured"
    surrogate = "expected loss"
    capabilities: ClassVar[tuple[type, ...]] = (plugin.Searching,)
    honours_required = True
    worth_enumerating = False
    metric: plugin.Metric

    def __init__(self, pool: votesack.Pool, goal: plugin.Goal) -> None:
        super().__init__(pool)
        assert pool.scores is not None
        usual = "pass_rate" if pool.scores.are_marks else "mean_score"
        self.metric = plugin.Metric.of(usual) if goal.is_accuracy else goal.metric
        self._chances = pool.scores.are_marks
        self._budget = math.inf
        pool = pool if goal.is_accuracy else _with_credits(pool, self.metric)
        with one_thread():
            scores = self._scores = StandardScores(pool)
            fitted = fit_forecast(pool, scores.means, scores.on, scores.counts, with_costs=goal.cascade)
            examples = ScoredExamples(pool, scores, fitted.foreseen)
            self._learner: Cascades | Rankings
            if len(pool) > 1 and any(examples.table(member).table for member in range(len(pool))):
                self._learner = Cascades(examples, branching=True)
                self.max_size = MOST_MEMBERS
            else:
                self._learner = Rankings(examples, fitted.foreseen, scores)
        self._forecast = fitted.forecast
        self.note = " ".join([measured_on(pool), *fitted.notes])
        self._forget_rules()

    def _forget_rules(self) -> None:
        self._rule = memoised(self._learned, _RULES_CACHED)
        self._outcomes = memoised(self._served, _RULES_CACHED)

    def under(self, mean_budget: float) -> "RouterScorer":
        limited = copy.copy(self)
        limited._budget = limit_for(mean_budget)
        limited._learner = self._learner.under(mean_budget)
        limited._forget_rules()
        return limited

    def error(self, members: Members) -> float:
        return self._learner.error(members)

    def explore(self, search: plugin.Search) -> None:
        self._learner.explore(search)

    def remarks(self, members: Members) -> list[str]:
        return self._learner.remarks(members)

    def lone_errors(self, members: Ints) -> Floats:
        return of_the_affordable(1 - self._scores.means[members], self.pool, members, self._budget)

    def prefers_single(self, best: Members, single: Members) -> bool:
        """By the standard scores, so that rounding in the user's unit cannot settle a tie."""
        return (
            self._outcomes(ascending(best)).standard_score <= self._outcomes(ascending(single)).standard_score
        )

    def accuracy(self, members: Members) -> float:
        return self._outcomes(ascending(members)).mean_score

    def value(self, members: Members) -> float:
        return self._outcomes(ascending(members)).value

    def rule(self, members: Members) -> plugin.Rule:
        return self._rule(ascending(members))

    def _learned(self, members: tuple[int, ...]) -> Router:
        learner = self._learner
        ranked = learner.examples.best_first(members)
        forecast = self._forecast.about([self.pool.names[member] for member in ranked])
        if isinstance(learner, Cascades) and (len(members) > 1 or self._is_worth_a_graph(members)):
            return Router(forecast=forecast, graph=learner.graph(members), chances=self._chances)
        if len(members) == 1 and not (self._chances and forecast.inputs):
            return Router()
        price = learner.price(members) if isinstance(learner, Rankings) and len(members) > 1 else 0.0
        return Router(forecast=forecast, price=price, chances=self._chances)

    def _is_worth_a_graph(self, lone: tuple[int, ...]) -> bool:
        """A lone member's confidence changes no decision, but tells its chance of a pass."""
        is_affordable = self.pool.mean_cost[lone[0]] <= self._budget
        return bool(self._chances and is_affordable and self._learner.examples.table(lone[0]).table)

    def _served(self, members: tuple[int, ...]) -> _Served:
        outcomes = votesack.Ensemble.of(self.pool, members, self._rule(members)).outcomes(
            self.pool, self.metric
        )
        standard = self._scores.served(outcomes.decisions)
        mean_score = plugin.Metric.of("mean_score").value(outcomes)
        return _Served(round(outcomes.mean(standard), 12), mean_score, self.metric.value(outcomes))


def _with_credits(pool: votesack.Pool, metric: plugin.Metric) -> votesack.Pool:
    """With what each answer is worth to the metric in place of its score, for the router to learn from."""
    assert pool.scores is not None
    values = pool.scores.values.copy()
    is_known = ~np.isnan(values)
    members, scores = np.nonzero(is_known)[0], values[is_known]
    passes = np.where(scores == 1, members, -2)
    credits = metric.credits(
        plugin.Outcomes(passes, members, pool.names, np.ones(len(scores)), scores=scores)
    )
    if credits is None:
        raise plugin.DeclinedError(
            f"metric: {metric.kind!r} defines no `credits`, so it cannot guide the choice of an answer"
        )
    values[is_known] = credits if metric.higher_is_better else -credits
    return replace(pool, scores=plugin.Scores.of(values, pool.scores.replies))
