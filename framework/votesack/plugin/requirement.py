"""A requirement as people write it: `recall >= 0.9`, `recall(fraud) >= 90%` or `p95_seconds <= 2`."""

import re
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Self, cast

from votesack import defaults
from votesack.data.text import parse_number, settled
from votesack.errors import VotesackError, quoted, suggestion
from votesack.plugin.metric import Metric
from votesack.plugin.registry import registry

_FORM = re.compile(
    r"(?P<name>[\w. -]+?)\s*(?:\((?P<label>.+)\))?\s*(?P<sign>[<>]=?|[≤≥])\s*(?P<limit>[^<>≤≥]+?)\s*"
    r"(?P<unit>%|ms|s)?",
    re.IGNORECASE,
)
_LATENCY = re.compile(r"(?:mean|p(?P<percent>[1-9]\d?(?:\.\d+)?))_seconds")
_PARTS_IN_UNIT = {"%": 100, "ms": 1000}


@dataclass(frozen=True)
class Requirement:
    """A limit on a metric, or on the time that a decision takes.

    Attributes:
        label: The metric's `positive`, if the requirement names one.
        unit: As it was written. `limit` is a share, or in seconds, in any case.
    """

    name: str
    is_minimum: bool
    limit: float
    label: str | None = None
    unit: str = ""

    @classmethod
    def of(cls, text: str) -> Self:
        """Only its form is checked, since a metric's plugin need not be installed where it is served."""
        found = _FORM.fullmatch(text.strip())
        number = found and parse_number(found["limit"])
        if not (found and number) or number.unit or (limit := settled(number, set())) is None:
            raise VotesackError(
                f"{quoted(text)} should be one limit, like 'recall >= 0.9' or 'p95_seconds <= 2'"
            )
        unit = (found["unit"] or "").lower()
        return cls(
            name=found["name"],
            is_minimum=found["sign"][0] in ">≥",
            # Through decimal text, so that 81.1% is the very same float as 0.811.
            limit=float(Decimal(repr(limit)) / _PARTS_IN_UNIT.get(unit, 1)),
            label=found["label"] and found["label"].strip().strip("'\""),
            unit=unit,
        )

    @classmethod
    def checked(cls, text: str) -> Self:
        """Raises unless it limits a known figure, on the side where that is worse."""
        requirement = cls.of(text)
        requirement = replace(requirement, name=_known_name(requirement.name))
        if problem := requirement._problem():
            raise VotesackError(f"in {quoted(text)}, {problem}")
        return requirement

    def _problem(self) -> str | None:
        unit = self.unit
        if self.is_latency:
            is_fine = not (self.is_minimum or self.label or unit == "%") and self.limit > 0
            return None if is_fine else f"write the most seconds that are allowed, like '{self.name} <= 2'"
        metric = cast(type[Metric], registry().find(Metric.role, self.name))
        if self.is_minimum != metric.higher_is_better:
            return (
                f"the sign should be {'>=' if metric.higher_is_better else '<='}, since that side is better"
            )
        if self.label and "positive" not in metric.model_fields:
            return f"{self.name} is about all labels, so it takes none"
        if unit not in ("", "%") or (unit and not metric.is_share):
            return f"{self.name} is not measured in {unit}"
        if metric.is_share and not 0 <= self.limit <= 1:
            return "the limit should be from 0 to 1, or a percentage like 90%"
        return None

    def __str__(self) -> str:
        label = f"({self.label})" if self.label else ""
        return f"{self.name}{label} {'>=' if self.is_minimum else '<='} {self.limit:.12g}"

    @property
    def is_latency(self) -> bool:
        return bool(_LATENCY.fullmatch(self.name))

    @property
    def quantile(self) -> float | None:
        """For a percentile of the latency, the share of the decisions that it is about."""
        found = _LATENCY.fullmatch(self.name)
        return float(found["percent"]) / 100 if found and found["percent"] else None

    def metric(self, main: Metric) -> Metric:
        """The metric that it limits. The one that is optimised lends its `positive`, or all its options."""
        if self.name == main.kind or (self.name == defaults.METRIC and main.needs_scores and main.is_share):
            return main.model_copy(update={"positive": self.label}) if self.label else main
        positive = self.label or getattr(main, "positive", None)
        takes_it = positive and "positive" in registry().find(Metric.role, self.name).model_fields
        return Metric.of({"kind": self.name, **({"positive": positive} if takes_it else {})})

    def shortfall(self, value: float) -> float:
        """How far the value is on the wrong side of the limit; 0 or less if it keeps to it."""
        return self.limit - value if self.is_minimum else value - self.limit


def _known_name(spelt: str) -> str:
    kinds = registry().kinds(Metric.role)
    name = re.sub("[ -]+", "_", spelt.lower())
    for known in (spelt, name):
        if known in kinds or _LATENCY.fullmatch(known):
            return known
    is_about_time = re.search(r"latency|second|time|^p\d", name)
    hint = suggestion(name, [*kinds, "mean_seconds", "p95_seconds"])
    hint = "for latency, write 'mean_seconds', 'p95_seconds' or the like" if is_about_time else hint
    raise VotesackError(f"{quoted(spelt)} is no metric; {hint}")
