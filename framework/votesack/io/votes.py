"""Votes with a row for each example, and a column for each member."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from votesack.data import limits
from votesack.data.answer import Answers
from votesack.data.examples import ABSTAIN, Inputs, LabelCodes, Sampling, SparseVotes
from votesack.data.pool import Reading
from votesack.data.sheet import Header
from votesack.data.text import ID_TITLE, fold, is_summary
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, listed, quoted
from votesack.io.inputs import InputsReader
from votesack.io.member_columns import Extras, ExtrasReader, find_extras, unused_scores
from votesack.io.sampling import SamplingReader
from votesack.io.tables import open_table
from votesack.io.tables.table import Block, Expected, Table, TableSource


@dataclass
class Transcript:
    """What a table holds for each member and example, whichever its form."""

    codes: Ints
    detailed: dict[int, Answers]
    truth: Ints | None
    sampling: Sampling
    notes: list[str]
    ids: dict[str, list[str]] = field(default_factory=dict)
    """Columns that name the examples, by title."""
    is_long: bool = False
    asked: Ints | None = None
    """For a long table: how many members have a row for each example."""
    sparse: SparseVotes | None = None
    """In place of the codes, for a long table that is not to be spread out."""
    inputs: Inputs | None = None
    remarks: list[str] = field(default_factory=list)
    """Notes that point to no fault, and so are no warnings."""
    scores: Floats | None = None
    """Members × examples, for a scored table. An answer's label is then its member's name."""
    refused: NDArray[np.bool_] | None = None
    """Likewise: which of those answers are safety refusals, if any is."""
    whole: dict[str, Sequence[Any]] = field(default_factory=dict)
    """For a scored table that is read to be served: the answers themselves, by member."""

    @classmethod
    def of(
        cls,
        answers: Sequence[Answers],
        coder: LabelCodes,
        truth: Ints | None,
        sampling: Sampling,
        notes: list[str],
    ) -> "Transcript":
        codes = np.array([member.values for member in answers], dtype=coder.dtype)
        detailed = {
            place: replace(member, values=codes[place])
            for place, member in enumerate(answers)
            if any(given is not None for given in (member.confidence, member.probabilities, member.cost))
        }
        return cls(codes, detailed, None if truth is None else truth.astype(coder.dtype), sampling, notes)


Truths: TypeAlias = Literal["required", "optional", "ignored"]


def read_wide(
    table: Table, names: Sequence[str], coder: LabelCodes, reading: Reading, truths: Truths
) -> Transcript:
    """Where truths are ignored, an empty row is one where all abstain.

    Unless they are required, ids are kept.
    """
    header = table.header
    sampler = SamplingReader(header, reading)
    truth = ["truth"] if truths == "required" or (truths == "optional" and header.has("truth")) else []
    if truth and not header.has("truth") and header.has("score"):
        raise VotesackError(
            f"{header.source}: there is no column 'truth'; a table with a `score` in each row needs the "
            "columns 'task' and 'worker'"
        )
    header.places(truth)
    taken = {header.place(name) for name in (*truth, *names) if header.has(name)} | set(
        sampler.places.values()
    )
    found, notes = find_extras(header, names, taken)
    extras = [found.get(name, Extras()) for name in names]
    notes += unused_scores(header, extras)
    inputs = InputsReader(header, reading)
    inputs.refuse(outcome_places(header, ["truth", *names], extras))
    labelled = [
        name for name, own in zip(names, extras, strict=True) if header.has(name) or not own.probabilities
    ]
    if reading.evidence == "labels":
        extras = [
            Extras(cost=own.cost) if header.has(name) else replace(own, confidence=None)
            for name, own in zip(names, extras, strict=True)
        ]
    if truth and any(
        not header.has(name) and found.get(name, Extras()).score is not None for name in labelled
    ):
        raise VotesackError(
            f"{header.source}: beside a 'truth', each member needs a column of answers; to go by the scores, "
            "remove or rename 'truth'"
        )
    places = header.places([*truth, *labelled], "column for the member")
    ids: dict[int, list[str]] = {place: [] for place in id_places(header, taken) if truths != "required"}
    reader, parts, block = ExtrasReader(header, extras), [np.empty((len(places), 0), dtype=np.int8)], None
    for block in table.blocks(keep_empty=truths == "ignored"):
        parts.append(
            block.codes(places, coder) if places else np.empty((0, len(block.row_numbers)), dtype=np.int8)
        )
        if truths == "required" and (parts[-1][0] == ABSTAIN).any():
            _refuse_blank_truth(block, int(parts[-1][0].argmin()), header.source)
        reader.add(block)
        sampler.add(block)
        inputs.add(block)
        for place, cells in ids.items():
            cells += block.cells(place)
    codes = np.hstack(parts)
    del parts
    if block is None and truths != "ignored":
        raise VotesackError(f"{header.source}: there are no rows below the header")
    if block and truth:
        _refuse_totals(codes, block, places[0], header.source)
    values = dict(zip(labelled, codes[len(truth) :], strict=True))
    reader.know_classes(coder, codes[0] if truth else None, reading.labels)
    answers = [
        reader.answers(own, values.get(name), coder, name) for name, own in zip(names, extras, strict=True)
    ]
    notes += reader.notes
    transcript = Transcript.of(answers, coder, codes[0] if truth else None, sampler.sampling(), notes)
    transcript.ids = {header.titles[place]: cells for place, cells in ids.items()}
    transcript.inputs = inputs.inputs()
    transcript.remarks = inputs.notes
    return transcript


def id_places(header: Header, taken: Collection[int]) -> list[int]:
    return [
        place
        for place, title in enumerate(header.titles)
        if place not in taken and (place in header.index or ID_TITLE.fullmatch(fold(title)))
    ]


def outcome_places(header: Header, titles: Iterable[str], extras: Iterable[Extras]) -> set[int | None]:
    """Of the columns that are filled in only once members have been asked."""
    places: set[int | None] = {header.place(title) for title in titles if header.has(title)}
    return places.union(*([*own.places, own.score] for own in extras))


def _refuse_blank_truth(block: Block, row: int, source: str) -> None:
    where, first = f"{source}, row {block.row_numbers[row]}", block.cells(0)[row]
    if is_summary(first):
        raise VotesackError(f"{where}: {quoted(first)} looks like a totals row; remove it")
    raise VotesackError(
        f"{where}, column 'truth': the cell is empty; fill it in, remove the row, or use `infer_truth` "
        "or `reference`"
    )


def _refuse_totals(codes: Ints, last: Block, truth_place: int, source: str) -> None:
    """The word can be a real label, but then it occurs on other rows too."""
    for cell in (last.cells(0)[-1], last.cells(truth_place)[-1]):
        if is_summary(cell) and codes.shape[1] > 1 and not (codes[:, :-1] == codes[0, -1]).any():
            raise VotesackError(
                f"{source}, row {last.row_numbers[-1]}: {quoted(cell)} looks like a totals row; remove it"
            )


# MERGED Votes as crowd platforms export them: a row per answer, with `task`, `worker` and `label`.

TITLES = ("task", "worker", "label")
_log = logging.getLogger("votesack")


def is_long(header: Header, names: Sequence[str]) -> bool:
    """Also with one of the titles missing and no member in sight, so that the error names that title."""
    titles, members = sum(map(header.has, TITLES)), sum(map(header.has, names))
    return members < len(names) if titles == len(TITLES) else titles == len(TITLES) - 1 and not members


def read_long(
    table: Table,
    names: Sequence[str],
    coder: LabelCodes,
    reading: Reading,
    truths: Truths,
    truth_source: TableSource | None = None,
) -> Transcript:
    header, source = table.header, table.header.source
    sampler = SamplingReader(header, reading)
    found, notes = find_extras(header, [""], sampler.places.values())
    extras = found.get("", Extras())
    notes += unused_scores(header, [extras])
    inputs = InputsReader(header, reading)
    inputs.refuse(outcome_places(header, ["truth", *TITLES[1:]], [extras]))
    task_place, worker_place, *places = header.places(
        TITLES if header.has("label") or not extras.probabilities else TITLES[:2]
    )
    if reading.evidence == "labels":
        extras = Extras(cost=extras.cost) if places else replace(extras, confidence=None)
    has_labels, has_truths = (
        bool(places),
        truths != "ignored" and truth_source is None and header.has("truth"),
    )
    if truths == "required" and truth_source is None and not has_truths:
        raise VotesackError(
            f"{source}: votes in long form need a column 'truth', or a table of them as `truth`"
        )
    places = [header.place("truth"), *places] if has_truths else places
    tasks, workers, reader = LabelCodes(), LabelCodes(), ExtrasReader(header, [extras])
    members = [workers[name] for name in names]
    parts = [np.empty((len(places) + 3, 0), dtype=np.int32)]
    for block in table.blocks():
        keys = [block.codes([task_place], tasks), block.codes([worker_place], workers)]
        parts.append(
            np.vstack(
                [*keys, [block.row_numbers], *([block.codes(places, coder)] if places else [])],
                dtype=np.int32,
            )
        )
        reader.add(block)
        sampler.add(block)
        inputs.add(block)
    on, by, numbers, *cells = np.hstack(parts)
    check_keys(on, by, numbers, dict(zip(names, members, strict=True)), source, truths)

    kept = np.arange(len(tasks.labels))
    truth = _by_task(tasks, on, cells[0], numbers, source) if has_truths else None
    truth = truth if truth_source is None else _read_truth(truth_source, tasks, coder)
    if truth is not None and truths == "required":
        kept = _with_truth(truth, len(kept), source)
    example_of = np.full(len(tasks.labels), -1)
    example_of[kept] = np.arange(len(kept))

    reader.know_classes(coder, truth, reading.labels)
    given, repeated = list[tuple[Answers, Ints]](), 0
    by_worker = np.argsort(by, kind="stable")
    starts = np.searchsorted(by[by_worker], np.arange(len(workers.labels) + 1))
    for name, member in zip(names, members, strict=True):
        rows = by_worker[starts[member] : starts[member + 1]]
        own = reader.answers(extras, cells[-1][rows] if has_labels else None, coder, name, rows)
        last = last_answers(on[rows], own.values >= 0)
        repeated += len(rows) - len(last)
        last = last[example_of[on[rows[last]]] >= 0]
        given.append((own.take(last), example_of[on[rows[last]]]))

    notes += reader.notes + repeats_note(repeated, source)
    truth, sampling = None if truth is None else truth[kept], sampler.sampling(example_of[on])
    if reading.missing == "unasked":
        detailed = {member: own for member, (own, _) in enumerate(given)}
        transcript = Transcript(np.empty((len(names), 0), dtype=np.int8), detailed, truth, sampling, notes)
        transcript.sparse = _entries(given, np.full(len(kept), ABSTAIN) if truth is None else truth, coder)
    else:
        hint = ' (a plain vote in a crowd can do with `missing="unasked"`)' if truths == "required" else ""
        limits.VOTE_CELLS.check(len(names) * len(kept), f"{source}, as tasks × members{hint}")
        transcript = Transcript.of(
            [spread_out(*own, len(kept), coder) for own in given], coder, truth, sampling, notes
        )
    transcript.ids, transcript.is_long = {"task": [tasks.labels[task] for task in kept.tolist()]}, True
    transcript.asked = np.bincount(np.concatenate([examples for _, examples in given]), minlength=len(kept))
    transcript.inputs = inputs.inputs(example_of[on])
    transcript.remarks = inputs.notes
    return transcript


def workers_in(table: Table) -> list[str]:
    workers, place = LabelCodes(), table.header.place("worker")
    for block in table.blocks():
        block.codes([place], workers)
    return workers.labels


def last_answers(tasks: Ints, is_answer: NDArray[np.bool_]) -> Ints:
    """Of one worker's rows for each task, the place of the last that holds an answer; or else of the last."""
    latest_first = np.argsort(~is_answer[::-1], kind="stable")
    return len(tasks) - 1 - latest_first[np.unique(tasks[::-1][latest_first], return_index=True)[1]]


