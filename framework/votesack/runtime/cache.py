"""Every reply that was paid for, by a digest of all that shaped its call. It is also the folder's lock."""

import asyncio
import json
import logging
import math
import random
import sqlite3
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from votesack.data.answer import Answer
from votesack.data.call import Tokens
from votesack.errors import VotesackError, printable
from votesack.io.files import refuse_newer
from votesack.io.outputs import CACHE, make_private, writing
from votesack.plugin.connector import CallError, Reply, Request
from votesack.runtime.member import Cost, Member
from votesack.runtime.throttle import Throttle

_FORMAT = 1

_log = logging.getLogger("votesack")


class Cache:
    def __init__(self, database: sqlite3.Connection, path: Path) -> None:
        self._database = database
        self._path = path

    def get(self, key: str) -> Reply | None:
        """A damaged entry counts as none."""
        with _worded(self._path):
            found = self._database.execute("SELECT reply FROM replies WHERE key = ?", [key]).fetchone()
        with suppress(zlib.error, ValueError, TypeError):
            content, tokens, cost, seconds, problem = json.loads(zlib.decompress(found[0]))
            return Reply(content, tokens and Tokens(*tokens), cost, seconds, problem)
        return None

    def put(self, key: str, reply: Reply) -> None:
        """When this returns, the reply outlives the process."""
        text = json.dumps([reply.content, reply.tokens, reply.cost, reply.seconds, reply.problem])
        # Log probabilities are wordy, and shrink well even at the quickest level.
        packed = zlib.compress(text.encode(), level=1)
        with _worded(self._path):
            self._database.execute("INSERT OR REPLACE INTO replies VALUES (?, ?)", [key, packed])


@contextmanager
def open_cache(folder: Path) -> Iterator[Cache]:
    """Waits while another run has the folder, so that no call is paid for twice."""
    path = folder / CACHE
    with writing(path):
        # SQLite gives its write-ahead log the same mode.
        make_private(path)
    with _worded(path):
        if (database := _locked(path)) is None:
            _log.info("Another run is recording into %s; waiting for it to end.", folder)
        while database is None:
            # Two runs that start together may block each other, until one is quicker.
            time.sleep(random.Random().uniform(0.05, 0.25))
            database = _locked(path)
    with closing(database):
        with _worded(path):
            (version,) = database.execute("PRAGMA user_version").fetchone()
            refuse_newer({"format_version": version}, _FORMAT, path)
            database.execute("CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, reply BLOB NOT NULL)")
            database.execute(f"PRAGMA user_version = {_FORMAT}")
        yield Cache(database, path)


def _locked(path: Path) -> sqlite3.Connection | None:
    """The lock ends with the process, however that ends. Under it, the write-ahead log works on any disk."""
    database = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
    try:
        database.executescript(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            "BEGIN EXCLUSIVE; COMMIT;"
        )
    except sqlite3.Error as error:
        database.close()
        if error.sqlite_errorname.startswith("SQLITE_BUSY"):
            return None
        raise
    return database


