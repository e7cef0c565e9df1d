"""An experiment's config: what it may hold, how it is read, and its JSON Schema."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import BeforeValidator, Field, PlainValidator, PydanticUserError, TypeAdapter, create_model
from pydantic.fields import FieldInfo

from votesack import defaults
from votesack.config import Config, as_user_error, steps_of, with_overrides
from votesack.data import limits
from votesack.data.pool import Pool
from votesack.data.types import Floats
from votesack.errors import VotesackError, quoted, suggestion
from votesack.io.files import ConfigSource, read_config
from votesack.options import OPTIONS
from votesack.plugin.classifier import Classifier
from votesack.plugin.learner import Method
from votesack.plugin.objective import Objective
from votesack.plugin.provider import Provider
from votesack.plugin.registry import ROLES, Installed, plugins, registry
from votesack.runtime.member import ModelsConfig
from votesack.settings import checked_type
from votesack.sklearn.pools import BatchSize, PoolConfig, Seed, TrainSize

LIMITS = ("budget", "mean_budget")
FILES = ("members", "votes", "truth", "test", "test_truth")
_FOR_CLASSIFIERS = ("classifier", "data", "target", "ignore", "train_size", "batch_size")
METHOD = "method"
_FOR_BOTH = ("folds", "seed", "methods")

_Table: TypeAlias = dict[str, Any]


class Share(Config):
    """A limit that is relative to the pool, so that one grid suits pools whose costs have different units."""

    share: Annotated[float, Field(gt=0, le=1e9)]
    of: Literal["total", "best"]
    """The cost of all the members together, or of the most accurate one."""
    column: str = "cost"
    """The column that a `budget` limits."""

    def limit(self, costs: Floats, pool: Pool) -> float:
        """The limit in the unit of `costs`. `pool` must hold no held-out example."""
        if self.of == "total":
            return self.share * math.fsum(costs)
        if not pool.has_accuracy:
            raise VotesackError("budget: a share of the best member's cost needs accuracies or votes")
        return self.share * float(costs[np.isclose(pool.accuracy, pool.accuracy.max(), 1e-12, 0)].min())


def is_share(limit: object) -> bool:
    """Whether it spells a `Share`. Columns may be called `share` and `of`, but their limits are no text."""
    return isinstance(limit, Share) or (isinstance(limit, Mapping) and isinstance(limit.get("of"), str))


def _or_share(name: str) -> Any:
    """The type of one of `LIMITS` in a config. A plain union would report each mistake twice."""
    absolute = TypeAdapter(checked_type(name), config={"allow_inf_nan": False, "defer_build": True})

    def checked(limit: object) -> object:
        is_meant = is_share(limit) or (name == "mean_budget" and isinstance(limit, Mapping))
        return Share.model_validate(limit) if is_meant else absolute.validate_python(limit)

    return Annotated[Any, PlainValidator(checked, json_schema_input_type=checked_type(name) | Share)]


_File = Annotated[
    str, Field(min_length=1), BeforeValidator(lambda path: str(path) if isinstance(path, PurePath) else path)
]


def _as_list(values: Any) -> Sequence[Any]:
    """In the grid, a lone value is a list of one."""
    return values if isinstance(values, list | tuple | range) else [values]


def _one_or_more(one: Any) -> Any:
    many = Annotated[list[one], Field(min_length=1)]
    return Annotated[many, BeforeValidator(_as_list, json_schema_input_type=many | one)]


_Budgets: Any = _one_or_more(_or_share("budget"))
_MeanBudgets: Any = _one_or_more(_or_share("mean_budget"))
_Seeds: Any = _one_or_more(Seed)


class _Files(Config):
    # The grid and the methods copy these keys' descriptions.
    model_config = {"use_attribute_docstrings": True}  # noqa: RUF012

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


class PoolFiles(_Files):
    members: _File
    name: str | None = None
    """What to call it in results. By default, the paths of its tables."""
    budget: _Budgets | None = None
    """One or more, for this pool, in place of the experiment's. Likewise `mean_budget` and `seed`."""
    mean_budget: _MeanBudgets | None = None
    seed: _Seeds | None = None


class _ExperimentKeys(_Files):
    """The keys that are no options of `select`."""

    pool: PoolFiles | None = None
    """A pool's files together, so that a grid can range over pools."""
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


def _key(name: str) -> Any:
    checked = _or_share(name) if name in LIMITS else checked_type(name)
    return checked | None, Field(None, description=OPTIONS[name].meaning)


def _axis(key: FieldInfo) -> Any:
    one = Annotated[key.annotation, *key.metadata] if key.metadata else key.annotation
    return _one_or_more(one), Field(None, description=key.description)


