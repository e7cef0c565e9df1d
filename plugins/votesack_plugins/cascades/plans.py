"""One price's policy at work on the examples, and the moves that make it meet a budget.

Prices come in steps, so a budget lies between two policies. From each of those, one state's `least_gain`
moves until the budget is met. Among open labels, a lottery then splits the examples that look alike.
Where the inputs decide who is asked first, the price of that first call moves too.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from votesack.plugin import Floats, Ints
from votesack_plugins.cascades.graph import GAIN_TIE, Branch, Fork, Graph, Path, Pick, State
from votesack_plugins.cascades.induction import ROUTED, Asked, Induction, Layout, Stages
from votesack_plugins.cascades.policy import best_of
from votesack_plugins.forecasts.fit import price_within
from votesack_plugins.voting.softmax import Floats32
from votesack_plugins.voting.tally import first_true

# A gain that no branch reaches, and that a saved rule can still hold.
NEVER = 1e6
# Of a saved coefficient.
_DECIMALS = 7
# While a plan falls short, another state's threshold moves too, up to so many in all.
_MOST_MOVES = 3


class Choice(NamedTuple):
    """A state's best branch for each example."""

    knots: Floats
    coefficients: Floats
    """Branches × features, as `Stage.parts` splits them."""
    branch: Ints
    gain: Floats
    price: float
    """On the cost that the inputs foretell."""

    @classmethod
    def of(cls, knots: Floats, coefficients: Floats, gains: Floats, price: float = 0.0) -> "Choice":
        """`gains` are branches × examples."""
        best = gains.max(axis=0)
        return cls(knots, coefficients, first_true(gains >= best - GAIN_TIE), best, price)


class Visit(NamedTuple):
    """The examples that take one path, as far as it has come."""

    path: tuple[int, ...]
    rows: Ints
    stops: NDArray[np.bool_]


class Move(NamedTuple):
    """Another threshold for one state, and the plan's reward with it."""

    asked: Asked
    least_gain: float
    reward: float


class _Cuts(NamedTuple):
    """A plan's totals for each threshold that one state may have, by rising cost."""

    least_gains: Floats
    rewards: Floats
    costs: Floats


