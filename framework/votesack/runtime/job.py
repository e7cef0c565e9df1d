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
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

from votesack.data.call import Call, CallError, Request
from votesack.data.samples import titles_of
from votesack.errors import VotesackError, quoted
from votesack.io.outputs import writing
from votesack.runtime.cache import Spending, open_cache
from votesack.runtime.caller import RECORDING, BackgroundLoop, Caller, all_of, close_all
from votesack.runtime.check import Check
from votesack.runtime.member import Member, ModelsConfig
from votesack.runtime.rows import Row, chat_in
from votesack.runtime.tables import Asked, Dataset, Spool, mixed_units

# Rows under way for each call that can be: the spare ones keep the slots full while a row waits for its last.
_ROWS_PER_SLOT = 2
# After so many failed attempts in a row, a member that has never answered is given up. Any other gets one row
# at a time, until the failures have gone on for longer than a server's restart takes.
_FAILURES_IN_A_ROW, _OUTAGE_SECONDS = 10, 120
# When a run must stop, calls that are paid for already get this long to come in.
_SECONDS_OF_GRACE = 5
# These failures say nothing about the prompt.
_UNRELATED_TO_THE_PROMPT = ("rate limit", "unreachable")
# The prompt is blamed for these if the member answers others. Any other failure must happen in two runs.
_OF_THE_PROMPT = ("rejected", "timeout", "error")
# Cached rows never wait, so a worker yields this often to let calls and Ctrl-C through.
_SECONDS_BETWEEN_YIELDS = 0.005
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
        forecast = "" if self.forecast is None else f"; about {amount(self.forecast, self.is_timed)} in all"
        stage = f" ({self.stage})" if self.stage else ""
        return f"{self.rows_done:,} of {self.rows:,} rows{stage}, {self.bill}{failed}{forecast}"

    @property
    def bill(self) -> str:
        """The calls and what they cost, in words."""
        return f"{_calls(self.calls)} for {cost_text(self.spent, self)}"


@dataclass(slots=True)
class Turn:
    """The work on one row. Once its first call may start, `reserved` is the money set aside for it."""

    number: int
    row: Row
    reserved: float | None = None


Work: TypeAlias = Callable[[Turn], Awaitable[None]]
Show: TypeAlias = Callable[[RecordingProgress], None]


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
    def should_be_given_up(self) -> bool:
        has_lasted = time.perf_counter() - self.failing_since > _OUTAGE_SECONDS
        return self.failures_in_a_row >= _FAILURES_IN_A_ROW and (has_lasted or not self.has_answered)


