"""The learner interface: `fit` a pool once, and then give a `policy` for any budget."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import Any, ClassVar, Literal, TypeVar, cast
from weakref import WeakMethod

import numpy as np

from votesack import defaults
from votesack.data.budget import Budget
from votesack.data.pool import Pool
from votesack.data.types import Floats, Ints, Members
from votesack.errors import DeclinedError, VotesackError, quoted
from votesack.plugin.metric import Metric, usual_metric
from votesack.plugin.registry import Component
from votesack.plugin.rule import Rule

_Set = TypeVar("_Set", bound=Collection[int])
_Function = TypeVar("_Function", bound=Callable[..., Any])

HONOURABLE = ("metric", "weights", "quorum", "groups", "inputs", "samples", "require")
"""The options that may be listed in `honours`. The core applies all others by itself."""

# Losses and costs that agree to so many digits differ only by rounding.
_DIGITS = 12


@dataclass(frozen=True)
class Goal:
    """What the user asks for."""

    metric: Metric = field(default_factory=lambda: Metric.of(defaults.METRIC))
    cascade: bool = False
    """Whether the mean cost will be limited. Only a learner is asked for that."""

    seed: int = 0
    """For every random choice."""

    has_threshold: bool = False
    """Whether the core will decide by a threshold of its own, to meet a requirement.

    The metric is then one on probabilities, and a vote should not stop once the likeliest label is certain.
    If the metric has `gains`, their diagonal is about what each label's probability will be multiplied by.
    """

    @property
    def is_accuracy(self) -> bool:
        return self.metric == Metric.of(defaults.METRIC)


class Method(Component):
    """What the option `objective` names: a `Learner`, or an `Objective`, which is one with a `Selector`."""

    role: ClassVar[str] = "objective"
    roles: ClassVar[tuple[str, ...]] = ("objective", "learner")

    needs: ClassVar[tuple[str, ...]] = ()
    """Any of "accuracy", "votes", "scores", "points", and numeric columns of the members table."""

    honours: ClassVar[tuple[str, ...]] = ()
    """Which of `metric`, `weights`, `quorum`, `groups`, `inputs`, `samples` and `require` it allows for.

    The others are refused, except `groups`, which the estimate still follows; `samples`, of which it then
    gets only the first; and `require`, which is then tested with no threshold moved for it. One that needs
    no examples takes `weights` and `quorum` in any case: the weights reach it through the accuracies.
    """

    estimate_by_default: ClassVar[bool] = True
    """Whether a selection from votes is cross-validated unless the user says otherwise."""

    def __init_subclass__(cls, **options: Any) -> None:
        # What a parent honours says nothing of a child that learns in another way.
        if vars(cls).keys() & {"fit", "bind", "bind_for"} and "honours" not in vars(cls):
            cls.honours = ()
        super().__init_subclass__(**options)

    @classmethod
    def honoured(cls) -> set[str]:
        """`honours`, and what goes without saying."""
        needs_examples = {"votes", "scores", "points"} & {*cls.needs}
        return {*cls.honours, *(() if needs_examples else ("weights", "quorum"))}

    def decline(self, reason: str) -> DeclinedError:
        """The error to raise for a goal or a pool that it cannot serve."""
        return DeclinedError(f"the {self.role} {self.kind!r} declines: {reason}")

    def check_needs(self, pool: Pool) -> None:
        """Raise unless the pool has all that it `needs`."""
        pool.require(self.needs, f"the {self.role} {self.kind!r}")

    def check(self, pool: Pool, goal: Goal) -> None:
        """Raise unless the pool has what it needs, and it honours all that is asked of it."""
        self.check_needs(pool)
        if pool.scores and "scores" not in self.needs:
            raise self.decline(f"it cannot learn from scores; {_way_out(pool, goal)}")
        asked = {
            "metric": not goal.is_accuracy and f'optimise `metric="{goal.metric.kind}"`',
            "mean_budget": goal.cascade and self.role != "learner" and "learn a cascade for `mean_budget`",
            "weights": pool.weights is not None and "honour `weights`",
            "quorum": pool.quorum > 1 and "honour `quorum`",
            "inputs": pool.inputs is not None and "read `inputs`",
        }
        unmet = [task for option, task in asked.items() if task and option not in self.honoured()]
        if unmet and goal.cascade and asked["quorum"]:
            raise self.decline("a cascade may stop at one answer, so `mean_budget` does not go with `quorum`")
        if unmet:
            raise self.decline(f"it cannot {unmet[0]}; {_way_out(pool, goal)}")


def _way_out(pool: Pool, goal: Goal) -> str:
    """The end of a refusal. It names another objective only if that one would take the pool."""
    if pool.scores:
        return f'`objective="{defaults.OBJECTIVE_WITH_SCORES}"` can'
    if pool.sparse:
        return 'that takes answers side by side, which `missing="unasked"` rules out'
    if not pool.votes:
        return "that takes recorded votes on labels"
    if not goal.is_accuracy and pool.votes.closed_labels(lenient=True) is None:
        return "that takes a closed set of labels"
    able = defaults.OBJECTIVE_WITH_MEAN_BUDGET if goal.cascade else defaults.OBJECTIVE_WITH_VOTES
    return f'`objective="{able}"` can'


class Learner(Method):
    """Learns from a pool's examples whom to ask, and how to decide."""

    role: ClassVar[str] = "learner"
    roles: ClassVar[tuple[str, ...]] = ()
    needs: ClassVar[tuple[str, ...]] = ("votes",)

    @abstractmethod
    def fit(self, pool: Pool, goal: Goal) -> "Fit":
        """Do the work that no budget changes. The pool has all that `needs` names."""


