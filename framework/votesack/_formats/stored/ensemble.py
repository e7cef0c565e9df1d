"""Saved ensembles. A document's keys are those of `Ensemble`, and later formats only add to them."""

from collections.abc import Iterable
from typing import Any, Literal

from votesack._plugin.config import Config, as_user_error
from votesack._plugin.errors import VotesackError, quoted

NEWEST_ENSEMBLE = 2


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


def oldest_format(kind: str, keys: Iterable[str]) -> Literal[1, 2]:
    """The oldest format that holds a rule of this kind, and these keys."""
    return 1 if kind in _RULES_1 and _Ensemble1.model_fields.keys() >= set(keys) else 2


def checked_ensemble(document: dict[str, Any]) -> dict[str, Any]:
    """Raise unless the document is whole in its own format."""
    model = _Ensemble1 if document.get("format_version") == 1 else _Ensemble2
    with as_user_error():
        kind = model.model_validate(document, strict=True).rule.get("kind")
    if not isinstance(kind, str) or (model is _Ensemble1 and kind not in _RULES_1):
        raise VotesackError(f"rule.kind: this format has no rule {quoted(kind)}")
    if kind in _RULES_1:
        with as_user_error("rule"):
            _RULES_1[kind].model_validate(document["rule"], strict=True)
    return document
