"""One run, with all that a worker needs for it except the data. It reads and writes no file."""

import hashlib
import inspect
import json
import uuid
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel
from threadpoolctl import ThreadpoolController, threadpool_limits

from votesack.data.pool import Pool
from votesack.errors import DeclinedError, VotesackError
from votesack.experiments.config import Share, resolved
from votesack.experiments.records import Run
from votesack.plugin.classifier import Classifier
from votesack.plugin.featurizer import Featurizer
from votesack.plugin.registry import Component, registry
from votesack.plugin.selector import running_clock
from votesack.selection.ensembles import lone_member
from votesack.selection.estimate import halves
from votesack.selection.select import Selection
from votesack.settings import Settings
from votesack.sklearn.pools import Labelled, Protocol, trial


class SelectionOptions(Settings):
    holdout: float | None = None


class TrialOptions(Protocol):
    classifier: Classifier


@dataclass(frozen=True)
class Split:
    """A pool with a fixed test table."""

    seen: Pool
    test: Pool


Tables = Pool | Split | Labelled


def selected_from(data: Tables) -> Pool | Labelled:
    return data.seen if isinstance(data, Split) else data


@dataclass(frozen=True)
class Task:
    pool: str
    digest: str
    """Of the data's contents."""
    options: SelectionOptions | TrialOptions
    unused_provider: Component | None = None
    """The grid's provider, if the objective has no place for it."""
    shares: Mapping[str, Share] = field(default_factory=dict)
    """The limits that are relative to the pool, and so are not among the options yet."""
    has_test: bool = False

    @property
    def limited_columns(self) -> dict[str, object]:
        if share := self.shares.get("budget"):
            return {share.column: share}
        return dict(self.options.limits) if isinstance(self.options, SelectionOptions) else {}

    @cached_property
    def config(self) -> dict[str, Any]:
        unused = {"provider": config_of(self.unused_provider)} if self.unused_provider else {}
        shares = {name: config_of(share) for name, share in self.shares.items()}
        return config_of(self.options) | unused | shares | ({"test": True} if self.has_test else {})

    @cached_property
    def versions(self) -> dict[str, str]:
        return versions_of(self.options)

    @cached_property
    def key(self) -> str:
        return key_of(self.config, self.digest, self.versions)

    def record(self, **outcome: Any) -> Run:
        parts = [*(value for _, value in self.options if isinstance(value, Component)), self.unused_provider]
        labels = {part.role: _label(part) for part in parts if part and part.role in self.config}
        return Run(
            key=self.key, pool=self.pool, config=self.config, labels=labels, versions=self.versions, **outcome
        )


def perform(task: Task, data: Tables) -> Run:
    try:
        here, planned = map(installed, (versions_of(task.options), task.versions))
        if here != planned:
            raise VotesackError(f"this worker has {here}, but the experiment was planned with {planned}")
        if isinstance(task.options, TrialOptions):
            assert isinstance(data, Labelled)
            return _try_classifier(task, task.options, data)
        if task.unused_provider:
            raise DeclinedError(f"the objective {task.options.objective.kind!r} has no place for a provider")
        assert not isinstance(data, Labelled)
        return _select(task, task.options, data)
    except DeclinedError as error:
        return task.record(status="declined", reason=str(error))
    except VotesackError as error:
        return task.record(status="failed", reason=str(error))
    except (Exception, SystemExit) as error:
        return task.record(status="failed", reason=f"{type(error).__name__}: {error}")


def _apart(data: Pool | Split, options: SelectionOptions) -> tuple[Pool, Pool | None]:
    """The examples to select on, and those to score on."""
    if isinstance(data, Split):
        key, pool, held_out = "test", data.seen, data.test.verified()
    elif options.holdout:
        seen, rest = halves(data, options.holdout, options.seed)
        if not seen.size or not rest.size:
            raise VotesackError(f"holdout: {data.examples} examples are too few to split")
        key, pool, held_out = "holdout", data.take(seen), data.take(rest).verified()
    else:
        return data, None
    if held_out.sparse or not held_out.examples:
        raise DeclinedError(
            f"{key}: it needs held-out examples with a truth, that all members were asked about"
        )
    return pool, held_out


