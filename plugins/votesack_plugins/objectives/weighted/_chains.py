"""Scores a set of members by the best cascade that asks them, within a mean cost."""

import copy
import math
from collections.abc import Iterable, Sequence
from functools import cache, cached_property, lru_cache
from typing import ClassVar, NamedTuple

import numpy as np

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints, Members
from votesack_plugins.evidence._model import Model
from votesack_plugins.evidence._rules import soft_rule
from votesack_plugins.objectives.weighted._explorer import Explorer
from votesack_plugins.objectives.weighted._scorer import WeightedScorer, one_thread
from votesack_plugins.objectives.weighted._stages import Stages
from votesack_plugins.objectives.weighted._stopping import Chain, Plan
from votesack_plugins.rules.cascade import Cascade, Step
from votesack_plugins.rules.soft import Soft

_LONGEST = 6
_CELLS_IN_SEARCH = 1_200_000
_ROWS_IN_FINAL_FIT = 20_000
# In standard errors of the reward: what a further member must earn, and of the cost: what is kept in hand.
_MEMBER_PENALTY, _RESERVE = 0.15, 0.25
# A stage's vote is fitted mainly to the examples that reach it.
_UNREACHED_EMPHASIS = 0.3
_TOO_DEAR = 1e3


class _Planned(NamedTuple):
    order: tuple[int, ...]
    plan: Plan


