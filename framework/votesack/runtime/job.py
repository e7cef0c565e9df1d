"""A batch job: calls about the rows of a file, for which nobody is waiting. `record` and `label` run on it.

It decides which rows start, makes their calls with the cache and the cap, and tells a prompt's own failures
from an outage.
"""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

from votesack.data.call import Call, CallError, Request
from votesack.data.samples import titles_of
from votesack.errors import VotesackError, quoted
from votesack.io.outputs import writing
from votesack.runtime.cache import Cache, Spending, open_cache
from votesack.runtime.caller import RECORDING, BackgroundLoop, Caller, all_of, close_all
from votesack.runtime.check import Check
from votesack.runtime.member import Member, ModelsConfig
from votesack.runtime.rows import Row, chat_in
from votesack.runtime.tables import mixed_units

Asked: TypeAlias = tuple[Member, Call]

# Rows under way for each call that can be: the spare ones keep the slots full while a row waits for its last.
_ROWS_PER_SLOT = 2
# After so many failed attempts in a row, a member that has never answered is given up. Any other gets one row
# at a time, until the failures have gone on for longer than a server's restart takes.
_FAILURES_IN_A_ROW, _OUTAGE_SECONDS = 10, 120
# When a run must stop, calls that are paid for already get this long to come in.
_SECONDS_OF_GRACE = 5
# These failures say nothing about the prompt.
_OF_THE_MOMENT = ("rate limit", "unreachable")
# These come of the prompt, if the member answers others. Any other failure must happen in two runs.
_OF_THE_PROMPT = ("rejected", "timeout", "error")
# Rows that wait for nothing, as cached ones do, must not hold up the calls, or Ctrl-C, for longer.
_SECONDS_WITHOUT_A_TURN = 0.005
# A call this quick takes less time than running it beside others would.
_QUICK_SECONDS = 1e-4
_HOW_TO_GO_ON = (
    "The answers are kept: a later run goes on from there, and `max_spend=0` writes the complete rows."
)

_log = logging.getLogger("votesack")


@dataclass(frozen=True)
class RecordingProgress:
    """How far `record` or `label` has come. As text, it is one line.

    Attributes:
        rows_done: Those that are complete, or on which a call failed.
        calls: The replies that this run has fetched; cached ones do not count.
        failed_calls: Those that failed after all their retries.
        spent: By this run, in the prices' unit; or in seconds, if `is_timed`.
        forecast: In `label`, once it can be told: the whole file's bill, with what earlier runs paid.
        stage: In `label` with a `reference`, what it is doing.
        maybe_spent: What else it may be charged, for calls that timed out or came without a count of tokens.
    """

    rows: int
    rows_done: int
    calls: int
    failed_calls: int
    spent: float
    maybe_spent: float
    is_timed: bool
    forecast: float | None = None
    stage: str = ""

    def __str__(self) -> str:
        failed = f", {self.failed_calls:,} failed" if self.failed_calls else ""
        unit = " s" if self.is_timed else ""
        forecast = "" if self.forecast is None else f"; about {amount(self.forecast)}{unit} in all"
        stage = f" ({self.stage})" if self.stage else ""
        return f"{self.rows_done:,} of {self.rows:,} rows{stage}, {self.bill}{failed}{forecast}"

    @property
    def bill(self) -> str:
        """The calls and what they cost, in words."""
        unit = " s" if self.is_timed else ""
        more = f" and perhaps {amount(self.maybe_spent)}{unit} more" if self.maybe_spent else ""
        return f"{_calls(self.calls)} for {amount(self.spent)}{unit}{more}"


@dataclass
class Health:
    """How one member's calls have gone in a batch job.

    Attributes:
        failures_in_a_row: Attempts, without those that were to be expected.
        unsettled: The calls that have failed since its last answer. Their prompts are to blame, or an outage.
    """

    failed_calls: int = 0
    first_cause: str = ""
    has_answered: bool = False
    is_quick: bool = False
    failures_in_a_row: int = 0
    failing_since: float = 0.0
    unsettled: list[tuple[Call, CallError]] = field(default_factory=list)

    @property
    def is_down(self) -> bool:
        return self.failures_in_a_row >= (_FAILURES_IN_A_ROW if self.has_answered else 1)

    @property
    def should_be_given_up(self) -> bool:
        has_lasted = time.perf_counter() - self.failing_since > _OUTAGE_SECONDS
        return self.failures_in_a_row >= _FAILURES_IN_A_ROW and (has_lasted or not self.has_answered)


