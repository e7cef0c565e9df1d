"""Votes as crowd platforms export them: a row per answer, with `task`, `worker` and `label`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from votesack._data import limits
from votesack._data.examples import Votes
from votesack._data.labels import ABSTAIN, LabelCodes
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
    tasks: LabelCodes
    """In the order of their first rows."""
    codes: Ints
    truth: Ints
    """By task; −1 where it is not given."""
    absent: list[str]


def read_long(table: Table, names: Sequence[str], coder: LabelCodes, *, with_truth: bool) -> LongForm:
    source = table.header.source
    task_place, worker_place, label_place = table.header.places(TITLES)
    places = [*([table.header.place("truth")] if with_truth else []), label_place]
    tasks, workers = LabelCodes(), LabelCodes()
    members = [workers[name] for name in names]
    parts = [np.empty((len(places) + 3, 0), dtype=np.int32)]
    for block in table.blocks():
        keys = [block.codes([task_place], tasks), block.codes([worker_place], workers)]
        parts.append(np.vstack([*keys, [block.row_numbers], block.codes(places, coder)], dtype=np.int32))
    entries = np.hstack(parts)
    for key, title in zip(entries, TITLES[:2], strict=False):
        if (key == ABSTAIN).any():
            raise VotesackError(f"{source}, row {entries[2, key.argmin()]}: the {title} is empty")
    truth = _by_task(tasks, entries[0], entries[3] if with_truth else entries[3, :0], entries[2], source)

    limits.VOTE_CELLS.check(len(names) * len(tasks.labels), f"{source}, as tasks × members")
    on, by, numbers, *_, labels = entries[:, entries[1] < len(names)]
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
    return LongForm(tasks, codes[members], truth, absent)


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
    tasks = len(form.tasks.labels)
    truth = form.truth if truth_source is None else _read_truth(truth_source, form.tasks, coder)
    known, truths = np.flatnonzero(truth[:tasks] != ABSTAIN), int(np.count_nonzero(truth != ABSTAIN))
    if not known.size:
        raise VotesackError(f"{source}: none of its tasks has a truth")
    if len(known) < max(tasks, truths):
        message = "%s: left out %d tasks without a truth, and %d truths without a task"
        _log.warning(message, source, tasks - len(known), truths - len(known))
    codes = form.codes.take(known, axis=1).astype(coder.dtype, copy=False)
    return Votes(codes, truth[known].astype(coder.dtype), tuple(coder.labels))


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
    given = np.flatnonzero((truths != ABSTAIN) & (on[: len(truths)] != ABSTAIN))
    first = given[np.unique(on[given], return_index=True)[1]]
    truth = np.full(len(tasks.labels), ABSTAIN)
    truth[on[first]] = truths[first]
    if (clashes := given[truth[on[given]] != truths[given]]).size:
        task = quoted(tasks.labels[on[clashes[0]]])
        raise VotesackError(
            f"{source}, row {numbers[clashes[0]]}: the task {task} has another truth in an earlier row"
        )
    return truth
