"""The one builder of pools: a votes table's rows go in, and arrays of members × examples come out.

The `Layout` says which columns to read, `Cells` streams them into arrays with an entry for each row, and the
`Transcript` arranges those by member and example. For a long table, that is a pivot.

An answer in a table of scores gets its member's name for a label, and a fingerprint to be compared by. A
member without a column of answers is taken to have answered. So is one that was not asked, when selecting.
"""

import logging
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from votesack.data import limits
from votesack.data.answer import (
    ABSTAIN,
    Answers,
    LabelCodes,
)
from votesack.data.examples import (
    Points,
    Sampling,
    Scores,
    SparseVotes,
    Votes,
    by_example,
    drawn,
    spread,
)
from votesack.data.pool import Pool, Reading
from votesack.data.samples import sample_in, samples_among, titles_of, turns_among
from votesack.data.sheet import Header, Sheet
from votesack.data.text import parse_number
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, listed
from votesack.io.cells import MARKS as MARKS
from votesack.io.cells import REFUSAL, UNPARSED, Cells, RereadError
from votesack.io.inputs import inputs_from
from votesack.io.layout import Layout, Truths, expected_votes, has_points, has_scores, sample_counts
from votesack.io.outputs import unguarded
from votesack.io.table import Table, TableSource, open_table

# For each example: with more good answers than this outside a format, the tasks are of several kinds.
_MOST_UNPARSED = 0.01

_log = logging.getLogger("votesack")


def with_recorded(
    pool: Pool,
    source: TableSource,
    truth: TableSource | None,
    reading: Reading,
    truths: Truths,
    coder: LabelCodes | None,
) -> tuple[Pool, "Transcript | None"]:
    """The pool with this table's examples, and the table's transcript unless it holds points.

    Without a coder, the table is read for its scores. So is one that has them in place of required truths.
    """
    with open_table(source, expected_votes(pool.names, reading)) as table:
        header = table.header
        if not (reading.is_served or pool.first_sample):
            pool = pool.with_samples(sample_counts(header, pool.names))
        if truths == "required" and truth is None and has_scores(header, pool.names):
            coder = None
        if coder is not None and truth is None and has_points(header, pool.names):
            return _with_points(pool, table, reading), None
        layout = Layout(header, pool.names, reading, truths, is_scored=coder is None, truth_table=truth)
        found = Transcript(table, layout, coder)
    pool = Pool(pool.names, pool.sheet, first_sample=pool.first_sample, source=header.source)
    pool = replace(pool, sampling=found.sampling, inputs=found.inputs, seconds=found.seconds).noted(
        *found.notes
    )
    if found.scores is not None:
        pool = replace(pool, scores=Scores.of(found.scores, found.votes, found.refused))
    elif reading.missing == "unasked":
        pool = replace(
            pool, sparse=found.sparse or SparseVotes.of(found.votes), first_sample=(), seconds=None
        )
    else:
        pool = replace(pool, votes=found.votes)
    # An example without weight plays no part, and must not leave a fold empty.
    if pool.weights is not None and not pool.weights.all():
        pool = pool.take(np.flatnonzero(pool.weights))
    return pool, found


def read_answers(
    source: TableSource, names: Sequence[str], coder: LabelCodes | None, reading: Reading
) -> "Transcript":
    """The answers to predict from, which need no truth. An empty row is one where all abstain."""
    with open_table(source, expected_votes(names, reading)) as table:
        header = table.header
        found = Transcript(table, Layout(header, names, reading, "ignored", is_scored=coder is None), coder)
    # A spreadsheet leaves such rows below its data, and nothing tells them from examples.
    last_is_empty = found.votes.codes.size and (found.votes.codes[:, -1] == ABSTAIN).all()
    if last_is_empty and not found.is_long and isinstance(source, str | os.PathLike):
        _log.warning("%s: its last row has no answer, and counts as one where all abstain", header.source)
    return found


def read_points(source: TableSource, names: Sequence[str]) -> Floats:
    """Answers that are points, as members × examples × 2."""
    with open_table(source, expected_votes(names, Reading())) as table:
        return _points(table.sheet(keep_empty=True), names)


