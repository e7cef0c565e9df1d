"""A votes table's columns as arrays with an entry for each row, and each member's answers among them."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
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
    by_example,
    random_rows,
    ticket_of,
)
from votesack.data.sheet import Expected, NotNumericError, numbers_in
from votesack.data.text import digest_of, fingerprint_of, is_summary, reply_text
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, quoted
from votesack.io.layout import Layout
from votesack.io.table import Block, Table, open_table
from votesack.plugin.answer_format import AnswerFormat, Matching, recognised

MARKS = dict.fromkeys(["true", "pass", "passed", "yes"], 1.0) | dict.fromkeys(
    ["false", "fail", "failed", "no"], 0.0
)
"""The words that a score may be."""
# The square of a score must be finite too.
_LARGEST_SCORE = 1e100
REFUSAL = 1 << 32
"""In a table of scores, an answer's code is its fingerprint. This bit is added for a refusal."""
UNPARSED = -2
"""In a table of scores, the code of a reply that is not in the format."""
# Longer keys are held as their digests, so that a million answers fit in memory.
_LONGEST_KEY = 100
# The cells of each block that a format is recognised by.
_CELLS_TO_RECOGNISE = 64
_IS_TOTAL = "looks like a totals row; remove it"


class RereadError(Exception):
    """The table must be read again: in this `format`, or with so many `samples` of each member."""

    def __init__(self, *, format: AnswerFormat | None = None, samples: Sequence[int] = ()) -> None:
        self.format = format
        self.samples = samples


class OtherFormatError(VotesackError):
    """A truth is not in the format that `match` names."""


class Cells:
    """The columns that a layout names, by place, each with an entry for each row.

    Labels and figures are converted block by block, since their text would not fit in memory.

    Attributes:
        codes: The answers. In a table of scores, their fingerprints.
        figures: Scores, confidences, probabilities, costs and seconds, less any column that is not numeric.
        texts: The columns that name, weigh, group or date the examples.
        values: The inputs, and any answers that are to be served, as the table holds them.
        tickets: The `ticket_of` each cell, in the columns that a random draw is seeded by.
        task_of, worker_of: In a long table, each row's code among the `tasks` and the `workers`.
        unparsed: How many replies are not in the format.
        vague: How many truths, or answers that may stand in for one, get the same key as any prose would.
    """

    def __init__(self, table: Table, layout: Layout, coder: LabelCodes) -> None:
        self.matching = Matching(layout.reading.match)
        self._may_recognise = layout.reading.match is None and not layout.reading.labels
        self.unparsed = self.vague = 0
        # A log holds the digests of the ensemble's own labels too.
        self._digested = {digest_of(label): label for label in coder.labels if self.matching.extracts}
        self._layout = layout
        self._header = layout.header
        self._coder = coder
        self.notes = dict.fromkeys(layout.notes)
        self._unread: dict[int, str] = {}
        self._failed_lookups: set[int] = set()
        self.tasks = LabelCodes()
        self.workers = LabelCodes()
        self.workers.codes_of(layout.names)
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
                keys.append(np.vstack([block.codes([task], self.tasks), block.codes([worker], self.workers)]))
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
        no_truths = np.full(len(self.row_numbers), ABSTAIN, np.int8)
        self.truth = no_truths if layout.truth is None else label_codes[0]
        self.task_of, self.worker_of = np.hstack(keys)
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
        """Look for a format in some cells. It is done in each block, since a table may be sorted by task."""
        if self._may_recognise:
            rows = len(columns[0])
            cells = random_rows(len(columns) * rows, _CELLS_TO_RECOGNISE).tolist()
            if found := recognised([spelt(columns[cell // rows][cell % rows]) for cell in cells]):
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
                self.unparsed += 1
            if not self._layout.is_scored:
                yield self._code_of(label)
            elif label:
                yield fingerprint_of(label) + REFUSAL * (label == REFUSED)
            else:
                yield UNPARSED if is_unparsed else ABSTAIN

    def _code_of(self, key: str) -> int:
        # A key that may be one of a few classes must stay as it is, to be known in serving.
        may_be_a_class = key in self._coder or len(self._coder.labels) <= limits.CLOSED_LABELS.most
        if len(key) > _LONGEST_KEY and self._layout.truths == "required" and not may_be_a_class:
            return self._coder[digest_of(key)]
        return self._coder[self._digested.get(key, key)]

    def truth_by_task(self) -> Ints:
        """From a long table's own column, or from a table of truths, which may add tasks without votes."""
        header = self._header
        tasks, truths, row_numbers = self.task_of, self.truth, self.row_numbers
        if (source := self._layout.truth_table) is not None:
            titles = {"truth", "label"}
            expected = Expected("truth", {"task", *titles}, limits.VOTE_CELLS, whole=titles)
            with open_table(source, expected) as table:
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
        self.notes |= dict.fromkeys(remarks)
        unread = [self._unread[place] for place in places.values() if place in self._unread]
        # With one column unreadable, the others would pass for a top-k list.
        if values is not None and (unread or all(figure(place) is None for place in places.values())):
            fingerprints = None
            if self._layout.is_scored and columns.answer is not None:
                codes = self.codes[columns.answer][rows]
                fingerprints = np.where(codes < 0, ABSTAIN, codes % REFUSAL)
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
                self.notes[self._unread[place]] = None
                continue
            figures[place].append(numbers)
            if failed_row is not None and place not in self._failed_lookups:
                self._failed_lookups.add(place)
                remark = f"has '#N/A' in row {failed_row}; such cells count as blank"
                self.notes[self._header.note(place, remark)] = None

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
