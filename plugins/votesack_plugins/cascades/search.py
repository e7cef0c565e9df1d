"""Learning a cascade: which members to plan for under a budget, and whether the best member alone will do.

    loss of a set = 1 − the mean reward of its best plan + a small penalty for each further member

planner.py makes the plan for one set. Planning is expensive, so a beam search on quick guesses shortlists the
sets, and one or two finalists are planned. One shortlist serves a whole *band*, a wide range of mean budgets.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from itertools import combinations, islice

import numpy as np

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.cascades.examples import Examples, VotedExamples
from votesack_plugins.cascades.graph import CascadeRule, Graph
from votesack_plugins.cascades.induction import Plan
from votesack_plugins.cascades.planner import FEW_MEMBERS, Planner, graph_of
from votesack_plugins.cascades.samples import with_samples
from votesack_plugins.forecasts.fit import Routers
from votesack_plugins.voting.learned import JudgedRule, LearnedVotes, one_thread

MOST_MEMBERS = 6
"""Each further member doubles the states."""

# With samples, the states that a set of members may have: in a plan, and in a quick guess at one.
_MOST_STATES, _STATES_FOR_A_GUESS = 64, 24
# Quick guesses see only a few samples, and so rank the sets less surely.
_FINALISTS_WITH_SAMPLES = 4

MOSTLY_SPENT = 0.85
"""Below this share of the mean budget, a note says why the rest is left."""

# A band's highest budget over its lowest: about what five or six members can span. Most pools have one band.
_WIDEST_BAND = 250
_BUDGETS_IN_BAND = 6
# A cascade has little use for more than it costs to ask so many of the best members.
_BEST_MEMBERS = 4
_CANDIDATES = 8
# Further candidates, which are poor on average but the best for some inputs.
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
# In standard errors of the reward: the lead for which another set than the band's gets a plan too.
_CLEARLY = 0.3
# In member penalties: what a fifth or sixth member must earn besides, since each doubles the work.
_FOR_MANY = 3
# Between the larger budgets that are tried.
_STEP = 1.1
# In standard errors of the reward: a smaller gain is not worth telling.
_GAIN_WORTH_TELLING = 0.5


class CascadeFit(plugin.Fit):
    """The votes, the rewards and the planner's work, which all budgets share."""

    max_size = MOST_MEMBERS

    def __init__(
        self, pool: votesack.Pool, goal: plugin.Goal, votes: LearnedVotes, *, branching: bool
    ) -> None:
        super().__init__(pool, goal)
        self.note = votes.note
        self._votes = votes
        predicted = votes.informed.fitted.predicted if votes.informed else None
        with one_thread():
            self._examples = VotedExamples(pool, votes.model, goal, predicted)
            self._planner = Planner(self._examples, branching=branching)
        self._shortlists: Shortlists = {}

    def policy(self, budget: plugin.Budget) -> plugin.Learned | None:
        search = CascadeSearch(self, budget, self._planner, self._shortlists)
        if (members := search.best()) is None:
            return None
        cascade = self._judged(search, members)
        if (single := search.rival_single(members)) and self._votes.prefers_single(
            [*members], cascade, *single
        ):
            members = single
            cascade = self._judged(search, single)
        return search.learned(members, cascade.rule, cascade.value)

    def lone_rule(self, member: int) -> plugin.Rule:
        return self._votes.lone_rule(member)

    def lone_losses(self, members: Ints) -> Floats:
        if (losses := self._votes.lone_losses(members)) is not None:
            return losses
        with one_thread():
            plans = [self._planner.plan(frozenset([member]), math.inf) for member in members.tolist()]
        return np.array([1 - planned.plan.reward if planned else math.inf for planned in plans])

    def _judged(self, search: "CascadeSearch", members: frozenset[int]) -> JudgedRule:
        if len(members) == 1:
            return self._votes.vote(tuple(members))
        graph, informed = search.graph(members), self._votes.informed
        rule = informed.rule(graph) if informed else CascadeRule(graph=graph)
        examples = self._examples
        if not self.goal.is_accuracy or len(examples.rows) < self.pool.examples:
            return self._votes.judged(sorted(members), rule)
        # A plan on all the examples knows its decisions, which spares a frontier many runs.
        accuracy = examples.mean(search.plan(members).decisions == examples.truth)
        return JudgedRule(rule, accuracy, accuracy)


