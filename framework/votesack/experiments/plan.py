"""A config as tasks, with their data read and checked before any work starts.

Two tasks are the same run if they agree in their data's contents, their plugins' versions, and the options
that differ from the defaults. A hash of those is the run's key, so adding an option never changes a key.
"""

import hashlib
import inspect
import json
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from importlib.metadata import version
from itertools import product
from operator import methodcaller
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from votesack.config import as_user_error
from votesack.data import limits
from votesack.data.pool import Reading
from votesack.errors import VotesackError, quoted
from votesack.experiments.config import FILES, LIMITS, METHOD, OPEN, PoolFiles, Share, read_axes
from votesack.experiments.records import Run
from votesack.io.files import ConfigSource
from votesack.io.pool import pool_from
from votesack.plugin.classifier import Classifier
from votesack.plugin.featurizer import Featurizer
from votesack.plugin.registry import Component, registry
from votesack.settings import Settings, settings_for
from votesack.sklearn.pools import Protocol, read_labelled

_OF_A_POOL = (*LIMITS, "seed")
_NOT_INSTALLED = "not installed"


class TrialOptions(Protocol):
    classifier: Classifier

    @property
    def given(self) -> list[str]:
        """The options that differ from their defaults, as for `Settings`."""
        return list(self.model_dump(exclude_defaults=True))


@dataclass(frozen=True)
class Split:
    """A task's data."""

    seen: Any
    """The `Pool` to select from, or the `Labelled` table to train on."""
    test: Any = None
    """The `Pool` of a fixed test table, if there is one."""

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for part in [*self.seen.contents(), *(self.test.contents() if self.test else ())]:
            is_array = isinstance(part, np.ndarray)
            digest.update(json.dumps([part.dtype.str, part.shape] if is_array else part).encode())
            digest.update(np.ascontiguousarray(part).data if is_array else b"")
        return digest.hexdigest()


@dataclass(frozen=True)
class Task:
    """One run, with all that a worker needs for it except the data."""

    pool: str
    digest: str
    """Of the data's contents."""
    options: Settings | TrialOptions
    extras: Mapping[str, Any] = field(default_factory=dict)
    """What `select` does not take: `holdout`, `test`, a limit as a `Share`, or an unused `provider`."""
    method: Mapping[str, Any] | None = None
    """The name of its method, if it has one, and the options that this sets."""

    @property
    def limited_columns(self) -> dict[str, object]:
        if share := self.extras.get("budget"):
            return {share.column: share}
        return dict(getattr(self.options, "limits", {}))

    @cached_property
    def config(self) -> dict[str, Any]:
        """The options and the extras as JSON, which is the same in every process."""
        return {**_as_json(self.options), **{name: _as_json(value) for name, value in self.extras.items()}}

    @cached_property
    def versions(self) -> dict[str, str]:
        return _versions_of(self.options)

    @cached_property
    def key(self) -> str:
        names = [*self.options.given, *(name for name, value in self.extras.items() if value)]
        given = {name: self.config[name] for name in names}
        identity = json.dumps([given, self.digest, self.versions], sort_keys=True)
        return hashlib.sha256(identity.encode()).hexdigest()[:32]

    def record(self, **outcome: Any) -> Run:
        parts = dict(self.options) | dict(self.extras)
        if "metric" not in self.options.given:
            parts.pop("metric", None)
        labels = {name: _label(part) for name, part in parts.items() if isinstance(part, Component)}
        run = Run(
            key=self.key, pool=self.pool, config=self.config, labels=labels, versions=self.versions, **outcome
        )
        return run.named(self.pool, self.method)

    def check_versions(self) -> None:
        """A worker must have the same packages. Classes that are not installed travel with the task."""
        here, planned = (
            {name: number for name, number in versions.items() if not number.startswith(_NOT_INSTALLED)}
            for versions in (_versions_of(self.options), self.versions)
        )
        if here != planned:
            raise VotesackError(f"this worker has {here}, but the experiment was planned with {planned}")


def plan(config: ConfigSource, overrides: Iterable[str], root: Path | None = None) -> "Workload":
    axes, folder = read_axes(config, overrides, root)
    workload, mistakes = Workload(folder), []
    for count, values in enumerate(_combinations(axes), 1):
        limits.RUNS.check(count, "grid, with the pools' own budgets and seeds")
        try:
            with as_user_error():
                workload.add({key: value for key, value in values.items() if value is not None})
        except VotesackError as error:
            mistakes.append(str(error))
    if mistakes := mistakes or [*workload.shared_names(), *workload.misfits()]:
        raise VotesackError("\n".join(dict.fromkeys(mistakes)))
    return workload


