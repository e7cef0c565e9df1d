"""The one builder of pools: a votes table's rows go in, and arrays of members × examples come out.

The `Layout` says which columns to read, `_Cells` streams them into arrays with an entry for each row, and the
`Transcript` arranges those by member and example. For a long table, that is a pivot.

An answer in a table of scores gets its member's name for a label, and a fingerprint to be compared by. A
member without a column of answers is taken to have answered. So is one that was not asked, when selecting.
"""

import logging
import math
import os
import re
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from votesack.data import limits
from votesack.data.answer import (
    ABSTAIN,
    REFUSED,
    Answers,
    LabelCodes,
    is_no_answer,
    sum_tolerance,
    unlisted_label,
)
from votesack.data.examples import (
    Points,
    Sampling,
    Scores,
    SparseVotes,
    Votes,
    by_example,
    drawn,
    random_rows,
    spread,
    ticket_of,
)
from votesack.data.pool import Pool, Reading
from votesack.data.samples import sample_in, samples_among, titles_of, turns_among
from votesack.data.sheet import Expected, Header, NotNumericError, Sheet, numbers_in
from votesack.data.text import digest_of, fingerprint_of, is_summary, parse_number, reply_text
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, listed, quoted
from votesack.io.inputs import inputs_from
from votesack.io.layout import Layout, Truths, expected_votes, has_points, has_scores, sample_counts
from votesack.io.outputs import unguarded
from votesack.io.table import Block, Table, TableSource, open_table
from votesack.plugin.answer_format import AnswerFormat, Matching, recognised

MARKS = dict.fromkeys(["true", "pass", "passed", "yes"], 1.0) | dict.fromkeys(
    ["false", "fail", "failed", "no"], 0.0
)
"""The words that a score may be."""
# The square of a score must be finite too.
_LARGEST_SCORE = 1e100
# In a table of scores, an answer's code is its fingerprint, with one more bit for a refusal.
_REFUSAL, _UNPARSED = 1 << 32, -2
# Longer keys are held as their digests, so that a million answers fit in memory.
_LONGEST_KEY = 100
# The cells of each block that a format is recognised by.
_CELLS_TO_RECOGNISE = 64
# For each example: with more good answers than this outside a format, the tasks are of several kinds.
_MOST_UNPARSED = 0.01
_IS_TOTAL = "looks like a totals row; remove it"

_log = logging.getLogger("votesack")


class RereadError(Exception):
    """The table has shown how it must be read: in this `format`, or with so many `samples` of each member."""

    def __init__(self, *, format: AnswerFormat | None = None, samples: Sequence[int] = ()) -> None:
        self.format = format
        self.samples = samples


class OtherFormatError(VotesackError):
    """A truth is not in the format that `match` names."""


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
    pool = replace(pool, sampling=found.sampling, inputs=found.inputs)
    pool = pool.noted(*found.notes)
    if found.scores is not None:
        scores = Scores.of(found.scores, found.votes, found.refused)
        pool = replace(pool, scores=scores, seconds=found.seconds)
    elif reading.missing == "unasked":
        pool = replace(pool, sparse=found.sparse or SparseVotes.of(found.votes), first_sample=())
    else:
        pool = replace(pool, votes=found.votes, seconds=found.seconds)
    # An example without weight plays no part, and must not leave a fold empty.
    if pool.weights is not None and not pool.weights.all():
        pool = pool.take(np.flatnonzero(pool.weights))
    return pool, found