class BatchJob:
    """The members' callers, which share a cache and a cap, and stop if one keeps failing."""

    def __init__(
        self, members: Sequence[Member], check: Check, cache: Cache, cap: float | None, *, whole: bool
    ) -> None:
        """`members` has each at each of its samples, and any judge. `whole` is as for a `Caller`."""
        origins = list(dict.fromkeys(member.origin for member in members))
        self.check = check
        self.cache = cache
        self.spending = Spending(cap, origins)
        turns = asyncio.Semaphore(1)
        self.callers = {
            member: Caller(
                member, RECORDING, whole, None if member.is_judge else check, cache, self.spending, turns
            )
            for member in origins
        }
        self.health = {member: Health() for member in origins}
        self.loop = BackgroundLoop(partial(close_all, self.callers.values()))
        # By member: the earlier ones that may make the very same call.
        self._twins = {
            member: [other for other in members[:place] if other.client.model == member.client.model]
            for place, member in enumerate(members)
        }
        self._widest = _ROWS_PER_SLOT * sum(caller.concurrency or 0 for caller in self.callers.values())
        self._under_way = 0
        self._rows_called = 0
        self._down: set[Member] = set()
        self._next_in_line = asyncio.Lock()
        self._row_ended = asyncio.Event()
        # What the row that did not fit under the cap could have cost.
        self._needed_for_a_row: float | None = None
        self._fatal: VotesackError | None = None

    @property
    def has_ended_early(self) -> bool:
        """Whether a call was left out, for the cap or for an outage."""
        return bool(self.spending.stopped or self.spending.met_cap or self._needed_for_a_row is not None)

    def progress(self, rows: int, rows_done: int) -> RecordingProgress:
        spending = self.spending
        return RecordingProgress(
            rows=rows,
            rows_done=rows_done,
            calls=spending.replies,
            failed_calls=sum(health.failed_calls for health in self.health.values()),
            spent=spending.spent,
            maybe_spent=spending.maybe_spent,
            is_timed=not spending.in_money,
        )

    @contextmanager
    def reporting(self, progress: Callable[[], RecordingProgress]) -> Iterator[None]:
        """If the work ends with an error or Ctrl-C, say how far it had come."""
        try:
            yield
        except KeyboardInterrupt:
            _log.warning("Interrupted at %s. %s", progress(), _HOW_TO_GO_ON)
            raise
        except VotesackError as error:
            if self.spending.replies:
                raise VotesackError(f"{error}\nThat was at {progress()}. {_HOW_TO_GO_ON}") from None
            raise

    def faults(self) -> Iterator[str]:
        """Sentences on the calls that failed, and on an outage."""
        for member, health in self.health.items():
            if count := health.failed_calls:
                yield f"{_calls(count)} to {member.title} failed; the first: {health.first_cause}"
        if self.spending.stopped:
            yield self.spending.stopped

    def notes_on_the_cap(self) -> Iterator[str]:
        spending, needed = self.spending, self._needed_for_a_row
        for member in spending.unbounded:
            yield (
                f"`max_spend` has no room for a call to {member.title}, which could cost any amount. Give it "
                "`max_tokens` in its `params` or, for images and files, a `cost` that none of its calls "
                "passes."
            )
        if not spending.cap:
            if needed is not None:
                yield "With `max_spend=0`, only cached answers are used."
        elif needed is not None and not spending.unbounded:
            used = amount(spending.spent + spending.maybe_spent)
            yield (
                f"The run stopped at `max_spend`: it has used {used} of {amount(spending.cap)}, and another "
                f"row could cost {amount(needed)}."
            )
        elif spending.met_cap:
            yield "Some calls were left out to keep `max_spend`."

    async def each(self, numbers: Iterable[int], work: Callable[[int], Awaitable[None]]) -> None:
        """Work on the rows, many at once. All asking goes within this.

        After a fatal error no call starts, and it is raised at the end.
        """
        waiting = iter(numbers)
        # These rows may not need the member that was down.
        self._down.clear()

        async def worker() -> None:
            since = time.monotonic()
            for number in waiting:
                await work(number)
                if time.monotonic() - since > _SECONDS_WITHOUT_A_TURN:
                    await asyncio.sleep(0)
                    since = time.monotonic()

        with suppress(TimeoutError):
            async with asyncio.timeout(None) as self._deadline:
                await all_of(worker() for _ in range(self._widest))
        if self._fatal:
            raise self._fatal
        for health in self.health.values():
            if health.has_answered and not self.spending.stopped:
                self._settle(health, has_answered_since=False)

    def calls(self, row: Row, members: Iterable[Member]) -> list[Asked]:
        """A call for each. Members that make the very same call are samples, each with its own key."""
        chat, asked = chat_in(row), []
        keys: dict[Member, str] = {}
        for member in members:
            request = member.request(row, chat)
            key = keys[member] = member.key(request)
            sample = 1
            for twin in self._twins[member]:
                if twin not in keys:
                    keys[twin] = twin.key(twin.request(row, chat))
                sample += keys[twin] == key
            asked.append((member, member.cached_call(request, f"{key}-{sample}")))
        return asked

    async def start_row(self, requests: Iterable[tuple[Member, Request]]) -> float | None:
        """Wait until a row may start. Returns what is reserved for it, or None if no more rows start."""
        spending, most = self.spending, 0.0
        if spending.cap is None and self._under_way < self._window() and not spending.stopped:
            self._under_way += 1
            return most
        requests = list(requests)
        async with self._next_in_line:
            while self._needed_for_a_row is None and not spending.stopped:
                if self._under_way < self._window():
                    most = sum(spending.max_cost(member.origin, request) for member, request in requests)
                    if spending.reserve(most):
                        self._under_way += 1
                        return most
                    if not self._under_way:
                        self._needed_for_a_row = most
                        break
                self._row_ended.clear()
                await self._row_ended.wait()
        return None

    def end_row(self, reserved: float) -> None:
        self.spending.release(reserved)
        self._under_way -= 1
        self._rows_called += 1
        self._row_ended.set()

    def _window(self) -> int:
        """How many rows may be under way.

        The first row goes alone, so that a wrong key costs one call. So do all while a member is down.
        Under a cap, no more rows are under way than have ended, since each of those tells what calls cost.
        """
        if not self._rows_called or self._down:
            return 1
        return self._widest if self.spending.cap is None else min(self._widest, self._rows_called)

    async def recall(self, member: Member, call: Call) -> bool:
        """Fill the call in from the cache, and say whether it was there."""
        if is_cached := await self.callers[member.origin].recall(call):
            self.health[member.origin].has_answered = True
        return is_cached

    async def together(self, asked: Sequence[Asked], fill: Callable[[Member, Call], Awaitable[Any]]) -> None:
        """`fill` one row's calls side by side, with a member's new samples as one call if it takes that."""
        if len(asked) == 1 or all(self.health[member.origin].is_quick for member, _ in asked):
            for member, call in asked:
                await fill(member, call)
            return
        members = {call: member for member, call in asked}
        new: dict[Caller, list[Call]] = {}
        for member, call in asked:
            if call.reply is None:
                new.setdefault(self.callers[member.origin], []).append(call)
        cached = [fill(member, call) for member, call in asked if call.reply]
        batches = (
            caller.together(own, lambda call: fill(members[call], call)) for caller, own in new.items()
        )
        await all_of([*cached, *batches])

    async def ask(self, member: Member, call: Call) -> bool:
        """Make the call, and say whether it was answered."""
        health = self.health[member := member.origin]
        try:
            await self.callers[member].make(call)
        except VotesackError as error:
            self._stop(member, error)
            return False
        if call.error:
            self._note_failure(member, call, call.error)
        elif call.reply:
            health.has_answered = True
            if call.attempts:
                health.failures_in_a_row = 0
                health.is_quick = (call.seconds or 0) < _QUICK_SECONDS
                self._down.discard(member)
                if health.unsettled:
                    self._settle(health, has_answered_since=True)
            return True
        return False

    def _note_failure(self, member: Member, call: Call, error: CallError) -> None:
        health = self.health[member]
        if error.fatal or (error.maybe_fatal and not health.has_answered):
            self._stop(member, error)
            return
        health.failed_calls += 1
        if not health.failures_in_a_row:
            health.failing_since = time.perf_counter() - (call.seconds or 0)
        if not self._is_expected(call, error):
            health.failures_in_a_row += call.attempts
        if health.is_down:
            self._down.add(member)
        if error.kind not in _OF_THE_MOMENT:
            health.unsettled.append((call, error))
        if not health.first_cause:
            health.first_cause = str(error)
            _log.warning("A call to %s failed: %s", member.title, error)
        if (pause := error.retry_after or 0) > RECORDING.longest_wait:
            self._give_up(f"{member.title} asks for a pause of {pause:,.0f} s.")
        elif health.should_be_given_up:
            self._give_up(f"calls to {member.title} kept failing: {error}")

    def _is_expected(self, call: Call, error: CallError) -> bool:
        """Whether the failure is no sign of an outage: the prompt is too long, or has failed before."""
        return error.code == "context_length_exceeded" or self.cache.has_failed(call)

    def _settle(self, health: Health, *, has_answered_since: bool) -> None:
        """Cache the member's latest failures. Many in a row may be an outage, which makes no blanks."""
        are_many = sum(not self._is_expected(*failure) for failure in health.unsettled) >= _FAILURES_IN_A_ROW
        for call, error in health.unsettled:
            is_the_prompts = error.kind in _OF_THE_PROMPT and not are_many
            if is_the_prompts or (error.rejected and has_answered_since) or self._is_expected(call, error):
                self.cache.put_failure(call, is_lasting=True)
                # After a rejection, there is nothing to try again.
                health.failed_calls -= error.rejected
            elif error.kind in _OF_THE_PROMPT or not are_many:
                self.cache.put_failure(call, is_lasting=False)
        health.unsettled.clear()

    def _give_up(self, cause: str) -> None:
        self.spending.stopped = self.spending.stopped or f"The run stopped early, since {cause}"

    def _stop(self, member: Member, error: VotesackError) -> None:
        if self._fatal is None:
            self.spending.stopped = f"stopped at a call to {member.title}: {error}"
            self._fatal = VotesackError(self.spending.stopped)
            self._deadline.reschedule(asyncio.get_running_loop().time() + _SECONDS_OF_GRACE)


