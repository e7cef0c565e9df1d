"""The rows that a cascade learns from, and what each member costs there.

What the members say, and what a decision earns, depends on whether the pool has votes or scores.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

import votesack
from votesack.plugin import Floats, Ints
from votesack_plugins._memo import memoised
from votesack_plugins.rules._batch_accumulators import Standing
from votesack_plugins.rules._forecast import Foreseen
from votesack_plugins.rules._pick import Pick
from votesack_plugins.rules._score_table import ScoreTable, Table
from votesack_plugins.rules._subset_vote import Evidence, SubsetVote

# Past this, more rows no longer move a threshold. With inputs there are more plans to hold in memory.
_MOST_ROWS, _MOST_ROWS_WITH_INPUTS = 30_000, 12_000
# More members hardly change the teacher. Any share from 0.3 to 0.85 does about as well.
_TEACHER_SIZE, _TEACHER_SHARE = 12, 0.6
# Room for the teacher and a shortlist.
_MEMBERS_CACHED = 24


class Examples(ABC):
    """They are in a fixed random order, so the first so many are a sample too.

    Attributes:
        counts: What each counts for, in independent examples.
        skill: By member: its mean reward alone, from 0 to 1.
        foreseen: What the inputs foretell about them, if the rule has a forecast.
    """

    labels: Sequence[str] = ()
    """Empty unless the labels are a closed set."""
    gains: Table
    """Truths × decisions; empty if the likeliest label serves the metric."""
    draws_lots = False
    """Whether a hash of an answer can split examples that look alike."""
    has_chances = True
    """Whether a stage's confidence is a probability."""

    def __init__(
        self, pool: votesack.Pool, rows: Ints, counts: Floats | None, skill: Floats, foreseen: Foreseen | None
    ) -> None:
        """`rows` are in random order, and the first so many are taken."""
        self.pool = pool
        self.is_informed = bool(foreseen and foreseen.traits.size)
        rows = rows[: _MOST_ROWS_WITH_INPUTS if self.is_informed else _MOST_ROWS]
        self.rows = rows
        self.counts: Floats = np.ones(len(rows)) if counts is None else counts[rows]
        self.skill = skill
        self.gains = []
        self.foreseen = foreseen.take(rows) if foreseen else None
        self.traits: Floats = self.foreseen.traits if self.foreseen else np.empty((len(rows), 0))

        self.evidence = memoised(self._evidence, _MEMBERS_CACHED)
        self.is_missing = memoised(self._is_missing)
        self.forecast_costs = memoised(self._forecast_costs)
        self.costs = memoised(self._costs)

        self._ranks = np.argsort(np.lexsort((pool.name_rank, -skill))).tolist()
        self._teachers = self.best_first(range(len(pool)))[:_TEACHER_SIZE]

    @abstractmethod
    def table(self, member: int) -> ScoreTable: ...

    @abstractmethod
    def decided(
        self, members: Sequence[int], heard: Mapping[str, Evidence], *, is_draft: bool
    ) -> tuple[SubsetVote | Pick, Standing]:
        """How these members decide together, and what they decide on the first so many."""

    @abstractmethod
    def rewards(self, standing: Standing) -> Floats:
        """For decisions on the first so many."""

    def tickets(self, member: int) -> Floats:
        """If it `draws_lots`: from the member's answers."""
        raise NotImplementedError

    @abstractmethod
    def _evidence(self, member: int) -> Evidence: ...

    @abstractmethod
    def _shortfall(self, member: int) -> Floats:
        """By example: 1 less the member's recorded reward."""

    def best_first(self, members: Iterable[int]) -> list[int]:
        return sorted(members, key=self._ranks.__getitem__)

    def mean(self, values: Floats) -> float:
        """Of a figure for each of the first so many."""
        counts = self.counts[: len(values)]
        return float(values @ counts / counts.sum())

    def standard_error(self, values: Floats) -> float:
        return math.sqrt(self.mean((values - self.mean(values)) ** 2) / self.counts[: len(values)].sum())

    def loadings(self, member: int) -> Floats:
        """What each trait adds to the member's skill."""
        assert self.foreseen is not None
        return np.array(self.foreseen.members[self.pool.names[member]].skill_by_trait)

    def _is_missing(self, member: int) -> NDArray[np.bool_]:
        return self.evidence(member).codes < 0

    def _forecast_costs(self, member: int) -> Floats:
        """What the inputs foretell, and the served rule charges for by itself. Without inputs it is 0."""
        if self.foreseen and self.is_informed:
            return self.foreseen.cost(self.pool.names[member])
        return np.zeros(len(self.rows))

    def _costs(self, member: int) -> Floats:
        """2 × examples: what could be foreseen, and what was recorded. Both have the member's mean cost.

        A call's own cost is not known before it is made. Regressed on, a heavy tail would pass for a pattern.
        But hard examples often do cost more, so to the inputs' forecast comes a line in the difficulty.
        """
        usual = self.pool.mean_cost[member]
        recorded = self.pool.call_costs(member)
        if recorded is None or not self.mean(recorded := recorded[self.rows]):
            return np.full((2, len(self.rows)), usual)
        by_inputs = self.forecast_costs(member)
        left = recorded - by_inputs
        foreseen = np.maximum(by_inputs + self.mean(left) + self._credible_slope(left) * self._difficulty, 0)
        return np.array([costs * usual / self.mean(costs) for costs in (foreseen, recorded)])

    @cached_property
    def _difficulty(self) -> Floats:
        """The share of the teachers that are wrong, centred."""
        wrong = np.mean(list(map(self._shortfall, self._teachers)), axis=0)
        return np.asarray(wrong - self.mean(wrong))

    def _credible_slope(self, costs: Floats) -> float:
        """On the difficulty, shrunk by its own noise as James and Stein do."""
        products = (costs - self.mean(costs)) * self._difficulty
        covariance, noise = self.mean(products), self.standard_error(products)
        if abs(covariance) <= noise:
            return 0.0
        return covariance * (1 - (noise / covariance) ** 2) / self.mean(self._difficulty**2)


def with_teacher(believed: Floats, recorded: Floats) -> Floats:
    return np.asarray(_TEACHER_SHARE * believed + (1 - _TEACHER_SHARE) * recorded)
