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
from votesack_plugins.voting.tally import Standing, SubsetVote, stopping_score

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
# Keeps the design invertible where a knot has no example near it.
_LEAST_RIDGE = 1e-3
# Rows × states that are kept. One takes about 200 bytes.
_CELLS_CACHED = 1_500_000


@lru_cache(1024)
def any_order(members: tuple[tuple[int, ...], ...], first: int | None = None) -> Actions:
    """The actions of a cascade that may branch. Without a `first`, any member may come first.

    Each member is given by its samples, which are asked in order.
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
        self._regressed = np.s_[..., : min(rows, _ROWS_TO_REGRESS)]
        self._components = examples.components[:rows].T
        self._labels = len(examples.labels) if asked and not screening else 0
        self.decider: SubsetVote | Pick | None = None
        decided = Standing(np.full(rows, -1), np.zeros(rows))
        if asked:
            self.decider, decided = examples.decide(examples.best_first(asked), rows, screening=screening)
        self.decisions = decided.decision
        self.confidence = decided.confidence
        gains = np.array(examples.gains) if examples.gains else None
        self.scores = stopping_score(decided.confidence, decided.probabilities, gains)
        self.rewards = examples.rewards(decided) if asked else np.zeros(rows)

    @cached_property
    def outcomes(self) -> Floats:
        """Examples × 4, for stopping here: the reward, the expected cost, the bill, and its square."""
        expected, bill = sum(map(self._examples.costs, sorted(self._asked)), start=np.zeros((2, 1)))
        return np.column_stack([self.rewards, expected, bill, bill**2])

    @cached_property
    def knots(self) -> Floats:
        scores = np.sort(self.scores[self._regressed])
        quantiles = scores[np.arange(_KNOTS) * (len(scores) - 1) // (_KNOTS - 1)]
        return np.array(sorted(set(quantiles.round(_KNOT_DECIMALS).tolist())))

    def regress(self, gains: Floats32, members: Sequence[int]) -> tuple[Floats32, Floats32]:
        """From members × prices × examples gains: members × prices × features coefficients, and the fit."""
        features, weighted = self._design
        # Without components, all members have one prior.
        inverses = list(map(self._inverse, members if self._examples.is_informed else [None]))
        products = gains.reshape(-1, gains.shape[2]) @ weighted.T
        coefficients = (products.reshape(len(members), -1, len(features)) @ inverses).astype(np.float32)
        return coefficients, (coefficients.reshape(products.shape) @ features).reshape(gains.shape)

    @cached_property
    def parts(self) -> list[slice]:
        """Where the features are: those of the curve, by label, by component, and by component in doubt."""
        sizes = [0, len(self.knots), self._labels, len(self._components), len(self._components)]
        return [slice(start, end) for start, end in pairwise(accumulate(sizes))]

    def predict(self, coefficients: Floats) -> Floats:
        """The gain on all examples for each row of coefficients, computed as exactly as by a saved rule."""
        curves, by_label, by_component, in_doubt = (coefficients[:, part] for part in self.parts)
        gains = curves @ self._hats
        if self._labels:
            gains += by_label.take(self.decisions, axis=1) * ((1 - self.scores) * (self.decisions >= 0))
        if self._examples.is_informed:
            gains += by_component @ self._components + in_doubt @ self._components * (1 - self.scores)
        return np.asarray(gains)

    @cached_property
    def _hats(self) -> Floats:
        """Knots × examples: the spline's basis. Each hat function is the difference of two ramps."""
        knots = self.knots[:, np.newaxis]
        hats = np.ones((len(knots), len(self.scores)))
        ramps = (self.scores - knots[:-1]) * (1 / (knots[1:] - knots[:-1]))
        hats[1:] = ramps.clip(0, 1, out=ramps)
        hats[:-1] -= ramps
        return hats

    @cached_property
    def _design(self) -> tuple[Floats32, Floats32]:
        """Features × the examples that are regressed on; and the same times their counts."""
        rows = self._regressed
        curve, by_label, by_component, in_doubt = self.parts
        doubts = (1 - self.scores[rows]).astype(np.float32)
        features = np.empty((in_doubt.stop, len(doubts)), dtype=np.float32)
        features[curve] = self._hats[rows]
        features[by_label] = (self.decisions[rows] == np.arange(self._labels)[:, np.newaxis]) * doubts
        features[by_component] = self._components[rows]
        features[in_doubt] = features[by_component] * doubts
        counts = self._examples.counts[: len(doubts)]
        return features, features if (counts == 1).all() else features * counts.astype(np.float32)

    @cached_property
    def _precision(self) -> Floats:
        """The Gram matrix, plus the precision of two priors: the curve is straight, and labels add 0."""
        features, weighted = self._design
        precision = np.asarray(weighted @ features.T, dtype=float)
        curve, by_label, *_ = self.parts
        size = len(self.knots)
        precision[curve, curve] += _LEAST_RIDGE * np.eye(size)
        if size > 2:
            slope = self.knots - self.knots.sum() / size
            off_the_line = np.eye(size) - 1 / size - slope[:, np.newaxis] * slope / (slope @ slope)
            precision[curve, curve] += _STRAIGHTNESS * off_the_line
        if self._labels:
            typical_doubt = np.mean((1 - self.scores) ** 2) + _LEAST_RIDGE**2
            # With samples, the rows are copies of fewer examples.
            ridge = _LABEL_RIDGE * (10 if self._examples.pool.first_sample else 1)
            precision[by_label, by_label] += ridge * typical_doubt * np.eye(self._labels)
        return precision

    @plugin.cached_method()
    def _inverse(self, member: int | None) -> Floats:
        precision = self._precision.copy()
        if member is not None:
            for part in self.parts[2:]:
                precision[part, part] += self._examples.component_precision(self._asked | {member})
        return np.asarray(np.linalg.inv(precision), np.float64)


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
        coefficients: By state: the members that it may ask × prices × features, of the gains' regression.
        values: By first member: each example's reward, less the price of the further calls. For `ROUTED`,
            less that of all calls.
        mean_values: By first member and by price: the mean of those.
    """

    def __init__(self, states: States, actions: Actions, prices: Floats) -> None:
        self.states = states
        self.actions = actions
        self.prices = prices
        self.coefficients: dict[Asked, Floats32] = {}
        self._rows = slice(min(states.rows, _ROWS_TO_REGRESS))
        # Prices × 2. Its product with a reward and a cost is reward − price · cost.
        self._net = np.array([np.ones(len(prices)), -prices], dtype=np.float32).T
        # By state with branches: the gain of the branch that is predicted best, and whether it is taken.
        self._best: dict[Asked, tuple[Floats32, NDArray[np.bool_]]] = {}
        for asked, successors in actions.items():
            plugin.checkpoint()
            if successors:
                self._best[asked] = self._best_branch(asked, successors)

        self.values = {ROUTED: self._best[NOBODY][0]} if NOBODY in actions else {}
        no_gain = np.zeros((len(prices), 1), np.float32)
        for first in members_in(actions):
            if (alone := frozenset([first])) in actions:
                further = self._further_gain(alone, first) if actions[alone] else no_gain
                self.values[first] = further + self._rewards(alone).astype(np.float32)
        counts = states.examples.counts[self._rows]
        shares = (counts / counts.sum()).astype(np.float32)
        self.mean_values = {first: (value @ shares).astype(float) for first, value in self.values.items()}
        del self._best

    def _best_branch(self, asked: Asked, successors: Sequence[int]) -> tuple[Floats32, NDArray[np.bool_]]:
        examples, rows = self.states.examples, self._rows
        rewards = self._rewards(asked)
        # A known cost stays out of the regression.
        changes = [
            (self._rewards(asked | {member}) - rewards, examples.unknown_costs(member)[rows])
            for member in successors
        ]
        gains = self._net @ np.array(changes, dtype=np.float32)
        for gain, member in zip(gains, successors, strict=True):
            if asked | {member} in self._best:
                gain += self._further_gain(asked | {member}, member)
        self.coefficients[asked], predicted = self.states.of(asked).regress(gains, successors)
        for place, member in enumerate(successors if examples.is_informed else ()):
            charges = self._net[:, 1:] * examples.known_costs(member)[rows].astype(np.float32)
            gains[place] += charges
            predicted[place] += charges
        best_gain, best_predicted = gains[0].copy(), predicted[0]
        for gain, prediction in zip(gains[1:], predicted[1:], strict=True):
            # Several times quicker than `where`, whose branches the processor cannot predict.
            gain -= best_gain
            gain *= prediction > best_predicted
            best_gain += gain
            np.maximum(best_predicted, prediction, out=best_predicted)
        return best_gain, best_predicted > 0

    def _rewards(self, asked: Asked) -> Floats:
        return self.states.of(asked).rewards[self._rows]

    def _further_gain(self, asked: Asked, latest: int) -> Floats32:
        """value − reward in this state. Where the latest member gave no answer, stopping is not allowed."""
        gain, goes_on = self._best[asked]
        return gain * (goes_on | self.states.examples.is_missing(latest)[self._rows])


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
# A bisection ends once it has spent this part of the budget.
_ALL_SPENT = 0.9998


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
        if (spent := spending(middle)) > budget:
            too_low = middle
        elif spent < _ALL_SPENT * budget:
            enough = middle
        else:
            return middle
    return enough


# A gain that no branch reaches, and that a saved rule can still hold.
_NEVER = 1e6
# Of a saved coefficient.
_DECIMALS = 7
# While a plan falls short, another state's threshold moves too, up to so many in all.
_MOST_MOVES = 3
# A move tries so many states, the busiest first. The others hold too few examples to fill a gap.
_MOST_STATES = 4
# As a part of a negligible shortfall: a move that comes so close ends the search for a better one.
_CLOSE = 0.1


@dataclass(frozen=True, eq=False)
class Choice:
    """How one state chooses among its branches, which are the members that it may ask."""

    knots: Floats
    coefficients: Floats
    """Branches × features, in the order of `FittedState.parts`."""
    gains: Callable[[], Floats]
    """Branches × examples, as predicted. Many states are never reached, so they are computed on demand."""
    price: float = 0.0
    """The price on known costs."""

    @cached_property
    def best(self) -> tuple[Ints, Floats]:
        """Each example's best branch, and its predicted gain."""
        gains = self.gains()
        return best_of(gains), gains.max(axis=0)