@dataclass(frozen=True, eq=False)
class Plan:
    """A cascade on the examples. Its cost is the higher of what was foreseen and what was recorded."""

    stages: Stages
    layout: Layout
    first: int
    choices: Mapping[Asked, Choice]
    """For the states that have branches."""
    least_gains: Mapping[Asked, float] = field(default_factory=dict)
    """Where that is not 0."""

    @classmethod
    def at_price(cls, stages: Stages, induction: Induction, place: int) -> "Plan":
        """Its gains are worked out as the saved rule will, so that it asks and costs exactly the same."""
        examples, choices = stages.examples, {}
        price = float(induction.prices[place]) if examples.is_informed else 0.0
        for asked, by_branch in induction.coefficients.items():
            if by_branch:
                coefficients = np.array([own[place] for own in by_branch], dtype=float)
                coefficients = coefficients.round(_DECIMALS).clip(-NEVER / 4, NEVER / 4)
                stage = stages.of(asked)
                gains = stage.predicted(coefficients)
                if price:
                    gains -= price * np.array(list(map(examples.forecast_costs, induction.layout[asked])))
                choices[asked] = Choice.of(stage.knots, coefficients, gains, price)
        return cls(stages, induction.layout, induction.first, choices)

    @cached_property
    def visits(self) -> list[Visit]:
        rows = np.arange(self.stages.rows)
        return list(self._walk_on((), rows) if self.first == ROUTED else self._walk((self.first,), rows))

    @cached_property
    def outcomes(self) -> Floats:
        """As `Stage.outcomes`, where each example stops."""
        return self._outcomes_of(self.visits)

    @cached_property
    def _means(self) -> Floats:
        counts = self.stages.examples.counts
        return np.asarray(counts @ self.outcomes / counts.sum())

    @property
    def reward(self) -> float:
        return float(self._means[0])

    @property
    def cost(self) -> float:
        return float(self._means[1:].max())

    @cached_property
    def bill_moments(self) -> tuple[float, float]:
        """The mean of an example's recorded cost, and of its square."""
        return float(self._means[2]), self.stages.examples.mean(self.outcomes[:, 2] ** 2)

    @property
    def members(self) -> frozenset[int]:
        """Those that it ever asks."""
        return frozenset(visit.path[-1] for visit in self.visits)

    @cached_property
    def decisions(self) -> Ints:
        decisions = np.empty(self.stages.rows, dtype=np.intp)
        for path, rows, _ in self.visits:
            decisions[rows] = self.stages.of(frozenset(path)).decisions[rows]
        return decisions

    def has_lottery(self, asked: Asked) -> bool:
        return asked in self.least_gains and self.stages.examples.draws_lots

    def best_move(self, budget: float) -> Move | None:
        """The best other threshold for any one state, within the budget."""
        moves = []
        for asked, cuts in self._cuts.items():
            if affordable := int(np.searchsorted(cuts.costs, budget, "right")):
                best = int(cuts.rewards[:affordable].argmax())
                moves.append(Move(asked, float(cuts.least_gains[best]), float(cuts.rewards[best])))
        return max(moves, key=lambda move: move.reward, default=None)

    def moved(self, move: Move) -> "Plan":
        return replace(self, least_gains={**self.least_gains, move.asked: move.least_gain})

    def rerouted(self, budget: float) -> "Plan | None":
        """With the lowest price on the first call that keeps to the budget; None if there is none."""
        examples, nobody = self.stages.examples, frozenset[int]()
        firsts, choice = self.layout[nobody], self.choices[nobody]
        values = self.stages.of(nobody).predicted(choice.coefficients)
        costs = np.array(list(map(examples.forecast_costs, firsts)))
        rows = np.arange(self.stages.rows)
        # Firsts × examples × the two costs.
        bills = np.array([self._outcomes_of(self._walk((first,), rows))[:, 1:] for first in firsts])

        def spending(price: float) -> float:
            totals = examples.counts @ bills[best_of(values - price * costs), rows]
            return float(totals.max() / examples.counts.sum())

        if (price := price_within(budget, spending, float(costs.max()))) is None:
            return None
        routing = Choice.of(choice.knots, choice.coefficients, values - price * costs, price)
        return replace(self, choices={**self.choices, nobody: routing})

    def _walk(self, path: tuple[int, ...], rows: Ints) -> Iterator[Visit]:
        asked = frozenset(path)
        if asked not in self.choices:
            yield Visit(path, rows, np.ones(len(rows), dtype=bool))
            return
        gains = self._gains(path, rows, with_lottery=self.has_lottery(asked))
        goes_on = (gains > self.least_gains.get(asked, 0)) | self.stages.examples.is_missing(path[-1])[rows]
        yield Visit(path, rows, ~goes_on)
        yield from self._walk_on(path, rows[goes_on])

    def _walk_on(self, path: tuple[int, ...], rows: Ints) -> Iterator[Visit]:
        asked = frozenset(path)
        branches = self.choices[asked].branch[rows]
        for branch, member in enumerate(self.layout[asked]):
            if (own := rows[branches == branch]).size:
                yield from self._walk((*path, member), own)

    def _gains(self, path: tuple[int, ...], rows: Ints, *, with_lottery: bool) -> Floats:
        gains = self.choices[frozenset(path)].gain[rows]
        return gains + self.stages.examples.tickets(path[0])[rows] if with_lottery else gains

    def _outcomes_of(self, visits: Iterable[Visit]) -> Floats:
        outcomes = np.empty((self.stages.rows, 3))
        for path, rows, stops in visits:
            ending = rows[stops]
            outcomes[ending] = self.stages.of(frozenset(path)).outcomes.take(ending, axis=0)
        return outcomes

    @cached_property
    def _cuts(self) -> dict[Asked, _Cuts]:
        examples = self.stages.examples
        free_to_stop: dict[Asked, list[Visit]] = {}
        for path, rows, stops in self.visits:
            is_free = ~examples.is_missing(path[-1])[rows]
            if frozenset(path) in self.choices and is_free.any():
                free_to_stop.setdefault(frozenset(path), []).append(
                    Visit(path, rows[is_free], stops[is_free])
                )
        return {asked: self._cuts_in(asked, visits) for asked, visits in free_to_stop.items()}

    def _cuts_in(self, asked: Asked, visits: list[Visit]) -> _Cuts:
        examples = self.stages.examples
        rows = np.concatenate([visit.rows for visit in visits])
        stops = np.concatenate([visit.stops for visit in visits])
        gains = np.concatenate(
            [self._gains(visit.path, visit.rows, with_lottery=examples.draws_lots) for visit in visits]
        )
        order = np.argsort(-gains)
        rows, stops, gains = rows[order], stops[order], gains[order]

        # Those examples × 3: what going on adds to each mean.
        added = self._outcomes_of(self._walk_on(visits[0].path, rows)).take(rows, axis=0)
        added -= self.stages.of(asked).outcomes.take(rows, axis=0)
        added *= (examples.counts[rows] / examples.counts.sum())[:, np.newaxis]
        if_all_stop = self._means - ~stops @ added
        if examples.draws_lots:
            # A lottery cannot tell lucky examples from others that look alike, so neither may its threshold.
            alike = np.unique(self.choices[asked].gain[rows].round(_DECIMALS), return_inverse=True)[1]
            added[:, 0] = (np.bincount(alike, added[:, 0]) / np.bincount(alike))[alike]

        # The places after which a threshold fits. Examples with equal gains stay on one side.
        ends = np.flatnonzero(gains[:-1] - gains[1:] > 10 * GAIN_TIE)
        means = if_all_stop + np.vstack([np.zeros(3), added.cumsum(axis=0)[np.append(ends, -1)]])
        least_gains = np.concatenate([[NEVER], (gains[ends] + gains[ends + 1]) / 2, [-NEVER]])
        return _Cuts(least_gains, means[:, 0], np.maximum(means[:, 1], means[:, 2]))