def repeats_note(repeated: int, source: str) -> list[str]:
    return [f"{source}: {repeated:,} rows repeat a worker's task; the last answer is taken"] * bool(repeated)


def check_keys(
    tasks: Ints, workers: Ints, row_numbers: Ints, members: Mapping[str, int], source: str, truths: Truths
) -> None:
    """`members` have their codes among the workers."""
    for key, title in zip((tasks, workers), TITLES, strict=False):
        if (key == ABSTAIN).any():
            raise VotesackError(f"{source}, row {row_numbers[key.argmin()]}: the {title} is empty")
    present = np.bincount(workers, minlength=max(members.values()) + 1) > 0
    absent = [name for name, member in members.items() if not present[member]]
    if truths == "required" and absent:
        raise VotesackError(f"{source}, column 'worker': there is no row for the member {listed(absent)}")
    if len(absent) == len(members):
        _log.warning("%s: it has no row for %s, so all abstain", source, listed(members))


def _entries(given: Sequence[tuple[Answers, Ints]], truth: Ints, coder: LabelCodes) -> SparseVotes:
    members = np.repeat(np.arange(len(given)), [len(examples) for _, examples in given])
    codes, examples = (
        np.concatenate([own.values for own, _ in given]),
        np.concatenate([rows for _, rows in given]),
    )
    return SparseVotes(
        members[codes >= 0], examples[codes >= 0], codes[codes >= 0], truth, tuple(coder.labels)
    )


