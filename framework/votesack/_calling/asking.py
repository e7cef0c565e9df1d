"""One answer for a recording: from the cache, or else by a call that is kept there at once."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from votesack._calling.cache import Cache
from votesack._calling.member import Cost, Member
from votesack._calling.spending import OverCapError, Spending
from votesack._calling.throttle import Throttle
from votesack._data.answer import Answer
from votesack._interfaces.connector import CallError, Reply, Request
from votesack._plugin.errors import VotesackError

# Few enough for a provider's lowest tier of rate limits.
_USUAL_CONCURRENCY = 8
_USUAL_RETRIES = 4
# Limits by the minute are worth waiting out, and those by the day are not.
_PATIENCE_SECONDS = 600
# After so many failed attempts in a row, a member that has never answered is given up. Any other gets one row
# at a time, until the failures have gone on for longer than a server's restart takes.
_FAILURES_IN_A_ROW, _OUTAGE_SECONDS = 10, 120
# When a run must stop, calls that are paid for already get this long to come in.
_SECONDS_OF_GRACE = 5

_log = logging.getLogger("votesack")


class Call(NamedTuple):
    member: Member
    request: Request
    key: str


class Outcome(NamedTuple):
    reply: Reply
    answer: Answer
    cost: Cost


class _GivenUpError(Exception):
    """The attempt was not made."""


@dataclass
class Health:
    failed_calls: int = 0
    first_cause: str = ""
    has_answered: bool = False
    failures_in_a_row: int = 0
    failing_since: float = 0.0

    def note_failed_attempt(self) -> None:
        if not self.failures_in_a_row:
            self.failing_since = time.monotonic()
        self.failures_in_a_row += 1

    @property
    def is_down(self) -> bool:
        return self.failures_in_a_row >= (_FAILURES_IN_A_ROW if self.has_answered else 1)

    @property
    def should_be_given_up(self) -> bool:
        has_lasted = time.monotonic() - self.failing_since > _OUTAGE_SECONDS
        return self.failures_in_a_row >= _FAILURES_IN_A_ROW and (has_lasted or not self.has_answered)


class Asker:
    """
    Attributes:
        calls: The replies that this run has fetched.
        capacity: The most calls that can be under way at once.
        given_up: A sentence, once a member has failed so often that no more calls are made.
        met_cap: Whether a call was left out to keep the cap.
    """

    def __init__(self, members: Sequence[Member], cache: Cache, spending: Spending, *, whole: bool) -> None:
        """`members` include the judge. `whole` is as in `Member.answer`."""
        self._cache = cache
        self._spending = spending
        self._whole = whole
        self._under_way: dict[str, asyncio.Event] = {}
        # Members whose cost is their time would slow each other down, so they take turns.
        one_at_a_time = asyncio.Semaphore(1)
        self._throttles = {
            member: Throttle(
                one_at_a_time if _takes_turns(member) else asyncio.Semaphore(_concurrency(member)),
                _USUAL_RETRIES if member.connector.retries is None else member.connector.retries,
                _PATIENCE_SECONDS,
            )
            for member in members
        }
        self.capacity = sum(map(_concurrency, members))
        self.health = {member: Health() for member in members}
        self.calls = 0
        self.given_up: str | None = None
        self.met_cap = False
        self._fatal: VotesackError | None = None
        self._deadline: asyncio.Timeout | None = None

    @asynccontextmanager
    async def until_a_fatal_error(self) -> AsyncIterator[None]:
        """All asking goes within it. After such an error no call starts, and it is raised at the end."""
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as self._deadline:
                yield
        if self._fatal:
            raise self._fatal

    def cached(self, call: Call) -> Outcome | None:
        """A reply that holds no usable answer is a failed call, and so is tried again."""
        if reply := self._cache.get(call.key):
            with suppress(CallError):
                return self._outcome(call, reply)
        return None

    async def ask(self, call: Call) -> Outcome | None:
        """None if the call failed, or was not made. Rows that make the same call share it."""
        while twin := self._under_way.get(call.key):
            await twin.wait()
        if outcome := self.cached(call):
            return outcome
        self._under_way[call.key] = asyncio.Event()
        try:
            return await self._fetch(call)
        finally:
            self._under_way.pop(call.key).set()

    async def _fetch(self, call: Call) -> Outcome | None:
        member = call.member
        try:
            reply = await self._throttles[member].call(partial(self._attempt, call))
            outcome = self._outcome(call, reply)
        except OverCapError:
            self.met_cap = True
        except _GivenUpError:
            pass
        except CallError as error:
            self._note_failure(member, error)
        except VotesackError as error:
            self._stop(member, error)
        else:
            self.health[member].failures_in_a_row = 0
            return outcome
        return None

    async def _attempt(self, call: Call) -> Reply:
        async def kept() -> Reply:
            reply = await call.member.attempt(call.request)
            self._cache.put(call.key, reply)
            self.calls += 1
            return reply

        if self.given_up:
            raise _GivenUpError
        try:
            return await self._spending.paying(call.member, call.request, kept)
        except CallError:
            self.health[call.member].note_failed_attempt()
            raise

    def _outcome(self, call: Call, reply: Reply) -> Outcome:
        member = call.member
        try:
            answer = member.answer(call.request, reply, whole=self._whole)
        except CallError:
            self.health[member].note_failed_attempt()
            raise
        self.health[member].has_answered = True
        self._spending.learn(member, cost := member.cost(reply))
        return Outcome(reply, answer, cost)

    def _note_failure(self, member: Member, error: CallError) -> None:
        health = self.health[member]
        if error.maybe_fatal and not health.has_answered:
            self._stop(member, error)
            return
        health.failed_calls += 1
        if not health.first_cause:
            health.first_cause = str(error)
            _log.warning("A call to %s failed: %s", member.title, error)
        if self.given_up:
            return
        if (pause := error.retry_after or 0) > _PATIENCE_SECONDS:
            self.given_up = f"The run stopped early, since {member.title} asks for a pause of {pause:,.0f} s."
        elif health.should_be_given_up:
            self.given_up = f"The run stopped early, since calls to {member.title} kept failing: {error}"

    def _stop(self, member: Member, error: VotesackError) -> None:
        if self._fatal is None and self._deadline:
            self.given_up = f"stopped at a call to {member.title}: {error}"
            self._fatal = VotesackError(self.given_up)
            self._deadline.reschedule(asyncio.get_running_loop().time() + _SECONDS_OF_GRACE)


def _takes_turns(member: Member) -> bool:
    return member.goes_by_time and member.connector.concurrency is None


def _concurrency(member: Member) -> int:
    may_overlap = member.client.overlaps and not _takes_turns(member)
    return member.connector.concurrency or (_USUAL_CONCURRENCY if may_overlap else 1)
