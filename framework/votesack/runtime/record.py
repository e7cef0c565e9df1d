"""`record`: ask each member about each row, and write a pool.

A `Recording` decides which rows start, and hands the complete ones to its tables. Its `BatchJob` makes the
calls, with the cache and the cap, and tells a prompt's own failures from an outage.
"""

import asyncio
import itertools
import logging
import math
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

from votesack.data.call import Call, CallError
from votesack.data.pool import Pool
from votesack.data.samples import titles_of
from votesack.data.text import as_text, loose_form
from votesack.errors import VotesackError, listed, quoted
from votesack.io.files import ConfigSource
from votesack.io.outputs import PoolFolder, writing
from votesack.io.pool import read_pool
from votesack.io.table import TableSource
from votesack.runtime.cache import Cache, Spending, open_cache
from votesack.runtime.caller import RECORDING, BackgroundLoop, Caller, all_of
from votesack.runtime.check import Check
from votesack.runtime.judge import Grader
from votesack.runtime.member import JUDGED, Member, ModelsConfig, read_models
from votesack.runtime.rows import ID, PROMPT, TRUTH, Row, Template, Truths
from votesack.runtime.tables import Dataset, Results, Spool, mixed_units, refuse_clashes, write_rows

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
_HOW_TO_GO_ON = (
    "The answers are kept: a later run goes on from there, and `max_spend=0` writes the complete rows."
)

_log = logging.getLogger("votesack")


@dataclass(frozen=True)
class RecordingProgress:
    """How far `record` has come. As text, it is one line.

    Attributes:
        rows_done: Those that are complete, or on which a call failed.
        calls: The replies that this run has fetched; cached ones do not count.
        failed_calls: Those that failed after all their retries.
        spent: By this run, in the prices' unit; or in seconds, if `is_timed`.
        maybe_spent: What else it may be charged, for calls that timed out or came without a count of tokens.
    """

    rows: int
    rows_done: int
    calls: int
    failed_calls: int
    spent: float
    maybe_spent: float
    is_timed: bool

    def __str__(self) -> str:
        failed = f", {self.failed_calls:,} failed" if self.failed_calls else ""
        return f"{self.rows_done:,} of {self.rows:,} rows, {self.bill}{failed}"

    @property
    def bill(self) -> str:
        """The calls and what they cost, in words."""
        unit = " s" if self.is_timed else ""
        more = f" and perhaps {_amount(self.maybe_spent)}{unit} more" if self.maybe_spent else ""
        return f"{_calls(self.calls)} for {_amount(self.spent)}{unit}{more}"


def record(
    config: ConfigSource,
    data: TableSource | list[dict[str, Any]],
    out: str | os.PathLike[str],
    *,
    max_spend: float | None = None,
    overrides: Iterable[str] = (),
    progress: Callable[[RecordingProgress], None] | None = None,
) -> Pool:
    """Ask each member about each row, and write members.csv and votes.csv. Only what is new is paid for.

    A call that failed is tried again next time. Until then its row is left out or, if the prompt was to
    blame, the member's answer is blank. The pool's `notes` say so.

    Args:
        config: How each member is called. It may name code to run.
        data: A table with `prompt` or conversations, and perhaps `id`, `truth` and other columns, which the
            votes carry. It may be a list of rows.
        out: A folder for the two tables, and for the cache of calls.
        max_spend: The most that this run may spend, in the prices' unit. With 0, only the cache is used.
        overrides: Changes to the config, such as "members.small.concurrency=32".
        progress: Called several times a second.
    """
    table = _columns_of(data) if isinstance(data, list) else data
    with recording(config, table, out, max_spend, overrides, progress) as done:
        lacks_truths = bool(done.results.without_truth) and not done.results.is_scored
        pool = read_pool(done.folder.members, done.folder.votes, infer_truth=lacks_truths)
        notes = (*done.notes, *pool.table_notes)
        return replace(pool, table_notes=notes, carried_inputs=done.results.inputs())


