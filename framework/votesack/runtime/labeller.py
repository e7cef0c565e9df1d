"""The calls behind `label`: a `Labeller` labels rows on a batch job, and keeps the labels and their bills.

With a reference, the plan in `selection/labelling.py` says whom to ask about which rows.
"""

import math
from array import array
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from votesack.data.answer import is_refusal
from votesack.data.call import Call, CallError, Reply
from votesack.data.pool import Pool
from votesack.data.text import plain
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, quoted
from votesack.plugin.answer_format import Matching
from votesack.policy.ensemble import Ensemble
from votesack.policy.service import Decision, Service
from votesack.policy.session import FAILED, Session
from votesack.runtime.exchange import inputs_in
from votesack.runtime.job import Asked, BatchJob, RecordingProgress
from votesack.runtime.member import Member
from votesack.runtime.rows import Row, chat_in
from votesack.runtime.tables import Dataset, Results, Spool
from votesack.selection.labelling import Asker, LabellingPlan

ENDED = "The run ended"
"""How a row's problem begins if a later run has work to do on it."""
# The cache's entry for the calls that a plan has gone on without.
_PASSED_OVER = "passed over"
# The forecast is made anew each time that the rows have grown by this factor.
_BETWEEN_FORECASTS = 1.2
# A label is named once the test suggests that this share of its rows has another, on so many rows at least.
_SHARE_LOST, _FEWEST_MISSED = 0.3, 2


class EndedEarlyError(Exception):
    """The cap or an outage has left a call out."""


class RowLabel(NamedTuple):
    """One row's label, with whose it is. `problem` says what went wrong, if anything did."""

    label: Any = None
    member: str | None = None
    confidence: float | None = None
    problem: str = ""


class Bills:
    """What each call cost, whichever run paid. A call that rows share counts once, for the first of them."""

    def __init__(self, rows: int) -> None:
        self._count = rows
        self._keys, self._rows, self._costs = array("q"), array("i"), array("d")

    def add(self, number: int, call: Call, cost: float) -> None:
        self._keys.append(hash(call.keys[0]))
        self._rows.append(number)
        self._costs.append(cost)

    def by_row(self) -> Floats:
        """NaN for a row without a call. Another thread may be adding meanwhile."""
        size = len(self._costs)
        keys, rows, costs = (np.asarray(column[:size]) for column in (self._keys, self._rows, self._costs))
        order = np.lexsort((rows, keys))
        keys = keys[order]
        firsts = np.sort(np.append(order[:1], order[1:][keys[1:] != keys[:-1]]))
        del keys, order
        totals = np.bincount(rows[firsts], costs[firsts], self._count)
        return np.where(np.bincount(rows, minlength=self._count) > 0, totals, np.nan)


@dataclass(slots=True)
class _Turn:
    """One row's work in one step: who may yet be asked, and what is reserved for that once it has started."""

    number: int
    row: Row
    within_reach: Iterable[Member]
    reserved: float | None = None


_Work: TypeAlias = Callable[[_Turn], Awaitable[None]]


