"""The rule `soft`: a vote that weighs each answer by its confidence or its probabilities.

    P(truth = k) = softmax over k of ( bias[k] + Σ_m what member m's score table gives k )

The likeliest label decides; or with gains, the label d with the highest Σ_k P(truth = k) · gains[k][d].
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from operator import add
from typing import Annotated, Literal, Self, cast

import numpy as np
from pydantic import Field, model_validator

import votesack
from votesack import plugin
from votesack.plugin import Floats
from votesack_plugins.voting.tally import (
    ClosedAccumulator,
    OpenAccumulator,
    Score,
    ScoreTable,
    Table,
    check_scoring,
    empty_verdicts,
    record,
)

# Well above a tie, so that rounding cannot make an early exit change the decision.
_MARGIN = 1e-5
# Each order of asking that is offered is tried on the recorded examples, which is slow for many members.
_MOST_MEMBERS_REORDERED = 30


class Soft(plugin.Rule):
    """Each answer adds to the labels' scores, whose softmax gives their probabilities."""

    kind: Literal["soft"] = "soft"
    labels: list[Annotated[str, Field(min_length=1)]]
    """Any other answer abstains. Empty for an open set of labels."""
    bias: list[Score]
    """By label; for an open set, the one score of "none of the answers"."""
    says: dict[str, ScoreTable]
    """Each member's score table."""
    gains: Table = Field(default=[])
    """gains[truth][decision]. The highest expected gain decides; without gains, the likeliest label."""

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        size = len(self.labels) or 1
        if len(set(self.labels)) < len(self.labels) or len(self.bias) != size or len(self.labels) == 1:
            raise ValueError("the labels must be distinct and not just one, with an entry each in the bias")
        check_scoring(self.labels, self.says.values(), self.gains)
        return self

    def bind(self, panel: plugin.Panel) -> plugin.Policy:
        if self.says.keys() != set(panel.order):
            raise ValueError("the ensemble and its score tables must cover the same members")
        return _SoftPolicy(self, panel)

    @property
    def _reads_soft_outputs(self) -> bool:
        return any(member.table for member in self.says.values())

    def _accumulator(self, priority: Sequence[str]) -> ClosedAccumulator | OpenAccumulator:
        if self.labels:
            return ClosedAccumulator(self.labels, self.bias, self.says, self.gains)
        return OpenAccumulator(self.bias[0], self.says, priority)


class _SoftPolicy(plugin.Policy):
    """Stops once no answers of the rest could change the likeliest label. With gains, it asks everyone."""

    def __init__(self, rule: Soft, panel: plugin.Panel) -> None:
        super().__init__(panel)
        self._rule = rule
        self._accumulator = rule._accumulator(panel.priority)
        self.labels = rule.labels
        self.reads_details = rule._reads_soft_outputs

    @cached_property
    def _swings(self) -> Floats:
        """[j, a, b]: the least that the j-th member can add to a's lead over b."""
        return np.array([self._rule.says[name].worst_swings() for name in self.panel.order])

    @cached_property
    def _needed(self) -> list[list[list[float]]]:
        """[j][a][b]: the lead that a needs over b after j members."""
        needed = _MARGIN - np.cumsum(self._swings[::-1], axis=0)[::-1]
        return cast(list[list[list[float]]], (needed * ~np.eye(needed.shape[1], dtype=bool)).tolist())

    @cached_property
    def _largest_leads(self) -> list[float]:
        """[j]: the most that the first j members can add to a lead."""
        return [0.0, *np.cumsum(-self._swings.min(axis=(1, 2))).tolist()]

    @cached_property
    def _surpluses(self) -> list[float]:
        """[j]: by how much the first j + 1 members can at best pass the least lead that would end it."""
        others = ~np.eye(self._swings.shape[1], dtype=bool)
        least_needed = np.append(np.array(self._needed)[1:, others].min(axis=1), 0)
        return cast(list[float], (self._largest_leads[1:] - least_needed + _MARGIN).tolist())

    def step(self, answers: Mapping[str, votesack.Answer]) -> plugin.Ask | plugin.Verdict:
        asked = len(answers)
        if not asked:
            return self._opening
        if asked < len(self.panel.order):
            heard = self._accumulator.scores(answers)
            scores = heard or self._accumulator.one({}).scores
            *_, second, top = sorted(scores)
            leader = scores.index(top) if self.labels else 0
            if heard is None or scores[leader] < max(map(add, scores, self._needed[asked][leader])):
                return self._next(asked, top - second)
        return plugin.Verdict(*self._accumulator.one(answers)[:2])

    def _next(self, asked: int, lead: float) -> plugin.Ask:
        """All who must answer before the vote can possibly be settled, so that they are asked at once."""
        last = bisect_left(self._surpluses, self._largest_leads[asked] - lead, asked)
        return plugin.Ask(self.panel.order[asked : last + 1])

    @cached_property
    def _opening(self) -> plugin.Ask:
        *_, second, first = sorted(self._accumulator.one({}).scores)
        return plugin.Ask(self.panel.order) if self._rule.gains else self._next(0, first - second)

    def run(self, batch: plugin.Batch) -> plugin.Verdicts:
        rows = np.arange(batch.examples)
        verdicts = empty_verdicts(batch.examples, self.labels)
        scores = self._accumulator.batch(batch.examples)
        may_stop = batch.metered and not self._rule.gains
        head_start = np.ptp(self._rule.bias)
        for asked, name in enumerate(self.panel.order, 1):
            if not rows.size:
                break
            scores.add(name, batch.ask(name, rows))
            if asked == len(self.panel.order):
                record(verdicts, rows, scores.standing())
            elif may_stop and self._surpluses[asked - 1] + head_start >= 0:
                settled = scores.settled(np.array(self._needed[asked]))
                if (done := np.flatnonzero(settled)).size:
                    record(verdicts, rows[done], scores.take(done).standing())
                    rows = rows[~settled]
                    scores = scores.take(np.flatnonzero(~settled))
        return verdicts

    def orders(self) -> Iterable[Sequence[str]]:
        """By cost, to some power, for each unit of influence on the vote."""
        influence = dict(zip(self.panel.order, 1e-9 - self._swings.mean(axis=(1, 2)), strict=True))
        is_worth_trying = len(influence) <= _MOST_MEMBERS_REORDERED and not self._rule.gains
        for power in (1, 0.5, 0) if is_worth_trying else (1,):
            price = {name: self.panel.costs[name] ** power / influence[name] for name in influence}
            yield sorted(self.panel.priority, key=price.__getitem__)
