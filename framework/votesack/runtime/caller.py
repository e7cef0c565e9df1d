"""The one way to make a call, for `record`, `label`, `connect` and `serve` alike.

From the outside in, a call passes the cache, the circuit breaker, the limit on concurrent calls, the
deadline, the retries and the cap. Then its member makes one attempt, and the reply is read, billed and
checked.
"""

import asyncio
import math
import os
import random
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from concurrent import futures
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from votesack.data.call import Call, CallError, Failure, Reply
from votesack.errors import VotesackError
from votesack.plugin.connector import Forward
from votesack.runtime.cache import Cache, NotAllowedError, Spending
from votesack.runtime.check import Check
from votesack.runtime.member import Member

_Value = TypeVar("_Value")
_Step = Callable[[], Awaitable[None]]

# The waits between attempts double from half a second, as those of OpenAI's own client do.
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 30.0
# Of its own, so as not to disturb a program that seeds the shared one.
_JITTER = random.Random()
# Chunks come in bursts, and a new timer for each would slow a stream down.
_DEADLINE_STEP = 0.01

# So many failed calls in a row take a member down. One that kept its caller waiting counts twice.
_FAILURES_TO_TRIP = 5
# A probe follows after a quarter of the time that the member has been down, within these seconds.
_FIRST_PROBE, _RAREST_PROBE = 1.0, 5.0
# A call is overdue after so many times the member's longest recent wait, a quarter of its timeout, and these
# seconds. So many overdue calls take it down.
_OVERDUE_FACTOR, _OVERDUE_SECONDS, _OVERDUE_TO_TRIP = 5, 10.0, 3
_WAITS_KEPT = 100

# Audits may make one call at a time for every 4 of a member's `concurrency`, which is taken as 128 if unset.
_SLOTS_FOR_A_LANE, _MOST_AT_THE_SIDE = 4, 128
_SECONDS_TO_GIVE_WAY, _SECONDS_BETWEEN_LOOKS = 1, 0.002

# How often a waiting thread looks up: for Ctrl-C on Windows, and to show progress.
_TICK_SECONDS = 0.2
# A function that blocks the loop must not keep its process from ending.
_SECONDS_TO_CLOSE = 8


class Patience(NamedTuple):
    """How hard a caller tries.

    Attributes:
        concurrency, retries: For a connector that does not give its own.
        longest_wait: Under a longer `Retry-After`, calls fail at once.
        longest_pause: A longer `Retry-After` counts as this.
        is_live: Whether somebody is waiting. Then one `timeout` covers all of a call's attempts, and a member
            that is down is skipped.
    """

    concurrency: int | None
    retries: int
    longest_wait: float
    longest_pause: float
    is_live: bool


RECORDING = Patience(concurrency=8, retries=4, longest_wait=600, longest_pause=math.inf, is_live=False)
"""Its concurrency suits providers' lowest rate limits. It waits out a limit by the minute, not by the day."""
SERVING = Patience(concurrency=None, retries=1, longest_wait=2, longest_pause=30, is_live=True)
"""It gives up soon, since the next member can answer. A `Retry-After` of a day must not block everyone."""


