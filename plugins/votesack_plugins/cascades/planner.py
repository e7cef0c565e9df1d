"""Chooses the shape of a cascade among some members, within a mean cost, and writes it down as a graph.

    merit = the plan's mean reward − a small penalty for each member that it asks

`Planner.plan` takes these steps. A more complex shape must always earn more than noise.

1. Screening ranks who is asked first, by a cheap induction.
2. Of the optional members, it keeps the subset whose induction has the best Lagrangian bound.
3. It asks them in one order, as a chain, unless branches earn more.
4. If examples that look alike keep the plan from spending its budget well, it tries the exact `Knapsack`.
5. With inputs, it lets them choose the first member, if that earns more.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.cascades.examples import Examples
from votesack_plugins.cascades.graph import Fork, Graph, Path, Pick, State
from votesack_plugins.cascades.induction import (
    NOBODY,
    ROUTED,
    Actions,
    Asked,
    Choice,
    Induction,
    Plan,
    Planned,
    PricedPlans,
    States,
    any_order,
    members_in,
    one_order,
    prices_for,
)
from votesack_plugins.cascades.samples import by_member

FEW_MEMBERS = 4
"""Up to so many, every subset of the members gets a full induction. For more, screening chooses."""
# Between one price and the next. A moved threshold fills the gaps, so finer steps gain nothing.
_PRICE_RATIO, _SCREENING_PRICE_RATIO = 1.75, 3.0
_MOST_SCREENING_PRICES = 24
# In standard errors of the reward: what each further member must earn.
_MEMBER_PENALTY = 0.07
# In standard errors of the paired difference: what branches must earn over a chain, and routing over none.
_BRANCHING_MARGIN, _ROUTING_MARGIN = 1.0, 0.5
# In standard errors of the reward: what an exact plan must gain, since it rests on single groups of examples.
_KNAPSACK_MARGIN = 0.5
# In standard errors of a sample's mean cost: what it keeps in hand. That fails under 1% of the time.
_RESERVE = 2.5
# In standard errors of the reward: a shortfall that is not worth further work.
_NEGLIGIBLE = 0.3
# Where examples look alike, a plan may fall far short of its bound. So many subsets then get a try.
_MOST_SUBSETS = 4
# Bounds the memory of a frontier.
_INDUCTIONS_CACHED = 48
# A knapsack's work grows with their square. This allows six members on two labels, four on three, two on ten.
_MOST_PATTERNS = 128


class _Screening(NamedTuple):
    """Screenings of sets of members. Each array has a row for each set and each of its first members."""

    firsts: Ints
    prices: Floats
    values: Floats
    """By price: the mean reward, less the price of all calls."""
    least_budgets: Floats
    whole_costs: Floats

    def bounds(self, budget: float) -> Floats:
        """The Lagrangian bound, which assumes that plans can be mixed at random; −∞ if too expensive."""
        bounds = (self.values + self.prices * np.minimum(budget, self.whole_costs)).min(axis=1)
        return np.where(self.least_budgets <= budget, bounds, -np.inf)


class Planner:
    """Plans cascades on some examples. Its states and inductions are kept, and serve any budget.

    Attributes:
        noise: The standard error of the best member's mean reward.
        member_penalty: What each member must earn, in units of the reward.
    """

    def __init__(self, examples: Examples, *, branching: bool) -> None:
        self.examples = examples
        self._branching = branching
        self._costs = examples.pool.mean_cost
        self._screening = States(examples, screening=True)
        self._states = States(examples, screening=False)
        rewards = self._screening.of(frozenset(examples.best_first(range(len(examples.pool)))[:1])).rewards
        self.noise = examples.standard_error(rewards) * math.sqrt(len(rewards) / len(examples.rows))
        self.member_penalty = _MEMBER_PENALTY * self.noise + 1e-6

    def plan(self, members: Asked, budget: float, optional: Asked = NOBODY) -> Planned | None:
        """The best plan, which may do without the `optional` members; None if none keeps to the budget."""
        fixed = self._with_one_first(members, optional, budget)
        if not self._may_route(members) or self._costs[list(members)].min() > budget:
            return fixed
        routed = max(self._subset_plans(ROUTED, members, optional, budget), key=self._merit, default=None)
        if routed is None or fixed is None:
            return routed or fixed
        noise = self.examples.standard_error(routed.plan.rewards - fixed.plan.rewards)
        return routed if self._merit(routed) > self._merit(fixed) + _ROUTING_MARGIN * noise else fixed

    def guesses(self, sets: tuple[Asked, ...], budget: float) -> Floats:
        """For each set of members: roughly the most reward, or −∞ if they are all too expensive."""
        screening, starts = self._screened_together(sets)
        return np.maximum.reduceat(screening.bounds(budget), starts)

    @plugin.cached_method()
    def _screened_together(self, sets: tuple[Asked, ...]) -> tuple[_Screening, Ints]:
        """Their screenings joined, and the row at which each starts."""
        each = list(map(self._screened, sets))
        starts = np.cumsum([0, *(len(screening.firsts) for screening in each[:-1])])
        return _Screening(*map(np.concatenate, zip(*each, strict=True))), starts

    @plugin.cached_method()
    def _screened(self, members: Asked) -> _Screening:
        costs = np.sort(self._costs[list(members)])
        # The cheapest is mostly asked first, so no price need be high enough to deter from it.
        prices = prices_for(costs[1:], _SCREENING_PRICE_RATIO)
        routed = [ROUTED] if self._may_route(members) else []
        means = Induction(self._screening, self._any_order(members, *routed), prices).mean_values
        firsts = np.array([*self.firsts(members), *routed])
        first_costs = np.where(firsts == ROUTED, 0, self._costs[firsts])
        values = [means[first] for first in firsts.tolist()] - first_costs[:, np.newaxis] * prices
        # The prices are repeated up to one length, so that screenings can be joined.
        padded = np.arange(_MOST_SCREENING_PRICES) % len(prices)
        least_budgets = np.where(firsts == ROUTED, first_costs[:-1].min(initial=np.inf), first_costs)
        whole_costs = np.full((len(firsts), 1), costs.sum())
        return _Screening(
            firsts, prices[[padded] * len(firsts)], values[:, padded], least_budgets, whole_costs
        )

    @plugin.cached_method()
    def firsts(self, members: Asked) -> list[int]:
        """The members without their further samples, ascending."""
        return [member for member in sorted(members) if not self.examples.pool.is_repeat[member]]

    def _any_order(self, members: Asked, first: int | None = None) -> Actions:
        everyone = by_member(self.examples.pool, self.examples.best_first(members))
        return any_order(tuple(map(tuple, everyone)), first)

    def _may_route(self, members: Asked) -> bool:
        return self._branching and self.examples.is_informed and len(self.firsts(members)) > 1

    def _merit(self, planned: Planned) -> float:
        return planned.plan.reward - self.member_penalty * len(self.firsts(planned.plan.members))

    def _with_one_first(self, members: Asked, optional: Asked, budget: float) -> Planned | None:
        """The best plan that asks the same member first on every example."""
        screening = self._screened(members)
        guesses = dict(zip(screening.firsts.tolist(), screening.bounds(budget).tolist(), strict=True))
        in_turn = self.examples.best_first(self.firsts(members))
        affordable = [first for first in in_turn if guesses[first] > -math.inf]
        firsts = sorted(affordable, key=lambda first: -guesses[first])
        by_first = (self._subset_plans(first, members, optional, budget) for first in firsts)
        # Those of the most promising first member that has any within the budget.
        if not (plans := next(filter(None, by_first), None)):
            return None
        first = plans[0].plan.first
        best = max(plans, key=self._merit)
        to_beat = self._merit(best) + _KNAPSACK_MARGIN * self.noise
        if not self._branching or self._merit(plans[0]) + plans[0].shortfall <= to_beat:
            return best
        knapsacks = [self._knapsack(members, start) for start in firsts]
        if not any(knapsacks):
            # All the members give too many patterns, but two of them may not.
            others = self._any_order(members, first)[frozenset([first])]
            pairs = [frozenset([first, other]) for other in sorted(others)]
            knapsacks = [self._knapsack(pair, first) for pair in pairs if members - pair <= optional]
        exact = filter(None, (self._within(knapsack, budget) for knapsack in knapsacks if knapsack))
        return max((found for found in exact if self._merit(found) > to_beat), key=self._merit, default=best)

    def _subset_plans(self, first: int, members: Asked, optional: Asked, budget: float) -> list[Planned]:
        """A plan for the subset with the best bound; and for the next, while a shortfall leaves a chance."""

        def net_bound(branches: PricedPlans) -> float:
            return branches.bound(budget) - self.member_penalty * len(self.firsts(branches.members))

        everyone = by_member(self.examples.pool, self.examples.best_first(members))
        may_leave = [own for own in everyone if own[0] in optional - {first} and len(everyone) <= FEW_MEMBERS]
        sizes = range(len(may_leave), -1, -1)
        subsets = (
            members.difference(*leaving) for size in sizes for leaving in combinations(may_leave, size)
        )
        candidates = [
            self._branches(subset, first) for subset in subsets if first != ROUTED or self._may_route(subset)
        ]
        plans: list[Planned] = []
        to_beat = -math.inf
        for branches in sorted(candidates, key=net_bound, reverse=True):
            if net_bound(branches) <= to_beat or len(plans) == _MOST_SUBSETS:
                break
            if planned := self._chain_or_branches(branches, budget):
                plans.append(planned)
                # Bounds are loose, so a further subset must promise a member's penalty more than this gave.
                to_beat = max(to_beat, net_bound(branches) - planned.shortfall + self.member_penalty)
        return plans

    def _chain_or_branches(self, branches: PricedPlans, budget: float) -> Planned | None:
        """A chain of the same members, unless the branches earn more beyond noise."""
        # A chain must ask all of one member's samples before it turns to the next member.
        has_samples = len(self.firsts(branches.members)) < len(branches.members)
        if len(branches.members) < 3 or branches.first == ROUTED or (has_samples and self._branching):
            return self._within(branches, budget)
        chains = map(self._chain, self._orders(branches, budget))
        chain = max(chains, key=lambda plans: plans.bound(budget))
        chained = self._within(chain, budget)
        if not self._branching:
            return chained
        if chained is None:
            return self._within(branches, budget)
        noise = self.examples.standard_error(branches.values_at(budget) - chain.values_at(budget))
        margin = max(_BRANCHING_MARGIN * noise, self.member_penalty)
        # The two bounds are loose alike, so their difference says whether branches stand a chance.
        if branches.bound(budget) - chain.bound(budget) + chained.shortfall <= margin:
            return chained
        branched = self._within(branches, budget)
        return branched if branched and self._merit(branched) > self._merit(chained) + margin else chained

    def _orders(self, branches: PricedPlans, budget: float) -> list[tuple[int, ...]]:
        """The orders to try for a chain: as most examples go through the branches, and by cost."""
        pool = self.examples.pool
        later = branches.members - {branches.first}
        by_cost = sorted(
            later, key=lambda member: (self._costs[pool.samples_of(member)[0]], pool.name_rank[member])
        )
        traffic = Counter[tuple[Asked, int]]()
        for plan in branches.around(budget):
            for path, rows, _ in plan.visits:
                traffic[frozenset(path[:-1]), path[-1]] += len(rows)
        usual = [branches.first]
        while rest := [member for member in by_cost if member not in usual]:
            usual.append(max(rest, key=lambda member: traffic[frozenset(usual), member]))
        return list(dict.fromkeys([tuple(usual), (branches.first, *by_cost)]))

    def _within(self, plans: "PricedPlans | Knapsack", budget: float) -> Planned | None:
        """The plan for this budget. If the examples are a sample, it keeps a reserve for the other rows."""
        examples = self.examples
        outside = 1 - len(examples.rows) / examples.pool.examples
        if not outside or not (near := plans.around(budget)):
            return plans.within(budget)
        # In a random mix of two plans, the bill's mean and its mean square both lie on a straight line.
        costs = [plan.cost for plan in near]
        mean = np.interp(budget, costs, [plan.bill for plan in near])
        square = np.interp(budget, costs, [plan.mean_square_bill for plan in near])
        reserve = _RESERVE * math.sqrt(outside * max(0.0, square - mean**2) / examples.counts.sum())
        return plans.within(budget - reserve) or plans.within(budget)

    @plugin.cached_method(_INDUCTIONS_CACHED)
    def _branches(self, members: Asked, first: int) -> PricedPlans:
        return self._priced_plans(self._any_order(members, first), first)

    @plugin.cached_method(_INDUCTIONS_CACHED)
    def _chain(self, order: tuple[int, ...]) -> PricedPlans:
        return self._priced_plans(one_order(order), order[0])

    def _priced_plans(self, actions: Actions, first: int) -> PricedPlans:
        prices = prices_for(self._costs[list(members_in(actions) - {first})], _PRICE_RATIO)
        return PricedPlans(Induction(self._states, actions, prices), first, _NEGLIGIBLE * self.noise)

    @plugin.cached_method(_INDUCTIONS_CACHED)
    def _knapsack(self, members: Asked, first: int) -> "Knapsack | None":
        """None unless the members' answers are bare labels that fall into few patterns."""
        examples = self.examples
        tables = map(examples.table, members)
        has_details = examples.is_informed or any(table.table for table in tables)
        if not examples.labels or has_details or 2 ** len(members) > _MOST_PATTERNS:
            return None
        keys = np.zeros(len(examples.rows), dtype=np.int64)
        for member in sorted(members):
            keys = keys * (len(examples.labels) + 1) + examples.evidence(member).codes + 1
        distinct, patterns = np.unique(keys, return_inverse=True)
        if len(distinct) > _MOST_PATTERNS:
            return None
        return Knapsack(self._states, self._any_order(members, first), first, patterns)