def _with_points(pool: Pool, table: Table, reading: Reading) -> Pool:
    for option in reading.given:
        raise VotesackError(f"{option}: it applies to votes on labels, and these are points")
    sheet = table.sheet()
    truth = np.stack([sheet.numbers("truth_x"), sheet.numbers("truth_y")], axis=-1)
    pool = Pool(pool.names, pool.sheet, points=Points(_points(sheet, pool.names), truth))
    titles = (f"{name}_{part}" for name in pool.names for part in ("confidence", "cost"))
    unused = listed(filter(sheet.has, titles))
    return pool.noted(f"{sheet.source}: votes on points make no use of {unused}") if unused else pool


def _points(sheet: Sheet, names: Sequence[str]) -> Floats:
    sheet.columns.places([name + axis for name in names for axis in ("_x", "_y")])
    points = []
    for name in names:
        x, y = (sheet.numbers(name + axis, blanks=True) for axis in ("_x", "_y"))
        sheet.refuse(f"{name}_x", np.isnan(x) & ~np.isnan(y), "is empty, but its y is not")
        sheet.refuse(f"{name}_y", np.isnan(y) & ~np.isnan(x), "is empty, but its x is not")
        points.append(np.stack([x, y], axis=-1))
    return np.array(points)


class Transcript:
    """All that a votes table holds, whichever its form. Making it reads the table.

    Attributes:
        votes: Beside `sparse`, it has no codes, and its `detailed` has an entry for each answer given.
        sampling, inputs, seconds, notes: As in `Pool`.
        ids: The columns that name the examples, by title.
        asked: For a long table of labels: how many members have a row for each example.
        sparse: For a crowd's long table, which is not pivoted.
        scores, refused: For a table of scores: the `values` and `refused` of `Scores`.
        whole: For a table that is read to be served, unless its answers are labels: those, by member.
        is_mixed: Whether truths, or answers that earned something, lie outside the format.
    """

    def __init__(self, table: Table, layout: Layout, coder: LabelCodes | None) -> None:
        """A table of scores needs no coder."""
        coder = LabelCodes(layout.names) if coder is None else coder
        cells = Cells(table, layout, coder)
        self._layout = layout
        self._are_keys = cells.matching.extracts and not layout.is_scored
        self.is_long = layout.is_long
        self.ids = {table.header.titles[place]: cells.texts[place] for place in layout.ids}
        self._truth = truths = cells.truth
        # Each member's rows, and each row's example or −1. In a wide table the rows are the examples.
        self._rows: list[Any] = [slice(None)] * len(layout.names)
        self._examples: Ints | None = None
        self._repeats = 0
        self._surplus = 0
        if layout.is_long:
            self._rows = self._rows_by_member(cells)
            truths = cells.truth_by_task()
            self._examples = self._examples_among(cells, truths)
        classes = _classes(layout, coder, truths)
        answers = [self._answers(cells, member, classes) for member in range(len(layout.names))]
        labels = tuple(coder.labels)

        self.asked: Ints | None = None
        self.sparse: SparseVotes | None = None
        if self._examples is not None and not layout.is_scored:
            examples = self._examples[np.concatenate(self._rows)]
            self.asked = np.bincount(examples, minlength=len(self._truth))
            if layout.reading.missing == "unasked":
                self.sparse = self._entries(answers, examples, labels)
        truth = self._truth.astype(coder.dtype)
        if self.sparse:
            self.votes = Votes(np.empty((len(answers), 0), np.int8), truth, labels, dict(enumerate(answers)))
        else:
            self.votes = self._side_by_side(answers, truth, labels)
        self.seconds = None
        if not self.sparse and any(columns.seconds in cells.figures for columns in layout.members):
            seconds = self._figures(cells, [columns.seconds for columns in layout.members])
            # A time that is not possible, such as the −1 of a call that failed, counts as a blank.
            self.seconds = np.where(np.isfinite(seconds) & (seconds >= 0), seconds, np.nan)
        self.scores: Floats | None = None
        self.refused: NDArray[np.bool_] | None = None
        self.is_mixed = cells.vague > 0
        if layout.is_scored:
            self._add_scores(cells)
        self.whole: dict[str, Sequence[Any]] = {}
        for member, (columns, rows) in enumerate(zip(layout.members, self._rows, strict=True)):
            if columns.answer in cells.values and cells.row_numbers:
                whole = self._pivoted(member, cells.values[columns.answer][rows], None)
                self.whole[layout.names[member]] = list(map(unguarded, whole))

        sampled = {option: self._sampled(cells, option) for option in layout.sampling}
        self.sampling = Sampling(**sampled, tickets=self._tickets(cells) if layout.lots else None)
        self.notes = self._faults(cells)
        self.inputs = None
        if layout.inputs:
            by_row = (cells.values, cells.row_numbers, self._examples)
            self.inputs, guesses = inputs_from(layout.header, layout.reading, *by_row)
            self.notes += guesses

    def _faults(self, cells: Cells) -> list[str]:
        """Notes on what was ignored or left out. Each is logged as a warning too."""
        counted = {
            "rows repeat a worker's task; the last answer is taken": self._repeats,
            "rows repeat a task beyond its worker's samples, and are left out": self._surplus,
            "replies are not in the format that is compared, and count as no answer": cells.unparsed,
        }
        notes = list(cells.notes)
        notes += (
            f"{self._layout.header.source}: {count:,} {what}" for what, count in counted.items() if count
        )
        for note in notes:
            _log.warning("%s", note)
        return notes

    def _rows_by_member(self, cells: Cells) -> list[Any]:
        """Each member's rows in a long table. A worker's repeats of a task are its samples, in turn."""
        layout, workers = self._layout, cells.workers
        source = layout.header.source
        for title, key in ("task", cells.task_of), ("worker", cells.worker_of):
            if (key == ABSTAIN).any():
                raise layout.header.mistake(f"the {title} is empty", cells.row_numbers[key.argmin()])
        counts = np.bincount(cells.worker_of, minlength=len(workers.labels))
        parts = np.split(np.argsort(cells.worker_of, kind="stable"), counts.cumsum()[:-1])
        by_worker = dict(zip(workers.labels, parts, strict=True))
        found = [parts[workers[name]] for name in layout.names]
        for member, (name, number) in enumerate(map(sample_in, layout.names)):
            if not found[member].size and (rows := by_worker.get(name)) is not None:
                turns = turns_among(cells.task_of[rows])
                found[member] = rows[turns == number - 1]
                if f"{name}#{number + 1}" not in layout.names:
                    self._surplus += int((turns >= number).sum())
        is_crowd = layout.reading.missing == "unasked" and not layout.is_scored
        if not (layout.reading.is_served or is_crowd):
            samples = list(map(partial(self._sample_count, cells, by_worker), layout.names, found))
            if max(samples) > 1:
                raise RereadError(samples=samples)
        absent = [name for name, rows in zip(layout.names, found, strict=True) if not rows.size]
        if absent and layout.truths == "required":
            raise VotesackError(f"{source}, column 'worker': there is no row for the member {listed(absent)}")
        if len(absent) == len(found):
            _log.warning("%s: it has no row for %s, so all abstain", source, listed(absent))
        return found

    def _sample_count(self, cells: Cells, by_worker: Mapping[str, Ints], name: str, rows: Ints) -> int:
        """Counts a member's repeats or, if it has no rows, the workers that are titled NAME#1 and so on."""
        if not rows.size:
            return max(1, sum(title in by_worker for title in titles_of(name, limits.SAMPLES.most)))
        tasks = cells.task_of[rows]
        if sample_in(name)[1] or not (turns := turns_among(tasks)).any():
            return 1
        score = self._layout.owners[""].score
        given = [*cells.codes.values(), *([] if score is None else [cells.figures[score]])]
        firsts = spread(rows[turns == 0], tasks[turns == 0], tasks.max() + 1, 0)[tasks]
        return samples_among(turns, all(np.array_equal(own[rows], own[firsts], True) for own in given))

    def _examples_among(self, cells: Cells, truths: Ints) -> Ints:
        """Each row's example. Where truths are required, only the tasks that have one are examples."""
        header = self._layout.header
        kept = np.arange(tasks := int(cells.task_of.max(initial=-1)) + 1)
        if self._layout.truths == "required" and not self._layout.is_scored:
            known = np.flatnonzero(truths != ABSTAIN)
            if not (kept := known[known < tasks]).size:
                raise header.mistake("none of its tasks has a truth")
            if len(kept) < max(tasks, len(known)):
                message = "%s: left out %d tasks without a truth, and %d truths without a task"
                _log.warning(message, header.source, tasks - len(kept), len(known) - len(kept))
        self._truth = truths[kept]
        self.ids = {"task": [cells.tasks.labels[task] for task in kept.tolist()]}
        return np.asarray(spread(np.arange(len(kept)), kept, tasks, -1)[cells.task_of])

    def _answers(self, cells: Cells, member: int, classes: Sequence[str]) -> Answers:
        """The member's answers. Its rows in a long table are cut down to one for each example."""
        rows = self._rows[member]
        if self._examples is None:
            return cells.answers(member, rows, classes)
        if self._layout.is_scored:
            rows = rows[self._last_answers(cells, rows, cells.labels(member, rows))]
        answers = cells.answers(member, rows, classes)
        kept = self._last_answers(cells, rows, answers.values)
        kept = kept[self._examples[rows[kept]] >= 0]
        self._rows[member] = rows[kept]
        return answers.take(kept)

    def _last_answers(self, cells: Cells, rows: Ints, labels: Ints) -> Ints:
        """Of a worker's rows for each task: the place of the last with an answer, or else of the last."""
        best_first = len(rows) - 1 - np.argsort(labels[::-1] < 0, kind="stable")
        last = best_first[np.unique(cells.task_of[rows[best_first]], return_index=True)[1]]
        self._repeats += len(rows) - len(last)
        return last

    def _entries(self, answers: list[Answers], examples: Ints, labels: tuple[str, ...]) -> SparseVotes:
        members = np.repeat(np.arange(len(answers)), list(map(len, self._rows)))
        codes = np.concatenate([np.empty(0, dtype=np.int32), *(given.values for given in answers)])
        kept = codes >= 0
        return SparseVotes(members[kept], examples[kept], codes[kept], self._truth, labels)

    def _pivoted(self, member: int, values: Any, blank: object) -> Any:
        """Values for the member's rows, by example. Where it has no row, they are `blank`."""
        if values is None or self._examples is None:
            return values
        return spread(values, self._examples[self._rows[member]], len(self._truth), blank)

    def _side_by_side(self, answers: list[Answers], truth: Ints, labels: tuple[str, ...]) -> Votes:
        layout = self._layout
        is_required = layout.truths == "required"
        if layout.is_long:
            limit = limits.PROBABILITY_CELLS if layout.is_scored else limits.VOTE_CELLS
            may_be_sparse = is_required and not layout.is_scored
            hint = ' (a plain vote in a crowd can do with `missing="unasked"`)' if may_be_sparse else ""
            limit.check(len(answers) * len(self._truth), f"{layout.header.source}, as tasks × members{hint}")
        counts_unasked = layout.is_scored and (is_required or not layout.header.has("label"))
        codes = np.empty((len(answers), len(truth)), dtype=truth.dtype)
        detailed = {}
        for member, given in enumerate(answers):
            codes[member] = self._pivoted(member, given.values, member if counts_unasked else ABSTAIN)
            figures = (given.confidence, given.probabilities, given.cost)
            if any(figure is not None for figure in (*figures, given.fingerprints)):
                confidence, chances, cost = (self._pivoted(member, figure, np.nan) for figure in figures)
                fingerprints = self._pivoted(member, given.fingerprints, ABSTAIN)
                detailed[member] = Answers(
                    codes[member], confidence, chances, given.listed, cost, fingerprints
                )
        return Votes(codes, truth, labels, detailed, are_keys=self._are_keys)

    def _figures(self, cells: Cells, places: Sequence[int | None]) -> Floats:
        """Members × examples, from a column for each member. It is NaN for one whose column was not read."""
        figures = np.full((len(places), len(self._truth)), np.nan)
        for member, (place, rows) in enumerate(zip(places, self._rows, strict=True)):
            if place in cells.figures:
                figures[member] = self._pivoted(member, cells.figures[place][rows], np.nan)
        return figures

    def _add_scores(self, cells: Cells) -> None:
        self.scores = self._figures(cells, [columns.score for columns in self._layout.members])
        refused, unparsed = np.zeros((2, *self.scores.shape), dtype=bool)
        for member, (columns, rows) in enumerate(zip(self._layout.members, self._rows, strict=True)):
            if columns.answer is not None:
                codes = self._pivoted(member, cells.codes[columns.answer][rows], ABSTAIN)
                refused[member], unparsed[member] = codes >= REFUSAL, codes == UNPARSED
        self.refused = refused if refused.any() else None
        if unparsed.any() and not np.isnan(self.scores).all():
            lowest, _ = Scores.of(self.scores, self.votes).range
            self.is_mixed = bool((self.scores[unparsed] > lowest).sum() > _MOST_UNPARSED * len(self._truth))
            # They are never served, so they earn nothing.
            self.scores[unparsed] = lowest

    def _tickets(self, cells: Cells) -> Floats:
        """In a long table, an example's prompt may be in any of its rows."""
        tickets = np.full(len(self._truth), np.nan)
        for column in map(cells.tickets.__getitem__, self._layout.lots):
            column = column if self._examples is None else by_example(column, self._examples, len(tickets))[0]
            tickets = np.where(np.isnan(tickets), column, tickets)
        return drawn(tickets, len(tickets), seed=0)

    def _sampled(self, cells: Cells, option: str) -> NDArray[Any]:
        """Each example's weight, group or time."""
        header = self._layout.header
        title = header.titles[place := self._layout.sampling[option]]
        # On its own, so that no other column has a say in its decimal mark.
        alone = Header(header.source, [title], header.separator)
        sheet = Sheet(alone, [cells.texts[place]], cells.row_numbers)
        values = {"weights": _weights, "groups": _groups, "time": _times}[option](sheet, title)
        missing = np.isnan(values)
        if (examples := self._examples) is not None:
            values, differing = by_example(values, examples, len(self._truth))
            for row in differing:
                raise sheet.mistake(title, row, "differs from an earlier row of its task")
            missing = np.isnan(values[examples]) & (examples >= 0)
        sheet.refuse(title, missing, f"is empty; every example needs a value for `{option}`")
        return values.astype(np.intp) if option == "groups" else values


