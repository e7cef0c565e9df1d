"""The best cascade among any set of members within a mean cost, and the search for the best set.

score = 1 − the cascade's mean reward + a small penalty for each further member
"""

import copy
import math
from collections.abc import Callable, Collection, Hashable, Iterable
from functools import cache
from itertools import combinations, islice
from typing import ClassVar

import numpy as np

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints, Members
from votesack_plugins.cascades.examples import Examples, VotedExamples
from votesack_plugins.cascades.graph import Graph
from votesack_plugins.cascades.planner import FEW_MEMBERS, Planner
from votesack_plugins.cascades.plans import Plan, Planned, graph_of
from votesack_plugins.cascades.rules import Cascade
from votesack_plugins.forecasts.fit import Routers
from votesack_plugins.voting.learned import LearnedScorer, Lessons, one_thread

# MERGED What cascades and routers share about a limit on the mean cost.

# Above any score of a rule that keeps to the budget.
_TOO_DEAR = 1e3


def limit_for(mean_budget: float) -> float:
    """With room for the rounding of sums."""
    return mean_budget * (1 + 1e-9)


def too_dear(pool: votesack.Pool, members: Members) -> float:
    """Their score. It is finite, and falls with the cost, so that any selector finds its way back."""
    cheapest = float(pool.mean_cost[list(members)].min())
    return _TOO_DEAR + cheapest / (cheapest + 1)


def of_the_affordable(errors: Floats, pool: votesack.Pool, members: Ints, limit: float) -> Floats:
    """Lone errors, by which a member that is too dear is never the best."""
    return np.where(pool.mean_cost[members] <= limit, errors, 1e300)


def too_low(policy: str) -> votesack.VotesackError:
    return votesack.VotesackError(
        f"mean_budget: it is too low for any {policy} of the members that are required"
    )


# MERGED Which members to fit: a beam search on the drafts, for a whole band of budgets at once.

# Five or six members span about this ratio of budgets. Most pools fit in one band.
_WIDEST_BAND = 250
_BUDGETS_IN_BAND = 6
# A cascade has little use for more than it costs to ask so many of the best members.
_BEST_MEMBERS = 4
_CANDIDATES = 8
# Members that are poor on average, but the best for some inputs, join those.
_SPECIALISTS = 4
# A member is measured against the best that costs at most this many times as much.
_SIMILAR_COST = 1.5
# In log odds: about what real members gain for each factor of e in cost.
_LAG_FOR_COST = 0.3
# Members this far outside the band are hardly ever worth asking in it.
_OUT_OF_REACH = 10
# In standard errors of the reward: what a fourth member must gain for a fifth to be tried. Each further
# try is twice the work, and needs three times the gain.
_LEAST_GAIN, _STEEPER = 0.25, 3
# A set of n members takes 2ⁿ stages, so the search narrows as it grows. The two best pairs try every
# candidate. After that only the best set grows, and by its size, it tries so many of the most promising.
_PAIRS_THAT_GROW = 2
_JOINERS_BY_SIZE = {3: 4, 4: 2, 5: 2}


def band_for(examples: Examples, budget: plugin.Budget, mean_budget: float) -> tuple[float, ...]:
    """Budgets in even ratios, that stand for the part of the frontier in which this one lies."""
    members = np.append(budget.affordable, budget.required).astype(np.intp)
    costs = examples.pool.mean_cost[members[np.argsort(-examples.skill[members], kind="stable")]]
    cheapest, *others = np.unique(costs)
    # Below a small part of the second price, a budget buys nothing more.
    low = max(cheapest, min(others, default=0) / _OUT_OF_REACH)
    high = max(costs[:_BEST_MEMBERS].sum(), low)
    if not low:
        return (0.0,)
    edges = np.geomspace(low, high, 1 + max(1, math.ceil(math.log(high / low, _WIDEST_BAND))))
    band = int(np.searchsorted(edges[1:-1], mean_budget))
    return tuple(np.geomspace(edges[band], edges[band + 1], _BUDGETS_IN_BAND + 1)[1:].tolist())


def candidates_for(examples: Examples, budget: plugin.Budget, band: tuple[float, ...]) -> list[int]:
    """The best member within each of the budgets, those that lag least, and those that a router uses most."""
    pool, members = examples.pool, budget.affordable
    members = members[
        np.lexsort((pool.name_rank[members], -examples.skill[members], pool.mean_cost[members]))
    ]
    costs, accuracy = pool.mean_cost[members], examples.skill[members]
    ends = np.searchsorted(costs, [band[0] / _SIMILAR_COST**2, *band], "right")
    leaders = [accuracy[: max(end, 1)].argmax() for end in ends]
    lags = _lags(costs, accuracy)
    is_far = (costs < band[0] / _OUT_OF_REACH) | (costs > band[-1] * _OUT_OF_REACH)
    places = dict.fromkeys([*leaders, *np.lexsort((lags, is_far))[:_CANDIDATES]])
    candidates: list[int] = members[list(places)[:_CANDIDATES]].tolist()
    if examples.foreseen and examples.is_informed:
        routers = Routers(pool, examples.foreseen, examples.counts)
        specialists = [
            member for member in routers.most_used(members)[:_CANDIDATES] if member not in candidates
        ]
        candidates += specialists[:_SPECIALISTS]
    return candidates


