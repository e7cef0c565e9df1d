"""The parts of a result: what it is compared with, and where its calls and its money go."""

import math
from collections import Counter

import numpy as np
from pydantic import Field

from votesack import defaults
from votesack.config import Record
from votesack.data.examples import as_first_spelt
from votesack.data.pool import Pool
from votesack.data.types import Ints, Members
from votesack.plugin.metric import usual_metric
from votesack.policy.judged import Interval
from votesack.policy.replay import Replay


class Single(Record):
    """The best affordable single member, for comparison."""

    name: str
    cost: float
    accuracy: float | None
    error: float
    value: float | None = Field(default_factory=lambda fields: fields["accuracy"])
    """In the result's metric. Under a requirement, the member has a threshold of its own too."""
    meets_requirements: bool = Field(default=True, exclude_if=bool)


class Surrogate(Record):
    """What the search minimised in place of the error."""

    name: str
    value: float
    optimal: bool
    """Whether no affordable ensemble has a lower value. That proves nothing about the accuracy."""


class Match(Record):
    """A member that the ensemble is at most `margin` worse than on new examples, with 95% confidence."""

    name: str
    value: float
    cost_share: float
    """The ensemble's cost, as a share of the member's. For a cascade, these are mean costs."""
    margin: float | None = None
    """One point, and less where a class is rare; or 1% of `value` in a metric that is no share.

    None in an old run, which had no test.
    """


class Usage(Record):
    """One member's part in a cascade, on the given examples."""

    examples: float
    """The share of the examples on which it is asked."""
    calls: float
    """Its share of all the calls."""
    bill: float
    """Its share of the cost."""


class Route(Record):
    """How the given examples of one category are served."""

    examples: float
    """Their share of all."""
    first: dict[str, float]
    """By member, the commonest first: the share of them on which it is asked first."""
    mean_cost: float


class InputGain(Record):
    """What the inputs gained, from cross-validating the selection without them on the same folds."""

    without: Interval
    mean_cost_without: float | None
    """Under a mean budget."""
    gain: float
    gain_margin: float
    """The lead with the inputs lies within gain ± this, at 95%."""


class MemberComparison(Record):
    """An ensemble beside one member, for a report."""

    member: Single
    """With the mean cost of its calls."""
    is_reference: bool
    is_the_same: bool
    """Whether the ensemble is that member alone, and neither overrules nor defers any of its answers."""
    interval: Interval | None = None
    """The member's, on the examples that the estimate held out."""
    gain: float = 0.0
    gain_margin: float = math.inf
    """The ensemble's lead over the member lies within gain ± this, at 95%."""
    usage: dict[str, Usage] | None = None
    served: dict[str, float] = Field(default={})
    """By member, the share of the examples that get its answer."""


class Overview(Record):
    """What a result's summary shows of the pool and the call, which the result does not keep."""

    qualities: dict[str, float]
    """The accuracy or the mean score of the members that it names, if those are known."""
    metric: str
    """What those are in."""
    best: tuple[str, float] | None
    """The name and the cost of the best member of all."""
    chosen: int
    offered: int
    """Counts of members, without their further samples."""
    cost_column: str
    is_recorded: bool
    is_for_target: bool = False
    """Whether the limits in the config are those of a search for a `target`, and not the user's."""

    @classmethod
    def of(cls, pool: Pool, members: Members, single: int) -> "Overview":
        best = int(pool.accuracy.argmax()) if pool.has_accuracy else None
        named = () if best is None else (*members, single, best)
        return cls(
            qualities={pool.names[member]: pool.accuracy[member] for member in named},
            metric=usual_metric(pool).kind,
            best=None if best is None else (pool.names[best], pool.cost[best]),
            chosen=int(np.count_nonzero(~pool.is_repeat[list(members)])),
            offered=int(np.count_nonzero(~pool.is_repeat)),
            cost_column=pool.cost_column,
            is_recorded=pool.replies is not None,
        )


# What a person reads through. A rarer value than this is served as the average.
_MOST_CATEGORIES, _FEWEST_EXAMPLES = 30, 3


def usage_in(replay: Replay) -> dict[str, Usage]:
    pool, names = replay.examples, replay.ensemble.members
    weights = np.ones(pool.examples) if pool.weights is None else pool.weights
    calls, bills = dict.fromkeys(names, 0.0), dict.fromkeys(names, 0.0)
    for name, rows, _ in replay.served.batch.heard:
        (member,) = pool.positions(name)
        recorded = pool.call_costs(member)
        calls[name] += weights[rows].sum()
        bills[name] += np.sum(weights[rows] * (pool.cost[member] if recorded is None else recorded[rows]))
    return {
        name: Usage(
            examples=min(calls[name] / weights.sum(), 1),
            calls=calls[name] / (sum(calls.values()) or 1),
            bill=bills[name] / (sum(bills.values()) or 1),
        )
        for name in names
    }


def served_in(replay: Replay) -> dict[str, float]:
    """By member, the share of the examples that get its answer."""
    members = np.array([decision.member for decision in replay.served.decisions()], dtype=object)
    weights = replay.examples.weights
    return {name: float(np.average(members == name, weights=weights)) for name in replay.ensemble.members}


def routes_in(replay: Replay) -> dict[str, dict[str, Route]] | None:
    inputs = replay.examples.inputs
    if not (inputs and replay.ensemble.inputs):
        return None
    firsts = np.empty(replay.examples.examples, dtype=np.intp)
    for name, rows, _ in reversed(replay.served.batch.heard):
        firsts[rows] = replay.ensemble.members.index(name)
    routes = {}
    for name, column in inputs.columns.items():
        if inputs.featurizers[name]["kind"] == defaults.FEATURIZER_FOR_CATEGORIES:
            values = as_first_spelt(column)
            by_example = np.array(values, dtype=object)
            routes[name] = {
                value: _route(replay, np.flatnonzero(by_example == value), firsts)
                for value, count in Counter(values).most_common(_MOST_CATEGORIES)
                if count >= _FEWEST_EXAMPLES
            }
    return {name: by_value for name, by_value in routes.items() if by_value} or None


def _route(replay: Replay, rows: Ints, firsts: Ints) -> Route:
    pool = replay.examples
    weights = np.ones(pool.examples) if pool.weights is None else pool.weights
    total = weights[rows].sum()
    shares = np.bincount(firsts[rows], weights[rows]) / (total or 1)
    ranked = np.argsort(-shares, kind="stable")[: np.count_nonzero(shares)].tolist()
    return Route(
        examples=total / weights.sum(),
        first={replay.ensemble.members[place]: min(shares[place], 1) for place in ranked},
        mean_cost=float(weights[rows] @ replay.served.batch.spent[rows]) / (total or 1),
    )