def _classes(layout: Layout, coder: LabelCodes, truths: Ints) -> Sequence[str]:
    """The labels that are possible, so that one without a column of probabilities can be told."""
    codes = set(range(coder.known))
    # A saved ensemble knows its classes, however the new truths are spelt.
    if coder.known <= 1:
        codes |= set(np.unique(truths).tolist()) - {ABSTAIN}
    classes = layout.reading.labels or [coder.labels[code] for code in codes]
    return classes if len(classes) > 1 else coder.labels


def _weights(sheet: Sheet, title: str) -> Floats:
    weights = sheet.numbers(title, blanks=True)
    sheet.refuse(title, (weights < 0) | (weights > 1e100), "is no weight: it must be 0 or more, and not huge")
    if not (weights > 0).any():
        raise VotesackError(f"{sheet.columns.where(0)}: no weight is above zero")
    return weights


def _groups(sheet: Sheet, title: str) -> Floats:
    codes = LabelCodes().codes_of(sheet.text(title))[:-1]
    return np.where(codes == ABSTAIN, np.nan, codes)


def _times(sheet: Sheet, title: str) -> Floats:
    cells = sheet.text(title)
    if parse_number(next(filter(None, cells), "0")):
        return sheet.numbers(title, blanks=True)
    seconds = {cell: _seconds(cell) if cell else math.nan for cell in set(cells)}
    times = [seconds[cell] for cell in cells]
    sheet.refuse(title, [time is None for time in times], "is no number, nor a date like 2025-03-31 14:00")
    return np.array(times)


def _seconds(cell: str) -> float | None:
    """A date as seconds since 1970. Its year must come first, since 01/02/2025 could be in either month."""
    text = re.sub(r"^(\d{4})[/.](\d\d)[/.]", r"\1-\2-", cell)
    try:
        moment = datetime.fromisoformat(f"{text}-01" if re.fullmatch(r"\d{4}-\d\d", cell) else text)
    except ValueError:
        return None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