class Planned(NamedTuple):
    plan: Plan
    shortfall: float
    """What lots between two prices would gain over it. Only examples that look alike cause any."""


class Plans:
    """The plans of one induction that has one first member, for any budget."""

    def __init__(self, stages: Stages, induction: Induction, negligible: float) -> None:
        """A shortfall under `negligible` counts as none."""
        self.induction = induction
        self._negligible = negligible
        self._examples = stages.examples
        self.at_price = cache(lambda place: Plan.at_price(stages, induction, place))
        self.first = induction.first
        self.members = next(iter(induction.layout))
        self._first_cost = 0.0 if self.first == ROUTED else stages.examples.pool.mean_cost[self.first]
        self._whole_cost = stages.examples.pool.mean_cost[list(self.members)].sum()
        self._mean_values = induction.mean_values(self.first)

    def _bounds(self, budget: float) -> Floats:
        """By price: its value plus the price of the budget. No plan earns more than the least of these."""
        left = min(budget, self._whole_cost) - self._first_cost
        return np.asarray(self._mean_values + self.induction.prices * left)

    def bound(self, budget: float) -> float:
        return float(self._bounds(budget).min())

    def values_at(self, budget: float) -> Floats32:
        """Each example's value, at the price that suits the budget."""
        return np.asarray(self.induction.values[self.first][self._bounds(budget).argmin()])

    def around(self, budget: float) -> list[Plan]:
        """The plans on either side of the budget, the cheaper first; or the one that is nearest."""
        place = self._lowest_price_within(budget)
        return [self.at_price(own) for own in (place, place - 1) if 0 <= own < len(self.induction.prices)]

    def cost_noise(self, budget: float) -> float:
        """About the standard error of the mean cost, for a plan that meets this budget."""
        around, examples = self.around(budget), self._examples
        # Under lots between the two, the mean and the mean square both lie on a straight line.
        mean, mean_square = (
            np.interp(budget, [plan.cost for plan in around], figures)
            for figures in zip(*(plan.bill_moments for plan in around), strict=True)
        )
        return math.sqrt(max(0.0, mean_square - mean**2) / examples.counts.sum())

    def within(self, budget: float) -> Planned | None:
        """None if the missing answers alone, which must be passed on, cost too much."""
        place = self._lowest_price_within(budget)
        if place == len(self.induction.prices):
            thriftiest = self.at_price(place - 1).rerouted(budget) if self.first == ROUTED else None
            return Planned(thriftiest, 0.0) if thriftiest else None
        best = cheaper = self.at_price(place)
        if not place:
            return Planned(best, 0.0)
        dearer = self.at_price(place - 1)
        by_lots = float(np.interp(budget, [cheaper.cost, dearer.cost], [cheaper.reward, dearer.reward]))
        starts = [cheaper, dearer]
        if self.first == ROUTED:
            rerouted = [plan for start in starts if (plan := start.rerouted(budget))]
            best = max([cheaper, *rerouted], key=lambda plan: plan.reward)
            starts += [] if best is cheaper else [best]
        for _ in range(_MOST_MOVES):
            moves = [(move, start) for start in starts if (move := start.best_move(budget))]
            move, start = max(moves, key=lambda pair: pair[0].reward, default=(None, best))
            if move is None or move.reward <= best.reward + GAIN_TIE:
                break
            best = start.moved(move)
            if move.reward > by_lots - self._negligible:
                return Planned(best, 0.0)
            starts = [best]
        shortfall = by_lots - best.reward
        return Planned(best, shortfall if shortfall > self._negligible else 0.0)

    def _lowest_price_within(self, budget: float) -> int:
        """Its place. The search starts where the bound is least, which is seldom a step away."""
        place = int(self._bounds(budget).argmin())
        while place < len(self.induction.prices) and self.at_price(place).cost > budget:
            place += 1
        while place and self.at_price(place - 1).cost <= budget:
            place -= 1
        return place


