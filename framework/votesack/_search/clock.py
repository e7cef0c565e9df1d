"""The time limit and Ctrl-C. Both end a search at its next checkpoint, so that its best answer survives."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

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
