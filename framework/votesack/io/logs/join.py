"""Joins members' answers by example id, into one row for each example."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from votesack.data import limits
from votesack.data.examples import ABSTAIN
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, listed, quoted
from votesack.io.logs.ledger import UNKNOWN, Ledger, Run, Texts, fill_in_likeliest, runs_by_member
from votesack.io.outputs import storable

# MERGED The inputs of the joined examples.

_FIRST = ("task", "category", "prompt")


def input_columns(
    ledger: Ledger, examples: Sequence[int], truths: Sequence[str], notes: list[str]
) -> dict[str, list[str]]:
    columns = {
        name: [storable(kept.get(example, "").strip()) for example in examples]
        for name in [*_FIRST, *sorted(ledger.inputs.keys() - set(_FIRST))]
        if (kept := ledger.inputs.get(name))
    }
    pairs = [pair for pair in zip(columns.get("category", ()), truths, strict=False) if all(pair)]
    if pairs and all(category.casefold() == truth.casefold() for category, truth in pairs):
        del columns["category"]
        notes.append("Left out the category, since it is the truth.")
    return {name: cells for name, cells in columns.items() if any(cells)}


def task_notes(inputs: Mapping[str, list[str]], questions: Ints) -> Iterator[str]:
    """`questions` has each example's hash."""
    if len(tasks := sorted(set(inputs.get("task", ())) - {""})) < 2:
        return
    yield f"Joined {len(tasks):,} different tasks, which the column 'task' keeps: {listed(tasks)}."
    known = questions != UNKNOWN
    in_tasks = set(zip(questions[known].tolist(), np.array(inputs["task"], object)[known], strict=True))
    if repeats := len(in_tasks) - len(np.unique(questions[known])):
        yield (
            f"{repeats:,} questions recur in another task, which makes estimates too hopeful. If they are "
            "one task under several prompts, give `reader.tasks_are_prompts=true`."
        )


_Key = TypeVar("_Key")
_Column: TypeAlias = Callable[[Run], Ints | None]
_QUESTIONS: _Column = attrgetter("questions")
_TARGETS: _Column = attrgetter("targets")
_NOT_ASKED = -1
# On fewer examples, members can agree throughout by being right.
_EXAMPLES_TO_SUSPECT = 20


@dataclass
class Member:
    """Each array has an item for each joined example."""

    runs: list[Run]
    rows: Ints
    """Which answer was taken, counting through the runs; −1 where the member was not asked."""
    labels: Ints
    failed: NDArray[np.bool_]
    figures: dict[str, Floats]
    probabilities: dict[int, Floats]


@dataclass
class Joined:
    ids: list[str]
    targets: Ints
    forms: list[tuple[int, ...]]
    """By target."""
    first_forms: Ints
    """By example: the code of its truth, where no verdict speaks for another form."""
    inputs: dict[str, list[str]]
    members: dict[str, Member]
    labels: Texts
    objects: list[str]
    has_unasked: bool
    notes: list[str]

    @property
    def tasks(self) -> list[str]:
        return self.inputs.get("task") or [""] * len(self.ids)


def join(ledger: Ledger) -> Joined:
    notes = list(dict.fromkeys(ledger.notes))
    questions = _agreed_questions(ledger)
    targets = _agreed_targets(ledger)
    classes = {forms[0] for forms in ledger.targets.forms}
    for run in ledger.runs:
        fill_in_likeliest(run, classes)
    runs = runs_by_member(ledger, notes)
    limits.MEMBERS.check(len(runs), "the logs")
    taken = _first_answers(runs, ledger, notes)
    in_crowd = any(run.setup.in_crowd for run in ledger.runs)
    examples = _kept_examples({name: own for name, (own, _) in taken.items()}, ledger, in_crowd, notes)
    limits.LOGGED_CELLS.check(len(runs) * len(examples), "the joined votes")
    members = {}
    for name, (answered, rows) in taken.items():
        by_example = np.full(len(ledger.examples.texts), _NOT_ASKED, dtype=np.int32)
        by_example[answered] = rows
        members[name] = _member(runs[name], by_example[examples])
        if failed := np.count_nonzero(members[name].failed):
            notes.append(f"{quoted(name)} failed on {failed:,} examples, which count as no answer.")
    first_forms = np.array([*(forms[0] for forms in ledger.targets.forms), ABSTAIN], np.int32)[
        targets[examples]
    ]
    inputs = input_columns(ledger, examples.tolist(), ledger.labels.spelt(first_forms), notes)
    notes += [*task_notes(inputs, questions[examples]), *_unmatched(ledger, examples), *_copies(members)]
    return Joined(
        ids=ledger.examples.spelt(examples),
        targets=targets[examples],
        forms=ledger.targets.forms,
        first_forms=first_forms,
        inputs=inputs,
        members=members,
        labels=ledger.labels,
        objects=ledger.objects,
        has_unasked=any((member.rows == _NOT_ASKED).any() for member in members.values()),
        notes=notes,
    )


