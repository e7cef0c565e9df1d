"""A recording's tables: the data that goes in, and the members and votes that come out.

Rows wait on disk at both ends, so that memory does not grow with their length.
"""

import csv
import io
import json
import logging
import marshal
import os
import zlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import SpooledTemporaryFile, TemporaryFile
from typing import IO, Any, TypeAlias

import numpy as np

from votesack.data import limits
from votesack.data.answer import label_of
from votesack.data.call import Call
from votesack.data.examples import Inputs
from votesack.data.pool import Pool, Reading
from votesack.data.samples import titles_of
from votesack.data.sheet import EveryTitle, Expected, Header
from votesack.data.text import ID_TITLE, as_text, fold, plain, words
from votesack.data.types import Ints
from votesack.errors import VotesackError, listed, quoted
from votesack.io.inputs import column_of, guessed_kind
from votesack.io.layout import UNRATED, splits
from votesack.io.outputs import PoolFolder, guarded, storable, unguarded, writing
from votesack.io.pool import MATCH_COLUMN, pool_from
from votesack.io.table import TableSource, open_table
from votesack.plugin.answer_format import Matching, recognised
from votesack.plugin.featurizer import Featurizer
from votesack.policy.ensemble import SETUP_COLUMN
from votesack.runtime.check import Check
from votesack.runtime.conversation import examples_in, tasks_in
from votesack.runtime.judge import Grader
from votesack.runtime.member import JUDGED, Member, ModelsConfig
from votesack.runtime.rows import (
    CONVERSATION_TITLES,
    ID,
    MESSAGES,
    PROMPT,
    TRUTH,
    Row,
    Template,
    Truths,
    cells_of,
    chat_in,
    checked_prompt,
    logged_response,
    unpacked,
    usual_title,
)

Data: TypeAlias = "TableSource | list[dict[str, Any]]"

EXPECTED_ANSWER = "expected_answer"
"""The truth's title beside scores, which a column `truth` would switch off."""
# Beside its probabilities, a member has the answer, its confidence, its cost and its seconds.
_OTHER_COLUMNS = 4
# Even a member of use on only a fifth of the rows shows that in so many, 99 times in 100.
_ROWS_BEFORE_A_WARNING = 20
# Enough to see which turns many rows repeat.
_ROWS_FOR_EXAMPLES = 500
_BYTES_IN_MEMORY = 2**23

_log = logging.getLogger("votesack")


def needed_columns(config: ModelsConfig) -> list[str]:
    """The templates' columns. Functions take `prompt` if the usual template, which a judge sees, does."""
    usual = Template(config.template).columns
    needed = [PROMPT] if PROMPT in usual else []
    has_model_as_judge = config.judge and config.judge.chats
    for connector in config.members.values():
        if connector.chats or has_model_as_judge:
            needed += Template(connector.template).columns if connector.template else usual
    if config.judge and config.judge.template:
        needed += [name for name in Template(config.judge.template).columns if name not in (JUDGED, PROMPT)]
    return list({name.casefold(): name for name in needed}.values())


class Spool:
    """Numbered records of plain data. Unless they are few, they go to a temporary file in the folder."""

    def __init__(self, folder: Path | None = None) -> None:
        self._file = SpooledTemporaryFile(_BYTES_IN_MEMORY, dir=str(folder) if folder else None)  # noqa: SIM115
        self._offsets = array("q")
        self._sizes = array("q")
        self._end = 0
        self._is_at_the_end = True
        self.count = 0

    def put(self, number: int, record: Any) -> None:
        if (more := number + 1 - len(self._offsets)) > 0:
            self._offsets.frombytes(zeros := bytes(more * self._offsets.itemsize))
            self._sizes.frombytes(zeros)
        if not self._is_at_the_end:
            # Each seek empties the file's buffer.
            self._file.seek(self._end)
            self._is_at_the_end = True
        self.count += not self._sizes[number]
        self._offsets[number] = self._end
        self._sizes[number] = size = self._file.write(marshal.dumps(record))
        self._end += size

    def get(self, number: int) -> Any:
        """None if there is no such record."""
        if number >= len(self._sizes) or not self._sizes[number]:
            return None
        self._is_at_the_end = False
        self._file.seek(self._offsets[number])
        return marshal.loads(self._file.read(self._sizes[number]))

    def close(self) -> None:
        self._file.close()

    def numbers(self) -> Iterator[int]:
        return (number for number, size in enumerate(self._sizes) if size)


