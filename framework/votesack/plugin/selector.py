"""The selector interface."""

import math
import signal
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np

from votesack.data.budget import Budget
from votesack.data.types import Floats, Ints, Members
from votesack.errors import VotesackError, quoted
from votesack.plugin.objective import BatchScoring, Scorer
from votesack.plugin.registry import Component

# MERGED The time limit and Ctrl-C. Both end a search at its next checkpoint, so that its best answer survives.

TIME_LIMIT = "time-limit"
INTERRUPTED = "interrupted"


class SearchEnded(BaseException):
    """Unwinds a selector. It is no Exception, so a plugin's own handlers let it pass."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class Clock:
    """Seconds spent on one call, less those spent compiling."""

    def __init__(self) -> None:
        self.interrupted = False
        self._started = time.perf_counter()
        self._pauses = 0
        self._paused_at = 0.0

    @property
    def seconds(self) -> float:
        return (self._paused_at if self._pauses else time.perf_counter()) - self._started

    @contextmanager
    def paused(self) -> Iterator[None]:
        if not self._pauses:
            self._paused_at = time.perf_counter()
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self._started += time.perf_counter() - self._paused_at


_clock: ContextVar[Clock | None] = ContextVar("clock", default=None)
_watcher: ContextVar[Callable[[], None] | None] = ContextVar("watcher", default=None)


@contextmanager
def running_clock() -> Iterator[Clock]:
    """Time a call. A first Ctrl-C asks its searches to end; a second one interrupts as usual."""
    clock = Clock()

    def ask_to_end(*_: object) -> None:
        if clock.interrupted:
            raise KeyboardInterrupt
        clock.interrupted = True

    owns_signal = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    token = _clock.set(clock)
    if owns_signal:
        signal.signal(signal.SIGINT, ask_to_end)
    try:
        yield clock
    except Exception:
        # There is no answer to return, so a Ctrl-C must not be lost behind the error.
        if clock.interrupted:
            raise KeyboardInterrupt from None
        raise
    finally:
        if owns_signal:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        _clock.reset(token)


@contextmanager
def watched_by(watcher: Callable[[], None]) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def checkpoint() -> None:
    """End the running search here if its time is up or Ctrl-C was pressed. Outside a search, do nothing.

    Scoring through a `Search` does this already. Call it from any other loop that can run for long.
    """
    if watcher := _watcher.get():
        watcher()


@contextmanager
def off_the_clock() -> Iterator[None]:
    """Keep one-time set-up, such as compiling or importing, out of the time limit."""
    with (_clock.get() or Clock()).paused():
        yield


# MERGED One search in progress. It keeps the best ensemble, so that no selector can break the rules on it.

TIE_TOLERANCE = 1e-12
_SECONDS_BETWEEN_REPORTS = 0.25


def tied(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=TIE_TOLERANCE)


@cache
def _is_position(its_type: type) -> bool:
    return its_type is not bool and issubclass(its_type, int | np.integer)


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


@dataclass(frozen=True)
class Progress:
    """How a search stands. `error` and `bound` are None until they are known."""

    seconds: float
    evaluations: int
    error: float | None
    bound: float | None


class Search:
    """What a selector works with. Any call that scores may end the run, when time is up.

    Attributes:
        best: The best affordable ensemble seen so far.
        best_single: The best affordable single member. It counts only once a selector considers it.
        bound: A selector sets this when it knows that no affordable ensemble has a lower error.
        evaluations: Ensembles scored. A selector adds those that it scores or bounds by itself.
    """

    def __init__(
        self,
        scorer: Scorer,
        budget: Budget,
        seed: int,
        clock: Clock,
        deadline: float,
        progress: Callable[[Progress], None] | None = None,
    ) -> None:
        self.pool = scorer.pool
        self.scorer = scorer
        self.budget = budget
        self.rng = np.random.default_rng(seed)
        self.best: Candidate | None = None
        self.bound: float | None = None
        self.evaluations = 0
        self._trail: list[Candidate] = []
        """Each affordable ensemble that was considered singly, where scores are dear and so few."""
        self._clock = clock
        self._deadline = deadline
        self._progress = progress
        self._next_report = clock.seconds + _SECONDS_BETWEEN_REPORTS
        self._batch = batching.errors_with if (batching := scorer.offered(BatchScoring)) else None
        # No search watches the clock yet, so this is complete however short the time limit.
        singles = budget.affordable
        if (ranking := scorer.lone_errors(singles)) is not None:
            singles = np.array(self._best_of([], singles, ranking).members)
        self.best_single = self._best_of([], singles, self._errors_with([], singles))

    @property
    def seconds_left(self) -> float:
        return max(0.0, self._deadline - self._clock.seconds)

    def consider(self, members: Members) -> float:
        """Score an ensemble, and keep it if it is affordable and the best so far."""
        if not self._checked(members):
            raise VotesackError("a selector proposed an ensemble that is empty")
        error = self._error(members)
        self.evaluations += 1
        if self.budget.fits(members):
            self._keep(candidate := self._candidate(members, error))
            self._trail += [candidate] if self.scorer.surrogate else []
        checkpoint()
        return error

    def consider_each(self, base: Members, candidates: Ints) -> Floats:
        """`consider` base plus one candidate, for each candidate outside it, in one batch if possible."""
        candidates = self._joiners(self._checked(base), candidates)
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

    def _checked(self, members: Members) -> list[int]:
        places: Any = members.tolist() if isinstance(members, np.ndarray) else members
        if not isinstance(places, Sequence) or not all(map(_is_position, set(map(type, places)))):
            raise VotesackError(
                f"a selector proposed {quoted(members)}; give a list of positions in the pool"
            )
        if places and not 0 <= min(places) <= max(places) < len(self.pool):
            raise VotesackError(
                f"a selector proposed {quoted(members)}, but the pool has {len(self.pool)} members"
            )
        if len(set(places)) < len(places):
            raise VotesackError(f"a selector proposed {quoted(members)}, which repeats a member")
        return list(places)

    def _joiners(self, base: list[int], candidates: Ints) -> Ints:
        if not (
            isinstance(candidates, np.ndarray) and candidates.dtype.kind in "iu" and candidates.ndim == 1
        ):
            candidates = np.array(self._checked(candidates), dtype=np.intp)
        outside = np.ones(len(self.pool) + 1, dtype=bool)
        outside[[*base, -1]] = False
        # As unsigned, a negative position is too large as well, and all those land on the spare entry.
        if not outside[np.minimum(candidates.astype(np.uintp), len(self.pool))].all():
            raise VotesackError(
                f"a selector proposed to add to {quoted(base)} a candidate that repeats a member, "
                "or is not in the pool"
            )
        return candidates

    def _watch(self) -> None:
        now = self._clock.seconds
        if self._clock.interrupted:
            raise SearchEnded(INTERRUPTED)
        if now >= self._deadline:
            raise SearchEnded(TIME_LIMIT)
        if self._progress and now >= self._next_report:
            self._next_report = now + _SECONDS_BETWEEN_REPORTS
            self._progress(
                Progress(
                    now,
                    self.evaluations,
                    self.best.error if self.best and not self.scorer.surrogate else None,
                    self.bound,
                )
            )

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
