"""Tables whose answers have scores, in wide or long form.

The answers themselves are never compared, so each gets its member's name for a label. Where a member has no
column of answers, it is taken to have answered. So it is where it was not asked, in a table to select on.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress, count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from votesack.data import limits
from votesack.data.answer import Answers, is_no_answer
from votesack.data.examples import ABSTAIN, LabelCodes, is_refusal
from votesack.data.pool import Pool, Reading
from votesack.data.sheet import Header
from votesack.data.text import is_summary
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, listed, quoted
from votesack.io.inputs import InputsReader
from votesack.io.member_columns import Extras, ExtrasReader, NotNumericError, find_extras, numbers_in
from votesack.io.outputs import unguarded
from votesack.io.sampling import SamplingReader
from votesack.io.tables.table import Block, Table
from votesack.io.votes import (
    TITLES,
    Transcript,
    Truths,
    check_keys,
    id_places,
    is_long,
    last_answers,
    outcome_places,
    repeats_note,
    spread_out,
)

MARKS = dict.fromkeys(["true", "pass", "passed", "yes"], 1.0) | dict.fromkeys(
    ["false", "fail", "failed", "no"], 0.0
)
UNRATED = "unrated"
"""Ends the title of a column with what a blank score counts as, where it is not missing at random."""
# The square of a score must be finite too.
_LARGEST = 1e100


def is_scored(header: Header, names: Sequence[str]) -> bool:
    if header.has("truth"):
        return False
    if is_long(header, names):
        return header.has("score")
    return any(own.score is not None for own in _extras_of(header, names)[0])


def read_scored(table: Table, names: Sequence[str], reading: Reading, truths: Truths) -> Transcript:
    """`truths` is about the scores. Where they are ignored, the answers are kept."""
    return (_read_long if is_long(table.header, names) else _read_wide)(table, names, reading, truths)


def _extras_of(header: Header, owners: Sequence[str]) -> tuple[list[Extras], list[str]]:
    found, notes = find_extras(
        header, owners, {header.place(name) for name in owners if name and header.has(name)}, uses_scores=True
    )
    return [found.get(name, Extras()) for name in owners], notes


class _Cells:
    """Gathers what the table has for each owner: a member or, in a long table, the one owner ""."""

    def __init__(self, header: Header, owners: Sequence[str], reading: Reading, truths: Truths) -> None:
        self._header, self._keeps_answers = header, truths == "ignored"
        extras, self.notes = _extras_of(header, owners)
        titles = [name or "label" for name in owners]
        self.is_for_selection = truths == "required"
        self._blank_is_unasked = reading.missing == "unasked"
        self.sampler, self.inputs = SamplingReader(header, reading), InputsReader(header, reading)
        self.places = outcome_places(header, [*titles, "worker"] if "" in owners else titles, extras)
        unrated = (f"{name}_{UNRATED}" if name else UNRATED for name in owners)
        self._unrated_places = [header.place(title) if header.has(title) else None for title in unrated]
        self.places.update(self._unrated_places)
        self.inputs.refuse(self.places)
        self._answer_places = [header.place(title) if header.has(title) else None for title in titles]
        self._score_places = [None if truths == "ignored" else own.score for own in extras]
        if truths == "required" and None in self._score_places:
            lacking = [f"{name}_score" for name, own in zip(owners, extras, strict=True) if own.score is None]
            raise VotesackError(
                f"{header.source}: every member needs scores, and there is no {listed(lacking)}"
            )
        if unused := [header.titles[place] for own in extras for place in own.probabilities]:
            self.notes.append(f"{header.source}: a table of scores makes no use of {listed(unused, 4)}")
        self._extras = [
            Extras(own.confidence if reading.evidence == "all" else None, own.cost) for own in extras
        ]
        self._reader = ExtrasReader(header, self._extras)
        self._answered: list[list[bool]] = [[] for _ in owners]
        self._refused: list[list[int]] = [[] for _ in owners]
        self._scores: list[list[Floats]] = [[np.empty(0)] for _ in owners]
        self.whole: list[list[Any]] = [[] for _ in owners]
        self.row_numbers: list[int] = []

    def add(self, block: Block) -> None:
        rows = len(block.row_numbers)
        self.row_numbers += block.row_numbers
        limits.PROBABILITY_CELLS.check(len(self.row_numbers) * len(self._extras), self._header.source)
        for reader in (self.sampler, self.inputs, self._reader):
            reader.add(block)
        for owner, place in enumerate(self._answer_places):
            answers = () if place is None else block.values(place)
            self._answered[owner] += (
                [True] * rows if place is None else [not is_no_answer(own) for own in answers]
            )
            self._refused[owner] += compress(count(len(self.row_numbers) - rows), map(is_refusal, answers))
            self.whole[owner] += map(unguarded, answers) if self._keeps_answers else ()
        for scores, place, unrated in zip(
            self._scores, self._score_places, self._unrated_places, strict=True
        ):
            given = np.full(rows, np.nan) if place is None else self._scores_in(block, place)
            if place is not None and unrated is not None:
                given = np.where(np.isnan(given), self._scores_in(block, unrated), given)
            scores.append(given)

    def refused(self, owner: int) -> NDArray[np.bool_]:
        marks = np.zeros(len(self.row_numbers), dtype=bool)
        marks[self._refused[owner]] = True
        return marks

    def answered(self, owner: int) -> NDArray[np.bool_]:
        answered = np.array(self._answered[owner], dtype=bool)
        return answered | np.isnan(self.scores(owner)) if self._blank_is_unasked else answered

    def scores(self, owner: int) -> Floats:
        return np.concatenate(self._scores[owner])

    def answers(self, owner: int, values: Ints, name: str, rows: Ints | None = None) -> Answers:
        return self._reader.answers(self._extras[owner], values, LabelCodes(), name, rows)

    def transcript(
        self,
        answers: list[Answers],
        scores: Floats,
        refused: NDArray[np.bool_],
        names: Sequence[str],
        examples: Ints | None = None,
    ) -> Transcript:
        notes = [*self.notes, *self._reader.notes]
        transcript = Transcript.of(answers, LabelCodes(names), None, self.sampler.sampling(examples), notes)
        return replace(
            transcript,
            scores=scores,
            refused=refused if refused.any() else None,
            inputs=self.inputs.inputs(examples),
            remarks=self.inputs.notes,
        )

    def _scores_in(self, block: Block, place: int) -> Floats:
        where = f"{self._header.source}, column {quoted(self._header.titles[place])}"
        try:
            scores, _ = numbers_in(block.cells(place), block.row_numbers, MARKS)
        except NotNumericError as error:
            raise VotesackError(f"{where}: {error}, nor true or false") from None
        if (huge := np.abs(scores) > _LARGEST).any():
            row = block.row_numbers[int(huge.argmax())]
            raise VotesackError(f"{where}: the score in row {row} is too large")
        return scores


def _read_wide(table: Table, names: Sequence[str], reading: Reading, truths: Truths) -> Transcript:
    header = table.header
    cells = _Cells(header, names, reading, truths)
    if not (cells.places - {None} or reading.inputs):
        raise VotesackError(f"{header.source}: there is no column for any of the members {listed(names)}")
    taken = {place for place in cells.places if place is not None}
    ids: dict[int, list[str]] = {place: [] for place in id_places(header, taken) if truths == "ignored"}
    block = None
    for block in table.blocks(keep_empty=truths == "ignored"):
        cells.add(block)
        for place, own in ids.items():
            own += block.cells(place)
    if block is None and truths != "ignored":
        raise VotesackError(f"{header.source}: there are no rows below the header")
    if block and truths != "ignored":
        _refuse_totals(block, header.source)
    answers = [
        cells.answers(member, np.where(cells.answered(member), member, ABSTAIN), name)
        for member, name in enumerate(names)
    ]
    scores, refused = (np.array(list(map(part, range(len(names))))) for part in (cells.scores, cells.refused))
    transcript = cells.transcript(answers, scores, refused, names)
    transcript.ids = {header.titles[place]: own for place, own in ids.items()}
    transcript.whole = {name: whole for name, whole in zip(names, cells.whole, strict=True) if whole}
    return transcript


def _read_long(table: Table, names: Sequence[str], reading: Reading, truths: Truths) -> Transcript:
    source = table.header.source
    task_place, worker_place = table.header.places(TITLES[:2])
    cells = _Cells(table.header, [""], reading, truths)
    tasks, workers = LabelCodes(), LabelCodes()
    members = {name: workers[name] for name in names}
    keys = [np.empty((2, 0), dtype=np.int32)]
    for block in table.blocks():
        keys.append(np.vstack([block.codes([task_place], tasks), block.codes([worker_place], workers)]))
        cells.add(block)
    on, by = np.hstack(keys)
    check_keys(on, by, np.array(cells.row_numbers), members, source, truths)
    examples = len(tasks.labels)
    limits.PROBABILITY_CELLS.check(len(names) * examples, f"{source}, as tasks × members")

    answered, given_scores, (given_whole,) = cells.answered(0), cells.scores(0), cells.whole
    scores = np.full((len(names), examples), np.nan)
    given_refusals, refused = cells.refused(0), np.zeros(scores.shape, dtype=bool)
    answers, whole, repeated = [], {}, 0
    for member, (name, worker) in enumerate(members.items()):
        rows = np.flatnonzero(by == worker)
        kept = rows[last_answers(on[rows], answered[rows])]
        repeated += len(rows) - len(kept)
        own = cells.answers(0, np.where(answered[kept], member, ABSTAIN), name, kept)
        own = spread_out(own, on[kept], examples, LabelCodes(names))
        if cells.is_for_selection or not table.header.has("label"):
            values = np.full(examples, member)
            values[on[kept]] = own.values[on[kept]]
            own = replace(own, values=values)
        answers.append(own)
        scores[member, on[kept]] = given_scores[kept]
        refused[member, on[kept]] = given_refusals[kept]
        if given_whole:
            by_task = dict(zip(on[kept].tolist(), map(given_whole.__getitem__, kept.tolist()), strict=True))
            whole[name] = list(map(by_task.get, range(examples)))
    cells.notes += repeats_note(repeated, source)
    transcript = cells.transcript(answers, scores, refused, names, on)
    return replace(transcript, ids={"task": tasks.labels}, is_long=True, whole=dict(whole))


def _refuse_totals(last: Block, source: str) -> None:
    """The word can be a category, but then it occurs on other rows too."""
    *earlier, cell = last.cells(0)
    if is_summary(cell) and cell not in earlier:
        raise VotesackError(
            f"{source}, row {last.row_numbers[-1]}: {quoted(cell)} looks like a totals row; remove it"
        )


# MERGED Blanks and outliers in a table of scores to select on: what they are taken for, and a note that says so.

_MOST_NAMED = 5


def with_gaps_settled(pool: Pool) -> tuple[Pool, list[str]]:
    """An example without any score is left out, and a call that failed gets the lowest score."""
    assert pool.scores is not None
    is_known = ~np.isnan(pool.scores.values)
    if unscored := _members_without(is_known, pool):
        raise VotesackError(
            f"{pool.source}: {listed(unscored)} has no score at all; score it, or leave it out"
        )
    if mute := _members_without(pool.scores.replies.codes >= 0, pool):
        raise VotesackError(
            f"{pool.source}: every answer of {listed(mute)} is blank; fill that column in, or remove it"
        )
    notes = []
    if (rows := np.flatnonzero(is_known.any(axis=0))).size < pool.examples:
        notes.append(f"{pool.examples - len(rows):,} examples have no score at all, and are left out.")
        pool = pool.take(rows)
    assert pool.scores is not None
    scores, is_blank = pool.scores, np.isnan(pool.scores.values)
    has_failed, (lowest, _) = is_blank & (scores.replies.codes < 0), scores.range
    if (is_unknown := is_blank & ~has_failed).any():
        notes.append(
            f"Some scores are blank ({_counted(is_unknown, pool)}). They count as unknown, and each member's "
            "known scores stand for them. If a blank means a failure, give it the lowest score."
        )
    if has_failed.any():
        notes.append(
            f"Some answers are blank, and so are their scores ({_counted(has_failed, pool)}). They count as "
            f"calls that failed: paid for, and with the lowest score, {lowest:g}. If those members were not "
            'asked, give `missing="unasked"`.'
        )
        pool = replace(pool, scores=replace(scores, values=np.where(has_failed, lowest, scores.values)))
    return pool, [*notes, *_outliers(pool)]


def _members_without(marks: NDArray[np.bool_], pool: Pool) -> list[str]:
    return [pool.names[member] for member in np.flatnonzero(~marks.any(axis=1))]


def _counted(marks: NDArray[np.bool_], pool: Pool) -> str:
    by_name = zip(pool.names, marks.sum(axis=1), strict=True)
    counts = [f"{quoted(name)} {count:,}" for name, count in by_name if count]
    more = f" and {len(counts) - _MOST_NAMED} more" if len(counts) > _MOST_NAMED else ""
    return ", ".join(counts[:_MOST_NAMED]) + more


def _outliers(pool: Pool) -> Iterator[str]:
    assert pool.scores is not None
    values, (lowest, highest) = pool.scores.values, pool.scores.range
    if (is_outside := (values < lowest) | (values > highest)).any():
        yield (
            f"Some scores, such as {values[is_outside][0]:g}, lie far outside the others' range of "
            f"{lowest:g} to {highest:g} ({_counted(is_outside, pool)}). They count in full, and may decide "
            "the result. If they stand for errors, blank them."
        )