class Dataset:
    """The rows to ask about. All are read and checked before the first call is paid for.

    Attributes:
        titles: As the table spells them, except for `prompt`, `truth` and `id`. Conversations are unpacked.
        responses: With `keeps_responses`, how many rows have a logged one. It is then no truth.
        responders: The models that those name.
        faults: With `keeps_faulty`, by number: a sentence for each row whose prompt cannot be sent.
    """

    def __init__(
        self,
        data: Data,
        spool: Spool,
        needed: Sequence[str],
        truths: Truths,
        *,
        keeps_responses: bool = False,
        keeps_faulty: bool = False,
    ) -> None:
        """`needed` are the columns that it must have."""
        source = _columns_of(data) if isinstance(data, list) else data
        self.responses = 0
        self.responders: set[str] = set()
        self.faults: dict[int, str] = {}
        self._keeps_responses = keeps_responses
        self._keeps_faulty = keeps_faulty
        self._spool = spool
        self._truths = truths
        self._hashes = array("L")
        self._quotes_messages = MESSAGES in map(words, needed)
        known = {*map(words, needed), PROMPT, TRUTH, ID, *CONVERSATION_TITLES}
        with open_table(source, Expected("data", known, limits.VOTE_CELLS, whole=EveryTitle())) as table:
            header = table.header
            self.source = header.source
            places = {usual_title(title): header.place(title) for title in header.titles if title}
            if len(set(map(words, places))) < sum(map(bool, header.titles)):
                raise VotesackError(f"{self.source}: two columns differ only in their spelling; rename one")
            titles: dict[str, None] = {}
            # Without ids, and in a program, labels are found by position, so an empty row keeps its place.
            is_by_position = not (any(map(_is_an_id, places)) and isinstance(source, str | os.PathLike))
            for block in table.blocks(keep_empty=keeps_faulty and is_by_position):
                columns = [block.values(place) for place in places.values()]
                for row_number, *values in zip(block.row_numbers, *columns, strict=True):
                    row, response = self._row_of(row_number, zip(places, values, strict=True))
                    titles |= dict.fromkeys(row)
                    self._add(row_number, row, response, needed)
        if len(self) == len(self.faults):
            cause = (
                f"no row can be sent. The first: {self.faults[0]}"
                if self.faults
                else "there are no rows below the header"
            )
            raise VotesackError(f"{self.source}: {cause}")
        self.titles = list(titles)
        self.id_title = ID if ID in titles else next(filter(_is_an_id, titles), None)

    def __len__(self) -> int:
        return len(self._hashes)

    def __getitem__(self, number: int) -> Row:
        return Row(self._spool.get(number)[0])

    def response(self, number: int) -> Any:
        """The row's logged response as a chat completion, if it was kept."""
        return self._spool.get(number)[1]

    def shuffled(self) -> Ints:
        """The rows' numbers. Data is often sorted, and a run that stops early should leave a fair sample.

        The order goes by the rows' content, so that it stays as more rows are added.
        """
        return np.argsort(self._hashes, kind="stable")

    def _row_of(self, row_number: int, cells: Iterable[tuple[str, Any]]) -> tuple[Row, Any]:
        row, title, response = Row(), None, None
        try:
            for title, value in cells:
                row[title] = unguarded(plain(value))
            title = None
            if self._quotes_messages and (truth := as_text(row.get(TRUTH)).strip()):
                _refuse_two_truths(truth, unpacked(row.without(TRUTH)).get(TRUTH))
            response = logged_response(row) if self._keeps_responses else None
            row = unpacked(row, with_reference=not self._keeps_responses)
            if (title := PROMPT) in row:
                row[PROMPT] = checked_prompt(row)
            if (title := TRUTH) in row:
                row[TRUTH] = self._truths.spelt(row[TRUTH])
        except (TypeError, RecursionError) as error:
            if not self._keeps_faulty:
                column = f", column {quoted(title)}" if title else ""
                raise VotesackError(f"{self.source}, row {row_number}{column}: {error}") from None
            self.faults[len(self)] = f"Its {title or 'conversation'} was not sent: {error}."
            row[PROMPT] = ""
        return row, response

    def _add(self, row_number: int, row: Row, response: Any, needed: Sequence[str]) -> None:
        if (missing := [title for title in needed if title not in row]) and len(self) not in self.faults:
            if len(self) > len(self.faults):
                raise VotesackError(
                    f"{self.source}, row {row_number}: it has no {listed(missing)}, and no turns"
                )
            try:
                Header(self.source, list(row)).places(needed)
            except VotesackError as error:
                raise VotesackError(f"{error}. The config's templates need {listed(needed)}") from None
        self._spool.put(len(self._hashes), (dict(row), response))
        if response:
            self.responses += 1
            self.responders.add(as_text(response.get("model")))
        content = row.get(PROMPT) or as_text([value for title, value in row.items() if title != TRUTH])
        self._hashes.append(zlib.crc32(content.encode(errors="replace")))