class Labeller:
    """Labels a dataset's rows, in steps. A row's later label replaces its earlier one."""

    def __init__(
        self,
        job: BatchJob,
        dataset: Dataset,
        members: Sequence[Member],
        labels: Spool,
        show: Callable[[RecordingProgress], None],
    ) -> None:
        self.job = job
        self.dataset = dataset
        self.members = {member.name: member for member in members}
        self.bills = Bills(len(dataset))
        self._labels = labels
        self._show = show
        self._step_done = 0
        self._forecast: float | None = None
        self._forecast_at = 0

    def __getitem__(self, number: int) -> RowLabel:
        if found := self._labels.get(number):
            return RowLabel(*found)
        return RowLabel(problem=self.dataset.faults.get(number, f"{ENDED} before this row."))

    def costs(self) -> Floats:
        """By row, what its calls cost."""
        return np.nan_to_num(self.bills.by_row())

    def progress(self) -> RecordingProgress:
        done, rows = self._labels.count + len(self.dataset.faults), len(self.dataset)
        if self._labels.count and (done > _BETWEEN_FORECASTS * self._forecast_at or done == rows):
            self._forecast, self._forecast_at = float(self.costs().sum()) * rows / done, done
        return replace(self.job.progress(rows, done), forecast=self._forecast)

    def run(self, ensemble: Ensemble) -> None:
        """Label every row by the ensemble. The order is random, so that the forecast is fair."""
        rows = (number for number in map(int, self.dataset.shuffled()) if number not in self.dataset.faults)
        self._step(rows, partial(self._decide, ensemble.service.quiet), self._members_of(ensemble))

    def _members_of(self, ensemble: Ensemble) -> list[Member]:
        return [self.members[name] for name in ensemble.members]

    def _step(self, numbers: Iterable[int], work: _Work, members: Sequence[Member]) -> None:
        """Do the work on each of the rows. Raises `EndedEarlyError` unless it was done on all."""

        async def take_turn(number: int) -> None:
            turn = _Turn(number, self.dataset[number], members)
            try:
                await work(turn)
                self._step_done += 1
            except EndedEarlyError:
                pass
            finally:
                if turn.reserved is not None:
                    self.job.end_row(turn.reserved)

        self._step_done = 0
        self.job.loop.run(partial(self.job.each, numbers, take_turn), lambda: self._show(self.progress()))
        if self.job.has_ended_early:
            raise EndedEarlyError

    async def _ask(self, turn: _Turn, members: Iterable[Member]) -> list[Asked]:
        """The members' calls about the row, each with a reply or an error."""
        job, row = self.job, turn.row
        asked = job.calls(row, members)
        missing = []
        for member, call in asked:
            if not await self._recall(member, call):
                missing.append((member, call))
        if missing:
            if turn.reserved is None:
                requests = ((member, member.request(row, chat_in(row))) for member in turn.within_reach)
                turn.reserved = await job.start_row(requests)
            if turn.reserved is not None:
                await job.together(missing, job.ask)
        is_whole = True
        for member, call in asked:
            if call.reply:
                cost = job.cache.paid_for(call) if job.spending.in_money else call.seconds
                self._bills_of(member).add(turn.number, call, cost or 0.0)
            is_whole &= bool(call.reply or call.error)
        if not is_whole:
            raise EndedEarlyError
        return asked

    def _recall(self, member: Member, call: Call) -> Awaitable[bool]:
        return self.job.recall(member, call)

    def _bills_of(self, member: Member) -> Bills:
        return self.bills

    async def _decide(self, service: Service, turn: _Turn) -> None:
        """Label the row as `connect` would."""
        try:
            session = Session(service, inputs_in(turn.row, service), forgiving=True)
        except VotesackError as error:
            self._keep(turn.number, RowLabel(problem=str(error)))
            return
        calls = []
        while wanted := session.wanted:
            for member, call in await self._ask(turn, map(self.members.__getitem__, wanted)):
                session.tell(member.name, FAILED if call.error else call.answer)
                calls.append(call)
        self._keep(turn.number, _outcome_of(session.decision, calls))

    def _keep(self, number: int, labelled: RowLabel) -> None:
        self._labels.put(number, tuple(labelled))


