"""What is kept of a run, and of the grid that it belongs to."""

from typing import Any, Literal

from pydantic import Field

from votesack._api.result import Result
from votesack._plugin.config import Record


class Run(Record):
    """One combination of an experiment's grid, and how it went."""

    key: str
    """Made from the config, the data's contents and the plugins' versions."""
    status: Literal["optimal", "feasible", "done", "declined", "failed"]
    """A selection's own status; `done` for a classifier."""
    reason: str | None = None
    """Why it was declined or failed."""
    warnings: list[str] = Field(default_factory=list)
    """What a classifier warned of, such as a fit that did not converge."""
    pool: str
    """The pool's name, or the labelled table's."""
    config: dict[str, Any]
    labels: dict[str, str]
    """Each component as its kind and the options that differ from the defaults."""
    versions: dict[str, str]
    result: Result | None = Field(default=None, repr=False)
    measured_accuracy: float | None = None
    """Of the served ensemble, on the examples that selected it."""
    heldout_accuracy: float | None = None
    """On examples that played no part in selecting or training."""
    measured_value: float | None = Field(default_factory=lambda fields: fields["measured_accuracy"])
    heldout_value: float | None = Field(default_factory=lambda fields: fields["heldout_accuracy"])
    """The same two figures in the run's metric."""
    heldout_cost: float | None = None
    """The mean cost of a decision on the held-out examples."""
    heldout_coverage: float | None = None
    """With a promise, the share of them that was answered. The held-out figures are then about those."""
    single_heldout_value: float | None = None
    """What the best affordable single member, chosen on the same examples, gets on the held-out ones."""
    heldout_examples: int | None = None
    heldout_stand_in: str | None = None
    """What took the truth's place on the held-out examples. Their figures are then agreement with that."""
    cost: float | None = None
    seconds: float | None = None

    @property
    def _title(self) -> str:
        return ", ".join(self.labels.values())

    @property
    def _spending(self) -> float | None:
        """The cost that its budget is about. A cascade's is taken from held-out examples, if it can be."""
        if self.result is None or not self.result._is_cascade:
            return self.cost
        return self.result._spending if self.heldout_cost is None else self.heldout_cost

    @property
    def _standing(self) -> str:
        return self.status + ", cut short" * bool(self.result and self.result.cut_short)

    def flat(self) -> dict[str, Any]:
        """The result's fields and the run's own, side by side."""
        own = self.model_dump(mode="json", exclude={"result"})
        if self.result is None:
            return own
        return self.result.model_dump(mode="json") | own | {"config": self.result.config | self.config}


class Singles(Record):
    """A pool's members, for comparison in plots."""

    costs: list[float]
    accuracies: list[float]


class Manifest(Record):
    """The latest grid that was run in a folder."""

    runs: list[tuple[str, str]]
    """Each run's key and pool, in grid order."""
    singles: dict[str, Singles]
