"""What an experiment's config may hold."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, cast

import numpy as np
from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    PydanticUserError,
    TypeAdapter,
    create_model,
    model_validator,
)

from votesack import defaults
from votesack.config import Config, as_user_error, steps_of, with_overrides
from votesack.data import limits
from votesack.data.pool import Pool
from votesack.data.types import Floats
from votesack.errors import VotesackError, quoted, suggestion
from votesack.io.files import ConfigSource, read_config
from votesack.options import OPTIONS
from votesack.plugin.classifier import Classifier
from votesack.plugin.objective import Objective
from votesack.plugin.provider import Provider
from votesack.plugin.registry import ROLES, Installed, plugins, registry
from votesack.runtime.config import ModelsConfig
from votesack.settings import checked_type
from votesack.sklearn.pools import BatchSize, PoolConfig, Seed, TrainSize

# MERGED Budgets that are relative to the pool, so that one grid suits pools whose costs have different units.

LIMITS = ("budget", "mean_budget")


class Share(Config):
    """A limit that is worked out from the examples used to select."""

    share: Annotated[float, Field(gt=0, le=1e9)]
    of: Literal["total", "best"]
    """The cost of all the members together, or of the most accurate one."""
    column: str = "cost"
    """The column that a `budget` limits."""

    def limit(self, costs: Floats, pool: Pool) -> float:
        if self.of == "total":
            return self.share * math.fsum(costs)
        if not pool.has_accuracy:
            raise VotesackError("budget: a share of the best member's cost needs accuracies or votes")
        return self.share * float(costs[np.isclose(pool.accuracy, pool.accuracy.max(), 1e-12, 0)].min())


def is_share(limit: object) -> bool:
    """Columns may be called `share` and `of`, but their limits are never text."""
    return isinstance(limit, Share) or (isinstance(limit, Mapping) and isinstance(limit.get("of"), str))


def or_share(name: str) -> Any:
    """The type of one of `LIMITS` in a config. A plain union would report each mistake twice."""
    absolute = TypeAdapter(checked_type(name), config={"allow_inf_nan": False, "defer_build": True})

    def checked(limit: object) -> object:
        is_meant = is_share(limit) or (name == "mean_budget" and isinstance(limit, Mapping))
        return Share.model_validate(limit) if is_meant else absolute.validate_python(limit)

    return Annotated[Any, PlainValidator(checked, json_schema_input_type=checked_type(name) | Share)]


def resolved(shares: Mapping[str, Share], pool: Pool, budget: object) -> dict[str, Any]:
    """The limits as `select` takes them. `pool` must hold no held-out example."""
    limits: dict[str, Any] = {}
    if share := shares.get("budget"):
        limit = share.limit(pool.costs(share.column), pool)
        budget = limits["budget"] = limit if share.column == "cost" else {share.column: limit}
    if share := shares.get("mean_budget"):
        limits["mean_budget"] = share.limit(pool.priced_for(budget).mean_cost, pool)
    return limits


_File = Annotated[
    str, Field(min_length=1), BeforeValidator(lambda path: str(path) if isinstance(path, PurePath) else path)
]


def as_list(values: Any) -> Sequence[Any]:
    """In the grid, a lone value is a list of one."""
    return values if isinstance(values, list | tuple | range) else [values]


def _one_or_more(one: Any) -> Any:
    many = Annotated[list[one], Field(min_length=1)]
    return Annotated[many, BeforeValidator(as_list, json_schema_input_type=many | one)]


if TYPE_CHECKING:
    _Budgets = list[Any]
    _MeanBudgets = list[Any]
    _Seeds = list[int]
else:
    _Budgets, _MeanBudgets, _Seeds = map(_one_or_more, (or_share("budget"), or_share("mean_budget"), Seed))


class PoolFiles(Config):
    members: _File
    votes: _File | None = None
    truth: _File | None = None
    test: _File | None = None
    test_truth: _File | None = None
    name: str | None = None
    """What to call it in results. By default, the paths of its tables."""
    budget: _Budgets | None = None
    """One or more, for this pool, in place of the experiment's. Likewise `mean_budget` and `seed`."""
    mean_budget: _MeanBudgets | None = None
    seed: _Seeds | None = None