@dataclass(eq=False)
class Caller:
    """Makes one member's calls, which must all run in one event loop.

    Attributes:
        whole: Read each answer whole, for a judge or for an ensemble that was learned from scores.
        check: What its answers must pass. A judge's need not.
        turns: Shared by members whose cost is their time, so that they do not slow each other down.
    """

    member: Member
    patience: Patience
    whole: bool
    check: Check | None = None
    cache: Cache | None = None
    cap: Spending | None = None
    turns: asyncio.Semaphore | None = None

    def __post_init__(self) -> None:
        member, connector = self.member, self.member.connector
        self.breaker = CircuitBreaker(connector.timeout, connector.concurrency)
        self._retries = self.patience.retries if connector.retries is None else connector.retries
        self._paused_until = 0.0
        self._takes_many = True
        turns = self.turns if member.goes_by_time and connector.concurrency is None else None
        may_overlap = member.client.overlaps and not turns
        self.concurrency = connector.concurrency or (self.patience.concurrency if may_overlap else 1)
        self.slots = turns or (asyncio.Semaphore(self.concurrency) if self.concurrency else nullcontext())

    async def together(self, calls: Sequence[Call], make: Callable[[Call], Awaitable[Any]]) -> None:
        """`make` the calls for some of the member's samples: as one, where its server takes that."""
        first = calls[0]
        # A call's time would be no sample's own.
        if calls[1:] and self._takes_many and self.member.connector.chats and not self.member.goes_by_time:
            first.companions = calls[1:]
            first.request = replace(first.request, samples=len(calls))
            await make(first)
            calls = calls[1:]
        await all_of(map(make, calls))

    async def recall(self, call: Call) -> bool:
        """Fill the call in from the cache, if that has a reply to it which can be read."""
        if self.cache and (reply := self.cache.reply_to(call)):
            try:
                await self.read(call, reply)
            except CallError:
                call.reply = None
        return call.reply is not None

    async def make(
        self, call: Call, forward: Forward | None = None, may_pay_again: Callable[[], bool] = lambda: True
    ) -> None:
        """Fill the call in with its reply or its error. It has neither if the cap left it out.

        Args:
            forward: Gets the reply's chunks as they come.
            may_pay_again: Whether to retry after an attempt that may have been billed.
        """
        if call.reply:
            # It came as another call's companion.
            return
        if self.cache and not self.cache.claim(call):
            await self.cache.wait_to_claim(call)
        try:
            if self.cache and await self.recall(call):
                return
            if self.patience.is_live and not self.member.client.overlaps:
                reply = await _running_on(call, self._fetch(call, None, may_pay_again))
            elif call.companions:
                reply = await self._fetch_many(call, may_pay_again)
            else:
                reply = await self._fetch(call, forward, may_pay_again)
            await (self._share_out(call, reply) if reply.samples else self.read(call, reply))
        except NotAllowedError:
            pass
        except CallError as error:
            call.error = error.with_traceback(None)
        except asyncio.CancelledError:
            if call.attempts:
                call.error = CallError("its caller left", kind="cancelled")
            raise
        finally:
            if self.cache:
                self.cache.release(call)
            if call.began is not None and call.seconds is None:
                call.seconds = time.perf_counter() - call.began

    async def close(self) -> None:
        await self.member.client.close()
        if self.check:
            await self.check.close()

    async def read(self, call: Call, reply: Reply) -> None:
        """Fill the call in from this reply."""
        call.reply = reply
        call.bill = self.member.bill(reply)
        if not self.patience.is_live:
            call.seconds = reply.seconds
        if self.cap:
            self.cap.learn(self.member, reply, call.bill)
        call.answer = self.member.answer(call.request, reply, whole=self.whole)
        if self.check and self.check.may_reject(call.request):
            await self.check.apply(self.member, call)

    async def _share_out(self, call: Call, reply: Reply) -> None:
        """Give the call and its companions a sample each.

        A recording prices each as a call of its own, as it may be in serving. There, the first pays for all.
        """
        calls = [call, *call.companions][: len(reply.samples)]
        await all_of(map(self.read, calls, reply.samples))
        for own, sample in zip(calls, reply.samples, strict=True) if self.patience.is_live else ():
            own.bill = self.member.bill(reply) if own is call else 0.0
            own.is_shared = own is not call
            own.reply = replace(sample, tokens=reply.tokens, cost=reply.cost)

    async def _fetch_many(self, call: Call, may_pay_again: Callable[[], bool]) -> Reply:
        """Servers refuse several samples at once in many words, so the call is then tried alone."""
        try:
            reply = await self._fetch(call, None, may_pay_again)
        except CallError as error:
            if error.maybe_billed or error.kind not in ("rejected", "unavailable", "error"):
                raise
            call.companions, call.request = (), replace(call.request, samples=1)
            reply = await self._fetch(call, None, may_pay_again)
        self._takes_many &= bool(reply.samples)
        return reply

    async def _fetch(self, call: Call, forward: Forward | None, may_pay_again: Callable[[], bool]) -> Reply:
        """Get the reply. A call keeps its slot between attempts, to ease the load on a server in trouble.

        In serving, it passes the circuit breaker, and one deadline covers all its attempts.
        """
        if not self.patience.is_live:
            async with self.slots:
                call.began = time.perf_counter()
                return await self._retrying(call, None, lambda _: True)
        timeout = self.member.connector.timeout
        next_extension = 0.0

        def pass_on(chunk: Mapping[str, Any]) -> None:
            """Forward a chunk. A long stream is no slow one, so the deadline is now for the next chunk."""
            nonlocal next_extension
            if not forward or deadline.expired():
                return
            if (now := time.monotonic()) > next_extension:
                next_extension = now + _DEADLINE_STEP
                call.has_streamed = True
                self.breaker.hear(call)
                deadline.reschedule(asyncio.get_running_loop().time() + timeout)
            forward(chunk)

        def may_retry(error: CallError) -> bool:
            return not (is_probe or call.has_streamed) and (not error.maybe_billed or may_pay_again())

        is_probe = self.breaker.admit()
        async with self.slots:
            # It may have gone down while this call was in the queue.
            is_probe = is_probe or self.breaker.admit()
            call.began = time.perf_counter()
            self.breaker.begin(call)
            try:
                async with asyncio.timeout(timeout) as deadline:
                    reply = await self._retrying(call, forward and pass_on, may_retry)
            except TimeoutError:
                self.breaker.fail(call, "timeout")
                raise self.member.timeout_error() from None
            except BaseException as error:
                self.breaker.fail(call, error.kind if isinstance(error, CallError) else "cancelled")
                raise
            self.breaker.hear(call)
            return reply

    async def _retrying(
        self, call: Call, forward: Forward | None, may_retry: Callable[[CallError], bool]
    ) -> Reply:
        while True:
            if self._paused_until:
                await self._sit_out_a_pause()
            try:
                return await self._attempt(call, forward)
            except CallError as error:
                if error.retry_after:
                    # A rate limit is about all the member's calls, not just this one.
                    pause = min(error.retry_after, self.patience.longest_pause)
                    self._paused_until = max(self._paused_until, time.monotonic() + pause)
                if not error.transient or call.attempts > self._retries or not may_retry(error):
                    raise
            # The jitter keeps calls that failed together from returning together.
            wait = min(_FIRST_WAIT * 2 ** (call.attempts - 1), _LONGEST_WAIT)
            await asyncio.sleep(wait * _JITTER.uniform(0.5, 1))

    async def _attempt(self, call: Call, forward: Forward | None) -> Reply:
        member, cap = self.member, self.cap
        held = cap.admit(member, call.request) if cap else 0.0
        call.attempts += 1
        # Until it ends, since an attempt that is cancelled may be billed.
        call.lost_attempts += 1
        try:
            if self.patience.is_live:
                reply = await member.open_ended_attempt(call.request, forward)
            else:
                reply = await member.attempt(call.request)
        except BaseException as error:
            if isinstance(error, CallError) and not (error.maybe_billed or call.has_streamed):
                call.lost_attempts -= 1
            if cap:
                cap.settle(member, call.request, held, error)
            raise
        call.lost_attempts -= 1
        if self.cache and reply.samples:
            for own, sample in zip([call, *call.companions], reply.samples, strict=False):
                self.cache.put_share(own, member.bill(reply), len(reply.samples))
                self.cache.put(own.keys[0], sample)
        elif self.cache:
            self.cache.put(call.keys[0], reply)
        if cap:
            cap.settle(member, call.request, held, reply)
        return reply

    async def _sit_out_a_pause(self) -> None:
        while (wait := self._paused_until - time.monotonic()) > 0:
            if wait > self.patience.longest_wait:
                cause = f"it asks for a pause of {wait:,.0f} s"
                raise CallError(cause, kind="rate limit", summary=cause, transient=False, retry_after=wait)
            await asyncio.sleep(wait)