def spread_out(given: Answers, examples: Ints, count: int, coder: LabelCodes) -> Answers:
    def spread(values: NDArray[Any], blank: float, its_type: Any) -> NDArray[Any]:
        whole = np.full((count, *values.shape[1:]), blank, dtype=its_type)
        whole[examples] = values
        return whole

    confidence, chances, cost = (
        None if values is None else spread(values, np.nan, float)
        for values in (given.confidence, given.probabilities, given.cost)
    )
    return Answers(spread(given.values, ABSTAIN, coder.dtype), confidence, chances, given.listed, cost)


def _with_truth(truth: Ints, tasks: int, source: str) -> Ints:
    known, truths = np.flatnonzero(truth[:tasks] != ABSTAIN), int(np.count_nonzero(truth != ABSTAIN))
    if not known.size:
        raise VotesackError(f"{source}: none of its tasks has a truth")
    if len(known) < max(tasks, truths):
        message = "%s: left out %d tasks without a truth, and %d truths without a task"
        _log.warning(message, source, tasks - len(known), truths - len(known))
    return known


def _read_truth(source: TableSource, tasks: LabelCodes, coder: LabelCodes) -> Ints:
    with open_table(source, Expected("truth", {"task", "truth", "label"}, limits.VOTE_CELLS)) as table:
        header = table.header
        task, label = header.places(
            ["task", "label" if header.has("label") and not header.has("truth") else "truth"]
        )
        parts = [
            np.vstack([block.codes([task], tasks), block.codes([label], coder), [block.row_numbers]])
            for block in table.blocks()
        ]
    on, truths, numbers = np.hstack([np.empty((3, 0), dtype=np.int32), *parts])
    return _by_task(tasks, on, truths, numbers, header.source)


def _by_task(tasks: LabelCodes, on: Ints, truths: Ints, numbers: Ints, source: str) -> Ints:
    given = np.flatnonzero((truths != ABSTAIN) & (on != ABSTAIN))
    first = given[np.unique(on[given], return_index=True)[1]]
    truth = np.full(len(tasks.labels), ABSTAIN)
    truth[on[first]] = truths[first]
    if (clashes := given[truth[on[given]] != truths[given]]).size:
        task = quoted(tasks.labels[on[clashes[0]]])
        raise VotesackError(
            f"{source}, row {numbers[clashes[0]]}: the task {task} has another truth in an earlier row"
        )
    return truth