def _is_an_id(title: str) -> bool:
    return bool(ID_TITLE.fullmatch(fold(title)))


def _columns_of(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    if not (rows and all(isinstance(row, Mapping) for row in rows)):
        raise VotesackError('data: a list should hold a mapping for each row, such as {"prompt": "Hello"}')
    titles = dict.fromkeys(title for row in rows for title in row)
    return {title: [row.get(title) for row in rows] for title in titles}


def _refuse_two_truths(truth: str, last_turn: str | None) -> None:
    if last_turn not in (None, truth):
        raise TypeError(
            "its `truth` is not its last turn, which {messages} leaves out as the reference answer. To ask "
            "about a whole chat, give its column another title, such as `transcript`"
        )


@dataclass
class MemberFigures:
    """What one member's calls add up to, on the complete rows."""

    endings: set[str] = field(default_factory=set)
    """What follows its name in the titles of the columns that have any cell."""
    calls: int = 0
    objections: Counter[str] = field(default_factory=Counter)
    costed: int = 0
    spent: float = 0.0
    """The calls whose cost is known, and the sum of that."""
    rated: int = 0
    credit: float = 0.0
    """The rows that have a truth or a score, and the sum of its hits or of its scores."""
    blanks: int = 0
    unrated: int = 0
    """In a scored pool: its blanks, and its answers that the judge gave no score."""
    failures: int = 0
    first_failure: str = ""
    bare_labels: int = 0
    problems: Counter[str] = field(default_factory=Counter)
    stray: str | None = None
    """One of its answers that was none of the labels, quoted."""
    miss: str | None = None
    """One of its wrong answers beside the truth, quoted."""

    @property
    def mean_cost(self) -> float:
        return self.spent / self.costed


class Results:
    """The complete rows of a recording, and each member's figures on them.

    Attributes:
        members: Each at each of its samples. `tallies` adds those up.
        are_marks: Whether every score is 0 or 1.
        without_truth: How many rows have no truth.
    """

    def __init__(
        self, dataset: Dataset, members: Sequence[Member], judge: Grader | None, check: Check, rows: Spool
    ) -> None:
        self.dataset = dataset
        self.judge = judge
        self.rows = rows
        self.members = members
        self.tallies = {member.origin: MemberFigures() for member in members}
        self._check = check
        self.is_scored = judge is not None
        self.are_marks = True
        self.without_truth = 0
        # What an answer without a score counts as, so that it never helps its member.
        self._lowest_score = judge.scale.lowest if judge and judge.scale else 0.0
        sample = [dataset[number] for number in dataset.shuffled()[:_ROWS_FOR_EXAMPLES].tolist()]
        self._examples = examples_in([chat for row in sample if judge and (chat := chat_in(row))])
        self._matching = check.matching
        if not (judge or check.spec or members[0].labels) and (
            found := recognised([row.get(TRUTH) for row in sample])
        ):
            # As `select` will compare them.
            self._matching = Matching(found.model_copy(update={"strict": False}).spec)
        self._titles: set[str] = set()
        self._later_turns = 0
        self._unread_verdicts = 0
        self._first_unread_verdict = ""
        self._priced = next((member for member in members if member.has_price), None)
        self._timed: Member | None = None

    @property
    def is_timed(self) -> bool:
        return self._timed is not None

    def check_unit(self, member: Member, call: Call) -> None:
        """Raises if some costs are prices and others are seconds."""
        if call.reply and member.is_timed(call.reply):
            self._timed = self._timed or member
        else:
            self._priced = self._priced or member
        if self._priced and self._timed:
            raise mixed_units(priced=self._priced, timed=self._timed)

    def add(
        self,
        number: int,
        row: Row,
        calls: Iterable[tuple[Member, Call]],
        verdicts: Mapping[Call, Sequence[Any]],
    ) -> None:
        """Take a complete row: each member's call, with the judge's verdicts on it."""
        truth = "" if (given := row.get(TRUTH)) is None else storable(label_of(as_text(given)))
        expected = truth and self._matching.label(truth, is_truth=True)
        self.without_truth += not truth
        if self.is_scored and (chat := chat_in(row)):
            self._later_turns += len(tasks_in(chat, self._examples)) > 1
        row_cells: dict[str, Any] = {}
        for member, call in calls:
            tally, label = self.tallies[member.origin], call.answer.label
            cells = self._answer_cells(member, call)
            if call.seconds is not None:
                cells[f"{member.name}_seconds"] = round(call.seconds, 6)
            if verdicts.get(call) and (score := self._score(verdicts[call][-1], label)) is not None:
                cells[f"{member.name}_score"] = score
                tally.rated += 1
                tally.credit += score
            elif self.is_scored:
                cells[f"{member.name}_{UNRATED}"] = True
                tally.unrated += 1
            elif truth:
                tally.rated += 1
                is_right = label == expected == truth or self._matching.label(label) == expected
                tally.credit += is_right
                if tally.miss is None and label is not None and not is_right:
                    tally.miss = f"{quoted(label)} for {quoted(truth)}"
            if not cells.keys() <= self._titles:
                self._titles.update(cells)
                tally.endings.update(title.removeprefix(member.name) for title in cells)
                limits.CLOSED_LABELS.check(len(tally.endings) - _OTHER_COLUMNS, f"the member {member.title}")
            row_cells |= cells
        self.rows.put(number, row_cells)

    def quality(self, member: Member) -> float | None:
        """The member's accuracy or its mean score."""
        tally = self.tallies[member]
        credit = tally.credit + tally.unrated * self._lowest_score
        return credit / (tally.rated + tally.unrated) if tally.rated else None

    def notes_on_members(self) -> Iterator[str]:
        for member, tally in self.tallies.items():
            yield from _notes_on(member, tally)

    def notes(self) -> Iterator[str]:
        yield from self.notes_on_members()
        yield from self._notes_on_the_judge()
        if self.is_timed:
            yield "No member has a price, so costs are the measured seconds of a call."
        if self.is_scored and TRUTH in self.dataset.titles:
            yield f"The truths are in the column '{EXPECTED_ANSWER}', so that the scores count."
        if self._later_turns:
            yield (
                f"{self._later_turns:,} rows have earlier turns. A selection routes each by its last, but "
                "serving keeps a conversation with its member, which may cost more. If those turns are only "
                "examples, serve with --no-sticky."
            )
        if self.without_truth and not self.is_scored:
            yield f"{self.without_truth:,} rows have no truth; select with `infer_truth` or `reference`."

    def write(self, folder: PoolFolder) -> None:
        # Beside the pool, since the usual temporary folder may be held in memory.
        with writing(folder.votes), TemporaryFile(dir=folder.votes.parent) as votes:
            write_rows(members := io.BytesIO(), self._members_rows())
            write_rows(votes, self._votes_rows())
            folder.write(members.getvalue(), votes)

    def pool(self, reference: str) -> Pool:
        """The answers alone, as the written tables would give them, with this member's as the truths."""
        rows = list(map(self.rows.get, self.rows.numbers()))
        titles = [title for member in self.members for title in self._titles_of(member)]
        votes = {title: [row.get(title) for row in rows] for title in titles}
        members = {title: cells for title, *cells in zip(*self._members_rows(), strict=True)}
        reading = Reading(reference=reference, labels=self.members[0].labels, missing="abstain")
        return pool_from(members, votes, None, reading, warns=False)

    def _members_rows(self) -> list[list[Any]]:
        has_figure = all(tally.rated for tally in self.tallies.values())
        figure = ["accuracy" if self.are_marks else "score"] if has_figure else []
        match = [json.dumps(spec) if isinstance(spec, dict) else spec for spec in [self._check.spec] if spec]
        rows = [["name", "cost", *figure, SETUP_COLUMN, *[MATCH_COLUMN] * len(match)]]
        for member, tally in self.tallies.items():
            if not tally.costed:
                raise VotesackError(
                    f"{member.title} is priced by the token, but its replies count none; give it a `cost` "
                    "for each call. Its answers are kept, so that pays for nothing"
                )
            quality = [f"{self.quality(member):.12g}"] if has_figure else []
            setup = member.setup(
                is_timed=self.is_timed, check=self._check.digest, examples=self._examples
            ).model_dump_json()
            rows.append([member.name, f"{tally.mean_cost:.12g}", *quality, setup, *match])
        return rows

    def _votes_rows(self) -> Iterator[list[Any]]:
        """The header, and then the complete rows in the data's order. Without ids, rows are numbered."""
        titles, has_ids = self.dataset.titles, bool(self.dataset.id_title)
        carried = [EXPECTED_ANSWER if title == TRUTH and self.is_scored else title for title in titles]
        answered = [title for member in self.members for title in self._titles_of(member)]
        answered += filter(self._titles.__contains__, (f"{member.name}_seconds" for member in self.members))
        unrated = [f"{member.name}_{UNRATED}" for member in self.members] if self.is_scored else []
        yield carried + answered if has_ids else [ID, *carried, *answered]
        for number in self.rows.numbers():
            given, cells = self.dataset[number], self.rows.get(number)
            cells |= {title: self._lowest_score for title in unrated if title in cells}
            row = [*map(as_text, map(given.get, titles)), *map(cells.get, answered)]
            yield row if has_ids else [number + 1, *row]

    def inputs(self) -> Inputs | None:
        """The data's columns that can be inputs, as they would be read from the votes."""
        titles = [title for title in self.dataset.titles if title not in (TRUTH, MESSAGES)]
        cells: dict[str, list[str]] = {title: [] for title in titles}
        for number in self.rows.numbers():
            row = self.dataset[number]
            for title, column in cells.items():
                column.append(storable(as_text(row.get(title))))
        columns, featurizers = {}, {}
        for title, column in cells.items():
            options = {"kind": guessed_kind(title, column)}
            with suppress(VotesackError):
                columns[title] = column_of(column, Featurizer.of(options).takes, title, range(len(column)))
                featurizers[title] = options
        return Inputs(columns, featurizers) if columns else None

    @property
    def _has_any_quality(self) -> bool:
        return any(tally.rated for tally in self.tallies.values())

    def _titles_of(self, member: Member) -> list[str]:
        name, tally = member.name, self.tallies[member.origin]
        titles = [name, f"{name}_score"] if self.is_scored else [name]
        # Where the judge rated nothing, zeros must not pass for its verdicts.
        if tally.unrated and self._has_any_quality:
            titles.append(f"{name}_{UNRATED}")
        probabilities = [name + ending for ending in sorted(tally.endings) if ending.startswith("_p_")]
        if probabilities and member.labels:
            probabilities = [f"{name}_p_{label}" for label in member.labels]
        details = [name + ending for ending in ("_confidence", "_cost") if ending in tally.endings]
        return titles + probabilities + details

    def warn_of_useless_calls(self) -> None:
        """Warn early, while the user can still stop and mend the config."""
        if self.rows.count != _ROWS_BEFORE_A_WARNING:
            return
        notes: list[str] = []
        for member, tally in self.tallies.items():
            if tally.blanks + tally.objections.total() == tally.calls or _is_never_right(member, tally):
                notes += _notes_on(member, tally)
        if not self._has_any_quality:
            notes += self._notes_on_the_judge()
        if notes:
            _log.warning("After the first %d rows: %s", self.rows.count, " ".join(notes))

    def _notes_on_the_judge(self) -> Iterator[str]:
        if self._unread_verdicts:
            yield (
                f"{self._unread_verdicts:,} of the judge's replies hold no clear score, such as "
                f"{self._first_unread_verdict}. Those scores are blank, and count as {self._lowest_score:g}."
            )

    def _answer_cells(self, member: Member, call: Call) -> dict[str, Any]:
        tally, reply, answer = self.tallies[member.origin], call.reply, call.answer
        tally.calls += 1
        if reply is None:
            tally.failures += 1
            tally.first_failure = tally.first_failure or str(call.error)
            return {}
        self.check_unit(member, call)
        cost = call.seconds if self.is_timed else call.bill
        tally.costed += cost is not None
        tally.spent += cost or 0
        if call.objection:
            tally.objections[call.objection] += 1
        elif answer.label is None:
            tally.blanks += 1
            if member.labels and tally.stray is None:
                given = member.given(call.request, reply)
                text = as_text(given.label).strip() or next(iter(given.probabilities or ()), None)
                tally.stray = quoted(text) if text else None
        elif member.labels and member.connector.chats:
            tally.bare_labels += answer.probabilities is None and answer.confidence is None
        # A label is whole even if the words after it were cut off.
        if reply.problem and not (member.labels and answer.label):
            tally.problems[reply.problem] += 1
        is_usual = reply.cost is None and member.connector.cost is not None
        return cells_of(member.name, answer, None if is_usual else cost)

    def _score(self, verdict: Any, answer: Any) -> float | None:
        assert self.judge is not None
        if (score := self.judge.score(verdict, answer)) is None:
            self._unread_verdicts += 1
            self._first_unread_verdict = self._first_unread_verdict or quoted(as_text(verdict))
        else:
            self.are_marks &= score in (0, 1)
            self._lowest_score = min(self._lowest_score, score)
        return score


def mixed_units(*, priced: Member, timed: Member) -> VotesackError:
    return VotesackError(
        f"costs would be in two units: {priced.title} has a price, but {timed.title} has none, so that its "
        f"cost is its time. Give {timed.title} a `cost` for each call, or a `cost_per_second`"
    )


def _is_never_right(member: Member, tally: MemberFigures) -> bool:
    """Whether its free text has always missed the truth, which it must spell exactly."""
    return not member.labels and tally.miss is not None and not tally.credit


def _notes_on(member: Member, tally: MemberFigures) -> Iterator[str]:
    rows, blank = tally.calls, "as they will be in serving"
    sampled = "samples" if member.connector.samples > 1 else None
    for objection, count in tally.objections.items():
        yield f"{count:,} of {rows:,} times, the answer of {member.title} {objection}, and is blank."
    problems = " and ".join(
        f"{count:,} {'was' if count == 1 else 'were'} {problem}" for problem, count in tally.problems.items()
    )
    if tally.blanks:
        example = f", as in {tally.stray}" if tally.stray else ""
        what = "none of the labels" if member.labels else "no answer"
        yield (
            f"{member.title} gave {what} on {tally.blanks:,} of {rows:,} {sampled or 'rows'}{example}. "
            f"Those are blank, {blank}."
        )
    if tally.failures:
        yield (
            f"{member.title} rejects or fails on {tally.failures:,} of {rows:,} {sampled or 'prompts'}. "
            f"Those are its blanks, {blank}. The first: {tally.first_failure}"
        )
    if problems:
        which = " without a label" if member.labels else ""
        yield f"Of the replies of {member.title}{which}, {problems}."
    if _is_never_right(member, tally):
        yield (
            f"{member.title} never gave the truth as it is spelt: it said {tally.miss}. Declare `labels`, "
            'add a `judge`, or give a `match` such as "loose" or "number".'
        )
    if tally.bare_labels:
        yield f"{member.title} gave no log probabilities for {tally.bare_labels:,} of its labels."
    if uncounted := rows - tally.failures - tally.costed:
        yield (
            f"{uncounted:,} replies of {member.title} count no tokens. The mean cost of its other "
            "calls stands for theirs."
        )


def refuse_clashes(config: ModelsConfig, titles: Sequence[str], source: str) -> None:
    """Raise, before any call, unless each member would get columns that are read as its own."""
    sampled = (title for name, own in config.members.items() for title in titles_of(name, own.samples))
    names = list(dict.fromkeys([*config.members, *sampled]))
    is_scored = bool(config.judge)
    if is_scored and TRUTH in titles and words(EXPECTED_ANSWER) in map(words, titles):
        raise VotesackError(
            f"{source}: with a judge, 'truth' is written as '{EXPECTED_ANSWER}'; rename that column"
        )
    members = Header("members", names)
    reserved = {words(title): title for title in (TRUTH, ID, EXPECTED_ANSWER, *titles)}
    for title in (*titles, *names) if is_scored else ():
        if words(title) in (words(f"{name}_{UNRATED}") for name in names):
            raise VotesackError(f"{source}: {quoted(title)} would be read as a member's scores; rename it")
    for name in names:
        twins = [twin for twin in names if twin != name and words(twin) == words(name)]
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


def write_rows(stream: IO[bytes], rows: Iterable[Sequence[Any]]) -> None:
    """Write CSV that reads back as it was."""
    text = io.TextIOWrapper(stream, encoding="utf-8", newline="")
    writer = csv.writer(text, lineterminator="\n")
    # Reading drops the spaces that open a cell, unless it is quoted. They matter in code.
    quoting_writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for row in rows:
        cells, is_indented = list(row), False
        for place, cell in enumerate(cells):
            if isinstance(cell, str) and not (cell[:1].isalnum() and cell.isprintable()):
                cells[place] = guarded(storable(cell))
                is_indented |= cells[place].startswith(" ")
        (quoting_writer if is_indented else writer).writerow(cells)
    text.detach()
