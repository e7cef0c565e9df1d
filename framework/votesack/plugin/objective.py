"""The objective interface, and the scorer that an objective becomes once it is bound to a pool."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Protocol, TypeVar, cast, get_args, runtime_checkable

from votesack import defaults
from votesack.data.pool import Pool
from votesack.data.types import Floats, Ints, Members
from votesack.errors import DeclinedError
from votesack.plugin.metric import Metric
from votesack.plugin.provider import Provider
from votesack.plugin.registry import Component
from votesack.plugin.rule import Rule

_Capability = TypeVar("_Capability")

HONOURABLE = ("metric", "mean_budget", "weights", "quorum", "groups", "inputs")
"""The options that an objective may list in `honours`. The core applies all others by itself."""


@dataclass(frozen=True)
class Goal:
    """What the user asks of an objective."""

    metric: Metric = field(default_factory=lambda: Metric.of(defaults.METRIC))
    cascade: bool = False
    """Whether the mean cost is limited. The scorer's `under` then gets the limit."""

    @property
    def is_accuracy(self) -> bool:
        return self.metric == Metric.of(defaults.METRIC)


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

    capabilities: ClassVar[tuple[type, ...] | None] = None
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

    def under(self, mean_budget: float) -> "Scorer":
        """For a cascade: the scorer whose rules keep to this mean cost. It may share this one's work."""
        raise DeclinedError("the objective declines: it cannot keep to a `mean_budget`")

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
        """The scorer as that protocol, or None if it does not offer it."""
        protocol = cast(type, capability)
        offers = _has_methods(self, protocol) if self.capabilities is None else protocol in self.capabilities
        return cast(_Capability, self) if offers or protocol in type(self).__mro__ else None


def _has_methods(scorer: Scorer, protocol: type) -> bool:
    """For a scorer that declares nothing, as those written for 0.1 cannot. A mere name is not enough."""
    if not isinstance(scorer, protocol):
        return False
    try:
        for name, method in inspect.getmembers(protocol, inspect.isfunction):
            if not name.startswith("_"):
                inspect.signature(getattr(scorer, name)).bind(*list(inspect.signature(method).parameters)[1:])
    except TypeError:
        return False
    except ValueError:
        # A compiled function may not tell its signature.
        return True
    return True


class Objective(Component):
    """Defines what makes one subset of a pool better than another."""

    role: ClassVar[str] = "objective"

    needs: ClassVar[tuple[str, ...]] = ()
    """Any of "accuracy", "votes", "scores", "points", and numeric columns of the members table."""

    honours: ClassVar[tuple[str, ...] | None] = None
    """Which of `metric`, `mean_budget`, `weights`, `quorum`, `groups` and `inputs` its scores allow for.

    The others are refused, except `groups`, which the estimate still follows. A class that overrides `bind`
    or `bind_for` does not inherit this. Without it, `bind_for` decides: by default it takes `weights` and
    `quorum`, unless the objective needs "votes".
    """

    estimate_by_default: ClassVar[bool] = True
    """Whether a selection from votes is cross-validated unless the user says otherwise."""

    @abstractmethod
    def bind(self, pool: Pool) -> Scorer:
        """The scorer for this pool, which has all that `needs` names."""

    def bind_for(self, pool: Pool, goal: Goal) -> Scorer:
        """`bind`, for the user's goal. Override it to honour `metric` or `mean_budget`."""
        honours = self._declared()
        if honours is None:
            # Weights reach an objective on accuracies through them, and the search sees to the quorum.
            honours = () if "votes" in self.needs else ("weights", "quorum")
        # `bind` never sees the goal, whatever is declared.
        self._refuse_all_but({*honours} - {"metric", "mean_budget"}, pool, goal)
        return self.bind(pool)

    def decline(self, reason: str) -> DeclinedError:
        """The error to raise for a goal or a pool that it cannot serve."""
        return DeclinedError(f"the objective {self.kind!r} declines: {reason}")

    @classmethod
    def open_provider(cls, options: Mapping[str, Any]) -> str | None:
        """The option that an experiment's `provider` fills: by default, a `Provider` that is not given."""
        for name, option in cls.model_fields.items():
            if name not in options and Provider in (option.annotation, *get_args(option.annotation)):
                return name
        return None

    def _require_of(self, pool: Pool) -> None:
        pool.require(self.needs, f"the objective {self.kind!r}")

    @classmethod
    def _declared(cls) -> tuple[str, ...] | None:
        """`honours`, unless it describes a parent's way of binding that this class has replaced."""
        own = next(own for own in map(vars, cls.__mro__) if own.keys() & {"honours", "bind", "bind_for"})
        return own.get("honours")

    def _refuse_all_but(self, honours: Collection[str], pool: Pool, goal: Goal) -> None:
        asked = {
            "metric": not goal.is_accuracy and f'optimise `metric="{goal.metric.kind}"`',
            "mean_budget": goal.cascade and "learn a cascade for `mean_budget`",
            "weights": pool.weights is not None and "honour `weights`",
            "quorum": pool.quorum > 1 and "honour `quorum`",
            "inputs": pool.inputs is not None and "read `inputs`",
        }
        if not (unmet := [task for option, task in asked.items() if task and option not in honours]):
            return
        if goal.cascade and asked["quorum"]:
            raise self.decline("a cascade may stop at one answer, so `mean_budget` does not go with `quorum`")
        raise self.decline(f"it cannot {unmet[0]}; {_way_out(pool, goal)}")


def _way_out(pool: Pool, goal: Goal) -> str:
    """For a goal that an objective declines. It names another only if that one would take the pool."""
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


def bound(objective: Objective, pool: Pool, goal: Goal | None = None) -> Scorer:
    """The objective's scorer, if the pool has what it needs and it honours what is asked."""
    goal = goal or Goal()
    objective._require_of(pool)
    if pool.scores and "scores" not in objective.needs:
        raise objective.decline(
            f'it cannot learn from scores; `objective="{defaults.OBJECTIVE_WITH_SCORES}"` can'
        )
    if (honours := objective._declared()) is not None:
        objective._refuse_all_but(honours, pool, goal)
    return objective.bind_for(pool, goal)


# MERGED What a scorer may offer beyond single scores. It declares them in `Scorer.capabilities`.


@runtime_checkable
class BatchScoring(Protocol):
    """Lets every selector score an ensemble's neighbours in one call."""

    def errors_with(self, base: Members, candidates: Ints) -> Floats:
        """The error of `base` plus one candidate, for each candidate. `base` may be empty."""


@runtime_checkable
class Screening(Protocol):
    """Offered by a scorer whose scores are dear, so that a selector should ask for few."""

    def guesses_with(self, base: Members, candidates: Ints) -> Floats:
        """Roughly the error of `base` plus one candidate, for each candidate. `base` may be empty."""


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
