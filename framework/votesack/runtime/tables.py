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
Asked: TypeAlias = tuple[Member, Call]

EXPECTED_ANSWER = "expected_answer"
"""The truth's title beside scores, which a column `truth` would switch off."""
_UNRATED = f"_{UNRATED}"
# Beside its probabilities, a member has the answer, its confidence, its cost and its seconds.
_OTHER_COLUMNS = 4
# A member that is right on a fifth of the rows is right once in this many, 99 times in 100.
_ROWS_BEFORE_A_WARNING = 20
# Enough to see which turns many rows repeat.
_ROWS_FOR_EXAMPLES = 500
_BYTES_IN_MEMORY = 2**23

_log = logging.getLogger("votesack")


def needed_columns(config: ModelsConfig) -> list[str]:
    """The columns that the templates name. Even functions need `prompt` if the config's template has it."""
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
        if not len(self):
            raise VotesackError(f"{self.source}: there are no rows below the header")
        if len(self) == len(self.faults):
            raise VotesackError(f"{self.source}: no row can be sent. The first: {self.faults[0]}")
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
    """What one member's calls add up to, on the complete rows.

    Attributes:
        endings: What follows its name in the titles of the columns that have any cell.
        costed, spent: The calls whose cost is known, and the sum of those costs.
        rated, credit: The rows that have a truth or a score, and the sum of its hits or of its scores.
        unrated: In a scored pool: its blanks, and its answers that the judge gave no score.
        stray, miss: Examples, quoted: an answer that was none of the labels, and a wrong one with its truth.
    """

    member: Member
    endings: set[str] = field(default_factory=set)
    calls: int = 0
    costed: int = 0
    spent: float = 0.0
    rated: int = 0
    credit: float = 0.0
    unrated: int = 0
    blanks: int = 0
    failures: int = 0
    first_failure: str = ""
    bare_labels: int = 0
    objections: Counter[str] = field(default_factory=Counter)
    problems: Counter[str] = field(default_factory=Counter)
    stray: str | None = None
    miss: str | None = None

    @property
    def mean_cost(self) -> float:
        return self.spent / self.costed

    @property
    def is_never_right(self) -> bool:
        """Whether its free text has always missed the truth, which it must spell exactly."""
        return not self.member.labels and self.miss is not None and not self.credit

    def add(self, call: Call, cost: float | None) -> None:
        member, reply, answer = self.member, call.reply, call.answer
        self.calls += 1
        if reply is None:
            self.failures += 1
            self.first_failure = self.first_failure or str(call.error)
            return
        self.costed += cost is not None
        self.spent += cost or 0
        if call.objection:
            self.objections[call.objection] += 1
        elif answer.label is None:
            self.blanks += 1
            if member.labels and self.stray is None:
                given = member.given(call.request, reply)
                text = as_text(given.label).strip() or next(iter(given.probabilities or ()), None)
                self.stray = quoted(text) if text else None
        elif member.labels and member.connector.chats:
            self.bare_labels += answer.probabilities is None and answer.confidence is None
        # A label is whole even if the words after it were cut off.
        if reply.problem and not (member.labels and answer.label):
            self.problems[reply.problem] += 1

    def notes(self) -> Iterator[str]:
        name, labels, calls = self.member.title, self.member.labels, self.calls
        sampled = "samples" if self.member.connector.samples > 1 else None
        for objection, count in self.objections.items():
            yield f"{count:,} of {calls:,} times, the answer of {name} {objection}, and is blank."
        if self.blanks:
            example = f", as in {self.stray}" if self.stray else ""
            what = "none of the labels" if labels else "no answer"
            yield (
                f"{name} gave {what} on {self.blanks:,} of {calls:,} {sampled or 'rows'}{example}. "
                "Those are blank, as they will be in serving."
            )
        if self.failures:
            yield (
                f"{name} rejects or fails on {self.failures:,} of {calls:,} {sampled or 'prompts'}. "
                f"Those are its blanks, as they will be in serving. The first: {self.first_failure}"
            )
        if counts := [f"{n:,} {'was' if n == 1 else 'were'} {fault}" for fault, n in self.problems.items()]:
            yield f"Of the replies of {name}{' without a label' if labels else ''}, {' and '.join(counts)}."
        if self.is_never_right:
            yield (
                f"{name} never gave the truth as it is spelt: it said {self.miss}. Declare `labels`, "
                'add a `judge`, or give a `match` such as "loose" or "number".'
            )
        if self.bare_labels:
            yield f"{name} gave no log probabilities for {self.bare_labels:,} of its labels."
        if uncounted := calls - self.failures - self.costed:
            yield (
                f"{uncounted:,} replies of {name} count no tokens. The mean cost of its other calls stands "
                "for theirs."
            )


