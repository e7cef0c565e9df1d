"""The test of a requirement on some examples: it is met if its whole 95% interval keeps to the limit.

The claim is only 90% confidence. The rest is room for the choice of members and threshold, which is made on
the same examples, and for the luck of new ones, so that a sample of the same size keeps to the limit too.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import Literal

from votesack.config import Record
from votesack.errors import DeclinedError
from votesack.plugin.requirement import Requirement
from votesack.policy.judged import Judged
from votesack.policy.latency import Latency

_DIGITS = 3


class Finding(Record):
    """What some examples show about one requirement."""

    requirement: str
    value: float
    low: float
    high: float | None
    """The 95% interval of `value`. `high` is None if the examples are too few to bound a latency."""
    status: Literal["met", "unclear", "broken"]
    """Whether the interval keeps to the limit, holds the limit, or lies wholly beyond it."""
    is_share: bool

    @property
    def is_kept(self) -> bool:
        """Whether the value itself keeps to the limit, whatever its interval."""
        return Requirement.of(self.requirement).shortfall(self.value) <= 0

    @property
    def worst(self) -> float:
        """The end of the interval that the limit is held against."""
        is_minimum = Requirement.of(self.requirement).is_minimum
        return self.low if is_minimum else math.inf if self.high is None else self.high

    @property
    def shortfall(self) -> float:
        """How far it is from being met, as a share or as a part of the limit."""
        requirement = Requirement.of(self.requirement)
        return max(0, requirement.shortfall(self.worst)) / (
            1 if self.is_share else abs(requirement.limit) or 1
        )

    def __str__(self) -> str:
        form = "{:.2%}" if self.is_share else "{:.4g}"
        unit = " s" * Requirement.of(self.requirement).is_latency
        high = "any" if self.high is None else form.format(self.high)
        return f"{form.format(self.value)}{unit} ({form.format(self.low)} to {high})"


def finding(requirement: Requirement, value: float, low: float, high: float, *, is_share: bool) -> Finding:
    least, most = sorted(map(requirement.shortfall, (low, high)))
    return Finding(
        requirement=str(requirement),
        value=value,
        low=low,
        high=high if math.isfinite(high) else None,
        status="met" if most <= 0 else "broken" if least > 0 else "unclear",
        is_share=is_share,
    )


def on_metric(requirement: Requirement, judged: Judged) -> Finding | None:
    """The examples must be judged under the requirement's own metric. None if none of them bears on it."""
    if (leverage := judged.metric.leverage(judged.outcomes)) is not None and not leverage.any():
        return None
    found = judged.interval()
    return finding(requirement, found.value, found.low, found.high, is_share=judged.metric.is_share)


def refuse_unmet(findings: Sequence[Finding], require: Sequence[str] = ()) -> None:
    """Raise, with the nearest limits that these findings would meet. `require` may hold untested ones."""
    if not (unmet := [found for found in findings if found.status != "met"]):
        return
    asked = " and ".join(f"'{found.requirement}'" for found in unmet)
    others = " beside the other requirements" * (len(unmet) < len(findings))
    best = " and ".join(map(str, unmet))
    reason = f"require: no ensemble was found that can be shown to meet {asked}{others}. The best has {best}"
    if not all(math.isfinite(found.worst) for found in unmet):
        raise DeclinedError(
            f"{reason}, since the timed examples, or their `groups`, are too few to bound that"
        )
    if any(found.is_kept for found in unmet):
        reason += ", and more examples would narrow the interval"
    reason += f". The nearest that can be had is {' and '.join(map(_nearest, unmet))}"
    raise DeclinedError(
        reason + ", with the limits on metrics still untested" * (len(findings) < len(require))
    )


def _nearest(found: Finding) -> str:
    requirement = Requirement.of(found.requirement)
    to_the_safe_side = Context(_DIGITS, ROUND_FLOOR if requirement.is_minimum else ROUND_CEILING)
    return f"'{replace(requirement, limit=float(to_the_safe_side.create_decimal(repr(found.worst))))}'"


def on_latency(requirement: Requirement, latency: Latency) -> Finding:
    quantile = requirement.quantile
    return finding(requirement, latency.value(quantile), *latency.interval(quantile), is_share=False)