@dataclass(frozen=True)
class Learned:
    """A learner's choice for one budget.

    Attributes:
        members: Positions in the pool.
        rule: How they are asked, and how they decide.
        value: The metric on the pool's examples.
        mean_cost: The mean cost on them. If both figures are given, a frontier and the estimate's folds are
            spared a run of the rule. What is reported is run, and checked, in any case.
        remarks: Gives notes for the user, such as why budget is left. Only `select` asks for them.
    """

    members: Members
    rule: Rule
    value: float | None = None
    mean_cost: float | None = None
    remarks: Callable[[], Iterable[str]] = tuple


class Fit(ABC):
    """A learner that is fitted to one pool. One fit serves every budget of a frontier.

    Attributes:
        metric: The goal's metric, or for scores their usual one.
        details: What it learned from the pool. It is reported in the result.
    """

    note: str | None = None
    """What a reader must know about the figures. It is shown beside the answer."""

    basis: Literal["predicted", "measured"] = "measured"
    """Whether the accuracy comes from a model, or is counted on the pool's recorded examples."""

    max_size: int | None = None
    """The most members that it can combine. No budget that it gets allows more."""

    def __init__(self, pool: Pool, goal: Goal) -> None:
        self.pool = pool
        self.goal = goal
        self.metric = usual_metric(pool) if goal.is_accuracy else goal.metric
        self.details: dict[str, float] = {}

    @abstractmethod
    def policy(self, budget: Budget) -> Learned | None:
        """The best choice that `budget.allows`, and that costs at most `budget.mean` on the pool's examples.

        None if there is none. `budget.mean` allows for rounding already. The core checks both limits. After
        a choice that costs too much, it asks again with a lower mean, and then refuses.
        """

    def lone_rule(self, member: int) -> Rule:
        """How a member decides as it is, for comparison: with nothing learned on top of its answers."""
        return Rule.of(defaults.RULE_FOR_SCORES if self.pool.scores else defaults.RULE)

    def lone_losses(self, members: Ints) -> Floats:
        """What ranks members as they are: the lower, the better."""
        return 1 - self.pool.accuracy[members]

    def best_single(self, budget: Budget) -> int:
        """The best of `budget.affordable`, among those within its mean if there are any."""
        members = budget.affordable
        if (within := members[self.pool.mean_cost[members] <= budget.mean]).size:
            members = within
        losses = self.lone_losses(members)
        leaders = members[losses <= losses.min() + abs(losses.min()) * 10**-_DIGITS]
        return self.best_of({(int(member),): 0.0 for member in leaders})[0]

    def best_of(self, losses: Mapping[_Set, float]) -> _Set:
        """The set of members with the least loss. Ties go to the cheaper, the smaller, and then by name."""

        def rank(members: _Set) -> tuple[float, int, list[str]]:
            cost = float(f"{math.fsum(self.pool.cost[list(members)]):.{_DIGITS}g}")
            names = sorted(self.pool.names[member] for member in members)
            return cost, len(members), names

        least = round(min(losses.values()), _DIGITS)
        return min((members for members in losses if not round(losses[members], _DIGITS) > least), key=rank)


def cached_method(most: int | None = None) -> Callable[[_Function], _Function]:
    """Like `functools.lru_cache` on a method, but each object has a cache of its own, which dies with it.

    It suits the work that a `Fit` shares among budgets, which a fold must not keep once it is done.
    """
    return lambda method: cast(Any, cached_property(lambda self: memoised(method.__get__(self), most)))


def memoised(method: _Function, most: int | None = None) -> _Function:
    """Caches a bound method without keeping its object alive, so whoever calls it must.

    A plain cache would be a reference cycle, where large arrays long outlive their use.
    """
    reference = WeakMethod(method)
    return cast(_Function, lru_cache(most)(lambda *arguments: cast(_Function, reference())(*arguments)))


def checked_positions(members: Members, pool: Pool, proposer: str) -> list[int]:
    """A plugin's members as a list, or an error that says what is wrong with them."""
    places: Any = members.tolist() if isinstance(members, np.ndarray) else members
    if not isinstance(places, Sequence) or not all(map(_is_position, set(map(type, places)))):
        raise VotesackError(f"{proposer} proposed {quoted(members)}; give a list of positions in the pool")
    if places and not 0 <= min(places) <= max(places) < len(pool):
        raise VotesackError(f"{proposer} proposed {quoted(members)}, but the pool has {len(pool)} members")
    if len(set(places)) < len(places):
        raise VotesackError(f"{proposer} proposed {quoted(members)}, which repeats a member")
    return list(places)


@cache
def _is_position(its_type: type) -> bool:
    return its_type is not bool and issubclass(its_type, int | np.integer)


def measured_on(pool: Pool) -> str:
    """The note that goes with a figure from the very examples that a choice was made on."""
    return f"A figure on the {pool.examples:,} given examples is optimistic: the choice was made on them."
