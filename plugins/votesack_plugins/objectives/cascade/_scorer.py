"""Scores a set of members by the best cascade among them, within a mean cost.

    score = 1 − the cascade's mean reward + a small penalty for each further member
"""

import copy
import math
from collections.abc import Iterable
from typing import ClassVar

import numpy as np

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints, Members
from votesack_plugins.evidence._model import Model
from votesack_plugins.objectives._learned import LearnedScorer, one_thread
from votesack_plugins.objectives._winners_curse import FEW_EXAMPLES
from votesack_plugins.objectives.cascade._examples import Examples
from votesack_plugins.objectives.cascade._graphs import graph_of
from votesack_plugins.objectives.cascade._planner import Planner
from votesack_plugins.objectives.cascade._plans import Plan
from votesack_plugins.objectives.cascade._shortlist import Beam, candidates_for
from votesack_plugins.objectives.cascade._stages import T
from votesack_plugins.rules.cascade import Cascade

# Each further member doubles the states.
_MOST_MEMBERS = 6
# The sets, and the first members of one, that get a plan where the best guess falls short of its bound.
_MOST_FINALISTS, _MOST_FIRSTS = T.get("fin", 3), 2
# Above any score of a cascade that keeps to the budget.
_TOO_DEAR = 1e3
# A result that spends less of its budget says why.
_MOSTLY_SPENT = 0.85


class CascadeScorer(LearnedScorer):
    surrogate = "expected loss"
    capabilities: ClassVar[tuple[type, ...]] = (plugin.Searching,)
    honours_required = True
    worth_enumerating = False
    max_size = _MOST_MEMBERS

    def __init__(self, pool: votesack.Pool, goal: plugin.Goal, model: Model, *, branching: bool) -> None:
        super().__init__(pool, goal, model)
        with one_thread():
            self._planner = Planner(Examples(pool, model, goal), branching=branching)
        self._budget = math.inf
        self._plans: dict[frozenset[int], tuple[Plan | None, float]] = {}

    def under(self, mean_budget: float) -> "CascadeScorer":
        limited = copy.copy(self)
        limited._budget = mean_budget * (1 + 1e-9)
        limited._plans = {}
        limited._forget_rules()
        return limited

    def error(self, members: Members) -> float:
        plan, _ = self._planned(members)
        if plan is None:
            # Finite, and falling with the cost, so that any selector finds its way back.
            cheapest = float(self.pool.mean_cost[list(members)].min())
            return _TOO_DEAR + cheapest / (cheapest + 1)
        return 1 - plan.reward + self._planner.member_penalty * (len(members) - 1)

    def lone_errors(self, members: Ints) -> Floats | None:
        errors = super().lone_errors(members)
        return None if errors is None else np.where(self.pool.mean_cost[members] <= self._budget, errors, 1e300)

    def explore(self, search: plugin.Search) -> None:
        required = search.budget.required
        with one_thread():
            beam = Beam(search.budget, candidates_for(search, self._budget), lambda own: self._guess([*required, *own]))
            ranked = beam.ranked()
        to_beat = -math.inf
        for members, guess in ranked[:_MOST_FINALISTS]:
            if guess <= to_beat:
                break
            planned = plan, shortfall = self._planned([*required, *members])
            if plan and (needed := members & plan.members):
                # Those that it never asks can leave, and the plan stays what it is.
                self._plans.setdefault(needed.union(required), planned)
                search.consider(sorted(needed))
            to_beat = max(to_beat, guess - shortfall + self._planner.member_penalty)

    def prefers_single(self, best: Members, single: Members) -> bool:
        plan, _ = self._planned(best)
        if plan and self._by_accuracy and self._model.records.examples >= FEW_EXAMPLES:
            # The plan knows its decisions, which spares a frontier from serving each of its cascades here.
            examples = self._planner.examples
            alone = examples.evidence(int(single[0])).codes == examples.truth
            return examples.mean(plan.decisions() == examples.truth) <= examples.mean(alone)
        return super().prefers_single(best, single)

    def remarks(self, members: Members) -> list[str]:
        return []

    def _guess(self, members: Iterable[int]) -> float:
        plugin.checkpoint()
        members = frozenset(members)
        guesses = self._planner.guesses(members, self._budget).values()
        return max(guesses, default=-math.inf) - self._planner.member_penalty * len(members)

    def _planned(self, members: Members) -> tuple[Plan | None, float]:
        """With its shortfall."""
        key = frozenset(map(int, members))
        if key not in self._plans:
            with one_thread():
                self._plans[key] = self._plan(key)
        return self._plans[key]

    def _plan(self, members: frozenset[int]) -> tuple[Plan | None, float]:
        best, shortfall = None, math.inf
        guesses = list(self._planner.guesses(members, self._budget).items())
        for tried, (first, guess) in enumerate(guesses):
            behind = guesses[0][1] - guess
            if best and (tried >= _MOST_FIRSTS or behind + self._planner.member_penalty >= shortfall):
                break
            plan, own_shortfall = self._planner.plan(members, first, self._budget)
            if plan and (best is None or plan.reward > best.reward):
                best, shortfall = plan, behind + own_shortfall
        return best, shortfall

    def _learned(self, members: tuple[int, ...]) -> plugin.Rule:
        if len(members) == 1:
            return super()._learned(members)
        plan, _ = self._planned(members)
        if plan is None:
            raise votesack.VotesackError("mean_budget: it is too low for any cascade of the members that are required")
        return Cascade(graph=graph_of(plan, members))
