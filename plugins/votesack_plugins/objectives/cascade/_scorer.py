"""Scores a set of members that vote by the best cascade among them."""

import copy
import math
from typing import ClassVar

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints, Members
from votesack_plugins.objectives._learned import LearnedScorer, Lessons, one_thread
from votesack_plugins.objectives._mean_budget import limit_for, of_the_affordable
from votesack_plugins.objectives.cascade._search import MOST_MEMBERS, Cascades
from votesack_plugins.objectives.cascade._voted_examples import VotedExamples
from votesack_plugins.rules.cascade import Cascade


class CascadeScorer(LearnedScorer):
    surrogate = "expected loss"
    capabilities: ClassVar[tuple[type, ...]] = (plugin.Searching,)
    honours_required = True
    worth_enumerating = False
    max_size = MOST_MEMBERS

    def __init__(self, pool: votesack.Pool, goal: plugin.Goal, lessons: Lessons, *, branching: bool) -> None:
        super().__init__(pool, goal, lessons)
        foreseen = lessons.informed.fitted.foreseen if lessons.informed else None
        with one_thread():
            self._examples = VotedExamples(pool, lessons.model, goal, foreseen)
            self._cascades = Cascades(self._examples, branching=branching)
        self._budget = math.inf

    def under(self, mean_budget: float) -> "CascadeScorer":
        limited = copy.copy(self)
        limited._budget = limit_for(mean_budget)
        limited._cascades = self._cascades.under(mean_budget)
        limited._forget_rules()
        return limited

    def error(self, members: Members) -> float:
        return self._cascades.error(members)

    def lone_errors(self, members: Ints) -> Floats | None:
        errors = super().lone_errors(members)
        return None if errors is None else of_the_affordable(errors, self.pool, members, self._budget)

    def explore(self, search: plugin.Search) -> None:
        self._cascades.explore(search)

    def accuracy(self, members: Members) -> float:
        """A plan on all the examples knows its decisions, which spares a frontier many runs."""
        examples = self._examples
        is_whole = len(members) > 1 and len(examples.rows) == self.pool.examples
        if is_whole and (planned := self._cascades.planned(members)):
            return examples.mean(planned.plan.decisions == examples.truth)
        return super().accuracy(members)

    def value(self, members: Members) -> float:
        return self.accuracy(members) if self._by_accuracy else super().value(members)

    def remarks(self, members: Members) -> list[str]:
        return self._cascades.remarks(members)

    def _learned(self, members: tuple[int, ...]) -> plugin.Rule:
        if len(members) == 1:
            return super()._learned(members)
        graph = self._cascades.graph(members)
        return self._informed.rule(graph) if self._informed else Cascade(graph=graph)