def _combinations(axes: dict[str, list[Any]]) -> Iterator[dict[str, Any]]:
    """The values of each run. A pool's own budgets and seeds take the place of the experiment's.

    A method's options take the place of both.
    """
    for key in _OF_A_POOL:
        if key in axes and all(getattr(pool, key, None) for pool in axes.get("pool", [None])):
            raise VotesackError(f"{key}: it would go unused, since every pool has its own")
    for places in product(*(range(len(values)) for values in axes.values())):
        place_of = dict(zip(axes, places, strict=True))
        values = {key: axes[key][place] for key, place in place_of.items()}
        of_pool = {key: given for key in _OF_A_POOL if (given := getattr(values.get("pool"), key, None))}
        name, of_method = values.pop(METHOD, (None, {}))
        # A value that is replaced is run once, in the grid's first place.
        is_repeat = any(place_of.get(key) for key in (*of_pool, *of_method))
        if name is not None:
            of_method = of_method | {METHOD: {"name": name, "sets": sorted(of_method)}}
        if not is_repeat:
            own = {key: given for key, given in of_pool.items() if key not in of_method}
            for chosen in product(*own.values()):
                yield values | dict(zip(own, chosen, strict=True)) | of_method


class Workload:
    """A grid's tasks, and their data by its digest."""

    def __init__(self, folder: Path) -> None:
        self.tasks: list[Task] = []
        self.data: dict[str, Split] = {}
        self.inputs: set[Path] = set()
        self._folder = folder
        self._read_before: dict[tuple[Any, ...], Split | str] = {}

    def add(self, values: dict[str, Any]) -> None:
        method = values.pop(METHOD, None)
        if "data" in values and "classifier" not in values:
            raise VotesackError("classifier: every method needs one, to compare classifiers")
        self.tasks.append(
            replace(self._trial(values) if "data" in values else self._selection(values), method=method)
        )

    def shared_names(self) -> Iterator[str]:
        digests: dict[tuple[str, str], str] = {}
        for task in self.tasks:
            reading = repr(getattr(task.options, "reading", None))
            if digests.setdefault((task.pool, reading), task.digest) != task.digest:
                yield f"pool: different pools have the name {quoted(task.pool)}"

    def misfits(self) -> Iterator[str]:
        """Messages for the values that suit none of the tables. One that suits some fails on the others."""
        checks: dict[tuple[str, object], Callable[[Any], object]] = {}
        for task in self.tasks:
            if isinstance(options := task.options, TrialOptions):
                checks["", options.train_size] = options.require_rows
                continue
            checks["objective: ", options.objective.kind] = options.objective.check_needs
            checks |= {("budget: ", column): methodcaller("costs", column) for column in task.limited_columns}
        for (path, _), check in checks.items():
            refusals = []
            for data in self.data.values():
                try:
                    check(data.seen)
                except VotesackError as error:
                    refusals.append(f"{path}{error}")
            if len(refusals) == len(self.data):
                yield from refusals

    def _trial(self, values: dict[str, Any]) -> Task:
        path, target, ignore = values.pop("data", ""), values.pop("target", "truth"), values.pop("ignore", ())
        read = partial(read_labelled, path, target, ignore, self._folder)
        data = self._read("data", [path], target, lambda: Split(read()))
        name = path if target == "truth" else f"{path} ({target})"
        return Task(name, data.digest, TrialOptions.model_validate(values))

    def _selection(self, values: dict[str, Any]) -> Task:
        files = values.pop("pool", None) or PoolFiles(**{key: values.pop(key, None) for key in FILES})
        extras = _take_extras(values, files)
        is_cascade = "mean_budget" in values or "mean_budget" in extras
        settings = settings_for(None, files.votes, cascade=is_cascade, **values)
        paths = [getattr(files, key) for key in FILES]
        may_be_sparse = not (extras["holdout"] or files.test or is_cascade)
        read = partial(self._tables, paths, settings.reading, may_be_sparse=may_be_sparse)
        data = self._read("pool", paths, repr(settings.reading), read)
        # Only the table tells that it has scores or samples, which change the default objective.
        if data.seen.scores or data.seen.first_sample:
            settings = settings_for(data.seen, None, **values)
        return Task(files.name or " + ".join(filter(None, paths)), data.digest, settings, extras)

    def _tables(self, paths: list[str | None], reading: Reading, *, may_be_sparse: bool) -> Split:
        members, votes, truth, test, test_truth = (self._folder / path if path else None for path in paths)
        pool = pool_from(members, votes, truth, reading, may_be_sparse=may_be_sparse)
        if test is None:
            return Split(pool)
        # Nothing splits the test table, so it needs no groups or times.
        unsplit = replace(reading, groups=None, time=None, match=pool.reading.match)
        if pool.inputs:
            # What its own content suggests may be another featurizer.
            specs = [{"column": name, **options} for name, options in pool.inputs.featurizers.items()]
            unsplit = replace(unsplit, inputs=specs)
        split = Split(pool, pool_from(members, test, test_truth, unsplit, may_be_sparse=False))
        if votes and test.samefile(votes):
            raise VotesackError("test: it is the votes table itself, so nothing would be held out")
        return split

    def _read(self, key: str, paths: list[str | None], variant: str, read: Callable[[], Split]) -> Split:
        """Data is read once, and hashed as read, so no later edit can slip in between."""
        if (identity := (*paths, variant)) not in self._read_before:
            self.inputs |= {self._folder / path for path in paths if path}
            try:
                self._read_before[identity] = read()
            except VotesackError as error:
                self._read_before[identity] = f"{key}: {error}"
        if isinstance(data := self._read_before[identity], str):
            raise VotesackError(data)
        self.data[data.digest] = data
        return data