class BatchJob(ExitStack):
    """The members' callers, which share a cache and a cap, and stop if one keeps failing.

    `members` has each member at each of its samples, and any judge. `whole` is as for a `Caller`.
    The folder is locked until the job's `with` block ends.
    """

    def __init__(
        self,
        folder: Path,
        dataset: Dataset,
        members: Sequence[Member],
        check: Check,
        cap: float | None,
        *,
        whole: bool,
    ) -> None:
        super().__init__()
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        origins = list(dict.fromkeys(member.origin for member in members))
        self.folder = folder
        self.dataset = dataset
        self.members = members
        self.check = check
        self.cache = cache = self.enter_context(open_cache(folder))
        self.spending = Spending(cap, origins)
        turns = asyncio.Semaphore(1)
        self.callers = {
            member: Caller(
                member, RECORDING, whole, None if member.is_judge else check, cache, self.spending, turns
            )
            for member in origins
        }
        self.health = {member: Health() for member in origins}
        self._loop = self.enter_context(closing(BackgroundLoop(partial(close_all, self.callers.values()))))
        self._show_progress: Callable[[], None] = lambda: None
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

    def spool(self) -> Spool:
        """One that ends with the job. It is in the folder, as the usual temporary one may be in memory."""
        return self.enter_context(closing(Spool(self.folder)))

    def progress(self, rows_done: int) -> RecordingProgress:
        return RecordingProgress(
            rows=len(self.dataset),
            rows_done=rows_done,
            calls=self.spending.replies,
            failed_calls=sum(health.failed_calls for health in self.health.values()),
            spent=self.spending.spent,
            maybe_spent=self.spending.maybe_spent,
            is_timed=not self.spending.in_money,
        )

    @contextmanager
    def reporting(self, progress: Callable[[], RecordingProgress], show: Show | None) -> Iterator[None]:
        """Show the progress of the work. If that ends with an error or Ctrl-C, say how far it had come."""
        if show:
            self._show_progress = lambda: show(progress())
        try:
            yield
        except KeyboardInterrupt:
            _log.warning("Interrupted at %s. %s", progress(), _HOW_TO_GO_ON)
            raise
        except VotesackError as error:
            if self.spending.replies:
                raise VotesackError(f"{error}\nThat was at {progress()}. {_HOW_TO_GO_ON}") from None
            raise
        self._show_progress()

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

    def run(self, numbers: Iterable[int], work: Work) -> None:
        """Work on these rows, many at once. A fatal error stops new calls, and is raised at the end."""
        self._loop.run(partial(self._run, numbers, work), self._show_progress)

    async def _run(self, numbers: Iterable[int], work: Work) -> None:
        waiting = iter(numbers)
        # These rows may not need the member that was down.
        self._down.clear()

        async def worker() -> None:
            since = time.monotonic()
            for number in waiting:
                await work(turn := Turn(number, self.dataset[number]))
                if turn.reserved is not None:
                    self._end_row(turn.reserved)
                if time.monotonic() - since > _SECONDS_BETWEEN_YIELDS:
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

    async def may_start(self, turn: Turn, requests: Iterable[tuple[Member, Request]]) -> bool:
        """Wait until the row may start, with room under the cap for these requests. False if it never may."""
        if turn.reserved is None:
            is_free = (
                self.spending.cap is None and self._under_way < self._window() and not self.spending.stopped
            )
            turn.reserved = 0.0 if is_free else await self._reserve(list(requests))
            self._under_way += turn.reserved is not None
        return turn.reserved is not None

    async def _reserve(self, requests: list[tuple[Member, Request]]) -> float | None:
        spending = self.spending
        async with self._next_in_line:
            while self._needed_for_a_row is None and not spending.stopped:
                if self._under_way < self._window():
                    most = sum(spending.max_cost(member.origin, request) for member, request in requests)
                    if spending.reserve(most):
                        return most
                    if not self._under_way:
                        self._needed_for_a_row = most
                        break
                self._row_ended.clear()
                await self._row_ended.wait()
        return None

    def _end_row(self, reserved: float) -> None:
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
        if call.error or not call.reply:
            return False
        health.has_answered = True
        if call.attempts:
            health.failures_in_a_row = 0
            health.is_quick = (call.seconds or 0) < _QUICK_SECONDS
            if health.unsettled:
                self._settle(health, has_answered_since=True)
            self._down.discard(member)
        return True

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
        if health.failures_in_a_row >= (_FAILURES_IN_A_ROW if health.has_answered else 1):
            self._down.add(member)
        if error.kind not in _UNRELATED_TO_THE_PROMPT:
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
        """Cache the member's latest failures, as lasting if the prompts are to blame and not an outage."""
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


def with_samples(config: ModelsConfig, folder: Path) -> list[Member]:
    """The config's members, each at each of its samples."""
    return [
        origin.at_sample(title, place)
        for origin in (Member(name, config, folder) for name in config.members)
        for place, title in enumerate(titles_of(origin.name, origin.connector.samples))
    ]


def check_of(config: ModelsConfig, folder: Path) -> Check:
    """The config's check. It warns at its first failure, since a bug in it would blank every answer."""
    turns = itertools.count()
    return Check(
        config, folder, lambda error: None if next(turns) else _log.warning("The check failed: %s", error)
    )


def check_prices(members: Sequence[Member], max_spend: float | None) -> None:
    """Raise unless all the costs are in one unit, and the cap can be kept."""
    if max_spend is not None and not (isinstance(max_spend, Real) and 0 <= max_spend < math.inf):
        raise VotesackError(f"max_spend: should be 0 or more, not {quoted(max_spend)}")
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


def amount(value: float, is_timed: bool = False) -> str:
    return (f"{value:,.0f}" if value >= 1000 else f"{value:.4g}") + " s" * is_timed


def cost_text(cost: float, progress: RecordingProgress) -> str:
    """The cost in words, with what the run may also be charged."""
    more = f" and perhaps {amount(progress.maybe_spent, progress.is_timed)} more"
    return amount(cost, progress.is_timed) + (more if progress.maybe_spent else "")
