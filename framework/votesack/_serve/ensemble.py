"""Members plus a decision rule: what a selection leaves behind to be used."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from votesack._data.answer import Answers, Point
from votesack._data.labels import LabelCodes
from votesack._data.pool import Pool
from votesack._data.types import Ints, Members
from votesack._formats.stored.ensemble import checked_ensemble, oldest_format
from votesack._formats.tables.table import TableSource
from votesack._formats.votes import read_answers, read_points
from votesack._formats.writing import readable_json, write_atomically
from votesack._interfaces.rule import Panel, Policy, Rule
from votesack._plugin.config import Config
from votesack._plugin.errors import VotesackError
from votesack._plugin.registry import registry
from votesack._serve.batches import Asking, Recorded, recorded_in
from votesack._serve.session import Session

Label: TypeAlias = str | Point | None


class Ensemble(Config):
    """Gives a label for each example, or a point for detectors; None where there is no decision."""

    # In a slot, the policy is neither copied, compared nor pickled.
    __slots__ = ("_bound",)

    format_version: Literal[1, 2]
    """The oldest stored format that can hold it."""
    members: Annotated[list[str], Field(min_length=1)]
    """Names, in the pool's order."""
    costs: list[Annotated[float, Field(ge=0)]]
    priority: list[str]
    """The members by falling accuracy, which settles ties."""
    order: list[str]
    """The order in which `decide` asks them."""
    rule: Rule

    @model_validator(mode="after")
    def _is_about_one_set_of_members(self) -> Self:
        names = sorted(set(self.members))
        lists = (self.members, self.priority, self.order)
        if any(sorted(given) != names for given in lists) or len(self.costs) != len(names):
            raise ValueError("members, costs, priority and order must cover the same members")
        _ = self._policy
        return self

    @classmethod
    def of(cls, pool: Pool, members: Members, rule: Rule, errors: Sequence[float] | None = None) -> Self:
        """For these positions in a pool. `errors` rank the members for ties; by default, accuracies do."""
        names, costs = [pool.names[member] for member in members], pool.cost[list(members)].tolist()
        ranking = -pool.accuracy[list(members)] if errors is None else errors
        priority = [name for _, name in sorted(zip(ranking, names, strict=True))]
        order = sorted(priority, key=dict(zip(names, costs, strict=True)).__getitem__)
        rule = Rule.of(rule)
        version = oldest_format(rule.kind, ())
        return cls(
            format_version=version, members=names, costs=costs, priority=priority, order=order, rule=rule
        )

    def predict(self, votes: TableSource) -> list[Label]:
        """A decision for each row of a votes table, which needs only the members' columns."""
        return self._predict(votes)[1]

    def session(self) -> Session:
        """Start one decision, to drive by hand. `decide` does that for a function."""
        return Session(self._policy, points=self._takes_points)

    def decide(self, ask: Callable[[str], Any]) -> Label:
        """Call `ask(name)` for one member at a time, and stop once the rule has its decision.

        `ask` returns the member's label, or None to abstain. A detector returns (x, y).
        """
        if not callable(ask):
            raise VotesackError("decide takes a function from a member's name to its answer")
        session = self.session()
        while session.wanted:
            name = session.wanted[0]
            session.tell(name, ask(name))
        return session.label

    def decide_many(self, ask: Callable[[str, Ints], Sequence[Any]], examples: int) -> list[Label]:
        """`decide` for a batch: `ask(name, rows)` gives the answers on the rows still undecided."""
        batch = Asking(self._policy, ask, examples, points=self._takes_points)
        return batch.decoded(self._policy.run(batch).values)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a small JSON file that `votesack.load` reads."""
        write_atomically(Path(path), readable_json(self._document()))

    def right_on(self, pool: Pool) -> NDArray[np.bool_]:
        """Whether the decision is right, for each recorded example of a pool that has these members."""
        batch, truth = recorded_in(pool, self._policy, points=False, metered=False)
        return np.asarray(self._policy.run(batch).values == truth)

    @property
    def _policy(self) -> Policy:
        try:
            return cast(Policy, object.__getattribute__(self, "_bound"))
        except AttributeError:
            panel = Panel(dict(zip(self.members, self.costs, strict=True)), self.priority, self.order)
            object.__setattr__(self, "_bound", policy := self.rule.bind(panel))
            return policy

    @property
    def _takes_points(self) -> bool:
        return self.rule.takes == "points"

    def _predict(self, votes: TableSource) -> tuple[list[str] | None, list[Label]]:
        """Also gives the tasks, if the table is in long form."""
        coder = LabelCodes(self._policy.labels, serving=True)
        tasks, values = (
            (None, read_points(votes, self.order))
            if self._takes_points
            else read_answers(votes, self.order, coder)
        )
        answers = dict(zip(self.order, map(Answers, values), strict=True))
        batch = Recorded(self._policy, answers, None if self._takes_points else coder.labels, metered=False)
        return tasks, batch.decoded(self._policy.run(batch).values)

    def _document(self) -> dict[str, Any]:
        _refuse_borrowed_kind(self.rule)
        document = self.model_dump(mode="json")
        return checked_ensemble(document | {"format_version": oldest_format(self.rule.kind, document)})


def _refuse_borrowed_kind(rule: Rule) -> None:
    """A subclass that keeps its parent's kind would be loaded as the parent, and decide otherwise."""
    owner, its_class = registry().installed.get((Rule.role, rule.kind)), type(rule)
    if owner is None or its_class is owner.component:
        return
    same_options = its_class.model_fields.keys() == owner.component.model_fields.keys()
    # A plugin's module may be imported twice, such as once as a script.
    twin = its_class.__qualname__ == owner.component.__qualname__
    if not same_options or not (twin or its_class.bind is getattr(owner.component, "bind", None)):
        raise VotesackError(
            f"the rule {its_class.__name__} cannot be saved under the kind {rule.kind!r}, which belongs to "
            f"{owner.component.__name__}; give it a `kind` of its own"
        )
