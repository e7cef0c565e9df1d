"""Saved ensembles. A document's keys are those of `Ensemble`, and later formats only add to them."""

from collections.abc import Collection
from typing import Any, Literal

from votesack.config import Config, as_user_error
from votesack.errors import VotesackError, quoted

NEWEST_ENSEMBLE = 4


class _Vote1(Config):
    kind: Literal["vote"]
    ties: Literal["most-accurate", "lose"]
    weights: dict[str, float] | None
    labels: list[str]
    bias: list[float]
    tables: dict[str, list[list[float]]]
    closed: bool


class _Disc1(Config):
    kind: Literal["disc"]
    diameter: float


_RULES_1: dict[str, type[Config]] = {"vote": _Vote1, "disc": _Disc1}


class _Ensemble1(Config):
    format_version: Literal[1]
    members: list[str]
    costs: list[float]
    priority: list[str]
    order: list[str]
    rule: dict[str, Any]


class _Calibration2(Config):
    intercept: float
    slope: float
    agreeing: dict[str, float]
    disagreeing: dict[str, float]
    by_label: dict[str, float]
    mistakes: list[list[float]]


class _Promise2(Config):
    accuracy: float
    threshold: float | None
    coverage: float
    examples: int
    curve: list[list[float]]


class _Counts2(Config):
    examples: int
    blank: int
    agreeing: int
    checked: int
    right: int


class _Baseline2(Config):
    examples: int
    undecided: int
    mean_cost: float
    cost_spread: float
    metric: dict[str, Any]
    estimate: list[float] | None
    overall: dict[str, _Counts2]
    when_asked: dict[str, _Counts2]


class _Ensemble2(_Ensemble1):
    """Holds any rule, as its kind and its options."""

    format_version: Literal[2]  # type: ignore[assignment]
    calibration: _Calibration2 | None = None
    valid: list[str] | None = None
    match: Literal["loose"] | None = None
    quorum: int | None = None
    promise: _Promise2 | None = None
    expected: _Baseline2 | None = None


class _Promise3(_Promise2):
    stand_in: str | None = None


class _ConfidenceRange3(Config):
    low: float
    high: float
    takes_fractions: bool


class _Form3(Config):
    labels: list[str] | None
    answered: float
    with_confidence: float
    with_probabilities: float
    confidences: _ConfidenceRange3 | None
    malformed: float


class _Moments3(Config):
    mean: float
    spread: float


class _Counts3(_Counts2):
    scores: _Moments3 | None = None


class _Mix3(Config):
    examples: int
    blank: int
    features: list[int]
    above: list[int]


class _Baseline3(_Baseline2):
    overall: dict[str, _Counts3]  # type: ignore[assignment]
    when_asked: dict[str, _Counts3]  # type: ignore[assignment]
    inputs: dict[str, _Mix3] | None = None


class _CallSetup3(Config):
    model: str
    prompt: str
    parameters: str
    labels: str
    is_timed: bool


class _Ensemble3(_Ensemble2):
    format_version: Literal[3]  # type: ignore[assignment]
    expected: _Baseline3 | None = None
    promise: _Promise3 | None = None
    forms: dict[str, _Form3]
    recorded_with: dict[str, _CallSetup3] | None = None
    budget: float | None = None


class _Ensemble4(_Ensemble3):
    format_version: Literal[4]  # type: ignore[assignment]
    hard_budget: float


_FORMATS: dict[object, type[_Ensemble1]] = {1: _Ensemble1, 2: _Ensemble2, 3: _Ensemble3, 4: _Ensemble4}


def oldest_format(kind: str, keys: Collection[str]) -> Literal[1, 2, 3, 4]:
    """The oldest format that holds a rule of this kind, and these keys."""
    if "forms" in keys:
        return 4 if "hard_budget" in keys else 3
    return 1 if kind in _RULES_1 and _Ensemble1.model_fields.keys() >= set(keys) else 2


def checked_ensemble(document: dict[str, Any]) -> dict[str, Any]:
    """Raise unless the document is whole in its own format."""
    version = document.get("format_version")
    model = _FORMATS.get(version, _Ensemble3) if isinstance(version, int) else _Ensemble3
    with as_user_error():
        kind = model.model_validate(document, strict=True).rule.get("kind")
    if not isinstance(kind, str) or (model is _Ensemble1 and kind not in _RULES_1):
        raise VotesackError(f"rule.kind: this format has no rule {quoted(kind)}")
    if kind in _RULES_1:
        with as_user_error("rule"):
            _RULES_1[kind].model_validate(document["rule"], strict=True)
    return document
