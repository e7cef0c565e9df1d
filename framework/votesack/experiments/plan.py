"""Turns a config into tasks, and reads their data, before any work starts."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from votesack import defaults
from votesack.config import as_user_error
from votesack.data import limits
from votesack.data.pool import Reading
from votesack.errors import VotesackError, quoted
from votesack.experiments.config import FILES, LIMITS, OF_A_POOL, OPEN, PoolFiles, Share, read_axes
from votesack.experiments.tasks import (
    SelectionOptions,
    Split,
    Tables,
    Task,
    TrialOptions,
    digest_of,
    selected_from,
)
from votesack.io.files import ConfigSource
from votesack.io.pool import pool_from
from votesack.plugin.objective import Objective
from votesack.settings import default_objective
from votesack.sklearn.pools import read_labelled


@dataclass
class Plan:
    tasks: list[Task] = field(default_factory=list)
    data: dict[str, Tables] = field(default_factory=dict)
    """By digest."""
    inputs: set[Path] = field(default_factory=set)


def plan(config: ConfigSource, overrides: Iterable[str], root: Path | None = None) -> Plan:
    axes, folder = read_axes(config, overrides, root)
    planner = _Planner(folder)
    for count, values in enumerate(_combinations(axes), 1):
        limits.RUNS.check(count, "grid, with the pools' own budgets and seeds")
        planner.add({key: value for key, value in values.items() if value is not None})
    if mistakes := planner.mistakes or [*_shared_names(planner.plan), *_misfits(planner.plan)]:
        raise VotesackError("\n".join(dict.fromkeys(mistakes)))
    return planner.plan


def _combinations(axes: dict[str, list[Any]]) -> Iterator[dict[str, Any]]:
    """A pool's own budgets and seeds take the place of the experiment's."""
    for key in OF_A_POOL:
        if key in axes and all(getattr(pool, key, None) for pool in axes.get("pool", [None])):
            raise VotesackError(f"{key}: it would go unused, since every pool has its own")
    for places in product(*(range(len(values)) for values in axes.values())):
        place_of = dict(zip(axes, places, strict=True))
        values = {key: axes[key][place] for key, place in place_of.items()}
        own = {key: given for key in OF_A_POOL if (given := getattr(values.get("pool"), key, None))}
        if not any(place_of.get(key) for key in own):
            for chosen in product(*own.values()):
                yield values | dict(zip(own, chosen, strict=True))


def _shared_names(planned: Plan) -> list[str]:
    digests: dict[tuple[str, object], str] = {}
    return [
        f"pool: different pools have the name {quoted(task.pool)}"
        for task in planned.tasks
        if digests.setdefault((task.pool, repr(getattr(task.options, "reading", None))), task.digest)
        != task.digest
    ]


def _misfits(planned: Plan) -> list[str]:
    """A value that suits none of the grid's tables is a mistake. One that suits some fails on the others."""
    checks: dict[tuple[str, object], Callable[[Any], object]] = {}
    for task in planned.tasks:
        options = task.options
        if isinstance(options, TrialOptions):
            checks["", options.train_size] = options.require_rows
        else:
            checks["objective: ", type(options.objective)] = options.objective._require_of
            for column in task.limited_columns:
                checks["budget: ", column] = lambda pool, column=column: pool.costs(column)  # type: ignore[misc]
    mistakes = []
    for (path, _), check in checks.items():
        refusals = []
        for data in planned.data.values():
            try:
                check(selected_from(data))
            except VotesackError as error:
                refusals.append(f"{path}{error}")
        mistakes += refusals if len(refusals) == len(planned.data) else []
    return mistakes