_Keys: Any = create_model(
    "Keys", __base__=_ExperimentKeys, **{name: _key(name) for name in OPTIONS if name != "seed"}
)
Grid = create_model("Grid", __base__=Config, **{name: _axis(key) for name, key in _Keys.model_fields.items()})


_OF_A_METHOD = [name for name in (*OPTIONS, "provider", "classifier") if name != "seed"]
_MethodFields: Any = {
    name: (key.annotation, key) for name, key in _Keys.model_fields.items() if name in _OF_A_METHOD
}
NamedMethod = create_model("NamedMethod", __base__=Config, **_MethodFields)


class Experiment(_Keys):  # type: ignore[misc]
    """An experiment for `votesack run`."""

    ignore: tuple[str, ...] = ()
    """Columns of `data` that are no features."""
    grid: Grid | None = None  # type: ignore[valid-type]
    """Every combination is one run. The last key varies fastest."""
    methods: dict[Annotated[str, Field(min_length=1)], NamedMethod] | None = None  # type: ignore[valid-type]
    """Options under a name, in place of those at the top level. Each method is run on the whole grid."""


class _OpenProvider(Provider):
    kind: str = "open"

    def table(self, n: int) -> Floats:
        raise VotesackError("provider: it is empty, and the objective has none of its own")


OPEN = _OpenProvider()
"""Stands in for the grid's provider, so that an objective which waits for it passes validation."""


def read_axes(config: ConfigSource, overrides: Iterable[str], root: Path | None) -> tuple[_Table, Path]:
    """The values of every key, with the grid's last, and the folder that paths start from.

    A value of `METHOD` is a name and its options.
    Every mistake that shows without the data is listed at once.
    """
    document, folder = read_config(config, ())
    folder = root or folder
    for override in overrides:
        document = _overridden(document, override)
    grid, named = _table_in(document, "grid"), _table_in(document, "methods")
    runs = math.prod(len(_as_list(values)) for values in grid.values())
    limits.RUNS.check(runs, f"grid, with {runs:,} combinations")
    methods = {name: _table_in(named, name) for name in named}
    mistakes = list(_conflicts(document, grid, methods))
    usual = document.get("objective", defaults.OBJECTIVE_WITH_PROVIDER)
    for holder in [grid] if "objective" in grid else [*methods.values(), document]:
        if "provider" in {*document, *grid, *holder}:
            holder["objective"] = _opened(holder.get("objective", usual))
    try:
        with as_user_error():
            experiment = Experiment.model_validate(document)
    except VotesackError as error:
        mistakes.append(str(error))
    if mistakes:
        raise VotesackError("\n".join([*mistakes, *_missing_files(document, "", folder)]))
    keys = sorted(experiment.model_fields_set - {"grid", "methods"})
    axes = {key: [getattr(experiment, key)] for key in keys}
    if experiment.methods:
        axes[METHOD] = [
            (name, {key: getattr(method, key) for key in method.model_fields_set})
            for name, method in experiment.methods.items()
        ]
    return axes | {key: getattr(experiment.grid, key) for key in grid}, folder


def _table_in(holder: dict[str, Any], key: str) -> dict[str, Any]:
    """The table under the key, to be changed in place. Any other value is left for validation to refuse."""
    if not isinstance(holder.get(key), Mapping):
        return {}
    holder[key] = table = dict(holder[key])
    return table


def _overridden(document: dict[str, Any], override: str) -> dict[str, Any]:
    """An override finds its key at the top level or in the grid, wherever the config has it."""
    key, *rest = steps_of(override.partition("=")[0])
    grid = _table_in(document, "grid")
    if key in grid and rest and "=" in override:
        grid[key] = specs = list(_as_list(grid[key]))
        has_option = [rest[0] in getattr(_class_of(key, spec), "model_fields", ()) for spec in specs]
        for place, spec in enumerate(specs):
            if has_option[place] or not any(has_option):
                specs[place] = with_overrides({key: spec}, [override])[key]
        return document
    if key == "grid" and len(rest) == 1:
        document.pop(rest[0], None)
    grid.pop(key, None)
    return with_overrides(document, [override])


def _class_of(key: str, spec: Any) -> Any:
    """The installed component that a kind or a table of options names; otherwise None."""
    kind = str(spec.get("kind") if isinstance(spec, Mapping) else spec)
    entry = registry().entry(kind, *(Method.roles if key == Method.role else [key]))
    return entry and entry.component


