"""The time limit and Ctrl-C. Both end a search at its next checkpoint, so that its best answer survives."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

TIME_LIMIT = "time-limit"
INTERRUPTED = "interrupted"
_SECONDS_BETWEEN_REPORTS = 0.25


@dataclass(frozen=True)
class Progress:
    """How a search stands. `error` and `bound` are None until they are known."""

    seconds: float
    evaluations: int = 0
    error: float | None = None
    bound: float | None = None


class _TimeIsUp(BaseException):
    """Unwinds a `time_limited` block. It is no Exception, so a plugin's own handlers let it pass."""


class Clock:
    """Seconds spent on one call, less those spent compiling.

    Attributes:
        deadline: When the search that is running must end.
        ended_by: What cut that search short, if anything did: `TIME_LIMIT` or `INTERRUPTED`.
    """

    def __init__(self, progress: Callable[[Progress], None] | None = None) -> None:
        self.interrupted = False
        self.deadline = math.inf
        self.ended_by: str | None = None
        self._progress = progress
        self._process = os.getpid()
        self._next_report = _SECONDS_BETWEEN_REPORTS
        self._started = time.perf_counter()
        self._pauses = 0
        self._paused_at = 0.0

    @property
    def seconds(self) -> float:
        return (self._paused_at if self._pauses else time.perf_counter()) - self._started

    def share(self, deadline: float, parts: float) -> float:
        """The deadline for one of `parts` equal shares of the time that is left."""
        now = self.seconds
        return now + (deadline - now) / max(1, parts)

    def is_before(self, deadline: float) -> bool:
        return self.seconds < deadline and not self.interrupted

    def _check(self, standing: Callable[[float], Progress]) -> None:
        now = self.seconds
        if self.interrupted or now >= self.deadline:
            raise _TimeIsUp
        # A fork inherits the clock, but leaves the reports to its parent.
        if self._progress and now >= self._next_report and os.getpid() == self._process:
            self._next_report = now + _SECONDS_BETWEEN_REPORTS
            self._progress(standing(now))


_clock: ContextVar[Clock | None] = ContextVar("clock", default=None)
_check: ContextVar[Callable[[], None] | None] = ContextVar("check", default=None)


def current_clock() -> Clock:
    """The running call's clock; outside a call, one with no deadline."""
    return _clock.get() or Clock()


@contextmanager
def running_clock(progress: Callable[[Progress], None] | None = None) -> Iterator[Clock]:
    """Time a call. A first Ctrl-C asks its searches to end; a second one interrupts as usual."""
    clock = Clock(progress)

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
def time_limited(standing: Callable[[float], Progress] = Progress) -> Iterator[None]:
    """A block that ends early, at a `checkpoint`, if time is up or Ctrl-C was pressed. The result says so.

    A learner puts its search in one, and then returns the best that it has. A selector already runs in one.
    `standing` makes the report of progress, from the seconds so far.
    """
    clock = current_clock()
    token = _check.set(lambda: clock._check(standing))
    try:
        yield
    except (_TimeIsUp, KeyboardInterrupt) as end:
        clock.interrupted |= isinstance(end, KeyboardInterrupt)
        clock.ended_by = INTERRUPTED if clock.interrupted else TIME_LIMIT
    finally:
        _check.reset(token)


def checkpoint() -> None:
    """End the `time_limited` block here if time is up or Ctrl-C was pressed. Outside one, do nothing.

    Scoring through a `Search` does this already. Call it from any other loop that can run for long.
    """
    if check := _check.get():
        check()


@contextmanager
def off_the_clock() -> Iterator[None]:
    """Keep one-time set-up, such as compiling or importing, out of the time limit."""
    clock = current_clock()
    if not clock._pauses:
        clock._paused_at = time.perf_counter()
    clock._pauses += 1
    try:
        yield
    finally:
        clock._pauses -= 1
        if not clock._pauses:
            clock._started += time.perf_counter() - clock._paused_at
