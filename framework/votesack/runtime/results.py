"""The complete rows of a recording, and each member's figures on them."""

import csv
import io
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import IO, Any

from votesack.data import limits
from votesack.data.examples import label_of
from votesack.data.sheet import Header
from votesack.data.text import ID_TITLE, fold, words
from votesack.errors import VotesackError, quoted
from votesack.io.member_columns import splits
from votesack.io.outputs import guarded, storable
from votesack.io.scores import UNRATED
from votesack.policy.parts import SETUP_COLUMN
from votesack.runtime.cache import Call, Outcome
from votesack.runtime.dataset import Dataset, Spool
from votesack.runtime.judge import Grader
from votesack.runtime.member import Cost, Member
from votesack.runtime.rows import ID, TRUTH, Row, as_text, cells_of

# The answer, its confidence and its cost.
_OTHER_COLUMNS = 3
# Even a member of use on only a fifth of the rows shows that in so many, 99 times in 100.
_ROWS_BEFORE_A_WARNING = 20

_log = logging.getLogger("votesack")


@dataclass
class Mean:
    total: float = 0.0
    count: int = 0

    def add(self, value: float | None) -> None:
        if value is not None:
            self.total += value
            self.count += 1

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.count else None


@dataclass
class Tally:
    """One member's record."""

    titles: set[str] = field(default_factory=set)
    """Those of its columns that have any cell."""
    cost: Mean = field(default_factory=Mean)
    quality: Mean = field(default_factory=Mean)
    """Of its hits on the rows that have a truth, or of its scores."""
    unknown_costs: int = 0
    blanks: int = 0
    unrated: int = 0
    """In a scored pool: its blanks, and its answers that the judge gave no score."""
    failures: int = 0
    first_failure: str | None = None
    bare_labels: int = 0
    problems: Counter[str] = field(default_factory=Counter)
    stray: str | None = None
    """One of its answers that was none of the labels, quoted."""
    miss: str | None = None
    """One of its wrong answers beside the truth, quoted."""