def _opened(spec: Any) -> Any:
    """An objective, or a list of them, with `OPEN` in the option that the grid's provider will fill."""
    if isinstance(spec, list | tuple):
        return list(map(_opened, spec))
    options = {"kind": spec} if isinstance(spec, str) else spec
    objective = isinstance(options, Mapping) and _class_of("objective", options)
    option = objective and issubclass(objective, Objective) and objective.open_provider(options)
    return {**options, option: OPEN} if option else spec


def _conflicts(document: _Table, grid: _Table, methods: dict[str, _Table]) -> Iterator[str]:
    keys = dict.fromkeys([*document, *grid, *(key for options in methods.values() for key in options)])
    given = [key for key in keys if key in Experiment.model_fields and key != "grid"]
    yield from (f"grid.{key}: is also given at the top level" for key in grid if key in document)
    for name, options in methods.items():
        twice = [key for key in options if key in grid and key not in LIMITS]
        yield from (f"methods.{name}.{key}: is also in the grid" for key in twice)
    compares_classifiers = "classifier" in given or "data" in given
    for key in given:
        if compares_classifiers and key not in _FOR_CLASSIFIERS + _FOR_BOTH:
            yield f"{key}: does not apply when comparing classifiers"
        elif not compares_classifiers and key in _FOR_CLASSIFIERS:
            yield f"{key}: applies only with `classifier` and `data`"
        elif key in FILES and "pool" in given:
            yield f"{key}: is already given by `pool`"
    if compares_classifiers:
        absent = [key for key in ("classifier", "data") if key not in given]
        yield from (f"{key}: is required to compare classifiers" for key in absent)
    elif "pool" not in given and "members" not in given:
        yield "members: is required"


def _missing_files(table: Mapping[str, Any], prefix: str, folder: Path) -> Iterator[str]:
    """A message for each file that is not there, to list with the mistakes that keep the data unread."""
    for key, given in table.items():
        for place, value in enumerate(_as_list(given) if prefix == "grid." else [given]):
            path = f"grid.{key}[{place}]" if prefix == "grid." else f"{prefix}{key}"
            if key in ("grid", "pool") and isinstance(value, Mapping):
                yield from _missing_files(value, f"{path}.", folder)
            elif key in (*FILES, "data") and isinstance(value, str) and not value.startswith("sklearn:"):
                with suppress(OSError, ValueError):
                    if not (folder / value).exists():
                        yield f"{path}: there is no file {quoted(value)}"


def schema(config: Literal["experiment", "pool", "models"] = "experiment") -> dict[str, Any]:
    """The schema of a config for `votesack run`, `votesack pool` or `votesack record`."""
    models: dict[str, type[Config]] = {"experiment": Experiment, "pool": PoolConfig, "models": ModelsConfig}
    if config not in models:
        raise VotesackError(f"unknown config {quoted(config)}; {suggestion(config, models)}")
    root = models[config].model_json_schema()
    root["properties"]["$schema"] = {"type": "string"}
    definitions = root.setdefault("$defs", {})
    for role in ROLES:
        kinds = {f"{role}.{entry.kind}": entry for entry in plugins().kinds if entry.role == role}
        for name, entry in kinds.items():
            definitions |= _definitions_of(name, entry)
        bare = [entry.kind for name, entry in kinds.items() if definitions[name]["required"] == ["kind"]]
        definitions[role] = {"anyOf": [{"enum": bare}, *({"$ref": f"#/$defs/{name}"} for name in kinds)]}
    # The option `objective` names a learner too.
    definitions["objective"]["anyOf"] += definitions["learner"]["anyOf"]
    linked = json.loads(json.dumps(root), object_hook=_linked)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **linked}


def _definitions_of(name: str, entry: Installed) -> dict[str, Any]:
    try:
        table = entry.component.model_json_schema(ref_template=f"#/$defs/{name}.{{model}}")
    except PydanticUserError:
        # Its options are types that JSON Schema cannot describe, so only the kind can be completed.
        table = {"type": "object"}
    table.setdefault("properties", {})["kind"] = {"const": entry.kind}
    table["required"] = ["kind", *table.get("required", [])]
    return {f"{name}.{model}": value for model, value in table.pop("$defs", {}).items()} | {name: table}


def _linked(node: dict[str, Any]) -> dict[str, Any]:
    """The node, with an interface's mark turned into a link. Only the registry knows the kinds to link to."""
    link = {"$ref": f"#/$defs/{node['x-interface']}"} if "x-interface" in node else {}
    # JSON has no infinity.
    kept = [key for key, value in node.items() if not isinstance(value, float) or math.isfinite(value)]
    return {key: node[key] for key in kept if key != "x-interface"} | link