class _OwnAxes(Config):
    """One value for each key. In `grid`, each key takes a list of them."""

    pool: PoolFiles | None = None
    """A pool's files together, so that a grid can range over pools."""
    members: _File | None = None
    """The members table, relative to this file."""
    votes: _File | None = None
    """The votes table."""
    truth: _File | None = None
    """The truth table, for votes in long form."""
    test: _File | None = None
    """A second votes table, on which the chosen ensemble is scored, in place of a `holdout`."""
    test_truth: _File | None = None
    """Its truth table, if it is in long form."""
    provider: Provider | None = None
    """For each objective that takes a provider and has none of its own."""
    holdout: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of the examples, drawn by the seed, that is kept from the selection and scored afterwards."""
    classifier: Classifier | None = None
    """To compare classifiers on `data`, instead of selecting from a pool."""
    data: _File | None = None
    """A labelled table; or sklearn:digits, :wine, :iris or :breast_cancer."""
    target: str | None = None
    """Its column of class labels; by default `truth`."""
    train_size: TrainSize | None = None
    batch_size: BatchSize | None = None
    seed: Seed | None = None
    """Fixes every random choice."""


if TYPE_CHECKING:
    Axes = _OwnAxes
else:
    Axes = create_model(
        "Axes",
        __base__=_OwnAxes,
        **{
            name: (
                (or_share if name in LIMITS else checked_type)(name) | None,
                Field(None, description=option.meaning),
            )
            for name, option in OPTIONS.items()
            if name not in _OwnAxes.model_fields
        },
    )


def _many(name: str) -> Any:
    field = Axes.model_fields[name]
    one = Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation
    return list[one], Field(default=None, min_length=1, description=field.description)  # type: ignore[valid-type]


Grid = create_model("Grid", __base__=Config, **{name: _many(name) for name in Axes.model_fields})

FILES = ("members", "votes", "truth", "test", "test_truth")
OF_A_POOL = (*LIMITS, "seed")
FOR_CLASSIFIERS = ("classifier", "data", "target", "ignore", "train_size", "batch_size")
FOR_BOTH = ("folds", "seed")


class Experiment(Axes):
    """An experiment for `votesack run`."""

    ignore: tuple[str, ...] = ()
    """Columns of `data` that are no features."""
    grid: Grid | None = None  # type: ignore[valid-type]
    """Every combination is one run. The last key varies fastest."""

    @model_validator(mode="before")
    @classmethod
    def _a_lone_value_is_a_list(cls, data: Any) -> Any:
        if not isinstance(data, Mapping) or not isinstance(data.get("grid"), Mapping):
            return data
        return {**data, "grid": {key: as_list(value) for key, value in data["grid"].items()}}

    def axes(self: Self, order: list[str]) -> dict[str, list[Any]]:
        """The values of every key that was given, with the grid's keys last and in `order`."""
        fixed = {key: [getattr(self, key)] for key in sorted(self.model_fields_set - {"grid"})}
        return fixed | {key: getattr(self.grid, key) for key in order}


# MERGED Reads an experiment's config, and lists every mistake that shows without its data.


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


# MERGED JSON Schema for config files, with every installed kind, so that editors can complete them.


def schema(config: Literal["experiment", "pool", "models"] = "experiment") -> dict[str, Any]:
    """The schema of a config for `votesack run`, `votesack pool` or `votesack record`."""
    models = {"experiment": Experiment, "pool": PoolConfig, "models": ModelsConfig}
    if config not in models:
        raise VotesackError(f"unknown config {quoted(config)}; {suggestion(config, models)}")
    root = models[config].model_json_schema()  # type: ignore[attr-defined]
    root["properties"]["$schema"] = {"type": "string"}
    definitions = root.setdefault("$defs", {})
    for axis in definitions.get("Grid", {}).get("properties", {}).values():
        lists = {key: axis.pop(key) for key in ("type", "items", "minItems")}
        axis["anyOf"] = [lists, lists["items"]]
    installed = plugins().kinds
    for role in ROLES:
        entries = [entry for entry in installed if entry.role == role]
        for entry in entries:
            definitions |= _definitions_of(entry)
        tables = [{"$ref": f"#/$defs/{role}.{entry.kind}"} for entry in entries]
        bare = [
            entry.kind for entry in entries if definitions[f"{role}.{entry.kind}"]["required"] == ["kind"]
        ]
        definitions[role] = {"anyOf": [{"enum": bare}, *tables]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **_linked(root)}


def _definitions_of(entry: Installed) -> dict[str, Any]:
    name = f"{entry.role}.{entry.kind}"
    try:
        own = entry.component.model_json_schema(ref_template=f"#/$defs/{name}.{{model}}")
    except PydanticUserError:
        # Its options are types that JSON Schema cannot describe, so only the kind can be completed.
        own = {"type": "object"}
    own.setdefault("properties", {})["kind"] = {"const": entry.kind}
    own["required"] = ["kind", *own.get("required", [])]
    return {f"{name}.{model}": value for model, value in own.pop("$defs", {}).items()} | {name: own}


def _linked(node: Any) -> Any:
    """An interface marks its place in a schema, since only the registry knows its kinds."""
    if isinstance(node, list):
        return list(map(_linked, node))
    if not isinstance(node, dict):
        return node
    link = {"$ref": f"#/$defs/{node['x-interface']}"} if "x-interface" in node else {}
    return {
        key: _linked(value) for key, value in node.items() if key != "x-interface" and _is_json(value)
    } | link


def _is_json(value: Any) -> bool:
    return not isinstance(value, float) or math.isfinite(value)