# A front keeps one point for each such step of the reward: a two-hundredth of a point.
_RESOLUTION = 5e-5
# Closer stopping scores are one.
_SCORE_DECIMALS = 8


class _Front(NamedTuple):
    """A Pareto front, by rising cost. Costs and rewards are parts of the mean over all examples."""

    costs: Floats
    rewards: Floats
    calls: list[tuple[tuple[Asked, int, int], ...]]
    """Each point's calls: a state, an example that stands for its group there, and the member it asks."""


class Knapsack:
    """The exact best plan for any budget, where the members give only a few patterns of answers.

    A price ranks groups of like examples by gain for cost. When the groups are large, the best one may not
    fit the budget while a lesser one does. So each group, from the longest paths back, gets its Pareto front.
    """

    def __init__(self, states: States, actions: Actions, first: int, patterns: Ints) -> None:
        """`patterns` numbers each example's answers."""
        self._states = states
        self._actions = actions
        self._first = first
        self._patterns = patterns
        self._example_of = np.unique(patterns, return_index=True)[1]
        self._front = self._after_asking(first, NOBODY, np.arange(len(self._example_of)))

    def around(self, budget: float) -> list[Plan]:
        """The plan for the best point of the front within the budget, if there is one."""
        affordable = int(np.searchsorted(self._front.costs, budget, "right"))
        return [self._plan_at(affordable - 1)] if affordable else []

    def within(self, budget: float) -> Planned | None:
        # Groups that share a stopping score cannot be told apart when served, so the cost may differ.
        return next((Planned(plan) for plan in self.around(budget) if plan.cost <= budget), None)

    def _after_asking(self, member: int, before: Asked, group: Ints) -> _Front:
        """The front of a group of patterns that asks the member. Its answers split the group into parts."""
        asked = before | {member}
        if not self._actions[asked]:
            return self._stopping(asked, group)
        answers = self._states.examples.evidence(member).codes[self._example_of[group]]
        front = _Front(np.zeros(1), np.zeros(1), [()])
        for answer in np.unique(answers):
            part = tuple(group[answers == answer].tolist())
            front = _sum(front, self._in_state(asked, part, bool(answer >= 0)))
        return front

    @plugin.cached_method()
    def _in_state(self, asked: Asked, group: tuple[int, ...], may_stop: bool) -> _Front:
        """The front of a group that stops, or else asks any one member."""
        plugin.checkpoint()
        options = [self._stopping(asked, np.array(group))] if may_stop else []
        for member in self._actions[asked]:
            call = (asked, int(self._example_of[group[0]]), member)
            further = self._after_asking(member, asked, np.array(group))
            options.append(further._replace(calls=[(call, *calls) for calls in further.calls]))
        return _union(options)

    def _stopping(self, asked: Asked, group: Ints) -> _Front:
        cost, reward = self._totals(asked)[:, group].sum(axis=1, keepdims=True)
        return _Front(cost, reward, [()])

    @plugin.cached_method()
    def _totals(self, asked: Asked) -> Floats:
        """2 × patterns: the cost and the reward of stopping in this state."""
        counts = self._states.examples.counts
        outcomes = self._states.of(asked).outcomes.T[:3]
        reward, *costs = (np.bincount(self._patterns, column * counts) / counts.sum() for column in outcomes)
        return np.array([np.max(costs, axis=0), reward])

    @plugin.cached_method()
    def _plan_at(self, point: int) -> Plan:
        """Each distinct stopping score becomes a knot, with the gain 1 for the member to ask, or else −1."""
        choices = {}
        for asked, successors in self._actions.items():
            if not successors:
                continue
            scores = self._states.of(asked).scores
            knots = np.unique(scores[self._example_of].round(_SCORE_DECIMALS))
            curves = np.full((len(successors), len(knots)), -1.0)
            for state, example, member in self._front.calls[point]:
                if state == asked:
                    curves[successors.index(member), np.abs(knots - scores[example]).argmin()] = 1
            gains: Any = np.array([np.interp(scores[self._example_of], knots, curve) for curve in curves])
            choices[asked] = Choice(knots, curves, partial(gains.take, self._patterns, axis=1))
        return Plan(self._states, self._actions, self._first, choices)