class SideCaller(Caller):
    """Makes a member's calls for audits, in a lane of their own, so that they never hold up a reply.

    Its failures and rate limits are its own too. Only a function that is not thread-safe must be shared.
    """

    def __init__(self, main: Caller) -> None:
        super().__init__(main.member, main.patience, main.whole, main.check)
        is_shared = main.concurrency == 1 and not main.member.client.overlaps
        self.slots = main.slots if is_shared else nullcontext()
        self._lane = asyncio.Semaphore(math.ceil((main.concurrency or _MOST_AT_THE_SIDE) / _SLOTS_FOR_A_LANE))

    async def make_aside(self, call: Call) -> None:
        """`make` the call. It waits a while for a shared function to fall idle."""
        patient_until = time.monotonic() + _SECONDS_TO_GIVE_WAY
        async with self._lane:
            while (
                isinstance(self.slots, asyncio.Semaphore)
                and self.slots.locked()
                and time.monotonic() < patient_until
            ):
                await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            await self.make(call)


async def all_of(work: Iterable[Awaitable[Any]]) -> None:
    """Await them side by side. If one raises, or this is cancelled, the others have ended before it does."""
    if len(waiting := list(work)) == 1:
        await waiting[0]
        return
    tasks = list(map(asyncio.ensure_future, waiting))
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _running_on(call: Call, fetch: Coroutine[Any, Any, Reply]) -> Reply:
    """Await a call to a function that is not thread-safe. If its caller leaves, it runs on in its slot."""
    fetching = asyncio.create_task(fetch)
    # Nobody may be left to hear of its error.
    fetching.add_done_callback(lambda _: fetching.cancelled() or fetching.exception())
    try:
        await asyncio.wait([fetching])
        return fetching.result()
    finally:
        if not call.attempts:
            fetching.cancel()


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
        self._waiting: dict[Call, float] = {}

    @property
    def is_down(self) -> bool:
        if self._down_since is None and (self._failures >= _FAILURES_TO_TRIP or self._seems_hung()):
            self._down_since = time.monotonic()
            self._next_probe = 0
        return self._down_since is not None

    @property
    def seconds_to_probe(self) -> float:
        return max(0, self._next_probe - time.monotonic())

    def admit(self) -> bool:
        """Whether the next call is a probe. Raises if the member is down, and no probe is due."""
        if not self.is_down:
            return False
        if wait := self.seconds_to_probe:
            raise CallError("it is down", kind="down", retry_after=wait)
        self._put_off_the_probe()
        return True

    def begin(self, call: Call) -> None:
        self._waiting[call] = time.monotonic()

    def hear(self, call: Call, *, is_reply: bool = True) -> None:
        """Note that the member is alive: it has replied, or begun to, or has rejected the request."""
        if (since := self._waiting.pop(call, None)) is not None:
            self._failures = 0
            self._down_since = None
            self._heard_at = time.monotonic()
            if is_reply:
                self._waits.append(self._heard_at - since)

    def fail(self, call: Call, kind: Failure) -> None:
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
        now = time.monotonic()
        if len(self._waiting) < self._overdue_to_trip or now - self._heard_at < _OVERDUE_SECONDS:
            return False
        since = next(islice(self._waiting.values(), self._overdue_to_trip - 1, None))
        unusual = _OVERDUE_FACTOR * max(self._waits) if self._waits else self._timeout / 2
        return now - max(since, self._heard_at) > max(_OVERDUE_SECONDS, self._timeout / 4, unusual)

    def _put_off_the_probe(self) -> None:
        now = time.monotonic()
        self._next_probe = now + min(max((now - (self._down_since or now)) / 4, _FIRST_PROBE), _RAREST_PROBE)