class Results:
    """
    Attributes:
        are_marks: Whether every score is 0 or 1.
        lowest_score: What an answer without a score counts as, so that it never helps its member.
        unread_verdict: One of the `unread_verdicts` in which no score was found, quoted.
    """

    def __init__(self, members: Sequence[Member], spool: Spool, grader: Grader | None) -> None:
        self.rows = spool
        self.tallies = {member: Tally() for member in members}
        self.is_scored = grader is not None
        self._grader = grader
        self.are_marks = True
        self.lowest_score = grader.scale.lowest if grader and grader.scale else 0.0
        self.without_truth = 0
        self.unread_verdicts = 0
        self.unread_verdict = ""
        self._priced = next((member for member in members if member.has_price), None)
        self._timed: Member | None = None

    @property
    def is_timed(self) -> bool:
        return self._timed is not None

    def check_unit(self, member: Member, cost: Cost) -> None:
        if cost.is_time:
            self._timed = self._timed or member
        else:
            self._priced = self._priced or member
        if self._priced and self._timed:
            raise mixed_units(priced=self._priced, timed=self._timed)

    def add(self, number: int, row: Row, outcomes: Iterable[tuple[Call, Outcome, Sequence[Any]]]) -> None:
        """With each member's outcome come the judge's verdicts on it."""
        truth = storable(label_of(as_text(row.get(TRUTH))))
        self.without_truth += not truth
        cells: dict[str, Any] = {}
        for call, outcome, verdicts in outcomes:
            member, tally = call.member, self.tallies[call.member]
            own = self._answer_cells(call, outcome)
            if verdicts and (score := self._score(verdicts[-1], outcome.answer.label)) is not None:
                own[f"{member.name}_score"] = score
                tally.quality.add(score)
            elif self.is_scored:
                own[f"{member.name}_{UNRATED}"] = True
                tally.unrated += 1
            elif truth:
                tally.quality.add((label := outcome.answer.label) == truth)
                if tally.miss is None and label not in (None, truth):
                    tally.miss = f"{quoted(label)} for {quoted(truth)}"
            tally.titles.update(own)
            limits.CLOSED_LABELS.check(len(tally.titles) - _OTHER_COLUMNS, f"the member {member.title}")
            cells |= own
        self.rows.put(number, cells)
        if self.rows.count == _ROWS_BEFORE_A_WARNING:
            self._warn_of_useless_calls()

    def quality(self, member: Member) -> float | None:
        """Its accuracy or its mean score."""
        tally = self.tallies[member]
        if not (self.is_scored and tally.quality.count):
            return tally.quality.value
        total = tally.quality.total + tally.unrated * self.lowest_score
        return total / (tally.quality.count + tally.unrated)

    def notes(self) -> Iterator[str]:
        for member, tally in self.tallies.items():
            yield from _notes_on(member, tally, self.rows.count)
        yield from self._notes_on_the_judge()

    def _warn_of_useless_calls(self) -> None:
        """While the user can still stop, and mend the config."""
        notes: list[str] = []
        for member, tally in self.tallies.items():
            if tally.blanks == self.rows.count or _is_never_right(member, tally):
                notes += _notes_on(member, tally, self.rows.count)
        if not any(tally.quality.count for tally in self.tallies.values()):
            notes += self._notes_on_the_judge()
        if notes:
            _log.warning("After the first %d rows: %s", self.rows.count, " ".join(notes))

    def _notes_on_the_judge(self) -> Iterator[str]:
        if self.unread_verdicts:
            yield (
                f"{self.unread_verdicts:,} of the judge's replies hold no clear score, such as "
                f"{self.unread_verdict}. Those scores are blank, and count as {self.lowest_score:g}."
            )

    def _answer_cells(self, call: Call, outcome: Outcome) -> dict[str, Any]:
        member, tally, (reply, answer, cost, failure) = call.member, self.tallies[call.member], outcome
        if failure:
            tally.failures += 1
            tally.first_failure = tally.first_failure or failure
            return {}
        self.check_unit(member, cost)
        tally.cost.add(cost.amount)
        if cost.amount is None:
            tally.unknown_costs += 1
        if answer.label is None:
            tally.blanks += 1
            if member.labels and tally.stray is None:
                given = member.client.answer(call.request, reply)
                text = as_text(given.label).strip() or next(iter(given.probabilities or ()), None)
                tally.stray = quoted(text) if text else None
        elif member.labels and member.connector.chats:
            tally.bare_labels += answer.probabilities is None and answer.confidence is None
        # A label is whole even if the words after it were cut off.
        if reply.problem and not (member.labels and answer.label):
            tally.problems[reply.problem] += 1
        is_usual = reply.cost is None and member.connector.cost is not None
        return cells_of(member.name, replace(answer, cost=None if is_usual else cost.amount))

    def _score(self, verdict: Any, answer: Any) -> float | None:
        assert self._grader is not None
        if (score := self._grader.score(verdict, answer)) is None:
            self.unread_verdicts += 1
            self.unread_verdict = self.unread_verdict or quoted(as_text(verdict))
        else:
            self.are_marks &= score in (0, 1)
            self.lowest_score = min(self.lowest_score, score)
        return score


def mixed_units(*, priced: Member, timed: Member) -> VotesackError:
    return VotesackError(
        f"costs would be in two units: {priced.title} has a price, but {timed.title} has none, so that its "
        f"cost is its time. Give {timed.title} a `cost` for each call, or a `cost_per_second`"
    )


def _is_never_right(member: Member, tally: Tally) -> bool:
    """Free text is right only if it is spelt as the truth is."""
    return not member.labels and tally.miss is not None and not tally.quality.total


def _notes_on(member: Member, tally: Tally, rows: int) -> Iterator[str]:
    problems = " and ".join(
        f"{count:,} {'was' if count == 1 else 'were'} {problem}" for problem, count in tally.problems.items()
    )
    if tally.blanks:
        example = f", as in {tally.stray}" if tally.stray else ""
        what = "none of the labels" if member.labels else "no answer"
        yield (
            f"{member.title} gave {what} on {tally.blanks:,} of {rows:,} rows{example}. Those are blank, "
            "as they will be in serving."
        )
    if tally.failures:
        yield (
            f"{member.title} rejects or fails on {tally.failures:,} of {rows:,} prompts. Those are its "
            f"blanks, as they will be in serving. The first: {tally.first_failure}"
        )
    if problems:
        which = " without a label" if member.labels else ""
        yield f"Of the replies of {member.title}{which}, {problems}."
    if _is_never_right(member, tally):
        yield (
            f"{member.title} never gave the truth as it is spelt: it said {tally.miss}. Declare `labels`, "
            'add a `judge`, or select with `match="loose"`.'
        )
    if tally.bare_labels:
        yield f"{member.title} gave no log probabilities for {tally.bare_labels:,} of its labels."
    if tally.unknown_costs:
        yield (
            f"{tally.unknown_costs:,} replies of {member.title} count no tokens. The mean cost of its other "
            "calls stands for theirs."
        )


# MERGED A recording as the members table and the wide votes table.