class PromisingLabeller(Labeller, Asker):
    """Labels by a plan. Rows that make the same call to the reference are copies, and get one label.

    Attributes:
        pilot: The pilot's answers, once it has begun.
        matching: When a label is what the reference said.
        owed: The rows on which the reference's call failed for a reason that may pass.
    """

    def __init__(
        self,
        job: BatchJob,
        dataset: Dataset,
        members: Sequence[Member],
        labels: Spool,
        show: Callable[[RecordingProgress], None],
        reference: Member,
        distinct: "DistinctRows",
        plan: LabellingPlan,
    ) -> None:
        super().__init__(job, dataset, members, labels, show)
        self.pilot: Results | None = None
        self.matching = job.check.matching
        self._differing: set[int] = set()
        self.owed = 0
        self._reference = reference
        self._distinct = distinct
        self._plan = plan
        self._reference_bills = Bills(len(dataset))
        # By row of the dataset: whether the reference has replied.
        self._is_exact = np.zeros(len(dataset), dtype=bool)
        # The calls that have failed in this step.
        self._failed: list[Call] = []
        self._stage_name, self._stage_rows = "", 0
        passed_over = job.cache.get(_PASSED_OVER)
        # By key, why each of those calls failed.
        self._passed_over: dict[str, str] = passed_over.content if passed_over else {}

    def __getitem__(self, number: int) -> RowLabel:
        labelled = super().__getitem__(first := int(self._distinct.first_copy[number]))
        respelling = None if self._reference.labels else self.matching.respelling
        if self.job.has_ended_early and labelled.label is not None and not self._is_exact[first]:
            labelled = labelled._replace(problem=f"{ENDED} early, so no promise covers this label.")
        if labelled.label is None or respelling is None:
            return labelled
        # A cascade gives each label in one spelling, so the reference's must have that too.
        if label := respelling(labelled.label):
            return labelled._replace(label=label)
        return RowLabel(problem=f"{self._reference.title} gave none of the labels.")

    def costs(self) -> Floats:
        return super().costs() + np.nan_to_num(self._reference_bills.by_row())

    def progress(self) -> RecordingProgress:
        distinct = self._distinct
        done = int(distinct.copies[self._plan.test.is_kept | self._is_exact[distinct.numbers]].sum())
        stage = f"{self._stage_name}: {self._step_done:,} of {self._stage_rows:,}"
        progress = self.job.progress(len(self.dataset), done + len(self.dataset.faults))
        return replace(
            progress, forecast=self._plan.forecast, stage=stage if self._step_done < self._stage_rows else ""
        )

    def label_all(self) -> None:
        """Follow the plan, and then mend. A call that has failed is tried again only in the mending."""
        self._plan.run(self)
        if self.pilot and self._plan.pool is None:
            # Nothing was built on these failures, so the next run may try again.
            failed = {call.keys[0] for call in self._failed}
            self._pass_over({key: cause for key, cause in self._passed_over.items() if key not in failed})
            notes = " ".join(self.pilot.notes_on_members())
            raise VotesackError(f"the reference gave no label in the pilot. {notes}")
        self._passed_over = {}
        self._mend()
        self._plan.forecast = float(self.costs().sum())

    def _mend(self) -> None:
        """Ask the reference about each row that is not kept; and again if its blanks take labels back."""
        numbers, copies, test = self._distinct.numbers, self._distinct.copies, self._plan.test
        is_open = ~self._is_exact[numbers]
        while True:
            rows = np.flatnonzero(is_open & ~test.is_kept)
            self._stage("mending", rows, self._consult, [self._reference])
            is_open[rows] = False
            recall_failure = self.job.cache.recall_failure
            self.owed = sum(not recall_failure(replace(call, error=None)) for call in self._failed)
            blank = [row for row in np.flatnonzero(~test.is_kept) if self[numbers[row]].label is None]
            if self.owed or not self._plan.takes_back(int(copies.sum() - copies[blank].sum())):
                return

    def survey(self, rows: int, members: Sequence[str]) -> Pool | None:
        names = {*members, self._reference.name}
        asked = [member for member in self.members.values() if member.origin.name in names]
        self.close()
        self.pilot = pilot = Results(self.dataset, asked, None, self.job.check, Spool())

        async def record(turn: _Turn) -> None:
            calls = await self._ask(turn, asked)
            pilot.add(turn.number, turn.row, calls, {})
            self._take_as_exact(turn.number, dict(calls)[self._reference])

        self._stage("pilot", np.arange(rows), record, asked)
        # A member without one reply has no cost, and so no place in a pool.
        replying = [origin.name for origin, tally in pilot.tallies.items() if tally.costed]
        if all(self[number].label is None for number in self._distinct.numbers[:rows].tolist()):
            return None
        if len(replying) < len(pilot.tallies):
            return self.survey(rows, replying)
        pool = pilot.pool(self._reference.origin.name)
        # Without a `match` in the config, it may have been recognised.
        self.matching = Matching(pool.reading.match)
        return pool

    def propose(self, ensemble: Ensemble, rows: Ints) -> Floats:
        decide = partial(self._decide, ensemble.service.quiet)
        self._stage("proposing", rows, decide, self._members_of(ensemble))
        confidences = (self[number].confidence for number in self._distinct.numbers[rows])
        return np.fromiter((math.nan if found is None else 1 - found for found in confidences), float)

    def test(self, rows: Ints) -> NDArray[np.bool_]:
        async def compare(turn: _Turn) -> None:
            proposed = self._key_of(turn.number)
            await self._consult(turn)
            if proposed != self._key_of(turn.number):
                self._differing.add(turn.number)

        self._stage("testing", rows, compare, [self._reference])
        return np.isin(self._distinct.numbers[rows], list(self._differing))

    def underrepresented(self) -> Iterator[str]:
        """The labels that the kept rows seem to lack, going by the rows that were sampled among them."""
        sampled = self._distinct.numbers[self._plan.test.is_sampled].tolist()
        caught = Counter(self._key_of(number) for number in sampled if number in self._differing)
        if suspects := {label for label, count in caught.items() if label and count >= _FEWEST_MISSED}:
            given = Counter(label for label in map(self._key_of, self._distinct.numbers) if label in suspects)
            for label in sorted(suspects):
                lost = caught[label] * self._plan.test.is_kept.sum() / len(sampled)
                if lost > _SHARE_LOST * (lost + given[label]):
                    yield label

    def paid(self) -> tuple[Floats, float]:
        others = math.fsum(super().costs())
        return self._reference_bills.by_row()[self._distinct.numbers], others

    def close(self) -> None:
        if self.pilot:
            self.pilot.rows.close()

    def _key_of(self, number: int) -> str:
        return self.matching.label(self[number].label)

    def _stage(self, name: str, rows: Ints, work: _Work, members: Sequence[Member]) -> None:
        """A step on these of the distinct rows."""
        self._stage_name, self._stage_rows, self._failed = name, len(rows), []
        self._step(map(int, self._distinct.numbers[rows]), work, members)
        # A failure that the plan builds on must stand, or a later run would pay for another plan.
        if name != "mending" and self._failed:
            self._pass_over(self._passed_over | {call.keys[0]: str(call.error) for call in self._failed})

    def _pass_over(self, causes: dict[str, str]) -> None:
        if causes != self._passed_over:
            self._passed_over = causes
            self.job.cache.put(_PASSED_OVER, Reply(causes))

    async def _ask(self, turn: _Turn, members: Iterable[Member]) -> list[Asked]:
        asked = await super()._ask(turn, members)
        self._failed += [call for _, call in asked if call.error]
        return asked

    async def _recall(self, member: Member, call: Call) -> bool:
        if call.keys[0] in self._passed_over:
            call.error = CallError(self._passed_over[call.keys[0]], transient=False)
            return True
        return await self.job.recall(member, call)

    def _bills_of(self, member: Member) -> Bills:
        return self._reference_bills if member is self._reference else self.bills

    async def _consult(self, turn: _Turn) -> None:
        ((_, call),) = await self._ask(turn, [self._reference])
        self._take_as_exact(turn.number, call)

    def _take_as_exact(self, number: int, call: Call) -> None:
        self._is_exact[number] = call.error is None
        exact = RowLabel(call.answer.label, call.member, 1.0)
        self._keep(number, RowLabel(problem=problem) if (problem := _problem_of(call)) else exact)


