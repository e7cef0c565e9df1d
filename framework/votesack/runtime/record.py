"""`record`: ask each member about each row, and write a pool."""

import logging
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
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
from votesack.runtime.job import (
    BatchJob,
    RecordingProgress,
    Show,
    Turn,
    check_of,
    check_prices,
    with_samples,
)
from votesack.runtime.judge import Grader
from votesack.runtime.member import Member, ModelsConfig, read_models
from votesack.runtime.rows import ID, TRUTH, Row, Truths
from votesack.runtime.tables import Asked, Data, Dataset, Results, Spool, needed_columns, refuse_clashes

_Verdicts: TypeAlias = dict[Call, list[Any]]
"""By a member's call: what the judge said of its answer, each time that it was asked."""
_Recall: TypeAlias = Callable[[Member, Call], Awaitable[bool]]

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
    show: Show | None,
) -> Iterator["Recording"]:
    """Check all that can be checked, record, and write the tables. The folder is locked until the end."""
    config, config_folder = read_models(source, overrides)
    config.refuse_unknown("answered_by", answered_by)
    folder = PoolFolder(Path(out), is_recording=True)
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
        check_prices(callees, max_spend)
        logged = next((member for member in members if member.origin.name == answered_by), None)
        if logged:
            _refuse_unusable_log(logged, dataset)
        if judge is None:
            _warn_of_a_misnamed_truth(dataset, config.labels)
        whole = bool(judge) or check.matching.extracts
        with BatchJob(Path(out), dataset, callees, check, max_spend, whole=whole) as job:
            run = Recording(folder, job, Results(dataset, members, judge, check, job.spool()), logged)
            run.run(show)
            run.notes += _notes_on(config, judge, job)
            yield run


@dataclass
class Recording:
    """One run through the rows. Unlike a pool, it holds no answers. `logged` gave the data's responses."""

    folder: PoolFolder
    job: BatchJob
    results: Results
    logged: Member | None
    notes: list[str] = field(default_factory=list)
    # By number: the rows on which a call failed, and those that were never begun.
    _incomplete: set[int] = field(default_factory=set)
    _not_begun: list[int] = field(default_factory=list)

    @property
    def progress(self) -> RecordingProgress:
        return self.job.progress(self.results.rows.count + len(self._incomplete))

    @property
    def stand_in(self) -> dict[str, Any]:
        """The option with which the pool is read, if it lacks truths."""
        if self.results.is_scored or not self.results.without_truth:
            return {}
        return {"reference": self.logged.origin.name} if self.logged else {"infer_truth": True}

    def run(self, show: Show | None) -> None:
        """Ask about every row, and write the tables."""
        job, results = self.job, self.results
        order = job.dataset.shuffled().tolist()
        with job.reporting(lambda: self.progress, show):
            if any(member.has_price for member in results.members) and job.spending.cap != 0:
                job.run(order[:1], self._check_units)
            job.run(order, self._record)
            job.run([*self._incomplete, *self._not_begun], self._complete_with_blanks)
        faults = list(self._faults())
        if not results.rows.count:
            raise VotesackError("\n".join(["no row is complete, so no tables were written.", *faults]))
        results.write(self.folder)
        for fault in faults:
            _log.warning("%s", fault)
        self.notes = [*faults, *results.notes(), *self._notes_on_the_log()]

    def _faults(self) -> Iterator[str]:
        """Sentences on the calls that failed, and on why rows are missing."""
        dataset, complete = self.job.dataset, self.results.rows.count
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

    def _notes_on_the_log(self) -> Iterator[str]:
        if logged := self.logged:
            yield f"The data holds {self.job.dataset.responses:,} replies of {logged.title}, at no charge."
            if len(models := self.job.dataset.responders - {""}) > 1:
                yield f"Those name several models, which all count as that member: {listed(sorted(models))}."

    async def _check_units(self, turn: Turn) -> None:
        """Ask the members without a price first, since only a reply tells whether they state their cost."""
        for member, call in self.job.calls(turn.row, self.results.members):
            if not (member.has_price or member.sample) and await self.job.ask(member, call):
                self.results.check_unit(member, call)

    async def _record(self, turn: Turn) -> None:
        asked, verdicts = await self._calls(turn)
        if missing := await self._missing(turn.row, asked, verdicts, self.job.recall):
            if not await self.job.may_start(turn, ((member, call.request) for member, call in missing)):
                self._not_begun.append(turn.number)
                return
            failed: list[Call] = []
            await self.job.together(asked, partial(self._fill, turn.row, verdicts, failed))
            if failed:
                self._incomplete.add(turn.number)
                return
        self.results.add(turn.number, turn.row, asked, verdicts)
        self.results.warn_of_useless_calls()

    async def _calls(self, turn: Turn) -> tuple[list[Asked], _Verdicts]:
        """The row's calls, of which only a logged one is filled in."""
        asked = self.job.calls(turn.row, self.results.members)
        if (logged := self.logged) and (response := self.job.dataset.response(turn.number)):
            call = dict(asked)[logged]
            try:
                await self.job.callers[logged.origin].read(call, logged.logged_reply(call.request, response))
            except CallError:
                # The log holds a failure, so the member is asked.
                call.reply = None
        return asked, {call: [] for _, call in asked} if self.results.judge else {}

    def _judgings(self, row: Row, member: Member, call: Call, verdicts: _Verdicts) -> Iterator[Asked]:
        """The judge's calls about an answer. Fill each in before drawing the next, to note its verdict."""
        # To bound its cost, an answer that is still to come counts as empty text.
        answer = call.answer.label if call.reply or call.error else ""
        judge = self.results.judge
        while judge and (judging := judge.next_call(row, member, answer, verdicts[call])):
            yield judge, judging
            verdicts[call].append(judging.answer.label)

    async def _missing(
        self, row: Row, asked: list[Asked], verdicts: _Verdicts, recall: _Recall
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
        """Make a member's call, unless it is cached, and then the judge's calls about its answer."""
        if not (call.reply or await self.job.ask(member, call)):
            failed.append(call)
            return
        self.results.check_unit(member, call)
        for judge, judging in self._judgings(row, member, call, verdicts) if verdicts else ():
            if not await self.job.ask(judge, judging):
                failed.append(judging)
                return

    async def _complete_with_blanks(self, turn: Turn) -> None:
        """Keep the row if its failed calls will fail in serving too: dropping it would flatter a member.

        Those calls are blanks. Only at the end is it known which failures the prompts were to blame for.
        """

        async def recall(member: Member, call: Call) -> bool:
            return await self.job.recall(member, call) or self.job.cache.recall_failure(call)

        asked, verdicts = await self._calls(turn)
        missing = await self._missing(turn.row, asked, verdicts, recall)
        # The row is kept if all that is missing are reminders to the judge.
        judged = [(member, call) for member, call in asked if verdicts.get(call)]
        if len(missing) == sum(any(self._judgings(turn.row, *one, verdicts)) for one in judged):
            self._incomplete.discard(turn.number)
            self.results.add(turn.number, turn.row, asked, verdicts)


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


def _notes_on(config: ModelsConfig, judge: Member | None, job: BatchJob) -> Iterator[str]:
    if judge and judge.connector.chats and job.spending.in_money and not judge.has_price:
        yield "The judge has no price, so the spend leaves its calls out."
    if not any(connector.chats for connector in config.members.values()):
        for key in sorted(config.model_fields_set & {"system", "template"}):
            yield f"The config's `{key}` is not used: a function gets the row itself."
