"""Point detectors: the voting paper's spatial model, and its counterpart on recorded points."""

from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

import votesack
from votesack import plugin
from votesack.plugin import Members
from votesack_plugins.objectives.independent import CountingScorer, measured_on

_Length = Annotated[float, Field(ge=1e-50, le=1e50)]


class Spatial(plugin.Objective):
    """The error of independent point detectors whose wrong votes fall anywhere in a rectangle."""

    kind: Literal["spatial"] = "spatial"
    diameter: _Length
    """Votes that fit one disc of this diameter vote together."""
    width: _Length = 1.0
    height: _Length = 1.0
    trials: Annotated[int, Field(ge=1, le=10_000_000)] = 20_000
    """Trials for the simulated p(n,k) table."""
    seed: Annotated[int, Field(ge=0)] = 0

    needs: ClassVar[tuple[str, ...]] = ("accuracy",)
    honours: ClassVar[tuple[str, ...]] = ("weights",)

    def bind(self, pool: votesack.Pool) -> plugin.Scorer:
        return CountingScorer(pool, plugin.Provider.of(self.model_dump()))


class MeasuredPoints(plugin.Objective):
    """The share of recorded examples where the mean of the largest group of votes misses the truth."""

    kind: Literal["measured-points"] = "measured-points"
    diameter: _Length
    """Votes that fit one disc of this diameter vote together. Ties among distinct groups are split."""
    tolerance: Annotated[float, Field(ge=0)] | None = None
    """How far from the truth a right decision may lie. By default, half the diameter."""

    needs: ClassVar[tuple[str, ...]] = ("points",)
    honours: ClassVar[tuple[str, ...]] = ()
    estimate_by_default: ClassVar[bool] = False

    def bind(self, pool: votesack.Pool) -> plugin.Scorer:
        return _PointScorer(
            pool, self.diameter, self.diameter / 2 if self.tolerance is None else self.tolerance
        )


class _PointScorer(plugin.Scorer):
    basis = "measured"
    # The disc search takes size³ steps for each example.
    max_size = 256
    capabilities = ()
    mismatch = "The score splits ties among groups, and serving gives them to the most accurate member's."

    def __init__(self, pool: votesack.Pool, diameter: float, tolerance: float) -> None:
        super().__init__(pool)
        assert pool.points is not None
        self.note = measured_on(pool)
        self._points = pool.points
        self._diameter = diameter
        self._reach = tolerance + 1e-9 * max(tolerance, diameter)
        self.metric = plugin.Metric.of({"kind": "accuracy", "tolerance": self._reach})

    def rule(self, members: Members) -> plugin.Disc:
        return plugin.Disc(diameter=self._diameter)

    def error(self, members: Members) -> float:
        rows, _, means = plugin.largest_groups(self._points.xy[list(members)], self._diameter)
        missed = np.hypot(*(means - self._points.truth[rows]).T) > self._reach
        groups = np.bincount(rows, minlength=self.pool.examples)
        lost = np.count_nonzero(groups == 0) + (missed / groups[rows]).sum()
        return float(lost / self.pool.examples)