def read_answers(
    source: TableSource, names: Sequence[str], coder: LabelCodes | None, reading: Reading
) -> "Transcript":
    """Answers without a truth, and any that are served whole. An empty row is one where all abstain."""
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
        cells = _Cells(table, layout, coder)
        self._layout = layout
        self._are_keys = cells.matching.extracts and not layout.is_scored
        self.is_long = layout.is_long
        self.ids = {table.header.titles[place]: cells.texts[place] for place in layout.ids}
        self._truth = truths = cells.truth
        # Each member's rows, and each row's example or −1. In a wide table the rows are the examples.
        self._rows: list[Any] = [slice(None)] * len(layout.names)
        self._examples: Ints | None = None
        if layout.is_long:
            self._rows = cells.rows_by_member()
            truths = cells.truth_by_task()
            self._examples = self._examples_among(cells, truths)
        classes = _classes(layout, coder, truths)
        answers = [self._answers(cells, member, classes) for member in range(len(layout.names))]
        labels = tuple(coder.labels)
        self.notes = cells.notes()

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
        self.seconds = None if self.sparse else self._call_seconds(cells)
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
        self.inputs = None
        guesses: list[str] = []
        if layout.inputs:
            by_row = (cells.values, cells.row_numbers, self._examples)
            self.inputs, guesses = inputs_from(layout.header, layout.reading, *by_row)
        for note in self.notes:
            _log.warning("%s", note)
        # These point to no fault, and so are no warnings.
        self.notes += guesses

    def _examples_among(self, cells: "_Cells", truths: Ints) -> Ints:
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

    def _answers(self, cells: "_Cells", member: int, classes: Sequence[str]) -> Answers:
        """The member's answers. Its rows in a long table are cut down to one for each example."""
        rows = self._rows[member]
        if self._examples is None:
            return cells.answers(member, rows, classes)
        if self._layout.is_scored:
            rows = rows[cells.last_answers(rows, cells.labels(member, rows))]
        answers = cells.answers(member, rows, classes)
        kept = cells.last_answers(rows, answers.values)
        kept = kept[self._examples[rows[kept]] >= 0]
        self._rows[member] = rows[kept]
        return answers.take(kept)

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

    def _call_seconds(self, cells: "_Cells") -> Floats | None:
        """A time that is not possible, such as the −1 of a call that failed, counts as a blank."""
        if not any(columns.seconds in cells.figures for columns in self._layout.members):
            return None
        seconds = np.full((len(self._rows), len(self._truth)), np.nan)
        for member, (columns, rows) in enumerate(zip(self._layout.members, self._rows, strict=True)):
            if columns.seconds in cells.figures:
                seconds[member] = self._pivoted(member, cells.figures[columns.seconds][rows], np.nan)
        return np.where(np.isfinite(seconds) & (seconds >= 0), seconds, np.nan)

    def _add_scores(self, cells: "_Cells") -> None:
        self.scores = np.full(self.votes.codes.shape, np.nan)
        refused, unparsed = np.zeros((2, *self.scores.shape), dtype=bool)
        for member, (columns, rows) in enumerate(zip(self._layout.members, self._rows, strict=True)):
            if columns.score is not None:
                self.scores[member] = self._pivoted(member, cells.figures[columns.score][rows], np.nan)
            if columns.answer is not None:
                codes = self._pivoted(member, cells.codes[columns.answer][rows], ABSTAIN)
                refused[member], unparsed[member] = codes >= _REFUSAL, codes == _UNPARSED
        self.refused = refused if refused.any() else None
        if unparsed.any() and not np.isnan(self.scores).all():
            lowest, _ = Scores.of(self.scores, self.votes).range
            self.is_mixed = bool((self.scores[unparsed] > lowest).sum() > _MOST_UNPARSED * len(self._truth))
            # They are never served, so they earn nothing.
            self.scores[unparsed] = lowest

    def _tickets(self, cells: "_Cells") -> Floats:
        """In a long table, an example's prompt may be in any of its rows."""
        tickets = np.full(len(self._truth), np.nan)
        for column in map(cells.tickets.__getitem__, self._layout.lots):
            column = column if self._examples is None else by_example(column, self._examples, len(tickets))[0]
            tickets = np.where(np.isnan(tickets), column, tickets)
        return drawn(tickets, len(tickets), seed=0)

    def _sampled(self, cells: "_Cells", option: str) -> NDArray[Any]:
        """Each example's weight, group or time."""
        header = self._layout.header
        title = header.titles[place := self._layout.sampling[option]]
        # On its own, so that no other column has a say in its decimal mark.
        sheet = Sheet(
            Header(header.source, [title], header.separator), [cells.texts[place]], cells.row_numbers
        )
        values = {"weights": _weights, "groups": _groups, "time": _times}[option](sheet, title)
        missing = np.isnan(values)
        if (examples := self._examples) is not None:
            values, differing = by_example(values, examples, len(self._truth))
            for row in differing:
                raise sheet.mistake(title, row, "differs from an earlier row of its task")
            missing = np.isnan(values[examples]) & (examples >= 0)
        sheet.refuse(title, missing, f"is empty; every example needs a value for `{option}`")
        return values.astype(np.intp) if option == "groups" else values


