"""Goes through the rows with a window of them under way, and hands on each one that is complete."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from votesack.runtime.cache import Asker, Call, Outcome, Spending
from votesack.runtime.dataset import Dataset
from votesack.runtime.judge import Grader
from votesack.runtime.member import Member
from votesack.runtime.results import Results
from votesack.runtime.rows import Row

# Rows under way for each call that can be: the spare ones keep the slots full while a row waits for its last.
_ROWS_PER_SLOT = 2


@dataclass
class _Entry:
    """One member on one row."""

    call: Call
    outcome: Outcome | None = None
    verdicts: list[Any] = field(default_factory=list)
    """What the judge said, each time that it was asked."""


class Scheduler:
    """
    Attributes:
        rows_done: Those that are complete, or have failed.
        incomplete: The numbers of the rows that were begun in vain.
        needed_for_a_row: What the row that did not fit under the cap could have cost.
    """

    def __init__(
        self,
        dataset: Dataset,
        members: Sequence[Member],
        grader: Grader | None,
        asker: Asker,
        spending: Spending,
        results: Results,
    ) -> None:
        self._dataset = dataset
        self._members = members
        self._grader = grader
        self._asker = asker
        self._spending = spending
        self._results = results
        self._under_way = 0
        self._rows_called = 0
        self._row_ended = asyncio.Event()
        self.rows_done = 0
        self.incomplete: set[int] = set()
        self._not_begun: list[int] = []
        self.needed_for_a_row: float | None = None

    async def run(self) -> None:
        try:
            async with self._asker.until_a_fatal_error(), asyncio.TaskGroup() as tasks:
                await self._check_units()
                for number in self._dataset.shuffled():
                    await self._start(int(number), tasks)
        except ExceptionGroup as group:
            raise _first_of(group) from None
        self._complete_with_blanks()

    async def _check_units(self) -> None:
        """Only its reply tells whether a function states its own cost. Nobody else is paid before that."""
        unpriced = [member for member in self._members if not member.has_price]
        if len(unpriced) < len(self._members) and self._spending.cap != 0:
            for entry in self._entries(self._dataset[int(self._dataset.shuffled()[0])]):
                if entry.call.member in unpriced and (outcome := await self._asker.ask(entry.call)):
                    self._results.check_unit(entry.call.member, outcome.cost)

    async def _start(self, number: int, tasks: asyncio.TaskGroup) -> None:
        row = self._dataset[number]
        entries = self._entries(row)
        if not (missing := self._missing(row, entries, self._asker.cached)):
            self._hand_on(number, row, entries)
        elif (amount := await self._room_for(missing)) is not None:
            self._under_way += 1
            tasks.create_task(self._complete(number, row, entries, amount))
        else:
            self._not_begun.append(number)
        # A long stretch of cached rows must not hold up the calls, or Ctrl-C.
        await asyncio.sleep(0)

    def _entries(self, row: Row) -> list[_Entry]:
        """Members that make the very same call are samples of one model, so each makes its own."""
        entries, seen = [], Counter[str]()
        for member in self._members:
            request = member.request(row)
            seen[key := member.key(request)] += 1
            entries.append(_Entry(Call.of(member, request, f"{key}-{seen[key]}")))
        return entries

    def _missing(
        self, row: Row, entries: Sequence[_Entry], known: Callable[[Call], Outcome | None]
    ) -> list[Call]:
        """Fills in what is known. To the judge, an answer that is still to come counts as empty text."""
        missing = []
        for entry in entries:
            entry.outcome = known(entry.call)
            missing += [] if entry.outcome else [entry.call]
            while judging := self._judging(row, entry):
                if not (verdict := entry.outcome and known(judging)):
                    missing.append(judging)
                    break
                entry.verdicts.append(verdict.answer.label)
        return missing

    def _judging(self, row: Row, entry: _Entry) -> Call | None:
        """The judge's next call about this answer, if any."""
        answer = entry.outcome.answer.label if entry.outcome else ""
        if self._grader is None or answer is None:
            return None
        judge, member = self._grader.judge, entry.call.member
        if (request := self._grader.request(row, member, answer, entry.verdicts)) is None:
            return None
        plain = None if entry.verdicts else self._grader.plain_request(row, member, answer)
        return Call.of(judge, request, *(judge.key(own) for own in (request, plain) if own))

    def _complete_with_blanks(self) -> None:
        """Only at the end is it known which failures were the prompts' own."""

        def known(call: Call) -> Outcome | None:
            return self._asker.cached(call) or self._asker.lasting_failure(call)

        for number in [*self.incomplete, *self._not_begun]:
            entries = self._entries(row := self._dataset[number])
            # A reminder to the judge is worth a try, but not a row.
            if len(self._missing(row, entries, known)) == sum(
                bool(own.verdicts and self._judging(row, own)) for own in entries
            ):
                self.rows_done -= number in self.incomplete
                self.incomplete.discard(number)
                self._hand_on(number, row, entries)

    async def _room_for(self, calls: Sequence[Call]) -> float | None:
        """Waits until the row may start. Returns what is reserved for it, or None if no more rows start."""
        while self.needed_for_a_row is None and not self._asker.given_up:
            if self._under_way < self._window():
                amount = sum(self._spending.max_cost(call.member, call.request) for call in calls)
                if self._spending.reserve(amount):
                    return amount
                if not self._under_way:
                    self.needed_for_a_row = amount
                    break
            self._row_ended.clear()
            await self._row_ended.wait()
        return None

    def _window(self) -> int:
        """The first row goes alone, so that a wrong key costs one call. So do all while a member is down.

        Under a cap, no more rows are under way than have ended, since each of those tells what calls cost.
        """
        if any(health.is_down for health in self._asker.health.values()):
            return 1
        widest = _ROWS_PER_SLOT * self._asker.capacity
        if self._spending.cap is None and self._rows_called:
            return widest
        return max(1, min(widest, self._rows_called))

    async def _complete(self, number: int, row: Row, entries: Sequence[_Entry], amount: float) -> None:
        async with asyncio.TaskGroup() as tasks:
            filling = [tasks.create_task(self._fill(row, entry)) for entry in entries]
        if all(task.result() for task in filling):
            self._hand_on(number, row, entries)
        else:
            self.incomplete.add(number)
            self.rows_done += 1
        self._spending.release(amount)
        self._under_way -= 1
        self._rows_called += 1
        self._row_ended.set()

    async def _fill(self, row: Row, entry: _Entry) -> bool:
        entry.outcome = entry.outcome or await self._asker.ask(entry.call)
        if entry.outcome is None:
            return False
        self._results.check_unit(entry.call.member, entry.outcome.cost)
        while judging := self._judging(row, entry):
            if (verdict := await self._asker.ask(judging)) is None:
                return False
            entry.verdicts.append(verdict.answer.label)
        return True

    def _hand_on(self, number: int, row: Row, entries: Sequence[_Entry]) -> None:
        self._results.add(
            number, row, [(own.call, own.outcome, own.verdicts) for own in entries if own.outcome]
        )
        self.rows_done += 1


def _first_of(error: BaseException) -> BaseException:
    return _first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
