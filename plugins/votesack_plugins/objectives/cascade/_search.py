"""The best cascade among any set of members within a mean cost, and the search for the best set.

score = 1 − the cascade's mean reward + a small penalty for each further member
"""

import copy
import math
from collections.abc import Hashable
from functools import cache

from votesack import plugin
from votesack.plugin import Members
from votesack_plugins.objectives._learned import one_thread
from votesack_plugins.objectives._mean_budget import limit_for, too_dear, too_low
from votesack_plugins.objectives.cascade._examples import Examples
from votesack_plugins.objectives.cascade._graphs import graph_of
from votesack_plugins.objectives.cascade._planner import FEW_MEMBERS, Planner
from votesack_plugins.objectives.cascade._plans import Planned
from votesack_plugins.objectives.cascade._shortlist import Beam, band_for, candidates_for, pruned
from votesack_plugins.objectives.cascade._unspent import unspent_note
from votesack_plugins.rules._graph import Graph

MOST_MEMBERS = 6
"""Each further member doubles the states."""
# In standard errors of the reward: the lead for which another set than the band's gets a plan too.
_CLEARLY = 0.3
# In member penalties: what a fifth or sixth member must earn besides, since each doubles the work.
_FOR_MANY = 3


class Cascades:
    def __init__(self, examples: Examples, *, branching: bool) -> None:
        self.examples = examples
        self.pool = examples.pool
        self._planner = Planner(examples, branching=branching)
        self._searched: dict[Hashable, list[frozenset[int]]] = {}
        self._budget = math.inf
        self._rivals: list[frozenset[int]] = []
        """Sets that a larger budget might use, once `explore` has run."""
        self._plans: dict[frozenset[int], Planned | None] = {}

    def under(self, mean_budget: float) -> "Cascades":
        limited = copy.copy(self)
        limited._budget = limit_for(mean_budget)
        limited._plans = {}
        return limited

    def error(self, members: Members) -> float:
        if (planned := self.planned(members)) is None:
            return too_dear(self.pool, members)
        return 1 - planned.plan.reward + self._planner.member_penalty * (len(members) - 1)

    def graph(self, members: Members) -> Graph:
        if (planned := self.planned(members)) is None:
            raise too_low("cascade")
        return graph_of(planned.plan, members)

    def explore(self, search: plugin.Search) -> None:
        required = frozenset(search.budget.required)
        with one_thread():
            for members in self._finalists(search.budget):
                planned = self._planner.plan(required | members, self._budget, optional=members)
                if planned and (needed := members & planned.plan.members):
                    # Those that it never asks can leave, and the plan stays what it is.
                    self._plans.setdefault(required | needed, planned)
                    search.consider(sorted(needed))

    def _finalists(self, budget: plugin.Budget) -> list[frozenset[int]]:
        """The band's shortlist, cut down for this budget; and another set, if that is clearly better here."""
        required = frozenset(budget.required)
        score = cache(lambda members: self._guess(required | members))
        tried = self._shortlists(budget)
        usual = pruned(tried[0], max(1, FEW_MEMBERS - len(required)), score)
        best = max(tried, key=score)
        self._rivals = [required | tried[0], *(required | own for own in tried if len(own) == 1)]
        return [usual, best] if score(best) > score(usual) + _CLEARLY * self._planner.noise else [usual]

    def _shortlists(self, budget: plugin.Budget) -> list[frozenset[int]]:
        band = band_for(self.examples, budget, self._budget)
        key = (
            band,
            tuple(budget.required),
            budget.max_size,
            budget.costs.tobytes(),
            budget.ceilings.tobytes(),
        )
        if key not in self._searched:
            planner, required = self._planner, frozenset(budget.required)
            beam = Beam(budget, lambda own: planner.guesses(required | own, band).max(axis=0), planner.noise)
            self._searched[key] = beam.ranked(candidates_for(self.examples, budget, band))
        return self._searched[key]

    def remarks(self, members: Members) -> list[str]:
        planned = self.planned(members)
        if planned is None:
            return []
        unasked = [self.pool.names[member] for member in members if member not in planned.plan.members]
        notes = [
            f"{name!r} is in the cascade, but was never worth asking on these examples." for name in unasked
        ]
        with one_thread():
            unspent = unspent_note(
                self._planner, planned.plan, self._budget, self._rivals or list(self._plans)
            )
        return [*notes, unspent] if unspent else notes

    def _guess(self, members: frozenset[int]) -> float:
        reward = float(self._planner.guesses(members, [self._budget]).max())
        beyond_few = max(0, len(members) - FEW_MEMBERS)
        return reward - self._planner.member_penalty * (len(members) + _FOR_MANY * beyond_few)

    def planned(self, members: Members) -> Planned | None:
        key = frozenset(map(int, members))
        if key not in self._plans:
            with one_thread():
                self._plans[key] = self._planner.plan(key, self._budget)
        return self._plans[key]
