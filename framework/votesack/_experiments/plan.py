"""Turns a config into tasks. Every mistake is found here, before any work starts."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from votesack import _limits
from votesack._config import as_user_error
from votesack._errors import VotesackError, quoted
from votesack._experiments.config import FOR_BOTH, FOR_CLASSIFIERS, Axes, Experiment, PoolFiles
from votesack._experiments.tasks import SelectionOptions, Task, TrialOptions
from votesack._io.documents import ConfigSource, read_config
from votesack._io.labelled import Labelled, read_labelled
from votesack._io.members import read_pool
from votesack._pool import Pool
from votesack._provider import Provider
from votesack._registry import registry
from votesack._settings import default_objective
from votesack._types import Floats

_FILES = ("members", "votes", "truth")


class _OpenProvider(Provider):
    kind: str = "open"

    def table(self, n: int) -> Floats:
        raise VotesackError("provider: it is empty, and the objective has none of its own")


_OPEN = _OpenProvider()


@dataclass
class Plan:
    tasks: list[Task] = field(default_factory=list)
    data: dict[str, Pool | Labelled] = field(default_factory=dict)
    """By digest."""
    inputs: set[Path] = field(default_factory=set)


def plan(config: ConfigSource, overrides: Iterable[str]) -> Plan:
    overrides = list(overrides)
    document, folder = read_config(config, overrides)
    grid = document["grid"] = dict(it) if isinstance(it := document.get("grid") or {}, Mapping) else it
    mistakes: list[str] = []
    if isinstance(grid, dict):
        _let_overrides_win(document, grid, overrides)
        runs = math.prod(len(it) if isinstance(it, list | tuple | range) else 1 for it in grid.values())
        _limits.RUNS.check(runs, f"grid, with {runs:,} combinations")
        mistakes += _conflicts(document, grid)
        _open_providers(document, grid)
    try:
        with as_user_error():
            experiment = Experiment.model_validate(document)
    except VotesackError as error:
        raise VotesackError("\n".join([*mistakes, str(error), *_missing_files(document, folder)])) from None
    if mistakes:
        raise VotesackError("\n".join(mistakes))

    planner, axes = _Planner(folder), experiment.axes(list(grid))
    for values in product(*axes.values()):
        planner.add({key: value for key, value in zip(axes, values, strict=True) if value is not None})
    if planner.mistakes:
        raise VotesackError("\n".join(dict.fromkeys(planner.mistakes)))
    return planner.plan


def _let_overrides_win(document: dict[str, Any], grid: dict[str, Any], overrides: list[str]) -> None:
    """`--set seed=1` replaces the grid's seeds, and `--set grid.seed=[1,2]` a seed at the top level."""
    for path in (override.partition("=")[0].strip() for override in overrides):
        key = path.removeprefix("grid.")
        if key in document and key in grid:
            del (grid if key == path else document)[key]


def _conflicts(document: dict[str, Any], grid: dict[str, Any]) -> list[str]:
    given = [key for key in (*document, *grid) if key in Axes.model_fields or key == "ignore"]
    conflicts = [f"grid.{key}: is also given at the top level" for key in grid if key in document]
    if "classifier" in given or "data" in given:
        conflicts += [
            f"{key}: is required to compare classifiers" for key in ("classifier", "data") if key not in given
        ]
        strays = [key for key in given if key not in FOR_CLASSIFIERS + FOR_BOTH]
        return conflicts + [f"{key}: does not apply when comparing classifiers" for key in strays]
    conflicts += [
        f"{key}: applies only with `classifier` and `data`" for key in given if key in FOR_CLASSIFIERS
    ]
    if "pool" in given:
        return conflicts + [f"{key}: is already given by `pool`" for key in _FILES if key in given]
    return conflicts + ([] if "members" in given else ["members: is required"])


def _missing_files(document: dict[str, Any], folder: Path) -> list[str]:
    """So that they are listed with the other mistakes, although a faulty config's data is never read."""
    paths = {key: it for key in _FILES if isinstance(it := document.get(key), str)}
    with suppress(OSError, ValueError):
        return [
            f"{key}: there is no file {quoted(it)}" for key, it in paths.items() if not (folder / it).exists()
        ]
    return []


def _open_providers(document: dict[str, Any], grid: dict[str, Any]) -> None:
    """Let objectives that wait for the grid's provider pass validation. Each run fills in its own."""
    if "provider" not in document and "provider" not in grid:
        return

    def opened(spec: Any) -> Any:
        options = {"kind": spec} if isinstance(spec, str) else spec
        if not isinstance(options, Mapping) or {"provider", "classes"} & set(options):
            return spec
        entry = registry().installed.get(("objective", str(options.get("kind"))))
        return (
            {**options, "provider": _OPEN} if entry and "provider" in entry.component.model_fields else spec
        )

    holder = grid if "objective" in grid else document
    given = holder.get("objective", "multiclass")
    holder["objective"] = list(map(opened, given)) if isinstance(given, list | tuple) else opened(given)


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
            {it: values.pop(it, None) for it in _FILES}
        )
        if values.get("holdout") and not files.votes:
            raise VotesackError(f"holdout: it needs votes, and {quoted(files.members)} has none")
        objective = values.setdefault("objective", default_objective(files.votes is not None))
        provider = values.pop("provider", None)
        if provider and getattr(objective, "provider", None) is _OPEN:
            values["objective"], provider = objective.model_copy(update={"provider": provider}), None
        options = SelectionOptions.model_validate(values)
        paths = [files.members, files.votes, files.truth]
        digest = self._read("pool", paths, lambda: read_pool(*(it and self._folder / it for it in paths)))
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
            digest = self._digests[identity] = _digest(data)
            self.plan.data[digest] = data
        return self._digests[identity]


def _digest(data: Pool | Labelled) -> str:
    parts: list[Any] = (
        [data.features, data.labels.tolist()] if isinstance(data, Labelled) else data._contents()
    )
    digest = hashlib.sha256()
    for part in parts:
        is_array = isinstance(part, np.ndarray)
        digest.update(json.dumps([part.dtype.str, part.shape] if is_array else part).encode())
        digest.update(np.ascontiguousarray(part).data if is_array else b"")
    return digest.hexdigest()
