"""The selector interface, and the search that a selector works with.

The search keeps the best ensemble, checks the budget and settles ties, so no selector can break those rules.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Protocol, runtime_checkable

import numpy as np

from votesack.data.budget import Budget
from votesack.data.types import Floats, Ints, Members
from votesack.errors import VotesackError, quoted
from votesack.plugin.clock import Progress, checkpoint, current_clock
from votesack.plugin.learner import checked_positions
from votesack.plugin.objective import BatchScoring, Scorer
from votesack.plugin.registry import Component

TIE_TOLERANCE = 1e-12


def tied(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=TIE_TOLERANCE)


@dataclass(frozen=True)
class Candidate:
    """A scored ensemble. `members` are positions in the pool, ascending; `names` are sorted."""

    members: tuple[int, ...]
    names: tuple[str, ...]
    error: float
    cost: float

    def beats(self, other: "Candidate | None") -> bool:
        """Equal errors go to the cheaper ensemble, then to the smaller, then by name."""
        if other is None:
            return True
        if not tied(self.error, other.error):
            return self.error < other.error
        if not tied(self.cost, other.cost):
            return self.cost < other.cost
        return (len(self.names), self.names) < (len(other.names), other.names)


class Search:
    """What a selector works with. Any call that scores may end the run, when time is up.

    Attributes:
        best: The best affordable ensemble seen so far.
        best_single: The best affordable single member. It counts only once a selector considers it.
        bound: A selector sets this when it knows that no affordable ensemble has a lower error.
        evaluations: Ensembles scored. A selector adds those that it scores or bounds by itself.
        trail: With a surrogate, whose scores are few: each affordable ensemble that was considered singly.
    """

    def __init__(self, scorer: Scorer, budget: Budget, seed: int) -> None:
        self.pool = scorer.pool
        self.scorer = scorer
        self.budget = budget
        self.rng = np.random.default_rng(seed)
        self.best: Candidate | None = None
        self.bound: float | None = None
        self.evaluations = 0
        self.trail: list[Candidate] = []
        self._clock = current_clock()
        self._batch = batching.errors_with if (batching := scorer.offered(BatchScoring)) else None
        # Nothing watches the clock yet, so this is complete however short the time limit.
        singles = budget.affordable
        if (ranking := scorer.lone_errors(singles)) is not None:
            singles = np.array(self._best_of([], singles, ranking).members)
        self.best_single = self._best_of([], singles, self._errors_with([], singles))

    @property
    def seconds_left(self) -> float:
        return max(0.0, self._clock.deadline - self._clock.seconds)

    def consider(self, members: Members) -> float:
        """Score an ensemble, and keep it if it is affordable and the best so far."""
        if not checked_positions(members, self.pool, "a selector"):
            raise VotesackError("a selector proposed an ensemble that is empty")
        error = self._error(members)
        self.evaluations += 1
        if self.budget.fits(members):
            self._keep(candidate := self._candidate(members, error))
            self.trail += [candidate] if self.scorer.surrogate else []
        checkpoint()
        return error

    def consider_each(self, base: Members, candidates: Ints) -> Floats:
        """`consider` base plus one candidate, for each candidate outside it, in one batch if possible."""
        candidates = self._joiners(checked_positions(base, self.pool, "a selector"), candidates)
        if self._batch is None or not candidates.size:
            return np.array([self.consider([*base, candidate]) for candidate in candidates], dtype=float)
        errors = self._errors_with(base, candidates)
        self.evaluations += len(candidates)
        hopeful = np.flatnonzero(errors <= self._worst_tie(self.best.error if self.best else math.inf))
        if hopeful.size and len(base) < self.budget.max_size:
            hopeful = hopeful[(self.budget.costs[candidates[hopeful]] <= self.budget.room(base)).all(axis=1)]
            if hopeful.size:
                self._keep(self._best_of(base, candidates[hopeful], errors[hopeful]))
        checkpoint()
        return errors

    def start_from(self, members: Members, error: float | None = None) -> Candidate:
        """Keep an affordable ensemble if it is the best so far, without a look at the clock."""
        candidate = self._candidate(members, self._error(members) if error is None else error)
        self._keep(candidate)
        return candidate

    def progress(self, seconds: float) -> Progress:
        error = self.best.error if self.best and not self.scorer.surrogate else None
        return Progress(seconds, self.evaluations, error, self.bound)

    def _joiners(self, base: list[int], candidates: Ints) -> Ints:
        if not (
            isinstance(candidates, np.ndarray) and candidates.dtype.kind in "iu" and candidates.ndim == 1
        ):
            candidates = np.array(checked_positions(candidates, self.pool, "a selector"), dtype=np.intp)
        outside = np.ones(len(self.pool) + 1, dtype=bool)
        outside[[*base, -1]] = False
        # As unsigned, a negative position is too large as well, and all those land on the spare entry.
        if not outside[np.minimum(candidates.astype(np.uintp), len(self.pool))].all():
            raise VotesackError(
                f"a selector proposed to add to {quoted(base)} a candidate that repeats a member, "
                "or is not in the pool"
            )
        return candidates

    def _error(self, members: Members) -> float:
        error = float(self.scorer.error(members))
        if not math.isfinite(error):
            names = [self.pool.names[member] for member in members]
            raise VotesackError(f"the objective gave the error {error} for {names}; it must be finite")
        return error

    def _errors_with(self, base: Members, candidates: Ints) -> Floats:
        if self._batch is None:
            return np.array([self._error([*base, candidate]) for candidate in candidates], dtype=float)
        return self._batch(base, candidates)

    def _keep(self, candidate: Candidate) -> None:
        if candidate.beats(self.best):
            self.best = candidate

    def _candidate(self, members: Members, error: float) -> Candidate:
        ordered = tuple(sorted(map(int, members)))
        names = tuple(sorted(self.pool.names[member] for member in ordered))
        return Candidate(ordered, names, error, math.fsum(self.pool.cost[list(ordered)]))

    def _best_of(self, base: Members, candidates: Ints, errors: Floats) -> Candidate:
        places = np.flatnonzero(errors <= self._worst_tie(errors.min()))
        if len(places) > 1:
            totals = self.pool.cost[candidates[places]] + self.pool.cost[list(base)].sum()
            places = places[totals <= self._worst_tie(totals.min())]
        place = min(places, key=lambda place: self.pool.names[candidates[place]])
        return self._candidate([*base, candidates[place]], float(errors[place]))

    @staticmethod
    def _worst_tie(value: float) -> float:
        return value + abs(value) * TIE_TOLERANCE


@dataclass(frozen=True)
class Stop:
    """Why a selector finished. Set `optimal` only with a proof that nothing affordable is better."""

    reason: str
    optimal: bool = False


class Selector(Component):
    """Looks for the least wrong ensemble within the budget."""

    role: ClassVar[str] = "selector"

    is_baseline: ClassVar[bool] = False
    """Whether its choice is served as it is, even if one member or a cheaper budget's choice does better."""

    def declines(self, search: Search) -> str | None:
        """The reason why it cannot take this problem, or None if it can."""
        return None

    @abstractmethod
    def run(self, search: Search) -> Stop:
        """Show ensembles to `search`, which keeps the best and ends the run when time is up."""


@runtime_checkable
class Proving(Protocol):
    """A scorer's capability: an exact search of its own."""

    def prove(self, search: Search) -> Iterator[float]:
        """Run it in short slices, showing `search` each ensemble that may win.

        After each slice, yield a lower bound on the errors not yet ruled out: infinity once none is left.
        """


@runtime_checkable
class Searching(Protocol):
    """A scorer's capability: a search of its own that proves nothing, but knows where to look."""

    def explore(self, search: Search) -> None:
        """Show `search` the promising ensembles, the most promising first."""


@runtime_checkable
class Enumerating(Protocol):
    """A scorer's capability: a quick walk over every affordable ensemble."""

    def score_all(self, search: Search) -> Iterator[float] | None:
        """As `Proving.prove`, but it skips no ensemble. None if it cannot do that for this problem."""