class _Planner:
    def __init__(self, folder: Path) -> None:
        self.plan, self.mistakes = Plan(), list[str]()
        self._folder = folder
        self._digests: dict[tuple[Any, ...], str | None] = {}

    def add(self, values: dict[str, Any]) -> None:
        try:
            with as_user_error():
                task = self._trial(values) if "classifier" in values else self._selection(values)
        except VotesackError as error:
            self.mistakes.append(str(error))
        else:
            self.plan.tasks += [task] if task else []

    def _trial(self, values: dict[str, Any]) -> Task | None:
        data, target, ignore = values.pop("data", ""), values.pop("target", "truth"), values.pop("ignore", ())
        digest = self._read("data", [data], lambda: read_labelled(data, target, ignore, self._folder), target)
        name = data if target == "truth" else f"{data} ({target})"
        return Task(name, digest, TrialOptions.model_validate(values)) if digest else None

    def _selection(self, values: dict[str, Any]) -> Task | None:
        files = values.pop("pool", None) or PoolFiles.model_validate(
            {key: values.pop(key, None) for key in FILES}
        )
        if values.get("holdout") and not files.votes:
            raise VotesackError(f"holdout: it needs votes, and {quoted(files.members)} has none")
        if files.test and (values.get("holdout") or not files.votes):
            raise VotesackError("test: it goes with `votes` to select on, and takes the place of `holdout`")
        if files.test_truth and not files.test:
            raise VotesackError("test_truth: it goes with `test`, and there is none")
        shares = {name: values.pop(name) for name in LIMITS if isinstance(values.get(name), Share)}
        if "mean_budget" in shares and shares["mean_budget"].column != "cost":
            raise VotesackError("mean_budget.column: a mean budget is always about the cost")
        is_cascade = "mean_budget" in values or "mean_budget" in shares
        default = default_objective(files.votes is not None, values.get("missing"), is_cascade=is_cascade)
        is_default = "objective" not in values
        objective = values.setdefault("objective", default)
        provider = values.pop("provider", None)
        waiting = (
            [name for name, value in objective if value is OPEN] if isinstance(objective, Objective) else []
        )
        if provider and waiting:
            values["objective"], provider = (
                objective.model_copy(update=dict.fromkeys(waiting, provider)),
                None,
            )
        options = SelectionOptions.model_validate(values)
        paths = [getattr(files, key) for key in FILES]
        may_be_sparse = not (options.holdout or files.test or is_cascade)
        read = partial(self._tables, paths, options.reading, may_be_sparse=may_be_sparse)
        digest = self._read("pool", paths, read, repr(options.reading))
        if digest and is_default and getattr(selected_from(self.plan.data[digest]), "scores", None):
            options = SelectionOptions.model_validate(values | {"objective": defaults.OBJECTIVE_WITH_SCORES})
        name = files.name or " + ".join(filter(None, paths))
        return Task(name, digest, options, provider, shares, bool(files.test)) if digest else None

    def _tables(self, paths: list[str | None], reading: Reading, *, may_be_sparse: bool) -> Tables:
        members, votes, truth, test, test_truth = (self._folder / path if path else None for path in paths)
        pool = pool_from(members, votes, truth, reading, may_be_sparse=may_be_sparse)
        if test is None:
            return pool
        # Nothing splits the test table, so it needs no groups or times.
        unsplit = replace(reading, groups=None, time=None)
        if pool.inputs:
            # What its own content suggests may be another featurizer.
            specs = [{"column": name, **options} for name, options in pool.inputs.featurizers.items()]
            unsplit = replace(unsplit, inputs=specs)
        split = Split(pool, pool_from(members, test, test_truth, unsplit, may_be_sparse=False))
        if votes and test.samefile(votes):
            raise VotesackError("test: it is the votes table itself, so nothing would be held out")
        return split

    def _read(self, key: str, paths: list[str | None], read: Any, *variant: str) -> str | None:
        """The data's digest. It is read once, and hashed as read, so no later edit can slip in between."""
        identity = (*paths, *variant)
        if identity not in self._digests:
            self._digests[identity] = None
            self.plan.inputs |= {self._folder / path for path in paths if path}
            try:
                data = read()
            except VotesackError as error:
                raise VotesackError(f"{key}: {error}") from None
            digest = self._digests[identity] = (
                digest_of(data.seen) + digest_of(data.test) if isinstance(data, Split) else digest_of(data)
            )
            self.plan.data[digest] = data
        return self._digests[identity]