class _Cells:
    """The columns that a layout names, by place, each with an entry for each row.

    Labels and figures are converted block by block, since their text would not fit in memory.

    Attributes:
        codes: The answers. In a table of scores, their fingerprints.
        figures: Scores, confidences, probabilities, costs and seconds, less any column that is not numeric.
        texts: The columns that name, weigh, group or date the examples.
        values: The inputs, and any answers that are to be served, as the table holds them.
        tickets: For the columns that lots are drawn from.
        vague: How many truths, or answers that may stand in for one, the format takes for any prose.
    """

    def __init__(self, table: Table, layout: Layout, coder: LabelCodes) -> None:
        self.matching = Matching(layout.reading.match)
        self._may_recognise = layout.reading.match is None and not layout.reading.labels
        self._unparsed = self.vague = 0
        # A log holds the digests of the ensemble's own labels too.
        self._digested = {digest_of(label): label for label in coder.labels if self.matching.extracts}
        self._layout = layout
        self._header = layout.header
        self._coder = coder
        self._notes = dict.fromkeys(layout.notes)
        self._unread: dict[int, str] = {}
        self._failed_lookups: set[int] = set()
        self._repeats = self._surplus = 0
        self.tasks = LabelCodes()
        self._workers = workers = LabelCodes()
        workers.codes_of(layout.names)
        self.row_numbers = array("I")
        self.texts: dict[int, list[str]] = {place: [] for place in (*layout.ids, *layout.sampling.values())}

        owners = layout.owners.values()
        answers = [columns.answer for columns in owners if columns.answer is not None]
        labels = answers if layout.truth is None else [layout.truth, *answers]
        is_ignored = layout.truths == "ignored"
        served = answers if is_ignored and (layout.is_scored or self.matching.extracts) else []
        unrated = {columns.score: columns.unrated for columns in owners if columns.score is not None}
        codes = [np.empty((len(labels), 0), dtype=np.int8)]
        keys = [np.empty((2, 0), dtype=np.int8)]
        figures = {place: [np.empty(0)] for columns in owners for place in columns.figures}
        scores = {place: [np.empty(0)] for place in unrated}
        tickets = {place: [np.empty(0)] for place in layout.lots}
        values = {place: [np.empty(0, dtype=object)] for place in (*layout.inputs.values(), *served)}
        # A long table repeats each prompt for every member.
        shared = dict[str, str]().setdefault
        block = None
        for block in table.blocks(keep_empty=is_ignored and not layout.is_long):
            self.row_numbers.extend(block.row_numbers)
            width = max(len(figures), len(scores))
            limits.PROBABILITY_CELLS.check(len(self.row_numbers) * width, self._header.source)
            if labels:
                codes.append(self._coded(block, labels, layout.truth))
            if layout.is_long:
                task, worker = layout.keys
                keys.append(np.vstack([block.codes([task], self.tasks), block.codes([worker], workers)]))
            elif layout.truths == "required" and layout.truth is not None:
                self._refuse_blank_truth(block, codes[-1][0])
            self._add_figures(block, figures)
            for place, parts in scores.items():
                parts.append(self._scores_in(block, place, unrated[place]))
            for place, parts in tickets.items():
                parts.append(np.array([ticket_of([cell]) for cell in block.cells(place)]))
            for place, texts in self.texts.items():
                texts += block.cells(place)
            for place, parts in values.items():
                given = (shared(cell, cell) if type(cell) is str else cell for cell in block.values(place))
                parts.append(np.fromiter(given, dtype=object))

        label_codes = np.hstack(codes)
        self.codes = dict(zip(labels, label_codes, strict=True))
        self.truth = (
            np.full(len(self.row_numbers), ABSTAIN, np.int8) if layout.truth is None else label_codes[0]
        )
        self.task_of, self._worker_of = np.hstack(keys)
        self.figures = _joined(figures) | _joined(scores)
        self.values, self.tickets = _joined(values), _joined(tickets)
        if not (is_ignored or layout.is_long):
            if block is None:
                raise self._header.mistake("there are no rows below the header")
            self._refuse_totals(block, label_codes)

    def _coded(self, block: Block, places: Sequence[int], truth: int | None) -> Ints:
        """These columns of answers as codes. One of them may hold the truth."""
        if self._layout.is_scored or self.matching.extracts:
            columns = list(map(block.values, places))
            self._recognise(columns)
            pairs = zip(places, columns, strict=True)
            coded = [list(self._found_in(block, cells, place == truth)) for place, cells in pairs]
            return np.array(coded, dtype=np.int64 if self._layout.is_scored else np.int32)
        try:
            codes = block.codes(places, self._coder)
        except VotesackError:
            # A list or an object is no label, but it is JSON.
            self._recognise(list(map(block.values, places)))
            raise
        self._recognise(codes, lambda code: self._coder.labels[code] if code >= 0 else None)
        return codes

    def _recognise(self, columns: Any, spelt: Callable[[Any], Any] = lambda cell: cell) -> None:
        """Each block is looked at, since a table may be sorted by its kinds of task."""
        if self._may_recognise:
            rows = len(columns[0])
            cells = (
                divmod(cell, rows) for cell in random_rows(len(columns) * rows, _CELLS_TO_RECOGNISE).tolist()
            )
            if found := recognised([spelt(columns[column][row]) for column, row in cells]):
                raise RereadError(format=found)

    def _found_in(self, block: Block, cells: Sequence[Any], is_truth: bool) -> Iterator[int]:
        """The code of each cell's answer, as the format finds it."""
        may_be_truth = is_truth or (self._layout.truths == "optional" and not self._layout.is_scored)
        of_any_prose = self.matching.format and self.matching.format.key("Any prose.")
        for number, cell in zip(block.row_numbers, cells, strict=True):
            label = self.matching.label(cell, is_truth=is_truth)
            self.vague += may_be_truth and label == of_any_prose != reply_text(cell)
            if is_unparsed := not (label or is_no_answer(cell)):
                if is_truth:
                    raise OtherFormatError(
                        f"{self._header.source}, row {number}: the truth {quoted(cell)} is not in the format "
                        "that `match` names; mend it, or compare such ones as text with `match.strict=False`"
                    )
                self._unparsed += 1
            if not self._layout.is_scored:
                yield self._code_of(label)
            elif label:
                yield fingerprint_of(label) + _REFUSAL * (label == REFUSED)
            else:
                yield _UNPARSED if is_unparsed else ABSTAIN

    def _code_of(self, key: str) -> int:
        # A key that may be one of a few classes must stay as it is, to be known in serving.
        may_be_a_class = key in self._coder or len(self._coder.labels) <= limits.CLOSED_LABELS.most
        if len(key) > _LONGEST_KEY and self._layout.truths == "required" and not may_be_a_class:
            return self._coder[digest_of(key)]
        return self._coder[self._digested.get(key, key)]

    def notes(self) -> list[str]:
        counted = {
            "rows repeat a worker's task; the last answer is taken": self._repeats,
            "rows repeat a task beyond its worker's samples, and are left out": self._surplus,
            "replies are not in the format that is compared, and count as no answer": self._unparsed,
        }
        found = (f"{self._header.source}: {count:,} {what}" for what, count in counted.items() if count)
        return [*self._notes, *found]

    def rows_by_member(self) -> list[Any]:
        """Each member's rows in a long table. A worker's repeats of a task are its samples, in turn."""
        source, layout, workers = self._header.source, self._layout, self._workers
        for title, key in ("task", self.task_of), ("worker", self._worker_of):
            if (key == ABSTAIN).any():
                raise self._header.mistake(f"the {title} is empty", self.row_numbers[key.argmin()])
        counts = np.bincount(self._worker_of, minlength=len(workers.labels))
        parts = np.split(np.argsort(self._worker_of, kind="stable"), counts.cumsum()[:-1])
        by_worker = dict(zip(workers.labels, parts, strict=True))
        found = [by_worker[workers.labels[workers[name]]] for name in layout.names]
        for member, (name, number) in enumerate(map(sample_in, layout.names)):
            if not found[member].size and (rows := by_worker.get(name)) is not None:
                turns = turns_among(self.task_of[rows])
                found[member] = rows[turns == number - 1]
                if f"{name}#{number + 1}" not in layout.names:
                    self._surplus += int((turns >= number).sum())
        is_crowd = layout.reading.missing == "unasked" and not layout.is_scored
        if not (layout.reading.is_served or is_crowd):
            samples = list(map(partial(self._samples_in, by_worker), layout.names, found))
            if max(samples) > 1:
                raise RereadError(samples=samples)
        absent = [name for name, rows in zip(layout.names, found, strict=True) if not rows.size]
        if absent and layout.truths == "required":
            raise VotesackError(f"{source}, column 'worker': there is no row for the member {listed(absent)}")
        if len(absent) == len(found):
            _log.warning("%s: it has no row for %s, so all abstain", source, listed(absent))
        return found

    def _samples_in(self, by_worker: Mapping[str, Ints], name: str, rows: Ints) -> int:
        """A member's samples: its repeats or, if it has no rows, the workers that are titled so."""
        if not rows.size:
            return max(1, sum(title in by_worker for title in titles_of(name, limits.SAMPLES.most)))
        columns, tasks = self._layout.owners[""], self.task_of[rows]
        if sample_in(name)[1] or not (turns := turns_among(tasks)).any():
            return 1
        given = [
            *self.codes.values(),
            *(self.figures[place] for place in (columns.score,) if place is not None),
        ]
        firsts = spread(rows[turns == 0], tasks[turns == 0], tasks.max() + 1, 0)[tasks]
        return samples_among(turns, all(np.array_equal(cells[rows], cells[firsts], True) for cells in given))

    def truth_by_task(self) -> Ints:
        """From a long table's own column, or from a table of truths, which may add tasks without votes."""
        header = self._header
        tasks, truths, row_numbers = self.task_of, self.truth, self.row_numbers
        if (source := self._layout.truth_table) is not None:
            titles = {"truth", "label"}
            with open_table(
                source, Expected("truth", {"task", *titles}, limits.VOTE_CELLS, whole=titles)
            ) as table:
                header = table.header
                title = "label" if header.has("label") and not header.has("truth") else "truth"
                task, label = header.places(["task", title])
                parts = [np.empty((3, 0), dtype=np.int32)]
                for block in table.blocks():
                    codes = (block.codes([task], self.tasks), self._coded(block, [label], label))
                    parts.append(np.vstack([*codes, [block.row_numbers]]))
            tasks, truths, row_numbers = np.hstack(parts)
        truth, differing = by_example(truths, tasks, len(self.tasks.labels))
        for row in differing:
            name = quoted(self.tasks.labels[tasks[row]])
            raise header.mistake(f"the task {name} has another truth in an earlier row", row_numbers[row])
        return truth.astype(np.intp)

    def last_answers(self, rows: Ints, labels: Ints) -> Ints:
        """Of a worker's rows for each task: the place of the last with an answer, or else of the last."""
        best_first = len(rows) - 1 - np.argsort(labels[::-1] < 0, kind="stable")
        last = best_first[np.unique(self.task_of[rows[best_first]], return_index=True)[1]]
        self._repeats += len(rows) - len(last)
        return last

    def labels(self, member: int, rows: Any) -> Any:
        """The member's codes on these rows; None if only its probabilities tell them."""
        columns = self._layout.members[member]
        codes = None if columns.answer is None else self.codes[columns.answer][rows]
        if not self._layout.is_scored:
            return codes
        is_answered = np.ones(len(self.truth[rows]), dtype=bool) if codes is None else codes >= 0
        if self._layout.reading.missing == "unasked" and columns.score is not None:
            is_answered |= np.isnan(self.figures[columns.score][rows])
        return np.where(is_answered, member, ABSTAIN)

    def answers(self, member: int, rows: Any, classes: Sequence[str]) -> Answers:
        """The member's answers on these rows."""
        name = quoted(self._layout.names[member])
        columns = self._layout.members[member]

        def refuse(wrong: Any, problem: Callable[[int], str]) -> None:
            for row in np.flatnonzero(wrong).tolist():
                number = np.array(self.row_numbers)[rows][row]
                raise VotesackError(f"{self._header.source}, row {number}, member {name}: {problem(row)}")

        def figure(place: int | None) -> Floats | None:
            numbers = self.figures[place][rows] if place in self.figures else None
            return None if numbers is None or np.isnan(numbers).all() else numbers

        values = self.labels(member, rows)
        confidence, cost = figure(columns.confidence), figure(columns.cost)
        if cost is not None:
            refuse((cost < 0) | np.isinf(cost), lambda row: f"a cost of {cost[row]:g} is not possible")
        places, remarks = columns.probabilities_among(self._coder, self._header, self._unread)
        self._notes |= dict.fromkeys(remarks)
        unread = [self._unread[place] for place in places.values() if place in self._unread]
        # With one column unreadable, the others would pass for a top-k list.
        if values is not None and (unread or all(figure(place) is None for place in places.values())):
            fingerprints = None
            if self._layout.is_scored and columns.answer is not None:
                codes = self.codes[columns.answer][rows]
                fingerprints = np.where(codes < 0, ABSTAIN, codes % _REFUSAL)
            return Answers(values, confidence, cost=cost, fingerprints=fingerprints)
        if unread:
            raise VotesackError(f"{unread[0]}; so {name} has no answers")
        chances = np.column_stack([self.figures[place][rows] for place in places.values()])
        answers = _with_probabilities(values, chances, list(places), classes, self._coder, refuse)
        return replace(answers, confidence=confidence, cost=cost)

    def _add_figures(self, block: Block, figures: dict[int, list[Floats]]) -> None:
        for place in list(figures):
            try:
                numbers, failed_row = numbers_in(block.cells(place), block.row_numbers)
            except NotNumericError as error:
                del figures[place]
                self._unread[place] = self._header.note(place, f"is ignored, since {error}")
                self._notes[self._unread[place]] = None
                continue
            figures[place].append(numbers)
            if failed_row is not None and place not in self._failed_lookups:
                self._failed_lookups.add(place)
                remark = f"has '#N/A' in row {failed_row}; such cells count as blank"
                self._notes[self._header.note(place, remark)] = None

    def _scores_in(self, block: Block, place: int, unrated: int | None = None) -> Floats:
        where = self._header.where(place)
        try:
            scores, _ = numbers_in(block.cells(place), block.row_numbers, MARKS)
        except NotNumericError as error:
            raise VotesackError(f"{where}: {error}, nor true or false") from None
        for row in np.flatnonzero(np.abs(scores) > _LARGEST_SCORE).tolist():
            raise VotesackError(f"{where}: the score in row {block.row_numbers[row]} is too large")
        if unrated is None:
            return scores
        return np.where(np.isnan(scores), self._scores_in(block, unrated), scores)

    def _refuse_blank_truth(self, block: Block, truth: Ints) -> None:
        for row in np.flatnonzero(truth == ABSTAIN).tolist():
            if is_summary(first := block.cells(0)[row]):
                raise self._header.mistake(f"{quoted(first)} {_IS_TOTAL}", block.row_numbers[row])
            raise VotesackError(
                f"{self._header.source}, row {block.row_numbers[row]}, column 'truth': the cell is empty; "
                "fill it in, remove the row, or use `infer_truth` or `reference`"
            )

    def _refuse_totals(self, last: Block, codes: Ints) -> None:
        """Refuse a last row of totals. "Total" can be a real label or category, but then it recurs."""
        *earlier, first = last.cells(0)
        if self._layout.is_scored and is_summary(first) and first not in earlier:
            raise self._header.mistake(f"{quoted(first)} {_IS_TOTAL}", last.row_numbers[-1])
        for cell in () if self._layout.truth is None else (first, last.cells(self._layout.truth)[-1]):
            if is_summary(cell) and codes.shape[1] > 1 and not (codes[:, :-1] == codes[0, -1]).any():
                raise self._header.mistake(f"{quoted(cell)} {_IS_TOTAL}", last.row_numbers[-1])


