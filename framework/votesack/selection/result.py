"""What `select` and `score` return, and where the calls and the money of a cascade or a router go."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from operator import not_
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import Field

from votesack import defaults
from votesack.config import Record
from votesack.data.examples import as_first_spelt
from votesack.data.pool import Pool
from votesack.data.types import Ints, Members
from votesack.display import Block, Displayed
from votesack.errors import VotesackError, listed
from votesack.plugin.clock import INTERRUPTED, TIME_LIMIT
from votesack.plugin.metric import Metric, usual_metric
from votesack.policy.ensemble import Ensemble, Promise
from votesack.policy.judged import Interval
from votesack.policy.latency import Timing
from votesack.policy.replay import Replay
from votesack.policy.requirements import Finding
from votesack.selection.estimate import Estimate

if TYPE_CHECKING:
    import polars as pl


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


class Score(Displayed, Timing):
    """How good one ensemble is."""

    members: list[str]
    """Names, in the pool's order."""
    cost: float
    """The members' total in the column `cost`."""
    expected_cost: float | None
    """The mean cost of one `ensemble.decide`, which stops asking once the answer is certain."""
    basis: Literal["predicted", "measured"]
    """Whether `accuracy` comes from a model, or is counted on the given examples."""
    accuracy: float | None
    """As the objective computes it; None where it has no meaning. Read `notes` before you quote it.

    For a scored pool it is the mean score, as `value` is.
    """
    error: float
    """Computed directly, so it stays exact where the accuracy rounds to 1. For a mean score, its negative."""
    metric: str = defaults.METRIC
    """The kind of metric that `value` is in."""
    value: float | None = Field(default_factory=lambda fields: fields["accuracy"])
    """Like `accuracy`, but in that metric."""
    stand_in: str | None = None
    """What took the truth's place, if anything. `accuracy` and `value` then measure agreement with that."""
    notes: list[str]
    """What the figures assume, and which rows they come from."""
    details: dict[str, float]
    """What the objective learned from the pool, such as a fitted correlation."""
    config: dict[str, Any]
    """Every option with defaults filled in. Pass it back as keyword arguments to repeat the call."""
    ensemble: Ensemble = Field(exclude=True, repr=False)
    overview: Overview | None = Field(default=None, exclude=True)
    """For its summary. None in a run that an earlier release stored."""

    def __repr__(self) -> str:
        metric, value = self.reported_metric, self.credible_value
        figure = f"error {self.error:.4g}" if value is None else f"{metric.kind} {metric.formatted(value)}"
        return f"<{type(self).__name__}: {figure} at cost {self.spending:.6g}, by {listed(self.members, 4)}>"

    def blocks(self) -> Iterable[Block]:
        from votesack.selection import display

        return display.of_result(self) if isinstance(self, Result) else display.of_score(self)

    def to_frame(self) -> "pl.DataFrame":
        """A polars frame with a row for each member: its cost, its own figure, and any `usage`."""
        import polars as pl

        overview, usage = self.overview, getattr(self, "usage", None)
        columns: dict[str, Any] = {"member": self.members, "cost": self.ensemble.costs}
        if overview and overview.qualities:
            columns[overview.metric] = [overview.qualities[name] for name in self.members]
        if usage:
            for part in Usage.model_fields:
                columns[f"share_of_{part}"] = [getattr(usage[name], part) for name in self.members]
        return pl.DataFrame(columns)

    @property
    def spending(self) -> float:
        """The cost that its budget is about."""
        return self.cost

    @property
    def credible_value(self) -> float | None:
        """The estimate's value, where there is one."""
        return self.value

    @property
    def reported_metric(self) -> Metric:
        """For showing values. One that is not installed is taken for a share."""
        with suppress(VotesackError):
            metric = Metric.of(self.config.get("metric", self.metric))
            # For scores, the default stands for their usual metric.
            return metric if metric.kind == self.metric else Metric.of(self.metric)
        return Metric.of(defaults.METRIC).model_copy(update={"kind": self.metric})


class Result(Score):
    """The ensemble that a search chose, and what is known about it."""

    costs: dict[str, float]
    """The members' total in each budgeted column."""
    status: Literal["optimal", "feasible"]
    """`optimal` only when proved."""
    error_bound: float | None
    """No affordable ensemble has a lower error; None where that is not known."""
    best_single: Single
    estimate: Estimate | None
    """The accuracy to expect on new examples; None without votes, if switched off, or if withheld."""
    surrogate: Surrogate | None
    evaluations: int
    """Ensembles scored and branches bounded, by a selector. A learner counts none."""
    seconds: float
    """Time spent searching, without reading, compiling, and fitting the inputs."""
    stop_reason: str
    promise: Promise | None = None
    requirements: list[Finding] = Field(default=[], exclude_if=not_)
    """How each of `require` was shown to be met. If one cannot be, there is no result."""
    matches: Match | None = None
    """For a cascade with an estimate, the best member that it matches for less; or the `target`."""
    usage: dict[str, Usage] | None = None
    """For a cascade or a router, by member."""
    routes: dict[str, dict[str, Route]] | None = None
    """Likewise, if it reads inputs: by each input that is a category, and by its commonest values."""
    input_gain: InputGain | None = None
    """From `select`, if the ensemble reads inputs and has an estimate."""
    cheapest_within_noise: bool = False
    """On a frontier: whether it is the cheapest whose estimate is within noise of the best one's."""

    @property
    def coverage(self) -> float | None:
        """With a promise, the share of the examples that is answered."""
        return self.promise.coverage if self.promise else None

    @property
    def cut_short(self) -> bool:
        """Whether the time limit or an interrupt ended the search or its estimate."""
        return self.stop_reason in (TIME_LIMIT, INTERRUPTED) or bool(self.estimate and self.estimate.hurried)

    @property
    def is_cascade(self) -> bool:
        return self.config.get("mean_budget") is not None

    @property
    def spending(self) -> float:
        return self.expected_cost or 0.0 if self.is_cascade else self.cost

    @property
    def credible_value(self) -> float | None:
        return self.estimate.value if self.estimate else self.value

    @property
    def minimised(self) -> float:
        return self.surrogate.value if self.surrogate else self.error


class Frontier(Displayed, list[Result]):
    """A list of results by rising cost."""

    def blocks(self) -> Iterable[Block]:
        from votesack.selection import display

        is_for_target = len(self) == 1 and self[0].overview and self[0].overview.is_for_target
        return display.of_result(self[0]) if is_for_target else display.of_frontier(self) if self else ()

    def to_frame(self) -> "pl.DataFrame":
        """A polars frame with a row for each result. Columns without any figure are left out."""
        import polars as pl

        rows = list(map(_frontier_row, self))
        frame = pl.DataFrame(rows, infer_schema_length=None)
        return frame.select(column.name for column in frame.get_columns() if column.null_count() < len(rows))


def _frontier_row(result: Result) -> dict[str, Any]:
    estimate = result.estimate
    return {
        "cost": result.cost,
        "mean_cost": result.expected_cost,
        **{name: getattr(result, name) for name in ("metric", "value", "accuracy")},
        "estimate": estimate and estimate.value,
        **{f"estimate_{end}": getattr(estimate, end, None) for end in ("low", "high")},
        **{found.requirement: found.value for found in result.requirements},
        **{name: getattr(result, name) for name in (*Timing.model_fields, "coverage", "status", "members")},
        "matches": result.matches and result.matches.name,
    }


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