@contextmanager
def open_job(
    folder: Path, members: Sequence[Member], check: Check, cap: float | None, *, whole: bool
) -> Iterator[BatchJob]:
    """The job, with the folder locked until the end."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with open_cache(folder) as cache:
        job = BatchJob(members, check, cache, cap, whole=whole)
        with closing(job.loop):
            yield job


def with_samples(config: ModelsConfig, folder: Path) -> list[Member]:
    """The config's members, each at each of its samples."""
    return [
        origin.at_sample(title, place)
        for origin in (Member(name, config, folder) for name in config.members)
        for place, title in enumerate(titles_of(origin.name, origin.connector.samples))
    ]


def check_of(config: ModelsConfig, folder: Path) -> Check:
    """It warns at its first failure, since a check with a bug would blank every answer."""
    turns = itertools.count()
    return Check(
        config, folder, lambda error: None if next(turns) else _log.warning("The check failed: %s", error)
    )


def refuse_bad_cap(max_spend: float | None) -> None:
    if max_spend is not None and not (isinstance(max_spend, Real) and 0 <= max_spend < math.inf):
        raise VotesackError(f"max_spend: should be 0 or more, not {quoted(max_spend)}")


def refuse_unknown_prices(members: Sequence[Member], max_spend: float | None) -> None:
    priced = [member for member in members if member.has_price and not member.is_judge]
    for member in (member.origin for member in members):
        if member.has_price:
            continue
        if priced and member.connector.chats and not member.is_judge:
            raise mixed_units(priced=priced[0], timed=member)
        if max_spend and (member.connector.chats or not member.is_judge):
            by_token = "`input_per_million` and `output_per_million`, or " if member.connector.chats else ""
            raise VotesackError(
                f"max_spend: {member.title} has no price, so its calls have no bound; give it {by_token}a "
                "`cost`, which may be 0, or a `cost_per_second`"
            )


def _calls(count: int) -> str:
    return "1 call" if count == 1 else f"{count:,} calls"


def amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
