"""Turns a config into tasks, and reads their data, before any work starts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from votesack._api.reading import pool_from
from votesack._api.settings import default_objective
from votesack._data.pool import Pool
from votesack._experiments.config import FILES, PoolFiles
from votesack._experiments.document import OPEN, read_axes
from votesack._experiments.identity import digest_of
from votesack._experiments.tasks import SelectionOptions, Task, TrialOptions
from votesack._formats.documents import ConfigSource
from votesack._formats.labelled import Labelled, read_labelled
from votesack._interfaces.objective import Objective
from votesack._plugin.config import as_user_error
from votesack._plugin.errors import VotesackError, quoted


@dataclass
class Plan:
    tasks: list[Task] = field(default_factory=list)
    data: dict[str, Pool | Labelled] = field(default_factory=dict)
    """By digest."""
    inputs: set[Path] = field(default_factory=set)


def plan(config: ConfigSource, overrides: Iterable[str]) -> Plan:
    axes, folder = read_axes(config, overrides)
    planner = _Planner(folder)
    for values in product(*axes.values()):
        planner.add({key: value for key, value in zip(axes, values, strict=True) if value is not None})
    if mistakes := planner.mistakes or [*_shared_names(planner.plan), *_misfits(planner.plan)]:
        raise VotesackError("\n".join(dict.fromkeys(mistakes)))
    return planner.plan


def _shared_names(planned: Plan) -> list[str]:
    digests: dict[tuple[str, object], str] = {}
    return [
        f"pool: different pools have the name {quoted(task.pool)}"
        for task in planned.tasks
        if digests.setdefault((task.pool, getattr(task.options, "reading", None)), task.digest) != task.digest
    ]


def _misfits(planned: Plan) -> list[str]:
    """A value that suits none of the grid's tables is a mistake. One that suits some fails on the others."""
    checks: dict[tuple[str, object], Callable[[Any], object]] = {}
    for options in (task.options for task in planned.tasks):
        if isinstance(options, TrialOptions):
            checks["", options.train_size] = options.require_rows
        else:
            checks["objective: ", type(options.objective)] = options.objective._require_of
            for column in options.limits:
                checks["budget: ", column] = lambda pool, column=column: pool.costs(column)  # type: ignore[misc]
    mistakes = []
    for (path, _), check in checks.items():
        refusals = []
        for data in planned.data.values():
            try:
                check(data)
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
        objective = values.setdefault(
            "objective", default_objective(files.votes is not None, values.get("missing"))
        )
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
        paths = [files.members, files.votes, files.truth]
        members, votes, truth = (self._folder / path if path else None for path in paths)
        read = partial(pool_from, members, votes, truth, options.reading)
        digest = self._read("pool", paths, read, repr(options.reading))
        name = files.name or " + ".join(filter(None, paths))
        return Task(name, digest, options, provider) if digest else None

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
            digest = self._digests[identity] = digest_of(data)
            self.plan.data[digest] = data
        return self._digests[identity]
