"""The objective interface, the scorer that it becomes for a pool, and what a scorer may offer selectors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, Protocol, TypeVar, cast, get_args, runtime_checkable

from votesack import defaults
from votesack.data.pool import Pool
from votesack.data.types import Floats, Ints, Members
from votesack.plugin.learner import Goal as Goal
from votesack.plugin.learner import Learner, Method
from votesack.plugin.metric import Metric
from votesack.plugin.provider import Provider
from votesack.plugin.rule import Rule

_Capability = TypeVar("_Capability")


class Scorer(ABC):
    """An objective bound to a pool. It says how wrong any subset of that pool is."""

    note: str | None = None
    """What a reader must know about the accuracy, such as an assumption. It is shown beside the answer."""

    basis: Literal["predicted", "measured"] = "predicted"
    """Whether the accuracy comes from a model, or is counted on the pool's recorded examples."""

    surrogate: str | None = None
    """What `error` is, if it only stands in for the real error. `accuracy` must then give the real figure."""

    max_size: int | None = None
    """The largest ensemble that it can score. Where that cuts a search short, nothing is called optimal."""

    capabilities: ClassVar[tuple[type, ...]] = ()
    """The protocols that it offers to selectors, such as `BatchScoring`."""

    metric: Metric | None = None
    """What `value` is in, if not the share of right labels. The estimate is then in it too."""

    honours_required: ClassVar[bool] = False
    """Whether its own search, if it has one, adds `search.budget.required` to what it scores by itself."""

    worth_enumerating: bool = True
    """Whether, among few members, trying every ensemble is better than its own search, if it has one."""

    mismatch: str | None = None
    """How the served rule differs from what `error` scores, if it does. The result says so."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.details: dict[str, float] = {}
        """What the objective learned from the pool. It is reported in the result."""

    @abstractmethod
    def error(self, members: Members) -> float:
        """What selectors minimise, for a non-empty subset. The members' order must not matter."""

    def accuracy(self, members: Members) -> float | None:
        """The chance or share of right decisions. Return None where that has no meaning."""
        return 1.0 - self.error(members)

    def value(self, members: Members) -> float | None:
        """The figure in the scorer's `metric`. By default it is `accuracy`."""
        return self.accuracy(members)

    def rule(self, members: Members) -> Rule:
        """How the ensemble of these members decides when it is served. By default, by plurality."""
        return Rule.of(defaults.RULE)

    def remarks(self, members: Members) -> list[str]:
        """Notes on this very ensemble, once `select` has chosen it, such as why it leaves budget unspent."""
        return []

    def lone_rule(self, member: int) -> Rule:
        """How a member decides as it is, for comparison: with nothing learned on top of its answers."""
        if self.pool.scores:
            return Rule.of(defaults.RULE_FOR_SCORES)
        return self.rule([member]) if self.pool.votes is None else Rule.of(defaults.RULE)

    def lone_errors(self, members: Ints) -> Floats | None:
        """What ranks members as they are, if `error` does not. The least is the best single member."""
        return 1 - self.pool.accuracy[members] if self.surrogate and self.pool.has_accuracy else None

    def prefers_single(self, best: Members, single: Members) -> bool:
        """Whether to serve the best single member after all, although `best` has the lower surrogate."""
        ours, theirs = self.accuracy(best), self.accuracy(single)
        return ours is not None and theirs is not None and ours < theirs

    def offered(self, capability: Callable[..., _Capability]) -> _Capability | None:
        """The scorer as that protocol, or None unless it lists it in `capabilities` or inherits from it."""
        return cast(_Capability, self) if capability in (*self.capabilities, *type(self).__mro__) else None


class Objective(Method):
    """Defines what makes one subset of a pool better than another. A selector then searches the subsets."""

    role: ClassVar[str] = "objective"
    roles: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def bind(self, pool: Pool) -> Scorer:
        """The scorer for this pool, which has all that `needs` names."""

    def bind_for(self, pool: Pool, goal: Goal) -> Scorer:
        """`bind`, for the user's goal. To honour `metric`, override it and list that in `honours`."""
        if not goal.is_accuracy:
            raise self.decline(f'it cannot optimise `metric="{goal.metric.kind}"` without a `bind_for`')
        return self.bind(pool)

    def under_mean_budget(self) -> Learner | None:
        """The learner that takes over if the mean cost is limited. With None, `mean_budget` is refused."""
        return None

    @classmethod
    def open_provider(cls, options: Mapping[str, Any]) -> str | None:
        """The option that an experiment's `provider` fills: by default, a `Provider` that is not given."""
        for name, option in cls.model_fields.items():
            if name not in options and Provider in (option.annotation, *get_args(option.annotation)):
                return name
        return None


def bound(objective: Objective, pool: Pool, goal: Goal | None = None) -> Scorer:
    """The objective's scorer, if the pool has what it needs and it honours what is asked."""
    goal = goal or Goal()
    objective.check(pool, goal)
    return objective.bind_for(pool, goal)


@runtime_checkable
class BatchScoring(Protocol):
    """Lets every selector score an ensemble's neighbours in one call."""

    def errors_with(self, base: Members, candidates: Ints) -> Floats:
        """The error of `base` plus one candidate, for each candidate. `base` may be empty."""


@runtime_checkable
class Screening(Protocol):
    """Offered by a scorer whose scores are expensive, so that a selector should ask for few."""

    def guesses_with(self, base: Members, candidates: Ints) -> Floats:
        """Roughly the error of `base` plus one candidate, for each candidate. `base` may be empty."""


@runtime_checkable
class Pruning(Protocol):
    """Goes with `Screening`, and makes the guesses for all who might leave in one call."""

    def guesses_without(self, members: Members, candidates: Ints) -> Floats | None:
        """Members × (1 + candidates): roughly the error without each, and then with each candidate for it.

        With None, they are asked of `guesses_with`.
        """


@runtime_checkable
class Bounding(Protocol):
    """Allows branch and bound, and gives every result an `error_bound`."""

    def bound(self, chosen: Members, candidates: Ints, seats: int) -> float:
        """No ensemble of `chosen` plus one to `seats` of the candidates has a lower error than this."""


@runtime_checkable
class Counting(Protocol):
    """The error depends only on how many members are right, and they err independently in each scenario."""

    def miss(self, size: int) -> Floats:
        """The chance of a wrong decision when k = 0..size members are right; non-increasing."""

    def scenarios(self, size: int) -> tuple[Floats, Floats]:
        """Each scenario's weight, and a scenarios × members array of the chances of a wrong vote.

        In every scenario, a member with a higher `pool.accuracy` is no more likely to be wrong.
        """
