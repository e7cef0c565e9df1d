"""Experiment folders: the manifest, and a file for each run."""

from typing import Any, Literal

from pydantic import Field

from votesack.config import Record

NEWEST_FOLDER = 3


class _Singles1(Record):
    costs: list[float]
    accuracies: list[float]


class _Manifest(Record):
    """The same in every format. Its version is that of the newest runs in the folder."""

    format_version: Literal[1, 2, 3]
    runs: list[tuple[str, str]]
    singles: dict[str, _Singles1]


class _Single1(Record):
    name: str
    cost: float
    accuracy: float | None
    error: float


class _Interval1(Record):
    accuracy: float
    low: float
    high: float


class _Estimate1(_Interval1):
    best_single: _Interval1
    gain: float
    gain_margin: float
    within_noise: bool
    folds: int
    examples: int
    hurried: bool


class _Surrogate1(Record):
    name: str
    value: float
    optimal: bool


class _Result1(Record):
    members: list[str]
    cost: float
    expected_cost: float | None
    basis: Literal["predicted", "measured"]
    accuracy: float | None
    error: float
    notes: list[str]
    details: dict[str, float]
    config: dict[str, Any]
    ensemble: dict[str, Any]
    costs: dict[str, float]
    status: Literal["optimal", "feasible"]
    error_bound: float | None
    best_single: _Single1
    estimate: _Estimate1 | None
    surrogate: _Surrogate1 | None
    evaluations: int
    seconds: float
    stop_reason: str


class _Run1(Record):
    key: str
    status: Literal["optimal", "feasible", "done", "declined", "failed"]
    reason: str | None = None
    warnings: list[str] = Field(default_factory=list)
    pool: str
    config: dict[str, Any]
    labels: dict[str, str]
    versions: dict[str, str]
    result: _Result1 | None = None
    measured_accuracy: float | None = None
    heldout_accuracy: float | None = None
    cost: float | None = None
    seconds: float | None = None


class _Single2(_Single1):
    value: float | None


class _Interval2(_Interval1):
    value: float


class _Estimate2(_Estimate1):
    metric: str
    value: float
    best_single: _Interval2
    stand_in: str | None = None
    mean_cost: float | None = None
    mean_cost_low: float | None = None
    mean_cost_high: float | None = None


class _Match2(Record):
    name: str
    value: float
    cost_share: float


class _Promise2(Record):
    accuracy: float
    threshold: float | None
    coverage: float
    examples: int
    curve: list[list[float]]


class _Result2(_Result1):
    stand_in: str | None = None
    promise: _Promise2 | None = None
    metric: str
    value: float | None
    best_single: _Single2
    estimate: _Estimate2 | None
    matches: _Match2 | None = None
    cheapest_within_noise: bool = False


class _Run2(_Run1):
    format_version: Literal[2]
    result: _Result2 | None = None
    heldout_cost: float | None = None
    heldout_coverage: float | None = None
    single_heldout_value: float | None = None
    heldout_examples: int | None = None
    heldout_stand_in: str | None = None
    measured_value: float | None
    heldout_value: float | None


class _Match3(_Match2):
    margin: float | None = None


class _Promise3(_Promise2):
    stand_in: str | None = None


class _Usage3(Record):
    examples: float
    calls: float
    bill: float


class _Route3(Record):
    examples: float
    first: dict[str, float]
    mean_cost: float


class _InputGain3(Record):
    without: _Interval2
    mean_cost_without: float | None
    gain: float
    gain_margin: float


class _Result3(_Result2):
    """Its ensemble may be of format 3."""

    promise: _Promise3 | None = None
    matches: _Match3 | None = None
    usage: dict[str, _Usage3] | None = None
    routes: dict[str, dict[str, _Route3]] | None = None
    input_gain: _InputGain3 | None = None


class _Run3(_Run2):
    format_version: Literal[3]  # type: ignore[assignment]
    result: _Result3 | None = None


def read_manifest(document: dict[str, Any]) -> dict[str, Any]:
    return _Manifest.model_validate(document).model_dump()


def read_run(document: dict[str, Any]) -> dict[str, Any]:
    """A run of any format, in the newest."""
    if "format_version" not in document:
        document = _run_1_to_2(_Run1.model_validate(document).model_dump())
    if document["format_version"] == 2:
        document = _Run2.model_validate(document).model_dump() | {"format_version": 3}
    return _Run3.model_validate(document).model_dump()


def stored_run(fields: dict[str, Any]) -> dict[str, Any]:
    return _Run3.model_validate({**fields, "format_version": 3}).model_dump(mode="json")


def _run_1_to_2(run: dict[str, Any]) -> dict[str, Any]:
    """Format 1 knew no metric but accuracy."""
    if result := run["result"]:
        estimates = [result["estimate"], result["estimate"]["best_single"]] if result["estimate"] else []
        for figures in (result, result["best_single"], *estimates):
            figures |= {"metric": "accuracy", "value": figures["accuracy"]}
    values = {f"{rows}_value": run[f"{rows}_accuracy"] for rows in ("measured", "heldout")}
    return {**run, **values, "format_version": 2}