def _joined(parts: dict[int, list[NDArray[Any]]]) -> dict[int, NDArray[Any]]:
    """Each column's blocks end to end. They are let go one by one, so that the table is never held twice."""
    return {place: np.concatenate(parts.pop(place)) for place in list(parts)}


def _classes(layout: Layout, coder: LabelCodes, truths: Ints) -> Sequence[str]:
    """The labels that are possible, so that one without a column of probabilities can be told."""
    codes = set(range(coder.known))
    # A saved ensemble knows its classes, however the new truths are spelt.
    if coder.known <= 1:
        codes |= set(np.unique(truths).tolist()) - {ABSTAIN}
    classes = layout.reading.labels or [coder.labels[code] for code in codes]
    return classes if len(classes) > 1 else coder.labels


def _with_probabilities(
    values: Ints | None,
    chances: Floats,
    labels: list[str],
    classes: Sequence[str],
    coder: LabelCodes,
    refuse: Callable[[Any, Callable[[int], str]], None],
) -> Answers:
    """Answers with `chances`, rows × `labels`, completed and checked. A blank is the likeliest label."""
    codes = [coder[label] for label in labels]
    given = np.full(len(chances), ABSTAIN) if values is None else values
    if rest := unlisted_label(set(labels), classes):
        chances = np.column_stack([chances, (1 - chances.sum(axis=1)).clip(0)])
        codes.append(coder[rest])
    elif len(classes) > 1 and set(labels) == set(classes):
        # Where only one label lacks a probability, and it may be the answer, it gets what the others leave.
        is_gap = np.isnan(chances)
        rows = np.flatnonzero(is_gap.sum(axis=1) == 1)
        gaps = is_gap[rows].argmax(axis=1)
        may_be_answer = (given[rows] < 0) | (given[rows] == np.array(codes)[gaps])
        rows, gaps = rows[may_be_answer], gaps[may_be_answer]
        chances[rows, gaps] = (1 - np.nansum(chances[rows], axis=1)).clip(0)
    elif values is None and len(codes) == 1:
        problem = (
            f"only {quoted(coder.labels[codes[0]])} has a probability, which does not tell the answer here; "
            "add a column of answers, or one for each label"
        )
        refuse(chances[:, 0] < 0.5, lambda _: problem)
    is_negative = (chances < 0).any(axis=1)
    refuse(is_negative, lambda _: "a probability is negative; log probabilities go in a confidence")
    total = np.nansum(chances, axis=1)
    slack = sum_tolerance(len(codes))
    is_complete = (chances > 0).all(axis=1) & (1 < len(coder.labels) <= len(codes))
    is_off = (total > 1 + slack) | (is_complete & (total < 1 - slack))
    refuse(is_off, lambda row: f"its probabilities sum to {total[row]:.4g}, not 1")
    likeliest = np.where(total > 0, np.array(codes)[np.nan_to_num(chances).argmax(axis=1)], ABSTAIN)
    chances[total == 0] = np.nan
    return Answers(np.where(given < 0, likeliest, given), probabilities=chances, listed=codes)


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