REFERENCE = "expected_answer"
"""The truth's title beside scores, which a column `truth` would switch off."""


def refuse_clashes(names: Sequence[str], titles: Sequence[str], source: str, *, is_scored: bool) -> None:
    """Before any call: each of these members must get columns that are read as its own."""
    if is_scored and TRUTH in titles and words(REFERENCE) in map(words, titles):
        raise VotesackError(
            f"{source}: with a judge, 'truth' is written as '{REFERENCE}'; rename that column"
        )
    members = Header("members", names)
    reserved = {words(title): title for title in (TRUTH, ID, REFERENCE, *titles)}
    for title in (*titles, *names) if is_scored else ():
        if words(title) in (words(f"{name}_{UNRATED}") for name in names):
            raise VotesackError(f"{source}: {quoted(title)} would be read as a member's scores; rename it")
    for name in names:
        twins = [own for own in names if own != name and words(own) == words(name)]
        if other := reserved.get(words(name)) or next(iter(twins), None):
            raise VotesackError(
                f"the member {quoted(name)} clashes with the column {quoted(other)}; rename it"
            )
    for title in (*titles, *names):
        for split in splits(title):
            if split.name and members.has(split.name) and not (title in names and split.part == "p"):
                where = "members" if title in names else source
                raise VotesackError(
                    f"{where}: {quoted(title)} would be read as a column of the member {quoted(split.name)}; "
                    "rename one of them"
                )


def members_table(results: Results) -> bytes:
    figure = "accuracy" if results.are_marks else "score"
    has_figure = all(results.quality(member) is not None for member in results.tallies)
    rows = []
    for member, tally in results.tallies.items():
        if tally.cost.value is None:
            raise VotesackError(
                f"{member.title} is priced by the token, but its replies count none; give it a `cost` for "
                "each call. Its answers are kept, so that pays for nothing"
            )
        row = {"name": member.name, "cost": f"{tally.cost.value:.12g}"}
        if has_figure:
            row[figure] = f"{results.quality(member):.12g}"
        row[SETUP_COLUMN] = member.setup(is_timed=results.is_timed).model_dump_json()
        rows.append(row)
    content = io.BytesIO()
    write_rows(content, [list(rows[0]), *(list(row.values()) for row in rows)])
    return content.getvalue()


def votes_rows(dataset: Dataset, results: Results) -> Iterator[list[Any]]:
    """The header, and then the complete rows in the data's order. Without ids, rows are numbered."""
    has_ids = any(ID_TITLE.fullmatch(fold(title)) for title in dataset.titles)
    carried = [REFERENCE if title == TRUTH and results.is_scored else title for title in dataset.titles]
    answered = [title for member in results.tallies for title in _titles_of(member, results)]
    unrated = [f"{member.name}_{UNRATED}" for member in results.tallies] if results.is_scored else []
    yield carried + answered if has_ids else [ID, *carried, *answered]
    for number in results.rows.numbers():
        given, cells = dataset[number], results.rows.get(number)
        cells |= {title: results.lowest_score for title in unrated if title in cells}
        row = [*(as_text(given.get(title)) for title in dataset.titles), *map(cells.get, answered)]
        yield row if has_ids else [number + 1, *row]


def _titles_of(member: Member, results: Results) -> list[str]:
    name, filled = member.name, results.tallies[member].titles
    titles = [name, f"{name}_score"] if results.is_scored else [name]
    # Where the judge rated nothing, zeros must not pass for its verdicts.
    if results.tallies[member].unrated and any(tally.quality.count for tally in results.tallies.values()):
        titles.append(f"{name}_{UNRATED}")
    probabilities = [title for title in sorted(filled) if title.startswith(f"{name}_p_")]
    titles += (
        [f"{name}_p_{label}" for label in member.labels] if probabilities and member.labels else probabilities
    )
    return titles + [title for title in (f"{name}_confidence", f"{name}_cost") if title in filled]


def write_rows(stream: IO[bytes], rows: Iterable[Sequence[Any]]) -> None:
    """As CSV that reads back as it was."""
    text = io.TextIOWrapper(stream, encoding="utf-8", newline="")
    writer = csv.writer(text, lineterminator="\n")
    # Reading drops the spaces that open a cell, unless it is quoted. They matter in code.
    quoting_writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for row in rows:
        cells = [guarded(storable(cell)) if isinstance(cell, str) else cell for cell in row]
        is_indented = any(isinstance(cell, str) and cell.startswith(" ") for cell in cells)
        (quoting_writer if is_indented else writer).writerow(cells)
    text.detach()