# MERGED Writes a plan down as the graph that is saved and served.

# What a person takes in at a glance.
_MOST_PATHS, _LEAST_SHARE = 6, 0.005
# The rows are in random order, and the median is shown to the nearest percent.
_ROWS_FOR_A_MEDIAN = 500


def graph_of(plan: Plan, members: Collection[int]) -> Graph:
    """`members` hold all that the plan asks. Its branches to others were never taken, and are left out."""
    examples = plan.stages.examples
    names = examples.pool.names
    taken_by_all = (visit.path for visit in plan.visits if len(visit.rows) == plan.stages.rows)
    opening = max(taken_by_all, key=len, default=())
    kept = [asked for asked in plan.layout if asked and set(opening) <= asked <= set(members)]
    return Graph(
        labels=list(examples.labels),
        evidence={names[member]: examples.table(member) for member in sorted(members)},
        gains=examples.gains,
        opening=[names[member] for member in opening],
        routing=None if opening else _fork(plan, frozenset(), members),
        states=[_state(plan, asked, members) for asked in reversed(kept)],
        paths=_paths(plan, max(len(opening), 1)),
    )


def _state(plan: Plan, asked: Asked, members: Collection[int]) -> State:
    decider = plan.stages.of(asked).decider
    state = State(pick=decider) if isinstance(decider, Pick) else State(vote=decider)
    if set(plan.layout[asked]).isdisjoint(members):
        return state
    stopping = {"least_gain": plan.least_gains.get(asked, 0.0), "lottery": plan.has_lottery(asked)}
    return state.model_copy(update={**dict(_fork(plan, asked, members)), **stopping})


def _fork(plan: Plan, asked: Asked, members: Collection[int]) -> Fork:
    choice, names = plan.choices[asked], plan.stages.examples.pool.names
    # An exact plan has knots of its own, and nothing but curves.
    has_only_curves = choice.coefficients.shape[1] == len(choice.knots)
    branches = []
    for member, own in zip(plan.layout[asked], choice.coefficients, strict=True):
        if member in members:
            parts = [own] if has_only_curves else plan.stages.of(asked).parts(own)
            fields = zip(("curve", "by_label", "by_trait", "by_trait_in_doubt"), parts, strict=False)
            branches.append(Branch(ask=names[member], **{name: part.tolist() for name, part in fields}))
    return Fork(knots=choice.knots.tolist(), branches=branches, price=choice.price)


def _paths(plan: Plan, opening: int) -> list[Path]:
    counts = plan.stages.examples.counts
    shares = [(float(counts[visit.rows] @ visit.stops / counts.sum()), visit) for visit in plan.visits]
    commonest = sorted(shares, key=lambda pair: -pair[0])[:_MOST_PATHS]
    return [_path(plan, visit, share, opening) for share, visit in commonest if share >= _LEAST_SHARE]


def _path(plan: Plan, visit: Visit, share: float, opening: int) -> Path:
    rows = visit.rows[visit.stops][:_ROWS_FOR_A_MEDIAN]
    stages = [plan.stages.of(frozenset(visit.path[:end])) for end in range(opening, len(visit.path) + 1)]
    examples, medians = plan.stages.examples, [float(np.median(stage.confidence[rows])) for stage in stages]
    return Path(
        asked=[examples.pool.names[member] for member in visit.path],
        share=min(round(share, 4), 1),
        confidences=[round(min(max(median, 0), 1), 4) for median in medians if examples.has_chances],
    )
