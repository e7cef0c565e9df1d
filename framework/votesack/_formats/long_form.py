"""Votes as crowd platforms export them: a row per answer, with `task`, `worker` and `label`."""

import logging
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from votesack._data import limits
from votesack._data.examples import Votes
from votesack._data.labels import ABSTAIN, LabelCodes, label_of
from votesack._data.sheet import Header
from votesack._data.types import Ints
from votesack._formats.tables.opening import open_table
from votesack._formats.tables.table import Expected, Table, TableSource
from votesack._plugin.errors import VotesackError, listed, quoted

TITLES = ("task", "worker", "label")
_log = logging.getLogger("votesack")


def is_long(header: Header, names: Sequence[str]) -> bool:
    """Also with one of the titles missing and no member in sight, so that the error names that title."""
    titles, members = sum(map(header.has, TITLES)), sum(map(header.has, names))
    return members < len(names) if titles == len(TITLES) else titles == len(TITLES) - 1 and not members


@dataclass(frozen=True)
class LongForm:
    tasks: list[str]
    """In the order of their first rows."""
    codes: Ints
    truth: dict[str, int]
    absent: list[str]


def read_long(table: Table, names: Sequence[str], coder: LabelCodes, *, with_truth: bool) -> LongForm:
    source = table.header.source
    task_place, worker_place, label_place = table.header.places(TITLES)
    truth_place = table.header.place("truth") if with_truth else None
    tasks, workers = LabelCodes(), LabelCodes()
    members = [workers[name] for name in names]
    truth: dict[str, int] = {}
    entries = array("i")
    for number, cells in table.rows():
        task, worker = tasks[cells[task_place]], workers[cells[worker_place]]
        if min(task, worker) == ABSTAIN:
            raise VotesackError(f"{source}, row {number}: the {TITLES[task != ABSTAIN]} is empty")
        if truth_place is not None:
            _note_truth(truth, tasks.labels[task], coder[cells[truth_place]], f"{source}, row {number}")
        if worker < len(names):
            entries.extend((worker, task, coder[cells[label_place]], number))

    limits.VOTE_CELLS.check(len(names) * len(tasks.labels), f"{source}, as tasks × members")
    by, on, labels, numbers = np.asarray(entries).reshape(-1, 4).T
    codes = np.full((len(names), len(tasks.labels)), ABSTAIN, dtype=coder.dtype)
    _, first = np.unique(by.astype(np.int64) * len(tasks.labels) + on, return_index=True)
    codes[by[first], on[first]] = labels[first]
    if (clashes := np.flatnonzero(codes[by, on] != labels)).size:
        clash = clashes[0]
        raise VotesackError(
            f"{source}, row {numbers[clash]}: the worker {quoted(workers.labels[by[clash]])} gave another "
            f"label for the task {quoted(tasks.labels[on[clash]])} too; keep one"
        )
    present = set(np.unique(by).tolist())
    absent = [name for name, member in zip(names, members, strict=True) if member not in present]
    return LongForm(tasks.labels, codes[members], truth, absent)


def long_votes(table: Table, names: Sequence[str], truth_source: TableSource | None) -> Votes:
    source, coder = table.header.source, LabelCodes()
    table.header.places(TITLES)
    if truth_source is None and not table.header.has("truth"):
        raise VotesackError(f"{source}: votes in long form need a column 'truth', or a truth table (--truth)")
    form = read_long(table, names, coder, with_truth=truth_source is None)
    if form.absent:
        raise VotesackError(
            f"{source}, column 'worker': there is no row for the member {listed(form.absent)}"
        )
    truth = form.truth if truth_source is None else _read_truth(truth_source, coder)
    known = [place for place, task in enumerate(form.tasks) if task in truth]
    if not known:
        raise VotesackError(f"{source}: none of its tasks has a truth")
    if len(known) < max(len(form.tasks), len(truth)):
        message = "%s: left out %d tasks without a truth, and %d truths without a task"
        _log.warning(message, source, len(form.tasks) - len(known), len(truth) - len(known))
    truths = np.array([truth[form.tasks[place]] for place in known], dtype=coder.dtype)
    return Votes(form.codes.take(known, axis=1).astype(coder.dtype, copy=False), truths, tuple(coder.labels))


def _read_truth(source: TableSource, coder: LabelCodes) -> dict[str, int]:
    truth: dict[str, int] = {}
    with open_table(source, Expected("truth", {"task", "truth", "label"}, limits.VOTE_CELLS)) as table:
        header = table.header
        task, label = header.places(
            ["task", "label" if header.has("label") and not header.has("truth") else "truth"]
        )
        for number, cells in table.rows():
            _note_truth(truth, label_of(cells[task]), coder[cells[label]], f"{header.source}, row {number}")
    return truth


def _note_truth(truth: dict[str, int], task: str, code: int, where: str) -> None:
    if code != ABSTAIN and truth.setdefault(task, code) != code:
        raise VotesackError(f"{where}: the task {quoted(task)} has another truth in an earlier row")