class MemberSearch(ABC):
    """Finds a cascade's or a router's best members under one budget. Every set holds the required ones."""

    def __init__(self, fit: plugin.Fit, budget: plugin.Budget) -> None:
        self.fit = fit
        self.pool = fit.pool
        self.budget = budget
        self.limit = budget.mean
        self.required = frozenset(budget.required)
        self.losses: dict[frozenset[int], float] = {}

    def best(self) -> frozenset[int] | None:
        """None if no set keeps to the mean budget. The best member is tried however short the time is."""
        with one_thread():
            if self.required:
                self.consider(())
                self.try_with_samples(frozenset())
            if self.budget.max_size:
                single = self.fit.best_single(self.budget)
                self.consider([single])
                with plugin.time_limited():
                    plugin.checkpoint()
                    self.explore(single)
        best = self.fit.best_of(self.losses)
        return best if self.losses[best] < math.inf else None

    def rival_single(self, members: frozenset[int]) -> frozenset[int] | None:
        """The best member alone, if that is allowed, and is another choice than these members."""
        single = frozenset([self.fit.best_single(self.budget.whole)])
        return single if self.required <= single != members else None

    def learned(self, members: frozenset[int], rule: plugin.Rule, value: float) -> plugin.Learned:
        cost = self.mean_cost(members) if len(members) > 1 else float(self.pool.mean_cost[min(members)])
        return plugin.Learned(sorted(members), rule, value, cost, partial(self.remarks, members))

    def consider(self, others: Iterable[int]) -> float:
        """The loss of these members together with the required ones."""
        members = self.required.union(others)
        self.losses[members] = self.loss(members)
        plugin.checkpoint()
        return self.losses[members]

    def try_with_samples(self, members: frozenset[int]) -> None:  # noqa: B027
        """`consider` as many of these members and of all their samples as are worth asking."""

    @abstractmethod
    def explore(self, single: int) -> None:
        """`consider` the promising sets. `single` is the best member beside the required ones."""

    @abstractmethod
    def loss(self, members: frozenset[int]) -> float:
        """Infinite if they cannot keep to the mean budget."""

    @abstractmethod
    def mean_cost(self, members: frozenset[int]) -> float: ...

    @abstractmethod
    def remarks(self, members: frozenset[int]) -> Iterator[str]: ...


Shortlists = dict[Hashable, list[frozenset[int]]]
"""The beam's sets, best first, for each band of mean budgets and each hard budget."""


