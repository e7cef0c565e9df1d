"""Learns when a cascade stops and whom it asks next, by backward induction.

A state S is the set of members asked so far. Stopping there earns reward(S). Asking a member m costs cost(m),
and leads to S + m. The aim is the highest mean reward within a mean cost, and a price λ on cost, the Lagrange
multiplier, makes that an optimal stopping problem. As Longstaff and Schwartz do, it is solved by regression.
From the largest states down, for each example:

    gain(S, m)      = value(S + m) − λ · cost(m) − reward(S)
    predicted(S, m) = the regression of gain(S, m) on what is known in S
    value(S)        = reward(S) + gain(S, m)    for the m that is predicted best, if that is above 0
                    = reward(S)                 otherwise

Choices go by the regression, but values are the recorded ones, so its errors do not add up. The steps are:

    FittedState     one state's decisions, their rewards, and the regression
    Induction       the recursion above, for a grid of prices at once
    Plan            the policy at one price, run on the examples
    PricedPlans     from the two prices on either side of a budget to the plan that meets it

Examples with the same answers look alike, and so go on or stop together, which makes spending come in steps.
On free text a *lottery* splits them: each gets a *ticket*, a hash of its first answer, that is added to its
gain. The *components* are the principal components of a forecast from the inputs.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import accumulate, pairwise, product
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.cascades.examples import Examples
from votesack_plugins.cascades.graph import GAIN_TIE, Pick, best_of
from votesack_plugins.voting.member_models import Floats32
from votesack_plugins.voting.tally import SubsetVote, stopping_score

Asked = frozenset[int]
"""A state: the members that have been asked."""
Actions = Mapping[Asked, Sequence[int]]
"""Whom each state may ask next. The largest states come first."""
ROUTED = -1
"""Stands in for the first member where the inputs choose it, in the empty state."""
NOBODY: Asked = frozenset()

# Twice as many rows gain a hundredth of a point.
_ROWS_FOR_SCREENING = 1200
# The regressions have few terms, and more rows no longer move them.
_ROWS_TO_REGRESS = 6000
# Gains are nearly straight in the doubt, and more knots only fit noise.
_KNOTS = 6
# Closer knots are one.
_KNOT_DECIMALS = 5
# In examples: how firmly the curve is held straight, and the labels alike. A third or thrice does as well.
_STRAIGHTNESS, _LABEL_RIDGE = 10.0, 100.0
# A ridge is a gain's variance, about 0.1, over its coefficient's prior variance. Those are 0.7² along a
# member's skill, and 0.15² in any other direction.
_SKILL_RIDGE, _COMPONENT_RIDGE = 0.2, 4.5
# Keeps the design invertible where a knot has no example near it.
_LEAST_RIDGE = 1e-3
# Rows × states that are kept. One takes about 200 bytes.
_CELLS_CACHED = 1_500_000


def any_order(members: Sequence[Sequence[int]], first: int | None = None) -> Actions:
    """The actions of a cascade that may branch. Without a `first`, any member may come first.

    Each member is the list of its samples, which are asked in order.
    """
    actions: dict[Asked, Sequence[int]] = {}
    for counts in sorted(product(*(range(len(own), -1, -1) for own in members)), key=sum, reverse=True):
        drawn = list(zip(members, counts, strict=True))
        asked = frozenset(sample for samples, count in drawn for sample in samples[:count])
        if first == ROUTED or first in asked or (first is None and asked):
            actions[asked] = [samples[count] for samples, count in drawn if count < len(samples)]
    return actions


def members_in(actions: Actions) -> Asked:
    """All the members that may be asked, which are the largest state."""
    return next(iter(actions))


def one_order(order: Sequence[int]) -> Actions:
    """The actions of a chain."""
    return {frozenset(order[:size]): order[size : size + 1] for size in range(len(order), 0, -1)}


class FittedState:
    """What stopping in one state decides and earns on each example, and a ridge regression for its gains.

        gain ≈ curve(s) + by_label[decision] · (1 − s) + (by_component + in_doubt · (1 − s)) · components

    The stopping score s says how sure the decision is, and 1 − s is the doubt. The curve is a linear spline.
    The design depends neither on the gain nor on the price, so one inverse serves all prices.
    """

    def __init__(self, examples: Examples, asked: Asked, *, rows: int, screening: bool) -> None:
        self._examples = examples
        self._asked = asked
        self._counts = examples.counts[: min(rows, _ROWS_TO_REGRESS)].astype(np.float32)
        self._components = examples.components[:rows].T
        self._labels = len(examples.labels) if asked and not screening else 0
        self.decider: SubsetVote | Pick | None = None
        if not asked:
            self.decisions = np.full(rows, -1)
            self.confidence = self.scores = self.rewards = np.zeros(rows)
            return
        self.decider, decided = examples.decide(examples.best_first(asked), rows, screening=screening)
        self.decisions = decided.decision
        self.confidence = decided.confidence
        gains = np.array(examples.gains) if examples.gains else None
        self.scores = stopping_score(decided.confidence, decided.probabilities, gains)
        self.rewards = examples.rewards(decided)

    @cached_property
    def outcomes(self) -> Floats:
        """Examples × 3, for stopping here: the reward, and the two `Examples.costs` summed over all calls."""
        costs = np.sum([self._examples.costs(member) for member in sorted(self._asked)], axis=0)
        return np.column_stack([self.rewards, *costs])

    @cached_property
    def knots(self) -> Floats:
        scores = np.sort(self.scores[: len(self._counts)])
        places = np.linspace(0, len(scores) - 1, _KNOTS).astype(np.intp)
        return np.unique(scores[places].round(_KNOT_DECIMALS))

    def regress(self, gains: Floats32, member: int) -> tuple[Floats32, Floats32]:
        """From prices × examples gains of asking the member: prices × features coefficients, and the fit."""
        features, weighted, _ = self._design
        if self._examples.is_informed:
            coefficients = gains @ weighted.T @ self._inverse(member)
        else:
            coefficients = gains @ self._projection
        return coefficients, coefficients @ features

    def parts(self, coefficients: Floats) -> list[Floats]:
        """Splits the last axis into the curve, and the terms by label, by component, and by that in doubt."""
        return np.split(coefficients, self._splits, axis=-1)

    @property
    def _splits(self) -> list[int]:
        return list(accumulate([len(self.knots), self._labels, len(self._components)]))

    def predict(self, coefficients: Floats) -> Floats:
        """The gain on all examples for each row of coefficients, computed as exactly as by a saved rule."""
        curves, by_label, by_component, in_doubt = self.parts(coefficients)
        gains = curves @ self._hats
        if self._labels:
            gains += by_label.take(self.decisions, axis=1) * ((1 - self.scores) * (self.decisions >= 0))
        if self._examples.is_informed:
            gains += by_component @ self._components + in_doubt @ self._components * (1 - self.scores)
        return np.asarray(gains)

    @cached_property
    def _hats(self) -> Floats:
        """Knots × examples: the spline's basis. Each hat function is the difference of two ramps."""
        ramps = ((self.scores - self.knots[:-1, np.newaxis]) / np.diff(self.knots)[:, np.newaxis]).clip(0, 1)
        hats = np.vstack([np.ones(len(self.scores)), ramps])
        hats[:-1] -= ramps
        return hats

    @cached_property
    def _design(self) -> tuple[Floats32, Floats32, Floats32]:
        """Features × the examples that are regressed on; the same times the counts; and the Gram matrix."""
        rows = np.s_[..., : len(self._counts)]
        doubts = 1 - self.scores[rows]
        by_label = (self.decisions[rows] == np.arange(self._labels)[:, np.newaxis]) * doubts.astype(
            np.float32
        )
        components = self._components[rows]
        features = np.vstack([self._hats[rows], by_label, components, components * doubts], dtype=np.float32)
        weighted = features * self._counts
        return features, weighted, weighted @ features.T

    @cached_property
    def _projection(self) -> Floats32:
        """From gains to coefficients. Without components, all members have one prior, and so share this."""
        return self._design[1].T @ self._inverse(None)

    @plugin.cached_method()
    def _inverse(self, member: int | None) -> Floats32:
        """The inverse of the Gram matrix plus the prior's precision.

        The curve's prior is a straight line, and the labels' is 0. The components' is wide along the skills
        of the members in play, and narrow elsewhere; one that is narrow all round loses 0.1 points.
        """
        *_, gram = self._design
        precision = np.zeros(gram.shape)
        blocks = (np.s_[start:end, start:end] for start, end in pairwise([0, *self._splits, len(gram)]))
        curve, by_label, by_component, in_doubt = blocks
        size = len(self.knots)
        precision[curve] = _LEAST_RIDGE * np.eye(size)
        if size > 2:
            slope = self.knots - self.knots.mean()
            off_the_line = np.eye(size) - 1 / size - np.outer(slope, slope) / (slope @ slope)
            precision[curve] += _STRAIGHTNESS * off_the_line
        typical_doubt = np.mean((1 - self.scores) ** 2) + _LEAST_RIDGE**2
        # With samples, the rows are copies of fewer examples.
        ridge = _LABEL_RIDGE * (10 if self._examples.pool.first_sample else 1)
        precision[by_label] = ridge * typical_doubt * np.eye(self._labels)
        if member is not None:
            skills = np.array(list(map(self._examples.loadings, [member, *sorted(self._asked)])))
            covariance = skills.T @ skills / _SKILL_RIDGE + np.eye(skills.shape[1]) / _COMPONENT_RIDGE
            precision[by_component] = precision[in_doubt] = np.linalg.inv(covariance)
        return np.linalg.inv(gram + precision).astype(np.float32)