def _select(task: Task, options: SelectionOptions, data: Pool | Split) -> Run:
    pool, held_out = _apart(data, options)
    given = {name: value for name, value in options if name != "holdout"}
    settings = Settings.model_validate(given | resolved(task.shares, pool, options.budget))
    unverified = held_out is not None and held_out.sampling.known is None
    # One thread everywhere, so that sums round alike however the grid is run.
    with _thread_pools().limit(limits=1), running_clock() as clock:
        selection = Selection(pool, settings, clock, None, is_split=bool(options.holdout))
        result = selection.chosen()
        single = lone_member(selection.scorer, pool.positions(result.best_single.name)[0])
    if clock.interrupted:
        raise KeyboardInterrupt

    def figures(prefix: str, examples: Pool | None) -> dict[str, float]:
        if (
            examples is None
            or result.accuracy is None
            or not selection.judge.can_judge(result.ensemble, examples)
        ):
            return {}
        judged = selection.judge(result.ensemble, examples, metered=examples is held_out)
        answered = judged.answered()
        found = (
            {f"{prefix}_accuracy": answered.accuracy, f"{prefix}_value": answered.value} if answered else {}
        )
        if examples is held_out and result.promise:
            found["heldout_coverage"] = judged.outcomes.mean(~judged.deferred)
        if examples is held_out:
            found |= {
                "heldout_cost": judged.mean_cost()[0],
                "single_heldout_value": selection.judge(single, examples).value,
            }
        return found

    return task.record(
        status=result.status,
        result=result,
        **figures("measured", pool),
        **figures("heldout", held_out),
        heldout_examples=held_out.examples if held_out else None,
        heldout_stand_in=held_out.reading.stand_in if held_out and unverified else None,
        cost=result.cost,
        seconds=result.seconds,
    )


@cache
def _thread_pools() -> Any:
    """Found once, since the search for them is slow and swallows a Ctrl-C."""
    return ThreadpoolController()


def _try_classifier(task: Task, options: TrialOptions, table: Labelled) -> Run:
    # Building loads scikit-learn's native libraries, whose threads can be limited only afterwards.
    options.classifier.build(options.seed)
    with threadpool_limits(1):
        done = trial(options.classifier, table, options)
    return task.record(
        status="done",
        heldout_accuracy=done.accuracy,
        heldout_examples=len(done.truth),
        cost=done.cost,
        seconds=done.seconds,
        warnings=done.warnings,
    )


def _label(component: Component) -> str:
    changed = component.model_dump(exclude_defaults=True, exclude={"kind"})
    values = {name: getattr(component, name) for name in changed}
    options = ", ".join(
        f"{name}={_label(value) if isinstance(value, Component) else value}" for name, value in values.items()
    )
    return f"{component.kind}({options})" if options else component.kind


# MERGED What makes two runs the same: their config, their data's contents and their plugins' versions.

_NOT_INSTALLED = "not installed"


def key_of(config: dict[str, Any], digest: str, versions: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps([config, digest, versions], sort_keys=True).encode()).hexdigest()[:32]


def config_of(options: BaseModel) -> dict[str, Any]:
    """As JSON, and the same in every process."""
    return dict(_sets_sorted(options.model_dump(), options.model_dump(mode="json")))


def _sets_sorted(value: Any, dumped: Any) -> Any:
    if isinstance(value, Set) and isinstance(dumped, list):
        return sorted(dumped, key=json.dumps)
    if isinstance(value, dict) and isinstance(dumped, dict) and len(value) == len(dumped):
        return dict(zip(dumped, map(_sets_sorted, value.values(), dumped.values()), strict=True))
    if isinstance(value, list | tuple) and isinstance(dumped, list) and len(value) == len(dumped):
        return list(map(_sets_sorted, value, dumped))
    return dumped


def digest_of(data: Pool | Labelled) -> str:
    parts: list[Any] = (
        [data.features, data.labels.tolist()] if isinstance(data, Labelled) else data.contents()
    )
    digest = hashlib.sha256()
    for part in parts:
        is_array = isinstance(part, np.ndarray)
        digest.update(json.dumps([part.dtype.str, part.shape] if is_array else part).encode())
        digest.update(np.ascontiguousarray(part).data if is_array else b"")
    return digest.hexdigest()


def versions_of(options: BaseModel) -> dict[str, str]:
    versions = {"votesack": registry().version}
    specs = [spec for spec in getattr(options, "inputs", None) or () if isinstance(spec, dict)]
    featurizers = [Featurizer.of({key: spec[key] for key in spec if key != "column"}) for spec in specs]
    for component in _components([options, featurizers]):
        entry, its_type = registry().installed.get((component.role, component.kind)), type(component)
        name = f"{its_type.__module__}.{its_type.__name__}"
        if not (entry and entry.component is its_type):
            versions[name] = f"{_NOT_INSTALLED}, {_source(its_type)}"
        elif entry.package != "votesack":
            # Its author may edit it without raising its version.
            versions |= {entry.package: entry.version, name: _source(its_type)}
        if isinstance(component, Classifier):
            versions["scikit-learn"] = version("scikit-learn")
    return versions


def installed(versions: dict[str, str]) -> dict[str, str]:
    """The part that a worker must have too. Other classes travel to it with the task."""
    return {name: number for name, number in versions.items() if not number.startswith(_NOT_INSTALLED)}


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