def _clashes(ledger: Ledger, column: _Column, firsts: Ints) -> Iterator[tuple[Run, int]]:
    """Fills `firsts` with each example's first known value, and yields each run and row that differs."""
    for run in ledger.runs:
        if (values := column(run)) is None:
            continue
        new = np.flatnonzero((values != UNKNOWN) & (firsts[run.examples] == UNKNOWN))
        examples, earliest = np.unique(run.examples[new], return_index=True)
        firsts[examples] = values[new[earliest]]
        for row in np.flatnonzero((values != UNKNOWN) & (values != firsts[run.examples])).tolist():
            yield run, row


def _origin(ledger: Ledger, column: _Column, example: int) -> str:
    """Where the example's first known value stands."""
    return next(
        run.where(row)
        for run in ledger.runs
        if (values := column(run)) is not None
        for row in np.flatnonzero((run.examples == example) & (values != UNKNOWN))
    )


def _agreed_questions(ledger: Ledger) -> Ints:
    """By example."""
    firsts = np.full(len(ledger.examples.texts), UNKNOWN)
    for run, row in _clashes(ledger, _QUESTIONS, firsts):
        example, origin = (
            ledger.examples.texts[run.examples[row]],
            _origin(ledger, _QUESTIONS, run.examples[row]),
        )
        raise run.mistake(row, f"the id {quoted(example)} stands for a different question in {origin}")
    return firsts


def _agreed_targets(ledger: Ledger) -> Ints:
    """By example. One log may know more forms of a truth than another, but they must share one."""
    targets = np.full(len(ledger.examples.texts), UNKNOWN)
    for run, row in _clashes(ledger, _TARGETS, targets):
        assert run.targets is not None
        example = run.examples[row]
        ours, theirs = (
            [ledger.labels.texts[form] for form in ledger.targets.forms[target]]
            for target in (run.targets[row], targets[example])
        )
        if set(ours).isdisjoint(theirs):
            raise run.mistake(
                row,
                f"the id {quoted(ledger.examples.texts[example])} has the truth {quoted(ours[0])}, but "
                f"{quoted(theirs[0])} in {_origin(ledger, _TARGETS, example)}; is it a different question?",
            )
    return targets


def _first_answers(
    members: Mapping[str, list[Run]], ledger: Ledger, notes: list[str]
) -> dict[str, tuple[Ints, Ints]]:
    """By member: its examples in the order of its logs, and the row of its first answer that did not fail."""
    taken, copies, repeats = {}, 0, 0
    for name, runs in members.items():
        examples = np.concatenate([run.examples for run in runs])
        epochs = np.concatenate([run.repeats for run in runs])
        failed = np.concatenate([run.failed for run in runs])
        order = np.lexsort((failed, epochs, examples))
        is_copy = (np.diff(examples[order]) == 0) & (np.diff(epochs[order]) == 0)
        answered_twice = is_copy & ~failed[order[1:]]
        _refuse_other_answers(name, runs, order[:-1][answered_twice], order[1:][answered_twice], ledger)
        best_first = np.lexsort((epochs, failed))
        distinct, best = np.unique(examples[best_first], return_index=True)
        as_logged = np.argsort(np.unique(examples, return_index=True)[1])
        taken[name] = distinct[as_logged], best_first[best][as_logged]
        copies += int(is_copy.sum())
        repeats += len(examples) - len(distinct) - int(is_copy.sum())
    if copies:
        notes.append(f"Dropped {copies:,} duplicates of an answer, as from a repeated run.")
    if repeats:
        notes.append(
            f"Dropped {repeats:,} repeats, such as epochs, since they are not independent examples: "
            "each member's first answer is taken."
        )
    return taken