class BackgroundLoop:
    """An event loop in a thread of its own, so that members can be called from any thread, loop or notebook.

    It starts on first use, so that a server may fork its workers before that.
    """

    def __init__(self, close_clients: _Step, finish: _Step | None = None) -> None:
        """As it closes, it awaits `finish`, cancels all that is left, and awaits `close_clients`."""
        self._close_clients = close_clients
        self._finish = finish
        self._lock = threading.Lock()
        self._started: tuple[asyncio.AbstractEventLoop, threading.Thread, int] | None = None
        self._is_closed = False

    def submit(self, work: Callable[[], Coroutine[Any, Any, _Value]]) -> futures.Future[_Value]:
        with self._lock:
            if self._is_closed:
                raise VotesackError("this connection is closed")
            loop, _, process = self._started = self._started or self._start()
            if process != os.getpid():
                raise VotesackError("this connection was in use before the process forked; connect again")
            return asyncio.run_coroutine_threadsafe(work(), loop)

    def run(
        self, work: Callable[[], Coroutine[Any, Any, _Value]], tick: Callable[[], None] = lambda: None
    ) -> _Value:
        """Wait for the work. Ctrl-C cancels it."""
        outcome = self.submit(work)
        try:
            while not futures.wait([outcome], _TICK_SECONDS).done and not outcome.cancelled():
                tick()
            return outcome.result()
        finally:
            outcome.cancel()

    def close(self) -> None:
        """Cancel what is under way, and close the clients."""
        with self._lock:
            started, self._started = self._started, None
            self._is_closed = True
        if started and started[2] == os.getpid():
            loop, thread, _ = started
            loop.call_soon_threadsafe(loop.stop)
            # The garbage collector may call this in the loop's own thread.
            if thread is not threading.current_thread():
                thread.join(_SECONDS_TO_CLOSE)

    def _start(self) -> tuple[asyncio.AbstractEventLoop, threading.Thread, int]:
        loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._serve, args=[loop], name="votesack-calls", daemon=True)
        thread.start()
        return loop, thread, os.getpid()

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        with closing(loop):
            loop.run_forever()
            loop.run_until_complete(self._wind_down())

    async def _wind_down(self) -> None:
        if self._finish:
            await self._finish()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._close_clients()


async def close_all(callers: Iterable[Caller]) -> None:
    await asyncio.gather(*(caller.close() for caller in set(callers)), return_exceptions=True)