@contextmanager
def _worded(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise VotesackError(f"{printable(str(path))}: cannot use the cache of calls: {error}") from None


# MERGED What a recording has spent, and its cap.
#
# Before a row starts, the most that its calls can cost is reserved, so that a row that is begun can be
# completed. Before each attempt, the cap is checked again, since retries and a judge's long input add to that.

# Ten calls at 0.01 fit a cap of 0.1, although their floats add up to a little more.
_ROUNDING = 1 + 1e-9
# If so many replies count no tokens before any does, the server never will.
_MOST_UNCOUNTED = 5


class OverCapError(Exception):
    """The attempt was not made."""


class Spending:
    """
    Attributes:
        in_money: Whether anybody has a price. The measured time then counts for nothing here.
        maybe_spent: The most that calls of unknown cost may have cost, such as those that timed out.
        unbounded: The members with a call that no cap has room for, since it could cost any amount.
    """

    def __init__(self, cap: float | None, members: Iterable[Member]) -> None:
        self.cap = cap
        self.in_money = any(member.has_price for member in members)
        self.maybe_spent = 0.0
        self.unbounded: set[Member] = set()
        self._money = 0.0
        self._seconds = 0.0
        self._reserved = 0.0
        self._in_flight = 0.0
        self._highest_cost: dict[Member, float] = defaultdict(float)
        self._uncounted: Counter[Member] = Counter()

    @property
    def spent(self) -> float:
        return self._money if self.in_money else self._seconds

    def max_cost(self, member: Member, request: Request) -> float:
        """Without a cap, a call that has no bound counts as the member's most expensive so far."""
        if math.isinf(bound := member.cost_bound(request)):
            if not self.cap:
                return self._highest_cost[member]
            self.unbounded.add(member)
        return max(bound, self._highest_cost[member])

    def reserve(self, amount: float) -> bool:
        """False if it does not fit under the cap."""
        if fits := self._fits(self._reserved + amount):
            self._reserved += amount
        return fits

    def release(self, amount: float) -> None:
        self._reserved -= amount

    def learn(self, member: Member, cost: Cost) -> None:
        """From any reply, fresh or cached."""
        if not cost.is_time:
            self.in_money = True
        counts_here = not (cost.is_time and self.in_money)
        if cost.amount is not None and counts_here:
            self._highest_cost[member] = max(self._highest_cost[member], cost.amount)

    async def paying(
        self, member: Member, request: Request, attempt: Callable[[], Awaitable[Reply]]
    ) -> Reply:
        max_cost = self.max_cost(member, request)
        if not self._fits(self._in_flight + max_cost):
            raise OverCapError
        self._in_flight += max_cost
        try:
            reply = await attempt()
        except CallError as error:
            if error.maybe_billed:
                self.maybe_spent += max_cost
            raise
        finally:
            self._in_flight -= max_cost
        self._charge(member, member.cost(reply), max_cost)
        return reply

    def _charge(self, member: Member, cost: Cost, max_cost: float) -> None:
        self.learn(member, cost)
        if cost.amount is None:
            self.maybe_spent += max_cost
            self._refuse_a_server_that_does_not_count(member)
        elif cost.is_time:
            self._seconds += cost.amount
        else:
            self._money += cost.amount
            if self.cap is not None and cost.amount > max_cost * _ROUNDING:
                raise VotesackError(
                    f"it cost {cost.amount:.4g}, where its price allows for {max_cost:.4g} at most, so "
                    "`max_spend` cannot be kept; give it a `cost` that none of its calls passes"
                )

    def _refuse_a_server_that_does_not_count(self, member: Member) -> None:
        if self._highest_cost[member]:
            return
        self._uncounted[member] += 1
        if self._uncounted[member] >= _MOST_UNCOUNTED:
            raise VotesackError("it is priced by the token, but its replies count none; give it a `cost`")

    def _fits(self, amount: float) -> bool:
        if self.cap is None:
            return True
        return self.cap > 0 and self.spent + self.maybe_spent + amount <= self.cap * _ROUNDING


# MERGED One answer for a recording: from the cache, or else by a call that is kept there at once.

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
# These say nothing about the prompt.
_OF_THE_MOMENT = ("rate limit", "unreachable")
# These come of the prompt, if the member answers others. Any other failure must happen in two runs.
_OF_THE_PROMPT = ("rejected", "timeout", "error")
_FAILED, _FAILED_ONCE = "failed", "failed once"


class Call(NamedTuple):
    member: Member
    request: Request
    key: str
    other_keys: Sequence[str] = ()
    """A reply that is cached under one of these is paid for, and stands."""

    @classmethod
    def of(cls, member: Member, request: Request, key: str, *other_keys: str) -> "Call":
        return cls(
            member, request, key + member.dependencies, [key] * bool(member.dependencies) + [*other_keys]
        )

    @property
    def failure_key(self) -> str:
        """Where the cache remembers that it failed."""
        return f"{self.key}-failed"


class Outcome(NamedTuple):
    reply: Reply
    answer: Answer
    cost: Cost
    failure: str | None = None
    """The cause, if this is the blank of a call that always fails."""


class _GivenUpError(Exception):
    """The attempt was not made."""


@dataclass
class Health:
    failed_calls: int = 0
    first_cause: str = ""
    has_answered: bool = False
    failures_in_a_row: int = 0
    failing_since: float = 0.0
    unsettled: list[tuple[Call, CallError]] = field(default_factory=list)
    """The calls that have failed since its last answer. Either their prompts are to blame, or an outage."""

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
        for health in self.health.values():
            if health.has_answered and not self.given_up:
                self._settle(health, has_answered_since=False)

    def cached(self, call: Call) -> Outcome | None:
        """A reply that holds no usable answer is a failed call, and so is tried again."""
        if reply := next(filter(None, map(self._cache.get, [call.key, *call.other_keys])), None):
            with suppress(CallError):
                return self._outcome(call, reply)
        return None

    def lasting_failure(self, call: Call) -> Outcome | None:
        """The member's blank, if the call will fail in serving too. Leaving its row out would flatter it."""
        failure = self._cache.get(call.failure_key)
        if failure is None or failure.problem == _FAILED_ONCE:
            return None
        return Outcome(failure, Answer(), Cost(None), failure.content)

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
            self._note_failure(call, error)
        except VotesackError as error:
            self._stop(member, error)
        else:
            self.health[member].failures_in_a_row = 0
            self._settle(self.health[member], has_answered_since=True)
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
        except CallError as error:
            if not self._is_expected(call, error):
                self.health[call.member].note_failed_attempt()
            raise

    def _is_expected(self, call: Call, error: CallError) -> bool:
        """Whether the failure is no sign of an outage: the prompt is too long, or has failed before."""
        return error.code == "context_length_exceeded" or self._cache.get(call.failure_key) is not None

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

    def _settle(self, health: Health, *, has_answered_since: bool) -> None:
        """Remembers the member's latest failures. Many in a row may be an outage, which makes no blanks."""
        failures, health.unsettled = health.unsettled, []
        are_many = sum(not self._is_expected(*failure) for failure in failures) >= _FAILURES_IN_A_ROW
        for call, error in failures:
            is_its_own = (error.rejected and has_answered_since) or (
                error.kind in _OF_THE_PROMPT and not are_many
            )
            if is_its_own or self._is_expected(call, error):
                self._cache.put(call.failure_key, Reply(str(error), problem=_FAILED))
                # There is nothing to try again.
                health.failed_calls -= error.rejected
            elif error.kind in _OF_THE_PROMPT or not are_many:
                self._cache.put(call.failure_key, Reply(str(error), problem=_FAILED_ONCE))

    def _note_failure(self, call: Call, error: CallError) -> None:
        member, health = call.member, self.health[call.member]
        if error.fatal or (error.maybe_fatal and not health.has_answered):
            self._stop(member, error)
            return
        health.failed_calls += 1
        if error.kind not in _OF_THE_MOMENT:
            health.unsettled.append((call, error.with_traceback(None)))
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