class CascadeScorer(WeightedScorer):
    surrogate = "expected loss"
    capabilities: ClassVar[tuple[type, ...]] = (plugin.Searching,)
    honours_required = True

    def __init__(self, pool: votesack.Pool, goal: plugin.Goal, model: Model) -> None:
        super().__init__(pool, goal, model)
        self.max_size, self._budget = _LONGEST, math.inf
        metric, cells = (
            None if goal.is_accuracy else goal.metric,
            min(len(pool), 30) * max(len(model.labels), 5),
        )
        self._stages_on = cache(lambda rows: Stages(pool, model, metric, model.records.rows[:rows]))
        self._search_rows = min(pool.examples, 6000, max(3000, _CELLS_IN_SEARCH // cells))
        self._soft_rule = lru_cache(maxsize=64)(self._vote_of)
        self._planned = cache(self._plan)

    def under(self, mean_budget: float) -> "CascadeScorer":
        limited = copy.copy(self)
        limited._budget = mean_budget * (1 + 1e-9)
        limited._planned, limited._rule, limited._served = (
            cache(limited._plan),
            lru_cache(limited._learned),
            lru_cache(limited._serve),
        )
        return limited

    def error(self, members: Members) -> float:
        planned = self._planned(frozenset(map(int, members)))
        if planned is None:
            # Finite, and falling with the cost, so that any selector finds its way back.
            cheapest = float(self.pool.mean_cost[list(members)].min())
            return _TOO_DEAR + cheapest / (cheapest + 1)
        return 1 - planned.plan.reward + self._penalty * (len(members) - 1)

    def lone_errors(self, members: Ints) -> Floats | None:
        errors = super().lone_errors(members)
        return (
            None if errors is None else np.where(self.pool.mean_cost[members] <= self._budget, errors, 1e300)
        )

    def explore(self, search: plugin.Search) -> None:
        with one_thread():
            Explorer(search, self._budget, self._guess, self._price).run()

    @cached_property
    def _penalty(self) -> float:
        stage = self._stages.of(frozenset([int(self._model.records.right.argmax())]))
        weights = self._stages.weights
        return _MEMBER_PENALTY * float(np.linalg.norm(stage.reward - weights * stage.reward.sum())) + 1e-6

    @property
    def _stages(self) -> Stages:
        return self._stages_on(self._search_rows)

    def _by_cost(self, members: Iterable[int]) -> tuple[int, ...]:
        return tuple(
            sorted(members, key=lambda member: (self.pool.mean_cost[member], self.pool.name_rank[member]))
        )

    def _chain(self, order: Sequence[int]) -> Chain:
        stages = self._stages
        standings = [stages.of(frozenset(order[:end])) for end in range(1, len(order) + 1)]
        return Chain(standings, list(map(stages.cost, order)), list(map(stages.answered, order)))

    def _guess(self, members: Iterable[int], price: float) -> float:
        """A quick stand-in for the error, with a price on cost in place of the budget."""
        plan = self._chain(order := self._by_cost(members)).at_price(price)
        return 1 - plan.reward + price * (plan.cost - self._budget) + self._penalty * (len(order) - 1)

    def _price(self, members: Iterable[int]) -> float:
        planned = self._planned(frozenset(members))
        return planned.plan.price if planned and math.isfinite(planned.plan.price) else 0.0

    def _plan(self, members: frozenset[int]) -> _Planned | None:
        """Cheapest first, unless exchanging two neighbours of similar cost does better."""
        costs, order = self.pool.mean_cost, self._by_cost(members)
        if costs[order[0]] > self._budget:
            return None
        with one_thread():
            best = self._within(order)
            for place in range(len(order) - 1):
                first, second = order[place : place + 2]
                right = self._model.records.right
                if costs[second] <= 3 * costs[first] and (right[second] > right[first] or best is None):
                    other = (*order[:place], second, first, *order[place + 2 :])
                    plan = self._within(other)
                    if plan and (best is None or plan.reward > best.reward + self._penalty / 4):
                        order, best = other, plan
        return best and _Planned(order, best)

    def _within(self, order: Sequence[int]) -> Plan | None:
        """A missing answer is always passed on, and that must be affordable on the final fit's rows too."""
        stages = self._stages_on(min(self.pool.examples, _ROWS_IN_FINAL_FIT))
        silent, least = np.ones(len(stages.rows), dtype=bool), 0.0
        for member in order:
            least, silent = least + float(stages.cost(member) @ silent), silent & ~stages.answered(member)
        return self._chain(order).within(self._budget) if least <= self._budget * (1 - 1e-12) else None

    def _learned(self, members: tuple[int, ...]) -> plugin.Rule:
        if len(members) == 1:
            return super()._learned(members)
        if (planned := self._planned(frozenset(members))) is None:
            raise votesack.VotesackError(
                "mean_budget: it is too low for any cascade of the members that are required"
            )
        with one_thread():
            return self._cascade(planned)

    def _cascade(self, planned: _Planned) -> Cascade:
        """Each stage's vote is fitted in full, and the thresholds are placed anew for those very votes."""
        order, stages = planned.order, self._stages_on(min(self.pool.examples, _ROWS_IN_FINAL_FIT))
        reach = self._chain(order).reach(planned.plan.cuts)
        heard, votes, standings = dict[str, plugin.Answers](), [], []
        priority = [
            self.pool.names[member]
            for member in sorted(
                order, key=lambda member: (-self.pool.accuracy[member], self.pool.names[member])
            )
        ]
        for end, member in enumerate(order, 1):
            votes.append(vote := self._soft_rule(order[:end], reach[end - 1].tobytes()))
            heard[self.pool.names[member]] = self._model.answers(member).take(stages.rows)
            standing = vote._accumulator(priority).batch(len(stages.rows)).of(heard)
            standings.append(stages.judged(standing.decision, standing.confidence, standing.probabilities))
        chain = Chain(standings, list(map(stages.cost, order)), list(map(stages.answered, order)))
        plan = chain.within(self._budget)
        if plan is None:
            raise votesack.VotesackError("mean_budget: it is too low for a cascade of these members")
        spent = chain.spent(plan.cuts)
        reserve = _RESERVE * float(np.linalg.norm(spent - stages.weights * spent.sum()))
        safer = chain.within(self._budget - reserve) if plan.cost > self._budget - reserve else None
        # Where many examples are equally sure, the next cheaper plan may be far worse.
        plan = safer if safer and safer.cost >= plan.cost - 3 * reserve else plan
        thresholds = [*(stage.threshold(cut) for stage, cut in zip(standings, plan.cuts, strict=False)), None]
        shares = [min(1.0, round(float(stages.weights @ reached), 4)) for reached in chain.reach(plan.cuts)]
        return Cascade(
            chain=[
                Step(
                    ask=self.pool.names[member],
                    vote=None if stop_at is None and member != order[-1] else vote,
                    stop_at=stop_at,
                    share=share,
                )
                for member, vote, stop_at, share in zip(order, votes, thresholds, shares, strict=True)
            ]
        )

    def _vote_of(self, members: tuple[int, ...], reached: bytes) -> Soft:
        emphasis = np.full(self.pool.examples, _UNREACHED_EMPHASIS)
        emphasis[self._stages.rows[np.frombuffer(reached, dtype=bool)]] = 1
        names = [self.pool.names[member] for member in members]
        vote = soft_rule(self._model, members, names, None, None if all(reached) else emphasis)
        gains = self._stages_on(min(self.pool.examples, _ROWS_IN_FINAL_FIT)).gains
        return vote if gains is None else vote.model_copy(update={"gains": gains.tolist()})