class DistinctRows:
    """A dataset's rows without their copies, in a random order.

    Attributes:
        numbers: Each one's number in the dataset.
        copies: How often the dataset holds it.
        first_copy: By row of the dataset: the number of the row that stands for it.
    """

    def __init__(self, dataset: Dataset, reference: Member, rng: np.random.Generator) -> None:
        def digest(number: int) -> int:
            row = dataset[number]
            return int(reference.key(reference.request(row, chat_in(row)))[:15], 16)

        usable = np.setdiff1d(np.arange(len(dataset)), list(dataset.faults), assume_unique=True)
        digests = np.fromiter(map(digest, usable), np.int64, len(usable))
        # Sorted by digest, so that the file's own order plays no part.
        _, firsts, places, copies = np.unique(
            digests, return_index=True, return_inverse=True, return_counts=True
        )
        order = rng.permutation(len(firsts))
        self.numbers = usable[firsts[order]]
        self.copies = copies[order]
        self.first_copy = np.arange(len(dataset))
        self.first_copy[usable] = usable[firsts[places]]


def _outcome_of(decision: Decision, calls: Sequence[Call]) -> RowLabel:
    has_label = decision.label is not None and not is_refusal(decision.label)
    problems = [*decision.problems, *(_problem_of(call) for call in calls if call.error or not has_label)]
    if has_label:
        confidence = decision.confidence and float(decision.confidence)
        return RowLabel(plain(decision.label), decision.member, confidence, " ".join(problems))
    if decision.deferred:
        problems.append("The ensemble's promise does not cover this row.")
    return RowLabel(problem=" ".join(filter(None, problems)) or "The rule gave no label.")


def _problem_of(call: Call) -> str:
    """A sentence on why the call gave no label; empty if it gave one."""
    name, label = quoted(call.member), call.answer.label
    if call.error:
        return f"The call to {name} failed: {str(call.error).removesuffix('.')}."
    if call.objection:
        return f"The answer of {name} {call.objection}."
    if call.outcome == "refused" or is_refusal(label):
        return f"{name} refused."
    if label is None:
        why = f": its reply was {call.reply.problem}" if call.reply and call.reply.problem else ""
        return f"{name} gave {'none of the labels' if call.request.labels else 'no answer'}{why}."
    return ""