def _lags(costs: Floats, accuracy: Floats) -> Floats:
    """In log odds, for members by rising cost: behind the best of about their cost, and for overcharging."""
    skill = np.log((accuracy + 1e-3) / (1 - accuracy + 1e-3))
    best_so_far = np.maximum.accumulate(skill)
    behind = best_so_far[np.searchsorted(costs, _SIMILAR_COST * costs, "right") - 1] - skill
    fair_costs = costs[np.searchsorted(best_so_far, skill)]
    overpriced = np.log(np.maximum(costs, 1e-300) / np.maximum(fair_costs, 1e-300))
    return np.asarray(behind + _LAG_FOR_COST * np.minimum(overpriced, math.log(_OUT_OF_REACH)))


class Beam:
    """`guess` gives the rewards of some members, beside the required ones, at each budget of the band."""

    def __init__(
        self, budget: plugin.Budget, guess: Callable[[frozenset[int]], Floats], noise: float
    ) -> None:
        self._budget = budget
        self._guess = guess
        self._noise = noise
        self._scores: dict[frozenset[int], float] = {}
        self._alone: Floats = np.empty(0)

    def ranked(self, candidates: list[int]) -> list[frozenset[int]]:
        """All the sets that it tried, by their mean reward over the band."""
        if len(candidates) + len(self._budget.required) <= FEW_MEMBERS and self._budget.fits(candidates):
            return [frozenset(candidates)]
        # Where a set does worse than a single member, that member would be served.
        self._alone = np.max([self._guess(frozenset([member])) for member in candidates], axis=0)
        self._best_first(combinations(candidates, 1))
        level, joiners = self._best_first(combinations(candidates, 2)), candidates
        while children := self._children(level, joiners):
            best_before = max(self._scores.values())
            level = self._best_first(children)
            # Gains fall with each member, but only after the first few: one bare answer hardly shows doubt.
            beyond = len(level[0]) + len(self._budget.required) - FEW_MEMBERS
            if (
                beyond >= 0
                and self._scores[level[0]] - best_before < _LEAST_GAIN * _STEEPER**beyond * self._noise
            ):
                break
            joiners = list(dict.fromkeys(member for own in level for member in sorted(own)))
        return sorted(self._scores, key=lambda own: -self._scores[own])

    def _children(self, level: list[frozenset[int]], joiners: list[int]) -> list[frozenset[int]]:
        """The best sets that can still grow, each with the most promising members that may join it."""
        if not level:
            return []
        size = len(level[0]) + len(self._budget.required)
        families = (
            [
                parent | {member}
                for member in joiners
                if member not in parent and self._budget.fits([*parent, member])
            ]
            for parent in level
        )
        growing = islice(filter(None, families), _PAIRS_THAT_GROW if size == 2 else 1)
        return [child for family in growing for child in family[: _JOINERS_BY_SIZE.get(size)]]

    def _best_first(self, sets: Iterable[Iterable[int]]) -> list[frozenset[int]]:
        """Those that are allowed."""
        allowed = [own for own in dict.fromkeys(map(frozenset, sets)) if self._budget.fits(list(own))]
        for own in allowed:
            rewards = np.maximum(self._guess(own), self._alone)
            self._scores[own] = float(rewards[np.isfinite(self._alone)].sum() / len(rewards))
        return sorted(allowed, key=lambda own: -self._scores[own])


def pruned(members: frozenset[int], size: int, score: Callable[[frozenset[int]], float]) -> frozenset[int]:
    """Down to this size, while the score rises. Members go singly, as two may stand in for each other."""
    while len(members) > size:
        smaller = max((members - {member} for member in sorted(members)), key=score)
        if score(smaller) < score(members):
            break
        members = smaller
    return members


# MERGED Says why a cascade leaves much of its budget, by finding out what more money would buy.

_MOSTLY_SPENT = 0.85
# Between the larger budgets that are tried.
_STEP = 1.1
# In standard errors of the reward: a smaller gain is not worth telling.
_GAIN_WORTH_TELLING = 0.5


def unspent_note(
    planner: Planner, chosen: Plan, budget: float, rivals: Collection[frozenset[int]]
) -> str | None:
    """`rivals` are sets of members that are allowed."""
    spent, _ = chosen.bill_moments
    if not spent < _MOSTLY_SPENT * budget < math.inf:
        return None
    if chosen.cost >= _MOSTLY_SPENT * budget:
        reason = "The rest is kept in hand: its calls happened to be cheap here, and new ones may not be."
    elif cost := min(
        filter(None, (_cost_of_better(planner, chosen, own, budget) for own in rivals)), default=None
    ):
        reason = (
            f"The next better one that was found costs {cost:.4g}. Spending comes in steps, since "
            "examples with the same answers take the same path, and a missing answer is always passed on."
        )
    else:
        reason = "More calls, to the members that it may use, gained nothing beyond noise on these examples."
    return f"It spends {spent / budget:.0%} of the `mean_budget`. {reason}"


def _cost_of_better(planner: Planner, chosen: Plan, members: frozenset[int], budget: float) -> float | None:
    """By bisection, for the cheapest plan among these members that is clearly better. None if none is."""

    def better_within(limit: float) -> Plan | None:
        planned = planner.plan(members, limit * (1 + 1e-9), optional=members)
        return (
            planned.plan
            if planned and planned.plan.reward > chosen.reward + _GAIN_WORTH_TELLING * planner.noise
            else None
        )

    too_low = budget
    if (cheapest := better_within(math.inf)) is None:
        return None
    while cheapest.cost > too_low * _STEP:
        middle = float(np.sqrt(too_low) * np.sqrt(cheapest.cost))
        if found := better_within(middle):
            cheapest = found
        else:
            too_low = middle
    return cheapest.cost if cheapest.cost > budget else None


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


# MERGED Scores a set of members that vote by the best cascade among them.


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