def _take_extras(values: dict[str, Any], files: PoolFiles) -> dict[str, Any]:
    """Remove a task's `extras` from its values, which leaves the options of `select`."""
    extras = {"holdout": values.pop("holdout", None)}
    if extras["holdout"] and not files.votes:
        raise VotesackError(f"holdout: it needs votes, and {quoted(files.members)} has none")
    if files.test and (extras["holdout"] or not files.votes):
        raise VotesackError("test: it goes with `votes` to select on, and takes the place of `holdout`")
    if files.test_truth and not files.test:
        raise VotesackError("test_truth: it goes with `test`, and there is none")
    provider = values.pop("provider", None)
    waiting = [name for name, value in values.get("objective", ()) if value is OPEN]
    if provider and waiting:
        values["objective"] = values["objective"].model_copy(update=dict.fromkeys(waiting, provider))
    elif provider:
        extras["provider"] = provider
    extras |= {name: values.pop(name) for name in LIMITS if isinstance(values.get(name), Share)}
    if "mean_budget" in extras and extras["mean_budget"].column != "cost":
        raise VotesackError("mean_budget.column: a mean budget is always about the cost")
    return extras | ({"test": True} if files.test else {})


def _label(component: Component) -> str:
    changed = component.model_dump(exclude_defaults=True, exclude={"kind"})
    values = {name: getattr(component, name) for name in changed}
    options = ", ".join(
        f"{name}={_label(value) if isinstance(value, Component) else value}" for name, value in values.items()
    )
    return f"{component.kind}({options})" if options else component.kind


def _as_json(value: Any) -> Any:
    if not isinstance(value, BaseModel):
        return value
    return _sets_sorted(value.model_dump(), value.model_dump(mode="json"))


def _sets_sorted(value: Any, dumped: Any) -> Any:
    if isinstance(value, Set) and isinstance(dumped, list):
        return sorted(dumped, key=json.dumps)
    if isinstance(value, dict) and isinstance(dumped, dict) and len(value) == len(dumped):
        return dict(zip(dumped, map(_sets_sorted, value.values(), dumped.values()), strict=True))
    if isinstance(value, list | tuple) and isinstance(dumped, list) and len(value) == len(dumped):
        return list(map(_sets_sorted, value, dumped))
    return dumped


def _versions_of(options: BaseModel) -> dict[str, str]:
    versions = {"votesack": registry().version}
    specs = [spec for spec in getattr(options, "inputs", None) or () if isinstance(spec, dict)]
    featurizers = [Featurizer.of({key: spec[key] for key in spec if key != "column"}) for spec in specs]
    for component in _components([options, featurizers]):
        entry, component_class = registry().installed.get((component.role, component.kind)), type(component)
        name = f"{component_class.__module__}.{component_class.__name__}"
        if not (entry and entry.component is component_class):
            versions[name] = f"{_NOT_INSTALLED}, {_source(component_class)}"
        elif entry.package != "votesack":
            # Its author may edit it without raising its version.
            versions |= {entry.package: entry.version, name: _source(component_class)}
        if isinstance(component, Classifier):
            versions["scikit-learn"] = version("scikit-learn")
    return versions


@cache
def _source(component: type) -> str:
    """A hash of its module's file. A class without one, as in a notebook, never matches a stored run."""
    try:
        return hashlib.sha256(Path(inspect.getfile(component)).read_bytes()).hexdigest()[:16]
    except (OSError, TypeError):
        return uuid.uuid4().hex[:16]


def _components(value: object) -> Iterator[Component]:
    if isinstance(value, Component):
        yield value
    if isinstance(value, BaseModel | Mapping):
        value = list(dict(value).values())
    if isinstance(value, list | tuple | Set):
        for part in value:
            yield from _components(part)