def _refuse_other_answers(name: str, runs: list[Run], earlier: Ints, later: Ints, ledger: Ledger) -> None:
    if not later.size:
        return
    one, other = _member(runs, earlier), _member(runs, later)
    differs = one.labels != other.labels
    if "score" in one.figures and "score" in other.figures:
        differs |= np.abs(one.figures["score"] - other.figures["score"]) > 0
    if differs.any():
        pair = differs.argmax()
        (first_run, first_row), (run, row) = _located(runs, earlier[pair]), _located(runs, later[pair])
        advice = "" if run.path == first_run.path else ", or make them separate members with `names`"
        raise run.mistake(
            row,
            f"{quoted(name)} answers {quoted(ledger.examples.texts[run.examples[row]])} twice, and "
            f"differently in {first_run.where(first_row)}; keep one run{advice}",
        )


def _located(runs: Sequence[Run], row: int) -> tuple[Run, int]:
    for run in runs:
        if row < len(run.examples):
            break
        row -= len(run.examples)
    return run, row


def _kept_examples(answered: Mapping[str, Ints], ledger: Ledger, in_crowd: bool, notes: list[str]) -> Ints:
    """An example that a member never saw is no mistake of that member, so only a crowd can keep it."""
    asked = np.bincount(np.concatenate(list(answered.values())))
    if in_crowd:
        return np.flatnonzero(asked)
    first = next(iter(answered.values()))
    shared, total = first[asked[first] == len(answered)], np.count_nonzero(asked)
    if not shared.size:
        firsts = [f"{name}: {ledger.examples.texts[own[0]]}" for name, own in answered.items()]
        raise VotesackError(
            f"no example id is common to all members (their first ids are {listed(firsts, 4)}); collect only "
            "logs of the same task, give the files of one member one name with `names` or, for a crowd, "
            'select from its table with `missing="unasked"`'
        )
    if len(shared) < total:
        counts = [f"{quoted(name)} has {len(own):,}" for name, own in answered.items() if len(own) < total]
        notes.append(
            f"Dropped {total - len(shared):,} of {total:,} examples that not every member was asked: "
            f"{', '.join(counts[:12])}."
        )
    return np.asarray(shared)


def _member(runs: list[Run], rows: Ints) -> Member:
    def taken(columns: Sequence[NDArray[Any]], blank: object) -> NDArray[Any]:
        # The blank goes last, where the row −1 finds it.
        return np.concatenate([*columns, np.array([blank], dtype=columns[0].dtype)])[rows]

    def by_key(tables: Sequence[Mapping[_Key, Floats]]) -> dict[_Key, Floats]:
        blanks = [np.broadcast_to(np.nan, len(run.examples)) for run in runs]
        keys = dict.fromkeys(key for table in tables for key in table)
        limits.LOGGED_CELLS.check(len(keys) * len(rows), "the joined votes")
        columns = {
            key: taken([table.get(key, blank) for table, blank in zip(tables, blanks, strict=True)], np.nan)
            for key in keys
        }
        return {key: column for key, column in columns.items() if not np.isnan(column).all()}

    return Member(
        runs,
        rows,
        labels=taken([run.labels for run in runs], ABSTAIN),
        failed=taken([run.failed for run in runs], False),
        figures=by_key([run.figures for run in runs]),
        probabilities=by_key([run.probabilities for run in runs]),
    )


def _unmatched(ledger: Ledger, examples: Ints) -> Iterator[str]:
    for run in ledger.runs:
        if run.model is None and run.targets is not None and not np.isin(run.examples, examples).any():
            theirs, ours = ledger.examples.spelt(np.array([run.examples[0], examples[0]]))
            yield (
                f"No id in {str(run.path)!r} is that of an answer: it starts with {quoted(theirs)}, and they "
                f"with {quoted(ours)}."
            )


def _copies(members: Mapping[str, Member]) -> Iterator[str]:
    first, *others = (member.labels for member in members.values())
    is_telling = others and np.count_nonzero(first != ABSTAIN) >= _EXAMPLES_TO_SUSPECT
    if is_telling and all(np.array_equal(first, other) for other in others):
        yield "All members give the same answer to every example. If that is the truth, name `reader.answer`."
