"""Reads an experiment's config, and lists every mistake that shows without its data."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from votesack._data import limits
from votesack._data.types import Floats
from votesack._experiments.config import FILES, FOR_BOTH, FOR_CLASSIFIERS, Axes, Experiment, as_list
from votesack._formats.documents import ConfigSource, read_config
from votesack._interfaces.objective import Objective
from votesack._interfaces.provider import Provider
from votesack._plugin import defaults
from votesack._plugin.config import as_user_error
from votesack._plugin.errors import VotesackError, quoted
from votesack._plugin.overrides import steps_of, with_overrides
from votesack._plugin.registry import registry


class _OpenProvider(Provider):
    kind: str = "open"

    def table(self, n: int) -> Floats:
        raise VotesackError("provider: it is empty, and the objective has none of its own")


OPEN = _OpenProvider()
"""Stands in for the grid's provider, so that an objective which waits for it passes validation."""


def read_axes(
    config: ConfigSource, overrides: Iterable[str], root: Path | None
) -> tuple[dict[str, list[Any]], Path]:
    """The values of every key, with the grid's last, and the folder that paths start from."""
    document, folder = read_config(config, ())
    folder = root or folder
    for override in overrides:
        document = _overridden(document, override)
    grid = document["grid"] = (
        dict(written) if isinstance(written := document.get("grid") or {}, Mapping) else written
    )
    mistakes: list[str] = []
    if isinstance(grid, dict):
        runs = math.prod(len(as_list(values)) for values in grid.values())
        limits.RUNS.check(runs, f"grid, with {runs:,} combinations")
        mistakes += _conflicts(document, grid)
        _open_providers(document, grid)
    try:
        with as_user_error():
            experiment = Experiment.model_validate(document)
    except VotesackError as error:
        mistakes.append(str(error))
    if mistakes:
        raise VotesackError("\n".join([*mistakes, *_missing_files(document, folder)]))
    return experiment.axes(list(grid)), folder


def _overridden(document: dict[str, Any], override: str) -> dict[str, Any]:
    """An override finds its key at the top level or in the grid, wherever the config has written."""
    path, _, value = override.partition("=")
    key, *rest = steps_of(path)
    grid = dict(written) if isinstance(written := document.get("grid"), Mapping) else {}
    if key == "grid" and len(rest) == 1:
        document = {name: value for name, value in document.items() if name != rest[0]}
    elif key in grid and rest and "=" in override:
        specs = list(as_list(grid[key]))
        takers = [place for place, spec in enumerate(specs) if _has_option(key, spec, rest[0])]
        for place in takers or range(len(specs)):
            specs[place] = with_overrides({key: specs[place]}, [f"{path}={value}"])[key]
        return {**document, "grid": grid | {key: specs}}
    elif key in grid:
        document = {**document, "grid": {name: value for name, value in grid.items() if name != key}}
    return with_overrides(document, [override])


def _has_option(role: str, spec: Any, option: str) -> bool:
    kind = spec.get("kind") if isinstance(spec, Mapping) else spec
    entry = registry().installed.get((role, str(kind)))
    return entry is not None and option in entry.component.model_fields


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
        return conflicts + [f"{key}: is already given by `pool`" for key in FILES if key in given]
    return conflicts + ([] if "members" in given else ["members: is required"])


def _missing_files(document: dict[str, Any], folder: Path) -> Iterator[str]:
    """So that they are listed with the other mistakes, although a faulty config's data is never read."""

    def missing(key: str, place: str, value: Any) -> Iterator[str]:
        if key == "pool" and isinstance(value, Mapping):
            for name in FILES:
                yield from missing(name, f"{place}.{name}", value.get(name))
        elif key in (*FILES, "data") and isinstance(value, str) and not value.startswith("sklearn:"):
            with suppress(OSError, ValueError):
                if not (folder / value).exists():
                    yield f"{place}: there is no file {quoted(value)}"

    for key, value in document.items():
        yield from missing(key, key, value)
    for key, values in document["grid"].items() if isinstance(document["grid"], dict) else ():
        for place, value in enumerate(as_list(values)):
            yield from missing(key, f"grid.{key}[{place}]", value)


def _open_providers(document: dict[str, Any], grid: dict[str, Any]) -> None:
    if "provider" not in document and "provider" not in grid:
        return

    def opened(spec: Any) -> Any:
        options = {"kind": spec} if isinstance(spec, str) else spec
        entry = (
            registry().installed.get(("objective", str(options.get("kind"))))
            if isinstance(options, Mapping)
            else None
        )
        option = entry and cast(type[Objective], entry.component).open_provider(options)
        return {**options, option: OPEN} if option else spec

    holder = grid if "objective" in grid else document
    given = holder.get("objective", defaults.OBJECTIVE_WITH_PROVIDER)
    holder["objective"] = list(map(opened, given)) if isinstance(given, list | tuple) else opened(given)
