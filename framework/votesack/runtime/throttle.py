"""When a member may be called: its limit on concurrent calls, its retries, and its circuit breaker."""

import asyncio
import math
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from itertools import islice

from votesack.data.call import CallError, Failure, Reply

# The waits double from half a second, as those of OpenAI's own client do.
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 30.0
# Of its own, so as not to disturb a program that seeds the shared one.
_JITTER = random.Random()
# So many failed calls in a row take a member down. One that kept its caller waiting counts twice.
_FAILURES_TO_TRIP = 5
# A probe follows after a quarter of the time that the member has been down, within these seconds.
_FIRST_PROBE, _RAREST_PROBE = 1.0, 5.0
# A call is overdue after so many times the member's longest recent wait, a quarter of its timeout, and these
# seconds. So many overdue calls take it down.
_OVERDUE_FACTOR, _OVERDUE_SECONDS, _OVERDUE_TO_TRIP = 5, 10.0, 3
_WAITS_KEPT = 100


class Throttle:
    def __init__(
        self,
        slots: AbstractAsyncContextManager[None],
        retries: int,
        patience: float,
        longest_pause: float = math.inf,
    ) -> None:
        """`patience` is the longest `Retry-After` to wait for. Under a longer one, calls fail at once."""
        self.slots = slots
        self._retries = retries
        self._patience = patience
        self._longest_pause = longest_pause
        self._paused_until = 0.0

    async def call(self, attempt: Callable[[], Awaitable[Reply]]) -> Reply:
        """A call keeps its slot between attempts, which eases the load on a server in trouble."""
        async with self.slots:
            return await self.retrying(attempt)

    async def retrying(
        self, attempt: Callable[[], Awaitable[Reply]], may_retry: Callable[[CallError], bool] = lambda _: True
    ) -> Reply:
        """For a caller that has its slot."""
        retry = 0
        while True:
            await self._sit_out_a_pause()
            try:
                return await attempt()
            except CallError as error:
                if error.retry_after:
                    # A rate limit is about all the member's calls, not just this one.
                    pause = min(error.retry_after, self._longest_pause)
                    self._paused_until = max(self._paused_until, time.monotonic() + pause)
                if not error.transient or retry == self._retries or not may_retry(error):
                    raise
            # The jitter keeps calls that failed together from returning together.
            await asyncio.sleep(min(_FIRST_WAIT * 2**retry, _LONGEST_WAIT) * _JITTER.uniform(0.5, 1))
            retry += 1

    async def _sit_out_a_pause(self) -> None:
        while (wait := self._paused_until - time.monotonic()) > 0:
            if wait > self._patience:
                cause = f"it asks for a pause of {wait:,.0f} s"
                raise CallError(cause, kind="rate limit", summary=cause, transient=False, retry_after=wait)
            await asyncio.sleep(wait)


class CircuitBreaker:
    """Tells when a member is down or hung. Until it is back, only a probe now and then is let through."""

    def __init__(self, timeout: float, concurrency: int | None) -> None:
        self._timeout = timeout
        self._overdue_to_trip = min(_OVERDUE_TO_TRIP, concurrency or _OVERDUE_TO_TRIP)
        self._failures = 0
        self._down_since: float | None = None
        self._next_probe = 0.0
        self._heard_at = 0.0
        self._waits: deque[float] = deque(maxlen=_WAITS_KEPT)
        # Since when each call has waited, the oldest first.
        self._waiting: dict[object, float] = {}

    @property
    def is_down(self) -> bool:
        if self._down_since is None and (self._failures >= _FAILURES_TO_TRIP or self._seems_hung()):
            self._down_since, self._next_probe = time.monotonic(), 0
        return self._down_since is not None

    @property
    def seconds_to_probe(self) -> float:
        return max(0, self._next_probe - time.monotonic())

    def takes_a_probe(self) -> bool:
        if is_due := not self.seconds_to_probe:
            self._put_off_the_probe()
        return is_due

    def begin(self, call: object) -> None:
        self._waiting[call] = time.monotonic()

    def hear(self, call: object, *, is_reply: bool = True) -> None:
        """The member is alive, since it has replied, or begun to, or has found fault with the request."""
        if (since := self._waiting.pop(call, None)) is not None:
            self._failures, self._down_since, self._heard_at = 0, None, time.monotonic()
            if is_reply:
                self._waits.append(self._heard_at - since)

    def fail(self, call: object, kind: Failure) -> None:
        if kind == "rejected":
            self.hear(call, is_reply=False)
        if (since := self._waiting.pop(call, None)) is None or kind == "rate limit":
            return
        # A client that leaves sooner than the member has ever replied tells nothing about it.
        if kind != "cancelled" or time.monotonic() - since > max(self._waits, default=0):
            self._failures += 2 if kind == "timeout" else 1
            # Callers that leave, and inputs that a function cannot take, prove nothing: the next call probes.
            was_down = self._down_since is not None
            if self.is_down and (was_down or kind not in ("cancelled", "error")):
                self._put_off_the_probe()

    def _seems_hung(self) -> bool:
        """Whether calls have heard nothing for far longer than usual, and may hang until their timeout."""
        if (since := next(islice(self._waiting.values(), self._overdue_to_trip - 1, None), None)) is None:
            return False
        silence = time.monotonic() - max(since, self._heard_at)
        if silence < max(_OVERDUE_SECONDS, self._timeout / 4):
            return False
        return silence > (_OVERDUE_FACTOR * max(self._waits) if self._waits else self._timeout / 2)

    def _put_off_the_probe(self) -> None:
        now = time.monotonic()
        self._next_probe = now + min(max((now - (self._down_since or now)) / 4, _FIRST_PROBE), _RAREST_PROBE)
