"""The objective interface, and the scorer that an objective becomes once it is bound to a pool."""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal

from votesack._component import Component
from votesack._pool import Pool
from votesack._serving.rules import Rule, Vote
from votesack._types import Members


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

    def rule(self, members: Members) -> Rule:
        """How the ensemble of these members decides when it is served."""
        return Vote()


class Objective(Component):
    """Defines what makes one subset of a pool better than another."""

    role: ClassVar[str] = "objective"

    needs: ClassVar[tuple[str, ...]] = ()
    """Any of "accuracy", "votes", "points", and numeric columns of the members table."""

    estimate_by_default: ClassVar[bool] = True
    """Whether a selection from votes is cross-validated unless the user says otherwise."""

    @abstractmethod
    def bind(self, pool: Pool) -> Scorer:
        """The scorer for this pool, which has all that `needs` names."""

    def _require_of(self, pool: Pool) -> None:
        pool.require(self.needs, f"the objective {self.kind!r}")


def bound(objective: Objective, pool: Pool) -> Scorer:
    objective._require_of(pool)
    return objective.bind(pool)