class CascadeSearch(MemberSearch):
    """Takes finalists from the band's shortlist, and plans those for this budget."""

    def __init__(
        self, fit: plugin.Fit, budget: plugin.Budget, planner: Planner, shortlists: Shortlists
    ) -> None:
        super().__init__(fit, budget)
        self._planner = planner
        self._shortlists = shortlists
        self._plans: dict[frozenset[int], Plan | None] = {}
        self._rivals: list[frozenset[int]] = []
        """Sets that a larger budget might use."""

    def plan(self, members: frozenset[int]) -> Plan:
        """For members that can keep to the budget."""
        plan = self._plan(members)
        assert plan is not None
        return plan

    def graph(self, members: frozenset[int]) -> Graph:
        return graph_of(self.plan(members), sorted(members))

    def _plan(self, members: frozenset[int]) -> Plan | None:
        if members not in self._plans:
            with one_thread():
                planned = self._planner.plan(members, self.limit)
            self._plans[members] = planned.plan if planned else None
        return self._plans[members]

    def loss(self, members: frozenset[int]) -> float:
        plan = self._plan(members)
        # All further samples together must earn what one further member must.
        size = len(firsts := self._planner.firsts(members)) + (len(members) > len(firsts))
        return 1 - plan.reward + self._planner.member_penalty * (size - 1) if plan else math.inf

    def mean_cost(self, members: frozenset[int]) -> float:
        return self.plan(members).bill

    def explore(self, single: int) -> None:
        for members in self._finalists():
            self.try_with_samples(members)

    def try_with_samples(self, members: frozenset[int]) -> None:
        members = self._sampled(members, _MOST_STATES) - self.required
        planned = self._planner.plan(self.required | members, self.limit, optional=members)
        if planned and (needed := members & planned.plan.members):
            # Those that it never asks can leave, and the plan stays what it is.
            self._plans.setdefault(self.required | needed, planned.plan)
            self.consider(needed)

    def _sampled(self, members: frozenset[int], most_states: int = _STATES_FOR_A_GUESS) -> frozenset[int]:
        """These members and the required ones, with their further samples."""
        members |= self.required
        return (
            with_samples(self.pool, self.budget, members, most_states) if self.pool.first_sample else members
        )

    def _finalists(self) -> list[frozenset[int]]:
        """The band's best set, cut down for this budget; and another set, if that is clearly better here."""
        tried = self._shortlist()
        merits = self._guessed_merits(tried)
        ranked = [tried[place] for place in np.argsort(-merits, kind="stable")]
        self._rivals = [
            self._sampled(members) for members in tried if members == tried[0] or len(members) == 1
        ]
        if self.pool.first_sample:
            return ranked[:_FINALISTS_WITH_SAMPLES]
        # Members leave singly, while that raises the merit, since two may stand in for each other.
        usual, merit = tried[0], merits[0]
        while len(usual) > max(1, FEW_MEMBERS - len(self.required)):
            smaller = [usual - {member} for member in sorted(usual)]
            if (their_merits := self._guessed_merits(smaller)).max() < merit:
                break
            usual, merit = smaller[their_merits.argmax()], their_merits.max()
        return [usual, ranked[0]] if merits.max() > merit + _CLEARLY * self._planner.noise else [usual]

    def _guessed_merits(self, sets: list[frozenset[int]]) -> Floats:
        """A quick guess of 1 − `loss`, up to a constant. It also charges for the work of a large set."""
        sampled = tuple(map(self._sampled, sets))
        sizes = np.array([len(self._planner.firsts(members)) for members in sampled])
        penalties = sizes + _FOR_MANY * np.maximum(sizes - FEW_MEMBERS, 0)
        return np.asarray(
            self._planner.guesses(sampled, self.limit) - self._planner.member_penalty * penalties
        )

    def _shortlist(self) -> list[frozenset[int]]:
        budget, planner = self.budget, self._planner
        band = _band_for(planner.examples, budget)

        def guesses(sets: list[frozenset[int]]) -> Floats:
            return np.transpose([planner.guesses(tuple(map(self._sampled, sets)), limit) for limit in band])

        key = (band, self.required, budget.max_size, budget.costs.tobytes(), budget.ceilings.tobytes())
        if key not in self._shortlists:
            candidates = _candidates_for(planner.examples, budget, band)
            self._shortlists[key] = _beam_search(candidates, budget, guesses, planner.noise)
        return self._shortlists[key]

    def remarks(self, members: frozenset[int]) -> Iterator[str]:
        if (plan := self._plan(members)) is None:
            return
        for member in sorted(members - plan.members):
            name = self.pool.names[member]
            yield f"{name!r} is in the cascade, but was never worth asking on these examples."
        spent = self.mean_cost(members)
        if spent < MOSTLY_SPENT * self.limit < math.inf:
            yield f"It spends {spent / self.limit:.0%} of the `mean_budget`. {self._why_unspent(plan)}"

    def _why_unspent(self, plan: Plan) -> str:
        """Finds out what more money would buy."""
        if plan.cost >= MOSTLY_SPENT * self.limit:
            return "The rest is kept in hand: its calls happened to be cheap here, and new ones may not be."
        with one_thread():
            costs = [self._cost_of_better(plan, members) for members in self._rivals or list(self._plans)]
        if cost := min(filter(None, costs), default=None):
            return (
                f"The next better one that was found costs {cost:.4g}. Spending comes in steps, since "
                "examples with the same answers take the same path, and a missing answer is always passed on."
            )
        return "More calls, to the members that it may use, gained nothing beyond noise on these examples."

    def _cost_of_better(self, chosen: Plan, members: frozenset[int]) -> float | None:
        """By bisection, for the cheapest plan among these members that is clearly better. None if none is."""
        to_beat = chosen.reward + _GAIN_WORTH_TELLING * self._planner.noise

        def better_within(limit: float) -> Plan | None:
            planned = self._planner.plan(members, limit * (1 + 1e-9), optional=members)
            return planned.plan if planned and planned.plan.reward > to_beat else None

        too_low = self.limit
        if (cheapest := better_within(math.inf)) is None:
            return None
        while cheapest.cost > too_low * _STEP:
            middle = math.sqrt(too_low) * math.sqrt(cheapest.cost)
            if found := better_within(middle):
                cheapest = found
            else:
                too_low = middle
        return cheapest.cost if cheapest.cost > self.limit else None


