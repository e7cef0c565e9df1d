"""What an experiment's config may hold."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BeforeValidator, Field, create_model, model_validator

from votesack._api.options import OPTIONS
from votesack._api.settings import checked_type
from votesack._experiments.shares import LIMITS, or_share
from votesack._interfaces.classifier import Classifier
from votesack._interfaces.provider import Provider
from votesack._plugin.config import Config
from votesack._training.data import BatchSize, Seed, TrainSize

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