def _sum(first: _Front, second: _Front) -> _Front:
    """The front of two groups together, each at any of its points."""
    costs = np.add.outer(first.costs, second.costs).ravel()
    rewards = np.add.outer(first.rewards, second.rewards).ravel()
    kept = _undominated(costs, rewards)
    pairs = zip(*np.divmod(kept, len(second.costs)), strict=True)
    return _Front(costs[kept], rewards[kept], [first.calls[one] + second.calls[two] for one, two in pairs])


def _union(fronts: Iterable[_Front]) -> _Front:
    """The front of one group that has all these options."""
    costs, rewards, calls = zip(*fronts, strict=True)
    joined = _Front(
        np.concatenate(costs), np.concatenate(rewards), [point for part in calls for point in part]
    )
    kept = _undominated(joined.costs, joined.rewards)
    return _Front(joined.costs[kept], joined.rewards[kept], [joined.calls[point] for point in kept])


def _undominated(costs: Floats, rewards: Floats) -> Ints:
    order = np.lexsort((-rewards, costs))
    best_so_far = np.maximum.accumulate((rewards[order] - rewards[order[0]]) // _RESOLUTION)
    return np.asarray(order[np.diff(best_so_far, prepend=-1) > 0])


# What a person takes in at a glance.
_MOST_PATHS, _LEAST_SHARE = 6, 0.005
# The rows are shuffled, and the median is shown to the nearest percent.
_ROWS_FOR_A_MEDIAN = 500


def graph_of(plan: Plan, members: Collection[int]) -> Graph:
    """The plan as it is saved and served. Branches to others than `members` were never taken, and are cut."""
    examples = plan.states.examples
    names = examples.pool.names
    taken_by_all = (visit.path for visit in plan.visits if len(visit.rows) == plan.states.rows)
    opening = max(taken_by_all, key=len, default=())
    kept = [asked for asked in plan.actions if asked and set(opening) <= asked <= set(members)]
    return Graph(
        labels=list(examples.labels),
        evidence={names[member]: examples.table(member) for member in sorted(members)},
        gains=examples.gains,
        opening=[names[member] for member in opening],
        routing=None if opening else Fork(**_fork(plan, NOBODY, members)),
        states=[_saved_state(plan, asked, members) for asked in reversed(kept)],
        paths=_commonest_paths(plan, max(len(opening), 1)),
    )


def _saved_state(plan: Plan, asked: Asked, members: Collection[int]) -> State:
    decider = plan.states.of(asked).decider
    fields: dict[str, Any] = {"pick" if isinstance(decider, Pick) else "vote": decider}
    if not set(plan.actions[asked]).isdisjoint(members):
        fields |= _fork(plan, asked, members)
        fields |= {"least_gain": plan.thresholds.get(asked, 0.0), "lottery": plan.has_lottery(asked)}
    return State(**fields)


def _fork(plan: Plan, asked: Asked, members: Collection[int]) -> dict[str, Any]:
    """The fields of a `Fork`."""
    choice = plan.choices[asked]
    names = plan.states.examples.pool.names
    branches = []
    for member, row in zip(plan.actions[asked], choice.coefficients, strict=True):
        if member in members:
            # A `Knapsack` writes its choices as curves alone, with knots of its own.
            parts = [slice(None)] if len(row) == len(choice.knots) else plan.states.of(asked).parts
            fields = zip(("curve", "by_label", "by_component", "by_component_in_doubt"), parts, strict=False)
            branches.append({"ask": names[member]} | {name: row[part].tolist() for name, part in fields})
    return {"knots": choice.knots.tolist(), "branches": branches, "price": choice.price}


def _commonest_paths(plan: Plan, opening: int) -> list[Path]:
    """The paths for people to read, with the median confidence after the `opening` calls and each further."""
    examples = plan.states.examples
    counts = examples.counts
    endings = {visit.path: visit.ending for visit in plan.visits}
    shares = Counter({path: float(counts.take(rows).sum() / counts.sum()) for path, rows in endings.items()})
    paths = []
    for path, share in shares.most_common(_MOST_PATHS):
        if share >= _LEAST_SHARE:
            rows = endings[path][:_ROWS_FOR_A_MEDIAN]
            states = [plan.states.of(frozenset(path[:end])) for end in range(opening, len(path) + 1)]
            medians = np.sort([state.confidence.take(rows) for state in states])[:, len(rows) // 2]
            shown = medians.clip(0, 1).round(4).tolist() if examples.has_probabilities else []
            asked = [examples.pool.names[member] for member in path]
            paths.append(Path(asked=asked, share=min(round(share, 4), 1), confidences=shown))
    return paths