def _band_for(examples: Examples, budget: plugin.Budget) -> tuple[float, ...]:
    """Budgets in even ratios, that stand for the part of the frontier in which this one lies."""
    members = np.append(budget.affordable, budget.required).astype(np.intp)
    costs = examples.pool.mean_cost[members[np.argsort(-examples.skill[members], kind="stable")]]
    cheapest, *others = sorted(set(costs.tolist()))
    # Below a small part of the second price, a budget buys nothing more.
    low = max(cheapest, min(others, default=0) / _OUT_OF_REACH)
    high = max(costs[:_BEST_MEMBERS].sum(), low)
    if not low:
        return (0.0,)
    bands = max(1, math.ceil(math.log(high / low, _WIDEST_BAND)))
    steps = bands * _BUDGETS_IN_BAND
    budgets = [float(low * (high / low) ** (step / steps)) for step in range(1, steps + 1)]
    start = min(bisect_left(budgets, budget.mean) // _BUDGETS_IN_BAND, bands - 1) * _BUDGETS_IN_BAND
    return tuple(budgets[start : start + _BUDGETS_IN_BAND])


def _candidates_for(examples: Examples, budget: plugin.Budget, band: tuple[float, ...]) -> list[int]:
    """The best member within each of the budgets, those that lag least, and those that a router uses most."""
    pool, members = examples.pool, budget.affordable
    members = members[
        np.lexsort((pool.name_rank[members], -examples.skill[members], pool.mean_cost[members]))
    ]
    costs, accuracy = pool.mean_cost[members], examples.skill[members]
    # One leader comes from just below the band, since a cheaper member than the budget is asked first.
    ends = np.searchsorted(costs, [band[0] / _SIMILAR_COST**2, *band], "right")
    leaders = [accuracy[: max(end, 1)].argmax() for end in ends]
    lags = _lags(costs, accuracy)
    is_far = (costs < band[0] / _OUT_OF_REACH) | (costs > band[-1] * _OUT_OF_REACH)
    places = dict.fromkeys([*leaders, *np.lexsort((lags, is_far))[:_CANDIDATES]])
    candidates: list[int] = members[list(places)[:_CANDIDATES]].tolist()
    if examples.predicted and examples.is_informed:
        routers = Routers(pool, examples.predicted, examples.counts)
        specialists = [
            member for member in routers.most_used(members)[:_CANDIDATES] if member not in candidates
        ]
        candidates += specialists[:_SPECIALISTS]
    return candidates


def _lags(costs: Floats, accuracy: Floats) -> Floats:
    """How poor a buy each member is, in log odds. The members come by rising cost.

    It is how far one is behind the best of about its cost, plus a part of the log of its cost over that of
    the cheapest member that is as good.
    """
    skill = np.log((accuracy + 1e-3) / (1 - accuracy + 1e-3))
    best_so_far = np.maximum.accumulate(skill)
    behind = best_so_far[np.searchsorted(costs, _SIMILAR_COST * costs, "right") - 1] - skill
    fair_costs = costs[np.searchsorted(best_so_far, skill)]
    overpriced = np.log(np.maximum(costs, 1e-300) / np.maximum(fair_costs, 1e-300))
    return np.asarray(behind + _LAG_FOR_COST * np.minimum(overpriced, math.log(_OUT_OF_REACH)))


def _beam_search(
    candidates: list[int],
    budget: plugin.Budget,
    guesses: Callable[[list[frozenset[int]]], Floats],
    noise: float,
) -> list[frozenset[int]]:
    """All the sets of members that it tried, by their mean reward over a band of budgets.

    `guesses` gives sets × budgets rewards, for members beside the required ones.
    """
    if len(candidates) + len(budget.required) <= FEW_MEMBERS and budget.fits(candidates):
        return [frozenset(candidates)]
    # Where a set does worse than a single member, that member would be served.
    alone = guesses([frozenset([member]) for member in candidates]).max(axis=0)
    scores: dict[frozenset[int], float] = {}

    def best_first(sets: Iterable[Iterable[int]]) -> list[frozenset[int]]:
        """Scores the sets that the budget allows, and returns them."""
        allowed = [members for members in dict.fromkeys(map(frozenset, sets)) if budget.fits([*members])]
        for members, rewards in zip(allowed, guesses(allowed) if allowed else (), strict=True):
            scores[members] = np.maximum(rewards, alone)[np.isfinite(alone)].sum() / len(alone)
        return sorted(allowed, key=lambda members: -scores[members])

    best_first(combinations(candidates, 1))
    level, joiners = best_first(combinations(candidates, 2)), candidates
    while level and (children := _children(level, joiners, budget)):
        best_before = max(scores.values())
        level = best_first(children)
        # Gains fall with each member, but only after the first few: one bare answer hardly shows doubt.
        beyond = len(level[0]) + len(budget.required) - FEW_MEMBERS
        if beyond >= 0 and scores[level[0]] - best_before < _LEAST_GAIN * _STEEPER**beyond * noise:
            break
        joiners = list(dict.fromkeys(member for members in level for member in sorted(members)))
    return sorted(scores, key=lambda members: -scores[members])


def _children(level: list[frozenset[int]], joiners: list[int], budget: plugin.Budget) -> list[frozenset[int]]:
    """The best sets that can still grow, each with the most promising members that may join it."""
    size = len(level[0]) + len(budget.required)
    families = (grown_sets(parent, joiners, budget) for parent in level)
    growing = islice(filter(None, families), _PAIRS_THAT_GROW if size == 2 else 1)
    return [child for family in growing for child in family[: _JOINERS_BY_SIZE.get(size)]]


def grown_sets(members: frozenset[int], joiners: list[int], budget: plugin.Budget) -> list[frozenset[int]]:
    """The members with each one of the joiners that the budget allows."""
    return [members | {other} for other in joiners if other not in members and budget.fits([*members, other])]