def _columns_of(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    if not (rows and all(isinstance(row, Mapping) for row in rows)):
        raise VotesackError('data: a list should hold a mapping for each row, such as {"prompt": "Hello"}')
    titles = dict.fromkeys(title for row in rows for title in row)
    return {title: [row.get(title) for row in rows] for title in titles}


@contextmanager
def recording(
    source: ConfigSource,
    data: TableSource,
    out: str | os.PathLike[str],
    max_spend: float | None,
    overrides: Iterable[str],
    show: Callable[[RecordingProgress], None] | None,
) -> Iterator["Recording"]:
    """Check all that can be checked, record, and write the tables. The folder is locked until the end."""
    if max_spend is not None and not (isinstance(max_spend, Real) and 0 <= max_spend < math.inf):
        raise VotesackError(f"max_spend: should be 0 or more, not {quoted(max_spend)}")
    config, config_folder = read_models(source, overrides)
    path, folder = Path(out), PoolFolder(Path(out), is_recording=True)
    if isinstance(data, str | os.PathLike) and folder.holds(Path(data)):
        raise VotesackError(f"out: the pool would overwrite its own data, {quoted(str(data))}")
    folder.check()
    with TemporaryFile() as rows:
        truths = Truths(None) if config.judge else Truths(config.labels, config.match)
        dataset = Dataset(data, Spool(rows), _needed_columns(config), truths)
        titles = {name: titles_of(name, connector.samples) for name, connector in config.members.items()}
        everyone = list(dict.fromkeys(itertools.chain(titles, *titles.values())))
        refuse_clashes(everyone, dataset.titles, dataset.source, is_scored=bool(config.judge))
        origins = [Member(name, config, config_folder) for name in config.members]
        members = [
            origin.at_sample(title, place)
            for origin in origins
            for place, title in enumerate(titles[origin.name])
        ]
        check = Check(config, config_folder, _first_failure_of_a_check())
        judge = Grader(config, config_folder, has_truth=TRUTH in dataset.titles) if config.judge else None
        _refuse_unknown_prices(origins, judge, max_spend)
        if judge is None:
            _warn_of_a_misnamed_truth(dataset, config.labels)
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
        # Beside the pool, since the usual temporary folder may be held in memory.
        with open_cache(path) as cache, TemporaryFile(dir=path) as answers, TemporaryFile(dir=path) as votes:
            job = BatchJob(
                [*origins, judge] if judge else origins,
                check,
                cache,
                max_spend,
                whole=bool(judge) or check.matching.extracts,
            )
            results = Results(dataset, members, judge, check, Spool(answers))
            run = Recording(folder, job, results)
            run.run(show or (lambda _: None))
            faults = list(run.faults())
            if not results.rows.count:
                raise VotesackError("\n".join(["no row is complete, so no tables were written.", *faults]))
            write_rows(votes, results.votes_rows())
            folder.write(results.members_table(), votes)
            for fault in faults:
                _log.warning("%s", fault)
            run.notes = [*faults, *results.notes(), *_notes_on(config, judge, job.spending)]
            yield run


class _Cell(NamedTuple):
    """One member on one row, with what the judge said of its answer each time that it was asked."""

    member: Member
    call: Call
    verdicts: list[Any]


class Recording:
    """One run through the rows, with a window of them under way. Unlike a pool, it holds no answers."""

    def __init__(self, folder: PoolFolder, job: "BatchJob", results: Results) -> None:
        self.folder = folder
        self.job = job
        self.results = results
        self.dataset = results.dataset
        self.notes: list[str] = []
        self._under_way = 0
        self._rows_called = 0
        self._row_ended = asyncio.Event()
        # By number: the rows that were begun in vain, and those that were never begun.
        self._incomplete: set[int] = set()
        self._not_begun: list[int] = []
        # What the row that did not fit under the cap could have cost.
        self._needed_for_a_row: float | None = None

    @property
    def progress(self) -> RecordingProgress:
        spending = self.job.spending
        return RecordingProgress(
            rows=len(self.dataset),
            rows_done=self.results.rows.count + len(self._incomplete),
            calls=spending.replies,
            failed_calls=sum(health.failed_calls for health in self.job.health.values()),
            spent=spending.spent,
            maybe_spent=spending.maybe_spent,
            is_timed=not spending.in_money,
        )

    def run(self, show: Callable[[RecordingProgress], None]) -> None:
        try:
            with closing(BackgroundLoop(self.job.callers.values())) as loop:
                loop.run(self._all_rows, tick=lambda: show(self.progress))
        except KeyboardInterrupt:
            _log.warning("Interrupted at %s. %s", self.progress, _HOW_TO_GO_ON)
            raise
        except VotesackError as error:
            if self.progress.calls:
                raise VotesackError(f"{error}\nThat was at {self.progress}. {_HOW_TO_GO_ON}") from None
            raise
        show(self.progress)

    def faults(self) -> Iterator[str]:
        """Sentences on the calls that failed, and on why rows are missing."""
        dataset, spending, complete = self.dataset, self.job.spending, self.results.rows.count
        for member, health in self.job.health.items():
            if count := health.failed_calls:
                yield f"{_calls(count)} to {member.title} failed; the first: {health.first_cause}"
        if spending.stopped:
            yield spending.stopped
        elif self._incomplete and self.progress.failed_calls:
            numbers = sorted(self._incomplete)
            names = [as_text(dataset[number].get(ID)) or str(number + 1) for number in numbers]
            yield f"The incomplete rows, by {'id' if ID in dataset.titles else 'number'}: {listed(names)}."
        if complete < len(dataset):
            yield from _on_the_cap(spending, self._needed_for_a_row)
        if 0 < complete < len(dataset):
            yield (
                f"The tables hold the {complete:,} complete rows of {len(dataset):,}. Run it again for the "
                "rest: only the missing calls are made."
            )

    async def _all_rows(self) -> None:
        order = self.dataset.shuffled().tolist()
        try:
            async with self.job.until_a_fatal_error(), asyncio.TaskGroup() as tasks:
                await self._check_units(self.dataset[order[0]])
                for number in order:
                    await self._start(number, tasks)
        except ExceptionGroup as group:
            raise _first_of(group) from None
        await self._complete_with_blanks()

    async def _check_units(self, row: Row) -> None:
        """Ask the members without a price first, since only a reply tells whether they state their cost."""
        if any(member.has_price for member in self.results.tallies) and self.job.spending.cap != 0:
            for member, call, _ in self._cells(row):
                if not (member.has_price or member.sample) and await self.job.ask(member, call):
                    self.results.check_unit(member, call)

    async def _start(self, number: int, tasks: asyncio.TaskGroup) -> None:
        row = self.dataset[number]
        cells = self._cells(row)
        if not (missing := await self._missing(row, cells, self.job.recall)):
            self.results.add(number, row, cells)
        elif (reserved := await self._room_for(missing)) is not None:
            self._under_way += 1
            tasks.create_task(self._complete(number, row, cells, reserved))
        else:
            self._not_begun.append(number)
        # A long stretch of cached rows must not hold up the calls, or Ctrl-C.
        await asyncio.sleep(0)

    def _cells(self, row: Row) -> list[_Cell]:
        """A cell for each member. Those that make the very same call are samples, each with its own key."""
        cells, seen = [], Counter[str]()
        for member in self.results.members:
            request = member.request(row)
            seen[key := member.key(request)] += 1
            cells.append(_Cell(member, member.cached_call(request, f"{key}-{seen[key]}"), []))
        return cells

    def _judgings(self, row: Row, cell: _Cell) -> Iterator[tuple[Member, Call]]:
        """The judge's calls about a cell. Fill each in before drawing the next, which notes its verdict."""
        # To bound its cost, an answer that is still to come counts as empty text.
        answer = cell.call.answer.label if cell.call.reply or cell.call.error else ""
        judge = self.results.judge
        while judge and (call := judge.next_call(row, cell.member, answer, cell.verdicts)):
            yield judge, call
            cell.verdicts.append(call.answer.label)

    async def _missing(
        self, row: Row, cells: Sequence[_Cell], recall: Callable[[Member, Call], Awaitable[bool]]
    ) -> list[tuple[Member, Call]]:
        """Fill in what is known, and return the calls that come next."""
        missing = []
        for cell in cells:
            if not (is_known := await recall(cell.member, cell.call)):
                missing.append((cell.member, cell.call))
            for judge, call in self._judgings(row, cell):
                if not (is_known and await recall(judge, call)):
                    missing.append((judge, call))
                    break
        return missing

    async def _room_for(self, calls: Sequence[tuple[Member, Call]]) -> float | None:
        """Wait until the row may start. Returns what is reserved for it, or None if no more rows start."""
        spending = self.job.spending
        while self._needed_for_a_row is None and not spending.stopped:
            if self._under_way < self._window():
                amount = sum(spending.max_cost(member.origin, call.request) for member, call in calls)
                if spending.reserve(amount):
                    return amount
                if not self._under_way:
                    self._needed_for_a_row = amount
                    break
            self._row_ended.clear()
            await self._row_ended.wait()
        return None

    def _window(self) -> int:
        """How many rows may be under way.

        The first row goes alone, so that a wrong key costs one call. So do all while a member is down.
        Under a cap, no more rows are under way than have ended, since each of those tells what calls cost.
        """
        if not self._rows_called or any(health.is_down for health in self.job.health.values()):
            return 1
        widest = _ROWS_PER_SLOT * sum(caller.concurrency or 0 for caller in self.job.callers.values())
        return widest if self.job.spending.cap is None else min(widest, self._rows_called)

    async def _complete(self, number: int, row: Row, cells: Sequence[_Cell], reserved: float) -> None:
        by_call = {cell.call: cell for cell in cells}
        filled: list[bool] = []

        async def fill(call: Call) -> None:
            filled.append(await self._fill(row, by_call[call]))

        new: dict[Caller, list[Call]] = {}
        for member, call, _ in (cell for cell in cells if cell.call.reply is None):
            new.setdefault(self.job.callers[member.origin], []).append(call)
        # An answer that is cached may still have to be judged.
        cached = [fill(call) for call in by_call if call.reply]
        await all_of([*cached, *(caller.together(calls, fill) for caller, calls in new.items())])
        if all(filled):
            self.results.add(number, row, cells)
        else:
            self._incomplete.add(number)
        self.job.spending.release(reserved)
        self._under_way -= 1
        self._rows_called += 1
        self._row_ended.set()

    async def _fill(self, row: Row, cell: _Cell) -> bool:
        if not (cell.call.reply or await self.job.ask(cell.member, cell.call)):
            return False
        self.results.check_unit(cell.member, cell.call)
        for judge, call in self._judgings(row, cell):
            if not await self.job.ask(judge, call):
                return False
        return True

    async def _complete_with_blanks(self) -> None:
        """Keep the rows whose failed calls will fail in serving too: dropping them would flatter a member.

        Those calls are blanks. Only at the end is it known which failures were the prompts' own.
        """

        async def recall(member: Member, call: Call) -> bool:
            return await self.job.recall(member, call) or self.job.cache.recall_failure(call)

        for number in [*self._incomplete, *self._not_begun]:
            cells = self._cells(row := self.dataset[number])
            missing = await self._missing(row, cells, recall)
            # A reminder to the judge is worth a try, but not a row.
            reminders = [cell for cell in cells if cell.verdicts and any(self._judgings(row, cell))]
            if len(missing) == len(reminders):
                self._incomplete.discard(number)
                self.results.add(number, row, cells)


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
    """Calls for which nobody is waiting. They share a cache and a cap, and stop if a member keeps failing."""

    def __init__(
        self, members: Sequence[Member], check: Check, cache: Cache, cap: float | None, *, whole: bool
    ) -> None:
        """`members` are as the config names them, with the judge. `whole` is as for a `Caller`."""
        self.cache = cache
        self.spending = Spending(cap, members)
        turns = asyncio.Semaphore(1)
        self.callers = {
            member: Caller(
                member, RECORDING, whole, None if member.is_judge else check, cache, self.spending, turns
            )
            for member in members
        }
        self.health = {member: Health() for member in members}
        self._fatal: VotesackError | None = None

    @asynccontextmanager
    async def until_a_fatal_error(self) -> AsyncIterator[None]:
        """All asking goes within this. After such an error no call starts, and it is raised at the end."""
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as self._deadline:
                yield
        if self._fatal:
            raise self._fatal
        for health in self.health.values():
            if health.has_answered and not self.spending.stopped:
                self._settle(health, has_answered_since=False)

    async def recall(self, member: Member, call: Call) -> bool:
        """Fill the call in from the cache, and say whether it was there."""
        is_cached = await self.callers[member.origin].recall(call)
        self.health[member.origin].has_answered |= is_cached
        return is_cached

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


def _first_failure_of_a_check() -> Callable[[CallError], None]:
    """Warns at once, since a check with a bug would blank every answer. The notes count the rest."""
    turns = itertools.count()
    return lambda error: None if next(turns) else _log.warning("The check failed: %s", error)


def _needed_columns(config: ModelsConfig) -> list[str]:
    """The templates' columns. Functions take `prompt` if the usual template, which a judge sees, does."""
    usual = Template(config.template).columns
    needed = [PROMPT] if PROMPT in usual else []
    has_model_as_judge = config.judge and config.judge.chats
    for connector in config.members.values():
        if connector.chats or has_model_as_judge:
            needed += Template(connector.template).columns if connector.template else usual
    if config.judge and config.judge.template:
        needed += [name for name in Template(config.judge.template).columns if name not in (JUDGED, PROMPT)]
    return list({name.casefold(): name for name in needed}.values())


def _warn_of_a_misnamed_truth(dataset: Dataset, labels: Sequence[str] | None) -> None:
    """Warn of a column that looks like the truth, since members can see every column but `truth`."""
    if labels and TRUTH not in dataset.titles:
        forms = set(map(loose_form, labels))
        for title, value in dataset[0].items():
            if title != ID and loose_form(as_text(value)) in forms:
                _log.warning("There is no column 'truth'. If %s holds the truth, rename it.", quoted(title))


def _refuse_unknown_prices(members: Sequence[Member], judge: Member | None, max_spend: float | None) -> None:
    priced = [member for member in members if member.has_price]
    for member in (*members, judge):
        if member is None or member.has_price:
            continue
        if priced and member.connector.chats and not member.is_judge:
            raise mixed_units(priced=priced[0], timed=member)
        if max_spend and (member.connector.chats or not member.is_judge):
            by_token = "`input_per_million` and `output_per_million`, or " if member.connector.chats else ""
            raise VotesackError(
                f"max_spend: {member.title} has no price, so its calls have no bound; give it {by_token}a "
                "`cost`, which may be 0, or a `cost_per_second`"
            )


def _notes_on(config: ModelsConfig, judge: Member | None, spending: Spending) -> Iterator[str]:
    if judge and judge.connector.chats and spending.in_money and not judge.has_price:
        yield "The judge has no price, so the spend leaves its calls out."
    if not any(connector.chats for connector in config.members.values()):
        for key in sorted(config.model_fields_set & {"system", "template"}):
            yield f"The config's `{key}` is not used: a function gets the row itself."


def _on_the_cap(spending: Spending, needed_for_a_row: float | None) -> Iterator[str]:
    for member in spending.unbounded:
        yield (
            f"`max_spend` has no room for a call to {member.title}, which could cost any amount. Give it "
            "`max_tokens` in its `params` or, for images and files, a `cost` that none of its calls passes."
        )
    if not spending.cap:
        if needed_for_a_row is not None:
            yield "With `max_spend=0`, only cached answers are used."
    elif needed_for_a_row is not None and not spending.unbounded:
        used = _amount(spending.spent + spending.maybe_spent)
        yield (
            f"The run stopped at `max_spend`: it has used {used} of {_amount(spending.cap)}, and another "
            f"row could cost {_amount(needed_for_a_row)}."
        )
    elif spending.met_cap:
        yield "Some calls were left out to keep `max_spend`."


def _calls(count: int) -> str:
    return "1 call" if count == 1 else f"{count:,} calls"


def _amount(amount: float) -> str:
    return f"{amount:,.0f}" if amount >= 1000 else f"{amount:.4g}"


def _first_of(error: BaseException) -> BaseException:
    return _first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
