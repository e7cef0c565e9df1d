"""Objectives that count errors on the recorded votes, with no assumption about how members err."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints, Members
from votesack_plugins.objectives.independent import Length
from votesack_plugins.shortcuts import Allowance

if TYPE_CHECKING:
    from votesack_plugins.objectives.bit_planes import Packed


class Measured(plugin.Objective):
    """The share of recorded examples that a plurality vote gets wrong."""

    kind: Literal["measured"] = "measured"
    ties: Literal["split", "lose"] = "split"
    """A tie that includes the truth earns a fair draw's share, or nothing."""

    needs: ClassVar[tuple[str, ...]] = ("votes",)
    estimate_by_default: ClassVar[bool] = False

    def bind(self, pool: votesack.Pool) -> plugin.Scorer:
        return PluralityScorer(pool, split_ties=self.ties == "split")


class PluralityScorer(plugin.Scorer):
    basis = "measured"
    max_size = 1023
    honours_required = True
    capabilities = (plugin.BatchScoring, plugin.Bounding, plugin.Proving, plugin.Enumerating)

    def __init__(self, pool: votesack.Pool, *, split_ties: bool) -> None:
        super().__init__(pool)
        assert pool.votes is not None
        self.note = plugin.measured_on(pool)
        self._votes = pool.votes
        self._split_ties = split_ties
        self._small = Allowance(pool)
        if split_ties:
            self.mismatch = "The score splits ties, and serving gives them to the most accurate member."

    def rule(self, members: Members) -> plugin.Vote:
        return plugin.Vote(ties="most-accurate" if self._split_ties else "lose")

    def error(self, members: Members) -> float:
        return float(self.errors_with(members[:-1], np.asarray(members[-1:]))[0])

    def errors_with(self, base: Members, candidates: Ints) -> Floats:
        if not self._small.spend():
            return self._packed.lost_with(base, candidates, self._split_ties) / self.pool.examples
        return np.array([self._lost([*base, candidate]) / self.pool.examples for candidate in candidates])

    def bound(self, chosen: Members, candidates: Ints, seats: int) -> float:
        """The share of the examples on which none of these members is right, since those are surely lost."""
        lost = np.arange(self.pool.examples)
        for member in (*chosen, *candidates):
            lost = lost[self._votes.codes[member].take(lost) != self._votes.truth.take(lost)]
        return len(lost) / self.pool.examples

    def prove(self, search: plugin.Search, *, prunes: bool = True) -> Iterator[float]:
        floor = self.bound(search.budget.required, search.budget.affordable, search.budget.max_size)
        return self._packed.prove(search, self._split_ties, floor, prunes=prunes)

    def score_all(self, search: plugin.Search) -> Iterator[float]:
        return self.prove(search, prunes=False)

    @cached_property
    def _packed(self) -> "Packed":
        from votesack_plugins.objectives.bit_planes import Packed

        return Packed(self._votes)

    def _lost(self, members: list[int]) -> float:
        """How many examples these members get wrong. It uses numpy, so that small problems need no numba."""
        answers = self._votes.codes[members]
        support = (answers[:, np.newaxis] == answers).sum(axis=0, dtype=np.int8) * (answers >= 0)
        top = support.max(axis=0)
        leading = ((answers == self._votes.truth).sum(axis=0) == top) & (top > 0)
        rivals = (support == top).sum(axis=0)[leading] // top[leading] - 1
        return float(
            np.count_nonzero(~leading) + (rivals / (rivals + 1) if self._split_ties else rivals > 0).sum()
        )


class MeasuredPoints(plugin.Objective):
    """The share of recorded examples where the mean of the largest group of votes misses the truth."""

    kind: Literal["measured-points"] = "measured-points"
    diameter: Length
    """Votes that fit one disc of this diameter vote together. Ties among distinct groups are split."""
    tolerance: Annotated[float, Field(ge=0)] | None = None
    """How far from the truth a right decision may lie. By default, half the diameter."""

    needs: ClassVar[tuple[str, ...]] = ("points",)
    estimate_by_default: ClassVar[bool] = False

    def bind(self, pool: votesack.Pool) -> plugin.Scorer:
        tolerance = self.diameter / 2 if self.tolerance is None else self.tolerance
        return _PointScorer(pool, self.diameter, tolerance)


class _PointScorer(plugin.Scorer):
    basis = "measured"
    # The disc search takes size³ steps for each example.
    max_size = 256
    mismatch = "The score splits ties among groups, and serving gives them to the most accurate member's."

    def __init__(self, pool: votesack.Pool, diameter: float, tolerance: float) -> None:
        super().__init__(pool)
        assert pool.points is not None
        self.note = plugin.measured_on(pool)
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
