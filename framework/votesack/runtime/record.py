"""`record`: ask each member about each row, and write a pool."""

import logging
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from votesack.data.call import Call, CallError
from votesack.data.pool import Pool
from votesack.data.text import as_text, loose_form
from votesack.errors import VotesackError, listed, quoted
from votesack.io.files import ConfigSource
from votesack.io.outputs import PoolFolder
from votesack.io.pool import read_pool
from votesack.runtime.cache import Spending
from votesack.runtime.job import (
    Asked,
    BatchJob,
    RecordingProgress,
    check_of,
    open_job,
    refuse_bad_cap,
    refuse_unknown_prices,
    with_samples,
)
from votesack.runtime.judge import Grader
from votesack.runtime.member import Member, ModelsConfig, read_models
from votesack.runtime.rows import ID, TRUTH, Row, Truths
from votesack.runtime.tables import Data, Dataset, Results, Spool, needed_columns, refuse_clashes

_Verdicts: TypeAlias = dict[Call, list[Any]]
"""By a member's call: what the judge said of its answer, each time that it was asked."""

_log = logging.getLogger("votesack")


def record(
    config: ConfigSource,
    data: Data,
    out: str | os.PathLike[str],
    *,
    max_spend: float | None = None,
    answered_by: str | None = None,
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
        answered_by: The member that gave the data's logged responses, or last turns. They are its answers,
            and it is asked only about rows without one. Without truths, it is the pool's `reference`.
        overrides: Changes to the config, such as "members.small.concurrency=32".
        progress: Called several times a second.
    """
    with recording(config, data, out, max_spend, answered_by, overrides, progress) as done:
        pool = read_pool(done.folder.members, done.folder.votes, **done.stand_in)
        notes = (*done.notes, *pool.table_notes)
        return replace(pool, table_notes=notes, carried_inputs=done.results.inputs())


@contextmanager
def recording(
    source: ConfigSource,
    data: Data,
    out: str | os.PathLike[str],
    max_spend: float | None,
    answered_by: str | None,
    overrides: Iterable[str],
    show: Callable[[RecordingProgress], None] | None,
) -> Iterator["Recording"]:
    """Check all that can be checked, record, and write the tables. The folder is locked until the end."""
    refuse_bad_cap(max_spend)
    config, config_folder = read_models(source, overrides)
    config.refuse_unknown("answered_by", answered_by)
    path, folder = Path(out), PoolFolder(Path(out), is_recording=True)
    if isinstance(data, str | os.PathLike) and folder.holds(Path(data)):
        raise VotesackError(f"out: the pool would overwrite its own data, {quoted(str(data))}")
    folder.check()
    with closing(Spool()) as rows:
        truths = Truths(None) if config.judge else Truths(config.labels, config.match)
        dataset = Dataset(data, rows, needed_columns(config), truths, keeps_responses=bool(answered_by))
        refuse_clashes(config, dataset.titles, dataset.source)
        members = with_samples(config, config_folder)
        check = check_of(config, config_folder)
        judge = Grader(config, config_folder, has_truth=TRUTH in dataset.titles) if config.judge else None
        callees = [*members, judge] if judge else members
        refuse_unknown_prices(callees, max_spend)
        logged = next((member for member in members if member.origin.name == answered_by), None)
        if logged:
            _refuse_unusable_log(logged, dataset)
        if judge is None:
            _warn_of_a_misnamed_truth(dataset, config.labels)
        with (
            open_job(path, callees, check, max_spend, whole=bool(judge) or check.matching.extracts) as job,
            # Beside the pool, since the usual temporary folder may be held in memory.
            closing(Spool(path)) as answers,
        ):
            results = Results(dataset, members, judge, check, answers)
            run = Recording(folder, job, results, logged)
            run.run(show or (lambda _: None))
            faults = list(run.faults())
            if not results.rows.count:
                raise VotesackError("\n".join(["no row is complete, so no tables were written.", *faults]))
            results.write(folder)
            for fault in faults:
                _log.warning("%s", fault)
            run.notes = [
                *faults,
                *results.notes(),
                *run.notes_on_the_log(),
                *_notes_on(config, judge, job.spending),
            ]
            yield run


class Recording:
    """One run through the rows. Unlike a pool, it holds no answers. `logged` gave the data's responses."""

    def __init__(self, folder: PoolFolder, job: BatchJob, results: Results, logged: Member | None) -> None:
        self.folder = folder
        self.job = job
        self.results = results
        self.dataset = results.dataset
        self.notes: list[str] = []
        self._logged = logged
        # By number: the rows that were begun in vain, and those that were never begun.
        self._incomplete: set[int] = set()
        self._not_begun: list[int] = []

    @property
    def progress(self) -> RecordingProgress:
        return self.job.progress(len(self.dataset), self.results.rows.count + len(self._incomplete))

    @property
    def stand_in(self) -> dict[str, Any]:
        """The option with which the pool is read, if it lacks truths."""
        if self.results.is_scored or not self.results.without_truth:
            return {}
        return {"reference": self._logged.origin.name} if self._logged else {"infer_truth": True}

    def run(self, show: Callable[[RecordingProgress], None]) -> None:
        with self.job.reporting(lambda: self.progress):
            self.job.loop.run(self._all_rows, tick=lambda: show(self.progress))
        show(self.progress)

    def faults(self) -> Iterator[str]:
        """Sentences on the calls that failed, and on why rows are missing."""
        dataset, complete = self.dataset, self.results.rows.count
        yield from self.job.faults()
        if self._incomplete and self.progress.failed_calls and not self.job.spending.stopped:
            numbers = sorted(self._incomplete)
            names = [as_text(dataset[number].get(ID)) or str(number + 1) for number in numbers]
            yield f"The incomplete rows, by {'id' if ID in dataset.titles else 'number'}: {listed(names)}."
        if complete < len(dataset):
            yield from self.job.notes_on_the_cap()
        if 0 < complete < len(dataset):
            yield (
                f"The tables hold the {complete:,} complete rows of {len(dataset):,}. Run it again for the "
                "rest: only the missing calls are made."
            )

    def notes_on_the_log(self) -> Iterator[str]:
        if logged := self._logged:
            yield f"The data holds {self.dataset.responses:,} replies of {logged.title}, at no charge."
            if len(models := self.dataset.responders - {""}) > 1:
                yield f"Those name several models, which all count as that member: {listed(sorted(models))}."

    async def _all_rows(self) -> None:
        order = self.dataset.shuffled().tolist()
        await self.job.each(order[:1], self._check_units)
        await self.job.each(order, self._record)
        await self._complete_with_blanks()

    async def _check_units(self, number: int) -> None:
        """Ask the members without a price first, since only a reply tells whether they state their cost."""
        if any(member.has_price for member in self.results.tallies) and self.job.spending.cap != 0:
            for member, call in self.job.calls(self.dataset[number], self.results.members):
                if not (member.has_price or member.sample) and await self.job.ask(member, call):
                    self.results.check_unit(member, call)

    async def _record(self, number: int) -> None:
        row, asked, verdicts = await self._begun(number)
        if missing := await self._missing(row, asked, verdicts, self.job.recall):
            reserved = await self.job.start_row((member, call.request) for member, call in missing)
            if reserved is None:
                self._not_begun.append(number)
                return
            failed: list[Call] = []
            # An answer that is cached may still have to be judged.
            await self.job.together(asked, partial(self._fill, row, verdicts, failed))
            self.job.end_row(reserved)
            if failed:
                self._incomplete.add(number)
                return
        self.results.add(number, row, asked, verdicts)
        self.results.warn_of_useless_calls()

    async def _begun(self, number: int) -> tuple[Row, list[Asked], _Verdicts]:
        """The row and its calls, of which only a logged one is filled in."""
        asked = self.job.calls(row := self.dataset[number], self.results.members)
        if (logged := self._logged) and (response := self.dataset.response(number)):
            call = dict(asked)[logged]
            try:
                await self.job.callers[logged.origin].read(call, logged.logged_reply(call.request, response))
            except CallError:
                # The log holds a failure, so the member is asked.
                call.reply = None
        return row, asked, {call: [] for _, call in asked} if self.results.judge else {}

    def _judgings(self, row: Row, member: Member, call: Call, verdicts: _Verdicts) -> Iterator[Asked]:
        """The judge's calls about an answer. Fill each in before drawing the next, to note its verdict."""
        # To bound its cost, an answer that is still to come counts as empty text.
        answer = call.answer.label if call.reply or call.error else ""
        judge = self.results.judge
        while judge and (judging := judge.next_call(row, member, answer, verdicts[call])):
            yield judge, judging
            verdicts[call].append(judging.answer.label)

    async def _missing(
        self,
        row: Row,
        asked: Sequence[Asked],
        verdicts: _Verdicts,
        recall: Callable[[Member, Call], Awaitable[bool]],
    ) -> list[Asked]:
        """Fill in what is known, and return the calls that come next."""
        missing = []
        for member, call in asked:
            if not (is_known := call.reply or await recall(member, call)):
                missing.append((member, call))
            for judging in self._judgings(row, member, call, verdicts) if verdicts else ():
                if not (is_known and await recall(*judging)):
                    missing.append(judging)
                    break
        return missing

    async def _fill(
        self, row: Row, verdicts: _Verdicts, failed: list[Call], member: Member, call: Call
    ) -> None:
        if not (call.reply or await self.job.ask(member, call)):
            failed.append(call)
            return
        self.results.check_unit(member, call)
        for judge, judging in self._judgings(row, member, call, verdicts) if verdicts else ():
            if not await self.job.ask(judge, judging):
                failed.append(judging)
                return

    async def _complete_with_blanks(self) -> None:
        """Keep the rows whose failed calls will fail in serving too: dropping them would flatter a member.

        Those calls are blanks. Only at the end is it known which failures were the prompts' own.
        """

        async def recall(member: Member, call: Call) -> bool:
            return await self.job.recall(member, call) or self.job.cache.recall_failure(call)

        for number in [*self._incomplete, *self._not_begun]:
            row, asked, verdicts = await self._begun(number)
            missing = await self._missing(row, asked, verdicts, recall)
            # A reminder to the judge is worth a try, but not a row.
            judged = [(member, call) for member, call in asked if verdicts.get(call)]
            if len(missing) == sum(any(self._judgings(row, *one, verdicts)) for one in judged):
                self._incomplete.discard(number)
                self.results.add(number, row, asked, verdicts)


def _refuse_unusable_log(member: Member, dataset: Dataset) -> None:
    if not dataset.responses:
        raise VotesackError(
            f"answered_by: no row of {dataset.source} has a `response`, or ends with an assistant's turn"
        )
    if member.goes_by_time:
        raise VotesackError(
            f"answered_by: logged answers are not timed; price {member.title} by the call or by the token"
        )


def _warn_of_a_misnamed_truth(dataset: Dataset, labels: Sequence[str] | None) -> None:
    """Warn of a column that looks like the truth, since members can see every column but `truth`."""
    if labels and TRUTH not in dataset.titles:
        forms = set(map(loose_form, labels))
        for title, value in dataset[0].items():
            if title != ID and loose_form(as_text(value)) in forms:
                _log.warning("There is no column 'truth'. If %s holds the truth, rename it.", quoted(title))


def _notes_on(config: ModelsConfig, judge: Member | None, spending: Spending) -> Iterator[str]:
    if judge and judge.connector.chats and spending.in_money and not judge.has_price:
        yield "The judge has no price, so the spend leaves its calls out."
    if not any(connector.chats for connector in config.members.values()):
        for key in sorted(config.model_fields_set & {"system", "template"}):
            yield f"The config's `{key}` is not used: a function gets the row itself."
