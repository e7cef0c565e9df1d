"""The voting paper's efficiency-weighted search (section 3). docs/reference/voting.md has our choices."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.selectors.greedy import own_merit

_Shape = Annotated[float, Field(gt=0, le=1e12)]
_MOST_COPIES = 63


class Stochastic(plugin.Selector):
    """Builds random ensembles from efficient members, until a better one has become unlikely."""

    kind: Literal["stochastic"] = "stochastic"
    greed: Annotated[float, Field(gt=0, le=1)] = 0.4
    """The chance of drawing the most efficient member; each next one is 1 − greed times as likely."""
    significance: Annotated[float, Field(ge=0, lt=1)] = 0.01
    """Stop, with the reason `statistical`, when a random ensemble beats the best with a lower chance."""
    min_passes: Annotated[int, Field(ge=1)] = 100
    """Passes before the statistical rule is first tried, and between its tries."""
    patience: Annotated[int, Field(ge=1)] = 500
    """Stop, with the reason `stalled`, after this many passes in a row without a better ensemble."""
    a: _Shape | None = None
    b: _Shape | None = None
    """The Beta(a, b) law of the accuracies. By default it is fitted to the affordable members."""

    @model_validator(mode="after")
    def _has_both_shapes(self) -> Self:
        if (self.a is None) != (self.b is None):
            raise ValueError("give both a and b, or neither")
        return self

    def run(self, search: plugin.Search) -> plugin.Stop:
        efficiency = _Efficiency(search)
        passes = stale = 0
        while stale < self.patience:
            before = search.best
            self._one_pass(search, efficiency)
            passes += 1
            stale = stale + 1 if search.best is before else 0
            if passes % self.min_passes == 0 and self._chance_of_better(search) < self.significance:
                return plugin.Stop("statistical")
        return plugin.Stop("stalled")

    def _one_pass(self, search: plugin.Search, efficiency: "_Efficiency") -> None:
        """Draw members until none fits. The search keeps the best prefix."""
        members: list[int] = []
        candidates = search.budget.affordable
        while (candidates := search.budget.additions(members, candidates)).size:
            rank = (int(search.rng.geometric(self.greed)) - 1) % len(candidates)
            place = np.argpartition(efficiency.shortfall(members, candidates), rank)[rank]
            members.append(int(candidates[place]))
            candidates = np.delete(candidates, place)
            search.consider(members)

    def _chance_of_better(self, search: plugin.Search) -> float:
        """The chance of beating the best, by Theorem 4.1. It needs independent members and p(n,k)."""
        assert search.best is not None
        size = len(search.best.members)
        model = search.scorer.offered(plugin.Counting)
        if model is None or len(model.scenarios(size)[0]) > 1:
            return 1.0
        a, b = (self.a, self.b) if self.a and self.b else votesack.fit_beta(own_merit(search))
        return votesack.Theory.from_miss(model.miss(size), a, b).chance_of_error_below(search.best.error)


class _Efficiency:
    """A member's efficiency is the accuracy of as many copies of it as the remaining budget buys."""

    def __init__(self, search: plugin.Search) -> None:
        self._budget = search.budget
        self._merit = np.zeros(len(search.pool))
        self._merit[search.budget.affordable] = own_merit(search)
        self._errors = self._errors_of_copies(search) if search.pool.has_accuracy else None

    def shortfall(self, members: list[int], candidates: Ints) -> Floats:
        """A figure for each candidate, which is lower for a more efficient one."""
        costs = self._budget.costs[candidates]
        with np.errstate(over="ignore"):
            buys = np.divide(
                self._budget.room(members), costs, out=np.full(costs.shape, np.inf), where=costs > 0
            )
        seats = min(_MOST_COPIES, self._budget.max_size - len(members))
        copies = buys.min(axis=1, initial=seats).astype(np.intp).clip(1)
        if self._errors is None:
            return np.asarray(-self._merit[candidates] * copies)
        return np.asarray(self._errors[copies - 1, candidates])

    def _errors_of_copies(self, search: plugin.Search) -> Floats:
        """Copies × members: the least error of at most that many copies, so that parity does not matter."""
        model = search.scorer.offered(plugin.Counting) or plugin.Provider.of("majority")
        errors, counts = [], np.ones((1, len(self._merit)))
        for copies in range(1, min(_MOST_COPIES, self._budget.max_size) + 1):
            if_wrong = np.pad(counts * (1 - self._merit), ((0, 1), (0, 0)))
            counts = if_wrong + np.pad(counts * self._merit, ((1, 0), (0, 0)))
            errors.append(model.miss(copies) @ counts)
            plugin.checkpoint()
        return np.asarray(np.minimum.accumulate(errors))
