"""Learning from a judge's scores whom to ask. Where confidences or agreement tell, that may be a cascade.

Otherwise an answer tells nothing, and a router sends each example to the highest of skill − price · cost:

    loss of a set = 1 − the mean predicted skill of those that it serves + a small penalty per member

Predictions are shrunk already, so a set is not chosen for its luck on the recorded scores.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.cascades.examples import ScoredExamples, StandardScores
from votesack_plugins.cascades.induction import price_within
from votesack_plugins.cascades.planner import Planner
from votesack_plugins.cascades.rules import RouterRule, ask_in_turn
from votesack_plugins.cascades.search import (
    MOST_MEMBERS,
    MOSTLY_SPENT,
    CascadeSearch,
    MemberSearch,
    Shortlists,
    grown_sets,
)
from votesack_plugins.forecasts.fit import Routers, fit_forecast
from votesack_plugins.forecasts.forecast import Loadings
from votesack_plugins.voting.learned import one_thread

# In standard errors of a mean score: what each further member must earn.
_MEMBER_PENALTY = 0.03
# Dropping members one by one takes time in their cube.
_MOST_CANDIDATES = 32
# Sets are scored by falling bound, which is seldom loose. Without lots it can be, and so many then get a try.
_MOST_SCORED = 24
# Each takes 32 bytes for an example.
_MEMBERS_CACHED = 64

_Merit = Callable[[frozenset[int]], float]


class _Routed(NamedTuple):
    """A router among some members: its price on cost, and its means on the examples."""

    price: float
    skill: float
    cost: float
    """The higher of what was predicted and what was recorded."""


class RouterFit(plugin.Fit):
    """The forecast of each member's skill and cost, which all budgets share."""

    def __init__(self, pool: votesack.Pool, goal: plugin.Goal) -> None:
        super().__init__(pool, goal)
        assert pool.scores is not None
        self._has_chances = pool.scores.are_marks
        taught = pool if goal.is_accuracy else _with_credits(pool, self.metric)
        with one_thread():
            scores = self._scores = StandardScores(taught)
            self._fitted = fit_forecast(
                taught, scores.means, scores.on, scores.counts, with_costs=goal.cascade
            )
            examples = self.examples = ScoredExamples(taught, scores, self._fitted.predicted)
            has_confidences = any(examples.table(member).table for member in range(len(pool)))
            # Another sample can stand in for a blank, even if it tells nothing.
            answers_tell = has_confidences or examples.compares_answers or pool.first_sample
            self._planner = Planner(examples, branching=True) if answers_tell and len(pool) > 1 else None
        self.predicted = self._fitted.predicted
        self.lowest = scores.lowest
        self.note = " ".join([plugin.measured_on(pool), *self._fitted.notes])
        self._shortlists: Shortlists = {}
        self.routers = Routers(taught, self.predicted.take(examples.rows), examples.counts)
        self.calls = plugin.memoised(self._calls, _MEMBERS_CACHED)

    def policy(self, budget: plugin.Budget) -> plugin.Learned | None:
        searches: list[CascadeSearch | _RouterSearch] = [_RouterSearch(self, budget)]
        if self._planner and budget.size_of(budget.required) <= MOST_MEMBERS:
            cascades = CascadeSearch(self, budget.with_at_most(MOST_MEMBERS), self._planner, self._shortlists)
            searches.insert(0, cascades)
        choices = [(search, members) for search in searches if (members := search.best()) is not None]
        if not choices:
            return None
        if single := choices[0][0].rival_single(choices[0][1]):
            # It comes first, to win a tie.
            choices.insert(0, (choices[0][0], single))
        return max((self._judged(*choice) for choice in choices), key=lambda judged: judged[0])[1]

    def lone_losses(self, members: Ints) -> Floats:
        return 1 - self._scores.means[members]

    def _judged(
        self, search: "CascadeSearch | _RouterSearch", members: frozenset[int]
    ) -> tuple[float, plugin.Learned]:
        """The members' rule, after its mean standard score, which no rounding in the user's unit can move."""
        rule = self._rule(search, members)
        outcomes = votesack.Ensemble.of(self.pool, sorted(members), rule).outcomes(self.pool, self.metric)
        standard = round(outcomes.mean(self._scores.served(outcomes.decisions)), 12)
        return standard, search.learned(members, rule, self.metric.value(outcomes))

    def _rule(self, search: "CascadeSearch | _RouterSearch", members: frozenset[int]) -> RouterRule:
        ranked = self.examples.best_first(members)
        forecast = self._fitted.forecast.about([self.pool.names[member] for member in ranked])
        idle: dict[str, object] = {} if forecast.components else {"inputs": {}, "lots": None}
        chances, without_lots = self._has_chances, forecast.model_copy(update={"draws_lots": False, **idle})
        # A lone member's confidence changes no decision, but tells its chance of a pass.
        reads_confidences = len(members) > 1 or (chances and self.examples.table(ranked[0]).table)
        if isinstance(search, CascadeSearch) and reads_confidences:
            return RouterRule(forecast=without_lots, graph=search.graph(members), chances=chances)
        if len(members) == 1 and not (chances and forecast.components):
            return RouterRule()
        price = search.price(members) if isinstance(search, _RouterSearch) and len(members) > 1 else 0.0
        # Lots are needed only if the lowest and the highest ticket lead to different members.
        ends = self.predicted.take(np.zeros(2, dtype=np.intp))._replace(tickets=np.array([0.0, 1.0]))
        merits = np.array([ends.skill(name) - price * ends.cost(name) for name in forecast.members])
        needs_lots = len({tuple(np.argsort(-own, kind="stable")) for own in merits.T}) > 1
        return RouterRule(forecast=forecast if needs_lots else without_lots, price=price, chances=chances)

    def _calls(self, member: int) -> Floats:
        """Examples × 4: whether it answers, its gain over the lowest score, its forecast cost and bill."""
        pool, predicted = self.pool, self.predicted
        answers = pool.answers(member).values >= 0
        # The forecast also counts the calls that failed.
        worth = answers * (predicted.skill(pool.names[member]) - self.lowest) / max(answers.mean(), 1e-9)
        recorded = pool.call_costs(member)
        bills = np.full(pool.examples, pool.cost[member]) if recorded is None else recorded
        return np.column_stack([answers, worth, predicted.cost(pool.names[member]), bills])