class Visit(NamedTuple):
    """The examples that have asked the members of a path in that order, and which of them stop there."""

    path: tuple[int, ...]
    rows: Ints
    stops: NDArray[np.bool_]

    @property
    def ending(self) -> Ints:
        return self.rows.compress(self.stops)


class _Sweep(NamedTuple):
    """Each threshold that one state may have, falling, with the plan's reward and cost at it."""

    thresholds: Floats
    rewards: Floats
    costs: Floats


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

    @property
    def rewards(self) -> Floats:
        """By example."""
        return self._outcomes_of(self.visits, np.arange(self.states.rows))[:, 0]

    @cached_property
    def _means(self) -> Floats:
        """Of `FittedState.outcomes`, where each example stops."""
        counts, totals = self.states.examples.counts, np.zeros(4)
        for visit in self.visits:
            ending = visit.ending
            totals += counts.take(ending) @ self.states.of(frozenset(visit.path)).outcomes.take(
                ending, axis=0
            )
        return np.asarray(totals / counts.sum())

    @property
    def reward(self) -> float:
        return float(self._means[0])

    @property
    def cost(self) -> float:
        """What must fit the budget: the higher of the mean expected cost and the mean bill."""
        return float(max(self._means[1:3]))

    @property
    def bill(self) -> float:
        """The mean of the recorded bills, which is the mean cost that is reported."""
        return float(self._means[2])

    @property
    def mean_square_bill(self) -> float:
        return float(self._means[3])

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
        yield from self._walk_on(path, rows.compress(goes_on))

    def _walk_on(self, path: tuple[int, ...], rows: Ints) -> Iterator[Visit]:
        """The later visits of these examples, if none of them stops at the end of the path."""
        members = self.actions[asked := frozenset(path)]
        branches = self.choices[asked].best[0].take(rows)
        for branch, member in enumerate(members):
            if (taking := rows.compress(branches == branch) if len(members) > 1 else rows).size:
                yield from self._walk((*path, member), taking)

    def _gains(self, path: tuple[int, ...], rows: Ints, *, with_lottery: bool) -> Floats:
        gains = self.choices[frozenset(path)].best[1].take(rows)
        return gains + self.states.examples.tickets(path[0])[rows] if with_lottery else gains

    def _outcomes_of(self, visits: Iterable[Visit], rows: Ints) -> Floats:
        """`FittedState.outcomes` where these examples stop, which each does in one of the visits."""
        endings = {visit.path: visit.ending for visit in visits}
        parts = [self.states.of(frozenset(path)).outcomes.take(own, axis=0) for path, own in endings.items()]
        places = np.empty(self.states.rows, dtype=np.intp)
        places[np.concatenate([*endings.values()])] = np.arange(len(rows))
        return np.concatenate(parts).take(places.take(rows), axis=0)

    @cached_property
    def free_to_stop(self) -> dict[Asked, list[Visit]]:
        """By state with branches: the visits of the examples whose latest answer is not missing."""
        by_state: dict[Asked, list[Visit]] = {}
        for path, rows, stops in self.visits:
            if (asked := frozenset(path)) in self.choices:
                is_free = ~self.states.examples.is_missing(path[-1])[rows]
                if is_free.any():
                    by_state.setdefault(asked, []).append(Visit(path, rows[is_free], stops[is_free]))
        return by_state

    def moved(self, asked: Asked, budget: float) -> "tuple[float, Plan]":
        """The most reward within the budget if only this state's threshold moves, or −∞; and that plan."""
        thresholds, rewards, costs = self._sweep(asked)
        if not (affordable := costs.searchsorted(budget, "right")):
            return -math.inf, self
        best = rewards[:affordable].argmax()
        return float(rewards[best]), replace(
            self, thresholds={**self.thresholds, asked: float(thresholds[best])}
        )

    @plugin.cached_method()
    def _sweep(self, asked: Asked) -> _Sweep:
        examples, visits = self.states.examples, self.free_to_stop[asked]
        gains = np.concatenate(
            [self._gains(visit.path, visit.rows, with_lottery=examples.draws_lots) for visit in visits]
        )
        rows = np.concatenate([visit.rows for visit in visits])
        stops = np.concatenate([visit.stops for visit in visits])
        # What follows depends on the state, not on the order that led to it, so any of the paths will do.
        later = self._walk_on(visits[0].path, rows)
        order = np.argsort(-gains)
        gains, rows, stops = gains.take(order), rows.take(order), stops.take(order)

        # 3 × those examples: what going on adds to the mean reward, the expected cost and the bill.
        changes = self._outcomes_of(later, rows) - self.states.of(asked).outcomes.take(rows, axis=0)
        added = np.multiply(changes.T[:3], examples.counts.take(rows) / examples.counts.sum(), order="C")
        # The plan's means, without what the examples that now go on add to them.
        if_all_stop = self._means[:3] - added @ (1.0 - stops)
        if examples.draws_lots:
            # A lottery cannot tell lucky examples from others that look alike, so neither may its threshold.
            alike = np.unique(self.choices[asked].best[1][rows].round(_DECIMALS), return_inverse=True)[1]
            added[0] = (np.bincount(alike, added[0]) / np.bincount(alike))[alike]

        # The places after which a threshold fits. Examples with equal gains stay on one side.
        ends = np.flatnonzero(gains[:-1] - gains[1:] > 10 * GAIN_TIE)
        totals = added.cumsum(axis=1).take(np.append(ends, -1), axis=1)
        rewards, expected, bills = np.hstack([np.zeros((3, 1)), totals]) + if_all_stop[:, np.newaxis]
        thresholds = np.concatenate([[_NEVER], (gains[ends] + gains[ends + 1]) / 2, [-_NEVER]])
        return _Sweep(thresholds, rewards, np.maximum(expected, bills))

    def rerouted(self, budget: float) -> "Plan | None":
        """A routed plan with the lowest price on its first call that keeps to the budget, if any does."""
        examples, choice, firsts = self.states.examples, self.choices[NOBODY], self.actions[NOBODY]
        rows = np.arange(self.states.rows)
        shares = examples.counts / examples.counts.sum()
        # First members × examples; and for each such pair in turn, the outcomes that follow.
        gains = self.states.of(NOBODY).predict(choice.coefficients)
        known = np.array(list(map(examples.known_costs, firsts)))
        outcomes = np.vstack([self._outcomes_of(self._walk((first,), rows), rows) for first in firsts])

        def spending(price: float) -> float:
            means = shares @ outcomes.take(best_of(gains - price * known) * len(rows) + rows, axis=0)
            return float(max(means[1:3]))

        if (price := price_within(budget, spending, float(known.max()))) is None:
            return None
        routing = replace(choice, gains=lambda: gains - price * known, price=price)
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

    @plugin.cached_method(1)
    def bound(self, budget: float) -> float:
        return float(self.bounds(budget).min())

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
        # The plan that is nearer to the budget needs the smaller change.
        near.sort(key=lambda plan: abs(plan.cost - budget))
        enough = mixed - _CLOSE * self._negligible
        best = under
        for plan in near if self.first == ROUTED else ():
            if (rerouted := plan.rerouted(budget)) and rerouted.reward > best.reward:
                best = rerouted
                if best.reward >= enough:
                    return Planned(best)
        starts = [best, *near] if best is not under else near
        for _ in range(_MOST_MOVES):
            reward, moved = _best_move(starts, budget, enough)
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
        for asked, by_price in induction.coefficients.items():
            coefficients = by_price[:, place].astype(float).round(_DECIMALS).clip(-_NEVER / 4, _NEVER / 4)
            state = induction.states.of(asked)
            known = [examples.known_costs(member) for member in induction.actions[asked] if price]
            choices[asked] = Choice(
                state.knots, coefficients, partial(_net_gains, state, coefficients, price, known), price
            )
        return Plan(induction.states, induction.actions, self.first, choices)


def _net_gains(state: FittedState, coefficients: Floats, price: float, known: list[Floats]) -> Floats:
    gains = state.predict(coefficients)
    return gains - price * np.array(known) if known else gains


def _best_move(starts: list[Plan], budget: float, enough: float) -> tuple[float, Plan]:
    """Moves one threshold of one plan. Returns the best reward, or the first that is `enough`."""
    busiest = [
        (sum(len(visit.rows) for visit in visits), plan, asked)
        for plan in starts
        for asked, visits in plan.free_to_stop.items()
    ]
    best = (-math.inf, starts[0])
    for _, plan, asked in sorted(busiest, key=itemgetter(0), reverse=True)[:_MOST_STATES]:
        best = max(best, plan.moved(asked, budget), key=itemgetter(0))
        if best[0] >= enough:
            break
    return best
