"""The calls behind `label`: a `Labeller` labels rows on a batch job, and keeps the labels and their bills.

A `PromisingLabeller` follows the plan in `selection/labelling.py`, which says whom to ask about which rows.
"""

import math
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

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
from votesack.policy.service import Decision
from votesack.policy.session import FAILED, Session
from votesack.runtime.exchange import inputs_in
from votesack.runtime.job import BatchJob, RecordingProgress, Turn, Work
from votesack.runtime.member import Member
from votesack.runtime.rows import chat_in
from votesack.runtime.tables import Asked, Dataset, Results
from votesack.selection.labelling import Asker, LabellingPlan

_CORRECTING = "correcting labels"
ENDED = "The run ended"
"""How a row's problem begins if a later run has work to do on it."""
# The cache's entry for the failed calls that a plan has skipped.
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


class Labeller:
    """Labels a dataset's rows, in steps. A row's later label replaces its earlier one.

    `reference` is the member that the bill is compared with, so its calls are counted apart.
    """

    def __init__(self, job: BatchJob, reference: Member) -> None:
        self.job = job
        self.reference = reference
        self.dataset = job.dataset
        self._members = {member.name: member for member in job.members}
        self._labels = job.spool()
        self._bills = Bills(len(job.dataset))
        self._reference_bills = Bills(len(job.dataset))
        # By key, the calls that are not tried again, with why each failed.
        self._passed_over: dict[str, str] = {}
        # Of the current step: the members that it may ask, the rows that are done, and the calls that failed.
        self._within_reach: Sequence[Member] = ()
        self._step_done = 0
        self._failed: list[Call] = []
        self._forecast: float | None = None
        self._forecast_at = 0

    def __getitem__(self, number: int) -> RowLabel:
        if found := self._labels.get(number):
            return RowLabel(*found)
        return RowLabel(problem=self.dataset.faults.get(number, f"{ENDED} before this row."))

    def costs(self) -> Floats:
        """By row, what its calls cost."""
        return np.nan_to_num(self._bills.by_row()) + np.nan_to_num(self._reference_bills.by_row())

    def reference_cost(self, recorded: float) -> float | None:
        """About what the reference alone would cost for the file. `recorded` is its mean cost when chosen."""
        bills, price = self._reference_bills.by_row(), self.reference.connector.cost
        if np.isnan(bills).all():
            # A row that cost nothing is a copy of another, or was not sent.
            return price and price * int(np.count_nonzero(self.costs()))
        # Unless all calls cost the same, the rows that it was asked about may be the longest.
        most = math.inf if (bills[bills > 0] == price).all() else recorded
        return min(float(np.nanmean(bills)), most) * (len(self.dataset) - len(self.dataset.faults))

    def progress(self) -> RecordingProgress:
        done, rows = self._labels.count + len(self.dataset.faults), len(self.dataset)
        if self._labels.count and (done > _BETWEEN_FORECASTS * self._forecast_at or done == rows):
            self._forecast, self._forecast_at = float(self.costs().sum()) * rows / done, done
        return replace(self.job.progress(done), forecast=self._forecast)

    def run(self, ensemble: Ensemble) -> None:
        """Label every row by the ensemble. The order is random, so that the forecast is fair."""
        numbers = self.dataset.shuffled()
        self._decide(ensemble, numbers[~np.isin(numbers, list(self.dataset.faults))])

    def _step(self, numbers: Ints, work: Work, members: Sequence[Member]) -> None:
        """Do the work on each of the rows. Raises `EndedEarlyError` unless it was done on all."""

        async def take_turn(turn: Turn) -> None:
            with suppress(EndedEarlyError):
                await work(turn)
                self._step_done += 1

        self._within_reach = members
        self._step_done = 0
        self._failed = []
        self.job.run(map(int, numbers), take_turn)
        if self.job.has_ended_early:
            raise EndedEarlyError

    def _decide(self, ensemble: Ensemble, numbers: Ints) -> None:
        """Label the rows as `connect` would."""
        service = ensemble.service.quiet

        async def decide(turn: Turn) -> None:
            try:
                session = Session(service, inputs_in(turn.row, service), forgiving=True)
            except VotesackError as error:
                self._keep(turn.number, RowLabel(problem=str(error)))
                return
            calls = []
            while wanted := session.wanted:
                for member, call in await self._ask(turn, map(self._members.__getitem__, wanted)):
                    session.tell(member.name, FAILED if call.error else call.answer)
                    calls.append(call)
            self._keep(turn.number, _outcome_of(session.decision, calls))

        self._step(numbers, decide, [self._members[name] for name in ensemble.members])

    async def _ask(self, turn: Turn, members: Iterable[Member]) -> list[Asked]:
        """The members' calls about the row, each with a reply or an error."""
        job, row = self.job, turn.row
        asked = job.calls(row, members)
        missing = []
        for member, call in asked:
            if call.keys[0] in self._passed_over:
                call.error = CallError(self._passed_over[call.keys[0]], transient=False)
            elif not await job.recall(member, call):
                missing.append((member, call))
        requests = ((member, member.request(row, chat_in(row))) for member in self._within_reach)
        if missing and await job.may_start(turn, requests):
            await job.together(missing, job.ask)
        is_whole = True
        for member, call in asked:
            if call.reply:
                cost = job.cache.paid_for(call) if job.spending.in_money else call.seconds
                bills = self._reference_bills if member is self.reference else self._bills
                bills.add(turn.number, call, cost or 0.0)
            if call.error:
                self._failed.append(call)
            is_whole &= bool(call.reply or call.error)
        if not is_whole:
            raise EndedEarlyError
        return asked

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
        self, job: BatchJob, reference: Member, distinct: "DistinctRows", plan: LabellingPlan
    ) -> None:
        super().__init__(job, reference)
        self.plan = plan
        self.pilot: Results | None = None
        self.matching = job.check.matching
        self.owed = 0
        self._distinct = distinct
        self._differing: set[int] = set()
        # By row of the dataset: whether the reference has replied.
        self._is_exact = np.zeros(len(job.dataset), dtype=bool)
        self._stage, self._step_rows = "", 0
        if passed_over := job.cache.get(_PASSED_OVER):
            self._passed_over = passed_over.content

    def __getitem__(self, number: int) -> RowLabel:
        labelled = super().__getitem__(first := int(self._distinct.first_copy[number]))
        respelling = None if self.reference.labels else self.matching.respelling
        if self.job.has_ended_early and labelled.label is not None and not self._is_exact[first]:
            labelled = labelled._replace(problem=f"{ENDED} early, so no promise covers this label.")
        if labelled.label is None or respelling is None:
            return labelled
        # A cascade gives each label in one spelling, so the reference's must have that too.
        if label := respelling(labelled.label):
            return labelled._replace(label=label)
        return RowLabel(problem=f"{self.reference.title} gave none of the labels.")

    def progress(self) -> RecordingProgress:
        distinct = self._distinct
        done = int(distinct.copies[self.plan.test.is_kept | self._is_exact[distinct.numbers]].sum())
        stage = f"{self._stage}: {self._step_done:,} of {self._step_rows:,}"
        progress = self.job.progress(done + len(self.dataset.faults))
        return replace(
            progress, forecast=self.plan.forecast, stage=stage if self._step_done < self._step_rows else ""
        )

    def label_all(self) -> None:
        """Follow the plan, and then mend. A call that has failed is tried again only in the mending."""
        self.plan.run(self)
        if self.pilot and self.plan.pool is None:
            # Nothing was built on these failures, so the next run may try again.
            failed = {call.keys[0] for call in self._failed}
            self._pass_over({key: cause for key, cause in self._passed_over.items() if key not in failed})
            notes = " ".join(self.pilot.notes_on_members())
            raise VotesackError(f"the reference gave no label in the pilot. {notes}")
        self._passed_over = {}
        self._stage = _CORRECTING
        self._mend()
        self.plan.forecast = float(self.costs().sum())

    def _mend(self) -> None:
        """Ask the reference about each row that is not kept; and again if its blanks take labels back."""
        numbers, copies, test = self._distinct.numbers, self._distinct.copies, self.plan.test
        is_open = ~self._is_exact[numbers]
        while True:
            rows = np.flatnonzero(is_open & ~test.is_kept)
            self._step(numbers[rows], self._consult, [self.reference])
            is_open[rows] = False
            recall_failure = self.job.cache.recall_failure
            self.owed = sum(not recall_failure(replace(call, error=None)) for call in self._failed)
            blank = [row for row in np.flatnonzero(~test.is_kept) if self[numbers[row]].label is None]
            if self.owed or not self.plan.takes_back(int(copies.sum() - copies[blank].sum())):
                return

    def survey(self, rows: int, members: Sequence[str]) -> Pool | None:
        names = {*members, self.reference.name}
        asked = [member for member in self.job.members if member.origin.name in names]
        numbers = self._distinct.numbers[:rows]
        self.pilot = pilot = Results(self.dataset, asked, None, self.job.check, self.job.spool())

        async def record(turn: Turn) -> None:
            calls = await self._ask(turn, asked)
            pilot.add(turn.number, turn.row, calls, {})
            self._take_as_exact(turn.number, dict(calls)[self.reference])

        self._stage = "pilot"
        self._step(numbers, record, asked)
        # A member without one reply has no cost, and so no place in a pool.
        replying = [origin.name for origin, tally in pilot.tallies.items() if tally.costed]
        if all(self[number].label is None for number in numbers):
            return None
        if len(replying) < len(pilot.tallies):
            return self.survey(rows, replying)
        pool = pilot.pool(self.reference.origin.name)
        # Without a `match` in the config, it may have been recognised.
        self.matching = Matching(pool.reading.match)
        return pool

    def propose(self, ensemble: Ensemble, rows: Ints) -> Floats:
        self._stage = "asking cheaper members"
        self._decide(ensemble, numbers := self._distinct.numbers[rows])
        confidences = (self[number].confidence for number in numbers)
        return np.fromiter((math.nan if found is None else 1 - found for found in confidences), float)

    def test(self, rows: Ints) -> NDArray[np.bool_]:
        async def compare(turn: Turn) -> None:
            proposed = self._key_of(turn.number)
            await self._consult(turn)
            if proposed != self._key_of(turn.number):
                self._differing.add(turn.number)

        self._stage = "testing"
        self._step(numbers := self._distinct.numbers[rows], compare, [self.reference])
        return np.isin(numbers, list(self._differing))

    def underrepresented(self) -> Iterator[str]:
        """The labels that the kept rows seem to lack, judging by the test's sample of those rows."""
        sampled = self._distinct.numbers[self.plan.test.is_sampled].tolist()
        caught = Counter(self._key_of(number) for number in sampled if number in self._differing)
        if suspects := {label for label, count in caught.items() if label and count >= _FEWEST_MISSED}:
            given = Counter(label for label in map(self._key_of, self._distinct.numbers) if label in suspects)
            for label in sorted(suspects):
                lost = caught[label] * self.plan.test.is_kept.sum() / len(sampled)
                if lost > _SHARE_LOST * (lost + given[label]):
                    yield label

    def paid(self) -> tuple[Floats, float]:
        others = math.fsum(np.nan_to_num(self._bills.by_row()))
        return self._reference_bills.by_row()[self._distinct.numbers], others

    def _key_of(self, number: int) -> str:
        return self.matching.label(self[number].label)

    def _step(self, numbers: Ints, work: Work, members: Sequence[Member]) -> None:
        self._step_rows = len(numbers)
        super()._step(numbers, work, members)
        # A failure that the plan builds on must stand, or a later run would pay for another plan.
        if self._stage != _CORRECTING:
            self._pass_over(self._passed_over | {call.keys[0]: str(call.error) for call in self._failed})

    def _pass_over(self, causes: dict[str, str]) -> None:
        if causes != self._passed_over:
            self._passed_over = causes
            self.job.cache.put(_PASSED_OVER, Reply(causes))

    async def _consult(self, turn: Turn) -> None:
        ((_, call),) = await self._ask(turn, [self.reference])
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
