"""Entropy "2"-soft classification: the options that its plugin and its estimator share."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, ValidationInfo, field_validator, model_validator

from votesack import plugin

Interval = tuple[float, float]

DEFAULT_THRESHOLD = (-math.sqrt(3), math.sqrt(3))


class EntropyOptions(plugin.Config):
    bounds: Interval | tuple[Interval, ...] | None = None
    """The weights' interval, or one for each feature. By default ±2√(3/d), or more for a dominant one."""
    slope: float | Interval = 1.0
    """The sigmoid's α. An interval makes it random."""
    threshold: float | Interval = DEFAULT_THRESHOLD
    """The sigmoid's Δ. An interval makes it random."""
    noise: Annotated[float, Field(ge=0)] | None = None
    """The half-width w of the targets' noise. By default max(1, (rows/400)^¼)."""
    standardize: bool = True
    """Scale the features to zero mean and unit variance first."""
    probability: Literal["calibrated", "share"] = "calibrated"
    """The share of the rules that choose a class, sharpened by leave-one-out, or that share itself."""
    delta: Annotated[float, Field(ge=0, le=1)] = 0.5
    """With two classes, `predict` gives the second where its probability is at least δ."""
    balanced: bool = False
    """Weight the noise terms so that each class counts equally. Use it for a rare class."""
    solver: Literal["auto", "quadrature", "mcmc"] = "auto"
    """Deterministic integration, Markov chains, or the first where it is accurate."""
    n_rules: Annotated[int, Field(ge=1, le=1_000_000)] = 4095
    """Rules to draw. An odd number never splits evenly."""

    @field_validator("bounds", "slope", "threshold", mode="wrap")
    @classmethod
    def _one_message_for_all_forms(cls, value: Any, handler: Any, info: ValidationInfo) -> Any:
        try:
            return handler(value)
        except ValidationError:
            other = "one such pair for each feature" if info.field_name == "bounds" else "one number"
            raise ValueError(f"should be a pair of numbers (low, high), or {other}") from None

    @model_validator(mode="after")
    def _intervals_ascend(self) -> Self:
        for name in ("bounds", "slope", "threshold"):
            given = getattr(self, name)
            if isinstance(given, tuple):
                intervals = given if given and isinstance(given[0], tuple) else [given]
                if any(not interval or interval[0] > interval[1] for interval in intervals):
                    raise ValueError(f"{name} must be given as (low, high)")
        return self