class States:
    """Fits each state when `of` first asks for it.

    Screening compares many sets of members cheaply: on fewer rows, and with votes that are not fitted.
    """

    def __init__(self, examples: Examples, *, screening: bool) -> None:
        self.examples = examples
        self.rows = min(len(examples.rows), _ROWS_FOR_SCREENING) if screening else len(examples.rows)
        fit_state = partial(FittedState, examples, rows=self.rows, screening=screening)
        self.of = lru_cache(max(64, _CELLS_CACHED // self.rows))(fit_state)


class Induction:
    """The backward induction. Its arrays are prices × examples, since all prices are done at once.

    Attributes:
        coefficients: By state, for each member that it may ask: prices × features, of the gain's regression.
        values: By first member: each example's reward, less the price of the further calls. For `ROUTED`,
            less that of all calls.
        mean_values: By first member and by price: the mean of those.
    """

    def __init__(self, states: States, actions: Actions, prices: Floats) -> None:
        self.states = states
        self.actions = actions
        self.prices = prices
        self.coefficients: dict[Asked, list[Floats32]] = {}
        examples = states.examples
        rows = slice(min(states.rows, _ROWS_TO_REGRESS))
        members = members_in(actions)

        def priced(costs: Floats) -> Floats32:
            return np.outer(prices, costs[rows]).astype(np.float32)

        charges = {member: priced(examples.costs(member)[0]) for member in members}
        known = {member: priced(examples.known_costs(member)) for member in members if examples.is_informed}
        missing = {member: np.flatnonzero(examples.is_missing(member)[rows]) for member in members}
        values: dict[Asked, Floats32] = {}
        continuation_values: dict[Asked, Floats32] = {}

        def value_after(asked: Asked, member: int) -> Floats32:
            """The value of asked + member. Where the member gave no answer, stopping is not allowed."""
            after = asked | {member}
            if not actions[after] or not missing[member].size:
                return values[after]
            value = values[after].copy()
            value[:, missing[member]] = continuation_values[after][:, missing[member]]
            return value

        def regressed(asked: Asked, member: int, rewards: Floats32) -> tuple[Floats32, Floats32]:
            """The gain of asking the member, and its prediction. A known cost stays out of the regression."""
            gain = value_after(asked, member) - charges[member] - rewards
            coefficients, predicted = states.of(asked).regress(
                gain + known[member] if known else gain, member
            )
            self.coefficients.setdefault(asked, []).append(coefficients)
            return gain, predicted - known[member] if known else predicted

        for asked, successors in actions.items():
            plugin.checkpoint()
            rewards = states.of(asked).rewards[rows].astype(np.float32)
            if not successors:
                values[asked] = np.broadcast_to(rewards, (len(prices), len(rewards)))
                continue
            (gain, predicted), *others = (regressed(asked, member, rewards) for member in successors)
            for other_gain, other_predicted in others:
                # Several times quicker than `where`, whose branches the processor cannot predict.
                gain += (other_predicted > predicted) * (other_gain - gain)
                np.maximum(predicted, other_predicted, out=predicted)
            values[asked] = rewards + gain * (predicted > 0)
            continuation_values[asked] = rewards + gain

        self.values = {
            first: value_after(NOBODY, first) for first in members if frozenset([first]) in actions
        }
        if NOBODY in actions:
            self.values[ROUTED] = continuation_values[NOBODY]
        shares = (examples.counts[rows] / examples.counts[rows].sum()).astype(np.float32)
        self.mean_values = {first: (value @ shares).astype(float) for first, value in self.values.items()}


# Prices matter while some call costs between these, in units of the reward: a twentieth of a point, and
# nearly a whole hit.
_LEAST_CHARGE, _MOST_CHARGE = 0.0005, 0.8
# At the last price, no call is worth making, even where a reward is a log likelihood.
_PROHIBITIVE_CHARGE = 30.0
# A member that is cheaper than this part of the most expensive is free, which bounds the number of prices.
_FREE = 1e-6
# What the most expensive call is charged at the two ends of a bisection, in units of the reward.
_NO_CHARGE, _ENDLESS_CHARGE = 1e-7, 1e7
# Enough to part two neighbours among a million lottery tickets.
_HALVINGS = 32


def prices_for(costs: Floats, ratio: float) -> Floats:
    """An ascending grid of prices for calls of these costs. They are powers of `ratio`, which all share."""
    highest = costs.max(initial=0)
    if not highest:
        return np.zeros(1)
    lowest = costs[costs > _FREE * highest].min()
    start = math.floor(math.log(_LEAST_CHARGE / highest, ratio))
    stop = math.ceil(math.log(_MOST_CHARGE / lowest, ratio))
    return np.append(ratio ** np.arange(start, stop, dtype=float), _PROHIBITIVE_CHARGE / lowest)


def price_within(budget: float, spending: Callable[[float], float], highest_cost: float) -> float | None:
    """The lowest price at which the spending keeps to the budget, by bisection; None if there is none."""
    too_low = _NO_CHARGE / (highest_cost or 1)
    enough = _ENDLESS_CHARGE / (highest_cost or 1)
    if spending(too_low) <= budget:
        return too_low
    if spending(enough) > budget:
        return None
    for _ in range(_HALVINGS):
        middle = math.sqrt(too_low) * math.sqrt(enough)
        if spending(middle) <= budget:
            enough = middle
        else:
            too_low = middle
    return enough


# A gain that no branch reaches, and that a saved rule can still hold.
_NEVER = 1e6
# Of a saved coefficient.
_DECIMALS = 7
# While a plan falls short, another state's threshold moves too, up to so many in all.
_MOST_MOVES = 3


class Choice(NamedTuple):
    """How one state chooses among its branches, which are the members that it may ask."""

    knots: Floats
    coefficients: Floats
    """Branches × features, as `FittedState.parts` splits them."""
    price: float
    """The price on known costs."""
    branch: Ints
    gain: Floats
    """Each example's best branch, and its predicted gain."""

    @classmethod
    def of(cls, knots: Floats, coefficients: Floats, gains: Floats, price: float = 0.0) -> "Choice":
        """From branches × examples predicted gains."""
        return cls(knots, coefficients, price, best_of(gains), gains.max(axis=0))


class Visit(NamedTuple):
    """The examples that have asked the members of a path in that order, and which of them stop there."""

    path: tuple[int, ...]
    rows: Ints
    stops: NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Plan:
    """A cascade run on the examples. An example goes on while its best gain passes its state's threshold."""

    states: States
    actions: Actions
    first: int
    choices: Mapping[Asked, Choice]
    """For the states that have branches."""
    thresholds: Mapping[Asked, float] = field(default_factory=dict)
    """For the states where that is not 0."""

    @cached_property
    def visits(self) -> list[Visit]:
        rows = np.arange(self.states.rows)
        return list(self._walk_on((), rows) if self.first == ROUTED else self._walk((self.first,), rows))

    @cached_property
    def outcomes(self) -> Floats:
        """Examples × 3: the reward, the expected cost and the bill, where each example stops."""
        return self._outcomes_of(self.visits)

    @cached_property
    def _means(self) -> Floats:
        counts = self.states.examples.counts
        return np.asarray(counts @ self.outcomes / counts.sum())

    @property
    def reward(self) -> float:
        return float(self._means[0])

    @property
    def cost(self) -> float:
        """What must fit the budget: the higher of the mean expected cost and the mean bill."""
        return float(self._means[1:].max())

    @property
    def bill(self) -> float:
        """The mean of the recorded bills, which is the mean cost that is reported."""
        return float(self._means[2])

    @property
    def members(self) -> frozenset[int]:
        """The members that it ever asks."""
        return frozenset(visit.path[-1] for visit in self.visits)

    @cached_property
    def decisions(self) -> Ints:
        decisions = np.empty(self.states.rows, dtype=np.intp)
        for path, rows, _ in self.visits:
            decisions[rows] = self.states.of(frozenset(path)).decisions[rows]
        return decisions

    def has_lottery(self, asked: Asked) -> bool:
        """Whether tickets split the examples that look alike in this state, as a moved threshold needs."""
        return asked in self.thresholds and self.states.examples.draws_lots

    def _walk(self, path: tuple[int, ...], rows: Ints) -> Iterator[Visit]:
        """The visit of these examples to the end of the path, and all their later ones."""
        asked = frozenset(path)
        if asked not in self.choices:
            yield Visit(path, rows, np.ones(len(rows), dtype=bool))
            return
        gains = self._gains(path, rows, with_lottery=self.has_lottery(asked))
        goes_on = (gains > self.thresholds.get(asked, 0)) | self.states.examples.is_missing(path[-1])[rows]
        yield Visit(path, rows, ~goes_on)
        yield from self._walk_on(path, rows[goes_on])

    def _walk_on(self, path: tuple[int, ...], rows: Ints) -> Iterator[Visit]:
        """The later visits of these examples, if none of them stops at the end of the path."""
        branches = self.choices[frozenset(path)].branch[rows]
        for branch, member in enumerate(self.actions[frozenset(path)]):
            if (taking := rows[branches == branch]).size:
                yield from self._walk((*path, member), taking)

    def _gains(self, path: tuple[int, ...], rows: Ints, *, with_lottery: bool) -> Floats:
        gains = self.choices[frozenset(path)].gain[rows]
        return gains + self.states.examples.tickets(path[0])[rows] if with_lottery else gains

    def _outcomes_of(self, visits: Iterable[Visit]) -> Floats:
        outcomes = np.empty((self.states.rows, 3))
        for path, rows, stops in visits:
            ending = rows[stops]
            outcomes[ending] = self.states.of(frozenset(path)).outcomes.take(ending, axis=0)
        return outcomes

    def moves(self, budget: float) -> Iterator[tuple[float, "Plan"]]:
        """For each state: the most reward within the budget if only its threshold moves, and that plan."""
        for asked, (thresholds, means) in self._sweeps.items():
            if affordable := int(np.searchsorted(np.maximum(means[:, 1], means[:, 2]), budget, "right")):
                best = int(means[:affordable, 0].argmax())
                moved = {**self.thresholds, asked: float(thresholds[best])}
                yield float(means[best, 0]), replace(self, thresholds=moved)

    @cached_property
    def _sweeps(self) -> dict[Asked, tuple[Floats, Floats]]:
        free_to_stop: dict[Asked, list[Visit]] = {}
        for path, rows, stops in self.visits:
            is_free = ~self.states.examples.is_missing(path[-1])[rows]
            if (asked := frozenset(path)) in self.choices and is_free.any():
                free_to_stop.setdefault(asked, []).append(Visit(path, rows[is_free], stops[is_free]))
        return {asked: self._sweep(asked, visits) for asked, visits in free_to_stop.items()}

    def _sweep(self, asked: Asked, visits: list[Visit]) -> tuple[Floats, Floats]:
        """Each threshold that the state may have, falling; and thresholds × 3, the plan's mean outcomes."""
        examples = self.states.examples
        gains = np.concatenate(
            [self._gains(visit.path, visit.rows, with_lottery=examples.draws_lots) for visit in visits]
        )
        order = np.argsort(-gains)
        gains = gains[order]
        rows = np.concatenate([visit.rows for visit in visits])[order]
        stops = np.concatenate([visit.stops for visit in visits])[order]

        # Those examples × 3: what going on adds to each mean. What follows depends on the state, not on
        # the order that led to it, so any one of the paths will do.
        added = self._outcomes_of(self._walk_on(visits[0].path, rows)).take(rows, axis=0)
        added -= self.states.of(asked).outcomes.take(rows, axis=0)
        added *= (examples.counts[rows] / examples.counts.sum())[:, np.newaxis]
        # The plan's means, without what the examples that now go on add to them.
        if_all_stop = self._means - ~stops @ added
        if examples.draws_lots:
            # A lottery cannot tell lucky examples from others that look alike, so neither may its threshold.
            alike = np.unique(self.choices[asked].gain[rows].round(_DECIMALS), return_inverse=True)[1]
            added[:, 0] = (np.bincount(alike, added[:, 0]) / np.bincount(alike))[alike]

        # The places after which a threshold fits. Examples with equal gains stay on one side.
        ends = np.flatnonzero(gains[:-1] - gains[1:] > 10 * GAIN_TIE)
        means = if_all_stop + np.vstack([np.zeros(3), added.cumsum(axis=0)[np.append(ends, -1)]])
        return np.concatenate([[_NEVER], (gains[ends] + gains[ends + 1]) / 2, [-_NEVER]]), means

    def rerouted(self, budget: float) -> "Plan | None":
        """A routed plan with the lowest price on its first call that keeps to the budget, if any does."""
        examples = self.states.examples
        choice = self.choices[NOBODY]
        rows = np.arange(self.states.rows)
        # First members × examples; and for what follows each, × the two costs.
        gains = self.states.of(NOBODY).predict(choice.coefficients)
        known = np.array(list(map(examples.known_costs, self.actions[NOBODY])))
        costs = np.array(
            [self._outcomes_of(self._walk((first,), rows))[:, 1:] for first in self.actions[NOBODY]]
        )

        def spending(price: float) -> float:
            totals = examples.counts @ costs[best_of(gains - price * known), rows]
            return float(totals.max() / examples.counts.sum())

        if (price := price_within(budget, spending, float(known.max()))) is None:
            return None
        routing = Choice.of(choice.knots, choice.coefficients, gains - price * known, price)
        return replace(self, choices={**self.choices, NOBODY: routing})


class Planned(NamedTuple):
    """A plan that keeps to some budget."""

    plan: Plan
    shortfall: float = 0.0
    """What a random mix of two prices' plans would gain over it. Only examples that look alike cause any."""


class PricedPlans:
    """The plans of one induction with one first member, for any budget.

    Prices come in steps, so a budget lies between two plans. From each of those, one state's threshold moves
    until the budget is met. Where the inputs choose the first member, the price of that call moves too.
    """

    def __init__(self, induction: Induction, first: int, negligible: float) -> None:
        """A shortfall under `negligible` counts as none."""
        self.first = first
        self.members = members_in(induction.actions)
        self._induction = induction
        self._negligible = negligible
        costs = induction.states.examples.pool.mean_cost
        self._first_cost = 0.0 if first == ROUTED else costs[first]
        self._whole_cost = costs[list(self.members)].sum()

    def bounds(self, budget: float) -> Floats:
        """By price: the Lagrangian, mean value + price · budget. No plan earns more than the least one."""
        left = min(budget, self._whole_cost) - self._first_cost
        return np.asarray(self._induction.mean_values[self.first] + self._induction.prices * left)

    def values_at(self, budget: float) -> Floats:
        """Each example's value, at the price that suits the budget."""
        return np.asarray(self._induction.values[self.first][self.bounds(budget).argmin()], dtype=float)

    def around(self, budget: float) -> list[Plan]:
        """The plans at the prices on either side of the budget, the cheaper first; or the nearest one."""
        prices = len(self._induction.prices)
        # The least bound is seldom a step away.
        place = int(self.bounds(budget).argmin())
        while place < prices and self._at_price(place).cost > budget:
            place += 1
        while place and self._at_price(place - 1).cost <= budget:
            place -= 1
        return [self._at_price(near) for near in (place, place - 1) if 0 <= near < prices]

    def within(self, budget: float) -> Planned | None:
        """The best plan; None if the missing answers alone, which must be passed on, cost too much."""
        near = self.around(budget)
        if near[0].cost > budget:
            thriftiest = near[0].rerouted(budget) if self.first == ROUTED else None
            return Planned(thriftiest) if thriftiest else None
        if len(near) == 1:
            return Planned(near[0])
        under, over = near
        mixed = float(np.interp(budget, [under.cost, over.cost], [under.reward, over.reward]))
        rerouted = [plan.rerouted(budget) for plan in near if self.first == ROUTED]
        best = max([under, *filter(None, rerouted)], key=lambda plan: plan.reward)
        starts = [under, over, best]
        for _ in range(_MOST_MOVES):
            moves = (move for start in dict.fromkeys(starts) for move in start.moves(budget))
            reward, moved = max(moves, key=itemgetter(0), default=(-math.inf, best))
            if reward <= best.reward + GAIN_TIE:
                break
            if reward > mixed - self._negligible:
                return Planned(moved)
            best = moved
            starts = [best]
        shortfall = mixed - best.reward
        return Planned(best, shortfall if shortfall > self._negligible else 0.0)

    @plugin.cached_method()
    def _at_price(self, place: int) -> Plan:
        """The plan at one price. Its gains are those of the saved rule, so it asks and costs the same."""
        induction = self._induction
        examples = induction.states.examples
        price = float(induction.prices[place]) if examples.is_informed else 0.0
        choices = {}
        for asked, by_branch in induction.coefficients.items():
            coefficients = np.array([by_price[place] for by_price in by_branch], dtype=float)
            coefficients = coefficients.round(_DECIMALS).clip(-_NEVER / 4, _NEVER / 4)
            state = induction.states.of(asked)
            gains = state.predict(coefficients)
            if price:
                gains -= price * np.array(list(map(examples.known_costs, induction.actions[asked])))
            choices[asked] = Choice.of(state.knots, coefficients, gains, price)
        return Plan(induction.states, induction.actions, self.first, choices)