class Results:
    """The complete rows of a recording, and each member's figures on them.

    Attributes:
        members: Each at each of its samples. `tallies` adds those up.
        rows: For each member in turn, its cells by the endings of their titles.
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
        self.tallies = {member.origin: MemberFigures(member.origin) for member in members}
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

    def add(self, number: int, row: Row, calls: list[Asked], verdicts: Mapping[Call, list[Any]]) -> None:
        """Take a complete row: each member's call, with the judge's verdicts on it."""
        truth = "" if (given := row.get(TRUTH)) is None else storable(label_of(as_text(given)))
        expected = truth and self._matching.label(truth, is_truth=True)
        self.without_truth += not truth
        if self.is_scored and (chat := chat_in(row)):
            self._later_turns += len(tasks_in(chat, self._examples)) > 1
        row_cells = []
        for member, call in calls:
            tally, label = self.tallies[member.origin], call.answer.label
            row_cells.append(cells := self._cells_of(tally, call))
            if verdicts.get(call) and (score := self._score(verdicts[call][-1], label)) is not None:
                cells["_score"] = score
                tally.rated += 1
                tally.credit += score
            elif self.is_scored:
                cells[_UNRATED] = True
                tally.unrated += 1
            elif truth:
                tally.rated += 1
                is_right = label == expected == truth or self._matching.label(label) == expected
                tally.credit += is_right
                if tally.miss is None and label is not None and not is_right:
                    tally.miss = f"{quoted(label)} for {quoted(truth)}"
            if not cells.keys() <= tally.endings:
                tally.endings.update(cells)
                limits.CLOSED_LABELS.check(len(tally.endings) - _OTHER_COLUMNS, f"the member {member.title}")
        self.rows.put(number, row_cells)

    def quality(self, member: Member) -> float | None:
        """The member's accuracy or its mean score."""
        tally = self.tallies[member]
        credit = tally.credit + tally.unrated * self._lowest_score
        return credit / (tally.rated + tally.unrated) if tally.rated else None

    def notes_on_members(self) -> Iterator[str]:
        return (note for tally in self.tallies.values() for note in tally.notes())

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
        votes = {title: [row[place].get(ending) for row in rows] for title, place, ending in self._columns()}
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
            setup = member.setup(is_timed=self.is_timed, check=self._check.digest, examples=self._examples)
            rows.append([member.name, f"{tally.mean_cost:.12g}", *quality, setup.model_dump_json(), *match])
        return rows

    def _votes_rows(self) -> Iterator[list[Any]]:
        """The header, and then the complete rows in the data's order. Without ids, rows are numbered."""
        titles, has_ids = self.dataset.titles, bool(self.dataset.id_title)
        carried = [EXPECTED_ANSWER if title == TRUTH and self.is_scored else title for title in titles]
        answered = list(self._columns())
        for place, member in enumerate(self.members):
            if "_seconds" in self.tallies[member.origin].endings:
                answered.append((f"{member.name}_seconds", place, "_seconds"))
        yield ([] if has_ids else [ID]) + carried + [title for title, _, _ in answered]
        for number in self.rows.numbers():
            given, cells = self.dataset[number], self.rows.get(number)
            for own in cells:
                if _UNRATED in own:
                    own[_UNRATED] = self._lowest_score
            row = [as_text(given.get(title)) for title in titles]
            row += [cells[place].get(ending) for _, place, ending in answered]
            yield row if has_ids else [number + 1, *row]

    def inputs(self) -> Inputs | None:
        """The data's columns that can be inputs, as they would be read from the votes."""
        titles = [title for title in self.dataset.titles if title not in (TRUTH, MESSAGES)]
        cells: dict[str, list[str]] = {title: [] for title in titles}
        for row in map(self.dataset.__getitem__, self.rows.numbers()):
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

    def _columns(self) -> Iterator[tuple[str, int, str]]:
        """The members' columns, but for their seconds: each one's title, member's place, and ending."""
        for place, member in enumerate(self.members):
            tally = self.tallies[member.origin]
            endings = ["", "_score"] if self.is_scored else [""]
            # Where the judge rated nothing, zeros must not be taken for its verdicts.
            if tally.unrated and self._has_any_quality:
                endings.append(_UNRATED)
            if probabilities := sorted(ending for ending in tally.endings if ending.startswith("_p_")):
                endings += [f"_p_{label}" for label in member.labels or ()] or probabilities
            endings += [ending for ending in ("_confidence", "_cost") if ending in tally.endings]
            yield from ((member.name + ending, place, ending) for ending in endings)

    def warn_of_useless_calls(self) -> None:
        """Warn early, while the user can still stop and mend the config."""
        if self.rows.count != _ROWS_BEFORE_A_WARNING:
            return
        notes: list[str] = []
        for tally in self.tallies.values():
            if tally.blanks + tally.objections.total() == tally.calls or tally.is_never_right:
                notes += tally.notes()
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

    def _cells_of(self, tally: MemberFigures, call: Call) -> dict[str, Any]:
        """Count the call, and return its cells."""
        cells: dict[str, Any] = {} if call.seconds is None else {"_seconds": round(call.seconds, 6)}
        cost = None
        if call.reply:
            self.check_unit(tally.member, call)
            cost = call.seconds if self.is_timed else call.bill
            is_usual = call.reply.cost is None and tally.member.connector.cost is not None
            cells |= cells_of("", call.answer, None if is_usual else cost)
        tally.add(call, cost)
        return cells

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
