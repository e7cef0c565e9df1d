"""Reads a members table into a pool that has no examples yet."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice

import numpy as np

from votesack.data import limits
from votesack.data.examples import ABSTAIN, LabelCodes, Points, Scores, SparseVotes, Votes
from votesack.data.pool import Pool, Reading
from votesack.data.sheet import Header, Sheet
from votesack.data.text import ID_TITLE, fold, is_summary, loose_form, parse_number, words
from votesack.data.types import Floats
from votesack.errors import VotesackError, listed
from votesack.io.inputs import input_titles
from votesack.io.member_columns import Split, splits
from votesack.io.scores import is_scored, read_scored
from votesack.io.tables import open_table
from votesack.io.tables.table import Expected, Table, TableSource
from votesack.io.votes import TITLES, Transcript, Truths, is_long, read_long, read_wide, workers_in

_EXPECTED = Expected("members", {"name", "cost", "accuracy"}, limits.MEMBERS, counts_cells=False)


def read_members(source: TableSource) -> Pool:
    with open_table(source, _EXPECTED) as table:
        table.header.place("name")
        sheet = table.sheet()
    pool = Pool(_names(sheet), sheet)
    _ = pool.cost
    return pool


def _names(sheet: Sheet) -> tuple[str, ...]:
    rows: dict[str, int] = {}
    for row, name in enumerate(sheet.text("name")):
        if not name:
            raise sheet.mistake(
                "name", row, "is empty; name the member, or remove the row if it holds totals"
            )
        if is_summary(name):
            raise sheet.mistake("name", row, "looks like a totals row; remove it, or rename the member")
        if name in rows:
            raise sheet.mistake("name", row, f"repeats the name in row {sheet.row_numbers[rows[name]]}")
        rows[name] = row
    return tuple(rows)


# MERGED Reads recorded answers, in whichever form the table has.

_log = logging.getLogger("votesack")


def expected_votes(names: Sequence[str], reading: Reading | None = None, *, whole: bool = False) -> Expected:
    """With `whole`, the answers may be lists or objects."""
    endings = ("", "_x", "_y", "_confidence", "_score")
    titles = {fold(name) + ending for name in ("truth", *names) for ending in endings}
    worded = ("", " x", " confidence", " score")
    titles.update(name + ending for name in map(words, ("truth", *names)) for ending in worded)
    inputs = input_titles(reading or Reading())
    kept = {*inputs, *map(words, [*names, "label"] if whole else [])}
    return Expected("votes", {*titles, *TITLES, *inputs}, limits.VOTE_CELLS, whole=kept)


def with_recorded(
    pool: Pool,
    source: TableSource,
    truth: TableSource | None,
    reading: Reading,
    truths: Truths,
    coder: LabelCodes | None,
) -> tuple[Pool, Transcript | None]:
    """The pool with this table's examples, and its labels as they were read. A blank truth is −1.

    Without a coder, the table is read for its scores. So is one that has them in place of required truths.
    """
    names = pool.names
    with open_table(source, expected_votes(names, reading)) as table:
        header = table.header
        if coder is None or (truths == "required" and truth is None and is_scored(header, names)):
            coder = LabelCodes(names)
            found = read_scored(table, names, reading, truths)
        elif is_long(header, names):
            found = read_long(table, names, coder, reading, truths, truth)
        elif truth is not None:
            raise VotesackError(f"{header.source}: a truth table goes with the columns {listed(TITLES)}")
        elif not header.has("truth") and any(header.has(f"truth{gap}x") for gap in "_."):
            for option in reading.given:
                raise VotesackError(f"{option}: it applies to votes on labels, and these are points")
            sheet = table.sheet()
            true_points = np.stack([sheet.numbers("truth_x"), sheet.numbers("truth_y")], axis=-1)
            points = Points(_points(sheet, names), true_points)
            titles = [f"{name}_{part}" for name in names for part in ("confidence", "cost")]
            unused = listed(filter(header.has, titles))
            idle = (f"{header.source}: votes on points make no use of {unused}",) if unused else ()
            return Pool(names, pool.sheet, points=points, table_notes=idle), None
        else:
            found = read_wide(table, names, coder, reading, truths)
    known = np.full(found.codes.shape[1], ABSTAIN, dtype=coder.dtype) if found.truth is None else found.truth
    answered = found.sparse or Votes(found.codes, known, tuple(coder.labels), found.detailed)
    for note in found.notes:
        _log.warning("%s", note)
    notes = (*found.notes, *found.remarks)
    pool = Pool(
        names,
        pool.sheet,
        table_notes=notes,
        sampling=found.sampling,
        source=header.source,
        inputs=found.inputs,
    )
    if not isinstance(answered, Votes):
        pool = pool.with_answers(answered)
    elif found.scores is not None:
        pool = replace(pool, scores=Scores.of(found.scores, answered, found.refused))
    else:
        pool = pool.with_answers(SparseVotes.of(answered) if reading.missing == "unasked" else answered)
    # An example without weight plays no part, and must not leave a fold empty.
    return pool if pool.weights is None or pool.weights.all() else pool.take(
        np.flatnonzero(pool.weights)
    ), found


def read_answers(
    source: TableSource, names: Sequence[str], coder: LabelCodes | None, reading: Reading
) -> Transcript:
    """Answers without a truth. Without a coder, they are kept whole."""
    with open_table(source, expected_votes(names, reading, whole=coder is None)) as table:
        if coder is None:
            transcript = read_scored(table, names, reading, "ignored")
        else:
            read = read_long if is_long(table.header, names) else read_wide
            transcript = read(table, names, coder, reading, "ignored")
    # A spreadsheet leaves such rows below its data, and nothing tells them from examples.
    last_is_empty = transcript.codes.size and (transcript.codes[:, -1] == ABSTAIN).all()
    if last_is_empty and not transcript.is_long and isinstance(source, str | os.PathLike):
        transcript.notes.append(
            f"{table.header.source}: its last row has no answer, and counts as one where all abstain"
        )
    for note in transcript.notes:
        _log.warning("%s", note)
    return transcript


def read_points(source: TableSource, names: Sequence[str]) -> Floats:
    with open_table(source, expected_votes(names)) as table:
        return _points(table.sheet(keep_empty=True), names)


def _points(sheet: Sheet, names: Sequence[str]) -> Floats:
    sheet.columns.places([name + axis for name in names for axis in ("_x", "_y")])
    points = []
    for name in names:
        x, y = (sheet.numbers(name + axis, blanks=True) for axis in ("_x", "_y"))
        sheet.refuse(f"{name}_x", np.isnan(x) & ~np.isnan(y), "is empty, but its y is not")
        sheet.refuse(f"{name}_y", np.isnan(y) & ~np.isnan(x), "is empty, but its x is not")
        points.append(np.stack([x, y], axis=-1))
    return np.array(points)


# MERGED The members of a votes table that comes without a members table.

_SAMPLE_ROWS = 2000
_NOT_MEMBERS = re.compile(r"|truth|Unnamed: \d+|__index_level_\d+__", re.IGNORECASE)


def members_in(
    source: TableSource, reading: Reading, *, may_be_scored: bool = False
) -> tuple[list[str], str]:
    """Their names, and a note that says which they are."""
    with open_table(source, expected_votes([], reading)) as table:
        header = table.header
        if all(map(header.has, TITLES[:2])):
            names = workers_in(table)
            return names, f"There is no members table, so the {len(names):,} workers are the members."
        spoken_for = {words(title) for title in (reading.weights, reading.groups, reading.time) if title}
        spoken_for |= input_titles(reading)
        titles = {
            place: title
            for place, title in enumerate(header.titles)
            if not (_NOT_MEMBERS.fullmatch(title) or place in header.index or words(title) in spoken_for)
        }
        scored = [
            split.name
            for title in titles.values()
            for split in splits(title)
            if split.part == "score" and split.name
        ]
        if scored and may_be_scored and not header.has("truth"):
            return (
                scored,
                f"There is no members table, so those with scores are the members: {listed(scored, 40)}.",
            )
        extras = {place: split for place, title in titles.items() if (split := _split(header, title))}
        owners = {words(name) for name in _implied(header, extras)}
        doubtful = {
            place
            for place, split in extras.items()
            if split.part == "p" and (split.worded or _is_lone(split, extras))
        }
        sampled = [
            place
            for place in titles
            if place not in extras
            or place in doubtful
            or not (header.has(extras[place].name) or words(extras[place].name) in owners)
        ]
        columns = _samples(table, [*sampled, *([header.place("truth")] if header.has("truth") else [])])
    truth = columns.pop() if header.has("truth") else []
    samples = dict(zip(sampled, columns, strict=True))
    for place in _not_probabilities({place: extras[place] for place in doubtful}, samples, truth):
        del extras[place]
    implied = _implied(header, extras)
    owners = set(map(words, implied))
    for place, split in extras.items():
        if header.has(split.name) or words(split.name) in owners:
            del titles[place]
    samples = {place: cells for place, cells in samples.items() if place in titles}
    columns = list(samples.values())
    names = [
        titles[place]
        for place, cells in samples.items()
        if not ID_TITLE.fullmatch(fold(titles[place])) and _holds_answers(cells, truth, columns)
    ] + implied
    if not names:
        raise VotesackError(
            f"{header.source}: no column seems to hold a member's answers; give a members table"
        )
    others = [title for title in titles.values() if title not in names]
    left_out = f" These do not seem to hold answers: {listed(others)}." * bool(others)
    return (
        names,
        f"There is no members table, so these columns are the members: {listed(names, 40)}.{left_out}",
    )


def _split(header: Header, title: str) -> Split | None:
    """For the longest name that has a column, or else the shortest. Underscores outrank other gaps."""
    found = [split for split in splits(title) if split.name and split.part != "score"]
    with_column = (split for split in found if header.has(split.name))
    return next(with_column, min(reversed(found), key=lambda split: split.worded, default=None))


def _implied(header: Header, extras: dict[int, Split]) -> list[str]:
    """The members that have probabilities, but no column of labels."""
    chances = dict.fromkeys(split.name for split in extras.values() if split.part == "p")
    return [name for name in chances if not header.has(name)]


def _is_lone(split: Split, extras: dict[int, Split]) -> bool:
    return sum(own.name == split.name for own in extras.values()) == 1


def _not_probabilities(
    doubtful: dict[int, Split], samples: dict[int, list[str]], truth: list[str]
) -> list[int]:
    """`bert-p-tuning` is a name, unless one of bert's such columns names a label or holds a fraction."""
    if not doubtful:
        return []
    answers = set(truth).union(*(cells for place, cells in samples.items() if place not in doubtful))
    labels = set(map(words, answers))
    proved = {
        words(split.name)
        for place, split in doubtful.items()
        if words(_form(split.label)) in labels
        or any(number and (number.value % 1 or number.unit) for number in map(parse_number, samples[place]))
    }
    return [place for place, split in doubtful.items() if words(split.name) not in proved]


def _samples(table: Table, places: Sequence[int]) -> list[list[str]]:
    columns: list[list[str]] = [[] for _ in places]
    for block in table.blocks():
        for cells, place in zip(columns, places, strict=True):
            cells += map(_form, islice(block.cells(place), _SAMPLE_ROWS - len(cells)))
        if not columns or len(columns[0]) >= _SAMPLE_ROWS:
            break
    return columns


_form = lru_cache(maxsize=4096)(loose_form)


def _holds_answers(cells: list[str], truth: list[str], columns: list[list[str]]) -> bool:
    """Answers are mostly drawn from the truths, or at least agree now and then with some other column."""
    given, truths = [cell for cell in cells if cell], set(truth) - {""}
    if truths and 2 * sum(cell in truths for cell in given) >= len(given) > 0:
        return True
    others = (
        [truth] if all(truth) and truth else [other for other in [truth, *columns[:30]] if other is not cells]
    )
    agreed = (
        sum(bool(cell) and cell == theirs for cell, theirs in zip(cells, other, strict=False))
        for other in others
    )
    return any(count > max(0.05 * len(given), len(cells) > 10) for count in agreed)