class _RouterSearch(MemberSearch):
    fit: RouterFit

    def __init__(self, fit: RouterFit, budget: plugin.Budget) -> None:
        super().__init__(fit, budget)
        shares = np.ones(fit.pool.examples) if fit.pool.weights is None else fit.pool.weights
        self._shares = shares / shares.sum()
        self._penalty = _MEMBER_PENALTY * 0.5 / math.sqrt(fit.examples.counts.sum())
        self._router = plugin.memoised(self._router_among)
        self._candidates: list[int] = []

    def price(self, members: frozenset[int]) -> float:
        routed = self._router(members)
        return routed.price if routed else math.inf

    def mean_cost(self, members: frozenset[int]) -> float:
        routed = self._router(members)
        return routed.cost if routed else math.inf

    def loss(self, members: frozenset[int]) -> float:
        routed = self._router(members)
        return 1 - routed.skill + self._penalty * (len(members) - 1) if routed else math.inf

    def explore(self, single: int) -> None:
        budget, routers = self.budget, self.fit.routers
        used = routers.most_used(budget.affordable)[:_MOST_CANDIDATES]
        candidates = self._candidates = list(dict.fromkeys([single, *used]))

        def merit(members: frozenset[int]) -> float:
            return routers.bound(self.required | members, self.limit) - self._penalty * len(members)

        pairs = [frozenset(pair) for pair in combinations(candidates, 2) if budget.fits(pair)]
        starts = [frozenset([single]), *sorted(pairs, key=merit, reverse=True)[:1]]
        grown = (members for start in starts for members in _adding(start, candidates, budget, merit))
        sets = dict.fromkeys([*_dropping(candidates, merit), *grown, *pairs])
        allowed = [members for members in sets if budget.fits(sorted(members))]
        best_merit = -math.inf
        for members in sorted(allowed, key=merit, reverse=True)[:_MOST_SCORED]:
            if merit(members) <= best_merit + self._penalty:
                break
            best_merit = max(best_merit, 1 - self.consider(members) - self._penalty)
        chosen = self.fit.best_of(self.losses)
        if not np.any([self.fit.calls(member)[:, 0] for member in chosen], axis=0).all():
            # A forecast has no use for a member that only stands in for missing answers.
            others = [
                member for member in self.fit.examples.best_first(budget.affordable) if member not in chosen
            ]
            joiners = budget.additions(sorted(chosen - self.required), np.array(others, dtype=np.intp))
            for joiner in joiners[:_MOST_CANDIDATES].tolist():
                self.consider(chosen | {joiner})

    def remarks(self, members: frozenset[int]) -> Iterator[str]:
        if (routed := self._router(members)) is None:
            return
        everyone = {*members, *self._candidates}
        is_enough = self.fit.routers.bound(everyone, self.limit) - routed.skill < self._penalty * len(
            everyone
        )
        if not self.budget.fits(self._candidates) and self.fit.examples.is_informed and not is_enough:
            yield (
                "More members would be worth routing to, but the limits do not allow them together. Those "
                "are on all the members, since a missing answer is passed on. To limit each call alone, "
                "`exclude` the expensive ones."
            )
        elif routed.cost < MOSTLY_SPENT * self.limit < math.inf:
            reason = (
                "No more expensive member, of those that it may use, is predicted to do better."
                if is_enough
                else "Spending comes in steps, since examples that look alike go to the same member. "
                "`inputs` that tell them apart, or confidences, would let it spend more."
            )
            yield f"It spends {routed.cost / self.limit:.0%} of the `mean_budget`. {reason}"

    def _router_among(self, members: frozenset[int]) -> _Routed | None:
        """At the lowest price that keeps to the mean budget; None if no price does."""
        fit, ranked = self.fit, self.fit.examples.best_first(members)
        loadings = Loadings.of(fit.predicted.members[self.pool.names[member]] for member in ranked)
        skills, costs = fit.predicted.skill(loadings), fit.predicted.cost(loadings)
        calls = np.vstack(list(map(fit.calls, ranked)))

        @cache
        def at(price: float) -> _Routed:
            means = np.zeros(4)

            def ask(rows: Ints, chosen: Ints) -> NDArray[np.bool_]:
                made = calls.take(chosen * self.pool.examples + rows, axis=0)
                means[:] += self._shares.take(rows) @ made
                return made[:, 0] > 0

            ask_in_turn(skills - price * costs, ask)
            _, worth, forecast_cost, bill = means.tolist()
            # A lone member has no choice, and costs just its mean.
            return _Routed(price, fit.lowest + worth, max(bill, forecast_cost) if len(members) > 1 else bill)

        price = price_within(self.limit, lambda price: at(price).cost, float(costs.max()))
        return None if price is None else at(price)


def _dropping(candidates: list[int], merit: _Merit) -> Iterator[frozenset[int]]:
    """Sets from all the candidates down to one, each time without the member that is missed least."""
    members = frozenset(candidates)
    yield members
    while len(members) > 1:
        members = max((members - {member} for member in sorted(members)), key=merit)
        yield members


def _adding(
    members: frozenset[int], candidates: list[int], budget: plugin.Budget, merit: _Merit
) -> Iterator[frozenset[int]]:
    """Growing sets. Under a tight hard budget, dropping may end among members that are cheap but poor."""
    while grown := grown_sets(members, candidates, budget):
        members = max(grown, key=merit)
        yield members


def _with_credits(pool: votesack.Pool, metric: plugin.Metric) -> votesack.Pool:
    """The pool with what each answer is worth to the metric in place of its score."""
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
